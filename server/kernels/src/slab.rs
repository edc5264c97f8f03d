//! One stretch of memory for the weights of many matrices, so that it can lie in huge pages.
//!
//! A language model reads all its weights for each token. With small pages, finding them costs a tenth of that.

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

fn ask_for_huge_pages(bytes: &mut [u8]) {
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
