//! A client for the Pteron model server, over its native gRPC API.
//!
//! ```no_run
//! use pteron_client::{Client, Tensor};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), pteron_client::Error> {
//! let client = Client::connect("http://127.0.0.1:8001").await?;
//! let image = Tensor::new([1, 1, 8, 8], vec![0.0f32; 64])?;
//!
//! let reply = client.module("digits").forward([image]).await?;
//! let probabilities: Vec<f32> = reply.outputs[0].to_tensor()?.to_vec()?;
//! # Ok(())
//! # }
//! ```
//!
//! Calls need a Tokio runtime, and dropping a call's future cancels it on the server. Programs
//! without one use [`blocking`]. [`ClientBuilder`] has TLS, tokens, timeouts and retries. A
//! [`Session`] keeps a model's state between calls, and [`Module::generate`] streams text from a
//! language model.
//!
//! | Feature | Adds |
//! |---|---|
//! | `ndarray-0_17` | `From` and `TryFrom` between [`Tensor`] and the arrays of ndarray 0.17 |
//! | `half-2` | `f16` and `bf16` of half 2 as [`Element`]s |
//!
//! This crate depends on none of Pteron's engine, and its API shows no gRPC library.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[cfg(target_endian = "big")]
compile_error!("tensors are little-endian on the wire, and are never byte-swapped");

mod admin;
#[cfg(feature = "ndarray-0_17")]
mod array;
pub mod blocking;
mod builder;
mod client;
mod dtype;
mod duplex;
mod error;
mod evalue;
mod meta;
mod module;
mod reply;
mod retry;
mod session;
mod tensor;
mod text;
mod token;

pub use admin::{
    DeviceStatus, Leak, Memory, ModelState, ModelStatus, Plan, Replica, ServerStatus,
    SessionStatus, Transfers,
};
pub use builder::ClientBuilder;
pub use client::Client;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind};
pub use evalue::EValue;
pub use meta::{
    Axis, DeviceInfo, MethodMeta, ModelMeta, RuntimeInfo, TensorMeta, TextMeta, ValueKind,
    ValueMeta,
};
pub use module::{Module, Priority};
pub use reply::{ProfileStep, Reply};
pub use session::Session;
pub use tensor::Tensor;
pub use text::{
    ChatMessage, Completion, Conversation, FinishReason, GenerateOptions, Generation, Prompt,
    TextChunk, Turn,
};
