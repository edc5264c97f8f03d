//! The product of dynamically quantized rows and 4-bit weights, which is most of a language model.
//!
//! Nibbles are small enough for AVX2's product of bytes: a block of 32 sums exactly in 16 bits. Each
//! block then joins one chain of floats, so a row has the same bits whatever rows are beside it.
//!
//! A panel holds 16 columns. For each group it has their scales, and then the group's blocks. A block
//! is `[4, 16]` words, each with eight of a column's nibbles as they were stored.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use bytes::BytesMut;

use super::convert::Rounding;
use super::{Format, MatrixSpec};
use crate::elementwise::apply_in_place;
use crate::epilogue::{Activation, Epilogue};
use crate::memory::{SharedMut, Strided, assert_dense, volume};
use crate::simd::{prefetch, prefetch_to_write};
use crate::slab::Slab;
use crate::threads::{ThreadGroup, share};

const PANEL: usize = 16;
const BLOCK: usize = 32;
const BLOCK_SIZE: usize = PANEL * BLOCK / 2;

/// Rows of the register tile.
const TILE_ROWS: usize = 4;

/// The bytes of weights that stay in the first-level cache while the rows pass over them.
const WEIGHTS: usize = 20 * 1024;

/// The most rows in a task.
const ROWS: usize = 128;

/// How far ahead a single tile of rows fetches its weights, in bytes.
const LEAD: usize = 3072;

/// 32 quantized elements of a row.
#[derive(Clone, Copy)]
#[repr(C)]
struct Block {
    /// Of each eight, those that meet low nibbles and then those that meet high ones.
    quads: [[i8; 4]; 8],
    /// Together, -8 times their sum, which takes away the 8 that each weight is stored with. Half in
    /// each of a column's two sums keeps both below 2^15.
    offsets: [i16; 2],
}

// SAFETY: it is integers without padding.
unsafe impl Zeroable for Block {}
// SAFETY: as above.
unsafe impl Pod for Block {}

pub struct NibbleMatrix {
    spec: MatrixSpec,
    /// The bytes of one scale: 2 if all are exact in bfloat16, and else 4.
    scale_size: usize,
    panels: BytesMut,
    /// The sum of each column's real weights, for the rows' zero points.
    totals: BytesMut,
}

impl NibbleMatrix {
    pub fn accepts(spec: &MatrixSpec) -> bool {
        spec.format == Format::Int4 && spec.k > 0 && spec.k.is_multiple_of(spec.groups * BLOCK)
    }

    /// The most bytes that packing takes of a slab.
    pub fn footprint(spec: &MatrixSpec) -> usize {
        let sizes = Self::sizes(spec, size_of::<f32>());
        sizes.map(Slab::footprint).iter().sum()
    }

    pub fn scratch_len(spec: &MatrixSpec, m: usize) -> usize {
        volume(&[m, row_len(spec.k)])
    }

