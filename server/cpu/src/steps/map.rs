//! Interprets a formula a block of elements at a time.
//!
//! Each term fills a register that stays in the first-level cache, so the interpreter's cost is
//! spread over the block. `F32` arithmetic and `I8` quantization run on the SIMD kernels, half
//! precision goes by way of `F32`, and the rest runs on the reference evaluator's scalar functions.

use std::sync::OnceLock;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use pteron_compiler::BoundStep;
use pteron_graph::{Affine, BinaryOp, Formula, Quantizer, Result, Term, UnaryOp, reference};
use pteron_kernels::{elementwise, quantized};
use pteron_tensor::{DType, Element, Scalar, bf16, f16, with_element};

use super::Routine;
use super::contract::kernel_activation;
use super::quantized::{kernel_affine, kernel_quantizer};
use crate::context::Memory;
use crate::walk::{Walk, with_word};

/// Elements in a register.
const BLOCK: usize = 512;

/// Bytes in a register, which holds any type.
const REGISTER: usize = BLOCK * size_of::<u64>();

const BLOCKS_PER_TASK: usize = 16;

struct Interpreter {
    terms: Vec<(Term, DType)>,
    walks: Vec<Walk>,
}

pub(super) fn bind(formula: &Formula, step: &BoundStep, threads: usize) -> Routine {
    let layouts = step.inputs.iter().map(|view| &view.layout);
    let interpreter = Interpreter {
        terms: formula.terms.clone(),
        walks: layouts.map(|l| Walk::new(&l.shape, &l.strides)).collect(),
    };
    let (size, per_worker) = (step.output.dtype.size(), formula.terms.len() * REGISTER);

    Routine::new(threads * per_worker, move |cx| {
        let failure = OnceLock::new();
        let task = |task: usize, output: &mut [u8], registers: &mut [u8]| {
            let mut blocks = output.chunks_mut(BLOCK * size).enumerate();
            let result = blocks.try_for_each(|(block, output)| {
                let start = (task * BLOCKS_PER_TASK + block) * BLOCK;
                let elements = start..start + output.len() / size;
                interpreter.block(cx.memory, elements, block == 0, registers, output)
            });
            if let Err(error) = result {
                failure.get_or_init(|| error);
            }
        };
        let chunk = BLOCKS_PER_TASK * BLOCK * size;
        (cx.threads).for_each_chunk_with_scratch(cx.output, chunk, cx.scratch, per_worker, &task);
        failure.into_inner().map_or(Ok(()), Err)
    })
}

impl Interpreter {
    /// Constants are written in a task's `first` block, which is its longest, and stay.
    fn block(
        &self,
        memory: Memory<'_>,
        elements: std::ops::Range<usize>,
        first: bool,
        registers: &mut [u8],
        output: &mut [u8],
    ) -> Result<()> {
        for (position, &(term, dtype)) in self.terms.iter().enumerate() {
            let last = position + 1 == self.terms.len();
            let (earlier, own) = registers.split_at_mut(position * REGISTER);
            let into = if last {
                &mut *output
            } else {
                &mut own[..elements.len() * dtype.size()]
            };

            let operand = |position: usize| {
                let (term, dtype) = self.terms[position];
                let bytes = match term {
                    Term::Input(input) if self.walks[input].is_dense() => {
                        &memory.read(input)[elements.start * dtype.size()..]
                    }
                    _ => &earlier[position * REGISTER..],
                };
                (&bytes[..elements.len() * dtype.size()], dtype)
            };
            match term {
                Term::Input(input) if self.walks[input].is_dense() && !last => {}
                Term::Input(input) => with_word!(dtype, T => {
                    self.walks[input].read::<T>(memory.read(input), elements.start, cast_slice_mut(into));
                }),
                Term::Const(_) if !first && !last => {}
                Term::Const(value) => {
                    with_element!(dtype, T => cast_slice_mut(into).fill(T::from_scalar(value)));
                }
                Term::Cast(a) => cast(operand(a), (into, dtype)),
                Term::Quantize(quantizer, a) => {
                    quantize(quantizer, cast_slice(operand(a).0), (into, dtype))
                }
                Term::Dequantize(affine, a) => dequantize(affine, operand(a), cast_slice_mut(into)),
                Term::Unary(op, a) => unary(op, operand(a), into),
                Term::Binary(op, a, b) => binary(op, operand(a), operand(b).0, into)?,
                Term::Select(c, a, b) => with_word!(dtype, T => {
                    let [a, b] = [a, b].map(|x| cast_slice::<_, T>(operand(x).0));
                    select(operand(c).0, a, b, cast_slice_mut(into));
                }),
            }
        }
        Ok(())
    }
}

