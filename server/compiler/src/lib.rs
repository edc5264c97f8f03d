//! Turns a graph into a [`Plan`]: the passes, then kernel steps over strided views, then memory.
//!
//! Private to Pteron. Depends on `tensor` and `graph`, and knows a backend only as a [`Target`].

#![forbid(unsafe_code)]

mod layout;
mod passes;
mod pattern;
mod plan;
mod rewrite;
mod target;

use pteron_graph::{Graph, Result};
use pteron_tensor::Tensor;

pub use layout::Layout;
pub use passes::optimize;
pub use plan::{Binding, BoundStep, Pause, Plan, Step, Storage, View};
pub use target::{Access, Target};

/// Asked before the compiler allocates this many bytes for a constant. An error ends the compilation.
pub type Budget<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

/// The plan for a graph, and the tensors that [`Storage::Constant`] refers to.
///
/// They come apart so that a constant can be freed once the backend has its own form of it.
pub fn compile(graph: &Graph, target: &Target, budget: Budget<'_>) -> Result<(Plan, Vec<Tensor>)> {
    let graph = optimize(graph, target, budget)?;
    plan::schedule(&graph, target, budget)
}
