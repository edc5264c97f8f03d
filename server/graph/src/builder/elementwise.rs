//! Elementwise operators, with NumPy's broadcasting and PyTorch's type promotion.

use pteron_tensor::{DType, Scalar};

use crate::{BinaryOp, Builder, Dim, Error, Formula, Op, Result, Term, Type, UnaryOp, Value};

/// A tensor, or a Python number, which yields to tensors in type promotion.
#[derive(Clone, Debug)]
pub enum Operand {
    Tensor(Value),
    Number(Scalar),
    /// A Python int that depends on the call's shapes.
    Size(Dim),
}

macro_rules! operands {
    ($($ty:ty => $variant:ident),*) => {$(
        impl From<$ty> for Operand {
            fn from(x: $ty) -> Self {
                Self::$variant(x.into())
            }
        }
    )*};
}

operands!(
    Value => Tensor, Scalar => Number, f64 => Number, i64 => Number, bool => Number,
    Dim => Size, &Dim => Size
);

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $name:ident $op:ident),*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Value> {
            self.binary(BinaryOp::$op, a, b)
        }
    )*};
}

impl Builder {
    /// The type that PyTorch computes in. Tensors with axes decide it, unless a tensor of rank 0 or
    /// a number is of a higher kind (bool, integer, float).
    pub fn result_type(&self, operands: &[Operand]) -> DType {
        let mut tiers = [None::<DType>; 3];
        for operand in operands {
            let (tier, dtype) = match operand {
                Operand::Tensor(x) => (usize::from(self.rank(*x) == 0), self.dtype(*x)),
                Operand::Number(Scalar::Bool(_)) => (2, DType::Bool),
                Operand::Number(Scalar::Int(_)) | Operand::Size(_) => (2, DType::I64),
                Operand::Number(Scalar::Float(_)) => (2, DType::F32),
            };
            tiers[tier] = Some(tiers[tier].map_or(dtype, |other| other.promote(dtype)));
        }

        let kind = |dtype: DType| (dtype.is_float(), dtype.is_integer());
        let decided = (tiers.into_iter().flatten()).reduce(|first, next| {
            if kind(next) > kind(first) {
                next
            } else {
                first
            }
        });
        decided.unwrap_or(DType::F32)
    }

    /// The operand as a tensor of `dtype`. A number has rank 0.
    pub fn cast(&mut self, x: impl Into<Operand>, dtype: DType) -> Result<Value> {
        let x = match x.into() {
            Operand::Tensor(x) => x,
            Operand::Size(dim) => self.size(&dim)?,
            Operand::Number(number) => return self.scalar(dtype, number),
        };
        if self.dtype(x) == dtype {
            return Ok(x);
        }
        self.map(Term::Cast(0), &[x], dtype)
    }

    /// A tensor of `shape` with `fill` in every place.
    pub fn full(&mut self, dtype: DType, shape: &[Dim], fill: impl Into<Operand>) -> Result<Value> {
        let fill = self.cast(fill, dtype)?;
        self.broadcast_to(fill, shape)
    }

    /// A function of reals takes integers as `F32`.
    pub fn unary(&mut self, op: UnaryOp, x: Value) -> Result<Value> {
        let dtype = match self.dtype(x) {
            dtype if op.needs_float() && !dtype.is_float() => DType::F32,
            dtype => dtype,
        };
        if !op.accepts(dtype) {
            return Err(Error::invalid(format!("{op:?} is not defined for {dtype}")));
        }
        let x = self.cast(x, dtype)?;
        self.map(Term::Unary(op, 0), &[x], dtype)
    }

    /// Computes in the promoted type, so `Div` of integers gives an integer. See [`Builder::div`].
    pub fn binary(
        &mut self,
        op: BinaryOp,
        a: impl Into<Operand>,
        b: impl Into<Operand>,
    ) -> Result<Value> {
        let operands = [a.into(), b.into()];
        let dtype = match self.result_type(&operands) {
            dtype if op == BinaryOp::Atan2 && !dtype.is_float() => DType::F32,
            dtype => dtype,
        };
        self.binary_in(dtype, op, operands)
    }

    binary_methods!(add Add, sub Sub, mul Mul, min Min, max Max, eq Eq, ne Ne, lt Lt, le Le);

    pub fn gt(&mut self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Value> {
        self.lt(b, a)
    }

    pub fn ge(&mut self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Value> {
        self.le(b, a)
    }

    /// True division: integers give `F32`.
    pub fn div(&mut self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Value> {
        let operands = [a.into(), b.into()];
        let dtype = Some(self.result_type(&operands)).filter(|dtype| dtype.is_float());
        self.binary_in(dtype.unwrap_or(DType::F32), BinaryOp::Div, operands)
    }

    /// `min(max(x, least), greatest)`
    pub fn clamp(
        &mut self,
        x: Value,
        least: impl Into<Operand>,
        greatest: impl Into<Operand>,
    ) -> Result<Value> {
        let raised = self.max(x, least)?;
        self.min(raised, greatest)
    }

    /// `a` where `condition` is not zero, and `b` elsewhere.
    pub fn select(
        &mut self,
        condition: Value,
        a: impl Into<Operand>,
        b: impl Into<Operand>,
    ) -> Result<Value> {
        let (a, b) = (a.into(), b.into());
        let dtype = self.result_type(&[a.clone(), b.clone()]);
        let condition = self.cast(condition, DType::Bool)?;
        let inputs = [condition, self.cast(a, dtype)?, self.cast(b, dtype)?];
        self.map(Term::Select(0, 1, 2), &inputs, dtype)
    }

    /// Broadcasts tensors to one shape.
    pub fn broadcast_all(&mut self, tensors: &[Value]) -> Result<Vec<Value>> {
        let shapes: Vec<_> = tensors.iter().map(|&x| self.shape(x)).collect();
        let shape = self.broadcast_shape(&shapes)?;
        (tensors.iter().map(|&x| self.broadcast_to(x, &shape))).collect()
    }

    fn binary_in(&mut self, dtype: DType, op: BinaryOp, [a, b]: [Operand; 2]) -> Result<Value> {
        if !op.accepts(dtype) {
            return Err(Error::invalid(format!("{op:?} is not defined for {dtype}")));
        }

        // PyTorch scales a half-precision tensor in f32, by a number that half might not hold.
        let wider = |x: &Operand| match x {
            Operand::Tensor(x) => self.rank(*x) == 0 && self.dtype(*x) != dtype,
            _ => true,
        };
        let scales = matches!(op, BinaryOp::Mul | BinaryOp::Div) && (wider(&a) || wider(&b));
        if scales && matches!(dtype, DType::F16 | DType::BF16) {
            let wide = self.binary_in(DType::F32, op, [a, b])?;
            return self.cast(wide, dtype);
        }

        let inputs = [self.cast(a, dtype)?, self.cast(b, dtype)?];
        let result = if op.is_comparison() {
            DType::Bool
        } else {
            dtype
        };
        self.map(Term::Binary(op, 0, 1), &inputs, result)
    }

    pub(super) fn map(&mut self, term: Term, inputs: &[Value], dtype: DType) -> Result<Value> {
        let inputs = self.broadcast_all(inputs)?;
        let formula = Formula::single(inputs.iter().map(|&x| self.dtype(x)), term, dtype);
        let ty = Type::new(dtype, self.shape(inputs[0]));
        self.push(Op::Map(formula), inputs, ty)
    }
}
