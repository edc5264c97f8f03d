//! The `llama::` operators of ExecuTorch's language models.

mod attention;
mod delta_rule;
mod hadamard;

use pteron_graph::{Builder, Result, Value};

use crate::registry::family;

family! {
    "llama::update_cache.out" => attention::update_cache,
    "llama::update_cache_with_indices.out" => attention::update_cache_with_indices,
    "llama::custom_sdpa.out" => attention::sdpa,
    "llama::custom_quantized_sdpa.out" => attention::quantized_sdpa,
    "llama::sdpa_with_kv_cache.out" => attention::sdpa_with_kv_cache,

    "llama::gated_delta_rule.out" | "llama::channelwise_gated_delta_rule.out" =>
        delta_rule::gated_delta_rule,
    "llama::fast_hadamard_transform.out" => hadamard::transform,
    "llama::fallback.out" => fallback,
}

/// The arguments that an operator overwrites. Their new contents follow its results.
pub fn updated_arguments(operator: &str) -> &'static [usize] {
    match operator {
        "llama::update_cache.out" | "llama::update_cache_with_indices.out" => &[1],
        "llama::sdpa_with_kv_cache.out" => &[3, 4],
        _ => &[],
    }
}

/// Marks where a model is cut into shards.
fn fallback(_: &mut Builder, x: Value) -> Result<Value> {
    Ok(x)
}
