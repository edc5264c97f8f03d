//! The graphs that between them reach every kernel and library. Their sizes leave tiles part full.

use pteron_graph::{
    Affine, Attention, BinaryOp, Dim, Op, PoolKind, Quantizer, Reduction, Result, Type, UnaryOp,
    Value, WeightFormat, Window,
};
use pteron_tensor::{DType, Tensor};

use super::trial::Sketch;

pub(super) struct Check {
    pub(super) name: &'static str,
    pub(super) build: fn(&mut Sketch) -> Result<Vec<Value>>,
    /// Whether a library could run it, and a model's precision bears on it.
    pub(super) is_heavy: bool,
    /// The switch of a library that every version of takes this check, at every precision.
    pub(super) library: Option<&'static str>,
}

const fn check(
    name: &'static str,
    is_heavy: bool,
    build: fn(&mut Sketch) -> Result<Vec<Value>>,
) -> Check {
    Check {
        name,
        build,
        is_heavy,
        library: None,
    }
}

impl Check {
    const fn by(self, library: &'static str) -> Self {
        let library = Some(library);
        Self { library, ..self }
    }
}

pub(super) const CHECKS: &[Check] = &[
    check("real functions", false, real_functions),
    check("integer functions", false, integer_functions),
    check("half-precision casts", false, half_casts),
    check("random numbers", false, random_numbers),
    check("gather and scatter", false, gather_and_scatter),
    check("reductions", false, reductions),
    check("sorts and running totals", false, sorts),
    check("softmax and norm", false, rows),
    check("pooling", false, pooling),
    check("Fourier transform", false, fourier),
    check("int8 convolution", false, static_convolution),
    check("int8 product, dynamic", false, |g| {
        dynamic_product(g, WeightFormat::Int8, 1)
    }),
    check("4-bit product, dynamic", false, |g| {
        dynamic_product(g, WeightFormat::Int4, 3)
    }),
    check("4-bit product", false, |g| narrow_product(g, 3)),
    check("4-bit product, many rows", false, |g| narrow_product(g, 70)),
    check("4-bit lookup", false, narrow_lookup),
    check("sampling", false, sampling),
    check("product, few rows", true, |g| layers(g, 3)),
    check("product", true, |g| layers(g, 70)).by("cublas"),
    check("batched product", true, batched_product),
    check("rotary angles", true, rotary_angles),
    check("convolution", true, |g| convolution(g, 1)).by("cudnn"),
    check("depthwise convolution", true, |g| convolution(g, 16)),
    check("attention", true, |g| attention(g, 72, false, false)),
    check("attention, causal", true, |g| attention(g, 72, true, false)),
    check("attention, masked", true, |g| attention(g, 72, false, true)),
    check("attention, padded", true, padded_attention),
    check("attention, decoding", true, |g| {
        attention(g, 1, false, true)
    }),
];

fn real_functions(g: &mut Sketch) -> Result<Vec<Value>> {
    use UnaryOp::*;

    let (x, row) = (g.reals(&[37, 41])?, g.reals(&[41])?);
    let x = g.mul(x, row)?;
    let mut total = g.transpose(x, 0, 1)?;
    let x = total;
    for op in [
        Exp, Expm1, Log1p, Sin, Cos, Tan, Asin, Atan, Sinh, Tanh, Erf, Sigmoid, Gelu, GeluTanh,
        Silu, HardSwish, Round,
    ] {
        let term = g.unary(op, x)?;
        total = g.add(total, term)?;
    }
    Ok(vec![total])
}

fn integer_functions(g: &mut Sketch) -> Result<Vec<Value>> {
    use BinaryOp::*;

    let (a, b) = (g.indices(&[300], 1 << 40)?, g.indices(&[300], 9)?);
    let (a, b) = (g.sub(a, 1i64 << 39)?, g.add(b, 1i64)?);
    let mut total = g.iota(300usize)?;
    for op in [Mul, FloorDiv, Rem, Mod, Pow, Min, And, Shl, Shr] {
        let term = g.binary(op, a, b)?;
        total = g.binary(Xor, total, term)?;
    }
    Ok(vec![total])
}

/// A number that is scaled to an integer shows every bit of its rounding.
fn half_casts(g: &mut Sketch) -> Result<Vec<Value>> {
    let x = g.reals(&[1000])?;
    let rounded = |dtype| {
        let narrow = g.cast(x, dtype)?;
        let wide = g.cast(narrow, DType::F32)?;
        let scaled = g.mul(wide, 2f64.powi(40))?;
        g.cast(scaled, DType::I64)
    };
    [DType::F16, DType::BF16].into_iter().map(rounded).collect()
}

/// Both evaluators should find about a quarter of their draws below a quarter.
fn random_numbers(g: &mut Sketch) -> Result<Vec<Value>> {
    let draws = g.random(&[Dim::new(20_000)])?;
    let low = g.lt(draws, 0.25)?;
    let low = g.cast(low, DType::F32)?;
    let share = g.mean(low, &[0])?;
    let twentieths = g.mul(share, 20.0)?;
    Ok(vec![g.unary(UnaryOp::Round, twentieths)?])
}

