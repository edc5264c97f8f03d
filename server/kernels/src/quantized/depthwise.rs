//! Integer convolution with one filter for each channel.
//!
//! A span of channels takes its taps two at a time, through a table of pointers. Taps outside the
//! image point at a row of zero points, so one correction for each channel serves every pixel.

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::finish::Finish;
use super::patches::Patches;
use crate::conv::ConvSpec;
use crate::memory::volume;
use crate::simd::integer::{IntegerIsa, SPAN, dispatch_integers};
use crate::slab::Weights;
use crate::threads::{ThreadGroup, scratch_for};
use crate::window::Images;

/// The longest table. A window of 32 by 32 is far from overflowing a sum.
const MAX_TAPS: usize = 1024;

/// The pairs of taps in a window of 3 by 3, for which the loop is unrolled.
const USUAL_PAIRS: usize = 5;

pub(super) struct Depthwise {
    /// For each span of channels and each pair of taps, two registers of interleaved words.
    pairs: Weights,
    /// The sum of each channel's weights.
    totals: Vec<i32>,
    scales: Vec<f32>,
}

fn pairs_len(spec: &ConvSpec) -> usize {
    volume(&[spec.groups.div_ceil(SPAN), spec.taps().div_ceil(2), SPAN])
}

/// The first channel of a span. The last steps back to stay whole.
#[inline(always)]
fn span_start(index: usize, channels: usize) -> usize {
    (index * SPAN).min(channels - SPAN)
}

impl Depthwise {
    pub(super) fn suits(spec: &ConvSpec) -> bool {
        let single = spec.input_channels == spec.groups && spec.output_channels == spec.groups;
        single && spec.groups >= SPAN && (1..=MAX_TAPS).contains(&spec.taps())
    }

    pub(super) fn footprint(spec: &ConvSpec) -> usize {
        Weights::footprint(pairs_len(spec) + 2 * spec.groups)
    }

    /// A pixel's sums, the corrections, and a row of zero points.
    pub(super) fn scratch_len(spec: &ConvSpec, images: Images, threads: usize) -> usize {
        let padding = volume(&[images.input[1].max(1), spec.groups]).div_ceil(size_of::<f32>());
        scratch_for(2 * spec.groups + padding, threads)
    }

    pub(super) fn new(
        spec: &ConvSpec,
        weight: &dyn Fn(usize, usize) -> i8,
        scales: &[f32],
    ) -> Self {
        let (channels, taps) = (spec.groups, spec.taps());
        let mut pairs = Weights::zeroed(pairs_len(spec));
        for (index, packed) in pairs.as_chunks_mut::<SPAN>().0.iter_mut().enumerate() {
            let (span, pair) = (index / taps.div_ceil(2), index % taps.div_ceil(2));
            let first = span_start(span, channels);
            let [a, b] = [2 * pair, 2 * pair + 1].map(|tap| {
                std::array::from_fn(|i| {
                    if tap < taps {
                        weight(first + i, tap)
                    } else {
                        0
                    }
                })
            });
            *packed = dispatch_integers!(|isa| cast(isa.interleave(isa.widen(a), isa.widen(b))));
        }

        let total = |channel| (0..taps).map(|tap| i32::from(weight(channel, tap))).sum();
        Self {
            pairs,
            totals: (0..channels).map(total).collect(),
            scales: scales.to_vec(),
        }
    }

    pub(super) fn run(
        &self,
        spec: &ConvSpec,
        patches: &Patches,
        finish: &Finish,
        scratch: &mut [f32],
        threads: &ThreadGroup,
    ) {
        let (images, channels) = (patches.images, spec.groups);
        let (rows, pairs) = (images.batch * images.output[0], spec.taps().div_ceil(2));
        let per_task = threads.items_per_task(rows, images.output[1] * channels);
        let (tasks, per_worker) = (rows.div_ceil(per_task), Self::scratch_len(spec, images, 1));

        threads.for_each_with_scratch(tasks, scratch, per_worker, &|task, scratch| {
            let (sums, rest) = scratch.split_at_mut(channels);
            let (corrections, padding) = rest.split_at_mut(channels);
            let (corrections, padding) = (cast_slice_mut(corrections), cast_slice_mut(padding));
            let mut prepared = None;

            for index in task * per_task..rows.min((task + 1) * per_task) {
                let zero = patches.affine(index / images.output[0]).zero_point;
                if prepared.replace(zero) != Some(zero) {
                    padding.fill(zero);
                    for (correction, total) in corrections.iter_mut().zip(&self.totals) {
                        *correction = -i32::from(zero) * total;
                    }
                }

                let row = Row {
                    filter: self,
                    patches,
                    finish,
                    index,
                    corrections,
                    padding,
                };
                // SAFETY: rows lie in the output, and each belongs to one task.
                dispatch_integers!(|isa| unsafe {
                    if pairs == USUAL_PAIRS {
                        row.run(isa, &mut [[std::ptr::null(); 2]; USUAL_PAIRS], sums);
                    } else {
                        let table = &mut [[std::ptr::null(); 2]; MAX_TAPS / 2];
                        row.run(isa, &mut table[..pairs], sums);
                    }
                });
            }
        });
    }
}

