//! The graph IR: a small closed set of operators over tensors with symbolic shapes.
//!
//! Importers make a [`Graph`] with a [`Builder`], passes rebuild it, and [`reference`] says what it
//! means. Private to Pteron. Depends on `tensor` alone.

#![forbid(unsafe_code)]

mod builder;
mod condition;
mod dim;
mod error;
mod formula;
mod graph;
pub mod limits;
mod op;
mod program;
mod quantization;
pub mod reference;
mod symbols;
mod text;
mod verify;

pub use builder::{Builder, MAX_RANK, Operand};
pub use condition::Condition;
pub use dim::{Dim, Symbol};
pub use error::{Error, ErrorKind, Result};
pub use formula::{BinaryOp, Formula, Term, UnaryOp};
pub use graph::{Graph, Node, Origin, Type, Value};
pub use op::{
    Activation, Attention, Constant, Epilogue, Norm, Op, PAGE_TOKENS, PoolKind, Reduction, Window,
};
pub use program::{Axis, MethodMeta, Program, StateMeta, TensorMeta, ValueMeta};
pub use quantization::{Activations, Affine, Quantizer, WeightFormat};
pub use symbols::{Admission, Branch, Reading, Symbols};
pub use text::Shape;
