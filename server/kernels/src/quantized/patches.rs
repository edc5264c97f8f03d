//! The left operand of an integer contraction.
//!
//! A task copies the window of each of its outputs into a row. A matrix is a batch of one-pixel images.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::convert::Rounding;
use super::{Affine, Input};
use crate::memory::{LINE, SharedMut, volume};
use crate::simd::bytes::BIAS;
use crate::simd::integer::{IntegerIsa, SPAN};
use crate::threads::ThreadGroup;
use crate::window::{Images, Window};

/// An element of a row.
pub(super) trait Cell: Copy {
    fn new(value: i8, zero: i8) -> Self;

    fn span<S: IntegerIsa>(isa: S, values: [i8; SPAN], zero: i8) -> [Self; SPAN];
}

/// Less the zero point, so that sums need no correction.
impl Cell for i16 {
    #[inline(always)]
    fn new(value: i8, zero: i8) -> Self {
        Self::from(value) - Self::from(zero)
    }

    #[inline(always)]
    fn span<S: IntegerIsa>(isa: S, values: [i8; SPAN], zero: i8) -> [Self; SPAN] {
        cast(isa.subtract(isa.widen(values), isa.repeat([zero.into(); 2])))
    }
}

/// Plus [`BIAS`].
impl Cell for u8 {
    #[inline(always)]
    fn new(value: i8, _: i8) -> Self {
        (i32::from(value) + BIAS) as Self
    }

    #[inline(always)]
    fn span<S: IntegerIsa>(_: S, values: [i8; SPAN], zero: i8) -> [Self; SPAN] {
        values.map(|value| Self::new(value, zero))
    }
}

/// NHWC images of bytes, and a window that slides over them.
pub(super) struct Patches<'a> {
    pub data: &'a [i8],
    affines: Affines<'a>,
    pub images: Images,
    pub window: Window,
    /// From one pixel to the next.
    pitch: usize,
}

enum Affines<'a> {
    Shared(Affine),
    /// A scale and a zero point for each image.
    Each(&'a [[f32; 2]]),
}

/// The scratch that dynamic quantization of `batch` images of `len` elements takes.
pub(super) fn dynamic_scratch_len(batch: usize, len: usize) -> usize {
    let bytes = volume(&[batch, len]).div_ceil(size_of::<f32>());
    (volume(&[batch, 2]) + bytes).next_multiple_of(LINE)
}

/// The distance between rows. It leaves room for the last span of a copy to run over.
pub(super) fn row_pitch(depth: usize) -> usize {
    depth.next_multiple_of(SPAN) + SPAN
}

impl<'a> Patches<'a> {
    /// Pixels have `channels` elements and lie `pitch` apart, which must be equal unless each image
    /// is one pixel. It returns the scratch that it has not used.
    pub(super) fn new(
        input: Input<'a>,
        (images, window): (Images, Window),
        [channels, pitch]: [usize; 2],
        scratch: &'a mut [f32],
        threads: &ThreadGroup,
    ) -> (Self, &'a mut [f32]) {
        let patches = |data, affines, pitch| Self {
            data,
            affines,
            images,
            window,
            pitch,
        };
        let reals = match input {
            Input::Static(data, affine) => {
                return (patches(data, Affines::Shared(affine), pitch), scratch);
            }
            Input::Dynamic(reals) => reals,
        };

        let (batch, pixels) = (images.batch, volume(&images.input));
        let len = volume(&[pixels, channels]);
        let (own, rest) = scratch.split_at_mut(dynamic_scratch_len(batch, len));
        let (affines, data) = own.split_at_mut(2 * batch);
        let (affines, data) = (cast_slice_mut(affines), cast_slice_mut(data));

        let (bytes, per_task) = (SharedMut::new(data), threads.items_per_task(batch, len));
        threads.for_each_chunk(affines, per_task, &|task, affines: &mut [[f32; 2]]| {
            for (image, pair) in (task * per_task..).zip(affines) {
                let start = if len == 0 { 0 } else { image * pixels * pitch };
                let reals = &reals[start..][..len];
                let (rounding, affine) = Rounding::spanning(reals);
                *pair = [affine.scale, affine.zero_point.into()];
                // SAFETY: `data` has `len` bytes for each image, and an image belongs to one task.
                rounding.quantize(reals, unsafe { bytes.slice(image * len, len) });
            }
        });
        let affines = Affines::Each(cast_slice(affines));
        (patches(data, affines, channels), rest)
    }

