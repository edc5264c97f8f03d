//! What a session keeps between calls.

use std::ops::Range;
use std::sync::Arc;

use pteron_devices::{Account, Lease, MemoryKind};
use pteron_graph::{Error, ErrorKind, Result, StateMeta};
use pteron_tensor::{Tensor, element_count};

use crate::{Backend, State, exhausted};

pub(crate) struct BackendState<B: Backend> {
    pub(crate) memory: B::Memory,
    pub(crate) layout: Arc<StateLayout>,
    /// Whether a call has begun to write it, and has not ended well.
    pub(crate) torn: bool,
    _lease: Lease,
}

impl<B: Backend> State for BackendState<B> {
    fn is_intact(&self) -> bool {
        !self.torn
    }
}

/// Where a program's slots lie in one block of memory, and what they start as.
pub(crate) struct StateLayout {
    pub(crate) slots: Vec<Range<usize>>,
    initial: Vec<Option<Tensor>>,
}

impl StateLayout {
    pub(crate) fn new(metas: &[StateMeta]) -> Result<Self> {
        let mut end = 0usize;
        let place = |meta: &StateMeta| {
            let start = end.checked_next_multiple_of(64)?;
            end = start.checked_add(element_count(&meta.shape)? * meta.dtype.size())?;
            Some(start..end)
        };
        let Some(slots) = metas.iter().map(place).collect() else {
            let message = "the program's state is larger than can be addressed";
            return Err(Error::new(ErrorKind::Exhausted, message));
        };
        let initial = metas.iter().map(|meta| meta.initial.clone()).collect();
        Ok(Self { slots, initial })
    }

    pub(crate) fn size(&self) -> usize {
        self.slots.last().map_or(0, |slot| slot.end)
    }

    /// The host memory of the initial contents.
    pub(crate) fn initial_size(&self) -> usize {
        self.initial.iter().flatten().map(|x| x.bytes().len()).sum()
    }

    pub(crate) fn open<B: Backend>(
        self: &Arc<Self>,
        backend: &B,
        account: &Account,
    ) -> Result<BackendState<B>> {
        let lease = account.reserve(MemoryKind::State, self.size().into());
        let lease = lease.map_err(exhausted)?;
        let mut memory = backend.allocate(self.size())?;
        for (slot, initial) in self.slots.iter().zip(&self.initial) {
            if let Some(initial) = initial {
                backend.write(&mut memory, slot.start, initial.bytes())?;
            }
        }
        Ok(BackendState {
            memory,
            layout: self.clone(),
            torn: false,
            _lease: lease,
        })
    }
}
