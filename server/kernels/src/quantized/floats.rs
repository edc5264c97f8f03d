//! The product of floats and narrow weights.
//!
//! A task expands its columns into scratch, where the `f32` tile reads them. A row or two would not
//! repay that, and take the weights straight from their steps. Both ways give a row the same bits.

use std::ops::Range;

use super::finish::Finish;
use super::panels::{Format, Panels, Shape};
use crate::gemm::blocks::Blocks;
use crate::gemm::pack::{packed_len, padded_columns};
use crate::gemm::tile::{Product, tile_shape};
use crate::simd::integer::{IntegerIsa, SPAN, dispatch_integers};
use crate::simd::{Isa, with_isa};
use crate::threads::{ThreadGroup, scratch_for};

/// The most rows that are multiplied without expanding the weights.
const FEW_ROWS: usize = 2;

/// The panels that a single row passes over together.
const ABREAST: usize = 4;

/// The most rows and columns in a task, and the rows whose sums are kept at once.
const ROWS: usize = 256;
const COLUMNS: usize = 128;
const BAND: usize = 24;

/// Compiles `$body` once for each format, so that its loops do not branch on it.
macro_rules! specialize {
    ($format:ident, |$isa:ident| $body:expr) => {
        specialize!(@ $format, $isa, $body, Int8 Int4 F16 Bf16)
    };
    (@ $format:ident, $isa:ident, $body:expr, $($variant:ident)*) => {
        match $format {
            $(Format::$variant => dispatch_integers!(|$isa| {
                let $format = Format::$variant;
                $body
            }),)*
        }
    };
}

/// Whether the weights are expanded. They always are where only the tile has fused multiply-adds.
fn expands(rows: usize) -> bool {
    fn fuses<S: Isa>(_: S) -> bool {
        S::HAS_FMA
    }
    rows > FEW_ROWS || with_isa!(|isa| fuses(isa)) != dispatch_integers!(|isa| fuses(isa))
}

fn most_columns(shape: &Shape) -> usize {
    Blocks::most_columns(shape.depth()).min(COLUMNS)
}

pub(super) fn scratch_len(shape: &Shape, rows: usize, threads: usize) -> usize {
    let depth = if expands(rows) { shape.depth() } else { 0 };
    let expanded = packed_len(depth, most_columns(shape));
    scratch_for(BAND * COLUMNS + expanded, threads)
}

/// Row `i` of the `m` rows of `a` starts at `i * stride`. The caller has checked that they fit.
pub(super) fn run(
    panels: &Panels,
    (m, a, stride): (usize, &[f32], usize),
    finish: &Finish,
    scratch: &mut [f32],
    threads: &ThreadGroup,
) {
    let shape = &panels.shape;
    let (depth, format) = (shape.depth(), shape.format);
    let expands = expands(m);
    let (tile, most) = match expands {
        true => (tile_shape(), most_columns(shape)),
        false => ([tile_shape()[0], ABREAST * SPAN], COLUMNS),
    };
    let blocks = Blocks::within(
        [m, depth, shape.columns],
        tile,
        [ROWS, most],
        1,
        threads.threads(),
    );

    let per_worker = scratch_len(shape, m, 1);
    threads.for_each_with_scratch(blocks.count(), scratch, per_worker, &|task, scratch| {
        let [rows, columns] = blocks.get(task);
        let (sums, expanded) = scratch.split_at_mut(BAND * COLUMNS);
        if expands {
            specialize!(format, |isa| expand(
                isa, format, panels, &columns, expanded
            ));
        }

        for first in rows.clone().step_by(BAND) {
            let band = first..rows.end.min(first + BAND);
            let a = &a[if depth == 0 { 0 } else { first * stride }..];
            if expands {
                let product = Product {
                    stride: COLUMNS,
                    ..Product::new(expanded, [depth, columns.len()], sums.as_mut_ptr())
                };
                // SAFETY: `a` holds these rows, `expanded` these columns, and `sums` a band.
                unsafe { product.sweep_dense(a.as_ptr(), stride, 0..band.len()) };
            }

            for (row, sums) in band.zip(sums.chunks_exact_mut(COLUMNS)) {
                if !expands {
                    let a = &a[if depth == 0 {
                        0
                    } else {
                        (row - first) * stride
                    }..][..depth];
                    specialize!(format, |isa| one_row(
                        isa, format, panels, &columns, a, sums
                    ));
                }
                let (place, sums) = ([row, columns.start], &mut sums[..columns.len()]);
                // SAFETY: blocks lie in the output and are disjoint.
                dispatch_integers!(|isa| unsafe { finish.row(isa, place, 1.0, sums) });
            }
        }
    });
}

