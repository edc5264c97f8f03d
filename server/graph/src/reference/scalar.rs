//! The scalar functions. Results are not yet rounded to their type.

use std::cmp::Ordering;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use pteron_tensor::{DType, Scalar};

use crate::{BinaryOp, Error, Reduction, Result, UnaryOp};

/// Converts an element of type `from`.
#[inline]
pub fn cast(x: Scalar, from: DType, to: DType) -> Scalar {
    match from {
        DType::U64 if to.is_float() => Scalar::Float(x.to_i64() as u64 as f64).cast(to),
        _ => x.cast(to),
    }
}

#[inline]
pub fn unary(op: UnaryOp, dtype: DType, x: Scalar) -> Scalar {
    match (op, x) {
        (_, Scalar::Float(x)) => Scalar::Float(real_unary(op, x)),
        (UnaryOp::Not, Scalar::Bool(x)) => Scalar::Bool(!x),
        (UnaryOp::Not, Scalar::Int(x)) => Scalar::Int(!x),
        (UnaryOp::Neg, Scalar::Int(x)) => Scalar::Int(x.wrapping_neg()),
        (UnaryOp::Abs, Scalar::Int(_)) => Scalar::Int(exact(dtype, x).abs() as i64),
        (UnaryOp::Sign, Scalar::Int(_)) => Scalar::Int(exact(dtype, x).signum() as i64),
        _ => x,
    }
}

/// `dtype` is that of the operands. Fails only for an integer division by zero.
#[inline]
pub fn binary(op: BinaryOp, dtype: DType, a: Scalar, b: Scalar) -> Result<Scalar> {
    use BinaryOp::*;

    let order = || match dtype.is_float() {
        true => a.to_f64().partial_cmp(&b.to_f64()),
        false => Some(exact(dtype, a).cmp(&exact(dtype, b))),
    };
    Ok(match op {
        Eq => Scalar::Bool(order() == Some(Ordering::Equal)),
        Ne => Scalar::Bool(order() != Some(Ordering::Equal)),
        Lt => Scalar::Bool(order() == Some(Ordering::Less)),
        Le => Scalar::Bool(order().is_some_and(Ordering::is_le)),
        Min | Max => match order() {
            None => Scalar::Float(f64::NAN),
            Some(order) if order.is_lt() == (op == Min) => a,
            Some(_) => b,
        },
        _ if dtype.is_float() => Scalar::Float(real_binary(op, dtype, a.to_f64(), b.to_f64())),
        Div | FloorDiv | Rem | Mod if !b.to_bool() => {
            return Err(Error::invalid("an integer is divided by zero"));
        }
        _ => Scalar::Int(integer_binary(op, dtype, exact(dtype, a), exact(dtype, b)) as i64),
    })
}

/// A total order, in which NaN is the largest value.
pub(super) fn order(dtype: DType, a: Scalar, b: Scalar) -> Ordering {
    match (a, b) {
        (Scalar::Float(a), Scalar::Float(b)) => {
            (a.partial_cmp(&b)).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
        }
        _ => exact(dtype, a).cmp(&exact(dtype, b)),
    }
}

/// Reduces any number of elements.
pub(super) fn fold(
    reduction: Reduction,
    dtype: DType,
    elements: impl IntoIterator<Item = Scalar>,
) -> Result<Scalar> {
    let mut elements = elements.into_iter();
    let of_none = match reduction {
        Reduction::Max if dtype.is_float() => Scalar::Float(f64::NEG_INFINITY),
        Reduction::Sum | Reduction::Max => Scalar::Int(0),
        Reduction::Product | Reduction::Min => Scalar::Int(1),
    };
    let first = elements.next().unwrap_or(of_none);
    elements.try_fold(first, |a, b| binary(reduction.operator(), dtype, a, b))
}

#[inline]
fn exact(dtype: DType, x: Scalar) -> i128 {
    match dtype {
        DType::U64 => (x.to_i64() as u64).into(),
        _ => x.to_i64().into(),
    }
}