fn select<T: Copy>(condition: &[u8], a: &[T], b: &[T], into: &mut [T]) {
    for (((y, &a), &b), &condition) in into.iter_mut().zip(a).zip(b).zip(condition) {
        *y = if condition != 0 { a } else { b };
    }
}

fn quantize(quantizer: Quantizer, from: &[f32], (into, dtype): (&mut [u8], DType)) {
    if let Some(quantizer) = kernel_quantizer(quantizer).filter(|_| dtype == DType::I8) {
        return quantized::quantize(quantizer, from, cast_slice_mut(into));
    }
    with_element!(dtype, T => {
        let pairs = cast_slice_mut::<_, T>(into).iter_mut().zip(from);
        pairs.for_each(|(q, &x)| *q = T::from_scalar(quantizer.quantize(x).into()));
    });
}

fn dequantize(affine: Affine, (from, dtype): (&[u8], DType), into: &mut [f32]) {
    if let Some(affine) = kernel_affine(affine).filter(|_| dtype == DType::I8) {
        return quantized::dequantize(affine, cast_slice(from), into);
    }
    with_element!(dtype, T => {
        let pairs = into.iter_mut().zip(cast_slice::<_, T>(from));
        pairs.for_each(|(x, q)| *x = affine.dequantize(q.to_scalar().to_i64()));
    });
}

/// Lets `compute` work on `F32` in place of the operands and the result, which have half precision.
fn by_way_of_floats<const N: usize, R>(
    (operands, dtype): ([&[u8]; N], DType),
    into: &mut [u8],
    compute: impl FnOnce([&[u8]; N], &mut [u8]) -> R,
) -> R {
    let (mut wide, mut result) = ([[0f32; BLOCK]; N], [0f32; BLOCK]);
    let count = into.len() / dtype.size();
    for (wide, operand) in wide.iter_mut().zip(operands) {
        cast(
            (operand, dtype),
            (cast_slice_mut(&mut wide[..count]), DType::F32),
        );
    }
    let result = cast_slice_mut(&mut result[..count]);
    let outcome = compute(wide.each_ref().map(|x| cast_slice(&x[..count])), result);
    cast((result, DType::F32), (into, dtype));
    outcome
}

fn cast((from, source): (&[u8], DType), (into, target): (&mut [u8], DType)) {
    fn convert<S: Element, T: Element>(from: &[S], into: &mut [T]) {
        for (y, x) in into.iter_mut().zip(from) {
            *y = T::from_scalar(reference::cast(x.to_scalar(), S::DTYPE, T::DTYPE));
        }
    }

    match (source, target) {
        (DType::F16, DType::F32) => {
            return cast_slice::<_, f16>(from).convert_to_f32_slice(cast_slice_mut(into));
        }
        (DType::BF16, DType::F32) => {
            return cast_slice::<_, bf16>(from).convert_to_f32_slice(cast_slice_mut(into));
        }
        (DType::F32, DType::F16) => {
            return cast_slice_mut::<_, f16>(into).convert_from_f32_slice(cast_slice(from));
        }
        (DType::F32, DType::BF16) => {
            return cast_slice_mut::<_, bf16>(into).convert_from_f32_slice(cast_slice(from));
        }
        _ => {}
    }
    with_element!(source, S => match target {
        DType::Bool => {
            let pairs = into.iter_mut().zip(cast_slice::<_, S>(from));
            pairs.for_each(|(y, x)| *y = x.to_scalar().to_bool().into());
        }
        _ => with_element!(target, T => convert::<S, T>(cast_slice(from), cast_slice_mut(into))),
    });
}

