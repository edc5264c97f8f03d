//! Device descriptors, and the ledger from which all device memory is leased.
//!
//! Private to Pteron. Depends on no other Pteron crate.

#![forbid(unsafe_code)]

mod byte_count;
mod descriptor;
mod host;
mod ledger;

pub use byte_count::ByteCount;
pub use descriptor::{DeviceDescriptor, DeviceSpec, MemoryCap, ParseError};
pub use host::{host_memory, host_threads};
pub use ledger::{Account, DeviceId, DeviceMemoryManager, Exhausted, Lease, MemoryKind, Usage};
