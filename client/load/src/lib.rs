//! Sends calls at a server in a chosen pattern, and counts what comes back.
//!
//! Private to Pteron. Depends on the Rust client alone.

#![forbid(unsafe_code)]

mod popularity;
mod report;
mod traffic;

pub use popularity::Zipf;
pub use report::Report;
pub use traffic::{Arrivals, Traffic};
