//! Python's arithmetic on sizes. Ints stay symbolic, and a float pins the sizes that it came from.
//!
//! A float or a bool that depends on a tensor's data stays a tensor of rank 0, `F64` or `Bool`.

use pteron_graph::{
    BinaryOp, Builder, Condition, Dim, Error, Operand, Result, UnaryOp, Value, reference,
};
use pteron_tensor::{DType, Scalar};

use crate::Arg;
use crate::args::FromArg;
use crate::axes::axis;
use crate::registry::family;

family! {
    "aten::_local_scalar_dense" => item,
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
    "executorch_prim::ceil.Scalar" => to_int(UnaryOp::Ceil),
    "executorch_prim::round.Scalar" => to_int(UnaryOp::Round),
    "executorch_prim::trunc.Scalar" | "executorch_prim::sym_int.Scalar" => to_int(UnaryOp::Trunc),

    "executorch_prim::eq.Scalar" => compare(BinaryOp::Eq, Condition::eq),
    "executorch_prim::le.Scalar" => compare(BinaryOp::Le, Condition::le),
    "executorch_prim::lt.Scalar" => compare(BinaryOp::Lt, Condition::lt),
    "executorch_prim::ge.Scalar" => swapped(compare(BinaryOp::Le, Condition::le)),
    "executorch_prim::gt.Scalar" => swapped(compare(BinaryOp::Lt, Condition::lt)),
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

/// The example of an int that is read. Unlike 0 and 1, it is no special size.
const GUESS: i64 = 2;

/// `x.item()`
fn item(g: &mut Builder, x: Value) -> Result<Arg> {
    let x = g.reshape(x, &[])?;
    match g.dtype(x) {
        DType::Bool => Ok(Arg::Tensor(x)),
        dtype if dtype.is_float() => g.cast(x, DType::F64).map(Arg::Tensor),
        _ => g.read(x, GUESS).map(Arg::Int),
    }
}

fn element_count(g: &mut Builder, x: Value) -> Result<Arg> {
    g.count(&g.shape(x)).map(Arg::Int)
}

fn size(g: &mut Builder, x: Value, dim: i64) -> Result<Arg> {
    g.dim(x, axis(g, x, dim)?).map(Arg::Int)
}

/// In Python a bool is an int too.
fn as_int(g: &mut Builder, arg: &Arg) -> Result<Option<Dim>> {
    Ok(match *arg {
        Arg::Int(ref int) => Some(int.clone()),
        Arg::Bool(flag) => Some(i64::from(flag).into()),
        Arg::Tensor(flag) if g.dtype(flag) == DType::Bool => Some(g.read_count(flag, &Dim::ONE)?),
        _ => None,
    })
}

fn depends_on_data(g: &Builder, arg: &Arg) -> bool {
    match arg {
        Arg::Int(int) => g.is_read(int),
        _ => matches!(arg, Arg::Tensor(_)),
    }
}

fn as_tensor(g: &mut Builder, arg: &Arg, dtype: DType) -> Result<Value> {
    let operand = Operand::from_arg(g, arg)?;
    let x = g.cast(operand, dtype)?;
    g.reshape(x, &[])
}

fn on_floats(g: &mut Builder, op: BinaryOp, a: Arg, b: Arg) -> Result<Arg> {
    if depends_on_data(g, &a) || depends_on_data(g, &b) {
        let (a, b) = (as_tensor(g, &a, DType::F64)?, as_tensor(g, &b, DType::F64)?);
        return g.binary(op, a, b).map(Arg::Tensor);
    }
    let (a, b) = (f64::from_arg(g, &a)?, f64::from_arg(g, &b)?);
    let result = reference::binary(op, DType::F64, a.into(), b.into())?;
    Ok(match op.is_comparison() {
        true => Arg::Bool(result.to_bool()),
        false => Arg::Double(result.to_f64()),
    })
}

fn arithmetic(
    op: BinaryOp,
    on_ints: fn(Dim, Dim) -> Dim,
) -> impl Fn(&mut Builder, Arg, Arg) -> Result<Arg> {
    move |g, a, b| {
        let (Some(a), Some(b)) = (as_int(g, &a)?, as_int(g, &b)?) else {
            return on_floats(g, op, a, b);
        };
        if matches!(op, BinaryOp::FloorDiv | BinaryOp::Mod) {
            g.require(Condition::ne(&b, 0), "a divisor must not be zero")?;
        }
        let result = on_ints(a.clone(), b.clone());
        if !(g.is_read(&a) || g.is_read(&b)) {
            return g.checked(&result).map(Arg::Int);
        }
        let tensor = g.binary(op, a, b)?;
        g.computed(&result, tensor).map(Arg::Int)
    }
}

fn negate(g: &mut Builder, x: Arg) -> Result<Arg> {
    arithmetic(BinaryOp::Mul, |a, b| a * b)(g, x, Arg::Int(Dim::new(-1)))
}

fn divide(g: &mut Builder, a: Arg, b: Arg) -> Result<Arg> {
    on_floats(g, BinaryOp::Div, a, b)
}

fn to_float(g: &mut Builder, x: Arg) -> Result<Arg> {
    on_floats(g, BinaryOp::Mul, x, Arg::Double(1.0))
}

fn to_int(round: UnaryOp) -> impl Fn(&mut Builder, Arg) -> Result<Arg> {
    move |g, x| {
        if let Some(int) = as_int(g, &x)? {
            return Ok(Arg::Int(int));
        }
        if depends_on_data(g, &x) {
            let x = as_tensor(g, &x, DType::F64)?;
            let whole = g.unary(round, x)?;
            let whole = g.cast(whole, DType::I64)?;
            return g.read(whole, GUESS).map(Arg::Int);
        }
        let x = Scalar::Float(f64::from_arg(g, &x)?);
        match reference::unary(round, DType::F64, x).to_f64() {
            whole if whole.abs() < i64::MAX as f64 => Ok(Arg::Int(Dim::new(whole as i64))),
            other => Err(Error::invalid(format!("{other:?} does not fit in an int"))),
        }
    }
}

fn compare(
    op: BinaryOp,
    on_ints: fn(Dim, Dim) -> Condition,
) -> impl Fn(&mut Builder, Arg, Arg) -> Result<Arg> {
    move |g, a, b| match (as_int(g, &a)?, as_int(g, &b)?) {
        (Some(a), Some(b)) if g.is_read(&(&a - &b)) => g.binary(op, a, b).map(Arg::Tensor),
        (Some(a), Some(b)) => Ok(Arg::Bool(g.holds(on_ints(a, b)))),
        _ => on_floats(g, op, a, b),
    }
}

fn swapped(
    lowering: impl Fn(&mut Builder, Arg, Arg) -> Result<Arg>,
) -> impl Fn(&mut Builder, Arg, Arg) -> Result<Arg> {
    move |g, a, b| lowering(g, b, a)
}

fn not(g: &mut Builder, flag: Arg) -> Result<Arg> {
    match flag {
        Arg::Tensor(flag) => g.eq(flag, false).map(Arg::Tensor),
        _ => bool::from_arg(g, &flag).map(|flag| Arg::Bool(!flag)),
    }
}

fn if_then_else(g: &mut Builder, condition: Arg, a: Arg, b: Arg) -> Result<Arg> {
    let Arg::Tensor(flag) = condition else {
        return Ok(if bool::from_arg(g, &condition)? { a } else { b });
    };
    let dtype = |arg: &Arg| match *arg {
        Arg::Tensor(x) => g.dtype(x),
        Arg::Bool(_) => DType::Bool,
        Arg::Int(_) => DType::I64,
        _ => DType::F64,
    };
    let dtype = dtype(&a).promote(dtype(&b));
    let (a, b) = (as_tensor(g, &a, dtype)?, as_tensor(g, &b, dtype)?);
    let chosen = g.select(flag, a, b)?;
    item(g, chosen)
}
