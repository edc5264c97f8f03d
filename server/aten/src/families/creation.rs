//! New tensors, copies and casts. A graph's tensors have no memory format, so those are ignored.

use pteron_graph::{Builder, Condition, Dim, Error, Operand, Result, Value};
use pteron_tensor::{DType, Scalar};

use crate::Arg;
use crate::args::{FromArg, Ignored, Out};
use crate::registry::family;

family! {
    "aten::arange.out" => arange_to,
    "aten::arange.start_out" => arange,
    "aten::empty.out" | "dim_order_ops::_empty_dim_order.out" => empty,
    "aten::fill.Scalar_out" | "aten::fill.Tensor_out" => fill,
    "aten::full.out" => full,
    "aten::full_like.out" => full_like,
    "aten::ones.out" => filled_with(1),
    "aten::scalar_tensor.out" => scalar_tensor,
    "aten::zeros.out" => filled_with(0),

    "aten::alias_copy.out" | "et_copy::_d2h_copy.out" | "et_copy::_h2d_copy.out" => identity,
    "aten::detach_copy.out" | "aten::lift_fresh_copy.out" => identity,
    "aten::clone.out" => clone,
    "aten::copy.out" | "aten::copy_" => copy,
    "aten::_to_copy.out" | "dim_order_ops::_to_dim_order_copy.out" => convert,
    "dim_order_ops::_clone_dim_order.out" => convert,
}

fn arange_to(g: &mut Builder, end: Arg, out: Out) -> Result<Value> {
    arange(g, Arg::Int(Dim::ZERO), end, Arg::Int(Dim::ONE), out)
}

/// `start, start + step, ..`, up to but not including `end`
fn arange(g: &mut Builder, start: Arg, end: Arg, step: Arg, Out(dtype): Out) -> Result<Value> {
    let need = "the step must lead from the start to the end";
    let step = Scalar::from_arg(g, &step)?;
    let (start, length, exact) = match (&start, &end, step) {
        (Arg::Int(start), Arg::Int(end), Scalar::Int(step)) => {
            let distance = (end - start) * step.signum();
            g.require(Condition::ne(step, 0), need)?;
            g.require(Condition::ge(&distance, 0), need)?;
            let length = distance.ceil_div(step.saturating_abs());
            (Operand::from(start), length, DType::I64)
        }
        _ => {
            let (start, end) = (f64::from_arg(g, &start)?, f64::from_arg(g, &end)?);
            let steps = (end - start) / step.to_f64();
            if !(steps.is_finite() && steps >= 0.0) {
                return Err(Error::invalid(need));
            }
            (start.into(), Dim::new(steps.ceil() as i64), DType::F64)
        }
    };

    let mut y = g.iota(length)?;
    y = g.cast(y, exact)?;
    if step.to_f64() != 1.0 {
        y = g.mul(y, step)?;
    }
    if !matches!(&start, Operand::Size(start) if *start == Dim::ZERO) {
        y = g.add(y, start)?;
    }
    g.cast(y, dtype)
}

/// Zeros, so that no answer depends on what memory held.
fn empty(g: &mut Builder, shape: Vec<Dim>, _format: Ignored, Out(dtype): Out) -> Result<Value> {
    g.full(dtype, &shape, 0)
}

fn fill(g: &mut Builder, x: Value, value: Operand) -> Result<Value> {
    g.full(g.dtype(x), &g.shape(x), value)
}

fn full(g: &mut Builder, shape: Vec<Dim>, value: Operand, Out(dtype): Out) -> Result<Value> {
    g.full(dtype, &shape, value)
}

fn full_like(
    g: &mut Builder,
    x: Value,
    value: Operand,
    _format: Ignored,
    Out(dtype): Out,
) -> Result<Value> {
    g.full(dtype, &g.shape(x), value)
}

fn filled_with(value: i64) -> impl Fn(&mut Builder, Vec<Dim>, Out) -> Result<Value> {
    move |g, shape, out| full(g, shape, value.into(), out)
}

fn scalar_tensor(g: &mut Builder, value: Operand, Out(dtype): Out) -> Result<Value> {
    g.cast(value, dtype)
}

fn identity(_: &mut Builder, x: Value) -> Result<Value> {
    Ok(x)
}

fn clone(_: &mut Builder, x: Value, _format: Ignored) -> Result<Value> {
    Ok(x)
}

/// `source` in the type and shape of `x`
fn copy(g: &mut Builder, x: Value, source: Value, _non_blocking: Ignored) -> Result<Value> {
    fill(g, x, source.into())
}

fn convert(
    g: &mut Builder,
    x: Value,
    _non_blocking: Ignored,
    _format: Ignored,
    Out(dtype): Out,
) -> Result<Value> {
    g.cast(x, dtype)
}
