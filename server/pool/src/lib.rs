//! The model repository, and the pool that loads its models and runs calls on devices.
//!
//! A request goes one way: [`Pool::begin`] admits it and loads its model, [`Request::execute`]
//! queues it, and a lane's thread runs it. Dropping either future cancels the request.
//!
//! Private to Pteron. May depend on `tensor`, `graph`, `devices` and `runtime`. File formats and
//! backends arrive through [`Engine`].

#![forbid(unsafe_code)]

mod description;
mod engine;
mod error;
mod lanes;
mod model_toml;
mod pool;
mod replica;
mod repository;
mod request;
mod slot;
mod source;
mod statistics;

pub use description::{Description, Method, Port};
pub use engine::Engine;
pub use error::{Error, Quoted, Reason, Result};
pub use pool::{DeviceStatus, ModelStatus, Pool, PoolOptions, Target};
pub use repository::{Repository, parse_version};
pub use request::{Reply, Request};
pub use source::Source;
pub use statistics::{Statistics, Tally};
