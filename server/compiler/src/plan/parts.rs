//! Finds the results that can be written straight into the concatenation that they are part of.

use std::collections::HashMap;

use pteron_graph::{Dim, Graph, Node, Op, Value};

use crate::{Access, Layout, Target};

/// For each such value, its concatenation and its layout there.
pub(super) fn written_in_place(
    graph: &Graph,
    target: &Target,
) -> HashMap<Value, (Value, Layout<Dim>)> {
    // A concatenation's size might not be known yet when its first part is computed.
    if graph
        .nodes()
        .any(|(_, node)| matches!(node.op, Op::Read(_)))
    {
        return HashMap::new();
    }

    let uses = graph.use_counts();
    let wholes = graph.nodes().filter_map(|(whole, node)| match node.op {
        Op::Concat { axis } => Some((whole, node, axis)),
        _ => None,
    });
    let parts = wholes.flat_map(|(whole, node, axis)| {
        places(graph, node, axis).map(move |(part, place)| (part, (whole, place)))
    });
    let direct = parts.filter(|(part, (_, place))| {
        uses[part.index()] == 1
            && (target.writes_rows)(&graph[*part].op, graph[*part].ty.dtype)
            && place.allows(Access::Rows)
    });
    direct.collect()
}

/// Each input of a concatenation, and where it lies in the dense result.
pub(super) fn places<'a>(
    graph: &'a Graph,
    node: &'a Node,
    axis: usize,
) -> impl Iterator<Item = (Value, Layout<Dim>)> + 'a {
    let (whole, mut start) = (Layout::dense(&node.ty.shape), Dim::ZERO);
    node.inputs.iter().map(move |&part| {
        let mut place = whole.clone();
        place.offset = &start * &whole.strides[axis];
        place.shape[axis] = graph[part].ty.shape[axis].clone();
        start = &start + &place.shape[axis];
        (part, place)
    })
}
