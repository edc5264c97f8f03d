//! Functions of one number.

use pteron_graph::UnaryOp::{self, *};
use pteron_graph::{Builder, Result, Value};

use crate::precision::over_reals;
use crate::registry::family;

family! {
    "aten::abs.out" => unary(Abs),
    "aten::acos.out" => unary(Acos),
    "aten::acosh.out" => unary(Acosh),
    "aten::asin.out" => unary(Asin),
    "aten::asinh.out" => unary(Asinh),
    "aten::atan.out" => unary(Atan),
    "aten::atanh.out" => unary(Atanh),
    "aten::ceil.out" => unary(Ceil),
    "aten::cos.out" => unary(Cos),
    "aten::cosh.out" => unary(Cosh),
    "aten::erf.out" => unary(Erf),
    "aten::exp.out" => unary(Exp),
    "aten::expm1.out" => unary(Expm1),
    "aten::floor.out" => unary(Floor),
    "aten::log.out" => unary(Log),
    "aten::log10.out" => unary(Log10),
    "aten::log1p.out" => unary(Log1p),
    "aten::log2.out" => unary(Log2),
    "aten::logit.out" => logit,
    "aten::neg.out" => unary(Neg),
    "aten::reciprocal.out" => reciprocal,
    "aten::round.out" => unary(Round),
    "aten::rsqrt.out" => rsqrt,
    "aten::sign.out" => unary(Sign),
    "aten::sin.out" => unary(Sin),
    "aten::sinh.out" => unary(Sinh),
    "aten::sqrt.out" => unary(Sqrt),
    "aten::tan.out" => unary(Tan),
    "aten::tanh.out" => unary(Tanh),
    "aten::trunc.out" => unary(Trunc),
}

pub(super) fn unary(op: UnaryOp) -> impl Fn(&mut Builder, Value) -> Result<Value> {
    move |g, x| g.unary(op, x)
}

/// `log(z / (1 - z))`, where `z` is `x` clamped to `[epsilon, 1 - epsilon]`
fn logit(g: &mut Builder, x: Value, epsilon: Option<f64>) -> Result<Value> {
    over_reals(g, x, |g, x| {
        let z = match epsilon.filter(|&epsilon| epsilon >= 0.0) {
            Some(epsilon) => {
                let (low, capped) = (g.lt(x, epsilon)?, g.min(x, 1.0 - epsilon)?);
                g.select(low, epsilon, capped)?
            }
            None => x,
        };
        let rest = g.sub(1.0, z)?;
        let odds = g.div(z, rest)?;
        g.unary(Log, odds)
    })
}

fn reciprocal(g: &mut Builder, x: Value) -> Result<Value> {
    g.div(1.0, x)
}

/// `1 / sqrt(x)`
pub fn rsqrt(g: &mut Builder, x: Value) -> Result<Value> {
    over_reals(g, x, |g, x| {
        let root = g.unary(Sqrt, x)?;
        g.div(1.0, root)
    })
}
