//! The model repository, and the pool that loads its models and runs calls on devices.
//!
//! A request goes one way: [`Pool::begin`] admits it and loads its model, [`Request::execute`]
//! queues it, and a lane's thread runs it. Dropping either future cancels the request.
//!
//! Decisions are pure functions in `policy`. `room` carries out those about memory, `loader` makes
//! replicas, and `catalog` follows the `repository`. `text` has the language models.
//!
//! Private to Pteron. May depend on `tensor`, `graph`, `devices`, `runtime` and `text`. File
//! formats and backends arrive through [`Engine`].

#![forbid(unsafe_code)]

mod catalog;
mod description;
mod device;
mod engine;
mod error;
mod job;
mod lanes;
mod loader;
mod model_toml;
mod options;
mod policy;
mod pool;
mod replica;
mod repository;
mod request;
mod room;
mod session;
mod session_table;
mod statistics;
mod text;
mod version;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use description::{Description, Method, Port};
pub use engine::Engine;
pub use error::{Error, Quoted, Reason, Result};
pub use options::{MAX_BATCH, PoolOptions};
pub use policy::Priority;
pub use pool::{
    DeviceStatus, LeakStatus, ModelState, ModelStatus, PlacementNote, Pool, ReplicaStatus,
    SessionStatus, Target,
};
pub use pteron_runtime::{CacheOptions, Sampling};
pub use pteron_text::{Message, Prompt};
pub use repository::{Parsed, Repository, parse_version};
pub use request::{Reply, Request, Terms};
pub use session::Session;
pub use session_table::{Anchor, Holder, Sequence, SequenceId, Step};
pub use statistics::{Statistics, Tally};
pub use text::{
    Chunk, Conversation, Finish, FinishReason, Generation, Output, TextDescription, TextOptions,
};

/// No lock here guards a value that a panic could leave half-changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
