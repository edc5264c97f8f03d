//! Steps on quantized tensors, and products with weights of half precision.

use std::sync::Arc;

use bytemuck::cast_slice_mut;
use pteron_compiler::BoundStep;
use pteron_graph::{Activations, Affine, Op, Quantizer, WeightFormat, Window};
use pteron_kernels::Slab;
use pteron_kernels::quantized::{self as kernels, Input, NibbleMatrix, Output, QuantizedConv};

use super::contract::{Finish, images, kernel_window, left_rows};
use super::packing::{Form, has_scale, kernel_format};
use super::{Packed, Routine, floats};

/// `None` unless the step is a contraction whose weights stay narrow.
pub(super) fn contraction(
    op: &Op,
    weights: Option<Arc<Packed>>,
    step: &BoundStep,
    threads: usize,
) -> Option<Routine> {
    let epilogue = op.epilogue()?;
    let activations = match *op {
        Op::QMatMul { activations, .. } | Op::QConv { activations, .. } => activations,
        _ => Activations::Float,
    };
    let affine = match activations {
        Activations::Static(affine) => Some(kernel_affine(affine).expect(FITS)),
        _ => None,
    };
    let quantizer = (epilogue.quantizer).map(|quantizer| kernel_quantizer(quantizer).expect(FITS));

    let dtypes = [0, 1].map(|position| step.inputs[position].dtype);
    let shape = |position: usize| step.inputs[position].layout.shape.clone();
    let form = Form::of(op, dtypes, shape, || [0, 0])?;
    let dynamic = activations == Activations::Dynamic;
    let (rows, images, scratch_len) = match form {
        Form::NarrowMatrix(spec) => {
            let rows = left_rows(&step.inputs[0].layout);
            let scratch_len = match activations {
                Activations::Float => spec.float_scratch_len(rows[0], threads),
                _ => spec.scratch_len(rows[0], dynamic, threads),
            };
            (rows, None, scratch_len)
        }
        Form::NibbleMatrix(spec) => {
            let rows = left_rows(&step.inputs[0].layout);
            (rows, None, NibbleMatrix::scratch_len(&spec, rows[0]))
        }
        Form::QuantizedConv(spec) => {
            let images = images(step);
            let scratch_len = QuantizedConv::scratch_len(&spec, images, dynamic, threads);
            ([0, 0], Some(images), scratch_len)
        }
        Form::Matrix(_) | Form::Conv(_) => return None,
    };

    // Weights that are no constant are packed in each call. Scratch that stays untouched leases that.
    let packing = if weights.is_some() {
        0
    } else {
        form.footprint()
    };
    let (finish, scaled) = (Finish::new(epilogue, step), has_scale(op));
    let strides = step.inputs[1].layout.strides.clone();
    let scratch_len = scratch_len + packing.div_ceil(size_of::<f32>());

    Some(Routine::of_floats(scratch_len, move |cx| {
        let (memory, threads) = (cx.memory, cx.threads);
        let packed = match weights.as_deref() {
            Some(packed) => packed,
            None => &form.pack(
                (memory.read(1), &strides),
                scaled.then(|| memory.read(2)),
                &mut Slab::new(form.slab_size()),
                threads,
            ),
        };
        let (epilogue, scratch) = (finish.epilogue(memory), floats(cx.scratch));
        if let Packed::NibbleMatrix(matrix) = packed {
            let (a, out) = (memory.read(0), floats(cx.output));
            return matrix.multiply(rows, a, epilogue, out, scratch, threads);
        }

        let input = match affine {
            Some(affine) => Input::Static(memory.read(0), affine),
            None => Input::Dynamic(memory.read(0)),
        };
        let out = match quantizer {
            Some(quantizer) => Output::Quantized(cast_slice_mut(cx.output), quantizer),
            None => Output::Float(floats(cx.output)),
        };
        match (packed, images) {
            (Packed::QuantizedConv(filter), Some(images)) => {
                filter.run(images, input, epilogue, out, scratch, threads);
            }
            (Packed::NarrowMatrix(matrix), _) if activations == Activations::Float => {
                matrix.multiply_floats(rows, memory.read(0), epilogue, out, scratch, threads);
            }
            (Packed::NarrowMatrix(matrix), _) => {
                matrix.multiply(rows, input, epilogue, out, scratch, threads);
            }
            _ => unreachable!("weights are packed in their step's form"),
        }
    }))
}

pub(super) fn max_pool(window: Window, step: &BoundStep) -> Routine {
    let geometry = (images(step), kernel_window(window));
    let channels = step.output.layout.shape[3];
    Routine::of_floats(0, move |cx| {
        let (input, output) = (cx.memory.read(0), cast_slice_mut(cx.output));
        kernels::max_pool(geometry, channels, input, output, cx.threads);
    })
}

pub(super) fn dequantize(format: WeightFormat, step: &BoundStep) -> Routine {
    let sizes = [step.output.layout.shape[1], step.inputs[1].layout.shape[1]];
    let format = kernel_format(format);
    Routine::of_floats(0, move |cx| {
        let (data, scales) = (cx.memory.read(0), cx.memory.read(1));
        kernels::dequantize_rows(format, sizes, data, scales, floats(cx.output), cx.threads);
    })
}

pub(super) fn quantize_dynamic(axis: usize, step: &BoundStep) -> Routine {
    let width = step.output.layout.shape[axis..].iter().product();
    Routine::of_floats(0, move |cx| {
        kernels::round_rows(width, cx.memory.read(0), floats(cx.output), cx.threads);
    })
}

const FITS: &str = "the compiler gives a contraction only parameters that fit int8";

/// The kernels' form, if the zero point is an `i8`.
pub(super) fn kernel_affine(affine: Affine) -> Option<kernels::Affine> {
    Some(kernels::Affine {
        scale: affine.scale,
        zero_point: affine.zero_point.try_into().ok()?,
    })
}

pub(super) fn kernel_quantizer(quantizer: Quantizer) -> Option<kernels::Quantizer> {
    Some(kernels::Quantizer {
        affine: kernel_affine(quantizer.affine).filter(|_| quantizer.fits_int8())?,
        least: quantizer.least as i8,
        greatest: quantizer.greatest as i8,
    })
}
