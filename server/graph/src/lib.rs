//! The graph IR.
#![forbid(unsafe_code)]
mod error;
mod program;
pub use error::{Error, ErrorKind, Result};
pub use program::{Axis, MethodMeta, Program, TensorMeta, ValueMeta};
pub struct Graph;
