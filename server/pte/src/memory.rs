//! Which tensors of a method share their memory.
//!
//! A static view has no instruction: it is a second value at the same address. Addresses are also
//! reused, so what a tensor holds is whatever was last written at its address.

use std::collections::{BTreeMap, HashMap};

use crate::format::pte::{Address, SlotId, Storage, TensorSpec};

/// Where a tensor's elements are.
#[derive(Clone, Copy)]
enum Place {
    Planned {
        start: Address,
        len: u64,
    },
    /// Memory that this value does not share, except through a view instruction.
    Own(SlotId),
}

/// A method's memory as it runs, with a `T` standing for the elements that each write left.
pub(crate) struct Memory<T> {
    views: HashMap<SlotId, Place>,
    /// Live writes, which never overlap, each with its length.
    planned: BTreeMap<Address, (u64, T)>,
    own: HashMap<SlotId, T>,
}

impl<T> Memory<T> {
    pub(crate) fn new() -> Self {
        Self {
            views: HashMap::new(),
            planned: BTreeMap::new(),
            own: HashMap::new(),
        }
    }

    fn place(&self, slot: SlotId, spec: &TensorSpec) -> Place {
        let len = spec.size_in_bytes() as u64;
        match (self.views.get(&slot), &spec.storage) {
            (Some(&place), _) => place,
            // An empty tensor may be given the address of a live one.
            (None, &Storage::Planned(start)) if len > 0 => Place::Planned { start, len },
            _ => Place::Own(slot),
        }
    }

    /// Points `view` at the memory of `base`.
    pub(crate) fn share(&mut self, view: SlotId, base: SlotId, base_spec: &TensorSpec) {
        self.views.insert(view, self.place(base, base_spec));
    }

    /// The value whose own memory `slot` uses, if it is not planned.
    pub(crate) fn owner(&self, slot: SlotId, spec: &TensorSpec) -> Option<SlotId> {
        match self.place(slot, spec) {
            Place::Own(owner) => Some(owner),
            Place::Planned { .. } => None,
        }
    }

    /// What was last written where the tensor starts.
    pub(crate) fn read(&self, slot: SlotId, spec: &TensorSpec) -> Option<&T> {
        match self.place(slot, spec) {
            Place::Own(owner) => self.own.get(&owner),
            Place::Planned { start, .. } => self.planned.get(&start).map(|(_, content)| content),
        }
    }

    pub(crate) fn write(&mut self, slot: SlotId, spec: &TensorSpec, content: T) {
        match self.place(slot, spec) {
            Place::Own(owner) => {
                self.own.insert(owner, content);
            }
            Place::Planned { start, len } => {
                while let Some(overwritten) = self.last_overlap(start, len) {
                    self.planned.remove(&overwritten);
                }
                self.planned.insert(start, (len, content));
            }
        }
    }

    fn last_overlap(&self, start: Address, len: u64) -> Option<Address> {
        let end = Address {
            offset: start.offset.saturating_add(len),
            ..start
        };
        let (&other, &(other_len, _)) = self.planned.range(..end).next_back()?;
        (other.arena == start.arena && other.offset.saturating_add(other_len) > start.offset)
            .then_some(other)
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
