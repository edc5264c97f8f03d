//! The integer matrix product, which is also every convolution that is not depthwise.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::finish::Finish;
use super::panels::{Format, Panels, Shape};
use super::patches::{Patches, row_pitch};
use super::{Affine, quads};
use crate::gemm::blocks::Blocks;
use crate::memory::volume;
use crate::simd::bytes::BIAS;
use crate::simd::integer::{IntegerIsa, SPAN, dispatch_integers};
use crate::simd::prefetch;
use crate::threads::{ThreadGroup, scratch_for, share};

/// Rows of the register tile. Its sums, two registers of weights, an input and a product make 16.
pub(super) const TILE_ROWS: usize = 6;

/// The most rows in a task, and the most words that they take unless one tile is larger.
const ROWS: usize = 96;
const WORDS: usize = 128 * 1024;

/// The most columns that a tile passes over, and the most bytes of them unless one panel is larger.
pub(super) const COLUMNS: usize = 256;
const WEIGHTS: usize = 64 * 1024;

/// The most steps whose sum fits an `i32`: each adds at most `2 * 255 * 128`.
const EXACT_STEPS: usize = 1 << 15;

/// Evaluates `$body` with the rows of a tile, from 1 to [`TILE_ROWS`], as a constant.
macro_rules! with_height {
    ($height:expr, $HEIGHT:ident => $body:expr) => {
        with_height!(@ $height, $HEIGHT, $body, 1 2 3 4 5 6)
    };
    (@ $height:expr, $HEIGHT:ident, $body:expr, $($rows:literal)*) => {
        match $height {
            $($rows => {
                const $HEIGHT: usize = $rows;
                $body
            })*
            height => unreachable!("a tile of {height} rows"),
        }
    };
}
pub(super) use with_height;

fn most_rows(depth: usize) -> usize {
    (WORDS / row_pitch(depth) / TILE_ROWS * TILE_ROWS).clamp(TILE_ROWS, ROWS)
}

pub(super) fn scratch_len(shape: &Shape, rows: usize, threads: usize) -> usize {
    let depth = shape.depth();
    let words = volume(&[rows.min(most_rows(depth)), row_pitch(depth)]);
    scratch_for(TILE_ROWS * COLUMNS + words / 2, threads)
}

/// Multiplies each group of the patches' channels by its copy of the panels.
pub(super) fn run(
    panels: &Panels,
    patches: &Patches,
    finish: &Finish,
    scratch: &mut [f32],
    threads: &ThreadGroup,
) {
    let (shape, rows) = (&panels.shape, patches.images.output_pixels());
    let (depth, copies) = (shape.depth(), shape.copies);
    let blocks = Blocks::within(
        [rows, depth, shape.columns],
        [TILE_ROWS, SPAN],
        [most_rows(depth), shape.columns],
        copies,
        threads.threads(),
    );
    let channels = depth / volume(&patches.window.kernel).max(1);
    let in_bytes = quads::suits(shape);

    let (tasks, per_worker) = (copies * blocks.count(), scratch_len(shape, rows, 1));
    threads.for_each_with_scratch(tasks, scratch, per_worker, &|task, scratch| {
        let (copy, [rows, columns]) = (task % copies, blocks.get(task / copies));
        let (sums, cells) = scratch.split_at_mut(TILE_ROWS * COLUMNS);
        let channels = copy * channels..(copy + 1) * channels;
        let mut affines = [Affine {
            scale: 0.0,
            zero_point: 0,
        }; ROWS];
        dispatch_integers!(|isa| {
            let (rows, affines) = (rows.clone(), &mut affines);
            match in_bytes {
                true => {
                    patches.gather::<_, u8>(isa, rows, channels, cast_slice_mut(cells), affines)
                }
                false => {
                    patches.gather::<_, i16>(isa, rows, channels, cast_slice_mut(cells), affines)
                }
            }
        });

        let block = Block {
            panels,
            finish,
            copy,
            rows,
            cells,
            affines: &affines,
        };
        let width = (WEIGHTS / shape.panel_size().max(1) * SPAN).clamp(SPAN, COLUMNS);
        for first in columns.clone().step_by(width) {
            let columns = first..columns.end.min(first + width);
            // SAFETY: blocks lie in the output and are disjoint.
            unsafe {
                match in_bytes {
                    true => dispatch_integers!(|isa| block.sweep::<_, true>(isa, columns, sums)),
                    false => dispatch_integers!(|isa| block.sweep::<_, false>(isa, columns, sums)),
                }
            }
        }
    });
}

