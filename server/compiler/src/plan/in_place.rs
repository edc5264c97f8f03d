//! Which scatters may overwrite their data.

use std::collections::HashSet;

use pteron_graph::{Graph, Op, Value};

/// The scatters that may write into their data, because nothing reads its old contents afterwards.
pub(super) fn scatters_in_place(graph: &Graph) -> HashSet<Value> {
    // For each value: the node that owns its memory, and whether it names an element twice.
    let mut owners: Vec<(Value, bool)> = Vec::new();
    let mut last_readers = vec![0; graph.nodes().len()];
    let (mut stored, mut last_pause) = (HashSet::new(), None);
    let guarded: HashSet<_> = graph.symbols().guarded_reads().collect();

    for (value, node) in graph.nodes() {
        owners.push(match node.op {
            Op::Broadcast => (owners[node.inputs[0].index()].0, true),
            Op::Store(_) => owners[node.inputs[0].index()],
            ref op if op.is_view() => owners[node.inputs[0].index()],
            _ => (value, false),
        });
        for input in &node.inputs {
            last_readers[owners[input.index()].0.index()] = value.index();
        }
        match node.op {
            Op::Store(slot) => drop(stored.insert(slot)),
            Op::Read(symbol) if guarded.contains(&symbol) => last_pause = Some(value),
            _ => {}
        }
    }
    for output in graph.outputs() {
        last_readers[owners[output.index()].0.index()] = usize::MAX;
    }

    let scatters = graph
        .nodes()
        .filter(|(_, node)| matches!(node.op, Op::Scatter { .. }));
    let in_place = scatters.filter(|&(value, node)| {
        let (owner, repeats) = owners[node.inputs[0].index()];
        let writable = match graph[owner].op {
            Op::Input(_) | Op::Const(_) => false,
            // A guard can start the call again, which must then find the state as it was.
            Op::State(slot) => stored.contains(&slot) && last_pause < Some(value),
            _ => true,
        };
        (writable && !repeats && last_readers[owner.index()] == value.index())
            && (node.inputs[1..].iter()).all(|x| owners[x.index()].0 != owner)
    });
    in_place.map(|(value, _)| value).collect()
}
