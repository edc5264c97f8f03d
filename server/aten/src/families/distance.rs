//! Distances between rows.

use pteron_graph::{BinaryOp, Builder, Condition, Reduction, Result, UnaryOp, Value};
use pteron_tensor::DType;

use crate::args::Ignored;
use crate::precision::over_reals;
use crate::registry::family;

family! {
    "aten::_cdist_forward.out" => cdist,
    "aten::_pdist_forward.out" => pdist,
}

/// From each row of `[.., P, M]` to each row of `[.., R, M]`, as `[.., P, R]`.
fn cdist(g: &mut Builder, a: Value, b: Value, p: f64, _method: Ignored) -> Result<Value> {
    let (left, right) = (g.rank(a), g.rank(b));
    g.require(
        Condition::ge(left.min(right), 2),
        "the rank must be at least 2",
    )?;
    let widths = Condition::eq(g.dim(a, left - 1)?, g.dim(b, right - 1)?);
    g.require(widths, "the rows must have one length")?;

    let (a, b) = (g.unsqueeze(a, left - 1)?, g.unsqueeze(b, right - 2)?);
    distance(g, a, b, p)
}

/// From each row of a matrix to each later row, in row-major order.
fn pdist(g: &mut Builder, x: Value, p: f64) -> Result<Value> {
    let [rows, _] = g.dims(x, "the input")?;
    let count = (&rows * (&rows - 1)).floor_div(2);

    // Counted from the end, pair `k` is in row `t = floor((sqrt(8k + 1) - 1) / 2)` of a triangle,
    // at column `k - t(t + 1) / 2`.
    let pairs = g.iota(&count)?;
    let k = g.sub(count - 1, pairs)?;
    let root = g.mul(k, 8)?;
    let root = g.add(root, 1)?;
    let root = g.cast(root, DType::F64)?;
    let root = g.unary(UnaryOp::Sqrt, root)?;
    let t = g.sub(root, 1.0)?;
    let t = g.div(t, 2.0)?;
    let t = g.cast(t, DType::I64)?;
    let next = g.add(t, 1)?;
    let doubled = g.mul(t, next)?;
    let before = g.binary(BinaryOp::Div, doubled, 2)?;
    let column = g.sub(k, before)?;

    let (first, second) = (g.sub(&rows - 2, t)?, g.sub(rows - 1, column)?);
    let (a, b) = (
        g.gather(x, &[first], false)?,
        g.gather(x, &[second], false)?,
    );
    distance(g, a, b, p)
}

/// The `p`-norm of `a - b` over the last axis.
fn distance(g: &mut Builder, a: Value, b: Value, p: f64) -> Result<Value> {
    over_reals(g, a, |g, a| {
        let gaps = g.sub(a, b)?;
        let gaps = g.unary(UnaryOp::Abs, gaps)?;
        let last = [g.rank(gaps) - 1];
        let norms = if p == 0.0 || g.dim(gaps, last[0])?.as_const() == Some(0) {
            let differs = g.unary(UnaryOp::Sign, gaps)?;
            g.reduce(Reduction::Sum, differs, &last)?
        } else if p == f64::INFINITY {
            g.reduce(Reduction::Max, gaps, &last)?
        } else {
            let powers = g.binary(BinaryOp::Pow, gaps, p)?;
            let sums = g.reduce(Reduction::Sum, powers, &last)?;
            g.binary(BinaryOp::Pow, sums, 1.0 / p)?
        };
        g.squeeze(norms, &last)
    })
}
