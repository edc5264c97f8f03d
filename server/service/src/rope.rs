//! Bytes in several pieces, so that a reply can refer to its tensors and need not copy them.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::iter::once;
use std::mem;

use bytes::{Buf, Bytes};

/// Fewer bytes than this are quicker to copy than to send apart.
const WORTH_SHARING: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct Rope {
    /// Empty only if the whole is.
    first: Bytes,
    rest: VecDeque<Bytes>,
    length: usize,
}

impl Rope {
    fn push(&mut self, piece: Bytes) {
        self.length += piece.len();
        if self.first.is_empty() {
            self.first = piece;
        } else if !piece.is_empty() {
            self.rest.push_back(piece);
        }
    }
}

impl From<Bytes> for Rope {
    fn from(bytes: Bytes) -> Self {
        let mut rope = Self::default();
        rope.push(bytes);
        rope
    }
}

impl Buf for Rope {
    fn remaining(&self) -> usize {
        self.length
    }

    fn chunk(&self) -> &[u8] {
        &self.first
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let pieces = once(&self.first).chain(&self.rest);
        let pairs = slices.iter_mut().zip(pieces.filter(|it| !it.is_empty()));
        pairs.map(|(slice, it)| *slice = IoSlice::new(it)).count()
    }

    fn advance(&mut self, mut count: usize) {
        self.length -= count;
        while count >= self.first.len()
            && let Some(next) = self.rest.pop_front()
        {
            count -= mem::replace(&mut self.first, next).len();
        }
        self.first.advance(count);
    }
}

pub(crate) struct RopeWriter {
    rope: Rope,
    /// What follows the rope so far.
    pub(crate) tail: Vec<u8>,
}

impl RopeWriter {
    /// For about `length` bytes in all.
    pub(crate) fn new(length: usize) -> Self {
        let capacity = if length < WORTH_SHARING { length } else { 0 };
        Self {
            rope: Rope::default(),
            tail: Vec::with_capacity(capacity),
        }
    }

    pub(crate) fn share(&mut self, bytes: Bytes) {
        if bytes.len() < WORTH_SHARING {
            return self.tail.extend_from_slice(&bytes);
        }
        self.rope.push(mem::take(&mut self.tail).into());
        self.rope.push(bytes);
    }

    pub(crate) fn finish(mut self) -> Rope {
        self.rope.push(self.tail.into());
        self.rope
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_the_same_in_steps_of_any_size_and_shares_what_is_large() {
        let large = Bytes::from_iter((0..WORTH_SHARING).map(|n| n as u8));
        let parts = [&large, &Bytes::from("ab"), &large, &large].map(Bytes::clone);
        for step in [1, 2, 1000, WORTH_SHARING, WORTH_SHARING + 2, usize::MAX] {
            let mut writer = RopeWriter::new(0);
            parts.iter().for_each(|part| writer.share(part.clone()));
            let (mut rope, mut read) = (writer.finish(), Vec::<u8>::new());
            assert_eq!(rope.chunk().as_ptr(), large.as_ptr());

            while rope.has_remaining() {
                let mut slices = [IoSlice::new(&[]); 3];
                let count = rope.chunks_vectored(&mut slices);
                let before = read.len();
                read.extend(slices[..count].iter().flat_map(|it| &**it).take(step));
                rope.advance(read.len() - before);
            }
            assert_eq!(read, parts.concat());
        }
    }
}
