//! Quantization, and the operators on integers.
//!
//! The integer kernels take `I8`, so `U8` is moved down by 128 together with its zero point. The
//! compiler then finds the integer contractions in the reals that are spelled out here.

use pteron_aten::fragments::{
    aligned, dequantize_along, dequantize_with, flatten, is_zero, take, widen, with_trailing,
};
use pteron_graph::{
    Affine, BinaryOp, Builder, Condition, Dim, Error, Op, Quantizer, Reduction, Result, Term,
    UnaryOp, Value,
};
use pteron_tensor::DType;

use super::convolution::convolution_of;
use super::family;
use super::linear::product;
use super::reduction::extreme;
use crate::call::{Call, axis_of};

family! {
    "ConvInteger" => integer_convolution,
    "DequantizeLinear" => dequantize_linear,
    "DynamicQuantizeLinear" => dynamic,
    "MatMulInteger" => integer_matmul,
    "QLinearConv" => linear_convolution,
    "QLinearMatMul" => linear_matmul,
    "QuantizeLinear" => quantize_linear,
}

/// So many products of two `I8` add up to a number that `F32` holds.
const EXACT_TERMS: usize = 1024;

const UNIT: Affine = Affine {
    scale: 1.0,
    zero_point: 0,
};

/// The scales and the zero points of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Steps {
    pub(super) scales: Value,
    pub(super) zero_points: Option<Value>,
    /// Along which they vary, if there are several.
    pub(super) axis: i64,
    /// How many neighbours along it share one, or 0 if they are a vector.
    pub(super) block: usize,
}

impl Steps {
    /// From the input at `position` and the next.
    pub(super) fn at(call: &Call, position: usize, axis: i64) -> Result<Self> {
        Ok(Self {
            scales: call.input(position)?,
            zero_points: call.optional(position + 1)?,
            axis,
            block: 0,
        })
    }

    /// The one scale and zero point, if they are constants, for integers that `signed` has moved.
    fn affine(&self, g: &mut Builder, call: &Call, dtype: DType) -> Option<Affine> {
        let scale = call.number(g, self.scales)?.to_f64() as f32;
        let zero_point = (self.zero_points).map_or(Some(0.into()), |x| call.number(g, x))?;
        let zero_point = zero_point.to_i64() as i32 - if dtype == DType::U8 { 128 } else { 0 };
        let is_usual = matches!(dtype, DType::I8 | DType::U8) && (1e-30..1e30).contains(&scale);
        is_usual.then_some(Affine { scale, zero_point })
    }

    /// Parameters in a shape that broadcasts to that of `x`.
    fn spread(&self, g: &mut Builder, parameters: Value, x: Value) -> Result<Value> {
        if g.shape(parameters).iter().all(Dim::is_one) {
            return g.reshape(parameters, &[]);
        }
        let axis = axis_of(g, x, self.axis)?;
        match self.block {
            0 if g.rank(parameters) > 1 => Ok(parameters),
            0 => aligned(g, parameters, x, axis),
            block => {
                let positions = g.iota(g.dim(x, axis)?)?;
                let blocks = g.binary(BinaryOp::Div, positions, block as i64)?;
                take(g, parameters, axis, blocks)
            }
        }
    }

    pub(super) fn dequantize(&self, g: &mut Builder, call: &Call, q: Value) -> Result<Value> {
        check_zero_points(g, q, self.zero_points)?;
        if let Some(affine) = self.affine(g, call, g.dtype(q)) {
            let q = signed(g, q)?;
            return g.dequantize(q, affine);
        }
        if self.block == 0 && matches!(&g.shape(self.scales)[..], [count] if !count.is_one()) {
            return dequantize_along(
                g,
                q,
                self.scales,
                self.zero_points,
                axis_of(g, q, self.axis)?,
            );
        }
        let scales = self.spread(g, self.scales, q)?;
        let zero_points = self.zero_points.map(|x| self.spread(g, x, q)).transpose()?;
        dequantize_with(g, q, scales, zero_points)
    }

    /// `clamp(round(x / scales) + zero_points)`, in the type of the zero points or else in `dtype`
    pub(super) fn quantize(
        &self,
        g: &mut Builder,
        call: &Call,
        x: Value,
        dtype: DType,
    ) -> Result<Value> {
        let dtype = self.zero_points.map_or(dtype, |x| g.dtype(x));
        if !dtype.is_integer() || dtype.size() > 2 {
            return Err(Error::unsupported(format!(
                "quantizing to {dtype} is not supported"
            )));
        }
        let x = g.cast(x, DType::F32)?;
        if let Some(affine) = self.affine(g, call, dtype) {
            let (least, greatest) = (i8::MIN.into(), i8::MAX.into());
            let q = g.quantize(
                x,
                Quantizer {
                    affine,
                    least,
                    greatest,
                },
                DType::I8,
            )?;
            return if dtype == DType::U8 {
                flipped(g, q, dtype)
            } else {
                Ok(q)
            };
        }

        let scales = self.spread(g, self.scales, x)?;
        let scales = g.cast(scales, DType::F32)?;
        let steps = g.div(x, scales)?;
        let mut q = g.unary(UnaryOp::Round, steps)?;
        if let Some(zero_points) = self.zero_points {
            let zero_points = self.spread(g, zero_points, x)?;
            q = g.add(q, zero_points)?;
        }
        let count = 1i64 << (8 * dtype.size());
        let least = if dtype.is_unsigned() { 0 } else { -count / 2 };
        let q = g.clamp(q, least, least + count - 1)?;
        g.cast(q, dtype)
    }
}