/// The rows of one task.
struct Block<'a> {
    panels: &'a Panels,
    finish: &'a Finish<'a>,
    copy: usize,
    rows: Range<usize>,
    /// The rows as words or as bytes.
    cells: &'a [f32],
    affines: &'a [Affine],
}

impl Block<'_> {
    /// Computes at most [`COLUMNS`] columns, a tile of rows at a time.
    ///
    /// # Safety
    /// The rows and columns lie in the output, and no other task writes them.
    #[inline(always)]
    unsafe fn sweep<S: IntegerIsa, const IN_BYTES: bool>(
        &self,
        isa: S,
        columns: Range<usize>,
        sums: &mut [f32],
    ) {
        let (shape, count) = (&self.panels.shape, self.rows.len());
        let (pitch, tiles) = (row_pitch(shape.depth()), count.div_ceil(TILE_ROWS));
        let weights = self.panels.steps(self.copy, columns.clone());
        let column = self.copy * shape.columns + columns.start;
        // The next columns' weights are fetched from memory in the shadow of these.
        let pace = shape.format.step_size().div_ceil(tiles);

        let mut scales = [0.0; COLUMNS];
        if IN_BYTES {
            for (column, scales) in columns.clone().step_by(SPAN).zip(scales.chunks_mut(SPAN)) {
                scales.copy_from_slice(self.panels.panel(self.copy, column).1);
            }
        }

        for index in 0..tiles {
            let rows = share(count, tiles, index);
            let cells = rows.start * pitch..rows.end * pitch;
            let ahead =
                (weights.as_ptr()).wrapping_add(weights.len() + weights.len() / tiles * index);
            if IN_BYTES {
                quads::multiply(
                    (&cast_slice(self.cells)[cells], pitch),
                    (cast_slice(weights), shape.group_steps()),
                    (ahead, pace),
                    cast_slice_mut(sums),
                );
            } else {
                let tile = Tile {
                    panels: self.panels,
                    copy: self.copy,
                    columns: columns.clone(),
                    words: &cast_slice(self.cells)[cells],
                    pitch,
                    ahead,
                    pace,
                };
                with_height!(rows.len(), HEIGHT => match shape.format {
                    Format::Int4 => tile.run::<S, true, HEIGHT>(isa, sums),
                    _ => tile.run::<S, false, HEIGHT>(isa, sums),
                });
            }

            for (row, sums) in rows.zip(sums.chunks_exact_mut(COLUMNS)) {
                let (affine, sums) = (self.affines[row], &mut sums[..columns.len()]);
                // Products of bytes leave integers, which still hold the zero point.
                if IN_BYTES {
                    let zero = i32::from(affine.zero_point) + BIAS;
                    let totals = &self.panels.totals[column..];
                    for ((sum, total), scale) in sums.iter_mut().zip(totals).zip(&scales) {
                        *sum = (sum.to_bits() as i32).wrapping_sub(zero * total) as f32 * scale;
                    }
                }
                let place = [self.rows.start + row, column];
                // SAFETY: the caller's contract.
                unsafe { self.finish.row(isa, place, affine.scale, sums) };
            }
        }
    }
}

struct Tile<'a> {
    panels: &'a Panels,
    copy: usize,
    columns: Range<usize>,
    words: &'a [i16],
    pitch: usize,
    /// What to prefetch, and how far that moves in a step.
    ahead: *const u8,
    pace: usize,
}

