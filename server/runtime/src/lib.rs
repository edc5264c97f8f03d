//! Runs programs on devices: the [`Backend`] trait, its [`Registry`] and the one [`Executor`].
//!
//! A backend supplies kernels. The executor does all else that a call needs, and shows itself to the
//! pool as a `dyn` [`Device`]. Private to Pteron. Depends on `tensor`, `graph`, `compiler` and `devices`.

#![forbid(unsafe_code)]

mod arena;
mod backend;
mod batching;
mod decoder;
mod device;
mod executor;
mod generation;
mod lane;
mod method;
mod model;
mod precision;
mod recent;
mod registry;
mod signature;
mod state;
mod transfers;
mod variant;

pub use backend::{Backend, Failure, Footprint, Memories};
pub use batching::Costs;
pub use device::{
    BatchKey, Call, Device, DeviceMemory, Hardware, Lane, LoadOptions, MethodReport, Model,
    Prepared, Progress, Replan, State, StepTime,
};
pub use executor::Executor;
pub use generation::{Conversation, Decoder, DecoderLimits, Sampling, Turn};
pub use precision::Precision;
pub use registry::{BackendEntry, CacheOptions, DeviceOptions, Opened, Registry};
pub use transfers::{TransferCount, Transfers};

use pteron_devices::{Exhausted, Lease};
use pteron_graph::{Error, ErrorKind, Result};

fn exhausted(error: Exhausted) -> Error {
    Error::new(ErrorKind::Exhausted, error.to_string())
}

/// Passes on the result of an allocation under `lease`. If the device had less than the ledger
/// thought, the pool learns that it should make room and try again.
fn allocated<T>(lease: &Lease, result: Result<T>) -> Result<T> {
    result.inspect_err(|error| {
        if error.kind() == ErrorKind::Exhausted {
            lease.mark_unmet();
        }
    })
}
