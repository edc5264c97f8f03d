//! Joins connected maps into one formula, so that their partial results never reach memory.

use std::collections::HashMap;

use pteron_graph::{Builder, Formula, Graph, Op, Result, Term, Value};

use crate::pattern::fill;

/// The most maps in one formula. It bounds a kernel's registers and its operands.
const MAX_GROUP: usize = 24;

pub(super) fn run(graph: &Graph) -> Result<Graph> {
    let roots = roots(graph);
    let mut g = Builder::with_symbols(graph.symbols().clone());
    let mut groups = HashMap::<Value, Group>::new();
    let mut renamed = HashMap::new();

    for (value, node) in graph.nodes() {
        let (mut op, mut inputs) = (node.op.clone(), node.inputs.clone());
        if let Op::Map(formula) = &node.op {
            let root = roots[value.index()];
            let mut group = groups.remove(&root).unwrap_or_default();
            group.add(graph, value, formula);
            if root != value {
                groups.insert(root, group);
                continue;
            }
            (op, inputs) = (Op::Map(group.formula), group.inputs);
        }

        g.set_origin(node.origin.clone());
        let inputs = inputs.iter().map(|x| renamed[x]).collect();
        renamed.insert(value, g.push(op, inputs, node.ty.clone())?);
    }

    let outputs: Vec<_> = graph.outputs().iter().map(|x| renamed[x]).collect();
    Ok(g.finish(&outputs))
}

/// The last map of each node's group. A map joins a group if all its readers are in that group.
fn roots(graph: &Graph) -> Vec<Value> {
    #[derive(Clone, Copy, PartialEq)]
    enum Readers {
        Unseen,
        Group(Value),
        Mixed,
    }

    let mut roots: Vec<_> = graph.nodes().map(|(value, _)| value).collect();
    let mut sizes = vec![0; roots.len()];
    let mut readers = vec![Readers::Unseen; roots.len()];
    (graph.outputs().iter()).for_each(|x| readers[x.index()] = Readers::Mixed);

    for (value, node) in graph.nodes().rev() {
        let mut own = Readers::Mixed;
        if matches!(node.op, Op::Map(_)) {
            let root = match readers[value.index()] {
                Readers::Group(root) if sizes[root.index()] < MAX_GROUP => root,
                _ => value,
            };
            roots[value.index()] = root;
            sizes[root.index()] += 1;
            own = Readers::Group(root);
        }
        for input in &node.inputs {
            let seen = &mut readers[input.index()];
            let agrees = *seen == Readers::Unseen || *seen == own;
            *seen = if agrees { own } else { Readers::Mixed };
        }
    }
    roots
}

#[derive(Default)]
struct Group {
    formula: Formula,
    inputs: Vec<Value>,
    /// The term that holds each value that the group reads or computes.
    terms: HashMap<Value, usize>,
}

impl Group {
    fn add(&mut self, graph: &Graph, value: Value, formula: &Formula) {
        let mut moved = Vec::new();
        for &(term, dtype) in &formula.terms {
            let position = match term {
                Term::Input(input) => self.read(graph, graph[value].inputs[input]),
                _ => {
                    let term = term.with_operands(|operand| moved[operand]);
                    self.formula.terms.push((term, dtype));
                    self.formula.terms.len() - 1
                }
            };
            moved.push(position);
        }
        self.terms.extend(moved.last().map(|&last| (value, last)));
    }

    fn read(&mut self, graph: &Graph, x: Value) -> usize {
        *self.terms.entry(x).or_insert_with(|| {
            let term = fill(graph, x).map(Term::Const).unwrap_or_else(|| {
                self.inputs.push(x);
                Term::Input(self.inputs.len() - 1)
            });
            self.formula.terms.push((term, graph[x].ty.dtype));
            self.formula.terms.len() - 1
        })
    }
}
