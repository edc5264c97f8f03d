//! A dense convolution and the depthwise one after it, as in a mobile network's inverted bottleneck.
//!
//! What lies between them is the network's largest tensor. A task computes one panel of its channels
//! for a band of rows, and filters that while it is in cache. The bits are those of the two alone.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::depthwise::slide;
use super::{Call, Method, PackedConv, direct};
use crate::elementwise::apply_in_place;
use crate::epilogue::{Activation, Epilogue};
use crate::gemm::tile::{Product, tile_shape};
use crate::memory::{LINE, SharedMut, volume};
use crate::simd::{Isa, dispatch, prefetch_to_write};
use crate::threads::{ThreadGroup, scratch_for, share};
use crate::window::Images;

/// Pixels that are filtered together, and so the narrowest output.
const BLOCK: usize = 7;

/// Elements that a band aims for, its input included, to stay in the second-level cache.
const BAND: usize = 64 * 1024;

/// How many times that the least band may be. Wider images gain nothing from being filtered in bands.
const MAX_EXCESS: usize = 4;

/// Input channels past this are multiplied so slowly that it doesn't matter where they come from.
const DEEP: usize = 64;

/// Neighbouring bands both compute the rows between them. A band has this many rows for each
/// of those, or a third as many if threads would otherwise be idle.
const ROWS_PER_SHARED: usize = 6;

/// Two convolutions at particular sizes.
#[derive(Clone, Copy)]
pub struct ConvPair<'a> {
    dense: &'a PackedConv,
    depthwise: &'a PackedConv,
    images: [Images; 2],
}

impl<'a> ConvPair<'a> {
    /// `None` unless the two can run as one. The first one's output is the second one's input.
    pub fn new([dense, depthwise]: [&'a PackedConv; 2], images: [Images; 2]) -> Option<Self> {
        let (window, [first, second]) = (depthwise.spec.window, images);
        let [taps, stride] = [window.kernel[1], window.stride[1]];
        let suits = (dense.method, depthwise.method) == (Method::Direct, Method::Depthwise)
            && dense.spec.groups == 1
            && dense.spec.output_channels == depthwise.spec.groups
            && (first.batch, first.output) == (second.batch, second.input)
            && !second.input.contains(&0)
            && matches!((window.kernel, stride), ([3, 3] | [5, 5], 1 | 2))
            && window.dilation == [1, 1]
            && second.output[1] >= BLOCK
            && window.padding[1] <= taps / 2
            && window.source(1, second.output[1] - 1, taps / 2) < second.input[1];
        let pair = Self {
            dense,
            depthwise,
            images,
        };
        let least = second.input[0].min(ROWS_PER_SHARED * pair.shared_rows());
        (suits && least.saturating_mul(pair.row_len()) <= MAX_EXCESS * BAND).then_some(pair)
    }

    pub fn scratch_len(&self, threads: usize) -> usize {
        scratch_for(self.scratch_parts(threads).iter().sum(), threads)
    }

    /// The first convolution's own, a band, a panel of the filter with its bias, and an output row.
    fn scratch_parts(&self, threads: usize) -> [usize; 4] {
        let (window, images) = (self.depthwise.spec.window, self.images[1]);
        let rows = images.output[0].div_ceil(self.bands(threads));
        let rows = (rows.saturating_mul(window.stride[0])).saturating_add(window.kernel[0]);
        let width = tile_shape()[1];
        [
            direct::scratch_len(&self.dense.spec, 1),
            volume(&[rows.min(images.input[0]), images.input[1], width]),
            (self.depthwise.spec.taps() + 1) * width,
            volume(&[images.output[1], width]),
        ]
        .map(|len| len.next_multiple_of(LINE))
    }

    fn panels(&self) -> usize {
        self.depthwise.spec.groups.div_ceil(tile_shape()[1])
    }

    fn shared_rows(&self) -> usize {
        let window = self.depthwise.spec.window;
        window.kernel[0].saturating_sub(window.stride[0]).max(1)
    }

    /// What a row of a band takes of the cache.
    fn row_len(&self) -> usize {
        let pixel = self.dense.spec.input_channels.min(DEEP) + tile_shape()[1];
        self.images[1].input[1].saturating_mul(pixel)
    }

    /// The bands of an image.
    fn bands(&self, threads: usize) -> usize {
        let (images, height) = (self.images[1], self.images[1].input[0]);
        let for_tasks = |tasks: usize| tasks.div_ceil(images.batch.max(1) * self.panels());
        let fitting = volume(&[height, self.row_len()]).div_ceil(BAND);
        let wanted = fitting.max(if threads > 1 {
            for_tasks(4 * threads)
        } else {
            1
        });

        let most = height / (ROWS_PER_SHARED * self.shared_rows());
        let bands = wanted.min(most).max(for_tasks(threads).min(3 * most));
        bands.min(images.output[0]).max(1)
    }

    /// Writes the second convolution's result to `out`. Neither epilogue has a residual.
    pub fn run(
        &self,
        input: &[f32],
        epilogues: [Epilogue; 2],
        out: &mut [f32],
        scratch: &mut [f32],
        threads: &ThreadGroup,
    ) {
        let ([first, second], channels) = (self.images, self.depthwise.spec.groups);
        let between = (volume(&[first.output_pixels(), channels]), channels);
        let inputs = (input.len(), self.dense.spec.input_channels);
        self.dense.spec.window.assert_fits(first, inputs, between);
        (self.depthwise.spec.window).assert_fits(second, between, (out.len(), channels));
        for epilogue in epilogues {
            assert!(epilogue.residual.is_none(), "a pair has no residual");
            epilogue.assert_fits(0, channels);
        }
        if out.is_empty() {
            return;
        }

        let call = self.dense.call(first, input, epilogues[0], out);
        let (bands, panels) = (self.bands(threads.threads()), self.panels());
        let (parts, width) = (self.scratch_parts(threads.threads()), tile_shape()[1]);
        let (tasks, per_worker) = (second.batch * bands * panels, parts.iter().sum());
        threads.for_each_with_scratch(tasks, scratch, per_worker, &|task, scratch| {
            let (own, scratch) = scratch.split_at_mut(parts[0]);
            let (pixels, scratch) = scratch.split_at_mut(parts[1]);
            let (filter, line) = scratch.split_at_mut(parts[2]);

            let panel = task % panels;
            let band = Band {
                pair: self,
                image: task / panels / bands,
                rows: share(second.output[0], bands, task / panels % bands),
                channels: panel * width..channels.min((panel + 1) * width),
            };
            let pixels = band.expand(&call, pixels, own);
            band.copy_filter(epilogues[1].bias, filter);
            let (activation, out) = (epilogues[1].activation, &call.out);

            macro_rules! filter {
                ($taps:literal, $stride:literal) => {
                    // SAFETY: `out` has the second convolution's size, and bands are disjoint.
                    dispatch!(|isa| unsafe {
                        band.filter::<_, $taps, $stride>(isa, pixels, filter, activation, line, out)
                    })
                };
            }
            let window = self.depthwise.spec.window;
            match (window.kernel[1], window.stride[1]) {
                (3, 1) => filter!(3, 1),
                (3, _) => filter!(3, 2),
                (_, 1) => filter!(5, 1),
                _ => filter!(5, 2),
            }
        });
    }
}

/// One panel of channels, in some rows of the output.
struct Band<'a> {
    pair: &'a ConvPair<'a>,
    image: usize,
    rows: Range<usize>,
    channels: Range<usize>,
}

