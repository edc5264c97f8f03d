//! The choice of kernels for each step, and the layouts that they read.
//!
//! Each family has a function that is given a step with symbolic sizes. It asks the [`Kit`] for every
//! kernel that some shape could need, and returns a [`Binder`], which picks among them at one call's sizes.

mod attention;
mod contraction;
mod decoder;
mod fourier;
mod index;
mod library;
mod lines;
mod map;
mod pack;
mod rows;
mod sort;
mod window;

use std::collections::HashMap;
use std::marker::PhantomData;

use pteron_compiler::{Access, Step, View};
use pteron_graph::{Activations, Dim, Error, Op, Result};
use pteron_runtime::Precision;
use pteron_tensor::DType;

use crate::compile::{Source, Template};
use crate::params::Field;
use crate::work::{Kernel, Work};

/// The side of the tile that a block of `tile.cuh` computes.
const TILE: usize = 64;

pub(crate) type Binder = Box<dyn Fn(&mut Work<'_>) -> Result<()> + Send + Sync>;

/// Gathers the kernels that some plans need, each once.
#[derive(Default)]
pub(crate) struct Kit {
    pub(crate) sources: Vec<Source>,
    /// Whether the plan in hand needs sums in an order that no number of rows changes.
    pub(crate) is_decoder: bool,
    precision: Precision,
    /// The compute capability that the kernels are compiled for.
    architecture: u32,
    numbers: HashMap<(&'static str, String), usize>,
}

impl Kit {
    pub(crate) fn new(precision: Precision, architecture: u32) -> Self {
        Self {
            precision,
            architecture,
            ..Self::default()
        }
    }

    fn add<P: Field>(&mut self, template: Template) -> Kernel<P> {
        let number = self.numbers.entry(template.identity()).or_insert_with(|| {
            self.sources.push(template.source::<P>());
            self.sources.len() - 1
        });
        Kernel(*number, PhantomData)
    }
}

pub(crate) fn access(op: &Op, inputs: &[View<Dim>], position: usize) -> Access {
    match (op, position) {
        (Op::Map(_) | Op::Gather { .. } | Op::Scatter { .. }, _) | (Op::MatMul(_), 1) => {
            Access::Strided
        }
        (Op::MatMul(_), 0) if inputs[1].layout.shape.len() > 2 => Access::Strided,
        (Op::MatMul(_), 0) => Access::Rows,
        (Op::QMatMul { activations, .. }, 0) if *activations != Activations::Dynamic => {
            Access::Rows
        }
        (Op::Attention(_), _) => Access::Lines,
        _ => Access::Dense,
    }
}

pub(crate) fn choose(step: &Step, kit: &mut Kit) -> Result<Binder> {
    Ok(match step.op {
        Op::Map(ref formula) => map::formula(formula, step, kit),
        Op::Size(ref dim) => map::size(dim.clone(), step, kit),
        Op::Iota => map::iota(step, kit),
        Op::Random(_) => map::random(step, kit),

        Op::Gather { wrap } => index::gather(wrap, step, kit),
        Op::Scatter { wrap, combine } => index::scatter(wrap, combine, step, kit),

        Op::Reduce {
            reduction,
            ref axes,
        } => lines::reduce(reduction, axes.clone(), step, kit)?,
        Op::ArgReduce { largest, axis } => lines::arg_reduce(largest, axis, step, kit),
        Op::Cumulative { reduction, axis } => lines::cumulative(reduction, axis, step, kit),
        Op::ArgSort { descending } => sort::arg_sort(descending, step, kit),

        Op::Softmax { log } => rows::softmax(log, step, kit),
        Op::Norm(norm) => rows::norm(norm, step, kit),
        Op::QuantizeDynamic { axis } => rows::quantize_dynamic(axis, kit),

        Op::MatMul(_) | Op::Conv { .. } | Op::QMatMul { .. } | Op::QConv { .. } => {
            contraction::choose(step, kit)?
        }
        Op::Dequantize(format) => contraction::dequantize(format, kit),
        Op::Pool { kind, window } => window::pool(kind, window, step, kit)?,
        Op::Attention(attention) => attention::choose(attention, step, kit),
        Op::CachedAttention { scale, offset } => decoder::attention(scale, offset, kit),
        Op::Sample => decoder::sample(step, kit),
        Op::Fft { inverse } => fourier::transform(inverse, step, kit),

        Op::Input(_)
        | Op::Const(_)
        | Op::State(_)
        | Op::Store(_)
        | Op::Read(_)
        | Op::If(_)
        | Op::Reshape
        | Op::Permute(_)
        | Op::Broadcast
        | Op::Slice { .. }
        | Op::Concat { .. } => return Err(Error::internal(format!("`{}` is no step", step.op))),
    })
}

/// A small kernel, to see whether any can be compiled and loaded.
pub(crate) fn trial() -> Vec<Source> {
    let mut kit = Kit::default();
    sort::Sorter::new(DType::I64, &mut kit);
    kit.sources
}

/// The name in `scalar.cuh` of a unary or binary operator.
fn function(op: impl std::fmt::Debug) -> String {
    format!("op_{op:?}").to_lowercase()
}

/// The elements of the axes before `axis`, and of the rest.
fn split_at_axis(shape: &[usize], axis: usize) -> [usize; 2] {
    [&shape[..axis], &shape[axis..]].map(|axes| axes.iter().product())
}
