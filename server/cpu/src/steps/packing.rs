//! Weights in the order in which the kernels read them.

use std::array;
use std::ops::Range;

use bytemuck::Pod;
use pteron_compiler::{Layout, Plan, Step};
use pteron_graph::{Activations, Op, WeightFormat};
use pteron_kernels::quantized::{Format, MatrixSpec, NarrowMatrix, NibbleMatrix, QuantizedConv};
use pteron_kernels::{ConvSpec, PackedConv, PackedMatrix, Slab, Strided, ThreadGroup};
use pteron_tensor::{DType, Tensor};

use super::contract::conv_spec;

pub(crate) enum Packed {
    Matrix(PackedMatrix),
    Conv(PackedConv),
    NarrowMatrix(NarrowMatrix),
    NibbleMatrix(NibbleMatrix),
    QuantizedConv(QuantizedConv),
}

/// What a contraction's weights are packed as.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Form {
    Matrix([usize; 2]),
    Conv(ConvSpec),
    NarrowMatrix(MatrixSpec),
    NibbleMatrix(MatrixSpec),
    QuantizedConv(ConvSpec),
}

impl Form {
    /// `None` if no kernel takes these weights. `shape` gives that of the step's input at a position.
    pub(super) fn of(
        op: &Op,
        [left, right]: [DType; 2],
        shape: impl Fn(usize) -> Vec<usize>,
        typical_output: impl Fn() -> [usize; 2],
    ) -> Option<Self> {
        let narrow = |format, [k, n]: [usize; 2], groups| {
            Self::NarrowMatrix(MatrixSpec {
                format,
                k,
                n,
                groups,
            })
        };
        Some(match (op, right) {
            (Op::MatMul(epilogue), _) if left == DType::F32 => {
                let sizes = shape(1).try_into().ok()?;
                match right {
                    DType::F32 => Self::Matrix(sizes),
                    _ if epilogue.scale => return None,
                    DType::F16 => narrow(Format::F16, sizes, 1),
                    _ => narrow(Format::Bf16, sizes, 1),
                }
            }
            (&Op::Conv { window, groups, .. }, DType::F32) => {
                Self::Conv(conv_spec(window, groups, &shape(1), typical_output()))
            }
            (
                &Op::QMatMul {
                    format,
                    activations,
                    epilogue,
                },
                _,
            ) => {
                let sizes = [*shape(0).last()?, shape(1)[0]];
                let floats = activations == Activations::Dynamic && epilogue.quantizer.is_none();
                match narrow(kernel_format(format), sizes, shape(2)[1]) {
                    Self::NarrowMatrix(spec) if floats && NibbleMatrix::accepts(&spec) => {
                        Self::NibbleMatrix(spec)
                    }
                    form => form,
                }
            }
            (
                &Op::QConv {
                    activations: Activations::Static(_) | Activations::Dynamic,
                    window,
                    groups,
                    ..
                },
                _,
            ) => Self::QuantizedConv(conv_spec(window, groups, &shape(1), [0, 0])),
            _ => return None,
        })
    }

    pub(super) fn footprint(&self) -> usize {
        match self {
            &Self::Matrix([k, n]) => PackedMatrix::footprint(k, n),
            Self::Conv(spec) => spec.footprint(),
            Self::NarrowMatrix(spec) => spec.footprint(),
            Self::NibbleMatrix(spec) => NibbleMatrix::footprint(spec),
            Self::QuantizedConv(spec) => QuantizedConv::footprint(spec),
        }
    }

    /// The part of the footprint that lies in a [`Slab`].
    pub(super) fn slab_size(&self) -> usize {
        match self {
            Self::Matrix(_) | Self::Conv(_) | Self::NibbleMatrix(_) => self.footprint(),
            Self::NarrowMatrix(_) | Self::QuantizedConv(_) => 0,
        }
    }

