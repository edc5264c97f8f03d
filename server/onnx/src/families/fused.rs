//! ONNX Runtime's fused and quantized operators, as the operators that they stand for.

use pteron_aten::fragments::{dequantize_with, linear, widen, with_bias, with_trailing};
use pteron_graph::{BinaryOp, Builder, Condition, Dim, Result, UnaryOp, Value, WeightFormat};
use pteron_tensor::{DType, Tensor};

use super::activation::{activate, along_as_in, parameters, self_gated};
use super::convolution::convolution;
use super::elementwise::unary;
use super::family;
use super::linear::{gemm, scaled_product};
use super::pooling::{average_of, spatial};
use super::quantized::{
    Steps, dequantize_linear, dynamic, integer_product, quantize_linear, quantized_output,
    real_bias, real_input,
};
use super::recurrent::quantized_lstm;
use crate::call::{Call, axis_of};

family! {
    "BiasGelu" => biased(UnaryOp::Gelu),
    "DequantizeLinear" => dequantize_linear,
    "DynamicQuantizeLSTM" => quantized_lstm,
    "DynamicQuantizeMatMul" => dynamic_matmul,
    "FastGelu" => biased(UnaryOp::GeluTanh),
    "FusedConv" => fused_convolution,
    "FusedGemm" => fused_gemm,
    "FusedMatMul" => fused_matmul,
    "Gelu" => unary(UnaryOp::Gelu),
    "MatMulIntegerToFloat" => integer_matmul,
    "MatMulNBits" => block_matmul,
    "QGemm" => quantized_gemm,
    "QLinearAdd" => quantized_binary(BinaryOp::Add),
    "QLinearAveragePool" => quantized_average,
    "QLinearConcat" => quantized_concat,
    "QLinearGlobalAveragePool" => quantized_global_average,
    "QLinearLeakyRelu" => quantized_activation("LeakyRelu"),
    "QLinearMul" => quantized_binary(BinaryOp::Mul),
    "QLinearSigmoid" => quantized_activation("Sigmoid"),
    "QLinearSoftmax" => quantized_softmax,
    "QLinearWhere" => quantized_choice,
    "QuantizeLinear" => quantize_linear,
    "QuickGelu" => self_gated(1.702),
}

fn biased(g: &mut Builder, call: &Call, op: UnaryOp) -> Result<Value> {
    let x = with_bias(g, call.input(0)?, call.optional(1)?)?;
    g.unary(op, x)
}

fn fused_convolution(g: &mut Builder, call: &Call) -> Result<Value> {
    let y = convolution(g, call)?;
    let y = with_bias(g, y, call.optional(3)?)?;
    let listed = call.or::<&[f32]>("activation_params", &[])?;
    match (
        call.get("activation")?,
        [0, 1].map(|i| listed.get(i).copied().map(f64::from)),
    ) {
        (None, _) => Ok(y),
        (Some("Clip"), [Some(least), Some(greatest)]) => g.clamp(y, least, greatest),
        (Some(name), parameters) => activate(g, y, name, parameters),
    }
}

fn fused_gemm(g: &mut Builder, call: &Call) -> Result<Value> {
    let (y, name) = (gemm(g, call)?, call.required("activation")?);
    activate(g, y, name, parameters(call, name, "activation_")?)
}

fn fused_matmul(g: &mut Builder, call: &Call) -> Result<Value> {
    let mut pair: [Value; 2] = call.inputs()?;
    for (x, name) in pair.iter_mut().zip(["transBatchA", "transBatchB"]) {
        if call.flag(name)? {
            *x = g.move_axis(*x, 0, g.rank(*x).saturating_sub(2))?;
        }
    }
    scaled_product(g, call, pair)
}

/// `sums * a_scale * b_scale + bias`
pub(super) fn scaled_sums(
    g: &mut Builder,
    sums: Value,
    [a, b]: [Value; 2],
    bias: Option<Value>,
) -> Result<Value> {
    let scales = g.mul(a, b)?;
    let y = dequantize_with(g, sums, scales, None)?;
    let y = with_bias(g, y, bias)?;
    g.cast(y, g.dtype(scales))
}

fn dynamic_matmul(g: &mut Builder, call: &Call) -> Result<Value> {
    let [a, scale, zero_point] = dynamic(g, call)?;
    let sums = integer_product(
        g,
        call,
        [a, call.input(1)?],
        [Some(zero_point), call.optional(3)?],
    )?;
    scaled_sums(g, sums, [scale, call.input(2)?], call.optional(4)?)
}

fn integer_matmul(g: &mut Builder, call: &Call) -> Result<Value> {
    let [a, b, a_scale, b_scale] = call.inputs()?;
    let sums = integer_product(g, call, [a, b], [call.optional(4)?, call.optional(5)?])?;
    scaled_sums(g, sums, [a_scale, b_scale], call.optional(6)?)
}

