use std::fmt;
use std::hash::{Hash, Hasher};

use crate::{DType, Element, with_element};

/// One element of any type. A `uint64` is kept as its bit pattern in `Int`.
///
/// Equality is identity: NaN equals itself, and `Int(1)` differs from `Float(1.0)`.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    Bool(bool),
    Int(i64),
    Float(f64),
}

impl Scalar {
    #[inline]
    pub fn to_bool(self) -> bool {
        self.to_f64() != 0.0
    }

    #[inline]
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Bool(x) => x.into(),
            Self::Int(x) => x,
            Self::Float(x) => x as i64,
        }
    }

    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(x) => u8::from(x).into(),
            Self::Int(x) => x as f64,
            Self::Float(x) => x,
        }
    }

    /// The value after a round trip through an element of `dtype`.
    #[inline]
    pub fn cast(self, dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool(self.to_bool()),
            _ => with_element!(dtype, T => T::from_scalar(self).to_scalar()),
        }
    }

    fn identity(self) -> (u8, u64) {
        match self {
            Self::Bool(x) => (0, x.into()),
            Self::Int(x) => (1, x as u64),
            Self::Float(x) => (2, x.to_bits()),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl From<bool> for Scalar {
    fn from(x: bool) -> Self {
        Self::Bool(x)
    }
}

impl From<i64> for Scalar {
    fn from(x: i64) -> Self {
        Self::Int(x)
    }
}

impl From<f64> for Scalar {
    fn from(x: f64) -> Self {
        Self::Float(x)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool(x) => write!(f, "{x}"),
            Self::Int(x) => write!(f, "{x}"),
            Self::Float(x) if f64::from(x as f32) == x => write!(f, "{:?}", x as f32),
            Self::Float(x) => write!(f, "{x:?}"),
        }
    }
}
