//! Activation functions.

use pteron_aten::fragments::{leaky_relu, over_reals, scaled, scaled_elu};
use pteron_graph::UnaryOp::{self, *};
use pteron_graph::{Builder, Condition, Error, Result, Value};

use super::elementwise::unary;
use super::family;
use super::shape::as_matrix;
use crate::call::Call;

family! {
    "Celu" => celu,
    "Elu" => named("Elu"),
    "GeGLU" => gated(gelu),
    "Gelu" => gelu,
    "HardSigmoid" => named("HardSigmoid"),
    "HardSwish" => unary(HardSwish),
    "Hardmax" => along(hardmax),
    "LeakyRelu" => named("LeakyRelu"),
    "LogSoftmax" => along(Builder::log_softmax),
    "Mish" => mish,
    "PRelu" => parametric_relu,
    "Relu" => named("Relu"),
    "Selu" => selu,
    "Shrink" => shrink,
    "Sigmoid" => unary(Sigmoid),
    "Softmax" => along(Builder::softmax),
    "Softplus" => named("Softplus"),
    "Softsign" => named("Softsign"),
    "SwiGLU" => gated(swish),
    "Swish" => swish,
    "ThresholdedRelu" => named("ThresholdedRelu"),
}

fn named(g: &mut Builder, call: &Call, name: &str) -> Result<Value> {
    activate(g, call.input(0)?, name, parameters(call, name, "")?)
}

/// Those of the attributes alpha and beta that a function takes, with `prefix` before their names.
pub(super) fn parameters(call: &Call, function: &str, prefix: &str) -> Result<[Option<f64>; 2]> {
    let mut values = [None; 2];
    let named = values.iter_mut().zip(["alpha", "beta"]);
    for (value, name) in named.take(parameter_count(function)) {
        *value = call.get(&format!("{prefix}{name}"))?;
    }
    Ok(values)
}

/// How many of alpha and beta a function takes.
pub(super) fn parameter_count(name: &str) -> usize {
    match &name.to_ascii_lowercase()[..] {
        "affine" | "hardsigmoid" | "scaledtanh" => 2,
        "elu" | "leakyrelu" | "thresholdedrelu" => 1,
        _ => 0,
    }
}

/// The functions that recurrent and fused operators can also name.
pub(super) fn activate(
    g: &mut Builder,
    x: Value,
    name: &str,
    [alpha, beta]: [Option<f64>; 2],
) -> Result<Value> {
    let affine = |g: &mut Builder, x, [a, b]: [f64; 2]| {
        let y = g.mul(x, alpha.unwrap_or(a))?;
        g.add(y, beta.unwrap_or(b))
    };
    match &name.to_ascii_lowercase()[..] {
        "relu" => g.max(x, 0),
        "sigmoid" => g.unary(Sigmoid, x),
        "tanh" => g.unary(Tanh, x),
        "affine" => affine(g, x, [1.0, 0.0]),
        "elu" => scaled_elu(g, x, alpha.unwrap_or(1.0), 1.0, 1.0),
        "leakyrelu" => leaky_relu(g, x, alpha.unwrap_or(0.01).into()),
        "softplus" => over_reals(g, x, softplus),
        "hardsigmoid" => over_reals(g, x, |g, x| {
            let y = affine(g, x, [0.2, 0.5])?;
            g.clamp(y, 0.0, 1.0)
        }),
        "scaledtanh" => {
            let y = g.mul(x, beta.unwrap_or(1.0))?;
            let y = g.unary(Tanh, y)?;
            g.mul(y, alpha.unwrap_or(1.0))
        }
        "softsign" => over_reals(g, x, |g, x| {
            let magnitude = g.unary(Abs, x)?;
            let divisor = g.add(magnitude, 1.0)?;
            g.div(x, divisor)
        }),
        "thresholdedrelu" => {
            let passes = g.gt(x, alpha.unwrap_or(1.0))?;
            g.select(passes, x, 0)
        }
        _ => Err(Error::unsupported(format!(
            "the activation {name:?} is not supported"
        ))),
    }
}

