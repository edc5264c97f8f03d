//! Finds the operators that exporters spell out in pieces.
//!
//! A rule only adds the fused node. If something else reads one of the pieces, that piece stays.

mod activation;
mod attention;
mod norm;
mod quantized;

use pteron_graph::{Graph, Result};

use crate::rewrite::rewrite;

pub(super) fn run(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |g, x| {
        if !g.dtype(x).is_float() {
            return Ok(None);
        }
        for rule in [
            activation::rule,
            norm::rule,
            norm::affine,
            attention::rule,
            quantized::rule,
        ] {
            if let Some(fused) = rule(g, x)? {
                return Ok(Some(fused));
            }
        }
        Ok(None)
    })
}
