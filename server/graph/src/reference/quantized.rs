//! Quantized operators, as the float operators that they stand for.

use pteron_tensor::{DType, Scalar, Tensor};

use super::indices;
use crate::{Activations, WeightFormat};

/// XNNPACK's choice of parameters, in `f32` as it makes it.
pub(super) fn quantize_dynamic(x: &Tensor, axis: usize) -> Tensor {
    let width: usize = x.shape()[axis..].iter().product();
    let rows = x.elements::<f32>().unwrap_or_default().chunks(width.max(1));
    let rounded = rows.flat_map(|row| {
        let (low, high) = (row.iter()).fold((0f32, 0f32), |(lo, hi), &x| (lo.min(x), hi.max(x)));
        let finite = row.iter().all(|x| x.is_finite());
        let multiplier = Some(255.0 / (high - low)).filter(|x| x.is_finite());
        let multiplier = multiplier.unwrap_or(1.0);
        let zero = (-128.0 - low * multiplier)
            .round_ties_even()
            .clamp(-128.0, 127.0);
        row.iter().map(move |x| {
            let q = ((x * multiplier).round_ties_even() + zero).clamp(-128.0, 127.0);
            if finite {
                (q - zero) * multiplier.recip()
            } else {
                f32::NAN
            }
        })
    });
    Tensor::from_vec(x.shape().to_vec(), rounded.collect())
}

/// `[N, width]`. The data may have any shape whose rows follow each other.
pub(super) fn dequantize(
    format: WeightFormat,
    data: &Tensor,
    scales: &Tensor,
    width: usize,
) -> Tensor {
    let (shape, groups) = ([scales.shape()[0], width], scales.shape()[1]);
    let real = indices(&shape).map(|[row, column]| {
        let bytes = &data.bytes()[row * format.row_size(width)..];
        let q = match format {
            WeightFormat::Int8 => bytes[column] as i8,
            WeightFormat::Int4 => (bytes[column / 2] >> (column % 2 * 4) & 15) as i8 - 8,
        };
        f32::from(q)
            * scales
                .get(row * groups + column / (width / groups))
                .to_f64() as f32
    });
    Tensor::from_vec(shape.to_vec(), real.collect())
}

/// The inputs of the float contraction that a quantized one stands for. A row of `x` starts at `axis`.
pub(super) fn real_inputs(
    activations: Activations,
    axis: usize,
    weights: Tensor,
    inputs: &[Tensor],
) -> Vec<Tensor> {
    let x = &inputs[0];
    let x = match activations {
        Activations::Static(affine) => {
            let real = x
                .scalars()
                .map(|q| Scalar::Float(affine.dequantize(q.to_i64()).into()));
            Tensor::from_scalars(DType::F32, x.shape().to_vec(), real)
        }
        Activations::Dynamic => quantize_dynamic(x, axis),
        Activations::Float => x.clone(),
    };
    [&[x, weights], &inputs[3..]].concat()
}