fn check_zero_points(g: &Builder, q: Value, zero_points: Option<Value>) -> Result<()> {
    match zero_points.map(|x| g.dtype(x)) {
        Some(dtype) if dtype != g.dtype(q) => Err(Error::malformed(format!(
            "a tensor of {} can't have a zero point of {dtype}",
            g.dtype(q)
        ))),
        _ => Ok(()),
    }
}

/// `I8` plus 128 as `U8`, or the reverse.
fn flipped(g: &mut Builder, q: Value, dtype: DType) -> Result<Value> {
    let bits = g.binary(BinaryOp::Xor, q, 0x80)?;
    g.cast(bits, dtype)
}

/// `I8` as it is, and `U8` less 128.
fn signed(g: &mut Builder, q: Value) -> Result<Value> {
    let operands = |x: Value, term| match &g.graph()[x].op {
        Op::Map(formula) if formula.as_single() == Some(term) => Some(&g.graph()[x].inputs),
        _ => None,
    };
    let is_top_bit = |mut x: Value| {
        while g.graph()[x].op.is_view() {
            x = g.graph()[x].inputs[0];
        }
        matches!(&g.graph()[x].op, Op::Const(bits) if bits.0.bytes()[..] == [0x80])
    };
    let bits =
        operands(q, Term::Cast(0)).and_then(|x| operands(x[0], Term::Binary(BinaryOp::Xor, 0, 1)));
    let source = bits.filter(|x| g.dtype(x[0]) == DType::I8 && is_top_bit(x[1]));
    match (g.dtype(q), source.map(|x| x[0])) {
        (DType::I8, _) => Ok(q),
        (DType::U8, Some(source)) => Ok(source),
        (DType::U8, None) => flipped(g, q, DType::I8),
        (dtype, _) => Err(Error::invalid(format!(
            "expected int8 or uint8, but got {dtype}"
        ))),
    }
}

fn linear_steps(call: &Call) -> Result<Steps> {
    Ok(Steps {
        block: call.or("block_size", 0)?,
        ..Steps::at(call, 1, call.int("axis", 1)?)?
    })
}

fn output_type(call: &Call, default: DType) -> Result<DType> {
    match call.int("output_dtype", 0)? {
        0 => Ok(default),
        _ => call.required("output_dtype"),
    }
}

pub(super) fn quantize_linear(g: &mut Builder, call: &Call) -> Result<Value> {
    call.ignore(&["saturate", "precision"]);
    linear_steps(call)?.quantize(g, call, call.input(0)?, output_type(call, DType::U8)?)
}

pub(super) fn dequantize_linear(g: &mut Builder, call: &Call) -> Result<Value> {
    let steps = linear_steps(call)?;
    let real = steps.dequantize(g, call, call.input(0)?)?;
    g.cast(real, output_type(call, g.dtype(steps.scales))?)
}

/// `U8` whose steps span zero and the whole of the first input, then their scale and zero point.
pub(super) fn dynamic(g: &mut Builder, call: &Call) -> Result<[Value; 3]> {
    let x = widen(g, call.input(0)?)?;
    let all = flatten(g, x)?;
    let [low, high] = [Reduction::Min, Reduction::Max].map(|how| {
        let extreme = extreme(g, how, all, &[0])?;
        let extreme = g.squeeze(extreme, &[0])?;
        g.binary(how.operator(), extreme, 0.0)
    });
    let (low, high) = (low?, high?);
    let extent = g.sub(high, low)?;
    let scale = g.div(extent, 255.0)?;
    let scale = g.select(extent, scale, 1.0)?;

    let steps = |zero_points| Steps {
        scales: scale,
        zero_points,
        axis: 0,
        block: 0,
    };
    let depth = g.unary(UnaryOp::Neg, low)?;
    let zero_point = steps(None).quantize(g, call, depth, DType::U8)?;
    Ok([
        steps(Some(zero_point)).quantize(g, call, x, DType::U8)?,
        scale,
        zero_point,
    ])
}

/// The real values of the input at `position`, whose scales and zero points follow it.
pub(super) fn real_input(
    g: &mut Builder,
    call: &Call,
    position: usize,
    axis: i64,
) -> Result<Value> {
    Steps::at(call, position + 1, axis)?.dequantize(g, call, call.input(position)?)
}

/// Quantizes a result by the inputs from `position` on, in the type of the first input.
pub(super) fn quantized_output(
    g: &mut Builder,
    call: &Call,
    position: usize,
    y: Value,
) -> Result<Value> {
    Steps::at(call, position, -2)?.quantize(g, call, y, g.dtype(call.input(0)?))
}

