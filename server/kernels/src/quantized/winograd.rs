//! Integer convolution by Winograd's F(2x2, 3x3), which takes 16 products for 36.
//!
//! With the filter's transform doubled along each axis all values are integers that fit a word, and
//! each sum is exactly four times the direct one. A task transforms the filter as it goes, so the
//! weights stay bytes, in the panels that the direct method reads.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::finish::Finish;
use super::panels::{Format, Panels};
use super::patches::Patches;
use super::product::{TILE_ROWS, step, with_height};
use super::quads;
use crate::conv::ConvSpec;
use crate::memory::volume;
use crate::simd::integer::{IntegerIsa, SPAN, dispatch_integers};
use crate::simd::prefetch;
use crate::threads::{ThreadGroup, scratch_for, share};
use crate::window::Images;

/// The most input channels for which four times a sum fits an `i32`. Partial sums may wrap.
const MAX_CHANNELS: usize = i32::MAX as usize / (4 * 9 * 255 * 128);

/// The points of a transformed tile.
const POINTS: usize = 16;

/// The fewest tiles and columns that repay transforming the filter and the input.
const FEW_TILES: usize = 2 * TILE_ROWS;
const FEW_COLUMNS: usize = 2 * SPAN;

/// The most tiles in a task, and the words that they should fit in.
const TILES: usize = 6 * TILE_ROWS;
const WORDS: usize = 144 * 1024;

/// The images with each two by two outputs as one.
fn tiled(images: Images) -> Images {
    Images {
        output: images.output.map(|size| size.div_ceil(2)),
        ..images
    }
}

pub(super) fn suits(spec: &ConvSpec, images: Images) -> bool {
    let (window, channels) = (spec.window, spec.input_channels);
    let tiles = tiled(images).output_pixels();
    (window.kernel, window.stride, window.dilation) == ([3, 3], [1, 1], [1, 1])
        && (spec.groups == 1 && spec.output_channels >= FEW_COLUMNS)
        && (channels.is_multiple_of(SPAN) && (SPAN..=MAX_CHANNELS).contains(&channels))
        && (tiles >= FEW_TILES && 5 * tiles <= 2 * images.output_pixels())
        // Products of bytes save more, and the transformed values would not fit them.
        && !quads::is_available()
}

fn most_tiles(channels: usize) -> usize {
    (WORDS / (POINTS * channels)).clamp(FEW_TILES, TILES)
}

/// From one transformed tile to the next, in words. The extra span keeps tiles in different sets.
fn pitch(channels: usize) -> usize {
    POINTS * channels + SPAN
}

/// In `f32`: the transformed tiles, four points of a panel, and each tile's sums.
fn scratch_parts(channels: usize) -> [usize; 3] {
    let tiles = most_tiles(channels);
    [
        volume(&[tiles, pitch(channels) / 2]),
        volume(&[4, channels / 2, SPAN]),
        volume(&[tiles, POINTS, SPAN]),
    ]
}

pub(super) fn scratch_len(spec: &ConvSpec, threads: usize) -> usize {
    scratch_for(scratch_parts(spec.input_channels).iter().sum(), threads)
}

pub(super) fn run(
    spec: &ConvSpec,
    panels: &Panels,
    patches: &Patches,
    finish: &Finish,
    scratch: &mut [f32],
    threads: &ThreadGroup,
) {
    let (channels, columns) = (spec.input_channels, spec.output_channels);
    let (tiles, spans) = (
        tiled(patches.images).output_pixels(),
        columns.div_ceil(SPAN),
    );
    // Each cut of the tiles repeats the filter's transform, and each of the columns the input's.
    let mut down = tiles.div_ceil(most_tiles(channels));
    let mut across = 1;
    if threads.threads() > 1 {
        down = down
            .next_multiple_of(threads.threads())
            .min(tiles / FEW_TILES)
            .max(down);
        across = (4 * threads.threads())
            .div_ceil(down)
            .min(spans.div_ceil(4));
    }

    let [words_len, filter_len, _] = scratch_parts(channels);
    let per_worker = scratch_len(spec, 1);
    threads.for_each_with_scratch(down * across, scratch, per_worker, &|task, scratch| {
        let (words, rest) = scratch.split_at_mut(words_len);
        let (filter, sums) = rest.split_at_mut(filter_len);
        let (words, filter) = (cast_slice_mut(words), cast_slice_mut(filter));
        let block = Block {
            patches,
            channels,
            tiles: share(tiles, down, task / across),
        };
        dispatch_integers!(|isa| block.transform_inputs(isa, words));

        for span in share(spans, across, task % across) {
            let (steps, scales) = panels.panel(0, span * SPAN);
            for row in 0..4 {
                let ahead = steps
                    .as_ptr()
                    .wrapping_add(steps.len() + steps.len() / 4 * row);
                dispatch_integers!(|isa| transform_filter(isa, row, steps, filter));
                dispatch_integers!(|isa| block.multiply(isa, row, [words, filter], ahead, sums));
            }
            let columns = span * SPAN..columns.min((span + 1) * SPAN);
            // SAFETY: each task has its own tiles and columns, which lie in the output.
            dispatch_integers!(|isa| unsafe { block.finish(isa, sums, scales, columns, finish) });
        }
    });
}

