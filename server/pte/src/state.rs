//! Finds the tensors that outlive a call. The file does not mark them: they are the memory that a
//! method reads before it has written it. What no method ever writes there is a constant.

use std::collections::BTreeMap;

use pteron_graph::{Error, Result, StateMeta};
use pteron_tensor::Tensor;

use crate::format::pte::{Method, Slot, SlotId, Storage, TensorSpec};
use crate::memory::{Extent, Place};

/// Where an export with `share_mutable_buffers` puts the buffers of all its methods.
const SHARED_ARENA: usize = 2;

/// How one method uses its memory, with the first value through which it does.
#[derive(Default)]
pub(crate) struct Accesses {
    read_first: BTreeMap<Extent, SlotId>,
    written: BTreeMap<Extent, SlotId>,
}

impl Accesses {
    pub(crate) fn read_first(&mut self, slot: SlotId, extent: Extent) {
        self.read_first.entry(extent).or_insert(slot);
    }

    pub(crate) fn write(&mut self, slot: SlotId, extent: Extent) {
        self.written.entry(extent).or_insert(slot);
    }
}

/// A value of a method that holds something when a call begins.
pub(crate) struct Buffer {
    pub(crate) slot: SlotId,
    pub(crate) contents: Contents,
}

/// Elements in their order in memory.
#[derive(Clone)]
pub(crate) enum Contents {
    /// A slot of the program's state.
    State(usize),
    Constant(Tensor),
    Zeros,
}

/// Names memory alike in all the methods that share it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Home<'a> {
    /// In the memory of one method, or of all.
    At(Option<usize>, Place),
    /// A buffer that the export left for the application to place.
    Named(&'a str),
}

struct Region<'a> {
    spec: &'a TensorSpec,
    initial: Option<&'a Tensor>,
    is_written: bool,
    /// For each method that uses it, a value that lies there.
    users: BTreeMap<usize, SlotId>,
}

/// The program's state, and the buffers of each method.
pub(crate) fn recover(
    methods: &[Method],
    accesses: &[Accesses],
) -> Result<(Vec<StateMeta>, Vec<Vec<Buffer>>)> {
    let mut finder = Finder {
        methods,
        is_shared: shares_an_arena(methods),
        regions: BTreeMap::new(),
    };
    for (method, accesses) in accesses.iter().enumerate() {
        for (&(place, _), &slot) in &accesses.read_first {
            finder.read_first(method, slot, place)?;
        }
    }
    for (method, accesses) in accesses.iter().enumerate() {
        for (&extent, &slot) in &accesses.written {
            finder.write(method, slot, extent)?;
        }
        finder.find_initial_data(method);
    }

    let mut state = Vec::new();
    let mut buffers: Vec<_> = methods.iter().map(|_| Vec::new()).collect();
    for region in finder.regions.into_values() {
        let shape = region.spec.physical_sizes();
        let initial = region.initial.map(|data| data.reshaped(shape.clone()));
        let contents = match region.is_written {
            false => initial.map_or(Contents::Zeros, Contents::Constant),
            true => {
                let dtype = region.spec.dtype;
                state.push(StateMeta {
                    dtype,
                    shape,
                    initial,
                });
                Contents::State(state.len() - 1)
            }
        };
        for (method, slot) in region.users {
            let contents = contents.clone();
            buffers[method].push(Buffer { slot, contents });
        }
    }
    Ok((state, buffers))
}

/// An export that shares buffers adds the same last arena to each method that computes anything.
fn shares_an_arena(methods: &[Method]) -> bool {
    let planned = methods.iter().filter(|m| !m.instructions.is_empty());
    let lasts: Vec<_> = planned.map(|m| m.arenas.get(SHARED_ARENA..)).collect();
    (lasts.iter()).all(|&last| matches!(last, Some([_])) && last == lasts[0])
}

fn overlap(method: &Method) -> Error {
    let message = "a tensor is read from memory that it shares with one of another type or size";
    Error::unsupported(message).at(&method.name)
}

struct Finder<'a> {
    methods: &'a [Method],
    is_shared: bool,
    /// They never overlap.
    regions: BTreeMap<Home<'a>, Region<'a>>,
}

impl<'a> Finder<'a> {
    fn spec(&self, method: usize, slot: SlotId) -> Result<&'a TensorSpec> {
        match &self.methods[method].slots[slot] {
            Slot::Tensor(spec) => Ok(spec),
            _ => Err(Error::internal(
                "memory is used through a value that has none",
            )),
        }
    }

    fn home(&self, method: usize, place: Place) -> Home<'a> {
        let name = |slot| self.spec(method, slot).ok()?.name.as_deref();
        match place {
            Place::Planned(at) if self.is_shared && at.arena as usize == SHARED_ARENA => {
                Home::At(None, place)
            }
            Place::Own(slot) => name(slot).map_or(Home::At(Some(method), place), Home::Named),
            Place::Planned(_) => Home::At(Some(method), place),
        }
    }

    /// The region that is exactly these bytes. It is an error if one has only some of them.
    fn region(&mut self, method: usize, (place, len): Extent) -> Result<Option<&mut Region<'a>>> {
        let (start, end) = (
            self.home(method, place),
            self.home(method, place.after(len)),
        );
        let len_of = |region: &Region<'_>| region.spec.size_in_bytes() as u64;
        let is_crossed = match self.regions.range(..end).next_back() {
            Some((&Home::At(owner, other), region)) => {
                Home::At(owner, other) != start
                    && Home::At(owner, other.after(len_of(region))) > start
            }
            _ => false,
        };
        let region = self.regions.get_mut(&start);
        if is_crossed || region.as_ref().is_some_and(|region| len_of(region) != len) {
            return Err(overlap(&self.methods[method]));
        }
        Ok(region)
    }

    fn read_first(&mut self, method: usize, slot: SlotId, place: Place) -> Result<()> {
        let (spec, home) = (self.spec(method, slot)?, self.home(method, place));
        if matches!(home, Home::At(_, Place::Own(_))) {
            let message =
                "the file is damaged: a tensor without memory is read before it is written";
            return Err(Error::malformed(message).at(&self.methods[method].name));
        }
        self.region(method, (place, spec.size_in_bytes() as u64))?;
        let region = self.regions.entry(home).or_insert(Region {
            spec,
            initial: None,
            is_written: false,
            users: BTreeMap::new(),
        });
        region.users.entry(method).or_insert(slot);
        match region.spec.dtype == spec.dtype {
            true => Ok(()),
            false => Err(overlap(&self.methods[method])),
        }
    }

    fn write(&mut self, method: usize, slot: SlotId, extent: Extent) -> Result<()> {
        let dtype = self.spec(method, slot)?.dtype;
        match self.region(method, extent)? {
            Some(region) if region.spec.dtype != dtype => Err(overlap(&self.methods[method])),
            Some(region) => {
                region.is_written = true;
                region.users.entry(method).or_insert(slot);
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// Any value over a region may carry its data, not only the one that is read.
    fn find_initial_data(&mut self, method: usize) {
        for slot in &self.methods[method].slots {
            if let Slot::Tensor(spec) = slot
                && let (Some(data), &Storage::Planned(at)) = (&spec.initial, &spec.storage)
                && let home = self.home(method, Place::Planned(at))
                && let Some(region) = self.regions.get_mut(&home)
                && (spec.dtype, data.bytes().len())
                    == (region.spec.dtype, region.spec.size_in_bytes())
            {
                region.initial.get_or_insert(data);
            }
        }
    }
}
