//! The Rust client of the Pteron model server.
