//! The geometry that convolution and pooling share. Pairs are `[height, width]`.

use std::ops::Range;

use crate::memory::{extent, volume};
use crate::threads::ThreadGroup;

/// Tap `k` of output `o` reads input `o * stride + k * dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    /// Top and left. The output size implies the rest.
    pub padding: [usize; 2],
}

/// The sizes of a batch of dense NHWC images, before and after an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Images {
    pub batch: usize,
    pub input: [usize; 2],
    pub output: [usize; 2],
}

impl Window {
    /// One tap, on each pixel.
    pub(crate) const POINT: Self = Self {
        kernel: [1, 1],
        stride: [1, 1],
        dilation: [1, 1],
        padding: [0, 0],
    };

    /// Whether each output reads the input pixel of its own index, and no other.
    #[inline]
    pub(crate) fn is_pointwise(&self, images: Images) -> bool {
        let Self {
            kernel,
            stride,
            padding,
            ..
        } = *self;
        (kernel, stride, padding) == ([1, 1], [1, 1], [0, 0]) && images.input == images.output
    }

    /// The input coordinate of a tap. One inside the leading padding wraps to a huge value, so a
    /// single comparison with the input's size tests both edges.
    #[inline(always)]
    pub(crate) fn source(&self, axis: usize, output: usize, tap: usize) -> usize {
        (output * self.stride[axis] + tap * self.dilation[axis]).wrapping_sub(self.padding[axis])
    }

    /// The taps of an output that fall inside an input of length `size`.
    #[inline(always)]
    pub(crate) fn taps_inside(&self, axis: usize, output: usize, size: usize) -> Range<usize> {
        let start = output * self.stride[axis];
        let taps_before = |limit: usize| {
            let distance = limit.saturating_sub(start);
            let taps = match self.dilation[axis] {
                1 => distance,
                dilation => distance.div_ceil(dilation),
            };
            taps.min(self.kernel[axis])
        };
        taps_before(self.padding[axis])..taps_before(self.padding[axis] + size)
    }

    /// Calls `body(index, row)` for each row of each image of `out`.
    pub(crate) fn for_each_row<T: Send>(
        &self,
        images: Images,
        out: &mut [T],
        threads: &ThreadGroup,
        body: &(dyn Fn(usize, &mut [T]) + Sync),
    ) {
        if out.is_empty() {
            return;
        }

        let rows = images.batch * images.output[0];
        let row_len = out.len() / rows;
        let per_task = threads.items_per_task(rows, row_len.saturating_mul(self.kernel[0]));
        threads.for_each_chunk(out, per_task * row_len, &|task, out| {
            for (row, out) in (task * per_task..).zip(out.chunks_exact_mut(row_len)) {
                body(row, out);
            }
        });
    }

    /// Checks each side's length against its channels, and that no coordinate can overflow.
    #[track_caller]
    pub(crate) fn assert_fits(&self, images: Images, input: (usize, usize), out: (usize, usize)) {
        for (name, (len, channels), [height, width]) in [
            ("input", input, images.input),
            ("output", out, images.output),
        ] {
            let shape = [images.batch, height, width, channels];
            assert!(
                len == volume(&shape),
                "the {name} has {len} elements, but its shape is {shape:?}"
            );
        }

        for axis in 0..2 {
            let steps = [self.stride[axis], self.dilation[axis]];
            assert!(!steps.contains(&0), "{self:?} has a step of zero");
            let reach = extent(&[images.output[axis], self.kernel[axis]], &steps);
            let sizes = [reach, self.padding[axis], images.input[axis]];
            assert!(
                sizes.iter().all(|&size| size <= usize::MAX / 4),
                "{self:?} is too large"
            );
        }
    }
}

impl Images {
    /// The image, row and column of the output pixel at an index.
    #[inline]
    pub(crate) fn position(&self, pixel: usize) -> [usize; 3] {
        let [height, width] = self.output;
        [
            pixel / width / height,
            pixel / width % height,
            pixel % width,
        ]
    }

    /// The position of the next output pixel.
    #[inline(always)]
    pub(crate) fn after(&self, position: [usize; 3]) -> [usize; 3] {
        match position {
            [image, y, x] if x + 1 < self.output[1] => [image, y, x + 1],
            [image, y, _] if y + 1 < self.output[0] => [image, y + 1, 0],
            [image, ..] => [image + 1, 0, 0],
        }
    }

    pub(crate) fn output_pixels(&self) -> usize {
        volume(&[self.batch, self.output[0], self.output[1]])
    }
}
