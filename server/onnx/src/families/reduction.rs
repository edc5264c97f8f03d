//! Reductions, running totals and selections along axes.

use pteron_aten::fragments::{reverse, top, widen};
use pteron_graph::Reduction::{self, *};
use pteron_graph::{Builder, Condition, Dim, Result, UnaryOp, Value};
use pteron_tensor::{DType, Scalar};

use super::family;
use crate::call::{Call, axes_among, axis_of, missing};

family! {
    "ArgMax" => position_of_extreme(true),
    "ArgMin" => position_of_extreme(false),
    "CumProd" => running(Product),
    "CumSum" => running(Sum),
    "ReduceL1" => reduce(sum_of_magnitudes),
    "ReduceL2" => reduce(euclidean_norm),
    "ReduceLogSum" => reduce(log_of_sum),
    "ReduceLogSumExp" => reduce(log_sum_exp),
    "ReduceMax" => reduce(|g, x, axes| extreme(g, Max, x, axes)),
    "ReduceMean" => reduce(mean),
    "ReduceMin" => reduce(|g, x, axes| extreme(g, Min, x, axes)),
    "ReduceProd" => reduce(|g, x, axes| g.reduce(Product, x, axes)),
    "ReduceSum" => reduce(|g, x, axes| g.reduce(Sum, x, axes)),
    "ReduceSumSquare" => reduce(sum_of_squares),
    "TopK" => top_k,
}

/// It keeps the axes, with size 1.
type Reducer = fn(&mut Builder, Value, &[usize]) -> Result<Value>;

fn reduce(g: &mut Builder, call: &Call, reducer: Reducer) -> Result<Value> {
    let (x, may_be_none) = (call.input(0)?, call.flag("noop_with_empty_axes")?);
    let axes = match call.constants(g, 1, "axes")?.unwrap_or_default() {
        axes if axes.is_empty() && !may_be_none => (0..g.rank(x)).collect(),
        axes => axes_among(g.rank(x), &axes)?,
    };
    let wide = widen(g, x)?;
    let y = reducer(g, wide, &axes)?;
    let y = g.cast(y, g.dtype(x))?;
    g.squeeze(
        y,
        if call.or("keepdims", true)? {
            &[]
        } else {
            &axes
        },
    )
}

/// Functions of reals take integers as `F64`.
fn real(g: &mut Builder, x: Value) -> Result<Value> {
    g.cast(
        x,
        if g.dtype(x).is_float() {
            g.dtype(x)
        } else {
            DType::F64
        },
    )
}

fn mean(g: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let x = real(g, x)?;
    g.mean(x, axes)
}

pub(super) fn sum_of_magnitudes(g: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let magnitudes = g.unary(UnaryOp::Abs, x)?;
    g.reduce(Sum, magnitudes, axes)
}

fn sum_of_squares(g: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let squares = g.mul(x, x)?;
    g.reduce(Sum, squares, axes)
}

pub(super) fn euclidean_norm(g: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let x = real(g, x)?;
    let sum = sum_of_squares(g, x, axes)?;
    g.unary(UnaryOp::Sqrt, sum)
}

fn log_of_sum(g: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let x = real(g, x)?;
    let sum = g.reduce(Sum, x, axes)?;
    g.unary(UnaryOp::Log, sum)
}

/// `peak + log(sum(exp(x - peak)))`, where the peak is the largest element if that is finite
fn log_sum_exp(g: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let x = real(g, x)?;
    let peak = extreme(g, Max, x, axes)?;
    let magnitude = g.unary(UnaryOp::Abs, peak)?;
    let is_finite = g.lt(magnitude, f64::INFINITY)?;
    let peak = g.select(is_finite, peak, 0.0)?;
    let shifted = g.sub(x, peak)?;
    let powers = g.unary(UnaryOp::Exp, shifted)?;
    let log = log_of_sum(g, powers, axes)?;
    g.add(log, peak)
}

/// The extreme of no elements is the type's opposite one.
pub(super) fn extreme(g: &mut Builder, how: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
    let (mut shape, dtype) = (g.shape(x), g.dtype(x));
    let is_filled = |&axis: &usize| g.expects(Condition::ne(&shape[axis], 0));
    if dtype == DType::Bool || axes.iter().all(is_filled) {
        return g.reduce(how, x, axes);
    }
    let greatest = if dtype.is_unsigned() {
        -1
    } else {
        i64::MAX >> (64 - 8 * dtype.size())
    };
    let opposite: Scalar = match (how, dtype.is_float()) {
        (Min, true) => f64::INFINITY.into(),
        (_, true) => f64::NEG_INFINITY.into(),
        (Min, false) => greatest.into(),
        (_, false) => (!greatest).into(),
    };
    axes.iter().for_each(|&axis| shape[axis] = Dim::ONE);
    g.full(dtype, &shape, opposite)
}

fn position_of_extreme(g: &mut Builder, call: &Call, largest: bool) -> Result<Value> {
    let x = call.input(0)?;
    let axis = call.axis(g, x, 0)?;
    let y = if call.flag("select_last_index")? {
        let reversed = reverse(g, x, axis)?;
        let from_end = g.arg_reduce(reversed, axis, largest)?;
        g.sub(g.dim(x, axis)? - 1, from_end)?
    } else {
        g.arg_reduce(x, axis, largest)?
    };
    if call.or("keepdims", true)? {
        Ok(y)
    } else {
        g.squeeze(y, &[axis])
    }
}

fn running(g: &mut Builder, call: &Call, how: Reduction) -> Result<Value> {
    let (x, is_reversed) = (call.input(0)?, call.flag("reverse")?);
    let axis = call
        .constants(g, 1, "axis")?
        .and_then(|mut axes| axes.pop());
    let axis = axis_of(g, x, axis.ok_or_else(|| missing("the axis"))?)?;
    let oriented = |g: &mut Builder, x| {
        if is_reversed {
            reverse(g, x, axis)
        } else {
            Ok(x)
        }
    };

    let terms = widen(g, x)?;
    let mut terms = oriented(g, terms)?;
    if call.flag("exclusive")? {
        terms = g.pad(
            terms,
            axis,
            [Dim::ONE, Dim::ZERO],
            i64::from(how == Product),
        )?;
        terms = g.slice(terms, axis, 0, g.dim(x, axis)?, 1)?;
    }
    let totals = g.cumulative(how, terms, axis)?;
    let totals = oriented(g, totals)?;
    g.cast(totals, g.dtype(x))
}

fn top_k(g: &mut Builder, call: &Call) -> Result<[Value; 2]> {
    call.ignore(&["sorted"]);
    let k = (call.get("k")?).map_or_else(|| call.size(g, 1), |k| Ok(Dim::new(k)))?;
    top(
        g,
        call.input(0)?,
        k,
        call.int("axis", -1)?,
        call.or("largest", true)?,
    )
}