fn unary(op: UnaryOp, (from, dtype): (&[u8], DType), into: &mut [u8]) {
    if matches!(dtype, DType::F16 | DType::BF16) {
        let compute = |[x]: [&[u8]; 1], y: &mut [u8]| unary(op, (x, DType::F32), y);
        return by_way_of_floats(([from], dtype), into, compute);
    }
    if dtype == DType::F32 {
        let (from, into) = (cast_slice(from), cast_slice_mut(into));
        match (op, kernel_activation(op)) {
            (_, Some(activation)) => return elementwise::apply(activation, from, into),
            (UnaryOp::Exp, _) => return elementwise::exp(from, into),
            (UnaryOp::Log, _) => return elementwise::log(from, into),
            (UnaryOp::Erf, _) => return elementwise::erf(from, into),
            (UnaryOp::Sqrt, _) => return elementwise::sqrt(from, into),
            (UnaryOp::Neg, _) => return elementwise::neg(from, into),
            _ => {}
        }
    }

    if dtype == DType::Bool {
        let apply = |x: u8| {
            reference::unary(op, dtype, Scalar::Bool(x != 0))
                .to_bool()
                .into()
        };
        return into.iter_mut().zip(from).for_each(|(y, &x)| *y = apply(x));
    }
    with_element!(dtype, T => {
        for (y, x) in cast_slice_mut::<_, T>(into).iter_mut().zip(cast_slice::<_, T>(from)) {
            *y = T::from_scalar(reference::unary(op, T::DTYPE, x.to_scalar()));
        }
    });
}

fn binary(op: BinaryOp, (a, dtype): (&[u8], DType), b: &[u8], into: &mut [u8]) -> Result<()> {
    if matches!(dtype, DType::F16 | DType::BF16) && !op.is_comparison() {
        let compute = |[a, b]: [&[u8]; 2], y: &mut [u8]| binary(op, (a, DType::F32), b, y);
        return by_way_of_floats(([a, b], dtype), into, compute);
    }

    type Kernel = fn(&[f32], &[f32], &mut [f32]);
    let tuned: Option<Kernel> = match op {
        BinaryOp::Add => Some(elementwise::add),
        BinaryOp::Sub => Some(elementwise::sub),
        BinaryOp::Mul => Some(elementwise::mul),
        BinaryOp::Div => Some(elementwise::div),
        BinaryOp::Min => Some(elementwise::min),
        BinaryOp::Max => Some(elementwise::max),
        _ => None,
    };
    if let Some(kernel) = tuned.filter(|_| dtype == DType::F32) {
        kernel(cast_slice(a), cast_slice(b), cast_slice_mut(into));
        return Ok(());
    }
    if op.is_comparison() && dtype == DType::F32 {
        let (a, b) = (cast_slice(a), cast_slice(b));
        match op {
            BinaryOp::Eq => compare(f32::eq, a, b, into),
            BinaryOp::Ne => compare(f32::ne, a, b, into),
            BinaryOp::Lt => compare(f32::lt, a, b, into),
            _ => compare(f32::le, a, b, into),
        }
        return Ok(());
    }

    if dtype == DType::Bool {
        return by_truth_table(op, a, b, into);
    }

    with_element!(dtype, T => {
        let pairs = cast_slice::<_, T>(a).iter().zip(cast_slice::<_, T>(b));
        let results = pairs.map(|(a, b)| reference::binary(op, T::DTYPE, a.to_scalar(), b.to_scalar()));
        if op.is_comparison() {
            (into.iter_mut().zip(results)).try_for_each(|(y, x)| x.map(|x| *y = x.to_bool().into()))
        } else {
            let into = cast_slice_mut::<_, T>(into).iter_mut();
            into.zip(results).try_for_each(|(y, x)| x.map(|x| *y = T::from_scalar(x)))
        }
    })
}

/// Asks the reference once for each pair of values, since masks are large.
fn by_truth_table(op: BinaryOp, a: &[u8], b: &[u8], into: &mut [u8]) -> Result<()> {
    let mut table = [None; 4];
    for ((y, &a), &b) in into.iter_mut().zip(a).zip(b) {
        let (a, b) = (a != 0, b != 0);
        *y = match &mut table[2 * usize::from(a) + usize::from(b)] {
            Some(known) => *known,
            unknown => {
                let result = reference::binary(op, DType::Bool, Scalar::Bool(a), Scalar::Bool(b))?;
                *unknown.insert(result.to_bool().into())
            }
        };
    }
    Ok(())
}

fn compare(holds: impl Fn(&f32, &f32) -> bool, a: &[f32], b: &[f32], into: &mut [u8]) {
    for ((y, a), b) in into.iter_mut().zip(a).zip(b) {
        *y = holds(a, b).into();
    }
}
