//! Bytes for one call's message or tensor. The allocator maps each large block afresh, and its page
//! faults cost several times what filling it does, so a few are kept from one call for the next.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

const LARGE: usize = 4 << 20;

/// The most that is kept. No ledger counts it.
const MAX_SPARE: usize = 64 << 20;

static SPARES: Mutex<Spares> = Mutex::new(Spares(Vec::new()));

/// Each with whether it has been used since the last sweep.
struct Spares(Vec<(Vec<u8>, bool)>);

pub struct HostBuffer(Vec<u8>);

impl HostBuffer {
    pub fn with_capacity(size: usize) -> Self {
        let spare = (size >= LARGE).then(|| spares().take(size));
        Self(spare.flatten().unwrap_or_else(|| Vec::with_capacity(size)))
    }

    pub fn concat(parts: &[&[u8]]) -> Bytes {
        let mut buffer = Self::with_capacity(parts.iter().map(|part| part.len()).sum());
        (parts.iter()).for_each(|part| buffer.extend_from_slice(part));
        buffer.freeze()
    }

    pub fn freeze(mut self) -> Bytes {
        match self.capacity() {
            ..LARGE => mem::take(&mut self.0).into(),
            _ => Bytes::from_owner(self),
        }
    }

    /// Frees those that have been spare since the last time.
    pub fn sweep() {
        let _unused = spares().sweep();
    }
}

impl Spares {
    fn take(&mut self, size: usize) -> Option<Vec<u8>> {
        let fits = |spare: &Vec<u8>| (size..=size + size / 16).contains(&spare.capacity());
        let position = self.0.iter().rposition(|(spare, _)| fits(spare))?;
        Some(self.0.remove(position).0)
    }

    /// Leaves `buffer` as it is if there is no room for it.
    fn keep(&mut self, buffer: &mut Vec<u8>) {
        let kept: usize = self.0.iter().map(|(spare, _)| spare.capacity()).sum();
        if kept + buffer.capacity() <= MAX_SPARE {
            buffer.clear();
            self.0.push((mem::take(buffer), true));
        }
    }

    fn sweep(&mut self) -> Vec<(Vec<u8>, bool)> {
        let unused = self.0.extract_if(.., |(_, was_used)| !mem::take(was_used));
        unused.collect()
    }
}

fn spares() -> MutexGuard<'static, Spares> {
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if self.capacity() >= LARGE {
            spares().keep(&mut self.0);
        }
    }
}

impl Deref for HostBuffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_buffer_is_used_again_empty_and_goes_when_it_is_not() {
        let first = HostBuffer::concat(&[&vec![7; LARGE], b"end"]);
        let address = first.as_ptr();
        assert!(first.len() == LARGE + 3 && first.ends_with(b"\x07end"));
        drop(first);

        HostBuffer::sweep();
        assert_eq!(spares().0.len(), 1);
        let second = HostBuffer::with_capacity(LARGE);
        assert_eq!((second.as_ptr(), second.len()), (address, 0));
        drop(second);

        drop([(); 20].map(|()| HostBuffer::with_capacity(2 * LARGE)));
        assert_eq!(spares().0.len(), 8);
        HostBuffer::sweep();
        HostBuffer::sweep();
        assert!(spares().0.is_empty());
    }
}
