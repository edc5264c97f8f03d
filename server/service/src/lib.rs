//! The server around a pool: its configuration, both gRPC APIs, health, reflection and metrics.
//!
//! Private to Pteron. May depend on `proto`, `tensor`, `graph`, `devices` and `pool`.

#![forbid(unsafe_code)]

mod config;
mod health;
mod message_limit;
mod metrics;
mod native;
mod server;
mod status;
mod v2;
mod wire;

use std::sync::Arc;

use pteron_pool::Pool;

pub use crate::config::{Config, ConfigError, Load};
pub use server::{Server, ServerError};
pub use wire::MAX_RANK;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What the adapters have in common.
struct Shared {
    pool: Arc<Pool>,
    health: health::Health,
    metrics: metrics::Metrics,
    message_limit: message_limit::MessageLimit,
}
