//! Two-dimensional convolution of NHWC images. The shape alone chooses the method.

mod depthwise;
mod direct;
mod pair;
#[cfg(test)]
mod tests;
mod winograd;

pub use pair::ConvPair;

use crate::epilogue::Epilogue;
use crate::memory::{LINE, SharedMut, Strided, assert_dense, extent, volume};
use crate::slab::{Slab, Weights};
use crate::threads::ThreadGroup;
use crate::window::{Images, Window};

/// All that is known of a convolution when its filter is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvSpec {
    pub input_channels: usize,
    pub output_channels: usize,
    /// Divides both channel counts.
    pub groups: usize,
    /// Taps outside the input count as zero.
    pub window: Window,
    /// The expected output height and width. It guides the choice of method, and limits nothing.
    /// `[0, 0]` rules out Winograd's method.
    pub typical_output: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Direct,
    Depthwise,
    Winograd(winograd::Variant),
}

impl ConvSpec {
    /// The most that the packed filter takes of a slab.
    pub fn footprint(&self) -> usize {
        Weights::footprint(self.zeros_len() + self.packed_len(self.method()))
    }

    pub fn scratch_len(&self, images: Images, threads: usize) -> usize {
        match self.method() {
            Method::Direct => direct::scratch_len(self, threads),
            Method::Depthwise => 0,
            // A filter that is not finite is packed for the direct method instead.
            Method::Winograd(variant) => {
                direct::scratch_len(self, threads).max(variant.scratch_len(self, images, threads))
            }
        }
    }

    #[track_caller]
    pub(crate) fn assert_groups_divide(&self) {
        let Self {
            input_channels,
            output_channels,
            groups,
            ..
        } = *self;
        assert!(
            groups > 0 && input_channels % groups == 0 && output_channels % groups == 0,
            "{groups} groups do not divide {input_channels} and {output_channels} channels"
        );
    }

    fn method(&self) -> Method {
        self.assert_groups_divide();
        if depthwise::suits(self) {
            Method::Depthwise
        } else {
            winograd::Variant::choose(self).map_or(Method::Direct, Method::Winograd)
        }
    }

    fn packed_len(&self, method: Method) -> usize {
        match method {
            Method::Direct => direct::packed_len(self),
            Method::Depthwise => volume(&[self.taps(), self.output_channels]),
            Method::Winograd(variant) => variant.packed_len(self),
        }
    }

    /// The zeros that taps outside the input point at.
    fn zeros_len(&self) -> usize {
        direct::run_len(self).next_multiple_of(LINE)
    }

    pub(crate) fn taps(&self) -> usize {
        volume(&self.window.kernel)
    }

    pub(crate) fn group_inputs(&self) -> usize {
        self.input_channels / self.groups
    }

    pub(crate) fn group_outputs(&self) -> usize {
        self.output_channels / self.groups
    }
}

/// A filter packed for this machine. It serves any batch, height and width.
pub struct PackedConv {
    spec: ConvSpec,
    method: Method,
    /// The zeros, then the filter.
    weights: Weights,
    skips_padding: bool,
}

/// A filter before packing.
#[derive(Clone, Copy)]
struct Filter<'a> {
    values: Strided<'a, 4>,
    scale: Option<&'a [f32]>,
}

/// One call, whose sizes have been checked and whose output is not empty.
struct Call<'a> {
    spec: &'a ConvSpec,
    images: Images,
    zeros: &'a [f32],
    /// Whether a tile may leave out a tap that is all padding. Zero times infinity is not zero, and
    /// no result may depend on how tiles are cut.
    skips_padding: bool,
    weights: &'a [f32],
    input: &'a [f32],
    epilogue: Epilogue<'a>,
    out: SharedMut<f32>,
    /// From one pixel of the output to the next.
    pitch: usize,
}

