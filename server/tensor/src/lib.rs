//! Element types, host tensors and the values that methods take and return.
//!
//! Private to Pteron. Depends on no other Pteron crate.

#![forbid(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("model files and the wire are little-endian, and tensors are never byte-swapped");

mod dtype;
mod evalue;
mod scalar;
mod tensor;

pub use dtype::{DType, Element};
pub use evalue::EValue;
pub use half::{bf16, f16};
pub use scalar::Scalar;
pub use tensor::{Tensor, TensorError, element_count};
