//! Rebuilds a graph node by node. Every pass is a rule for this.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut, Index};

use pteron_graph::{Builder, Dim, Graph, Node, Op, Result, Type, Value};

use crate::Layout;
use crate::pattern::view_chain;

/// The new graph, as far as it has been built.
pub(crate) struct Rewriter {
    builder: Builder,
    uses: HashMap<Value, usize>,
    /// Whether each node so far is the same in every call.
    invariant: Vec<bool>,
}

/// Copies each node, and lets `rule` give an equal value in the copy's place.
///
/// The rule sees inputs that are already rewritten. Copying merges equal nodes, collapses chains of
/// views and drops what is no longer read.
pub(crate) fn rewrite(
    graph: &Graph,
    mut rule: impl FnMut(&mut Rewriter, Value) -> Result<Option<Value>>,
) -> Result<Graph> {
    let mut g = Rewriter::new(Builder::with_symbols(graph.symbols().clone()));
    let mut renamed: Vec<Value> = Vec::new();

    for ((_, node), uses) in graph.nodes().zip(graph.use_counts()) {
        g.enter(node.origin.branch);
        g.set_origin(node.origin.clone());
        let inputs = node.inputs.iter().map(|x| renamed[x.index()]).collect();
        let copy = g.node(node.op.clone(), inputs, node.ty.clone())?;
        g.catch_up();
        let value = rule(&mut g, copy)?.unwrap_or(copy);
        *g.uses.entry(value).or_default() += uses;
        renamed.push(value);
    }

    g.enter(None);
    let outputs: Vec<_> = graph.outputs().iter().map(|x| renamed[x.index()]).collect();
    Ok(g.finish(&outputs))
}

impl Rewriter {
    pub(crate) fn new(builder: Builder) -> Self {
        Self {
            builder,
            uses: HashMap::new(),
            invariant: Vec::new(),
        }
    }

    pub(crate) fn finish(self, outputs: &[Value]) -> Graph {
        self.builder.finish(outputs)
    }

    /// Whether one node alone reads `x`. If that is wrong, work is repeated, but no result changes.
    pub(crate) fn has_one_use(&self, x: Value) -> bool {
        self.uses.get(&x) == Some(&1)
    }

    /// Whether a node that the rule was given, or one before it, is the same in every call.
    pub(crate) fn is_invariant(&self, x: Value) -> bool {
        self.invariant[x.index()]
    }

    fn catch_up(&mut self) {
        let fresh = self.builder.graph().nodes().rev();
        let fresh: Vec<_> = fresh
            .take_while(|(x, _)| x.index() >= self.invariant.len())
            .collect();
        for (_, node) in fresh.into_iter().rev() {
            let varies = matches!(
                node.op,
                Op::Input(_) | Op::Random(_) | Op::State(_) | Op::Store(_) | Op::Read(_)
            );
            let inputs = node.inputs.iter().all(|x| self.invariant[x.index()]);
            self.invariant
                .push(!varies && inputs && node.symbols().is_empty());
        }
    }

    /// Adds a node. A view takes its usual form, in which a broadcast comes last.
    pub(crate) fn node(&mut self, op: Op, inputs: Vec<Value>, ty: Type) -> Result<Value> {
        match op {
            Op::Reshape => self.reshaped(inputs[0], &ty.shape),
            Op::Permute(order) => self.permuted(inputs[0], &order),
            Op::Broadcast => self.broadcast_unchecked(inputs[0], &ty.shape),
            _ => self.push(op, inputs, ty),
        }
    }

    pub(crate) fn reshaped(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        if let Some(small) = self.reshaped_before_broadcast(x, shape) {
            let source = self[x].inputs[0];
            let small = self.reshape_unchecked(source, &small)?;
            return self.broadcast_unchecked(small, shape);
        }
        self.reshape_unchecked(x, shape)
    }

    /// If `x` is a broadcast, the shape that its input takes to broadcast to `shape` instead.
    pub(crate) fn reshaped_before_broadcast(&self, x: Value, shape: &[Dim]) -> Option<Vec<Dim>> {
        let node = Some(&self[x]).filter(|node| node.op == Op::Broadcast)?;
        let source = &self[node.inputs[0]].ty;
        let layout = Layout::dense(&source.shape)
            .through(&Op::Broadcast, &node.ty.shape)?
            .through(&Op::Reshape, shape)?;

        let axes = layout.shape.into_iter().zip(layout.strides);
        let small = axes.map(|(size, stride)| if stride == Dim::ZERO { Dim::ONE } else { size });
        Some(small.collect::<Vec<_>>()).filter(|s| Dim::product(s) == source.element_count())
    }

    pub(crate) fn permuted(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        if self[x].op != Op::Broadcast {
            return self.permute(x, order);
        }
        let pick = |shape: Vec<Dim>| order.iter().map(|&a| shape[a].clone()).collect::<Vec<_>>();
        let (source, shape) = (self[x].inputs[0], pick(self.shape(x)));
        let small = self.permute(source, order)?;
        self.broadcast_unchecked(small, &shape)
    }

    /// The views that lead to `x`, taken of `source` in place of their base.
    pub(crate) fn same_views(&mut self, x: Value, source: Value) -> Result<Value> {
        let views: Vec<_> = view_chain(self.graph(), x).collect();
        views
            .into_iter()
            .rev()
            .skip(1)
            .try_fold(source, |source, view| {
                let ty = Type::new(self.dtype(source), self.shape(view));
                self.node(self[view].op.clone(), vec![source], ty)
            })
    }
}

impl Deref for Rewriter {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Rewriter {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}

impl Index<Value> for Rewriter {
    type Output = Node;

    fn index(&self, x: Value) -> &Node {
        &self.graph()[x]
    }
}
