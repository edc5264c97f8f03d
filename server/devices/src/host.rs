//! What this process may use of the machine, which in a container is less than the machine has.

use std::num::NonZero;

use sysinfo::{MemoryRefreshKind, System};

use crate::ByteCount;

fn system() -> System {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    system
}

/// The container's memory limit, or else the machine's memory.
pub fn host_memory() -> ByteCount {
    let system = system();
    let limit = system.cgroup_limits().map(|limits| limits.total_memory);
    ByteCount::new(system.total_memory().min(limit.unwrap_or(u64::MAX)))
}

/// What the machine could give now, after what other processes hold.
pub fn host_available_memory() -> ByteCount {
    ByteCount::new(system().available_memory())
}

/// The cores that the CPU quota and the affinity mask allow.
pub fn host_threads() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}
