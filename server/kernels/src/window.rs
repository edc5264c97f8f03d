//! The geometry that convolution and pooling share. Pairs are `[height, width]`.

use std::ops::Range;

use crate::memory::{assert_dense, extent, volume};

/// Tap `k` of output `o` reads input `o * stride + k * dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    /// Checks the slices, and that no coordinate can overflow.
    #[track_caller]
    pub(crate) fn assert_fits(&self, images: Images, input: (&[f32], usize), out: (&[f32], usize)) {
        let shape = |[height, width]: [usize; 2], channels| [images.batch, height, width, channels];
        assert_dense("the input", input.0, &shape(images.input, input.1));
        assert_dense("the output", out.0, &shape(images.output, out.1));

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
    pub(crate) fn output_pixels(&self) -> usize {
        volume(&[self.batch, self.output[0], self.output[1]])
    }
}
