//! The scalar expressions that [`Op::Map`](crate::Op::Map) applies to every element.

use pteron_tensor::{DType, Scalar};

use crate::{Affine, Quantizer};

/// A function whose result has its operand's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    Neg,
    Abs,
    /// -1, 0 or 1, and 0 for NaN.
    Sign,
    /// Logical for `Bool`, bitwise for integers.
    Not,
    Floor,
    Ceil,
    Trunc,
    /// Ties go to the even neighbour.
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Log2,
    Log10,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    Sigmoid,
    Gelu,
    GeluTanh,
    Silu,
    HardSwish,
}

/// A function of two operands of one type. Comparisons give `Bool`, and the others that type.
///
/// Integers wrap, and dividing them by zero fails the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Rounds integers towards zero.
    Div,
    /// Python's `//`.
    FloorDiv,
    /// C's `fmod`: the result has the dividend's sign.
    Rem,
    /// Python's `%`: the result has the divisor's sign.
    Mod,
    Pow,
    Atan2,
    /// NaN if either operand is.
    Min,
    /// NaN if either operand is.
    Max,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Eq,
    Ne,
    Lt,
    Le,
}

impl UnaryOp {
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Not => !dtype.is_float(),
            _ => dtype.is_float() || !self.needs_float(),
        }
    }

    /// Whether an integer operand is first made a float.
    pub(crate) fn needs_float(self) -> bool {
        use UnaryOp::*;
        !matches!(self, Neg | Abs | Sign | Not | Floor | Ceil | Trunc | Round)
    }
}

impl BinaryOp {
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::And | Self::Or | Self::Xor | Self::Shl | Self::Shr => !dtype.is_float(),
            Self::Atan2 => dtype.is_float(),
            _ => true,
        }
    }

    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le)
    }
}

/// One step of a [`Formula`]. Operands are the positions of earlier terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// The element of the node's input at this position.
    Input(usize),
    Const(Scalar),
    Cast(usize),
    /// From `F32` to an integer type.
    Quantize(Quantizer, usize),
    /// From an integer type to `F32`.
    Dequantize(Affine, usize),
    Unary(UnaryOp, usize),
    Binary(BinaryOp, usize, usize),
    /// The condition, the value if it is true, and the value if it is false.
    Select(usize, usize, usize),
}

impl Term {
    /// The same term over other operands.
    pub fn with_operands(self, mut f: impl FnMut(usize) -> usize) -> Self {
        match self {
            Self::Input(_) | Self::Const(_) => self,
            Self::Cast(a) => Self::Cast(f(a)),
            Self::Quantize(quantizer, a) => Self::Quantize(quantizer, f(a)),
            Self::Dequantize(affine, a) => Self::Dequantize(affine, f(a)),
            Self::Unary(op, a) => Self::Unary(op, f(a)),
            Self::Binary(op, a, b) => Self::Binary(op, f(a), f(b)),
            Self::Select(c, a, b) => Self::Select(f(c), f(a), f(b)),
        }
    }
}

/// A straight-line scalar program. Each term is rounded to its type, and the last is the result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Formula {
    pub terms: Vec<(Term, DType)>,
}

impl Formula {
    /// Copies its one input.
    pub fn identity(dtype: DType) -> Self {
        let terms = vec![(Term::Input(0), dtype)];
        Self { terms }
    }

    /// One term, whose operands are the inputs in order.
    pub fn single(inputs: impl IntoIterator<Item = DType>, term: Term, dtype: DType) -> Self {
        let inputs = inputs.into_iter().enumerate();
        let mut terms: Vec<_> = inputs.map(|(i, dtype)| (Term::Input(i), dtype)).collect();
        terms.push((term, dtype));
        Self { terms }
    }

    /// The term of a formula that [`Formula::single`] could have made.
    pub fn as_single(&self) -> Option<Term> {
        let (&(last, _), inputs) = self.terms.split_last()?;
        let plain = (inputs.iter().enumerate()).all(|(i, (term, _))| *term == Term::Input(i));
        plain.then_some(last)
    }

    pub fn is_identity(&self) -> bool {
        matches!(self.terms[..], [(Term::Input(0), _)])
    }
}
