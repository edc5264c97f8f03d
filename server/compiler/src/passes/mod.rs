//! The passes, in the order in which they run. None adds a guard that the graph's own don't imply.

mod batch_norm;
mod epilogue;
mod fold;
mod fuse;
mod layout;
mod narrow;
mod patches;
mod projections;
mod quantization;
mod recognize;
mod scale;
mod simplify;
mod widen;

use pteron_graph::{Graph, Result};

use crate::{Budget, Target};

/// An equal graph that is faster to run.
pub fn optimize(graph: &Graph, target: &Target, budget: Budget<'_>) -> Result<Graph> {
    finish(&prepare(graph, target, budget)?)
}

/// All passes but the last. Each map still has one term.
pub(crate) fn prepare(graph: &Graph, target: &Target, budget: Budget<'_>) -> Result<Graph> {
    graph.verify()?;

    let mut graph = simplify::run(graph)?;
    graph = recognize::run(&graph)?;
    graph = widen::run(&graph, target)?;
    graph = fold::run(&graph, budget)?;
    graph = layout::run(&graph)?;
    graph = batch_norm::run(&graph, budget)?;
    graph = epilogue::run(&graph)?;
    if !target.packs_weights {
        graph = scale::run(&graph, budget)?;
    }
    if let Some(half) = target.narrow_to {
        graph = narrow::run(&graph, half, budget)?;
    }
    if target.unfolds_patches {
        graph = patches::run(&graph)?;
    }
    if target.merges_projections {
        graph = projections::run(&graph, budget)?;
    }
    Ok(graph)
}

pub(crate) fn finish(graph: &Graph) -> Result<Graph> {
    let graph = fuse::run(graph)?;
    graph.verify()?;
    Ok(graph)
}
