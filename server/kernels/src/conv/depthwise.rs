//! Convolution with one filter for each channel.
//!
//! A block is a few adjacent pixels of one output row. It walks the channels a vector at a time, so
//! that memory is read in order, and for the common windows loads each input once for all its taps.

use super::{Call, ConvSpec, Filter};
use crate::elementwise::apply_in_place;
use crate::memory::LINE;
use crate::simd::{Isa, Vector, dispatch, lanes, prefetch, prefetch_to_write};
use crate::threads::ThreadGroup;

/// Pixels in a block. With an input for each and a weight, their sums fit in 16 registers.
const BLOCK: usize = 7;

/// Stands for a window width that is known only at run time.
const ANY: usize = 0;

pub(super) fn suits(spec: &ConvSpec) -> bool {
    spec.group_inputs() == 1 && spec.group_outputs() == 1 && spec.groups >= lanes()
}

/// Packs as `[height, width, channels]`.
pub(super) fn pack(spec: &ConvSpec, filter: Filter, packed: &mut [f32]) {
    let ([output, y, x, _], width) = (filter.values.strides, spec.window.kernel[1]);
    for (tap, packed) in packed.chunks_exact_mut(spec.groups).enumerate() {
        for (channel, packed) in packed.iter_mut().enumerate() {
            let weight = filter.values.data[channel * output + tap / width * y + tap % width * x];
            *packed = weight * filter.scale.map_or(1.0, |scale| scale[channel]);
        }
    }
}

pub(super) fn run(call: &Call, threads: &ThreadGroup) {
    let (window, [height, width]) = (call.spec.window, call.images.output);
    let compute = match (window.kernel[1], window.stride[1], window.dilation[1]) {
        _ if width < 4 => row::<1, ANY, ANY>,
        (3, 1, 1) if width >= BLOCK => row::<BLOCK, 3, 1>,
        (3, 2, 1) if width >= BLOCK => row::<BLOCK, 3, 2>,
        (5, 1, 1) if width >= BLOCK => row::<BLOCK, 5, 1>,
        (5, 2, 1) if width >= BLOCK => row::<BLOCK, 5, 2>,
        (7, 1, 1) if width >= BLOCK => row::<BLOCK, 7, 1>,
        _ if width >= BLOCK => row::<BLOCK, ANY, ANY>,
        _ => row::<4, ANY, ANY>,
    };

    let (rows, row_len) = (call.images.batch * height, width * call.spec.groups);
    let per_task = threads.items_per_task(rows, row_len);
    threads.for_each(rows.div_ceil(per_task), &|task, _| {
        for index in task * per_task..rows.min((task + 1) * per_task) {
            // SAFETY: rows lie in the output, and each belongs to one task.
            let out = unsafe { call.out.slice(index * row_len, row_len) };
            compute(call, index, out);
            if call.epilogue.activation.is_deferred() {
                apply_in_place(call.epilogue.activation, out);
            }
        }
    });
}

/// Computes output row `index`, which has at least `PIXELS` pixels.
fn row<const PIXELS: usize, const TAPS: usize, const STRIDE: usize>(
    call: &Call,
    index: usize,
    out: &mut [f32],
) {
    let (window, images, channels) = (call.spec.window, call.images, call.spec.groups);
    let width = images.output[1];
    for x in (0..width).step_by(PIXELS) {
        // The last block steps back to stay whole, and computes some pixels again.
        let x = x.min(width - PIXELS);
        let out = &mut out[x * channels..][..PIXELS * channels];
        let last = window.source(1, x + PIXELS - 1, window.kernel[1].saturating_sub(1));
        if TAPS != ANY && window.source(1, x, 0).max(last) < images.input[1] {
            dispatch!(|isa| block::<_, PIXELS, TAPS, STRIDE, false>(isa, call, index, x, out));
        } else {
            dispatch!(|isa| block::<_, PIXELS, TAPS, STRIDE, true>(isa, call, index, x, out));
        }
    }
}

