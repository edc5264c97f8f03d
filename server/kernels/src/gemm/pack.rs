//! The packed form of a right operand.
//!
//! A `[depth, columns]` matrix is cut into panels as wide as the register tile, each stored row by
//! row. The last is padded with zeros, to half the width if that is enough. So the panel that
//! starts at column `c` starts at element `c * depth`.

use std::ops::Range;

use super::tile::tile_shape;
use crate::copy::copy_matrix;
use crate::memory::{Strided, volume};

/// The columns that packing stores, padding included.
pub(crate) fn padded_columns(columns: usize) -> usize {
    let half = tile_shape()[1] / 2;
    volume(&[columns.div_ceil(half), half])
}

pub(crate) fn packed_len(depth: usize, columns: usize) -> usize {
    volume(&[depth, padded_columns(columns)])
}

/// Packs `columns` of the first `depth` rows of `b`.
pub(crate) fn pack(b: Strided<2>, depth: usize, columns: Range<usize>, packed: &mut [f32]) {
    let width = tile_shape()[1];
    for first in columns.clone().step_by(width) {
        let panel = first..columns.end.min(first + width);
        let len = packed_len(depth, panel.len());
        let start = (first - columns.start) * depth;
        pack_rows(b, panel, &mut packed[start..][..len]);
    }
}

/// Fills `rows`, some whole rows of one panel, from `columns` of the first rows of `b`.
pub(crate) fn pack_rows(b: Strided<2>, columns: Range<usize>, rows: &mut [f32]) {
    if rows.is_empty() {
        return;
    }

    let width = padded_columns(columns.len());
    if width > columns.len() {
        rows.fill(0.0);
    }
    let source = b.skip(columns.start * b.strides[1]);
    copy_matrix(source, [rows.len() / width, columns.len()], rows, width);
}

/// Multiplies each column of one panel by its factor.
pub(crate) fn scale_panel(panel: &mut [f32], factors: &[f32]) {
    for row in panel.chunks_exact_mut(padded_columns(factors.len())) {
        for (weight, factor) in row.iter_mut().zip(factors) {
            *weight *= factor;
        }
    }
}
