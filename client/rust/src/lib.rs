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
//! Calls need a Tokio runtime, and dropping a call's future cancels it on the server.
//! Of Pteron's crates this one depends on `pteron-proto` alone, and its API shows none of that.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[cfg(target_endian = "big")]
compile_error!("tensors are little-endian on the wire, and are never byte-swapped");

mod admin;
mod client;
mod dtype;
mod error;
mod evalue;
mod meta;
mod reply;
mod session;
mod tensor;

pub use admin::{
    DeviceStatus, Leak, Memory, ModelState, ModelStatus, Plan, Replica, ServerStatus,
    SessionStatus, Transfers,
};
pub use client::{Client, ClientBuilder, Module, Priority};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind};
pub use evalue::EValue;
pub use meta::{
    Axis, DeviceInfo, MethodMeta, ModelMeta, RuntimeInfo, TensorMeta, ValueKind, ValueMeta,
};
pub use reply::{ProfileStep, Reply};
pub use session::Session;
pub use tensor::Tensor;
