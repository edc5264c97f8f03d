//! Reductions, and the operators that work along one axis.

use pteron_tensor::{DType, Scalar};

use crate::{Builder, Condition, Dim, Norm, Op, Reduction, Result, Type, Value};

const NOT_EMPTY: &str = "an axis must not be empty where its extreme is taken";

impl Builder {
    /// Reduces `axes`, which stay with size 1. The type stays too, so cast first where it should not.
    pub fn reduce(&mut self, reduction: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
        let dtype = self.dtype(x);
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        axes.dedup();
        for &axis in &axes {
            let size = self.dim(x, axis)?;
            if matches!(reduction, Reduction::Min | Reduction::Max) && dtype != DType::Bool {
                self.require(Condition::ne(size, 0), NOT_EMPTY)?;
            }
        }

        let mut x = self.cast(x, accumulator(dtype))?;
        for run in axes.chunk_by(|a, b| a + 1 == *b).rev() {
            let axes = run[0]..run[0] + run.len();
            let mut ty = Type::new(self.dtype(x), self.shape(x));
            ty.shape[axes.clone()].fill(Dim::ONE);
            x = self.push(Op::Reduce { reduction, axes }, vec![x], ty)?;
        }
        self.cast(x, dtype)
    }

    /// The mean of floats over distinct `axes`, which stay with size 1.
    pub fn mean(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let dtype = self.require_float(x)?;
        let sizes = axes.iter().map(|&axis| self.dim(x, axis));
        let count = self.count(&sizes.collect::<Result<Vec<_>>>()?)?;

        let wide = self.cast(x, accumulator(dtype))?;
        let sum = self.reduce(Reduction::Sum, wide, axes)?;
        let mean = self.div(sum, count)?;
        self.cast(mean, dtype)
    }

    /// The first position of the largest or the smallest element. The axis stays with size 1.
    pub fn arg_reduce(&mut self, x: Value, axis: usize, largest: bool) -> Result<Value> {
        self.require(Condition::ne(self.dim(x, axis)?, 0), NOT_EMPTY)?;
        let mut ty = Type::new(DType::I64, self.shape(x));
        ty.shape[axis] = Dim::ONE;
        self.push(Op::ArgReduce { largest, axis }, vec![x], ty)
    }

    pub fn cumulative(&mut self, reduction: Reduction, x: Value, axis: usize) -> Result<Value> {
        self.dim(x, axis)?;
        let ty = Type::new(self.dtype(x), self.shape(x));
        self.push(Op::Cumulative { reduction, axis }, vec![x], ty)
    }

    /// The positions that sort an axis, stably.
    pub fn arg_sort(&mut self, x: Value, axis: usize, descending: bool) -> Result<Value> {
        self.along(axis, x, Op::ArgSort { descending }, DType::I64)
    }

    pub fn softmax(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.along(axis, x, Op::Softmax { log: false }, self.require_float(x)?)
    }

    pub fn log_softmax(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.along(axis, x, Op::Softmax { log: true }, self.require_float(x)?)
    }

    /// Layer norm if `centered`, and else RMS norm, over the last axis. Weight and bias are vectors.
    pub fn norm(
        &mut self,
        x: Value,
        centered: bool,
        epsilon: f64,
        [weight, bias]: [Option<Value>; 2],
    ) -> Result<Value> {
        let dtype = self.require_float(x)?;
        let width = [self.dim(x, self.rank(x).saturating_sub(1))?];

        let mut inputs = vec![self.cast(x, accumulator(dtype))?];
        for vector in weight.into_iter().chain(bias) {
            inputs.push(self.full(accumulator(dtype), &width, vector)?);
        }
        let norm = Norm {
            centered,
            epsilon: Scalar::Float(epsilon),
            weight: weight.is_some(),
            bias: bias.is_some(),
        };
        let ty = Type::new(accumulator(dtype), self.shape(x));
        let normalized = self.push(Op::Norm(norm), inputs, ty)?;
        self.cast(normalized, dtype)
    }

    /// The unscaled Fourier transform along an axis of floats whose last axis is real and imaginary.
    pub fn fft(&mut self, x: Value, axis: usize, inverse: bool) -> Result<Value> {
        let dtype = self.require_float(x)?;
        let last = self.rank(x).saturating_sub(1);
        let need = "a complex number has two parts";
        self.require(Condition::eq(self.dim(x, last)?, 2), need)?;
        self.require(Condition::lt(axis, last), need)?;

        let moved = self.move_axis(x, axis, last - 1)?;
        let result = self.push(
            Op::Fft { inverse },
            vec![moved],
            Type::new(dtype, self.shape(moved)),
        )?;
        self.move_axis(result, last - 1, axis)
    }

    /// Applies an operator that works on the last axis to another one.
    fn along(&mut self, axis: usize, x: Value, op: Op, dtype: DType) -> Result<Value> {
        let last = self.rank(x).saturating_sub(1);
        let moved = self.move_axis(x, axis, last)?;
        let result = self.push(op, vec![moved], Type::new(dtype, self.shape(moved)))?;
        self.move_axis(result, last, axis)
    }
}

/// The type in which partial results keep their precision.
fn accumulator(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        _ => dtype,
    }
}
