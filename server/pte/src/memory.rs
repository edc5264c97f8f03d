//! Which tensors of a method share their memory.
//!
//! A static view has no instruction: it is a second value at the same address. Addresses are also
//! reused, so what a tensor holds is whatever was last written at its address.

use std::collections::HashMap;

use crate::format::pte::{Address, SlotId, Storage, TensorSpec};
use crate::journal::Journaled;

/// Where a tensor's elements start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Planned(Address),
    /// Memory that this value does not share, except through a view instruction.
    Own(SlotId),
}

/// A place, and the number of bytes from there on.
pub(crate) type Extent = (Place, u64);

/// A method's memory as it runs, with a `T` standing for the elements that each write left.
pub(crate) struct Memory<T> {
    views: HashMap<SlotId, Extent>,
    /// Live writes, which never overlap, each with its length.
    pub(crate) writes: Journaled<Place, (u64, T)>,
}

impl<T: Clone> Memory<T> {
    pub(crate) fn new() -> Self {
        Self {
            views: HashMap::new(),
            writes: Journaled::new(),
        }
    }

    pub(crate) fn extent(&self, slot: SlotId, spec: &TensorSpec) -> Extent {
        let len = spec.size_in_bytes() as u64;
        match (self.views.get(&slot), &spec.storage) {
            (Some(&extent), _) => extent,
            // An empty tensor may be given the address of a live one.
            (None, &Storage::Planned(start)) if len > 0 => (Place::Planned(start), len),
            _ => (Place::Own(slot), len),
        }
    }

    /// Points `view` at the memory of `base`.
    pub(crate) fn share(&mut self, view: SlotId, base: SlotId, base_spec: &TensorSpec) {
        self.views.insert(view, self.extent(base, base_spec));
    }

    /// The value whose own memory `slot` uses, if it is not planned.
    pub(crate) fn owner(&self, slot: SlotId, spec: &TensorSpec) -> Option<SlotId> {
        match self.extent(slot, spec).0 {
            Place::Own(owner) => Some(owner),
            Place::Planned(_) => None,
        }
    }

    /// What was last written where the tensor starts.
    pub(crate) fn read(&self, slot: SlotId, spec: &TensorSpec) -> Option<&T> {
        let (place, _) = self.extent(slot, spec);
        self.writes.get(&place).map(|(_, content)| content)
    }

    pub(crate) fn write(&mut self, slot: SlotId, spec: &TensorSpec, content: T) {
        let (place, len) = self.extent(slot, spec);
        while let Some((&other, &(other_len, _))) = self.writes.last_before(place.after(len))
            && other.after(other_len) > place
        {
            self.writes.set(other, None);
        }
        self.writes.set(place, Some((len, content)));
    }
}

impl Place {
    /// The place `len` bytes on. Memory of a value's own has no parts, and so overlaps nothing.
    pub(crate) fn after(self, len: u64) -> Self {
        match self {
            Self::Planned(Address { arena, offset }) => Self::Planned(Address {
                arena,
                offset: offset.saturating_add(len),
            }),
            own => own,
        }
    }
}

#[cfg(test)]
mod tests {
    use pteron_tensor::DType;

    use super::*;

    fn bytes_at(arena: u32, offset: u64, len: usize) -> TensorSpec {
        TensorSpec {
            dtype: DType::U8,
            sizes: vec![len],
            dim_order: vec![0],
            dynamic: false,
            complex: false,
            storage: Storage::Planned(Address { arena, offset }),
            initial: None,
            name: None,
        }
    }

    #[test]
    fn a_read_finds_the_last_write_at_its_address() {
        let mut memory = Memory::new();
        memory.write(0, &bytes_at(1, 16, 16), "first");
        assert_eq!(memory.read(1, &bytes_at(1, 16, 16)), Some(&"first"));

        memory.write(2, &bytes_at(1, 16, 16), "second");
        memory.write(3, &bytes_at(2, 16, 16), "another arena");
        memory.write(4, &bytes_at(1, 16, 0), "empty");
        memory.write(5, &bytes_at(1, 0, 16), "before");
        memory.write(6, &bytes_at(1, 32, 16), "after");
        assert_eq!(memory.read(0, &bytes_at(1, 16, 16)), Some(&"second"));
    }

    #[test]
    fn a_partly_overwritten_tensor_is_gone() {
        let mut memory = Memory::new();
        memory.write(0, &bytes_at(1, 0, 16), "left");
        memory.write(1, &bytes_at(1, 16, 16), "right");
        memory.write(2, &bytes_at(1, 8, 16), "across");
        assert_eq!(memory.read(0, &bytes_at(1, 0, 16)), None);
        assert_eq!(memory.read(1, &bytes_at(1, 16, 16)), None);
    }
}