    /// `data` holds the bytes of each of the `n` columns, and `scales` is dense `[n, groups]`.
    pub fn new(spec: MatrixSpec, data: Strided<2, u8>, scales: &[f32], slab: &mut Slab) -> Self {
        assert!(
            Self::accepts(&spec),
            "{spec:?} has no whole blocks of nibbles"
        );
        data.assert_holds("the matrix", [spec.n, spec.k / 2]);
        assert_dense("the scales", scales, &[spec.n, spec.groups]);

        let is_short = scales.iter().all(|scale| scale.to_bits() as u16 == 0);
        let scale_size = if is_short { 2 } else { 4 };
        let [mut panels, mut totals] = Self::sizes(&spec, scale_size).map(|size| slab.take(size));
        let (size, [outer, inner]) = (panel_size(&spec, scale_size), data.strides);
        let mut bytes = vec![0; spec.k / 2];

        for (column, scales) in scales.chunks_exact(spec.groups).enumerate() {
            for (at, byte) in bytes.iter_mut().enumerate() {
                *byte = data.data[column * outer + at * inner];
            }
            let panel = &mut panels[column / PANEL * size..][..size];
            let groups = panel.chunks_exact_mut(size / spec.groups);
            let (lane, mut total) = (column % PANEL, 0.0);
            for ((group, bytes), scale) in groups
                .zip(bytes.chunks(spec.k / 2 / spec.groups))
                .zip(scales)
            {
                let (head, words) = group.split_at_mut(PANEL * scale_size);
                head[lane * scale_size..][..scale_size]
                    .copy_from_slice(&scale.to_le_bytes()[4 - scale_size..]);
                for (words, word) in words
                    .chunks_exact_mut(4 * PANEL)
                    .zip(bytes.as_chunks::<4>().0)
                {
                    words[4 * lane..][..4].copy_from_slice(word);
                }
                let sum: i32 = bytes
                    .iter()
                    .map(|&x| i32::from((x & 15) + (x >> 4)) - 16)
                    .sum();
                total += f64::from(sum) * f64::from(*scale);
            }
            cast_slice_mut(&mut totals)[column] = total as f32;
        }
        Self {
            spec,
            scale_size,
            panels,
            totals,
        }
    }

    /// Writes `epilogue(a * self)` to `out`, after rounding each row of `a` as
    /// [`round_rows`](super::round_rows) does. Row `i` starts at `i * a_stride`.
    pub fn multiply(
        &self,
        [m, a_stride]: [usize; 2],
        a: &[f32],
        epilogue: Epilogue,
        out: &mut [f32],
        scratch: &mut [f32],
        threads: &ThreadGroup,
    ) {
        let MatrixSpec { k, n, .. } = self.spec;
        assert_dense("the output", out, &[m, n]);
        epilogue.assert_fits(m, n);
        if out.is_empty() {
            return;
        }

        let (pitch, per_task) = (row_len(k), threads.items_per_task(m, 4 * k));
        let rows = &mut scratch[..m * pitch];
        threads.for_each_chunk(rows, per_task * pitch, &|task, rows| {
            for (row, into) in (task * per_task..).zip(rows.chunks_exact_mut(pitch)) {
                quantize(&a[row * a_stride..][..k], into);
            }
        });

        let product = Product {
            matrix: self,
            rows,
            epilogue,
            out: SharedMut::new(out),
        };
        let (panels, bands) = (n.div_ceil(PANEL), m.div_ceil(ROWS));
        let stretch = (WEIGHTS / panel_size(&self.spec, self.scale_size)).max(1);
        let parts = match m <= TILE_ROWS {
            true => panels.div_ceil(8 * stretch),
            false => panels.div_ceil(stretch),
        };
        let parts = parts.next_multiple_of(threads.threads()).min(panels);
        threads.for_each(parts * bands, &|task, _| {
            let (rows, panels) = (
                share(m, bands, task % bands),
                share(panels, parts, task / bands),
            );
            // SAFETY: tasks lie in the output and are disjoint.
            unsafe { product.run(rows, panels) };
        });
    }

    /// Of the panels and of the totals.
    fn sizes(spec: &MatrixSpec, scale_size: usize) -> [usize; 2] {
        let panels = spec.n.div_ceil(PANEL);
        [panel_size(spec, scale_size), size_of::<Line>()].map(|len| volume(&[panels, len]))
    }
}

fn panel_size(spec: &MatrixSpec, scale_size: usize) -> usize {
    volume(&[PANEL, spec.k / 2 + spec.groups * scale_size])
}

/// A quantized row is its scale, its zero point and its blocks. This is their length in `f32`.
fn row_len(k: usize) -> usize {
    2 + k / BLOCK * size_of::<Block>() / size_of::<f32>()
}

