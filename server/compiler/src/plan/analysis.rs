//! What the scheduler must know of a node's future: whether it runs, and whether it may overwrite.

use std::collections::{HashMap, HashSet};

use pteron_graph::{Graph, Op, Symbol, Value};

/// The branches that lead to a node, outermost first: each condition, and whether it is true.
pub(super) type Path = Vec<(Symbol, bool)>;

/// The path of each node: the one that all of its readers share.
pub(super) fn paths(graph: &Graph) -> Vec<Path> {
    fn meet(known: &mut Option<Path>, path: &[(Symbol, bool)]) {
        let known = known.get_or_insert_with(|| path.to_vec());
        let shared = known.iter().zip(path).take_while(|(a, b)| a == b).count();
        known.truncate(shared);
    }

    let reads = graph.nodes().filter_map(|(value, node)| match node.op {
        Op::Read(symbol) => Some((symbol, value)),
        _ => None,
    });
    let reads: HashMap<Symbol, Value> = reads.collect();
    let mut paths = vec![None; graph.nodes().len()];
    (graph.outputs().iter()).for_each(|x| meet(&mut paths[x.index()], &[]));

    for (value, node) in graph.nodes().rev() {
        // A node that comes before a condition is known runs either way.
        let mut path = paths[value.index()].take().unwrap_or_default();
        let decided = path.iter().take_while(|(symbol, _)| reads[symbol] < value);
        path.truncate(decided.count());

        for (position, input) in node.inputs.iter().enumerate() {
            let branch = match node.op {
                Op::If(symbol) => Some((symbol, position == 0)),
                _ => None,
            };
            meet(
                &mut paths[input.index()],
                &[&path[..], branch.as_slice()].concat(),
            );
        }
        for read in node.symbols().iter().filter_map(|symbol| reads.get(symbol)) {
            meet(&mut paths[read.index()], &path);
        }
        paths[value.index()] = Some(path);
    }
    paths.into_iter().flatten().collect()
}

/// The scatters that may write into their data, because nothing reads its old contents afterwards.
pub(super) fn scatters_in_place(graph: &Graph) -> HashSet<Value> {
    // For each value: the node that owns its memory, and whether it names an element twice.
    let mut owners: Vec<(Value, bool)> = Vec::new();
    let mut last_readers = vec![0; graph.nodes().len()];
    let (mut stored, mut last_pause) = (HashSet::new(), None);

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
            Op::Read(_) => last_pause = Some(value),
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
            // A read can start the call again, which must then find the state as it was.
            Op::State(slot) => stored.contains(&slot) && last_pause < Some(value),
            _ => true,
        };
        (writable && !repeats && last_readers[owner.index()] == value.index())
            && (node.inputs[1..].iter()).all(|x| owners[x.index()].0 != owner)
    });
    in_place.map(|(value, _)| value).collect()
}
