//! Two convolutions that run as one step, where their filters and sizes allow it.

use std::sync::Arc;

use pteron_compiler::{Binding, BoundStep, View};
use pteron_graph::Op;
use pteron_kernels::{ConvPair, Images};

use super::contract::{Finish, images};
use super::{Kernel, Packed, Routine, floats};
use crate::context::Memory;

/// Whether a step may come to be computed by the one after it.
pub(super) fn may_join(first: &Op, second: &Op) -> bool {
    match (first, second) {
        (
            Op::Conv {
                groups: 1,
                epilogue: first,
                ..
            },
            Op::Conv {
                groups: 2..,
                epilogue: second,
                ..
            },
        ) => !first.residual && !second.residual,
        _ => false,
    }
}

/// One of two steps that run as one, at any width. The first does nothing, and the second does both.
pub(crate) struct Pair<'a> {
    steps: &'a [BoundStep; 2],
    weights: [Arc<Packed>; 2],
    finishes: [Finish; 2],
    is_first: bool,
}

impl<'a> Pair<'a> {
    pub(crate) fn around(
        kernels: &[Kernel],
        binding: &'a Binding,
        step: &BoundStep,
    ) -> Option<Self> {
        let at = (binding.steps).partition_point(|other| other.step < step.step);
        let starting = |first: usize| {
            let steps = binding.steps.get(first..)?.first_chunk::<2>()?;
            let kernels = steps.each_ref().map(|step| &kernels[step.step]);
            if !kernels[0].joins_next || steps[0].step + 1 != steps[1].step {
                return None;
            }
            let weights = [kernels[0].weights.clone()?, kernels[1].weights.clone()?];
            kernel(&weights, steps.each_ref().map(images))?;
            let finish = |i: usize| Some(Finish::new(kernels[i].op.epilogue()?, &steps[i]));
            Some(Self {
                finishes: [finish(0)?, finish(1)?],
                is_first: first == at,
                steps,
                weights,
            })
        };
        starting(at).or_else(|| starting(at.checked_sub(1)?))
    }

    /// The views that the routine reads after the step's own inputs.
    pub(crate) fn more_inputs(&self) -> &[View<usize>] {
        match self.is_first {
            true => &[],
            false => &self.steps[0].inputs,
        }
    }

    pub(crate) fn bind(&self, threads: usize) -> Routine {
        if self.is_first {
            return Routine::of_floats(0, |_| {}).named("the next step");
        }

        let (weights, finishes) = (self.weights.clone(), self.finishes);
        let (sizes, own) = (
            self.steps.each_ref().map(images),
            self.steps[1].inputs.len(),
        );
        let scratch_len = kernel(&weights, sizes).expect(CHECKED).scratch_len(threads);
        let routine = Routine::of_floats(scratch_len, move |cx| {
            let first = Memory {
                operands: &cx.memory.operands[own..],
                ..cx.memory
            };
            kernel(&weights, sizes).expect(CHECKED).run(
                first.read(0),
                [finishes[0].epilogue(first), finishes[1].epilogue(cx.memory)],
                floats(cx.output),
                floats(cx.scratch),
                cx.threads,
            );
        });
        routine.named("a pair of convolutions")
    }
}

const CHECKED: &str = "these filters and sizes make a pair";

fn kernel(weights: &[Arc<Packed>; 2], images: [Images; 2]) -> Option<ConvPair<'_>> {
    match (&*weights[0], &*weights[1]) {
        (Packed::Conv(dense), Packed::Conv(depthwise)) => ConvPair::new([dense, depthwise], images),
        _ => None,
    }
}