fn gather_and_scatter(g: &mut Sketch) -> Result<Vec<Value>> {
    let (data, updates, rows) = (
        g.reals(&[50, 7])?,
        g.reals(&[300, 7])?,
        g.indices(&[300], 50)?,
    );
    Ok(vec![
        g.gather(data, &[rows], false)?,
        g.scatter(data, &[rows], updates, None, false)?,
        g.scatter(data, &[rows], updates, Some(Reduction::Sum), false)?,
    ])
}

fn reductions(g: &mut Sketch) -> Result<Vec<Value>> {
    let x = g.reals(&[3, 700, 19])?;
    let positive = g.unary(UnaryOp::Abs, x)?;
    let flat = g.reshape(x, &[Dim::new(3 * 700 * 19)])?;
    Ok(vec![
        g.reduce(Reduction::Sum, x, &[1])?,
        g.reduce(Reduction::Sum, positive, &[0, 1, 2])?,
        g.reduce(Reduction::Max, x, &[2])?,
        g.arg_reduce(x, 1, true)?,
        g.arg_reduce(flat, 0, true)?,
    ])
}

fn sorts(g: &mut Sketch) -> Result<Vec<Value>> {
    let x = g.indices(&[3, 1000], 200)?;
    Ok(vec![
        g.arg_sort(x, 1, true)?,
        g.cumulative(Reduction::Sum, x, 1)?,
        g.cumulative(Reduction::Sum, x, 0)?,
    ])
}

fn rows(g: &mut Sketch) -> Result<Vec<Value>> {
    let mut results = Vec::new();
    for width in [77, 776, 3001] {
        let (x, vectors) = (
            g.reals(&[5, width])?,
            [g.weights(&[width])?, g.weights(&[width])?],
        );
        results.extend([g.softmax(x, 1)?, g.norm(x, true, 1e-5, vectors.map(Some))?]);
    }
    Ok(results)
}

fn window(stride: usize) -> Window {
    Window {
        stride: [stride; 2],
        pad_before: [1, 1],
        pad_after: [1, 1],
        ..Window::new([3, 3])
    }
}

fn pooling(g: &mut Sketch) -> Result<Vec<Value>> {
    let x = g.reals(&[2, 9, 11, 5])?;
    let kinds = [PoolKind::Max, PoolKind::Sum, PoolKind::ArgMax];
    (kinds.into_iter().map(|kind| g.pool(kind, x, window(2)))).collect()
}

fn fourier(g: &mut Sketch) -> Result<Vec<Value>> {
    let x = g.reals(&[3, 4 * 2 * 5 * 7, 2])?;
    Ok(vec![g.fft(x, 1, false)?, g.fft(x, 1, true)?])
}

fn static_convolution(g: &mut Sketch) -> Result<Vec<Value>> {
    let quantizer = |scale| Quantizer {
        affine: Affine {
            scale,
            zero_point: 3,
        },
        least: -128,
        greatest: 127,
    };
    let (x, fine) = (g.reals(&[1, 9, 9, 6])?, quantizer(1.0 / 128.0));
    let q = g.quantize(x, fine, DType::I8)?;
    let x = g.dequantize(q, fine.affine)?;

    let (filter, scales) = (g.bytes(DType::I8, &[20, 3, 3, 6])?, g.scales(&[20])?);
    let filter = g.dequantize_channels(filter, scales, 0)?;
    let y = g.conv(x, filter, window(1), 1)?;
    Ok(vec![g.quantize(y, quantizer(1.0 / 32.0), DType::I8)?])
}

fn table(g: &mut Sketch, format: WeightFormat, groups: usize) -> Result<Value> {
    let dtype = match format {
        WeightFormat::Int8 => DType::I8,
        WeightFormat::Int4 => DType::U8,
    };
    let (data, scales) = (
        g.bytes(dtype, &[40, format.row_size(96)])?,
        g.scales(&[40, groups])?,
    );
    g.dequantize_rows(format, data, scales, 96)
}

fn dynamic_product(g: &mut Sketch, format: WeightFormat, groups: usize) -> Result<Vec<Value>> {
    let (x, weights) = (g.reals(&[20, 96])?, table(g, format, groups)?);
    let (x, weights) = (g.quantize_dynamic(x, 1)?, g.transpose(weights, 0, 1)?);
    Ok(vec![g.matmul(x, weights)?])
}

fn narrow_product(g: &mut Sketch, rows: usize) -> Result<Vec<Value>> {
    let (x, weights) = (g.reals(&[rows, 96])?, table(g, WeightFormat::Int4, 3)?);
    let weights = g.transpose(weights, 0, 1)?;
    Ok(vec![g.matmul(x, weights)?])
}

