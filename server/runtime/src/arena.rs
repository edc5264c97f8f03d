//! A lane's working memory. It grows to the largest call so far, and gives way when memory is short.

use pteron_devices::{Account, Lease, MemoryKind};
use pteron_graph::Result;

use crate::{Backend, allocated, exhausted};

pub(crate) struct Arena<B: Backend> {
    pub(crate) memory: B::Memory,
    size: usize,
    _lease: Lease,
}

impl<B: Backend> Arena<B> {
    pub(crate) fn new(backend: &B, account: &Account, size: usize) -> Result<Self> {
        let lease = account.reserve(MemoryKind::Arena, size.into());
        let lease = lease.map_err(exhausted)?;
        Ok(Self {
            memory: allocated(&lease, backend.allocate_arena(size))?,
            size,
            _lease: lease,
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// Takes another size, and keeps the first `kept` bytes.
    pub(crate) fn resize(
        &mut self,
        backend: &B,
        account: &Account,
        size: usize,
        kept: usize,
    ) -> Result<()> {
        let _carried = account
            .reserve(MemoryKind::Arena, kept.into())
            .map_err(exhausted)?;
        let contents = backend.read(&self.memory, 0..kept)?;
        // Allocating stalls a device that runs ahead, so an arena that creeps up takes longer strides.
        let stride = self.size.saturating_add(self.size / 4);
        let roomy = (B::RUNS_AHEAD && (self.size + 1..stride).contains(&size)).then_some(stride);
        *self = Self::new(backend, account, 0)?;
        *self = match roomy.map(|size| Self::new(backend, account, size)) {
            Some(Ok(roomy)) => roomy,
            _ => Self::new(backend, account, size)?,
        };
        backend.write(&mut self.memory, 0, &contents)
    }
}