/// `log(1 + exp(x))`, as `max(x, 0) + log(1 + exp(-|x|))`, which can't overflow
fn softplus(g: &mut Builder, x: Value) -> Result<Value> {
    let rest = [Abs, Neg, Exp, Log1p]
        .into_iter()
        .try_fold(x, |x, op| g.unary(op, x))?;
    let positive = g.max(x, 0.0)?;
    g.add(positive, rest)
}

/// `x * tanh(softplus(x))`
fn mish(g: &mut Builder, call: &Call) -> Result<Value> {
    over_reals(g, call.input(0)?, |g, x| {
        let soft = softplus(g, x)?;
        let gate = g.unary(Tanh, soft)?;
        g.mul(x, gate)
    })
}

fn celu(g: &mut Builder, call: &Call) -> Result<Value> {
    let alpha = call.float("alpha", 1.0)?;
    scaled_elu(g, call.input(0)?, alpha, 1.0, alpha.recip())
}

fn selu(g: &mut Builder, call: &Call) -> Result<Value> {
    let (alpha, gamma) = (
        call.float("alpha", 1.673_263_2)?,
        call.float("gamma", 1.050_701)?,
    );
    scaled_elu(g, call.input(0)?, alpha, gamma, 1.0)
}

fn gelu(g: &mut Builder, call: &Call) -> Result<Value> {
    let op: UnaryOp = call.choice("approximate", &[("none", Gelu), ("tanh", GeluTanh)])?;
    unary(g, call, op)
}

fn swish(g: &mut Builder, call: &Call) -> Result<Value> {
    self_gated(g, call, 1.0)
}

/// `x * sigmoid(alpha * x)`
pub(super) fn self_gated(g: &mut Builder, call: &Call, alpha: f32) -> Result<Value> {
    let alpha = call.float("alpha", alpha)?;
    over_reals(g, call.input(0)?, |g, x| {
        let steep = scaled(g, x, alpha.into())?;
        let gate = g.unary(Sigmoid, steep)?;
        g.mul(x, gate)
    })
}

fn gated(
    g: &mut Builder,
    call: &Call,
    gate: fn(&mut Builder, &Call) -> Result<Value>,
) -> Result<Value> {
    let gate = gate(g, call)?;
    g.mul(gate, call.input(1)?)
}

fn parametric_relu(g: &mut Builder, call: &Call) -> Result<Value> {
    if call.version() < 7 {
        return Err(Error::unsupported("PRelu needs opset 7 or later"));
    }
    leaky_relu(g, call.input(0)?, call.input(1)?.into())
}

/// `x - sign(x) * bias` where `|x|` is above `lambd`, and else 0
fn shrink(g: &mut Builder, call: &Call) -> Result<Value> {
    let (x, bias, limit) = (
        call.input(0)?,
        call.float("bias", 0.0)?,
        call.float("lambd", 0.5)?,
    );
    let (low, high) = (g.lt(x, -limit)?, g.gt(x, limit)?);
    let (raised, lowered) = (g.add(x, bias)?, g.sub(x, bias)?);
    let y = g.select(high, lowered, 0)?;
    let y = g.select(low, raised, y)?;
    g.cast(y, g.dtype(x))
}

type AlongAxis = fn(&mut Builder, Value, usize) -> Result<Value>;

fn along(g: &mut Builder, call: &Call, function: AlongAxis) -> Result<Value> {
    along_as_in(g, call, call.input(0)?, call.version(), function)
}

/// Before opset 13, the axes from `axis` on count as one.
pub(super) fn along_as_in(
    g: &mut Builder,
    call: &Call,
    x: Value,
    opset: i64,
    function: AlongAxis,
) -> Result<Value> {
    let flattens = opset < 13;
    let axis = call.axis(g, x, if flattens { 1 } else { -1 })?;
    if !flattens || axis + 1 == g.rank(x) {
        return function(g, x, axis);
    }
    let rows = as_matrix(g, x, axis)?;
    let y = function(g, rows, 1)?;
    g.reshape_unchecked(y, &g.shape(x))
}

fn hardmax(g: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    if !g.expects(Condition::ne(g.dim(x, axis)?, 0)) {
        return Ok(x);
    }
    let (best, positions) = (
        g.arg_reduce(x, axis, true)?,
        g.positions(&g.shape(x), axis)?,
    );
    let is_best = g.eq(positions, best)?;
    g.cast(is_best, g.dtype(x))
}