/// Writes one row of the transform of a panel: the steps of each of its four points in turn.
#[inline(always)]
fn transform_filter<S: IntegerIsa>(isa: S, row: usize, steps: &[u8], out: &mut [i16]) {
    let (steps, _) = steps.as_chunks::<{ Format::Int8.step_size() }>();
    let (out, count) = (cast_slice_mut::<_, [S::Words; 2]>(out), steps.len() / 9);
    assert!(out.len() == 4 * count);

    for index in 0..count {
        let mut line = [[S::Words::zeroed(); 3]; 2];
        for x in 0..3 {
            let mut taps = [[S::Words::zeroed(); 3]; 2];
            for y in 0..3 {
                // SAFETY: the panel has `count` steps for each of nine taps.
                let words = unsafe {
                    Format::Int8.words(isa, steps.as_ptr().add((3 * y + x) * count + index).cast())
                };
                (taps[0][y], taps[1][y]) = (words[0], words[1]);
            }
            for v in 0..2 {
                line[v][x] = filter_point(isa, row, taps[v]);
            }
        }
        for point in 0..4 {
            out[point * count + index] = [
                filter_point(isa, point, line[0]),
                filter_point(isa, point, line[1]),
            ];
        }
    }
}

#[inline(always)]
fn filter_point<S: IntegerIsa>(isa: S, point: usize, [a, b, c]: [S::Words; 3]) -> S::Words {
    match point {
        0 => isa.add_words(a, a),
        1 => isa.add_words(isa.add_words(a, c), b),
        2 => isa.subtract(isa.add_words(a, c), b),
        _ => isa.add_words(c, c),
    }
}

#[inline(always)]
fn input_points<S: IntegerIsa>(isa: S, [a, b, c, d]: [S::Words; 4]) -> [S::Words; 4] {
    [
        isa.subtract(a, c),
        isa.add_words(b, c),
        isa.subtract(c, b),
        isa.subtract(b, d),
    ]
}

#[inline(always)]
fn outputs<S: IntegerIsa>(isa: S, [a, b, c, d]: [S::Sums; 4]) -> [S::Sums; 2] {
    [
        isa.add_sums(isa.add_sums(a, b), c),
        isa.subtract_sums(isa.subtract_sums(b, c), d),
    ]
}

/// The tiles of one task.
struct Block<'a> {
    patches: &'a Patches<'a>,
    channels: usize,
    tiles: Range<usize>,
}