/// Unless `EDGE` is set, every column that the block reads is inside the image.
#[inline(always)]
fn block<S: Isa, const PIXELS: usize, const TAPS: usize, const STRIDE: usize, const EDGE: bool>(
    isa: S,
    call: &Call,
    index: usize,
    x: usize,
    out: &mut [f32],
) {
    let (window, channels, epilogue) = (call.spec.window, call.spec.groups, call.epilogue);
    let ([height, width], output) = (call.images.input, call.images.output);
    let (image, y) = (index / output[0], index % output[0]);
    let rows = window.taps_inside(0, y, height);
    let (left, offset) = (window.source(1, x, 0), (index * output[1] + x) * channels);

    // The first tap of the first row inside the image, which may lie left of the image.
    let top = (image * height).wrapping_add(window.source(0, y, rows.start));
    let corner = top
        .wrapping_mul(width)
        .wrapping_add(left)
        .wrapping_mul(channels);
    let corner = call.input.as_ptr().wrapping_add(corner);
    let row_step = window.dilation[0].wrapping_mul(width * channels);
    let filter_row = window.kernel[1] * channels;
    let filter = call.weights[rows.start * filter_row..].as_ptr();

    // The next block's output, and the input that only it will have read, are fetched meanwhile.
    let step = PIXELS * channels;
    let mut later_out = out.as_ptr().wrapping_add(step);
    let last_row = corner.wrapping_add(rows.len().saturating_sub(1).wrapping_mul(row_step));
    let mut later_input = last_row.wrapping_add((PIXELS * STRIDE + 2) * channels);

    let mut next = 0;
    while next < channels {
        // The last vector steps back to stay whole; `suits` ensures that there is room.
        let channel = next.min(channels - S::LANES);
        next += S::LANES;
        for line in 0..(PIXELS * S::LANES).div_ceil(LINE) {
            prefetch_to_write(later_out.wrapping_add(line * LINE));
        }
        for line in 0..(PIXELS * STRIDE * S::LANES).div_ceil(LINE) {
            prefetch(later_input.wrapping_add(line * LINE));
            if STRIDE == 2 {
                prefetch(later_input.wrapping_sub(row_step).wrapping_add(line * LINE));
            }
        }
        later_out = later_out.wrapping_add(PIXELS * S::LANES);
        later_input = later_input.wrapping_add(PIXELS * STRIDE * S::LANES);

        // SAFETY: `channel` starts a whole vector of a pixel, `rows` are inside the image, each
        // column is tested or known to be inside, and the call's sizes were checked.
        unsafe {
            let mut sums = [isa.splat(0.0); PIXELS];
            if let Some(bias) = epilogue.bias {
                sums = [isa.load(bias.as_ptr().add(channel)); PIXELS];
            }

            let (mut input, mut weights) =
                (corner.wrapping_add(channel), filter.wrapping_add(channel));
            for _ in rows.clone() {
                let line = Line::<EDGE> {
                    input,
                    channels,
                    left,
                    width,
                };
                if TAPS == ANY {
                    for tap in 0..window.kernel[1] {
                        let weight = isa.load(weights.add(tap * channels));
                        for p in 0..PIXELS {
                            let value =
                                line.load(isa, p * window.stride[1] + tap * window.dilation[1]);
                            sums[p] = value.mul_add(weight, sums[p]);
                        }
                    }
                } else {
                    slide::<S, PIXELS, TAPS, STRIDE>(
                        &mut sums,
                        #[inline(always)]
                        |tap| isa.load(weights.add(tap * channels)),
                        #[inline(always)]
                        |column| line.load(isa, column),
                    );
                }
                (input, weights) = (
                    input.wrapping_add(row_step),
                    weights.wrapping_add(filter_row),
                );
            }

            if let Some(residual) = epilogue.residual {
                for p in 0..PIXELS {
                    sums[p] =
                        sums[p] + isa.load(residual.as_ptr().add(offset + p * channels + channel));
                }
            }
            if let Some([min, max]) = epilogue.activation.bounds() {
                for p in 0..PIXELS {
                    sums[p] = sums[p].at_least(isa.splat(min)).at_most(isa.splat(max));
                }
            }
            for p in 0..PIXELS {
                sums[p].store(out.as_mut_ptr().add(p * channels + channel));
            }
        }
    }
}

/// One vector of channels along an input row, from column `left`, which wraps if it is negative.
struct Line<const EDGE: bool> {
    input: *const f32,
    channels: usize,
    left: usize,
    width: usize,
}

impl<const EDGE: bool> Line<EDGE> {
    /// # Safety
    /// The line is valid in the image's columns; unless `EDGE` is set, this is one of them.
    #[inline(always)]
    unsafe fn load<S: Isa>(&self, isa: S, column: usize) -> Vector<S> {
        if EDGE && self.left.wrapping_add(column) >= self.width {
            return isa.splat(0.0);
        }
        // SAFETY: the caller's contract.
        unsafe { isa.load(self.input.wrapping_add(column.wrapping_mul(self.channels))) }
    }
}

/// Adds one row of a window to the sums of adjacent pixels, and reads each column once.
#[inline(always)]
pub(super) fn slide<S: Isa, const PIXELS: usize, const TAPS: usize, const STRIDE: usize>(
    sums: &mut [Vector<S>; PIXELS],
    weight: impl Fn(usize) -> Vector<S>,
    column: impl Fn(usize) -> Vector<S>,
) {
    // A tap at a time over all pixels, so that no sum waits for itself.
    for first in 0..STRIDE {
        let mut values = *sums;
        for p in 0..PIXELS {
            values[p] = column(p * STRIDE + first);
        }
        for step in 0..(TAPS - first).div_ceil(STRIDE) {
            let tap = first + step * STRIDE;
            if step > 0 {
                for p in 1..PIXELS {
                    values[p - 1] = values[p];
                }
                values[PIXELS - 1] = column((PIXELS - 1) * STRIDE + tap);
            }
            let weight = weight(tap);
            for p in 0..PIXELS {
                sums[p] = values[p].mul_add(weight, sums[p]);
            }
        }
    }
}