fn narrow_lookup(g: &mut Sketch) -> Result<Vec<Value>> {
    let (data, scales) = (g.bytes(DType::U8, &[40, 48])?, g.scales(&[40, 3])?);
    let rows = [g.indices(&[9], 40)?];
    let (data, scales) = (
        g.gather(data, &rows, false)?,
        g.gather(scales, &rows, false)?,
    );
    Ok(vec![g.dequantize_rows(
        WeightFormat::Int4,
        data,
        scales,
        96,
    )?])
}

fn sampling(g: &mut Sketch) -> Result<Vec<Value>> {
    let settings = [
        [0.0, 0.0, 1.0, 0.5],
        [1.0, 0.0, 1.0, 0.3],
        [0.1, 40.0, 1.0, 0.6],
        [0.02, 900.0, 0.8, 0.9],
    ];
    let settings = g.constant(Tensor::from_vec::<f64>(vec![4, 4], settings.concat()))?;
    let inputs = vec![g.reals(&[4, 9000])?, settings];
    Ok(vec![g.push(
        Op::Sample,
        inputs,
        Type::new(DType::I64, [4.into()]),
    )?])
}

/// One product for each way that an activation can be applied, the first with a residual.
fn layers(g: &mut Sketch, rows: usize) -> Result<Vec<Value>> {
    let (x, residual) = (g.reals(&[rows, 40])?, g.reals(&[rows, 72])?);
    let linear = |g: &mut Sketch| {
        let (weights, bias) = (g.weights(&[72, 40])?, g.weights(&[72])?);
        let weights = g.transpose(weights, 0, 1)?;
        let product = g.matmul(x, weights)?;
        g.add(product, bias)
    };
    let [a, b, c] = [linear(g)?, linear(g)?, linear(g)?];
    let a = g.add(a, residual)?;
    Ok(vec![
        g.binary(BinaryOp::Max, a, 0.0)?,
        g.unary(UnaryOp::Gelu, b)?,
        g.unary(UnaryOp::GeluTanh, c)?,
    ])
}

fn batched_product(g: &mut Sketch) -> Result<Vec<Value>> {
    let (a, b) = (g.reals(&[3, 24, 16])?, g.reals(&[3, 24, 40])?);
    let a = g.transpose(a, 1, 2)?;
    Ok(vec![g.matmul(a, b)?])
}

/// Positions this large must stay apart at every precision.
fn rotary_angles(g: &mut Sketch) -> Result<Vec<Value>> {
    let (positions, frequencies) = (g.indices(&[1, 40], 30_000)?, g.weights(&[16, 1])?);
    let positions = g.cast(positions, DType::F32)?;
    let angles = g.matmul(frequencies, positions)?;
    Ok(vec![g.unary(UnaryOp::Sin, angles)?])
}

/// With a batch norm, a residual and a ReLU.
fn convolution(g: &mut Sketch, groups: usize) -> Result<Vec<Value>> {
    let (x, residual) = (g.reals(&[2, 11, 11, 16])?, g.reals(&[2, 6, 6, 16])?);
    let (filter, scale, bias) = (
        g.weights(&[16, 3, 3, 16 / groups])?,
        g.weights(&[16])?,
        g.weights(&[16])?,
    );
    let y = g.conv(x, filter, window(2), groups)?;
    let y = g.mul(y, scale)?;
    let y = g.add(y, bias)?;
    let y = g.add(y, residual)?;
    Ok(vec![g.binary(BinaryOp::Max, y, 0.0)?])
}

fn attention(g: &mut Sketch, queries: usize, causal: bool, masked: bool) -> Result<Vec<Value>> {
    let keys = if queries == 1 { 150 } else { queries };
    let operands = [
        g.reals(&[1, queries, 2, 16])?,
        g.reals(&[1, keys, 1, 16])?,
        g.reals(&[1, keys, 1, 16])?,
    ];
    let mask = masked
        .then(|| g.reals(&[1, 1, queries, keys]))
        .transpose()?;
    let attention = Attention {
        scale: 0.75.into(),
        causal,
        zero_masked_rows: false,
        mask_replaces: false,
    };
    Ok(vec![g.attention(attention, operands, mask)?])
}

/// Each query sees only the keys well after it, so rows begin hidden, and the last ones are all hidden.
fn padded_attention(g: &mut Sketch) -> Result<Vec<Value>> {
    let (x, square) = (g.reals(&[1, 144, 1, 16])?, [1, 1, 144, 144].map(Dim::new));
    let (query, key) = (g.positions(&square, 2)?, g.positions(&square, 3)?);
    let ahead = g.sub(key, query)?;
    let hidden = g.lt(ahead, 8i64)?;
    let mask = g.select(hidden, f64::NEG_INFINITY, 0.0)?;
    let attention = Attention {
        scale: 0.25.into(),
        causal: false,
        zero_masked_rows: true,
        mask_replaces: false,
    };
    Ok(vec![g.attention(attention, [x; 3], Some(mask))?])
}
