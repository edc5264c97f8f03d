//! The built binary, driven on loopback as a user would.

mod bad_input;
mod bench;
mod bench_mock;
mod bench_text;
mod client;
mod client_text;
mod commands;
mod corpus;
#[cfg(target_os = "linux")]
mod cuda;
mod fixture;
mod formats;
mod generate;
mod onnx;
mod pool;
mod process;
mod secured;
mod security;
mod serving;
mod text;
mod text_mock;
