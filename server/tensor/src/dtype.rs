use std::fmt;

use half::{bf16, f16};

use crate::Scalar;

/// The type of a tensor's elements. `Bool` takes one byte, which is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DType {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

/// Evaluates `$body` with `$T` as the Rust type that stores `$dtype`. `Bool` is stored as `u8`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body,
            Bool u8, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64,
            F16 $crate::f16, BF16 $crate::bf16, F32 f32, F64 f64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($name:ident $ty:ty),*) => {
        match $dtype {
            $($crate::DType::$name => {
                type $T = $ty;
                $body
            })*
        }
    };
}

impl DType {
    pub const ALL: [Self; 13] = [
        Self::Bool,
        Self::U8,
        Self::U16,
        Self::U32,
        Self::U64,
        Self::I8,
        Self::I16,
        Self::I32,
        Self::I64,
        Self::F16,
        Self::BF16,
        Self::F32,
        Self::F64,
    ];

    /// Bytes per element.
    pub const fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// True for every integer type, but not for `Bool`.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool)
    }

    pub const fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// The name that PyTorch and NumPy users know.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::U16 => "uint16",
            Self::U32 => "uint32",
            Self::U64 => "uint64",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
        }
    }

    /// The type that holds both, by PyTorch's `promote_types`.
    ///
    /// PyTorch refuses to mix the wide unsigned types with signed ones. Here they give `I64`.
    pub fn promote(self, other: Self) -> Self {
        let (low, high) = (self.min(other), self.max(other));
        match (low, high) {
            (Self::F16, Self::BF16) => Self::F32,
            (Self::U8, Self::I8) => Self::I16,
            (Self::U16 | Self::U32 | Self::U64, Self::I8 | Self::I16 | Self::I32) => Self::I64,
            _ => high,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that stores tensor elements.
pub trait Element: bytemuck::Pod + Send + Sync {
    const DTYPE: DType;

    fn to_scalar(self) -> Scalar;

    /// Converts as C++ does: integers wrap, and floats round to nearest or truncate to integers.
    fn from_scalar(scalar: Scalar) -> Self;
}

macro_rules! integers {
    ($($name:ident $ty:ty),*) => {$(
        impl Element for $ty {
            const DTYPE: DType = DType::$name;

            #[inline]
            fn to_scalar(self) -> Scalar {
                Scalar::Int(self as i64)
            }

            #[inline]
            fn from_scalar(scalar: Scalar) -> Self {
                match scalar {
                    Scalar::Float(x) if Self::DTYPE == DType::U64 && x >= 0.0 => x as Self,
                    other => other.to_i64() as Self,
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($name:ident $ty:ty: $narrow:expr),*) => {$(
        impl Element for $ty {
            const DTYPE: DType = DType::$name;

            #[inline]
            fn to_scalar(self) -> Scalar {
                Scalar::Float(self.into())
            }

            #[inline]
            fn from_scalar(scalar: Scalar) -> Self {
                $narrow(scalar.to_f64())
            }
        }
    )*};
}

integers!(U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64);

// PyTorch reaches both half types through f32, and so rounds twice.
floats!(
    F16 f16: |x| f16::from_f32(x as f32),
    BF16 bf16: |x| bf16::from_f32(x as f32),
    F32 f32: |x| x as f32,
    F64 f64: |x| x
);

#[cfg(test)]
mod tests {
    use super::DType::*;

    #[test]
    fn promotion_follows_pytorch() {
        for (a, b, expected) in [
            (Bool, U8, U8),
            (U8, I8, I16),
            (U8, I32, I32),
            (I64, F16, F16),
            (F16, BF16, F32),
            (BF16, F64, F64),
            (I16, I64, I64),
        ] {
            assert_eq!((a.promote(b), b.promote(a)), (expected, expected));
        }
    }
}
