//! Convolution of NHWC images by a filter of `i8` with a scale for each output channel.

use super::depthwise::Depthwise;
use super::finish::Finish;
use super::panels::{Format, Panels, Shape};
use super::patches::{Patches, dynamic_scratch_len};
use super::{Input, Output, product, winograd};
use crate::conv::ConvSpec;
use crate::epilogue::Epilogue;
use crate::memory::{Strided, assert_dense, volume};
use crate::threads::ThreadGroup;
use crate::window::Images;

/// A packed filter. It serves any batch, height and width.
pub struct QuantizedConv {
    spec: ConvSpec,
    method: Method,
}

enum Method {
    Product(Panels),
    Depthwise(Depthwise),
}

fn shape(spec: &ConvSpec) -> Shape {
    spec.assert_groups_divide();
    Shape {
        format: Format::Int8,
        copies: spec.groups,
        columns: spec.group_outputs(),
        groups: 1,
        group_len: volume(&[spec.taps(), spec.group_inputs()]),
    }
}

impl QuantizedConv {
    /// The bytes that packing allocates.
    pub fn footprint(spec: &ConvSpec) -> usize {
        match Depthwise::suits(spec) {
            true => Depthwise::footprint(spec),
            false => shape(spec).footprint(),
        }
    }

    pub fn scratch_len(spec: &ConvSpec, images: Images, dynamic: bool, threads: usize) -> usize {
        let image = volume(&[images.input[0], images.input[1], spec.input_channels]);
        let rounded = dynamic_scratch_len(if dynamic { images.batch } else { 0 }, image);
        rounded
            + match Depthwise::suits(spec) {
                true => Depthwise::scratch_len(spec, images, threads),
                false if winograd::suits(spec, images) => winograd::scratch_len(spec, threads),
                false => product::scratch_len(&shape(spec), images.output_pixels(), threads),
            }
    }

    /// Packs `filter`, which is `[output_channels, height, width, input_channels / groups]`.
    pub fn new(spec: ConvSpec, filter: Strided<4, i8>, scales: &[f32]) -> Self {
        let (shape, [height, width]) = (shape(&spec), spec.window.kernel);
        let (outputs, inputs) = (spec.output_channels, spec.group_inputs());
        filter.assert_holds("the filter", [outputs, height, width, inputs]);
        assert_dense("the scales", scales, &[outputs]);

        let [per_output, per_row, per_column, per_input] = filter.strides;
        let start = |output: usize, tap: usize| {
            output * per_output + tap / width * per_row + tap % width * per_column
        };
        let method = if Depthwise::suits(&spec) {
            let weight = |channel, tap| filter.data[start(channel, tap)];
            Method::Depthwise(Depthwise::new(&spec, &weight, scales))
        } else {
            let read = |output: usize, bits: &mut [u16]| {
                for (tap, bits) in bits.chunks_exact_mut(inputs.max(1)).enumerate() {
                    let weights = &filter.data[start(output, tap)..];
                    for (input, bits) in bits.iter_mut().enumerate() {
                        *bits = weights[input * per_input] as u16;
                    }
                }
            };
            Method::Product(Panels::new(shape, read, |output| scales[output]))
        };
        Self { spec, method }
    }

    /// Writes `epilogue(convolution(input))` to `out`. Taps outside the input stand for zero.
    pub fn run(
        &self,
        images: Images,
        input: Input,
        epilogue: Epilogue,
        out: Output,
        scratch: &mut [f32],
        threads: &ThreadGroup,
    ) {
        let (window, channels) = (self.spec.window, self.spec.input_channels);
        let outputs = self.spec.output_channels;
        window.assert_fits(images, (input.len(), channels), (out.len(), outputs));
        let Some(finish) = Finish::new([images.output_pixels(), outputs], epilogue, out) else {
            return;
        };

        let (patches, scratch) =
            Patches::new(input, (images, window), [channels; 2], scratch, threads);
        match &self.method {
            Method::Product(panels) if winograd::suits(&self.spec, images) => {
                winograd::run(&self.spec, panels, &patches, &finish, scratch, threads);
            }
            Method::Product(panels) => product::run(panels, &patches, &finish, scratch, threads),
            Method::Depthwise(filter) => {
                filter.run(&self.spec, &patches, &finish, scratch, threads)
            }
        }
    }
}
