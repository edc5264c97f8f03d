//! Sends calls at a server in a chosen pattern, and counts what comes back.
//!
//! Private to Pteron. Of the server's crates it depends on `pteron-tensor` alone.

#![forbid(unsafe_code)]

mod grpc;
mod pacer;
mod plot;
mod popularity;
mod report;
mod search;
pub mod text;
mod traffic;
pub mod v2;
mod wire;

pub use plot::{Panel, Point, plot};
pub use popularity::Zipf;
pub use report::{Answer, Failure, Measurement, Report, Second, Times};
pub use search::Search;
pub use traffic::{Arrivals, Traffic};
