use std::fmt;

use crate::Tensor;

/// A method's argument or result, as ExecuTorch knows them.
#[derive(Clone, Debug, PartialEq)]
pub enum EValue {
    None,
    Bool(bool),
    Int(i64),
    Double(f64),
    String(String),
    Tensor(Tensor),
}

impl From<Tensor> for EValue {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

/// A phrase for error messages, such as "the int 3".
impl fmt::Display for EValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => write!(f, "None"),
            Self::Bool(x) => write!(f, "the bool {x}"),
            Self::Int(x) => write!(f, "the int {x}"),
            Self::Double(x) => write!(f, "the double {x:?}"),
            Self::String(x) => write!(f, "the string {:?}", format!("{x:.64}")),
            Self::Tensor(x) => write!(f, "a tensor of {}{:?}", x.dtype(), x.shape()),
        }
    }
}
