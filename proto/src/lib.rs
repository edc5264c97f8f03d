//! Pteron's protocol buffers and gRPC stubs.
