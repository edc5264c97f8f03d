//! Quantizing and dequantizing a tensor, and choosing the parameters for it.

use pteron_graph::{Affine, Builder, Dim, Error, Quantizer, Reduction, Result, UnaryOp, Value};
use pteron_tensor::DType;

use super::{aligned, dequantize_along, dequantize_with};
use crate::args::Ignored;
use crate::axes::{at_least_1d, axis, flatten};
use crate::registry::family;

family! {
    "quantized_decomposed::add.out" => add,
    "quantized_decomposed::choose_qparams.Tensor_out" => choose,
    "quantized_decomposed::choose_qparams_per_token_asymmetric.out" => choose_per_token,
    "quantized_decomposed::dequantize_per_channel.out" => dequantize_per_channel,
    "quantized_decomposed::dequantize_per_tensor.Tensor_out" => dequantize_by_tensors,
    "quantized_decomposed::dequantize_per_tensor.out" => dequantize,
    "quantized_decomposed::dequantize_per_token.out" => dequantize_per_token,
    "quantized_decomposed::quantize_per_channel.out" => quantize_per_channel,
    "quantized_decomposed::quantize_per_tensor.Tensor_out" => quantize_by_tensors,
    "quantized_decomposed::quantize_per_tensor.out" => quantize,
    "quantized_decomposed::quantize_per_token.out" => quantize_per_token,
}

fn affine(scale: f64, zero_point: i32) -> Affine {
    let scale = scale as f32;
    Affine { scale, zero_point }
}

fn quantize(
    g: &mut Builder,
    x: Value,
    scale: f64,
    zero_point: i32,
    least: i32,
    greatest: i32,
    dtype: DType,
) -> Result<Value> {
    let quantizer = Quantizer {
        affine: affine(scale, zero_point),
        least,
        greatest,
    };
    g.quantize(x, quantizer, dtype)
}

fn dequantize(
    g: &mut Builder,
    q: Value,
    scale: f64,
    zero_point: i32,
    _limits_and_type: [Ignored; 3],
    result: Option<DType>,
) -> Result<Value> {
    let real = g.dequantize(q, affine(scale, zero_point))?;
    g.cast(real, result.unwrap_or(DType::F32))
}

fn add(
    g: &mut Builder,
    a: Value,
    (a_scale, a_zero_point): (f64, i32),
    _a_limits: [Ignored; 2],
    b: Value,
    (b_scale, b_zero_point): (f64, i32),
    _b_limits: [Ignored; 2],
    (scale, zero_point): (f64, i32),
    (least, greatest): (i32, i32),
) -> Result<Value> {
    let left = g.dequantize(a, affine(a_scale, a_zero_point))?;
    let right = g.dequantize(b, affine(b_scale, b_zero_point))?;
    let sum = g.add(left, right)?;
    quantize(g, sum, scale, zero_point, least, greatest, g.dtype(a))
}

/// The range and the type of a quantized result.
type Target = ((i32, i32), DType);

/// `clamp(round(x * (1 / scales)) + zero_points)`, with parameters that broadcast
fn quantize_with(
    g: &mut Builder,
    x: Value,
    [scales, zero_points]: [Value; 2],
    ((least, greatest), dtype): Target,
) -> Result<Value> {
    if !dtype.is_integer() {
        return Err(Error::invalid(format!("nothing is quantized to {dtype}")));
    }
    let (x, scales) = (g.cast(x, DType::F32)?, g.cast(scales, DType::F32)?);
    let inverse = g.div(1.0, scales)?;
    let steps = g.mul(x, inverse)?;
    let steps = g.unary(UnaryOp::Round, steps)?;

    let exact = if dtype.size() > 2 {
        DType::F64
    } else {
        DType::F32
    };
    let (steps, zero_points) = (g.cast(steps, exact)?, g.cast(zero_points, exact)?);
    let q = g.add(steps, zero_points)?;
    let q = g.clamp(q, f64::from(least), f64::from(greatest))?;
    g.cast(q, dtype)
}

fn quantize_by_tensors(
    g: &mut Builder,
    x: Value,
    scale: Value,
    zero_point: Value,
    target: Target,
) -> Result<Value> {
    let parameters = [g.reshape(scale, &[])?, g.reshape(zero_point, &[])?];
    quantize_with(g, x, parameters, target)
}

