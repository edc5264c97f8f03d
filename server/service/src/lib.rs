//! The server around a pool: its configuration, the gRPC and HTTP APIs, and telemetry.
//!
//! Private to Pteron. May depend on `proto`, `tensor`, `graph`, `devices` and `pool`.

#![forbid(unsafe_code)]

mod access;
mod budget;
mod config;
mod draft;
mod generation;
mod guard;
mod health;
mod http;
mod intake;
mod listen;
mod message_limit;
mod native;
mod rope;
mod routes;
mod server;
mod status;
mod telemetry;
mod tensor_rpc;
mod traffic;
mod v2;
mod watched;
mod wire;

use std::sync::Arc;

use pteron_pool::Pool;

pub use crate::config::{Config, ConfigError, Load, LogFormat, Rate, SETTINGS, Secret, Setting};
pub use server::{Server, ServerError};
pub use wire::MAX_RANK;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What the adapters have in common.
struct Shared {
    /// Whatever answers a caller reaches the pool through its [`access::Caller`] instead.
    pool: Arc<Pool>,
    access: access::Access,
    failed_reloads: watched::FailedReloads,
    health: health::Health,
    message_limit: message_limit::MessageLimit,
    telemetry: telemetry::Telemetry,
    traffic: traffic::Traffic,
}
