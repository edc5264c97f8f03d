//! Matrix products, sliding windows and attention.

use pteron_tensor::{DType, Scalar, Tensor};

use super::rows::log_softmax;
use super::scalar::{fold, order};
use super::{at, binary, indices, unary};
use crate::{Activation, Attention, BinaryOp, Epilogue, PoolKind, Reduction, Result, Window};

pub(super) fn matmul(
    inputs: &[Tensor],
    epilogue: &Epilogue,
    shape: &[usize],
) -> Result<Vec<Scalar>> {
    let (a, b) = (&inputs[0], &inputs[1]);
    let rank = shape.len();
    let (m, k, n) = (shape[rank - 2], a.shape()[rank - 1], shape[rank - 1]);
    let b_step = if b.shape().len() == 2 { 0 } else { k * n };

    let sums = indices(&[shape[..rank - 2].iter().product(), m, n])
        .map(|[batch, row, column]| {
            let (left, right) = ((batch * m + row) * k, batch * b_step + column);
            dot(
                a.dtype(),
                (0..k).map(|i| (a.get(left + i), b.get(right + i * n))),
            )
        })
        .collect();
    finish(sums, inputs, epilogue, n)
}

pub(super) fn conv(
    inputs: &[Tensor],
    window: &Window,
    groups: usize,
    epilogue: &Epilogue,
    shape: &[usize],
) -> Result<Vec<Scalar>> {
    let (x, filter) = (&inputs[0], &inputs[1]);
    let (depth, outputs) = (filter.shape()[3], shape[3]);

    let sums = indices(shape).map(|[image, row, column, output]| {
        let first = output / (outputs / groups) * depth;
        let pairs = taps(x, window, [row, column]).flat_map(|([i, j], [y, z])| {
            (0..depth).map(move |c| {
                (
                    at(x, [image, y, z, first + c]),
                    at(filter, [output, i, j, c]),
                )
            })
        });
        dot(x.dtype(), pairs)
    });
    finish(sums.collect(), inputs, epilogue, outputs)
}

pub(super) fn pool(
    x: &Tensor,
    kind: PoolKind,
    window: &Window,
    shape: &[usize],
) -> Result<Vec<Scalar>> {
    let pooled = indices(shape).map(|[image, row, column, channel]| {
        let entries = taps(x, window, [row, column])
            .map(|(_, [y, z])| (at(x, [image, y, z, channel]), y * x.shape()[2] + z));
        match kind {
            PoolKind::Max => fold(Reduction::Max, x.dtype(), entries.map(|entry| entry.0)),
            PoolKind::Sum => fold(Reduction::Sum, x.dtype(), entries.map(|entry| entry.0)),
            PoolKind::ArgMax => {
                let beats = |a: Scalar, b| a.to_f64().is_nan() || order(x.dtype(), a, b).is_gt();
                let best =
                    entries.reduce(|best, new| if beats(new.0, best.0) { new } else { best });
                Ok(Scalar::Int(best.map_or(0, |best| best.1 as i64)))
            }
        }
    });
    pooled.collect()
}

pub(super) fn attention(attention: &Attention, inputs: &[Tensor], shape: &[usize]) -> Vec<Scalar> {
    let (q, k, v, mask) = (&inputs[0], &inputs[1], &inputs[2], inputs.get(3));
    let (keys, sharing, depth) = (k.shape()[1], shape[2] / k.shape()[2], k.shape()[3]);

    let rows = indices(&shape[..3]).flat_map(|[batch, query, head]| {
        let score = |key| {
            if attention.causal && key > query {
                return f64::NEG_INFINITY;
            }
            let pair = |i| {
                (
                    at(q, [batch, query, head, i]),
                    at(k, [batch, key, head / sharing, i]),
                )
            };
            let bias = mask.map_or(0.0, |mask| at(mask, [batch, head, query, key]).to_f64());
            if attention.mask_replaces && bias != 0.0 {
                return bias;
            }
            attention.scale.to_f64() * dot(DType::F64, (0..depth).map(pair)).to_f64() + bias
        };
        let scores: Vec<_> = (0..keys).map(score).collect();
        let silent = attention.zero_masked_rows && scores.iter().all(|&x| x == f64::NEG_INFINITY);
        let weight = |log: f64| Scalar::Float(if silent { 0.0 } else { log.exp() });
        let weights: Vec<_> = log_softmax(&scores).map(weight).collect();

        (0..shape[3]).map(move |i| {
            let values = (0..keys).map(|key| at(v, [batch, key, head / sharing, i]));
            dot(DType::F64, weights.iter().copied().zip(values))
        })
    });
    rows.collect()
}

