//! Sinks permutes and reshapes below the operators that don't care for them.
//!
//! Each convolution arrives between a permute to channels-last and one back. Once the second has
//! sunk to the next convolution the pair cancels, and the maps that it passed sit directly on the
//! convolution, where they can join its epilogue.

use pteron_graph::{Dim, Graph, Node, Op, Result, Type, Value};

use crate::pattern::{REACH, base, view_chain};
use crate::rewrite::{Rewriter, rewrite};
use crate::{Access, Layout};

pub(super) fn run(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |g, x| {
        let node = g[x].clone();
        if let Some(source) = in_same_order(g, x) {
            return g.reshaped(source, &node.ty.shape).map(Some);
        }
        let sinks = matches!(
            node.op,
            Op::Map(_) | Op::Concat { .. } | Op::Slice { .. } | Op::Reduce { .. }
        );
        match leader(g, &node).filter(|_| sinks) {
            Some(leader) => sink(g, node, leader, REACH).map(Some),
            None => Ok(None),
        }
    })
}

/// What a permute only reshapes, if it undoes an earlier one from which a reshape parts it.
fn in_same_order(g: &Rewriter, x: Value) -> Option<Value> {
    if !matches!(g[x].op, Op::Permute(_)) {
        return None;
    }
    let keeps_all = |view: &Value| matches!(g[*view].op, Op::Permute(_) | Op::Reshape);
    let views: Vec<_> = view_chain(g.graph(), x).take_while(keeps_all).collect();
    let &[_, _, .., first] = &views[..] else {
        return None;
    };
    let source = g[first].inputs[0];
    let mut steps = views.iter().rev().map(|&view| &g[view]);
    let layout = steps.try_fold(Layout::dense(&g.shape(source)), |layout, view| {
        layout.through(&view.op, &view.ty.shape)
    })?;
    layout.allows(Access::Dense).then_some(source)
}

/// The position of the input whose layout the others follow: the full-sized one computed last.
fn leader(g: &Rewriter, node: &Node) -> Option<usize> {
    let inputs = node.inputs.iter().enumerate();
    let full = inputs.filter(|&(_, &x)| g[x].op != Op::Broadcast);
    full.map(|(position, &x)| (base(g.graph(), x), position))
        .filter(|&(base, _)| !matches!(g[base].op, Op::Const(_) | Op::Input(_) | Op::State(_)))
        .max()
        .map(|(_, position)| position)
}

/// Adds `node` below as many of its leader's views as it commutes with.
fn sink(g: &mut Rewriter, node: Node, leader: usize, reach: usize) -> Result<Value> {
    let view = g[node.inputs[leader]].clone();
    let inner = match &view.op {
        Op::Permute(order) if reach > 0 => before_permute(g, &node, order)?,
        Op::Reshape if reach > 0 => before_reshape(g, &node, &g.shape(view.inputs[0]))?,
        _ => None,
    };
    match inner {
        Some(inner) => {
            let inner = sink(g, inner, leader, reach - 1)?;
            g.node(view.op, vec![inner], node.ty)
        }
        None => g.push(node.op, node.inputs, node.ty),
    }
}

/// The node whose result, permuted by `order`, is that of `node`.
fn before_permute(g: &mut Rewriter, node: &Node, order: &[usize]) -> Result<Option<Node>> {
    let mut op = node.op.clone();
    match &mut op {
        Op::Concat { axis } | Op::Slice { axis, .. } => *axis = order[*axis],
        Op::Reduce { axes, .. } => {
            let moved = &order[axes.clone()];
            let first = moved.iter().copied().min().unwrap_or(0);
            *axes = first..first + moved.len();
            if !moved.iter().all(|axis| axes.contains(axis)) {
                return Ok(None);
            }
        }
        _ => {}
    }

    let mut inverse = vec![0; order.len()];
    (order.iter().enumerate()).for_each(|(to, &from)| inverse[from] = to);
    let inputs = node.inputs.iter().map(|&x| g.permuted(x, &inverse));
    let shape: Vec<_> = inverse.iter().map(|&a| node.ty.shape[a].clone()).collect();
    Ok(Some(Node {
        op,
        inputs: inputs.collect::<Result<_>>()?,
        ty: Type::new(node.ty.dtype, shape),
        origin: node.origin.clone(),
    }))
}

/// The same map over `shape`, if no operand needs a copy to take that shape.
fn before_reshape(g: &mut Rewriter, node: &Node, shape: &[Dim]) -> Result<Option<Node>> {
    let proper = |shape: &[Dim]| {
        shape
            .iter()
            .filter(|d| !d.is_one())
            .cloned()
            .collect::<Vec<_>>()
    };
    let only_unit_axes = proper(shape) == proper(&node.ty.shape);
    let free = |&x: &Value| match g[x].op {
        Op::Broadcast => g.reshaped_before_broadcast(x, shape).is_some(),
        Op::Permute(_) | Op::Slice { .. } => only_unit_axes,
        _ => true,
    };
    if !matches!(node.op, Op::Map(_)) || !node.inputs.iter().all(free) {
        return Ok(None);
    }

    let inputs = node.inputs.iter().map(|&x| g.reshaped(x, shape));
    Ok(Some(Node {
        inputs: inputs.collect::<Result<_>>()?,
        ty: Type::new(node.ty.dtype, shape),
        ..node.clone()
    }))
}
