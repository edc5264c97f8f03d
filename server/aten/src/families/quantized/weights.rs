//! Layers whose weights stay quantized: embeddings and matrix products.

use pteron_graph::{BinaryOp, Builder, Condition, Dim, Result, Value, WeightFormat};
use pteron_tensor::{DType, Tensor};

use super::{aligned, dequantize_along, dequantize_with, is_zero};
use crate::args::{Ignored, Out};
use crate::axes::{flatten, take, with_trailing};
use crate::families::linear::linear;
use crate::precision::widen;
use crate::registry::family;

family! {
    "quantized_decomposed::embedding_2bit.dtype_out" => typed_embedding(CRUMBS),
    "quantized_decomposed::embedding_2bit.out" => embedding(CRUMBS),
    "quantized_decomposed::embedding_4bit.dtype_out" => typed_embedding(NIBBLES),
    "quantized_decomposed::embedding_4bit.out" => embedding(NIBBLES),
    "quantized_decomposed::embedding_byte.dtype_out" => typed_embedding(BYTES),
    "quantized_decomposed::embedding_byte.out" => embedding(BYTES),
    "quantized_decomposed::mixed_linear.out" => mixed_linear,
    "quantized_decomposed::mixed_mm.out" => mixed_mm,
}

/// The lowest bit of each weight that a byte holds, in the weights' order.
type Packing = &'static [u8];

const BYTES: Packing = &[0];
const NIBBLES: Packing = &[4, 0];
const CRUMBS: Packing = &[0, 2, 4, 6];

/// Integers, their scales and their zero points. A row has one of each for a group of neighbours.
type Weights = (Value, (Value, Option<Value>));

/// Weights narrower than a byte are stored plus half their range.
fn unpack(g: &mut Builder, rows: Value, packing: Packing) -> Result<Value> {
    if packing == BYTES {
        return Ok(rows);
    }
    let [count, bytes] = g.dims(rows, "the weight")?;
    let range = 1i64 << (8 / packing.len());

    let shifts = g.constant(Tensor::from_vec(vec![packing.len()], packing.to_vec()))?;
    let rows = g.cast(rows, DType::U8)?;
    let rows = with_trailing(g, rows, 1)?;
    let fields = g.binary(BinaryOp::Shr, rows, shifts)?;
    let fields = g.binary(BinaryOp::And, fields, range - 1)?;
    let fields = g.cast(fields, DType::I8)?;
    let weights = g.sub(fields, range / 2)?;
    g.reshape_unchecked(weights, &[count, bytes * packing.len()])
}

/// The `F32` of `[N, K]` integers. If the groups do not divide a row, the last one is short.
fn dequantize_groups(g: &mut Builder, (q, (scales, zero_points)): Weights) -> Result<Value> {
    let [count, width] = g.dims(q, "the weight")?;
    let groups = if g.rank(scales) == 1 {
        Dim::ONE
    } else {
        g.dim(scales, 1)?
    };
    g.require(Condition::ge(&groups, 1), "a row must have a scale")?;
    let per_group = [count.clone(), groups.clone()];
    let scales = g.reshape(scales, &per_group)?;
    let zero_points = zero_points.filter(|&x| !is_zero(g, x));

    let (size, even) = (
        width.ceil_div(&groups),
        g.holds(Condition::eq(width.modulo(&groups), 0)),
    );
    if even && zero_points.is_none() && g.dtype(q) == DType::I8 {
        let width = g.pin(&width) as usize;
        return g.dequantize_rows(WeightFormat::Int8, q, scales, width);
    }

    let columns = g.iota(&width)?;
    let group_of_column = g.binary(BinaryOp::Div, columns, size.max(1))?;
    let mut spread = |parameters| {
        let parameters = g.reshape(parameters, &per_group)?;
        if !even {
            return take(g, parameters, 1, group_of_column);
        }
        let parameters = with_trailing(g, parameters, 1)?;
        let repeated = g.broadcast_to(parameters, &[&count, &groups, &size].map(Dim::from))?;
        g.reshape(repeated, &[count.clone(), width.clone()])
    };
    let (scales, zero_points) = (spread(scales)?, zero_points.map(spread).transpose()?);
    dequantize_with(g, q, scales, zero_points)
}

/// Only the rows that are looked up are dequantized.
fn look_up(
    g: &mut Builder,
    (table, (scales, zero_points)): Weights,
    packing: Packing,
    indices: Value,
    dtype: DType,
) -> Result<Value> {
    let list = flatten(g, indices)?;
    let mut pick = |x| g.gather(x, &[list], false);
    let (rows, parameters) = (
        pick(table)?,
        (pick(scales)?, zero_points.map(pick).transpose()?),
    );

    let rows = unpack(g, rows, packing)?;
    let real = dequantize_groups(g, (rows, parameters))?;
    let real = g.cast(real, dtype)?;
    let shape = [g.shape(indices), vec![g.dim(real, 1)?]].concat();
    g.reshape_unchecked(real, &shape)
}

fn embedding(
    packing: Packing,
) -> impl Fn(&mut Builder, Weights, [Ignored; 2], Value, Out) -> Result<Value> {
    move |g, weights, _limits, indices, Out(dtype)| look_up(g, weights, packing, indices, dtype)
}

fn typed_embedding(
    packing: Packing,
) -> impl Fn(&mut Builder, Weights, [Ignored; 2], Value, Ignored, Out) -> Result<Value> {
    move |g, weights, _limits, indices, _dtype, Out(dtype)| {
        look_up(g, weights, packing, indices, dtype)
    }
}

fn mixed_linear(
    g: &mut Builder,
    x: Value,
    weights: Weights,
    _dtype: Ignored,
    Out(dtype): Out,
) -> Result<Value> {
    let (x, weight) = (widen(g, x)?, dequantize_groups(g, weights)?);
    let y = linear(g, x, weight, None)?;
    g.cast(y, dtype)
}

/// The weight is `[inputs, outputs]`, with parameters for each input. Scaling the input in their
/// place lets the product read the integers.
fn mixed_mm(g: &mut Builder, x: Value, (q, (scales, zero_points)): Weights) -> Result<Value> {
    let [_, outputs] = g.dims(q, "the weight")?;
    g.dims::<2>(x, "the input")?;
    let weight = match zero_points {
        Some(zero_points) => {
            let (one, zero_points) = (g.scalar(DType::F32, 1.0)?, aligned(g, zero_points, q, 0)?);
            dequantize_with(g, q, one, Some(zero_points))?
        }
        None => {
            let ones = g.full(DType::F32, &[outputs], 1.0)?;
            dequantize_along(g, q, ones, None, 1)?
        }
    };
    let (rows, scales) = (widen(g, x)?, aligned(g, scales, x, 1)?);
    let rows = g.mul(rows, scales)?;
    let y = g.matmul(rows, weight)?;
    g.cast(y, g.dtype(x))
}
