//! What this process may use of the machine, which in a container is less than the machine has.

use std::num::NonZero;

use sysinfo::{MemoryRefreshKind, System};

use crate::ByteCount;

/// The container's memory limit, or else the machine's memory.
pub fn host_memory() -> ByteCount {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let limit = system.cgroup_limits().map(|limits| limits.total_memory);
    ByteCount::new(system.total_memory().min(limit.unwrap_or(u64::MAX)))
}

/// The cores that the CPU quota and the affinity mask allow.
pub fn host_threads() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}
