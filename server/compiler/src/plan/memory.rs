//! Places buffers in one arena, so that those that are never alive together share memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

/// Each buffer starts on a cache line of its own.
const ALIGNMENT: usize = 64;

/// The bytes of each buffer, and the arena's size. `None` if that overflows.
///
/// A buffer is its size and the steps that it lives through. They come in the order of their births.
pub(super) fn place(
    buffers: &[(usize, RangeInclusive<usize>)],
) -> Option<(Vec<Range<usize>>, usize)> {
    let mut arena = Arena::default();
    let mut places = Vec::with_capacity(buffers.len());
    let mut alive = BTreeSet::new();

    for (size, life) in buffers {
        while let Some(&(death, start, size)) = alive.first()
            && death < *life.start()
        {
            alive.pop_first();
            arena.free(start, size);
        }

        let padded = size.checked_next_multiple_of(ALIGNMENT)?;
        let start = if padded == 0 { 0 } else { arena.take(padded)? };
        if padded > 0 {
            alive.insert((*life.end(), start, padded));
        }
        places.push(start..start + size);
    }
    Some((places, arena.peak))
}

/// A best-fit allocator. Everything from `top` on is free.
#[derive(Default)]
struct Arena {
    top: usize,
    peak: usize,
    /// The size of the hole at each start.
    holes: BTreeMap<usize, usize>,
    /// The same holes, as size and start.
    by_size: BTreeSet<(usize, usize)>,
}

impl Arena {
    fn take(&mut self, size: usize) -> Option<usize> {
        if let Some(&(room, start)) = self.by_size.range((size, 0)..).next() {
            self.close(start);
            if room > size {
                self.open(start + size, room - size);
            }
            return Some(start);
        }
        let start = self.top;
        self.top = start.checked_add(size)?;
        self.peak = self.peak.max(self.top);
        Some(start)
    }

    fn free(&mut self, mut start: usize, size: usize) {
        let end = start + size + self.close(start + size);
        if let Some((&before, &room)) = self.holes.range(..start).next_back()
            && before + room == start
        {
            start -= self.close(before);
        }
        match end == self.top {
            true => self.top = start,
            false => self.open(start, end - start),
        }
    }

    fn open(&mut self, start: usize, size: usize) {
        self.holes.insert(start, size);
        self.by_size.insert((size, start));
    }

    /// Removes the hole at `start`, and gives its size, or 0 if there is none.
    fn close(&mut self, start: usize) -> usize {
        let size = self.holes.remove(&start).unwrap_or(0);
        self.by_size.remove(&(size, start));
        size
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_chain_needs_room_for_two_links() {
        let chain: Vec<_> = (0..10).map(|step| (1024, step..=step + 1)).collect();
        assert_eq!(place(&chain).unwrap().1, 2048);
    }

    proptest! {
        #[test]
        fn buffers_that_are_alive_together_never_overlap(
            sizes_and_spans in prop::collection::vec((0..500usize, 0..6usize), 0..40)
        ) {
            let buffers: Vec<_> = (sizes_and_spans.into_iter().enumerate())
                .map(|(birth, (size, span))| (size, birth..=birth + span))
                .collect();
            let (places, arena) = place(&buffers).unwrap();

            for (i, (size, life)) in buffers.iter().enumerate() {
                let own = &places[i];
                prop_assert!(own.len() == *size && own.end <= arena && own.start % ALIGNMENT == 0);
                for later in (i + 1..buffers.len()).filter(|later| life.contains(later)) {
                    let other = &places[later];
                    prop_assert!(own.start.max(other.start) >= own.end.min(other.end));
                }
            }
        }
    }
}
