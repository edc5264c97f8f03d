//! Operators that only move elements.

use pteron_tensor::{Scalar, Tensor};

use super::binary;
use crate::{Error, Reduction, Result};

/// The position that `index` means on an axis of `size`.
#[inline]
pub fn resolve_index(index: i64, size: usize, wrap: bool) -> Result<usize> {
    let (size, least) = (size as i64, if wrap { -(size as i64) } else { 0 });
    match index {
        _ if size == 0 => Err(Error::invalid(format!(
            "index {index} is out of range: the axis is empty"
        ))),
        _ if !(least..size).contains(&index) => Err(Error::invalid(format!(
            "index {index} is out of range: it must be from {least} to {}",
            size - 1
        ))),
        ..0 => Ok((index + size) as usize),
        _ => Ok(index as usize),
    }
}

pub(super) fn broadcast(x: &Tensor, shape: &[usize]) -> Tensor {
    let axes = x.strides().into_iter().zip(x.shape());
    let strides = axes.map(|(stride, &size)| if size == 1 { 0 } else { stride });
    x.strided(0, shape, &strides.collect::<Vec<_>>())
}

pub(super) fn slice(x: &Tensor, axis: usize, start: usize, step: usize, shape: &[usize]) -> Tensor {
    let mut strides = x.strides();
    let offset = start * strides[axis];
    strides[axis] = strides[axis].saturating_mul(step);
    x.strided(offset, shape, &strides)
}

pub(super) fn concat(parts: &[Tensor], axis: usize, shape: &[usize]) -> Result<Tensor> {
    let rows: usize = shape[..axis].iter().product();
    let mut data = Vec::with_capacity(parts.iter().map(|part| part.bytes().len()).sum());
    for row in 0..rows {
        for part in parts {
            let width = part.bytes().len() / rows;
            data.extend_from_slice(&part.bytes()[row * width..][..width]);
        }
    }
    Tensor::from_bytes(parts[0].dtype(), shape.to_vec(), data.into())
        .map_err(|error| Error::internal(format!("a concatenation {error}")))
}

pub(super) fn gather(data: &Tensor, indices: &[Tensor], wrap: bool) -> Result<Vec<Scalar>> {
    let positions = selected(data, indices, wrap)?;
    Ok(positions.map(|position| data.get(position)).collect())
}

pub(super) fn scatter(
    inputs: &[Tensor],
    wrap: bool,
    combine: Option<Reduction>,
) -> Result<Vec<Scalar>> {
    let (data, updates) = (&inputs[0], &inputs[1]);
    let mut result: Vec<_> = data.scalars().collect();
    for (position, update) in selected(data, &inputs[2..], wrap)?.zip(updates.scalars()) {
        result[position] = match combine {
            Some(with) => binary(with.operator(), data.dtype(), result[position], update)?,
            None => update,
        };
    }
    Ok(result)
}

/// The row-major position in `data` of each element that the indices select.
fn selected(data: &Tensor, indices: &[Tensor], wrap: bool) -> Result<impl Iterator<Item = usize>> {
    let width: usize = data.shape()[indices.len()..].iter().product();
    let row = |entry| {
        let mut axes = indices.iter().zip(data.shape());
        axes.try_fold(0, |row, (index, &size)| {
            Ok(row * size + resolve_index(index.get(entry).to_i64(), size, wrap)?)
        })
    };
    let rows = (0..indices[0].len()).map(row).collect::<Result<Vec<_>>>()?;
    Ok(rows
        .into_iter()
        .flat_map(move |row| row * width..(row + 1) * width))
}
