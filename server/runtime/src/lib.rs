//! The Backend trait, the backend registry and the executor.
#![forbid(unsafe_code)]
mod device;
mod registry;
pub use device::{Call, Device, Lane, MethodReport, Model, Prepared};
pub use registry::{BackendEntry, DeviceOptions, Registry};
