//! Reductions, softmax and norms of dense `F32` tensors.

use std::ops::Range;

use pteron_compiler::BoundStep;
use pteron_graph::{Norm, Reduction};
use pteron_kernels::{self as kernels, NormKind};

use super::{Routine, floats, lines};

pub(super) fn reduce(reduction: Reduction, axes: Range<usize>, step: &BoundStep) -> Routine {
    let sizes = lines::sizes(step, axes);
    let kind = match reduction {
        Reduction::Min => kernels::Reduction::Min,
        Reduction::Max => kernels::Reduction::Max,
        _ => kernels::Reduction::Sum,
    };
    Routine::of_floats(0, move |cx| {
        kernels::reduce(
            kind,
            sizes,
            cx.memory.read(0),
            floats(cx.output),
            cx.threads,
        );
    })
}

pub(super) fn softmax(log: bool, step: &BoundStep) -> Routine {
    let width = width(step);
    let kernel = if log {
        kernels::log_softmax
    } else {
        kernels::softmax
    };
    Routine::of_floats(0, move |cx| {
        kernel(width, cx.memory.read(0), floats(cx.output), cx.threads);
    })
}

pub(super) fn norm(norm: Norm, step: &BoundStep) -> Routine {
    let width = width(step);
    Routine::of_floats(0, move |cx| {
        let positions = norm.operands(&[0, 1, 2]);
        let [weight, bias] = positions.map(|position| position.map(|&p| cx.memory.read(p)));
        let kernel = kernels::Norm {
            kind: if norm.centered {
                NormKind::Layer
            } else {
                NormKind::Rms
            },
            epsilon: norm.epsilon.to_f64() as f32,
            weight,
            bias,
        };
        kernel.run(width, cx.memory.read(0), floats(cx.output), cx.threads);
    })
}

fn width(step: &BoundStep) -> usize {
    step.output.layout.shape.last().copied().unwrap_or(1)
}