fn dot(dtype: DType, pairs: impl Iterator<Item = (Scalar, Scalar)>) -> Scalar {
    if dtype.is_float() {
        return Scalar::Float(pairs.fold(0.0, |sum, (a, b)| sum + a.to_f64() * b.to_f64()));
    }
    let products = pairs.map(|(a, b)| a.to_i64().wrapping_mul(b.to_i64()));
    Scalar::Int(products.fold(0, i64::wrapping_add))
}

/// The taps of the window at `place` that fall inside `x`: where in the window, and where in `x`.
///
/// It visits no others, since a window can be far larger than any tensor.
fn taps(
    x: &Tensor,
    window: &Window,
    place: [usize; 2],
) -> impl Iterator<Item = ([usize; 2], [usize; 2])> {
    let along = move |axis: usize| {
        let (start, step) = (place[axis] * window.stride[axis], window.dilation[axis]);
        let (padding, size) = (window.pad_before[axis], x.shape()[axis + 1]);
        let before = |limit: usize| {
            limit
                .saturating_sub(start)
                .div_ceil(step)
                .min(window.kernel[axis])
        };
        let end = if x.is_empty() {
            0
        } else {
            before(padding + size)
        };
        (before(padding)..end).map(move |tap| (tap, start + tap * step - padding))
    };
    along(0).flat_map(move |(i, y)| along(1).map(move |(j, z)| ([i, j], [y, z])))
}

fn finish(
    mut sums: Vec<Scalar>,
    inputs: &[Tensor],
    epilogue: &Epilogue,
    width: usize,
) -> Result<Vec<Scalar>> {
    let dtype = inputs[0].dtype();
    let [scale, bias, residual] = epilogue.operands(inputs);

    for (position, x) in sums.iter_mut().enumerate() {
        let (least, greatest) = match epilogue.activation {
            Some(Activation::Clamp(least, greatest)) => (Some(least), Some(greatest)),
            _ => (None, None),
        };
        for (op, operand) in [
            (BinaryOp::Mul, scale.map(|v| v.get(position % width))),
            (BinaryOp::Add, bias.map(|v| v.get(position % width))),
            (BinaryOp::Add, residual.map(|v| v.get(position))),
            (BinaryOp::Max, least),
            (BinaryOp::Min, greatest),
        ] {
            if let Some(operand) = operand {
                *x = binary(op, dtype, *x, operand)?;
            }
        }
        if let Some(Activation::Unary(op)) = epilogue.activation {
            *x = unary(op, dtype, *x);
        }
        if let Some(quantizer) = epilogue.quantizer {
            *x = quantizer.quantize(x.to_f64() as f32).into();
        }
    }
    Ok(sums)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: usize = 1 << 24;

    #[test]
    fn a_window_costs_nothing_where_it_covers_padding() {
        let window = Window {
            dilation: [1, 2],
            pad_before: [SIDE / 2, SIDE - 1],
            ..Window::new([SIDE; 2])
        };
        let x = Tensor::from_vec(vec![1, 1, 4, 1], vec![1f64, 2.0, 4.0, 8.0]);
        let sums = pool(&x, PoolKind::Sum, &window, &[1, 1, 2, 1]).unwrap();
        assert_eq!(sums, [10.0, 5.0].map(Scalar::Float));
    }

    #[test]
    fn a_window_costs_nothing_where_there_are_no_channels() {
        let empty = Tensor::from_vec(vec![1, SIDE, SIDE, 0], Vec::<f64>::new());
        let (inputs, window) = ([empty.clone(), empty], Window::new([SIDE; 2]));
        let sums = conv(&inputs, &window, 1, &Epilogue::default(), &[1; 4]).unwrap();
        assert_eq!(sums, [Scalar::Float(0.0)]);
    }
}
