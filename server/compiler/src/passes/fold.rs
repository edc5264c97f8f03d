//! Evaluates at load what depends on no input.
//!
//! A view of a constant stays a view, so a backend packs a transposed weight straight from the
//! file's bytes.

use pteron_graph::{Graph, Op, Result, Value, reference};
use pteron_tensor::Tensor;

use crate::Budget;
use crate::pattern::base;
use crate::rewrite::{Rewriter, rewrite};

/// A result of up to this many elements is folded even if it is larger than its operands.
const SMALL: usize = 1 << 18;

/// Multiply-adds or taps. Past this a node is left to the kernels, which are far faster.
const MAX_WORK: usize = 1 << 24;

pub(super) fn run(graph: &Graph, budget: Budget<'_>) -> Result<Graph> {
    rewrite(graph, |g, x| {
        match is_foldable(g, x) && is_worthwhile(g, x) {
            true => fold(g, x, budget),
            false => Ok(None),
        }
    })
}

/// Folds a map of numbers, so that patterns see a number where the program casts one.
pub(super) fn single_element(g: &mut Rewriter, x: Value) -> Result<Option<Value>> {
    let numbers = g[x].inputs.iter().all(|&x| g.as_number(x).is_some());
    match matches!(g[x].op, Op::Map(_)) && numbers && is_foldable(g, x) && count(g, x) == 1 {
        true => fold(g, x, &mut |_| Ok(())),
        false => Ok(None),
    }
}

/// Folds `x` whatever its size, if its inputs are constants.
pub(super) fn now(g: &mut Rewriter, x: Value, budget: Budget<'_>) -> Result<Value> {
    match is_foldable(g, x) {
        true => Ok(fold(g, x, budget)?.unwrap_or(x)),
        false => Ok(x),
    }
}

fn is_foldable(g: &Rewriter, x: Value) -> bool {
    let node = &g[x];
    !(node.op.is_view() || matches!(node.op, Op::Input(_) | Op::Const(_) | Op::Size(_)))
        && node.ty.fixed_shape().is_some()
        && node.inputs.iter().all(|&input| g.is_constant(input))
}

fn is_worthwhile(g: &Rewriter, x: Value) -> bool {
    let inputs = &g[x].inputs;
    let stored = inputs.iter().map(|&x| count(g, base(g.graph(), x)));
    let limit = stored.fold(0, usize::saturating_add).max(SMALL);

    let per_element = match &g[x].op {
        Op::MatMul(_) => count(g, inputs[0])
            .checked_div(rows(g, inputs[0]))
            .unwrap_or(0),
        Op::Conv { .. } | Op::Attention(_) => count(g, inputs[1]),
        Op::Pool { window, .. } => window.kernel[0] * window.kernel[1],
        _ => 0,
    };
    let views = inputs
        .iter()
        .flat_map(|&x| crate::pattern::view_chain(g.graph(), x));
    views.chain([x]).all(|x| count(g, x) <= limit)
        && per_element.saturating_mul(count(g, x)) <= MAX_WORK
}

fn count(g: &Rewriter, x: Value) -> usize {
    g.graph().symbols().hint(&g[x].ty.element_count())
}

fn rows(g: &Rewriter, x: Value) -> usize {
    let shape = g[x].ty.fixed_shape().unwrap_or_default();
    shape.iter().rev().skip(1).product()
}

/// `None` if the node fails, as with an index out of range. Calls then report that.
fn fold(g: &mut Rewriter, x: Value, budget: Budget<'_>) -> Result<Option<Value>> {
    budget(count(g, x) * g.dtype(x).size())?;
    evaluate(g, x)
        .ok()
        .map(|tensor| g.constant(tensor))
        .transpose()
}

fn evaluate(g: &Rewriter, x: Value) -> Result<Tensor> {
    let node = &g[x];
    let inputs = node.inputs.iter().map(|&input| evaluate(g, input));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let shape = node.ty.fixed_shape().unwrap_or_default();
    reference::apply(&node.op, &inputs, node.ty.dtype, &shape, &[])
}
