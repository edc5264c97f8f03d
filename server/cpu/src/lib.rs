//! The CPU backend: it chooses a kernel for each step of a plan, packs the weights, and runs them.
//!
//! Private to Pteron. Depends on `tensor`, `graph`, `compiler`, `runtime` and `kernels`.

mod backend;
mod context;
mod steps;
mod walk;
mod weights;
mod widths;

use std::sync::Arc;

use pteron_runtime::{BackendEntry, Executor};

pub use steps::TARGET;

/// This backend's entry in a [`Registry`](pteron_runtime::Registry).
pub const BACKEND: BackendEntry = BackendEntry {
    name: "cpu",
    describe: || pteron_kernels::instruction_set().to_owned(),
    count: None,
    switches: &[],
    open: |options| {
        let executor = Executor::new(backend::Cpu::new(options.threads));
        Ok(Arc::new(executor.with_portable_lanes()))
    },
};

/// Hands freed heap back to the system. glibc would otherwise keep a whole model's worth of it.
pub fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code)]
    // SAFETY: `malloc_trim` has no precondition, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Limits the freed heap that glibc keeps from now on. Left alone, it raises its limits whenever a
/// large block is freed, until each thread that has loaded a model may keep 64 MiB that
/// [`release_freed_memory`] can't reach.
pub fn limit_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code)]
    // SAFETY: `mallopt` takes the allocator's own lock, and both values are within its ranges.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}