    #[inline(always)]
    pub(super) fn affine(&self, image: usize) -> Affine {
        match self.affines {
            Affines::Shared(affine) => affine,
            Affines::Each(all) => Affine {
                scale: all[image][0],
                zero_point: all[image][1] as i8,
            },
        }
    }

    /// Fills a row of `cells` and an affine for each of `outputs`, from `channels` of each pixel.
    #[inline(always)]
    pub(super) fn gather<S: IntegerIsa, T: Cell>(
        &self,
        isa: S,
        outputs: Range<usize>,
        channels: Range<usize>,
        cells: &mut [T],
        affines: &mut [Affine],
    ) {
        let window = &self.window;
        let depth = window.kernel[0] * window.kernel[1] * channels.len();
        let pointwise = window.is_pointwise(self.images);
        let mut position = self.images.position(outputs.start);

        let rows = cells.chunks_exact_mut(row_pitch(depth)).zip(affines);
        for (output, (row, affine)) in outputs.zip(rows) {
            *affine = self.affine(position[0]);
            let zero = affine.zero_point;
            if pointwise {
                self.copy(isa, output * self.pitch + channels.start, depth, zero, row);
            } else {
                self.copy_window(isa, position, channels.clone(), zero, row);
            }
            position = self.images.after(position);
        }
    }

    #[inline(always)]
    fn copy_window<S: IntegerIsa, T: Cell>(
        &self,
        isa: S,
        [image, y, x]: [usize; 3],
        channels: Range<usize>,
        zero: i8,
        row: &mut [T],
    ) {
        let (window, [height, width]) = (&self.window, self.images.input);
        let (len, taps) = (channels.len(), window.kernel[1]);
        // Taps that lie side by side in the image are copied as one run.
        let adjacent = len == self.pitch && window.dilation[1] == 1;
        let (top, left) = (window.source(0, y, 0), window.source(1, x, 0));
        let bottom = window.source(0, y, window.kernel[0].saturating_sub(1));
        let right = window.source(1, x, taps.saturating_sub(1));
        if adjacent && top.max(bottom) < height && left.max(right) < width {
            let mut start = ((image * height + top) * width + left) * len;
            for tap_y in 0..window.kernel[0] {
                self.copy(isa, start, taps * len, zero, &mut row[tap_y * taps * len..]);
                start = start.wrapping_add(window.dilation[0].wrapping_mul(width * len));
            }
            return;
        }

        let inside = window.taps_inside(1, x, width);
        let run = if adjacent { inside.len() } else { 1 };
        for tap_y in 0..window.kernel[0] {
            let line = &mut row[tap_y * taps * len..];
            let source_y = window.source(0, y, tap_y);
            if source_y >= height {
                clear(taps * len, zero, line);
                continue;
            }

            clear(inside.start * len, zero, line);
            let mut tap = inside.start;
            while tap < inside.end {
                let pixel = (image * height + source_y) * width + window.source(1, x, tap);
                let start = pixel * self.pitch + channels.start;
                self.copy(isa, start, run * len, zero, &mut line[tap * len..]);
                tap += run;
            }
            clear((taps - tap) * len, zero, &mut line[tap * len..]);
        }
    }

    /// Copies `len` elements from `start` on, and may overwrite the rest of the last span.
    #[inline(always)]
    fn copy<S: IntegerIsa, T: Cell>(
        &self,
        isa: S,
        start: usize,
        len: usize,
        zero: i8,
        to: &mut [T],
    ) {
        let whole = len.next_multiple_of(SPAN);
        if let Some(from) = self.data.get(start..start + whole) {
            for (to, from) in to[..whole]
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(from.as_chunks().0)
            {
                *to = T::span(isa, *from, zero);
            }
        } else {
            for (at, to) in (start..).zip(&mut to[..len]) {
                *to = T::new(self.data[at], zero);
            }
        }
    }
}

#[inline(always)]
fn clear<T: Cell>(len: usize, zero: i8, cells: &mut [T]) {
    if len > 0 {
        cells[..len].fill(T::new(zero, zero));
    }
}