    /// `weights` is the bytes from the first element on, and the strides.
    pub(super) fn pack(
        self,
        weights: (&[u8], &[usize]),
        scale: Option<&[f32]>,
        slab: &mut Slab,
        threads: &ThreadGroup,
    ) -> Packed {
        match (self, scale) {
            (Self::Matrix([k, n]), _) => Packed::Matrix(PackedMatrix::new(
                k,
                n,
                strided(weights),
                scale,
                slab,
                threads,
            )),
            (Self::Conv(spec), _) => Packed::Conv(PackedConv::new(
                spec,
                strided(weights),
                scale,
                slab,
                threads,
            )),
            (Self::NarrowMatrix(spec), None) => {
                Packed::NarrowMatrix(NarrowMatrix::half(spec, strided(weights)))
            }
            (Self::NarrowMatrix(spec), Some(scales)) => {
                Packed::NarrowMatrix(NarrowMatrix::quantized(spec, strided(weights), scales))
            }
            (Self::NibbleMatrix(spec), _) => {
                let scales = scale.unwrap_or_default();
                Packed::NibbleMatrix(NibbleMatrix::new(spec, strided(weights), scales, slab))
            }
            (Self::QuantizedConv(spec), _) => {
                let scales = scale.unwrap_or_default();
                Packed::QuantizedConv(QuantizedConv::new(spec, strided(weights), scales))
            }
        }
    }
}

/// Whether a contraction's third input scales its weights.
pub(super) fn has_scale(op: &Op) -> bool {
    matches!(op, Op::QMatMul { .. } | Op::QConv { .. }) || op.epilogue().is_some_and(|e| e.scale)
}

pub(super) fn kernel_format(format: WeightFormat) -> Format {
    match format {
        WeightFormat::Int8 => Format::Int8,
        WeightFormat::Int4 => Format::Int4,
    }
}

fn strided<'a, const N: usize, T: Pod>(
    (bytes, strides): (&'a [u8], &[usize]),
) -> Strided<'a, N, T> {
    Strided {
        data: elements(bytes),
        strides: array::from_fn(|axis| strides[axis]),
    }
}

fn elements<T: Pod>(bytes: &[u8]) -> &[T] {
    match bytes.is_empty() {
        true => &[],
        false => bytemuck::cast_slice(bytes),
    }
}

/// A constant's number, and a view of it.
type Source = (usize, Layout<usize>);

/// How to pack one step's constant weights. Steps with equal ones share a copy, as the steps of an
/// unrolled loop do.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Packing {
    weights: Source,
    scale: Option<Source>,
    form: Form,
}

impl Packing {
    /// `None` unless the step is a contraction with a kernel and with constant weights.
    pub(crate) fn of(plan: &Plan, step: &Step) -> Option<Self> {
        step.op.epilogue()?;
        let weights = step.inputs[1].as_constant()?;
        let scale = match has_scale(&step.op) {
            true => Some(step.inputs[2].as_constant()?),
            false => None,
        };

        let hint = |dim| plan.symbols().hint(dim);
        let form = Form::of(
            &step.op,
            [0, 1].map(|position| step.inputs[position].dtype),
            |position| {
                step.inputs[position]
                    .layout
                    .shape
                    .iter()
                    .map(hint)
                    .collect()
            },
            || [1, 2].map(|axis| hint(&step.output.layout.shape[axis])),
        )?;
        Some(Self {
            weights,
            scale,
            form,
        })
    }

    /// The step's inputs that the packed weights stand in for.
    pub(crate) fn positions(&self) -> Range<usize> {
        1..2 + usize::from(self.scale.is_some())
    }

    pub(crate) fn footprint(&self) -> usize {
        self.form.footprint()
    }

    pub(crate) fn slab_size(&self) -> usize {
        self.form.slab_size()
    }

    pub(crate) fn pack(
        &self,
        constants: &[Tensor],
        slab: &mut Slab,
        threads: &ThreadGroup,
    ) -> Packed {
        let bytes = |(constant, layout): &Source| {
            let (tensor, end) = (&constants[*constant], layout.end());
            let size = tensor.dtype().size();
            &tensor.bytes()[layout.offset.min(end) * size..end * size]
        };
        let weights = (bytes(&self.weights), &self.weights.1.strides[..]);
        let scale = self.scale.as_ref().map(bytes).map(elements);
        self.form.pack(weights, scale, slab, threads)
    }
}
