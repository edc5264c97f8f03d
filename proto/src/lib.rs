//! The messages and gRPC stubs of Pteron's two APIs, generated from the `.proto` files.
//!
//! The `.proto` files are the stable interface. These Rust types follow them, prost and tonic, so
//! applications should use `pteron-client`. Depends on no other Pteron crate.

#![forbid(unsafe_code)]

/// The Open Inference Protocol (KServe v2).
pub mod inference {
    tonic::include_proto!("inference");
}

/// The native API, `pteron.v1`.
pub mod v1 {
    tonic::include_proto!("pteron.v1");
}

/// Both APIs as an encoded `FileDescriptorSet`, for reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// The trailer in which a failed call carries a [`v1::ErrorDetail`].
pub const ERROR_DETAIL_KEY: &str = "pteron-error-bin";

/// The largest message that servers and clients pass by default, in bytes.
pub const DEFAULT_MAX_MESSAGE_SIZE: usize = 128 << 20;
