//! The choice of a kernel for each step, and the layouts that each kernel reads.

mod contract;
mod copy;
mod decoder;
mod gather;
mod lines;
mod map;
mod packing;
mod pair;
mod plain;
mod quantized;
mod rows;
mod scatter;

use std::sync::Arc;

use pteron_compiler::{Access, BoundStep, Step, Target, View};
use pteron_graph::{Dim, Op, PoolKind, Reduction, Result};
use pteron_tensor::DType;

pub(crate) use self::packing::{Packed, Packing};
pub(crate) use self::pair::Pair;
use crate::context::Context;

/// What the compiler is told of this backend.
pub const TARGET: Target = Target {
    half_precision: false,
    packs_weights: true,
    merges_projections: false,
    unfolds_patches: false,
    narrow_to: None,
    access,
    writes_rows,
    may_join: pair::may_join,
};

/// How many elements are worth a task of their own when they are only moved.
const GRAIN: usize = 1 << 14;

fn access(op: &Op, inputs: &[View<Dim>], position: usize) -> Access {
    match (op, position) {
        (Op::Map(_) | Op::Gather { .. } | Op::Scatter { .. }, _)
        | (Op::MatMul(_) | Op::Conv { .. } | Op::QMatMul { .. } | Op::QConv { .. }, 1) => {
            Access::Strided
        }
        (Op::QMatMul { .. }, 0) => Access::Rows,
        (Op::MatMul(_), 0) if inputs[1].layout.shape.len() == 2 => Access::Rows,
        (Op::MatMul(_), 0) => Access::Strided,
        (Op::Attention(_), _) => Access::Lines,
        _ => Access::Dense,
    }
}

fn writes_rows(op: &Op, dtype: DType) -> bool {
    dtype == DType::F32 && matches!(op, Op::Conv { groups: 1, epilogue, .. } if !epilogue.residual)
}

/// A compiled step.
pub(crate) struct Kernel {
    op: Op,
    weights: Option<Arc<Packed>>,
    joins_next: bool,
}

/// A step at particular shapes, with all that can be worked out before the data is there.
pub(crate) struct Routine {
    pub(crate) scratch_size: usize,
    /// What runs it, if a profile would mislead without that.
    pub(crate) name: Option<&'static str>,
    pub(crate) run: Box<dyn Fn(Context<'_>) -> Result<()> + Send + Sync>,
}

impl Routine {
    fn new(
        scratch_size: usize,
        run: impl Fn(Context<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            scratch_size,
            name: None,
            run: Box::new(run),
        }
    }

    fn named(self, name: &'static str) -> Self {
        let name = Some(name);
        Self { name, ..self }
    }

    /// One that can't fail, with `scratch_len` floats of scratch.
    fn of_floats(scratch_len: usize, run: impl Fn(Context<'_>) + Send + Sync + 'static) -> Self {
        Self::new(scratch_len.saturating_mul(size_of::<f32>()), move |cx| {
            run(cx);
            Ok(())
        })
    }
}

impl Kernel {
    pub(crate) fn new(step: &Step, weights: Option<Arc<Packed>>) -> Self {
        Self {
            op: step.op.clone(),
            weights,
            joins_next: step.joins_next,
        }
    }

    pub(crate) fn bind(&self, step: &BoundStep, symbols: &[i64], threads: usize) -> Routine {
        if let Some(routine) = quantized::contraction(&self.op, self.weights.clone(), step, threads)
        {
            return routine;
        }

        let weights = self.weights.clone();
        let tuned = step.output.dtype == DType::F32;
        match self.op {
            Op::Map(ref formula) if formula.is_identity() => copy::bind(step),
            Op::Map(ref formula) => map::bind(formula, step, threads),
            Op::Gather { wrap } => gather::bind(wrap, step),
            Op::Scatter { wrap, combine } => scatter::bind(wrap, combine, step),

            Op::MatMul(epilogue) if tuned && (weights.is_some() || !epilogue.scale) => {
                contract::matmul(epilogue, weights, step, threads)
            }
            Op::Conv {
                window,
                groups,
                epilogue,
            } if tuned => contract::conv(window, groups, epilogue, weights, step, threads),
            Op::Attention(attention) if tuned => contract::attention(attention, step, threads),
            Op::Pool {
                kind: kind @ (PoolKind::Max | PoolKind::Sum),
                window,
            } if tuned => contract::pool(kind, window, step),
            Op::Reduce {
                reduction,
                ref axes,
            } if tuned && reduction != Reduction::Product => {
                rows::reduce(reduction, axes.clone(), step)
            }
            Op::Reduce {
                reduction,
                ref axes,
            } => lines::fold(reduction, axes.clone(), false, step),
            Op::Cumulative { reduction, axis } => {
                lines::fold(reduction, axis..axis + 1, true, step)
            }
            Op::ArgReduce { largest, axis } => lines::arg_reduce(largest, axis, step),
            Op::ArgSort { descending } => lines::arg_sort(descending, step, threads),
            Op::Softmax { log } if tuned => rows::softmax(log, step),
            Op::Norm(norm) if tuned => rows::norm(norm, step),

            Op::Pool {
                kind: PoolKind::Max,
                window,
            } if step.output.dtype == DType::I8 && window.always_meets_input() => {
                quantized::max_pool(window, step)
            }
            Op::CachedAttention { scale, offset } => decoder::attention(scale, offset, step),
            Op::Sample => decoder::sample(step, threads),
            Op::Dequantize(format) => quantized::dequantize(format, step),
            Op::QuantizeDynamic { axis } => quantized::quantize_dynamic(axis, step),

            _ => plain::bind(&self.op, step, symbols),
        }
    }
}

fn floats(bytes: &mut [u8]) -> &mut [f32] {
    match bytes.is_empty() {
        true => &mut [],
        false => bytemuck::cast_slice_mut(bytes),
    }
}
