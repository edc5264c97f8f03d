//! The three file formats, read into owned structures whose indices are all in range.

mod container;
mod flatbuffer;
mod ptd;
pub(crate) mod pte;
mod weights;
pub(crate) mod xnnpack;
