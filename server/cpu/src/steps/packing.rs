//! Constant weights in the order in which the kernels read them.

use std::ops::Range;

use pteron_compiler::{Layout, Plan, Step};
use pteron_graph::Op;
use pteron_kernels::{ConvSpec, PackedConv, PackedMatrix, Strided, ThreadGroup};
use pteron_tensor::{DType, Tensor};

use super::contract::conv_spec;

pub(crate) enum Packed {
    Matrix(PackedMatrix),
    Conv(PackedConv),
}

/// A constant's number, and a view of it.
type Source = (usize, Layout<usize>);

/// How to pack one step's weights.
pub(crate) struct Packing {
    weights: Source,
    scale: Option<Source>,
    /// `None` for a matrix.
    conv: Option<ConvSpec>,
}

impl Packing {
    /// `None` unless the step is an `F32` contraction with constant weights.
    pub(crate) fn of(plan: &Plan, step: &Step) -> Option<Self> {
        let epilogue = step
            .op
            .epilogue()
            .filter(|_| step.inputs[1].dtype == DType::F32)?;
        let weights = step.inputs[1].as_constant()?;
        let scale = match epilogue.operands(&step.inputs) {
            [Some(scale), ..] => Some(scale.as_constant()?),
            _ => None,
        };
        let conv = match step.op {
            Op::Conv { window, groups, .. } => {
                let typical =
                    [1, 2].map(|axis| plan.symbols().hint(&step.output.layout.shape[axis]));
                Some(conv_spec(window, groups, &weights.1.shape, typical))
            }
            _ if weights.1.shape.len() == 2 => None,
            _ => return None,
        };
        Some(Self {
            weights,
            scale,
            conv,
        })
    }

    /// The step's inputs that the packed weights stand in for.
    pub(crate) fn positions(&self) -> Range<usize> {
        1..2 + usize::from(self.scale.is_some())
    }

    pub(crate) fn footprint(&self) -> usize {
        let shape = &self.weights.1.shape;
        match &self.conv {
            Some(spec) => spec.footprint(),
            None => PackedMatrix::footprint(shape[0], shape[1]),
        }
    }

    pub(crate) fn pack(&self, constants: &[Tensor], threads: &ThreadGroup) -> Packed {
        let floats = |(constant, layout): &Source| {
            let all = constants[*constant].elements::<f32>().unwrap_or_default();
            &all[layout.offset.min(layout.end())..layout.end()]
        };
        let (data, layout) = (floats(&self.weights), &self.weights.1);
        let scale = self.scale.as_ref().map(floats);

        match self.conv {
            Some(spec) => {
                let strides = std::array::from_fn(|axis| layout.strides[axis]);
                Packed::Conv(PackedConv::new(
                    spec,
                    Strided { data, strides },
                    scale,
                    threads,
                ))
            }
            None => {
                let ([k, n], strides) = (
                    [0, 1].map(|a| layout.shape[a]),
                    [0, 1].map(|a| layout.strides[a]),
                );
                Packed::Matrix(PackedMatrix::new(
                    k,
                    n,
                    Strided { data, strides },
                    scale,
                    threads,
                ))
            }
        }
    }

    /// Steps with the same key share one copy, as the steps of an unrolled loop do.
    pub(crate) fn key(&self) -> impl Eq + std::hash::Hash + use<> {
        let conv = self.conv.map(|spec| {
            let window = spec.window;
            let pairs = [
                window.stride,
                window.dilation,
                window.padding,
                spec.typical_output,
            ];
            (spec.groups, pairs)
        });
        (self.weights.clone(), self.scale.clone(), conv)
    }
}
