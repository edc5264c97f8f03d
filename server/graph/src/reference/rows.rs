//! Operators that work on each line of a tensor along some axes.

use std::ops::Range;

use pteron_tensor::{Scalar, Tensor};

use super::binary;
use super::scalar::{fold, order};
use crate::{Norm, Reduction, Result};

/// For each line along `axes`, in the row-major order of the other axes, its elements' positions.
fn lines(x: &Tensor, axes: Range<usize>) -> impl Iterator<Item = impl Iterator<Item = usize>> {
    let count = |axes: &[usize]| axes.iter().product::<usize>();
    let shape = x.shape();
    let (outer, inner) = (count(&shape[..axes.start]), count(&shape[axes.end..]));
    let length = count(&shape[axes]);
    (0..outer * inner).map(move |line| {
        let first = line / inner * length * inner + line % inner;
        (0..length).map(move |i| first + i * inner)
    })
}

/// Maps each line along the last axis to one of the same length.
fn map_rows(x: &Tensor, f: impl Fn(Vec<f64>) -> Vec<f64>) -> Vec<Scalar> {
    let rank = x.shape().len();
    let rows = lines(x, rank - 1..rank).map(|row| row.map(|i| x.get(i).to_f64()).collect());
    rows.flat_map(f).map(Scalar::Float).collect()
}

pub(super) fn reduce(x: &Tensor, reduction: Reduction, axes: Range<usize>) -> Result<Vec<Scalar>> {
    lines(x, axes)
        .map(|line| fold(reduction, x.dtype(), line.map(|i| x.get(i))))
        .collect()
}

pub(super) fn arg_reduce(x: &Tensor, axis: usize, largest: bool) -> Vec<Scalar> {
    let beats = |new: Scalar, best: Scalar| {
        let order = order(x.dtype(), new, best);
        let better = if largest {
            order.is_gt()
        } else {
            order.is_lt()
        };
        !best.to_f64().is_nan() && (new.to_f64().is_nan() || better)
    };
    let extremes = lines(x, axis..axis + 1).filter_map(|line| {
        let entries = line.map(|i| x.get(i)).zip(0..);
        entries.reduce(|best, new| if beats(new.0, best.0) { new } else { best })
    });
    extremes
        .map(|(_, position)| Scalar::Int(position))
        .collect()
}

pub(super) fn cumulative(x: &Tensor, reduction: Reduction, axis: usize) -> Result<Vec<Scalar>> {
    let mut result: Vec<_> = x.scalars().collect();
    for line in lines(x, axis..axis + 1) {
        for pair in line.collect::<Vec<_>>().windows(2) {
            let (total, next) = (result[pair[0]], result[pair[1]]);
            result[pair[1]] = binary(reduction.operator(), x.dtype(), total, next)?;
        }
    }
    Ok(result)
}

pub(super) fn arg_sort(x: &Tensor, descending: bool) -> Vec<Scalar> {
    let rank = x.shape().len();
    let sorted = lines(x, rank - 1..rank).flat_map(|row| {
        let mut entries: Vec<_> = row.map(|i| x.get(i)).zip(0..).collect();
        entries.sort_by(|a, b| match descending {
            true => order(x.dtype(), b.0, a.0),
            false => order(x.dtype(), a.0, b.0),
        });
        entries
    });
    sorted.map(|(_, position)| Scalar::Int(position)).collect()
}

pub(super) fn softmax(x: &Tensor, log: bool) -> Vec<Scalar> {
    map_rows(x, |row| {
        let logs = log_softmax(&row);
        logs.map(|x| if log { x } else { x.exp() }).collect()
    })
}

pub(super) fn log_softmax(row: &[f64]) -> impl Iterator<Item = f64> {
    let peak = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = row.iter().map(|x| (x - peak).exp()).sum();
    row.iter().map(move |x| x - peak - total.ln())
}

pub(super) fn norm(norm: &Norm, inputs: &[Tensor]) -> Vec<Scalar> {
    let [weight, bias] = norm.operands(inputs);
    let entry = |vector: Option<&Tensor>, i, absent| vector.map_or(absent, |v| v.get(i).to_f64());
    map_rows(&inputs[0], |row| {
        let mean = |f: &dyn Fn(&f64) -> f64| row.iter().map(f).sum::<f64>() / row.len() as f64;
        let center = if norm.centered { mean(&|x| *x) } else { 0.0 };
        let deviation = (mean(&|x| (x - center).powi(2)) + norm.epsilon.to_f64()).sqrt();
        (row.iter().enumerate())
            .map(|(i, x)| (x - center) / deviation * entry(weight, i, 1.0) + entry(bias, i, 0.0))
            .collect()
    })
}