/// Writes `columns` in the packed form of [`crate::gemm::pack`].
#[inline(always)]
fn expand<S: IntegerIsa>(
    isa: S,
    format: Format,
    panels: &Panels,
    columns: &Range<usize>,
    out: &mut [f32],
) {
    let (shape, tile) = (&panels.shape, tile_shape()[1]);
    for column in (0..padded_columns(columns.len())).step_by(SPAN) {
        let first = column / tile * tile;
        let width = padded_columns(tile.min(columns.len() - first));
        let out = &mut out[first * shape.depth()..][..width * shape.depth()];
        let mut rows = out.chunks_exact_mut(width);

        let (steps, scales) = panels.panel(0, columns.start + column);
        let mut steps = steps.chunks_exact(format.step_size());
        for scales in scales.chunks_exact(SPAN) {
            let scales = [isa.read(scales), isa.read(&scales[S::LANES..])];
            for (index, step) in (0..shape.group_steps()).zip(&mut steps) {
                // SAFETY: this is a whole step.
                let pair = unsafe { format.floats(isa, step.as_ptr()) };
                for r in 0..2 {
                    if 2 * index + r < shape.group_len
                        && let Some(row) = rows.next()
                    {
                        let row = &mut row[column - first..];
                        (pair[r][0] * scales[0]).write(row);
                        (pair[r][1] * scales[1]).write(&mut row[S::LANES..]);
                    }
                }
            }
        }
    }
}

/// The sums of [`expand`] and the tile, in the same order. Several panels go at once, since each
/// column is a single chain.
#[inline(always)]
fn one_row<S: IntegerIsa>(
    isa: S,
    format: Format,
    panels: &Panels,
    columns: &Range<usize>,
    a: &[f32],
    out: &mut [f32],
) {
    let (shape, size) = (&panels.shape, format.step_size());
    let firsts = columns.clone().step_by(ABREAST * SPAN);
    for (first, out) in firsts.zip(out.chunks_exact_mut(ABREAST * SPAN)) {
        let column = |panel: usize| (first + panel * SPAN).min(columns.end - 1);
        let abreast: [_; ABREAST] = std::array::from_fn(|panel| panels.panel(0, column(panel)));
        let mut sums = [[isa.splat(0.0); 2]; ABREAST];

        for (group, a) in a.chunks(shape.group_len.max(1)).enumerate() {
            for (index, pair) in a.chunks(2).enumerate() {
                let at = (group * shape.group_steps() + index) * size;
                for (sums, (steps, scales)) in sums.iter_mut().zip(abreast) {
                    // SAFETY: the slice is cut to a whole step.
                    let weights = unsafe { format.floats(isa, steps[at..][..size].as_ptr()) };
                    for v in 0..2 {
                        let mut rows = [weights[0][v], weights[1][v]];
                        if format.is_integer() {
                            let scale =
                                isa.read(&scales[group * SPAN + v * S::LANES..][..S::LANES]);
                            rows = [rows[0] * scale, rows[1] * scale];
                        }
                        sums[v] = isa.splat(pair[0]).mul_add(rows[0], sums[v]);
                        if let [_, second] = *pair {
                            sums[v] = isa.splat(second).mul_add(rows[1], sums[v]);
                        }
                    }
                }
            }
        }
        for (sum, out) in sums
            .as_flattened()
            .iter()
            .zip(out.chunks_exact_mut(S::LANES))
        {
            sum.write(out);
        }
    }
}
