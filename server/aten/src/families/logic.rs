//! Comparisons, logical and bitwise operators, and choosing by a mask.

use pteron_graph::BinaryOp::{self, *};
use pteron_graph::{Builder, Operand, Result, UnaryOp, Value};
use pteron_tensor::DType;

use super::arithmetic::binary;
use super::math::unary;
use crate::registry::family;

family! {
    "aten::eq.Tensor_out" | "aten::eq.Scalar_out" => binary(Eq),
    "aten::ne.Tensor_out" | "aten::ne.Scalar_out" => binary(Ne),
    "aten::lt.Tensor_out" | "aten::lt.Scalar_out" => binary(Lt),
    "aten::le.Tensor_out" | "aten::le.Scalar_out" => binary(Le),
    "aten::gt.Tensor_out" | "aten::gt.Scalar_out" => swapped(Lt),
    "aten::ge.Tensor_out" | "aten::ge.Scalar_out" => swapped(Le),
    "aten::isinf.out" => is_infinite,
    "aten::isnan.out" => is_nan,

    "aten::logical_and.out" => logical(And),
    "aten::logical_or.out" => logical(Or),
    "aten::logical_xor.out" => logical(Xor),
    "aten::logical_not.out" => logical_not,

    "aten::bitwise_and.Tensor_out" | "aten::bitwise_and.Scalar_out" => binary(And),
    "aten::bitwise_or.Tensor_out" | "aten::bitwise_or.Scalar_out" => binary(Or),
    "aten::bitwise_xor.Tensor_out" | "aten::bitwise_xor.Scalar_out" => binary(Xor),
    "aten::bitwise_not.out" => unary(UnaryOp::Not),
    "aten::bitwise_left_shift.Tensor_out" => binary(Shl),
    "aten::bitwise_left_shift.Tensor_Scalar_out" => binary(Shl),
    "aten::bitwise_right_shift.Tensor_out" => binary(Shr),
    "aten::bitwise_right_shift.Tensor_Scalar_out" => binary(Shr),

    "aten::masked_fill.Scalar_out" => masked_fill,
    "aten::where.self_out" => choose,
}

fn swapped(op: BinaryOp) -> impl Fn(&mut Builder, Operand, Operand) -> Result<Value> {
    move |g, a, b| g.binary(op, b, a)
}

fn is_infinite(g: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = g.unary(UnaryOp::Abs, x)?;
    g.eq(magnitude, f64::INFINITY)
}

fn is_nan(g: &mut Builder, x: Value) -> Result<Value> {
    g.ne(x, x)
}

fn logical(op: BinaryOp) -> impl Fn(&mut Builder, Value, Value) -> Result<Value> {
    move |g, a, b| {
        let (a, b) = (g.cast(a, DType::Bool)?, g.cast(b, DType::Bool)?);
        g.binary(op, a, b)
    }
}

fn logical_not(g: &mut Builder, x: Value) -> Result<Value> {
    let x = g.cast(x, DType::Bool)?;
    g.unary(UnaryOp::Not, x)
}

fn masked_fill(g: &mut Builder, x: Value, mask: Value, fill: Operand) -> Result<Value> {
    let fill = g.cast(fill, g.dtype(x))?;
    g.select(mask, fill, x)
}

fn choose(g: &mut Builder, condition: Value, a: Operand, b: Operand) -> Result<Value> {
    g.select(condition, a, b)
}
