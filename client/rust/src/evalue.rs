use pteron_proto::v1::{self as pb, e_value::Value};

use crate::{Error, Tensor};

/// An argument or result of a method, as ExecuTorch knows them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum EValue {
    /// Python's `None`.
    None,
    /// A tensor.
    Tensor(Tensor),
    /// A Python `bool`.
    Bool(bool),
    /// A Python `int`.
    Int(i64),
    /// A Python `float`.
    Double(f64),
    /// A Python `str`.
    String(String),
}

impl EValue {
    /// The tensor. Fails if this is another kind of value.
    pub fn to_tensor(&self) -> Result<&Tensor, Error> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => Err(Error::invalid(format!("{other:?} is not a tensor"))),
        }
    }

    pub(crate) fn into_wire(self) -> pb::EValue {
        let value = match self {
            Self::None => Value::NoneValue(pb::NoneValue {}),
            Self::Tensor(x) => Value::TensorValue(x.into_wire()),
            Self::Bool(x) => Value::BoolValue(x),
            Self::Int(x) => Value::IntValue(x),
            Self::Double(x) => Value::DoubleValue(x),
            Self::String(x) => Value::StringValue(x),
        };
        pb::EValue { value: Some(value) }
    }

    pub(crate) fn from_wire(wire: pb::EValue) -> Option<Self> {
        Some(match wire.value? {
            Value::NoneValue(_) => Self::None,
            Value::TensorValue(x) => Self::Tensor(Tensor::from_wire(x)?),
            Value::BoolValue(x) => Self::Bool(x),
            Value::IntValue(x) => Self::Int(x),
            Value::DoubleValue(x) => Self::Double(x),
            Value::StringValue(x) => Self::String(x),
        })
    }
}

macro_rules! conversions {
    ($($variant:ident $ty:ty),*) => {$(
        impl From<$ty> for EValue {
            fn from(value: $ty) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions!(Tensor Tensor, Bool bool, Int i64, Double f64, String String, String &str);