fn quantize(row: &[f32], into: &mut [f32]) {
    const PIECE: usize = 32 * BLOCK;

    let (rounding, affine) = Rounding::spanning(row);
    let (head, blocks) = into.split_at_mut(2);
    let (mut bytes, mut is_zero) = ([0; PIECE], true);
    for (piece, blocks) in row
        .chunks(PIECE)
        .zip(cast_slice_mut(blocks).chunks_mut(PIECE / BLOCK))
    {
        let bytes = &mut bytes[..piece.len()];
        rounding.quantize(piece, bytes);
        is_zero = is_zero && bytes.iter().all(|&q| q == affine.zero_point);
        #[cfg(target_arch = "x86_64")]
        if crate::simd::integer::avx2().is_some() {
            // SAFETY: the machine has AVX2.
            unsafe { avx2::arrange(bytes.as_chunks().0, blocks) };
            continue;
        }
        arrange(bytes.as_chunks().0, blocks);
    }
    // The zero point is taken away in floats, which would leave a row of zeros a rounding error.
    head[0] = if is_zero {
        affine.scale * 0.0
    } else {
        affine.scale
    };
    head[1] = affine.zero_point.into();
}

fn arrange(bytes: &[[i8; BLOCK]], blocks: &mut [Block]) {
    for (bytes, block) in bytes.iter().zip(blocks) {
        for (index, &q) in bytes.iter().enumerate() {
            block.quads[index / 8 * 2 + index % 2][index % 8 / 2] = q;
        }
        block.offsets = [-4 * bytes.iter().map(|&q| i16::from(q)).sum::<i16>(); 2];
    }
}

struct Product<'a> {
    matrix: &'a NibbleMatrix,
    rows: &'a [f32],
    epilogue: Epilogue<'a>,
    out: SharedMut<f32>,
}

/// A few rows and one panel.
struct Tile<'a> {
    /// Each row's blocks are at `2 + r * pitch`.
    rows: &'a [f32],
    pitch: usize,
    panel: &'a [u8],
    scale_size: usize,
    group_blocks: usize,
    /// What to prefetch, and how many bytes of it for each block.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    ahead: (*const u8, usize),
}

/// One row's sums for a panel.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Line([f32; PANEL]);

type Sums = [Line; TILE_ROWS];

