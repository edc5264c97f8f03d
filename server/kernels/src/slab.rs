//! One stretch of memory for the weights of many matrices, so that it can lie in huge pages.
//!
//! A call reads each weight once, from memory. With small pages, finding them takes up to a tenth of its time.

use std::ops::{Deref, DerefMut};

use bytes::BytesMut;

const ALIGNMENT: usize = 64;

/// Zeros that take no memory until they are written. They are freed with the last piece.
pub struct Slab(BytesMut);

impl Slab {
    /// The most that a piece of `size` bytes takes of a slab.
    pub(crate) fn footprint(size: usize) -> usize {
        size + ALIGNMENT
    }

    pub fn new(size: usize) -> Self {
        let mut bytes = BytesMut::zeroed(size);
        ask_for_huge_pages(&mut bytes);
        Self(bytes)
    }

    /// A piece that starts on a cache line.
    pub(crate) fn take(&mut self, size: usize) -> BytesMut {
        let skipped = self.0.as_ptr().align_offset(ALIGNMENT);
        self.0.split_to(skipped + size).split_off(skipped)
    }
}

/// Packed weights, zeroed at first and aligned to a cache line.
pub(crate) struct Weights(BytesMut);

impl Weights {
    pub(crate) fn footprint(len: usize) -> usize {
        Slab::footprint(len * size_of::<f32>())
    }

    pub(crate) fn within(slab: &mut Slab, len: usize) -> Self {
        Self(slab.take(len * size_of::<f32>()))
    }

    /// In a slab of their own.
    pub(crate) fn zeroed(len: usize) -> Self {
        Self::within(&mut Slab::new(Self::footprint(len)), len)
    }
}

impl Deref for Weights {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Weights {
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// For those that lie wholly within `bytes`. Touching any part of one then takes memory for all of it.
pub fn ask_for_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;

    let start = bytes.as_ptr().align_offset(HUGE_PAGE).min(bytes.len());
    let whole = bytes[start..]
        .as_chunks_mut::<HUGE_PAGE>()
        .0
        .as_flattened_mut();
    #[cfg(target_os = "linux")]
    if !whole.is_empty() {
        // SAFETY: the pages are ours, and the advice changes no contents. A refusal costs only speed.
        unsafe { libc::madvise(whole.as_mut_ptr().cast(), whole.len(), libc::MADV_HUGEPAGE) };
    }
    let _ = whole;
}
