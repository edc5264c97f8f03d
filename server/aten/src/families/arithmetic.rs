//! Arithmetic of two operands, each a tensor or a number.

use pteron_graph::BinaryOp::{self, *};
use pteron_graph::{Builder, Error, Operand, Result, UnaryOp, Value};

use crate::precision::{is_number, scaled, wide};
use crate::registry::family;

family! {
    "aten::add.out" | "aten::add.Scalar_out" => add,
    "aten::atan2.out" => binary(Atan2),
    "aten::clamp.out" | "aten::clamp.Tensor_out" => clamp,
    "aten::div.out" | "aten::div.Scalar_out" => div,
    "aten::div.out_mode" | "aten::div.Scalar_mode_out" => rounded_div,
    "aten::floor_divide.out" => binary(FloorDiv),
    "aten::fmod.Tensor_out" | "aten::fmod.Scalar_out" => binary(Rem),
    "aten::maximum.out" => binary(Max),
    "aten::minimum.out" => binary(Min),
    "aten::mul.out" | "aten::mul.Scalar_out" => binary(Mul),
    "aten::pow.Scalar_out" | "aten::pow.Tensor_Scalar_out" => binary(Pow),
    "aten::pow.Tensor_Tensor_out" => binary(Pow),
    "aten::remainder.Tensor_out" | "aten::remainder.Scalar_out" => binary(Mod),
    "aten::rsub.Scalar_out" => rsub,
    "aten::sub.out" | "aten::sub.Scalar_out" => sub,
}

pub(super) fn binary(op: BinaryOp) -> impl Fn(&mut Builder, Operand, Operand) -> Result<Value> {
    move |g, a, b| g.binary(op, a, b)
}

/// `a + alpha * b`
fn add(g: &mut Builder, a: Operand, b: Operand, alpha: Operand) -> Result<Value> {
    with_alpha(g, Add, [a, b], alpha)
}

/// `a - alpha * b`
fn sub(g: &mut Builder, a: Operand, b: Operand, alpha: Operand) -> Result<Value> {
    with_alpha(g, Sub, [a, b], alpha)
}

/// `b - alpha * a`
fn rsub(g: &mut Builder, a: Operand, b: Operand, alpha: Operand) -> Result<Value> {
    sub(g, b, a, alpha)
}

fn with_alpha(g: &mut Builder, op: BinaryOp, pair: [Operand; 2], alpha: Operand) -> Result<Value> {
    let dtype = g.result_type(&pair);
    let [a, b] = pair;
    if is_number(&alpha, 1.0) {
        return g.binary(op, a, b);
    }
    let (a, b) = (g.cast(a, wide(dtype))?, g.cast(b, wide(dtype))?);
    let b = scaled(g, b, alpha)?;
    let y = g.binary(op, a, b)?;
    g.cast(y, dtype)
}

fn div(g: &mut Builder, a: Operand, b: Operand) -> Result<Value> {
    g.div(a, b)
}

fn rounded_div(g: &mut Builder, a: Operand, b: Operand, mode: Option<String>) -> Result<Value> {
    match mode.as_deref() {
        None => g.div(a, b),
        Some("floor") => g.binary(FloorDiv, a, b),
        Some("trunc") => {
            let quotient = g.binary(Div, a, b)?;
            g.unary(UnaryOp::Trunc, quotient)
        }
        Some(_) => Err(Error::invalid(
            "the rounding mode must be None, \"floor\" or \"trunc\"",
        )),
    }
}

/// `min(max(x, least), greatest)`, in the type that all three promote to.
fn clamp(
    g: &mut Builder,
    x: Value,
    least: Option<Operand>,
    greatest: Option<Operand>,
) -> Result<Value> {
    let operands = [Some(x.into()), least.clone(), greatest.clone()];
    let dtype = g.result_type(&operands.into_iter().flatten().collect::<Vec<_>>());

    let mut y = g.cast(x, dtype)?;
    for (op, limit) in [(Max, least), (Min, greatest)] {
        if let Some(limit) = limit {
            let limit = g.cast(limit, dtype)?;
            y = g.binary(op, y, limit)?;
        }
    }
    Ok(y)
}