impl Tile<'_> {
    /// Leaves the sums, times the weights' scales, in rows of [`COLUMNS`].
    #[inline(always)]
    fn run<S: IntegerIsa, const NIBBLES: bool, const HEIGHT: usize>(
        &self,
        isa: S,
        out: &mut [f32],
    ) {
        assert!(self.words.len() == HEIGHT * self.pitch && out.len() >= HEIGHT * COLUMNS);
        assert!(self.columns.len() <= COLUMNS);
        isa.enter_integers(
            #[inline(always)]
            || {
                let (mut column, mut ahead) = (self.columns.start, self.ahead);
                while column < self.columns.end {
                    let out = out.as_mut_ptr().wrapping_add(column - self.columns.start);
                    // SAFETY: the sizes were just checked.
                    unsafe {
                        if column + S::LANES < self.columns.end {
                            self.panel::<S, NIBBLES, HEIGHT, 2>(isa, column, &mut ahead, out);
                        } else {
                            self.panel::<S, NIBBLES, HEIGHT, 1>(isa, column, &mut ahead, out);
                        }
                    }
                    column += SPAN;
                }
            },
        );
    }

    /// # Safety
    /// The tile has `HEIGHT` rows, and `out` is writable for a span in as many rows of [`COLUMNS`].
    #[inline(always)]
    unsafe fn panel<
        S: IntegerIsa,
        const NIBBLES: bool,
        const HEIGHT: usize,
        const VECTORS: usize,
    >(
        &self,
        isa: S,
        column: usize,
        ahead: &mut *const u8,
        out: *mut f32,
    ) {
        let format = if NIBBLES { Format::Int4 } else { Format::Int8 };
        let shape = &self.panels.shape;
        let (steps, scales) = self.panels.panel(self.copy, column);
        let (mut b, mut first) = (steps.as_ptr(), true);

        // SAFETY: the caller's contract. A group's steps read at most one word past the depth, which
        // a row has room for, and `b` moves over each of the panel's steps once.
        unsafe {
            for group in 0..shape.groups {
                let mut a = self.words.as_ptr().add(group * shape.group_len);
                let mut left = shape.group_steps();
                loop {
                    let count = left.min(EXACT_STEPS);
                    let mut sums = [[S::Sums::zeroed(); VECTORS]; HEIGHT];
                    // Unrolling this makes the compiler spill the sums.
                    for _ in 0..count {
                        prefetch(ahead.cast());
                        *ahead = ahead.wrapping_add(self.pace);
                        step(isa, &mut sums, a, self.pitch, format.words(isa, b));
                        (a, b) = (a.add(2), b.add(format.step_size()));
                    }

                    for v in 0..VECTORS {
                        let scale = isa.load(scales.as_ptr().add(group * SPAN + v * S::LANES));
                        for r in 0..HEIGHT {
                            let to = out.add(r * COLUMNS + v * S::LANES);
                            let sum = isa.to_floats(sums[r][v]);
                            match first {
                                true => (sum * scale).store(to),
                                false => sum.mul_add(scale, isa.load(to)).store(to),
                            }
                        }
                    }
                    (left, first) = (left - count, false);
                    if left == 0 {
                        break;
                    }
                }
            }
        }
    }
}

/// Adds the products of two columns of `a` and two rows of weights.
///
/// # Safety
/// `a` is readable for two words in each of `HEIGHT` rows.
#[inline(always)]
pub(super) unsafe fn step<S: IntegerIsa, const HEIGHT: usize, const VECTORS: usize>(
    isa: S,
    sums: &mut [[S::Sums; VECTORS]; HEIGHT],
    a: *const i16,
    pitch: usize,
    weights: [S::Words; 2],
) {
    for r in 0..HEIGHT {
        // SAFETY: the caller's contract.
        let pair = isa.repeat(unsafe { a.add(r * pitch).cast::<[i16; 2]>().read() });
        for v in 0..VECTORS {
            sums[r][v] = isa.add_sums(sums[r][v], isa.dot(pair, weights[v]));
        }
    }
}