impl Band<'_> {
    /// The rows of the first convolution's result that the band reads.
    #[inline]
    fn sources(&self) -> Range<usize> {
        let (window, height) = (
            self.pair.depthwise.spec.window,
            self.pair.images[1].input[0],
        );
        let inside = |padded: usize| padded.saturating_sub(window.padding[0]).min(height);
        let last = (self.rows.end - 1) * window.stride[0];
        inside(self.rows.start * window.stride[0])..inside(last + window.kernel[0])
    }

    /// Computes those rows, with a whole panel's room for each pixel.
    fn expand<'a>(&self, call: &Call, pixels: &'a mut [f32], scratch: &mut [f32]) -> &'a [f32] {
        let ([height, width], pitch) = (call.images.output, tile_shape()[1]);
        let (sources, activation) = (self.sources(), call.epilogue.activation);
        let pixels = &mut pixels[..sources.len() * width * pitch];
        if self.channels.len() < pitch {
            pixels.fill(0.0);
        }

        let deferred = activation.is_deferred();
        let product = Product {
            out: pixels.as_mut_ptr(),
            stride: pitch,
            activation: if deferred {
                Activation::None
            } else {
                activation
            },
            ..direct::product(call, 0).select(self.channels.clone())
        };
        let (first, count) = (
            (self.image * height + sources.start) * width,
            pixels.len() / pitch,
        );
        // SAFETY: the call's sizes were checked, these pixels lie in the image, and the product
        // writes at most `pitch` columns of each.
        unsafe { direct::sweep(call, &product, 0, first..first + count, scratch) };
        if deferred {
            apply_in_place(activation, pixels);
        }
        pixels
    }

    /// Each tap and then the bias, as rows of a whole panel.
    fn copy_filter(&self, bias: Option<&[f32]>, filter: &mut [f32]) {
        let conv = self.pair.depthwise;
        let taps = conv.weights[conv.spec.zeros_len()..].chunks_exact(conv.spec.groups);
        filter.fill(0.0);
        for (from, to) in taps
            .chain(bias)
            .zip(filter.chunks_exact_mut(tile_shape()[1]))
        {
            to[..self.channels.len()].copy_from_slice(&from[self.channels.clone()]);
        }
    }

    /// # Safety
    /// `out` is the pair's output, and nothing else uses the band's part of it. `TAPS` and `STRIDE`
    /// are those of the window.
    #[inline(always)]
    unsafe fn filter<S: Isa, const TAPS: usize, const STRIDE: usize>(
        &self,
        isa: S,
        pixels: &[f32],
        filter: &[f32],
        activation: Activation,
        line: &mut [f32],
        out: &SharedMut<f32>,
    ) {
        let (spec, images) = (&self.pair.depthwise.spec, self.pair.images[1]);
        let ([height, width], [rows, columns]) = (images.input, images.output);
        let (pitch, channels, sources) = (S::TILE_VECTORS * S::LANES, spec.groups, self.sources());
        let (line, filter) = (
            &mut line[..columns * pitch],
            &filter[..(TAPS * TAPS + 1) * pitch],
        );
        assert_eq!(pixels.len(), sources.len() * width * pitch);
        let (bounds, len, out) = (activation.bounds(), self.channels.len(), out.at(0));
        let by_way_of_line = activation.is_deferred() || !len.is_multiple_of(S::LANES);

        for y in self.rows.clone() {
            let start = (self.image * rows + y) * columns * channels + self.channels.start;
            let taps = spec.window.taps_inside(0, y, height);
            let top = (spec.window.source(0, y, taps.start)).wrapping_sub(sources.start);

            let (to, step) = match by_way_of_line {
                true => (line.as_mut_ptr(), pitch),
                false => (out.wrapping_add(start), channels),
            };
            let ahead = usize::from(y + 1 < self.rows.end) * columns * channels;

            for block in 0..columns.div_ceil(BLOCK) {
                // The last block steps back to stay whole.
                let x = (block * BLOCK).min(columns - BLOCK);
                let left = spec.window.source(1, x, 0);
                let corner = top
                    .wrapping_mul(width)
                    .wrapping_add(left)
                    .wrapping_mul(pitch);
                for at in 0..BLOCK {
                    for part in 0..pitch.div_ceil(LINE) {
                        let pixel = start + ahead + (x + at) * channels;
                        prefetch_to_write(out.wrapping_add(pixel + part * LINE));
                    }
                }

                for vector in 0..len.div_ceil(S::LANES) {
                    let lane = vector * S::LANES;
                    let mut from = pixels.as_ptr().wrapping_add(corner).wrapping_add(lane);
                    // SAFETY: `taps` are rows of the band. Only the outer `TAPS / 2` columns of a
                    // block can leave the image, which `new` has checked, and those are tested.
                    unsafe {
                        let weights = filter.as_ptr().add(lane);
                        let mut sums = [isa.load(weights.add(TAPS * TAPS * pitch)); BLOCK];
                        for tap in taps.clone() {
                            slide::<S, BLOCK, TAPS, STRIDE>(
                                &mut sums,
                                #[inline(always)]
                                |x| isa.load(weights.add((tap * TAPS + x) * pitch)),
                                #[inline(always)]
                                |x| {
                                    let outer = x < TAPS / 2 || x > (BLOCK - 1) * STRIDE + TAPS / 2;
                                    match outer && left.wrapping_add(x) >= width {
                                        true => isa.splat(0.0),
                                        false => isa.load(from.wrapping_add(x * pitch)),
                                    }
                                },
                            );
                            from = from.wrapping_add(width * pitch);
                        }

                        if let Some([min, max]) = bounds {
                            for at in 0..BLOCK {
                                sums[at] =
                                    sums[at].at_least(isa.splat(min)).at_most(isa.splat(max));
                            }
                        }
                        for at in 0..BLOCK {
                            sums[at].store(to.add((x + at) * step + lane));
                        }
                    }
                }
            }

            if !by_way_of_line {
                continue;
            }
            if activation.is_deferred() {
                apply_in_place(activation, line);
            }
            for (x, pixel) in line.chunks_exact(pitch).enumerate() {
                // SAFETY: the caller's contract.
                let out = unsafe { from_raw_parts_mut(out.add(start + x * channels), len) };
                match out.len() == pitch {
                    true => out[..pitch].copy_from_slice(&pixel[..pitch]),
                    false => {
                        for (out, part) in out.chunks_mut(S::LANES).zip(pixel.chunks(S::LANES)) {
                            isa.read(part).write(out);
                        }
                    }
                }
            }
        }
    }
}