/// The weights are `[N, blocks, bytes]`, with a scale and perhaps a zero point for each block.
fn block_matmul(g: &mut Builder, call: &Call) -> Result<Value> {
    call.ignore(&["accuracy_level"]);
    let [x, stored, scales] = call.inputs()?;
    let (width, rows): (usize, usize) = (call.required("K")?, call.required("N")?);
    let (bits, block): (usize, usize) = (call.or("bits", 4)?, call.required("block_size")?);
    if ![2, 8].contains(&bits) {
        call.only("bits", 4)?;
    }
    g.require(
        Condition::ge(block.min(rows), 1),
        "the weights must not be empty",
    )?;
    let (rows, blocks) = (Dim::from(rows), width.div_ceil(block));
    let scales = g.reshape(scales, &[rows.clone(), blocks.into()])?;
    let stored = g.reshape(stored, &[rows.clone(), (blocks * block * bits / 8).into()])?;

    let weights = match call.optional(3)? {
        None if bits == 4 => {
            g.dequantize_rows(WeightFormat::Int4, stored, scales, blocks * block)?
        }
        given => {
            let zero_points = match given {
                Some(given) => block_zero_points(g, given, bits, &g.shape(scales))?,
                None => g.scalar(DType::I32, 1 << (bits - 1))?,
            };
            let weights = unpacked(g, stored, bits)?;
            let weights = g.reshape(weights, &[rows.clone(), blocks.into(), block.into()])?;
            let (scales, zero_points) = (
                with_trailing(g, scales, 1)?,
                with_trailing(g, zero_points, 1)?,
            );
            let weights = dequantize_with(g, weights, scales, Some(zero_points))?;
            g.reshape(weights, &[rows, (blocks * block).into()])?
        }
    };
    let (wide, weights) = (widen(g, x)?, g.slice(weights, 1, 0, width, 1)?);
    let y = linear(g, wide, weights, call.optional(5)?)?;
    g.cast(y, g.dtype(x))
}

/// They are floats, or are packed as the weights are.
fn block_zero_points(g: &mut Builder, given: Value, bits: usize, shape: &[Dim]) -> Result<Value> {
    if g.dtype(given).is_float() {
        return g.reshape(given, shape);
    }
    let bytes = g.reshape(given, &[shape[0].clone(), (&shape[1] * bits).ceil_div(8)])?;
    let all = unpacked(g, bytes, bits)?;
    g.slice(all, 1, 0, &shape[1], 1)
}

/// The fields of `[rows, bytes]`, the lowest of each byte first.
fn unpacked(g: &mut Builder, bytes: Value, bits: usize) -> Result<Value> {
    let shifts: Vec<u8> = (0..8).step_by(bits).collect();
    let shape = [g.dim(bytes, 0)?, g.dim(bytes, 1)? * shifts.len()];
    let shifts = g.constant(Tensor::from_vec(vec![shifts.len()], shifts))?;
    let bytes = with_trailing(g, bytes, 1)?;
    let fields = g.binary(BinaryOp::Shr, bytes, shifts)?;
    let fields = g.binary(BinaryOp::And, fields, (1i64 << bits) - 1)?;
    g.reshape(fields, &shape)
}

fn quantized_gemm(g: &mut Builder, call: &Call) -> Result<Value> {
    let outputs = i64::from(!call.flag("transB")?);
    let pair = [real_input(g, call, 0, 0)?, real_input(g, call, 3, outputs)?];
    let (y, alpha) = (scaled_product(g, call, pair)?, call.float("alpha", 1.0)?);
    let bias = real_bias(g, call, 6)?.map(|bias| g.mul(bias, alpha));
    let y = with_bias(g, y, bias.transpose()?)?;
    call.optional(7)?
        .map_or(Ok(y), |_| quantized_output(g, call, 7, y))
}

fn quantized_binary(g: &mut Builder, call: &Call, op: BinaryOp) -> Result<Value> {
    let (a, b) = (real_input(g, call, 0, 0)?, real_input(g, call, 3, 0)?);
    let y = g.binary(op, a, b)?;
    quantized_output(g, call, 6, y)
}

fn quantized_activation(g: &mut Builder, call: &Call, name: &str) -> Result<Value> {
    let x = real_input(g, call, 0, 0)?;
    let y = activate(g, x, name, parameters(call, name, "")?)?;
    quantized_output(g, call, 3, y)
}

fn quantized_softmax(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = real_input(g, call, 0, 0)?;
    let y = along_as_in(g, call, x, call.required("opset")?, Builder::softmax)?;
    quantized_output(g, call, 3, y)
}

/// The result's scale and zero point come first.
fn quantized_concat(g: &mut Builder, call: &Call) -> Result<Value> {
    let (first, positions) = (call.input(2)?, call.positions_from(2).step_by(3));
    let parts = positions.map(|position| real_input(g, call, position, 0));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let y = g.concat(&parts, axis_of(g, first, call.required("axis")?)?)?;
    Steps::at(call, 0, 0)?.quantize(g, call, y, g.dtype(first))
}

fn quantized_choice(g: &mut Builder, call: &Call) -> Result<Value> {
    let (a, b) = (real_input(g, call, 1, 0)?, real_input(g, call, 4, 0)?);
    let y = g.select(call.input(0)?, a, b)?;
    Steps::at(call, 7, 0)?.quantize(g, call, y, g.dtype(call.input(1)?))
}

fn quantized_average(g: &mut Builder, call: &Call) -> Result<Value> {
    call.only("channels_last", 0)?;
    let x = real_input(g, call, 0, 0)?;
    let y = average_of(g, call, x)?;
    quantized_output(g, call, 3, y)
}

fn quantized_global_average(g: &mut Builder, call: &Call) -> Result<Value> {
    call.only("channels_last", 0)?;
    let x = real_input(g, call, 0, 0)?;
    let y = g.mean(x, &spatial(g, x))?;
    quantized_output(g, call, 3, y)
}
