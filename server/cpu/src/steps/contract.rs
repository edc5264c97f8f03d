//! Matrix products, convolution, pooling and attention in `F32`.

use std::array;
use std::sync::Arc;

use pteron_compiler::{BoundStep, Layout};
use pteron_graph::{Activation, Attention, Epilogue, PoolKind, UnaryOp, Window};
use pteron_kernels::{
    self as kernels, BatchedProduct, ConvSpec, Images, PackedConv, Slab, Strided,
};

use super::{Packed, Routine, floats};
use crate::context::Memory;
use crate::walk::Walk;

pub(super) fn matmul(
    epilogue: Epilogue,
    weights: Option<Arc<Packed>>,
    step: &BoundStep,
    threads: usize,
) -> Routine {
    let (a, b) = (&step.inputs[0].layout, &step.inputs[1].layout);
    let (rank, finish) = (a.shape.len(), Finish::new(epilogue, step));
    let ([m, k], [_, n]) = (last(&a.shape), last(&b.shape));
    let batch = a.shape[..rank - 2].iter().product();

    let [_, pitch] = left_rows(a);
    if let Some(weights) = weights {
        return Routine::of_floats(0, move |cx| {
            let Packed::Matrix(weights) = &*weights else {
                unreachable!("a product's weights are packed as a matrix");
            };
            let (a, epilogue) = (cx.memory.read(0), finish.epilogue(cx.memory));
            weights.multiply(batch * m, a, pitch, epilogue, floats(cx.output), cx.threads);
        });
    }

    let (product, a_strides) = match b.shape.len() {
        2 => (
            BatchedProduct {
                batch: 1,
                m: batch * m,
                k,
                n,
            },
            [pitch, 1],
        ),
        _ => (BatchedProduct { batch, m, k, n }, last(&a.strides)),
    };
    let b_strides = last(&b.strides);
    let batches = [a, b].map(|x| {
        let leading = b.shape.len() - 2;
        Walk::new(&x.shape[..leading], &x.strides[..leading])
    });
    Routine::of_floats(product.scratch_len(threads), move |cx| {
        product.run(
            strided(cx.memory, 0, a_strides),
            strided(cx.memory, 1, b_strides),
            &|index| batches.each_ref().map(|walk| walk.offset(index)),
            finish.epilogue(cx.memory),
            floats(cx.output),
            floats(cx.scratch),
            cx.threads,
        );
    })
}

/// With one matrix on the right, all rows on the left lie at one stride, as in one tall matrix. This
/// is their number and that stride.
pub(super) fn left_rows(a: &Layout<usize>) -> [usize; 2] {
    let last = a.shape.len() - 1;
    let (count, rows) = (
        a.shape[..last].iter().product(),
        Walk::new(&a.shape[..last], &a.strides[..last]),
    );
    [
        count,
        if count > 1 {
            rows.offset(1)
        } else {
            a.shape[last]
        },
    ]
}

pub(super) fn conv(
    window: Window,
    groups: usize,
    epilogue: Epilogue,
    weights: Option<Arc<Packed>>,
    step: &BoundStep,
    threads: usize,
) -> Routine {
    let (images, finish) = (images(step), Finish::new(epilogue, step));
    let (filter, [_, pitch]) = (&step.inputs[1].layout, left_rows(&step.output.layout));
    let strides = last(&filter.strides);

    // A filter that is no constant is packed in each call. Scratch that stays untouched leases that.
    let (spec, packing) = match weights.as_deref() {
        Some(Packed::Conv(packed)) => (*packed.spec(), 0),
        _ => {
            let spec = conv_spec(window, groups, &filter.shape, [0, 0]);
            (spec, spec.footprint().div_ceil(size_of::<f32>()))
        }
    };
    Routine::of_floats(spec.scratch_len(images, threads) + packing, move |cx| {
        let packed = match weights.as_deref() {
            Some(Packed::Conv(packed)) => packed,
            _ => {
                let scale = finish.scale.map(|position| cx.memory.read(position));
                let (filter, slab) = (
                    strided(cx.memory, 1, strides),
                    &mut Slab::new(spec.footprint()),
                );
                &PackedConv::new(spec, filter, scale, slab, cx.threads)
            }
        };
        let (input, epilogue) = (cx.memory.read(0), finish.epilogue(cx.memory));
        packed.run(
            images,
            input,
            epilogue,
            (floats(cx.output), pitch),
            floats(cx.scratch),
            cx.threads,
        );
    })
}

pub(super) fn conv_spec(
    window: Window,
    groups: usize,
    filter: &[usize],
    typical_output: [usize; 2],
) -> ConvSpec {
    ConvSpec {
        input_channels: filter[3] * groups,
        output_channels: filter[0],
        groups,
        window: kernel_window(window),
        typical_output,
    }
}