impl Product<'_> {
    /// # Safety
    /// The rows and panels lie in the output, and no other task writes them.
    unsafe fn run(&self, rows: Range<usize>, panels: Range<usize>) {
        #[cfg(target_arch = "x86_64")]
        if crate::simd::integer::avx2().is_some() {
            // SAFETY: the caller's contract, and the machine has AVX2 and FMA.
            return unsafe { avx2::sweep(self, rows, panels) };
        }
        // SAFETY: the caller's contract.
        unsafe { self.sweep(rows, panels, Tile::sum) }
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn sweep<'t>(
        &'t self,
        rows: Range<usize>,
        panels: Range<usize>,
        sum: impl Fn(&Tile<'t>, &mut Sums),
    ) {
        let NibbleMatrix {
            spec, scale_size, ..
        } = *self.matrix;
        let (size, pitch) = (panel_size(&spec, scale_size), row_len(spec.k));
        let (weights, totals) = (&self.matrix.panels[..], cast_slice(&self.matrix.totals));
        let (tiles, blocks) = (rows.len().div_ceil(TILE_ROWS), spec.k / BLOCK);
        let (group_blocks, pace) = (blocks / spec.groups, size.div_ceil(blocks * tiles));

        // Several tiles share the fetching of the next task's weights.
        let lead = if tiles == 1 {
            LEAD
        } else {
            panels.len() * size
        };
        let mut ahead = weights.as_ptr().wrapping_add(panels.start * size + lead);
        let mut sums = Sums::default();
        for index in 0..tiles {
            let part = share(rows.len(), tiles, index);
            let rows = rows.start + part.start..rows.start + part.end;
            for panel in panels.clone() {
                let tile = Tile {
                    rows: &self.rows[rows.start * pitch..rows.end * pitch],
                    panel: &weights[panel * size..][..size],
                    ahead: (ahead, pace),
                    pitch,
                    scale_size,
                    group_blocks,
                };
                for at in rows.clone().map(|row| row * spec.n + panel * PANEL) {
                    prefetch_to_write(self.out.at(at));
                    if let Some(residual) = self.epilogue.residual {
                        prefetch(residual.as_ptr().wrapping_add(at));
                    }
                }
                sum(&tile, &mut sums);
                ahead = ahead.wrapping_add(pace * blocks);
                for (row, &sums) in rows.clone().zip(&sums) {
                    // SAFETY: the caller's contract.
                    unsafe { self.finish(row, panel * PANEL, sums, totals[panel]) };
                }
            }

            let columns = panels.start * PANEL..spec.n.min(panels.end * PANEL);
            for row in rows.filter(|_| self.epilogue.activation != Activation::None) {
                // SAFETY: the caller's contract.
                let out = unsafe { self.out.slice(row * spec.n + columns.start, columns.len()) };
                apply_in_place(self.epilogue.activation, out);
            }
        }
    }

    /// # Safety
    /// No other task writes this panel of the row.
    #[inline(always)]
    unsafe fn finish(&self, row: usize, column: usize, Line(mut sums): Line, totals: [f32; PANEL]) {
        let MatrixSpec { k, n, .. } = self.matrix.spec;
        let head = &self.rows[row * row_len(k)..];
        let (scale, zero_point) = (head[0], head[1]);
        for lane in 0..PANEL {
            sums[lane] = (sums[lane] - zero_point * totals[lane]) * scale;
        }

        let (Epilogue { bias, residual, .. }, at) = (self.epilogue, row * n + column);
        for (term, start) in [(bias, column), (residual, at)] {
            if let Some(term) = term {
                let term = line(&term[start..]);
                for lane in 0..PANEL {
                    sums[lane] += term[lane];
                }
            }
        }
        // SAFETY: the caller's contract.
        let out = unsafe { self.out.slice(at, PANEL.min(n - column)) };
        match out.first_chunk_mut() {
            Some(whole) => *whole = sums,
            None => out.copy_from_slice(&{ sums }[..n - column]),
        }
    }
}

/// A panel's worth of elements, with zeros past their end.
#[inline(always)]
fn line(elements: &[f32]) -> [f32; PANEL] {
    elements.first_chunk().copied().unwrap_or_else(|| {
        let mut line = [0.0; PANEL];
        line[..elements.len()].copy_from_slice(elements);
        line
    })
}

impl Tile<'_> {
    fn sum(&self, sums: &mut Sums) {
        let head = PANEL * self.scale_size;
        for (row, Line(sums)) in self.rows.chunks_exact(self.pitch).zip(sums) {
            *sums = [0.0; PANEL];
            let groups = self
                .panel
                .chunks_exact(head + self.group_blocks * BLOCK_SIZE);
            for (group, blocks) in
                groups.zip(cast_slice::<_, Block>(&row[2..]).chunks(self.group_blocks))
            {
                for (weights, block) in group[head..].chunks_exact(BLOCK_SIZE).zip(blocks) {
                    let mut lanes = [0i16; 4 * PANEL];
                    for (words, quads) in weights.chunks_exact(4 * PANEL).zip(block.quads.chunks(2))
                    {
                        for (at, (lane, &byte)) in lanes.iter_mut().zip(words).enumerate() {
                            *lane += i16::from(byte & 15) * i16::from(quads[0][at % 4])
                                + i16::from(byte >> 4) * i16::from(quads[1][at % 4]);
                        }
                    }
                    let scales = group.chunks_exact(self.scale_size);
                    for ((sum, lanes), scale) in sums.iter_mut().zip(lanes.chunks(4)).zip(scales) {
                        let exact: i32 = lanes
                            .iter()
                            .chain(&block.offsets)
                            .map(|&x| i32::from(x))
                            .sum();
                        let mut bytes = [0; 4];
                        bytes[4 - scale.len()..].copy_from_slice(scale);
                        *sum += exact as f32 * f32::from_le_bytes(bytes);
                    }
                }
            }
        }
    }
}