fn dequantize_by_tensors(
    g: &mut Builder,
    q: Value,
    scale: Value,
    zero_point: Value,
    _limits_and_type: [Ignored; 3],
    result: Option<DType>,
) -> Result<Value> {
    let (scale, zero_point) = (g.reshape(scale, &[])?, g.reshape(zero_point, &[])?);
    let real = dequantize_with(g, q, scale, Some(zero_point))?;
    g.cast(real, result.unwrap_or(DType::F32))
}

fn quantize_per_channel(
    g: &mut Builder,
    x: Value,
    scales: Value,
    zero_points: Value,
    dim: i64,
    target: Target,
) -> Result<Value> {
    let axis = axis(g, x, dim)?;
    let parameters = [
        aligned(g, scales, x, axis)?,
        aligned(g, zero_points, x, axis)?,
    ];
    quantize_with(g, x, parameters, target)
}

fn dequantize_per_channel(
    g: &mut Builder,
    q: Value,
    scales: Value,
    zero_points: Option<Value>,
    dim: i64,
    _limits_and_type: [Ignored; 3],
    result: Option<DType>,
) -> Result<Value> {
    let real = dequantize_along(g, q, scales, zero_points, axis(g, q, dim)?)?;
    g.cast(real, result.unwrap_or(DType::F32))
}

/// One parameter for each row along the last axis of `x`, shaped to broadcast.
fn per_token(g: &mut Builder, parameters: Value, x: Value) -> Result<Value> {
    let mut shape = g.shape(x);
    if let Some(width) = shape.last_mut() {
        *width = Dim::ONE;
    }
    g.reshape(parameters, &shape)
}

fn quantize_per_token(
    g: &mut Builder,
    x: Value,
    scales: Value,
    zero_points: Value,
    target: Target,
) -> Result<Value> {
    let parameters = [per_token(g, scales, x)?, per_token(g, zero_points, x)?];
    quantize_with(g, x, parameters, target)
}

fn dequantize_per_token(
    g: &mut Builder,
    q: Value,
    scales: Value,
    zero_points: Value,
    _limits_and_type: [Ignored; 3],
    result: DType,
) -> Result<Value> {
    let (scales, zero_points) = (per_token(g, scales, q)?, per_token(g, zero_points, q)?);
    let real = dequantize_with(g, q, scales, Some(zero_points))?;
    g.cast(real, result)
}

/// The `F64` scale that spreads zero and each row of `x` over the range, and the least and the
/// greatest of them in steps of that scale.
fn spread(
    g: &mut Builder,
    x: Value,
    (least, greatest): (i32, i32),
    epsilon: f64,
) -> Result<[Value; 3]> {
    let last = [g.rank(x) - 1];
    let (low, high) = (
        g.reduce(Reduction::Min, x, &last)?,
        g.reduce(Reduction::Max, x, &last)?,
    );
    let (low, high) = (g.cast(low, DType::F64)?, g.cast(high, DType::F64)?);
    let (low, high) = (g.min(low, 0.0)?, g.max(high, 0.0)?);

    let extent = g.sub(high, low)?;
    let scale = g.div(extent, f64::from(greatest) - f64::from(least))?;
    let scale = g.max(scale, epsilon)?;
    Ok([scale, g.div(low, scale)?, g.div(high, scale)?])
}

fn nearest_within(g: &mut Builder, x: Value, (least, greatest): (i32, i32)) -> Result<Value> {
    let x = g.cast(x, DType::F32)?;
    let x = g.unary(UnaryOp::Round, x)?;
    let x = g.cast(x, DType::I64)?;
    g.clamp(x, i64::from(least), i64::from(greatest))
}

fn choose(
    g: &mut Builder,
    x: Value,
    limits: (i32, i32),
    epsilon: f64,
    _dtype: Ignored,
) -> Result<[Value; 2]> {
    let x = flatten(g, x)?;
    let [scale, low, _] = spread(g, x, limits, epsilon)?;
    let zero_point = g.sub(f64::from(limits.0), low)?;
    Ok([scale, nearest_within(g, zero_point, limits)?])
}

fn choose_per_token(g: &mut Builder, x: Value, _dtype: Ignored) -> Result<[Value; 2]> {
    const LIMITS: (i32, i32) = (-128, 127);

    let x = at_least_1d(g, x)?;
    let [scale, low, high] = spread(g, x, LIMITS, f32::EPSILON.into())?;
    let (from_low, from_high) = (g.sub(-128.0, low)?, g.sub(127.0, high)?);
    let balance = g.add(low, high)?;
    let mostly_positive = g.gt(balance, 1.0)?;
    let zero_point = g.select(mostly_positive, from_low, from_high)?;
    Ok([scale, nearest_within(g, zero_point, LIMITS)?])
}