pub(super) fn pool(kind: PoolKind, window: Window, step: &BoundStep) -> Routine {
    let images = images(step);
    let pool = kernels::Pool {
        kind: match kind {
            PoolKind::Sum => kernels::PoolKind::Sum,
            _ => kernels::PoolKind::Max,
        },
        channels: step.output.layout.shape[3],
        window: kernel_window(window),
    };
    Routine::of_floats(0, move |cx| {
        pool.run(images, cx.memory.read(0), floats(cx.output), cx.threads);
    })
}

pub(super) fn attention(attention: Attention, step: &BoundStep, threads: usize) -> Routine {
    let [batch, queries, heads, depth] = last(&step.inputs[0].layout.shape);
    let [_, keys, key_heads, value_depth] = last(&step.inputs[2].layout.shape);
    let kernel = kernels::Attention {
        batch,
        queries,
        keys,
        heads,
        key_heads,
        depth,
        value_depth,
        scale: attention.scale.to_f64() as f32,
        causal: attention.causal,
        zero_masked_rows: attention.zero_masked_rows,
        mask_replaces: attention.mask_replaces,
    };

    // The last stride is 1 already, unless that axis has one element.
    let lines = |Layout { strides, .. }: &Layout<usize>| [strides[0], strides[1], strides[2], 1];
    let strides: Vec<_> = step.inputs.iter().map(|view| lines(&view.layout)).collect();
    Routine::of_floats(kernel.scratch_len(threads), move |cx| {
        let operand = |position: usize| strided(cx.memory, position, strides[position]);
        let mask = (strides.len() > 3).then(|| operand(3));
        kernel.run(
            [0, 1, 2].map(operand),
            mask,
            floats(cx.output),
            floats(cx.scratch),
            cx.threads,
        );
    })
}

/// The kernels' name for a function, if they can apply it to a tile.
pub(super) fn kernel_activation(op: UnaryOp) -> Option<kernels::Activation> {
    Some(match op {
        UnaryOp::Gelu => kernels::Activation::Gelu,
        UnaryOp::GeluTanh => kernels::Activation::GeluTanh,
        UnaryOp::Silu => kernels::Activation::Silu,
        UnaryOp::HardSwish => kernels::Activation::HardSwish,
        UnaryOp::Sigmoid => kernels::Activation::Sigmoid,
        UnaryOp::Tanh => kernels::Activation::Tanh,
        _ => return None,
    })
}

/// An epilogue, with each operand as its position among the step's inputs.
#[derive(Clone, Copy)]
pub(super) struct Finish {
    scale: Option<usize>,
    bias: Option<usize>,
    residual: Option<usize>,
    activation: kernels::Activation,
}

impl Finish {
    pub(super) fn new(epilogue: Epilogue, step: &BoundStep) -> Self {
        let positions: Vec<_> = (0..step.inputs.len()).collect();
        let [scale, bias, residual] = epilogue.operands(&positions).map(Option::<&_>::copied);
        let activation = match epilogue.activation {
            None => kernels::Activation::None,
            Some(Activation::Clamp(least, greatest)) => kernels::Activation::Clamp {
                min: least.to_f64() as f32,
                max: greatest.to_f64() as f32,
            },
            Some(Activation::Unary(op)) => {
                kernel_activation(op).expect("the compiler fuses only these activations")
            }
        };
        Self {
            scale,
            bias,
            residual,
            activation,
        }
    }

    pub(super) fn epilogue<'a>(&self, memory: Memory<'a>) -> kernels::Epilogue<'a> {
        kernels::Epilogue {
            bias: self.bias.map(|position| memory.read(position)),
            residual: self.residual.map(|position| memory.read(position)),
            activation: self.activation,
        }
    }
}

pub(super) fn kernel_window(window: Window) -> kernels::Window {
    kernels::Window {
        kernel: window.kernel,
        stride: window.stride,
        dilation: window.dilation,
        padding: window.pad_before,
    }
}

pub(super) fn images(step: &BoundStep) -> Images {
    let (input, output) = (&step.inputs[0].layout.shape, &step.output.layout.shape);
    Images {
        batch: input[0],
        input: [input[1], input[2]],
        output: [output[1], output[2]],
    }
}

fn strided<const N: usize>(
    memory: Memory<'_>,
    position: usize,
    strides: [usize; N],
) -> Strided<'_, N> {
    let data = memory.read(position);
    Strided { data, strides }
}

fn last<const N: usize>(items: &[usize]) -> [usize; N] {
    array::from_fn(|i| items[items.len() - N + i])
}
