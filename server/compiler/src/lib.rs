//! Turns a graph into a [`Plan`]: the passes, then kernel steps over strided views, then memory.
//!
//! Private to Pteron. Depends on `tensor` and `graph`, and knows a backend only as a [`Target`].

#![forbid(unsafe_code)]

mod batch;
mod decoder;
mod layout;
mod passes;
mod pattern;
mod plan;
mod rewrite;
mod target;

use pteron_graph::{Error, Graph, Result};
use pteron_tensor::Tensor;

pub use decoder::{DecoderInput, DecoderSizes};
pub use layout::Layout;
pub use passes::optimize;
pub use plan::{Binding, BoundStep, Pause, Plan, Step, Storage, View, Work};
pub use target::{Access, Target};

/// Asked before the compiler allocates this many bytes for a constant. An error ends the compilation.
pub type Budget<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

pub struct Compiled {
    pub single: Plan,
    /// The plan for inputs and outputs that are stacked along a new first axis, or why there is none.
    /// Its symbols are those of `single`, and then the number of calls.
    pub batched: Result<Plan>,
    /// The plan for a step of many conversations, or why there is none. See [`DecoderInput`].
    pub decoder: Result<(Plan, DecoderSizes)>,
    /// What [`Storage::Constant`] refers to in all plans. They come apart from the plans so that one
    /// can be freed once the backend has its own form of it.
    pub constants: Vec<Tensor>,
}

/// `context` asks for a decoder's plan, for up to that many positions.
pub fn compile(
    graph: &Graph,
    target: &Target,
    batching: bool,
    context: Option<usize>,
    budget: Budget<'_>,
) -> Result<Compiled> {
    let prepared = passes::prepare(graph, target, budget)?;
    let graph = passes::finish(&prepared)?;
    let mut constants = plan::Constants::default();
    let single = plan::schedule(&graph, target, &mut constants, budget)?;

    // Batching comes after the passes, so that both plans ask for the same packed weights.
    let batched = match batching {
        true => batch::run(&graph),
        false => Err(Error::unsupported("batching is off")),
    };
    let context = context.ok_or_else(|| Error::unsupported("no decoder was asked for"));
    let decoder = match context.and_then(|context| decoder::run(&prepared, context)) {
        Ok((graph, sizes)) => {
            let graph = passes::finish(&graph)?;
            Ok((
                plan::schedule(&graph, target, &mut constants, budget)?,
                sizes,
            ))
        }
        Err(why) => Err(why),
    };
    Ok(Compiled {
        single,
        decoder,
        batched: batched.and_then(|graph| plan::schedule(&graph, target, &mut constants, budget)),
        constants: constants.tensors,
    })
}