fn real_unary(op: UnaryOp, x: f64) -> f64 {
    use UnaryOp::*;

    let sigmoid = || 1.0 / (1.0 + (-x).exp());
    match op {
        Neg => -x,
        Abs => x.abs(),
        Sign => f64::from(i8::from(x > 0.0) - i8::from(x < 0.0)),
        Not => unreachable!("the verifier refuses Not on floats"),
        Floor => x.floor(),
        Ceil => x.ceil(),
        Trunc => x.trunc(),
        Round => x.round_ties_even(),
        Sqrt => x.sqrt(),
        Exp => x.exp(),
        Expm1 => x.exp_m1(),
        Log => x.ln(),
        Log1p => x.ln_1p(),
        Log2 => x.log2(),
        Log10 => x.log10(),
        Sin => x.sin(),
        Cos => x.cos(),
        Tan => x.tan(),
        Asin => x.asin(),
        Acos => x.acos(),
        Atan => x.atan(),
        Sinh => x.sinh(),
        Cosh => x.cosh(),
        Tanh => x.tanh(),
        Asinh => libm::asinh(x),
        Acosh => libm::acosh(x),
        Atanh => libm::atanh(x),
        Erf => libm::erf(x),
        Sigmoid => sigmoid(),
        Gelu => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
        GeluTanh => {
            let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x);
            0.5 * x * (1.0 + inner.tanh())
        }
        Silu => x * sigmoid(),
        HardSwish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
    }
}

#[inline]
fn real_binary(op: BinaryOp, dtype: DType, a: f64, b: f64) -> f64 {
    use BinaryOp::*;

    let crosses = || a % b != 0.0 && (a % b < 0.0) != (b < 0.0);
    match op {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        FloorDiv if b == 0.0 => a / b,
        FloorDiv => ((a - a % b) / b).round() - f64::from(u8::from(crosses())),
        Rem => a % b,
        Mod if crosses() => a % b + b,
        Mod => a % b,
        Pow => a.powf(b),
        Atan2 => a.atan2(b),
        _ => unreachable!("the verifier refuses {op:?} on {dtype}"),
    }
}

#[inline]
fn integer_binary(op: BinaryOp, dtype: DType, a: i128, b: i128) -> i128 {
    use BinaryOp::*;

    let crosses = || a % b != 0 && (a < 0) != (b < 0);
    let shifts = || (0..8 * dtype.size() as i128).contains(&b);
    match op {
        Add => a + b,
        Sub => a - b,
        Mul => a.wrapping_mul(b),
        Div => a / b,
        FloorDiv => a / b - i128::from(crosses()),
        Rem => a % b,
        Mod => a % b + if crosses() { b } else { 0 },
        Pow if b < 0 && a.abs() == 1 => a.pow((b & 1) as u32),
        Pow if b < 0 => 0,
        Pow => (0..u64::BITS).rev().fold(1i128, |power, bit| {
            let factor = if b >> bit & 1 == 1 { a } else { 1 };
            power.wrapping_mul(power).wrapping_mul(factor)
        }),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Shl if shifts() => a << b,
        Shl => 0,
        Shr if shifts() => a >> b,
        Shr => -i128::from(a < 0),
        _ => unreachable!("the verifier refuses {op:?} on {dtype}"),
    }
}

#[cfg(test)]
mod tests {
    use BinaryOp::*;

    use super::*;

    #[test]
    fn integers_follow_pytorch() {
        for (op, a, b, expected) in [
            (Div, -7, 2, -3),
            (FloorDiv, -7, 2, -4),
            (Rem, -7, 2, -1),
            (Mod, -7, 2, 1),
            (Mod, 7, -2, -1),
            (Div, i64::MIN, -1, i64::MIN),
            (Pow, -3, 3, -27),
            (Pow, -1, -3, -1),
            (Pow, 2, -1, 0),
            (Shl, 1, 64, 0),
            (Shr, -8, 70, -1),
        ] {
            let result = binary(op, DType::I64, a.into(), b.into());
            assert_eq!(result, Ok(Scalar::Int(expected)), "{op:?} of {a} and {b}");
        }
    }

    #[test]
    fn floats_follow_pytorch() {
        for (op, a, b, expected) in [
            (FloorDiv, 1.0, 0.1, 9.0),
            (FloorDiv, -7.0, 2.0, -4.0),
            (FloorDiv, 1.0, 0.0, f64::INFINITY),
            (Mod, -7.0, 2.0, 1.0),
            (Max, 1.0, f64::NAN, f64::NAN),
            (Min, f64::NAN, 1.0, f64::NAN),
        ] {
            let result = binary(op, DType::F64, a.into(), b.into());
            assert_eq!(result, Ok(Scalar::Float(expected)), "{op:?} of {a} and {b}");
        }
    }

    #[test]
    fn dividing_an_integer_by_zero_is_an_error() {
        assert!(binary(Mod, DType::I32, 1.into(), 0.into()).is_err());
    }

    #[test]
    fn the_top_bit_of_a_uint64_is_no_sign() {
        let large = Scalar::Int(-1);
        assert_eq!(binary(Lt, DType::U64, 1.into(), large), Ok(true.into()));
        assert_eq!(
            cast(large, DType::U64, DType::F64),
            (u64::MAX as f64).into()
        );
    }
}
