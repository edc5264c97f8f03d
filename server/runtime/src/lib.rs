//! Runs programs on devices: the [`Backend`] trait, its [`Registry`] and the one [`Executor`].
//!
//! A backend supplies kernels. The executor does all else that a call needs, and shows itself to the
//! pool as a `dyn` [`Device`]. Private to Pteron. Depends on `tensor`, `graph`, `compiler` and `devices`.

#![forbid(unsafe_code)]

mod arena;
mod backend;
mod batching;
mod device;
mod executor;
mod lane;
mod method;
mod model;
mod recent;
mod registry;
mod signature;
mod state;
mod transfers;
mod variant;

pub use backend::{Backend, Footprint, Memories};
pub use batching::Costs;
pub use device::{
    BatchKey, Call, Device, Lane, LoadOptions, MethodReport, Model, Prepared, State, StepTime,
};
pub use executor::Executor;
pub use registry::{BackendEntry, DeviceOptions, Registry};
pub use transfers::{TransferCount, Transfers};

use pteron_devices::Exhausted;
use pteron_graph::{Error, ErrorKind};

fn exhausted(error: Exhausted) -> Error {
    Error::new(ErrorKind::Exhausted, error.to_string())
}
