//! Device descriptors, the ledger from which all device memory is leased, and buffers that move
//! between a device and the host.
//!
//! Private to Pteron. Depends on no other Pteron crate.

#![forbid(unsafe_code)]

mod account;
mod byte_count;
mod descriptor;
mod host;
mod host_buffer;
mod hybrid;
mod ledger;
mod usage;

pub use account::{Account, Lease, Owner, Watch};
pub use byte_count::ByteCount;
pub use descriptor::{DeviceDescriptor, DeviceSpec, MemoryCap, ParseError};
pub use host::{host_available_memory, host_memory, host_threads};
pub use host_buffer::HostBuffer;
pub use hybrid::{Coherence, HybridBuffer};
pub use ledger::{DeviceId, DeviceMemoryManager, Exhausted, Leak};
pub use usage::{MemoryKind, Usage};
