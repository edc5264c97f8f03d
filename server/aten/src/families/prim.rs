//! Python's arithmetic on sizes. Ints stay symbolic, and a float pins the sizes that it came from.

use pteron_graph::{BinaryOp, Builder, Condition, Dim, Error, Result, Value, reference};
use pteron_tensor::{DType, Scalar};

use crate::Arg;
use crate::args::FromArg;
use crate::axes::axis;
use crate::registry::family;

family! {
    "aten::sym_numel" => element_count,
    "aten::sym_size.int" => size,

    "executorch_prim::add.Scalar" => arithmetic(BinaryOp::Add, |a, b| a + b),
    "executorch_prim::sub.Scalar" => arithmetic(BinaryOp::Sub, |a, b| a - b),
    "executorch_prim::mul.Scalar" => arithmetic(BinaryOp::Mul, |a, b| a * b),
    "executorch_prim::sym_max.Scalar" => arithmetic(BinaryOp::Max, |a, b| a.max(b)),
    "executorch_prim::sym_min.Scalar" => arithmetic(BinaryOp::Min, |a, b| a.min(b)),
    "executorch_prim::floordiv.Scalar" | "executorch_prim::floordiv.int" =>
        arithmetic(BinaryOp::FloorDiv, |a, b| a.floor_div(b)),
    "executorch_prim::mod.Scalar" | "executorch_prim::mod.int" =>
        arithmetic(BinaryOp::Mod, |a, b| a.modulo(b)),
    "executorch_prim::neg.Scalar" => negate,
    "executorch_prim::truediv.Scalar" => divide,

    "executorch_prim::sym_float.Scalar" => to_float,
    "executorch_prim::ceil.Scalar" => to_int(f64::ceil),
    "executorch_prim::round.Scalar" => to_int(f64::round_ties_even),
    "executorch_prim::trunc.Scalar" | "executorch_prim::sym_int.Scalar" => to_int(f64::trunc),

    "executorch_prim::eq.Scalar" => compare(Condition::eq, f64::eq),
    "executorch_prim::ge.Scalar" => compare(Condition::ge, f64::ge),
    "executorch_prim::gt.Scalar" => compare(Condition::gt, f64::gt),
    "executorch_prim::le.Scalar" => compare(Condition::le, f64::le),
    "executorch_prim::lt.Scalar" => compare(Condition::lt, f64::lt),
    "executorch_prim::sym_not.Scalar" => not,
    "executorch_prim::sym_ite.Scalar" => if_then_else,
}

/// Whether an operator that returns a scalar gives `Bool`, `I64` or `F64`. A .pte does not say.
pub fn scalar_result_type(operator: &str, operands: &[DType]) -> DType {
    let name = operator.rsplit("::").next().unwrap_or(operator);
    match name.split('.').next().unwrap_or(name) {
        "sym_size" | "sym_numel" | "sym_int" | "ceil" | "round" | "trunc" => DType::I64,
        "sym_float" | "truediv" => DType::F64,
        "eq" | "ge" | "gt" | "le" | "lt" | "sym_not" => DType::Bool,
        _ if operands.iter().any(|dtype| dtype.is_float()) => DType::F64,
        "sym_ite" | "_local_scalar_dense" if operands.iter().all(|&d| d == DType::Bool) => {
            DType::Bool
        }
        _ => DType::I64,
    }
}

fn element_count(g: &mut Builder, x: Value) -> Result<Arg> {
    g.count(&g.shape(x)).map(Arg::Int)
}

fn size(g: &mut Builder, x: Value, dim: i64) -> Result<Arg> {
    g.dim(x, axis(g, x, dim)?).map(Arg::Int)
}

/// In Python a bool is an int too.
fn as_int(arg: &Arg) -> Option<Dim> {
    match arg {
        Arg::Int(int) => Some(int.clone()),
        Arg::Bool(flag) => Some(i64::from(*flag).into()),
        _ => None,
    }
}

fn arithmetic(
    op: BinaryOp,
    on_ints: fn(Dim, Dim) -> Dim,
) -> impl Fn(&mut Builder, Arg, Arg) -> Result<Arg> {
    move |g, a, b| {
        if let (Some(a), Some(b)) = (as_int(&a), as_int(&b)) {
            if matches!(op, BinaryOp::FloorDiv | BinaryOp::Mod) {
                g.require(Condition::ne(&b, 0), "a divisor must not be zero")?;
            }
            return g.checked(&on_ints(a, b)).map(Arg::Int);
        }
        let (a, b) = (f64::from_arg(g, &a)?, f64::from_arg(g, &b)?);
        let result = reference::binary(op, DType::F64, a.into(), b.into());
        result.map(Scalar::to_f64).map(Arg::Double)
    }
}

fn negate(g: &mut Builder, x: Arg) -> Result<Arg> {
    arithmetic(BinaryOp::Mul, |a, b| a * b)(g, x, Arg::Int(Dim::new(-1)))
}

fn divide(_: &mut Builder, a: f64, b: f64) -> Result<Arg> {
    Ok(Arg::Double(a / b))
}

fn to_float(_: &mut Builder, x: f64) -> Result<Arg> {
    Ok(Arg::Double(x))
}

fn to_int(round: fn(f64) -> f64) -> impl Fn(&mut Builder, Arg) -> Result<Arg> {
    move |g, x| {
        if let Some(int) = as_int(&x) {
            return Ok(Arg::Int(int));
        }
        match round(f64::from_arg(g, &x)?) {
            whole if whole.abs() < i64::MAX as f64 => Ok(Arg::Int(Dim::new(whole as i64))),
            other => Err(Error::invalid(format!("{other:?} does not fit in an int"))),
        }
    }
}

fn compare(
    on_ints: fn(Dim, Dim) -> Condition,
    on_floats: fn(&f64, &f64) -> bool,
) -> impl Fn(&mut Builder, Arg, Arg) -> Result<Arg> {
    move |g, a, b| {
        Ok(Arg::Bool(match (as_int(&a), as_int(&b)) {
            (Some(a), Some(b)) => g.holds(on_ints(a, b)),
            _ => on_floats(&f64::from_arg(g, &a)?, &f64::from_arg(g, &b)?),
        }))
    }
}

fn not(_: &mut Builder, flag: bool) -> Result<Arg> {
    Ok(Arg::Bool(!flag))
}

fn if_then_else(_: &mut Builder, condition: bool, a: Arg, b: Arg) -> Result<Arg> {
    Ok(if condition { a } else { b })
}