impl PackedConv {
    /// Packs `filter`, which is `[output_channels, height, width, input_channels / groups]`, with
    /// output channel `o` multiplied by `scale[o]`.
    pub fn new(
        spec: ConvSpec,
        filter: Strided<4>,
        scale: Option<&[f32]>,
        slab: &mut Slab,
        threads: &ThreadGroup,
    ) -> Self {
        let (mut method, [height, width]) = (spec.method(), spec.window.kernel);
        filter.assert_holds(
            "the filter",
            [spec.output_channels, height, width, spec.group_inputs()],
        );
        if let Some(scale) = scale {
            assert_dense("the scale", scale, &[spec.output_channels]);
        }

        let filter = Filter {
            values: filter,
            scale,
        };
        let mut weights = Weights::within(slab, spec.zeros_len() + spec.packed_len(method));
        let packed = &mut weights[spec.zeros_len()..];
        match method {
            Method::Direct => direct::pack(&spec, filter, packed, threads),
            Method::Depthwise => depthwise::pack(&spec, filter, packed),
            Method::Winograd(variant) => {
                if !variant.pack(&spec, filter, packed, threads) {
                    method = Method::Direct;
                    packed.fill(0.0);
                    let packed = &mut packed[..direct::packed_len(&spec)];
                    direct::pack(&spec, filter, packed, threads);
                }
            }
        }
        Self {
            skips_padding: method == Method::Direct && spec.taps() > 1 && is_finite(&weights),
            spec,
            method,
            weights,
        }
    }

    pub fn spec(&self) -> &ConvSpec {
        &self.spec
    }

    /// The method's name, for profiles.
    pub fn method_name(&self) -> &'static str {
        match self.method {
            Method::Direct => "direct",
            Method::Depthwise => "depthwise",
            Method::Winograd(winograd::Variant::TwoByTwo) => "winograd 2x2",
            Method::Winograd(winograd::Variant::FourByFour) => "winograd 4x4",
        }
    }

    /// Writes `epilogue(convolution(input))` to `out`, whose pixels are `pitch` apart. Only a
    /// convolution with one group and no residual may leave gaps. `scratch` holds [`ConvSpec::scratch_len`].
    pub fn run(
        &self,
        images: Images,
        input: &[f32],
        epilogue: Epilogue,
        (out, pitch): (&mut [f32], usize),
        scratch: &mut [f32],
        threads: &ThreadGroup,
    ) {
        let spec = &self.spec;
        let (pixels, outputs) = (images.output_pixels(), spec.output_channels);
        let inputs = (input.len(), spec.input_channels);
        (spec.window).assert_fits(images, inputs, (volume(&[pixels, outputs]), outputs));
        epilogue.assert_fits(pixels, outputs);
        let may_leave_gaps = spec.groups == 1 && epilogue.residual.is_none();
        assert!(
            out.len() == extent(&[pixels, outputs], &[pitch, 1])
                && (pitch == outputs || (pitch > outputs && may_leave_gaps)),
            "{} elements are not {pixels} pixels of {outputs} channels, {pitch} apart",
            out.len()
        );
        if out.is_empty() {
            return;
        }

        let call = Call {
            pitch,
            ..self.call(images, input, epilogue, out)
        };
        match self.method {
            Method::Direct => direct::run(&call, scratch, threads),
            Method::Depthwise => depthwise::run(&call, threads),
            Method::Winograd(variant) => variant.run(&call, scratch, threads),
        }
    }

    fn call<'a>(
        &'a self,
        images: Images,
        input: &'a [f32],
        epilogue: Epilogue<'a>,
        out: &'a mut [f32],
    ) -> Call<'a> {
        let (zeros, weights) = self.weights.split_at(self.spec.zeros_len());
        Call {
            spec: &self.spec,
            images,
            zeros,
            skips_padding: self.skips_padding,
            weights,
            input,
            epilogue,
            out: SharedMut::new(out),
            pitch: self.spec.output_channels,
        }
    }
}

fn is_finite(weights: &[f32]) -> bool {
    // With no early exit, it is vectorized.
    (weights.iter()).fold(true, |all, weight| all & weight.is_finite())
}
