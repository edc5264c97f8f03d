//! Arithmetic, logic and casts.

use pteron_aten::fragments::{over_reals, widen};
use pteron_graph::BinaryOp::{self, *};
use pteron_graph::UnaryOp::{self, *};
use pteron_graph::{Builder, Error, Result, Value};
use pteron_tensor::DType;

use super::family;
use crate::call::Call;

family! {
    "Abs" => unary(Abs),
    "Acos" => unary(Acos),
    "Acosh" => unary(Acosh),
    "Add" => binary(Add),
    "And" => binary(And),
    "Asin" => unary(Asin),
    "Asinh" => unary(Asinh),
    "Atan" => unary(Atan),
    "Atanh" => unary(Atanh),
    "BitCast" => bit_cast,
    "BitShift" => shift,
    "BitwiseAnd" => binary(And),
    "BitwiseNot" => unary(Not),
    "BitwiseOr" => binary(Or),
    "BitwiseXor" => binary(Xor),
    "Cast" => cast,
    "CastLike" => cast_like,
    "Ceil" => unary(Ceil),
    "Clip" => clip,
    "Cos" => unary(Cos),
    "Cosh" => unary(Cosh),
    "Div" => binary(Div),
    "Equal" => binary(Eq),
    "Erf" => unary(Erf),
    "Exp" => unary(Exp),
    "Expm1" => unary(Expm1),
    "Floor" => unary(Floor),
    "Greater" => swapped(Lt),
    "GreaterOrEqual" => swapped(Le),
    "IsInf" => is_infinite,
    "IsNaN" => is_nan,
    "Less" => binary(Lt),
    "LessOrEqual" => binary(Le),
    "Log" => unary(Log),
    "Log1p" => unary(Log1p),
    "Max" => combined(Max),
    "Mean" => mean,
    "Min" => combined(Min),
    "Mod" => modulo,
    "Mul" => binary(Mul),
    "Neg" => unary(Neg),
    "Not" => unary(Not),
    "Or" => binary(Or),
    "Pow" => power,
    "Reciprocal" => reciprocal,
    "Round" => unary(Round),
    "Sign" => sign,
    "Sin" => unary(Sin),
    "Sinh" => unary(Sinh),
    "Sqrt" => unary(Sqrt),
    "Sub" => binary(Sub),
    "Sum" => combined(Add),
    "Tan" => unary(Tan),
    "Tanh" => unary(Tanh),
    "Where" => choose,
    "Xor" => binary(Xor),
}

pub(super) fn unary(g: &mut Builder, call: &Call, op: UnaryOp) -> Result<Value> {
    let x = call.input(0)?;
    let y = g.unary(op, x)?;
    g.cast(y, g.dtype(x))
}

fn binary(g: &mut Builder, call: &Call, op: BinaryOp) -> Result<Value> {
    g.binary(op, call.input(0)?, call.input(1)?)
}

fn swapped(g: &mut Builder, call: &Call, op: BinaryOp) -> Result<Value> {
    g.binary(op, call.input(1)?, call.input(0)?)
}

fn combined(g: &mut Builder, call: &Call, op: BinaryOp) -> Result<Value> {
    let all = call.variadic()?;
    all[1..].iter().try_fold(all[0], |a, &b| g.binary(op, a, b))
}

fn mean(g: &mut Builder, call: &Call) -> Result<Value> {
    let sum = combined(g, call, Add)?;
    g.div(sum, call.positions_from(0).len() as f64)
}

fn shift(g: &mut Builder, call: &Call) -> Result<Value> {
    binary(
        g,
        call,
        call.choice("direction", &[("LEFT", Shl), ("RIGHT", Shr)])?,
    )
}

fn modulo(g: &mut Builder, call: &Call) -> Result<Value> {
    binary(g, call, if call.flag("fmod")? { Rem } else { Mod })
}

/// The result has the type of the base, whatever that of the exponent.
fn power(g: &mut Builder, call: &Call) -> Result<Value> {
    let [base, exponent] = call.inputs()?;
    let dtype = match (g.dtype(base), g.dtype(exponent)) {
        (a, b) if b.is_float() && !a.is_float() => DType::F64,
        (a, b) if a.size() < 4 && a.is_float() && a != b => DType::F32,
        (a, b) => a.promote(b),
    };
    let (a, b) = (g.cast(base, dtype)?, g.cast(exponent, dtype)?);
    let y = g.binary(Pow, a, b)?;
    g.cast(y, g.dtype(base))
}

fn reciprocal(g: &mut Builder, call: &Call) -> Result<Value> {
    over_reals(g, call.input(0)?, |g, x| g.div(1.0, x))
}

/// NaN stays NaN.
fn sign(g: &mut Builder, call: &Call) -> Result<Value> {
    let (x, nan) = (call.input(0)?, is_nan(g, call)?);
    let sign = g.unary(Sign, x)?;
    g.select(nan, x, sign)
}

fn is_nan(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    g.ne(x, x)
}

fn is_infinite(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = widen(g, call.input(0)?)?;
    let mut found = g.full(DType::Bool, &g.shape(x), false)?;
    for (name, sign) in [("detect_negative", -1.0), ("detect_positive", 1.0)] {
        if call.or(name, true)? {
            let equal = g.eq(x, sign * f64::INFINITY)?;
            found = g.binary(Or, found, equal)?;
        }
    }
    Ok(found)
}

fn choose(g: &mut Builder, call: &Call) -> Result<Value> {
    let [condition, a, b] = call.inputs()?;
    g.select(condition, a, b)
}

/// A limit that is left out is the type's greatest finite number, or its least.
fn clip(g: &mut Builder, call: &Call) -> Result<Value> {
    let mut x = call.input(0)?;
    let greatest = match g.dtype(x) {
        DType::F16 => Some(65504.0),
        DType::BF16 => Some(f32::from_bits(0x7f7f_0000).into()),
        DType::F32 => Some(f32::MAX.into()),
        DType::F64 => Some(f64::MAX),
        _ => None,
    };
    for (op, position, name, sign) in [(Max, 1, "min", -1.0), (Min, 2, "max", 1.0)] {
        if let Some(limit) = call.get::<f64>(name)? {
            x = g.binary(op, x, limit)?;
        } else if let Some(limit) = call.optional(position)? {
            let limit = g.reshape(limit, &[])?;
            x = g.binary(op, x, limit)?;
        } else if let Some(greatest) = greatest {
            x = g.binary(op, x, sign * greatest)?;
        }
    }
    Ok(x)
}

/// These concern only floats of 8 bits.
const ROUNDING: &[&str] = &["saturate", "round_mode"];

fn cast(g: &mut Builder, call: &Call) -> Result<Value> {
    call.ignore(ROUNDING);
    g.cast(call.input(0)?, call.required("to")?)
}

fn cast_like(g: &mut Builder, call: &Call) -> Result<Value> {
    call.ignore(ROUNDING);
    g.cast(call.input(0)?, g.dtype(call.input(1)?))
}

fn bit_cast(g: &mut Builder, call: &Call) -> Result<Value> {
    let (x, to): (_, DType) = (call.input(0)?, call.required("to")?);
    let from = g.dtype(x);
    if from != to && !(from.is_integer() && to.is_integer() && from.size() == to.size()) {
        return Err(Error::unsupported(format!(
            "the bits of {from} can't be read as {to}"
        )));
    }
    g.cast(x, to)
}