/// A bias of `I32`, in steps of the products of inputs 1 and 4.
pub(super) fn real_bias(g: &mut Builder, call: &Call, position: usize) -> Result<Option<Value>> {
    let scales = g.mul(call.input(1)?, call.input(4)?)?;
    (call
        .optional(position)?
        .map(|bias| dequantize_with(g, bias, scales, None)))
    .transpose()
}

fn linear_convolution(g: &mut Builder, call: &Call) -> Result<Value> {
    let operands = [real_input(g, call, 0, 1)?, real_input(g, call, 3, 0)?];
    let bias = real_bias(g, call, 8)?;
    let y = convolution_of(g, call, operands, bias)?;
    quantized_output(g, call, 6, y)
}

fn linear_matmul(g: &mut Builder, call: &Call) -> Result<Value> {
    let operands = [real_input(g, call, 0, -2)?, real_input(g, call, 3, -1)?];
    let y = product(g, operands)?;
    quantized_output(g, call, 6, y)
}

fn integer_convolution(g: &mut Builder, call: &Call) -> Result<Value> {
    let scales = g.scalar(DType::F32, 1.0)?;
    let mut centered = |position| {
        let steps = Steps {
            scales,
            zero_points: call.optional(2 + position)?,
            axis: 0,
            block: 0,
        };
        steps.dequantize(g, call, call.input(position)?)
    };
    let operands = [centered(0)?, centered(1)?];
    let y = convolution_of(g, call, operands, None)?;
    let y = g.unary(UnaryOp::Round, y)?;
    g.cast(y, DType::I32)
}

fn integer_matmul(g: &mut Builder, call: &Call) -> Result<Value> {
    integer_product(
        g,
        call,
        call.inputs()?,
        [call.optional(2)?, call.optional(3)?],
    )
}

/// `(a - za) @ (b - zb)` exactly, as `a @ b - za * sum(b) - (sum(a) - count * za) * zb`
pub(super) fn integer_product(
    g: &mut Builder,
    call: &Call,
    [a, b]: [Value; 2],
    [za, zb]: [Option<Value>; 2],
) -> Result<Value> {
    if g.rank(b) == 1 {
        let column = g.unsqueeze(b, 1)?;
        let y = integer_product(g, call, [a, column], [za, zb])?;
        return g.squeeze(y, &[g.rank(y) - 1]);
    }
    if g.rank(a) == 1 {
        let row = g.unsqueeze(a, 0)?;
        let y = integer_product(g, call, [row, b], [za, zb])?;
        return g.squeeze(y, &[g.rank(y) - 2]);
    }
    if g.rank(a) == 0 || g.rank(b) == 0 {
        return Err(Error::invalid("an operand of a product must have an axis"));
    }

    let mut zero = |x, given: Option<Value>| {
        check_zero_points(g, x, given)?;
        let given = given.map_or_else(|| g.scalar(g.dtype(x), 0), Ok)?;
        let moved = signed(g, given)?;
        g.cast(moved, DType::I32)
    };
    let (za, zb) = (zero(a, za)?, zero(b, zb)?);
    let za = with_trailing(g, za, usize::from(g.rank(za) == 1))?;
    let (a, b) = (signed(g, a)?, signed(g, b)?);
    let axes = [g.rank(a) - 1, g.rank(b) - 2];
    let count = g.dim(b, axes[1])?;
    g.require(
        Condition::eq(g.dim(a, axes[0])?, &count),
        "the inner sizes must agree",
    )?;

    let mut total = |x, axis| {
        let wide = g.cast(x, DType::I32)?;
        g.reduce(Reduction::Sum, wide, &[axis])
    };
    let (row_sums, column_sums) = (total(a, axes[0])?, total(b, axes[1])?);
    let excess = g.mul(za, column_sums)?;
    let mut y = g.unary(UnaryOp::Neg, excess)?;

    let runs = g.pin(&count.ceil_div(EXACT_TERMS)).max(1);
    for run in 0..runs {
        let start = Dim::new(run) * EXACT_TERMS;
        let length = if run + 1 == runs {
            &count - &start
        } else {
            EXACT_TERMS.into()
        };
        let mut part = |x, axis| {
            let part = g.slice(x, axis, &start, &length, 1)?;
            g.dequantize(part, UNIT)
        };
        let (left, right) = (part(a, axes[0])?, part(b, axes[1])?);
        let sums = g.matmul(left, right)?;
        let sums = g.cast(sums, DType::I32)?;
        y = g.add(sums, y)?;
    }

    if call.number(g, zb).is_some_and(|zb| !zb.to_bool()) || is_cast_of_zeros(g, zb) {
        return Ok(y);
    }
    let offset = g.mul(za, count)?;
    let centered_sums = g.sub(row_sums, offset)?;
    let excess = g.mul(centered_sums, zb)?;
    g.sub(y, excess)
}

fn is_cast_of_zeros(g: &Builder, x: Value) -> bool {
    matches!(g.graph()[x].inputs[..], [source] if is_zero(g, source))
}