/// One row of the output.
struct Row<'a> {
    filter: &'a Depthwise,
    patches: &'a Patches<'a>,
    finish: &'a Finish<'a>,
    index: usize,
    corrections: &'a [i32],
    padding: &'a [i8],
}

impl Row<'_> {
    /// # Safety
    /// The row lies in the output, and no other task writes it. `table` has the filter's pairs.
    #[inline(always)]
    unsafe fn run<S: IntegerIsa>(&self, isa: S, table: &mut [[*const i8; 2]], sums: &mut [f32]) {
        let (window, images) = (&self.patches.window, self.patches.images);
        let (channels, width) = (sums.len(), images.output[1]);
        let scale = self.patches.affine(self.index / images.output[0]).scale;
        let clear = |x: usize| {
            let (left, right) = (0, window.kernel[1] - 1);
            window.source(1, x, left).max(window.source(1, x, right)) < images.input[1]
        };

        // Pixels that are clear of the image's sides share a table, at a growing offset.
        let (mut offset, mut shared) = (0, false);
        for x in 0..width {
            let was_shared = std::mem::replace(&mut shared, clear(x));
            if shared && was_shared {
                offset += window.stride[1] * channels;
            } else {
                offset = 0;
                self.locate(x, channels, table.as_flattened_mut());
            }
            // SAFETY: each tap lies in its row of the image at this offset, or in the padding, which
            // is as long as a row. The rest is the caller's contract.
            unsafe {
                self.pixel(isa, table, offset, sums);
                let place = [self.index * width + x, 0];
                self.finish.row(isa, place, scale, sums);
            }
        }
    }

    fn locate(&self, x: usize, channels: usize, table: &mut [*const i8]) {
        let (window, images) = (&self.patches.window, self.patches.images);
        let (image, y) = (self.index / images.output[0], self.index % images.output[0]);
        let [height, width] = images.input;

        table.fill(self.padding.as_ptr());
        for tap_y in window.taps_inside(0, y, height) {
            let line = (image * height + window.source(0, y, tap_y)) * width;
            for tap_x in window.taps_inside(1, x, width) {
                let start = (line + window.source(1, x, tap_x)) * channels;
                table[tap_y * window.kernel[1] + tap_x] = self.patches.data[start..].as_ptr();
            }
        }
    }

    /// # Safety
    /// `table` has the filter's pairs, and each pointer is readable for a pixel at `offset`.
    #[inline(always)]
    unsafe fn pixel<S: IntegerIsa>(
        &self,
        isa: S,
        table: &[[*const i8; 2]],
        offset: usize,
        out: &mut [f32],
    ) {
        let channels = out.len();
        let mut weights = cast_slice::<_, u8>(&self.filter.pairs)
            .as_ptr()
            .cast::<[S::Words; 2]>();
        for span in 0..channels.div_ceil(SPAN) {
            let channel = span_start(span, channels);
            // SAFETY: the caller's contract; the span lies among the channels, and `weights` moves
            // over each of the filter's pairs once.
            unsafe {
                let mut sums = [bytemuck::Zeroable::zeroed(); 2];
                for [a, b] in table {
                    let a = isa.widen(*a.add(offset + channel).cast());
                    let b = isa.widen(*b.add(offset + channel).cast());
                    let (values, pair) = (isa.interleave(a, b), weights.read_unaligned());
                    for v in 0..2 {
                        sums[v] = isa.add_sums(sums[v], isa.dot(values[v], pair[v]));
                    }
                    weights = weights.add(1);
                }

                let sums = isa.in_order(sums);
                for v in 0..2 {
                    let at = channel + v * S::LANES;
                    let correction = self.corrections.as_ptr().add(at).cast::<S::Sums>();
                    let sum = isa.to_floats(isa.add_sums(sums[v], correction.read_unaligned()));
                    let scale = isa.load(self.filter.scales.as_ptr().add(at));
                    (sum * scale).store(out.as_mut_ptr().add(at));
                }
            }
        }
    }
}
