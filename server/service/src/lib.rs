//! The gRPC and HTTP adapters.