impl Block<'_> {
    /// Writes each tile as the channels of each of its points.
    #[inline(always)]
    fn transform_inputs<S: IntegerIsa>(&self, isa: S, out: &mut [i16]) {
        let (window, images) = (&self.patches.window, tiled(self.patches.images));
        let ([height, width], spans) = (images.input, self.channels / SPAN);
        let mut position = images.position(self.tiles.start);

        for out in out
            .chunks_exact_mut(pitch(self.channels))
            .take(self.tiles.len())
        {
            let [image, y, x] = position;
            let mut pixels = [[None; 4]; 4];
            for i in 0..4 {
                for j in 0..4 {
                    let (y, x) = (window.source(0, 2 * y, i), window.source(1, 2 * x, j));
                    if y < height && x < width {
                        let start = ((image * height + y) * width + x) * self.channels;
                        let pixel = &self.patches.data[start..][..self.channels];
                        pixels[i][j] = Some(pixel.as_chunks::<SPAN>().0);
                    }
                }
            }

            let zero = isa.repeat([self.patches.affine(image).zero_point.into(); 2]);
            let out = &mut cast_slice_mut::<_, S::Words>(out)[..POINTS * spans];
            for span in 0..spans {
                let mut rows = [[S::Words::zeroed(); 4]; 4];
                for i in 0..4 {
                    for j in 0..4 {
                        if let Some(pixel) = pixels[i][j] {
                            rows[i][j] = isa.subtract(isa.widen(pixel[span]), zero);
                        }
                    }
                    rows[i] = input_points(isa, rows[i]);
                }
                for j in 0..4 {
                    let points =
                        input_points(isa, [rows[0][j], rows[1][j], rows[2][j], rows[3][j]]);
                    for i in 0..4 {
                        out[(4 * i + j) * spans + span] = points[i];
                    }
                }
            }
            position = images.after(position);
        }
    }

    /// Sums over the channels at one row of points, and meanwhile fetches what lies `ahead`.
    #[inline(always)]
    fn multiply<S: IntegerIsa>(
        &self,
        isa: S,
        row: usize,
        [words, filter]: [&[i16]; 2],
        mut ahead: *const u8,
        sums: &mut [f32],
    ) {
        let (tiles, pitch) = (self.tiles.len(), pitch(self.channels));
        let sums = &mut cast_slice_mut::<_, [S::Sums; 2]>(sums)[..tiles * POINTS];
        let (words, parts) = (&words[..tiles * pitch], tiles.div_ceil(TILE_ROWS));
        let filters = cast_slice::<_, [S::Words; 2]>(filter).chunks_exact(self.channels / 2);
        let pace = (9 * Format::Int8.step_size()).div_ceil(POINTS * parts);

        for (point, filter) in (4 * row..4 * row + 4).zip(filters) {
            for part in 0..parts {
                let part = share(tiles, parts, part);
                let mut a = words[part.start * pitch + point * self.channels..].as_ptr();
                with_height!(part.len(), HEIGHT => {
                    let mut tile = [[S::Sums::zeroed(); 2]; HEIGHT];
                    for weights in filter {
                        prefetch(ahead.cast());
                        // SAFETY: these tiles lie in `words`, and `a` stays among this point's channels.
                        unsafe { step(isa, &mut tile, a, pitch, *weights) };
                        (a, ahead) = (a.wrapping_add(2), ahead.wrapping_add(pace));
                    }
                    let sums = &mut sums[part.start * POINTS + point..][..(HEIGHT - 1) * POINTS + 1];
                    for r in 0..HEIGHT {
                        sums[r * POINTS] = tile[r];
                    }
                });
            }
        }
    }

    /// # Safety
    /// No other task writes these tiles' `columns`, which lie in the output and in one panel.
    #[inline(always)]
    unsafe fn finish<S: IntegerIsa>(
        &self,
        isa: S,
        sums: &[f32],
        scales: &[f32],
        columns: Range<usize>,
        finish: &Finish,
    ) {
        let (images, [height, width]) = (tiled(self.patches.images), self.patches.images.output);
        let mut position = images.position(self.tiles.start);
        let (tiles, _) = cast_slice::<_, [S::Sums; 2]>(sums).as_chunks::<POINTS>();

        for points in &tiles[..self.tiles.len()] {
            let mut pixels = [[0.0; SPAN]; 4];
            for v in 0..2 {
                let scale = isa.read(&scales[v * S::LANES..]);
                let mut rows = [[S::Sums::zeroed(); 2]; 4];
                for i in 0..4 {
                    let row = &points[4 * i..];
                    rows[i] = outputs(isa, [row[0][v], row[1][v], row[2][v], row[3][v]]);
                }
                for j in 0..2 {
                    let sums = outputs(isa, [rows[0][j], rows[1][j], rows[2][j], rows[3][j]]);
                    for i in 0..2 {
                        let real = isa.to_floats(sums[i]) * 0.25 * scale;
                        real.write(&mut pixels[2 * i + j][v * S::LANES..]);
                    }
                }
            }

            let [image, top, left] = position;
            let scale = self.patches.affine(image).scale;
            for (index, pixel) in pixels.iter_mut().enumerate() {
                let (y, x) = (2 * top + index / 2, 2 * left + index % 2);
                if y < height && x < width {
                    let place = [(image * height + y) * width + x, columns.start];
                    // SAFETY: the caller's contract, and this pixel lies in the output.
                    unsafe { finish.row(isa, place, scale, &mut pixel[..columns.len()]) };
                }
            }
            position = images.after(position);
        }
    }
}
