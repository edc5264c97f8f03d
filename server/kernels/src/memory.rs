//! Views of memory, and the checked size arithmetic that raw pointers rest on.

/// Elements in a cache line.
pub(crate) const LINE: usize = 16;

/// A tensor whose element `[i, j, ..]` is `data[i * strides[0] + j * strides[1] + ..]`.
#[derive(Clone, Copy, Debug)]
pub struct Strided<'a, const RANK: usize, T = f32> {
    pub data: &'a [T],
    pub strides: [usize; RANK],
}

impl<const RANK: usize, T> Strided<'_, RANK, T> {
    /// The tensor that starts `offset` elements later.
    #[track_caller]
    pub(crate) fn skip(self, offset: usize) -> Self {
        Self {
            data: &self.data[offset..],
            ..self
        }
    }

    #[track_caller]
    pub(crate) fn assert_holds(&self, name: &str, shape: [usize; RANK]) {
        assert!(
            extent(&shape, &self.strides) <= self.data.len(),
            "{name} has {} elements, too few for shape {shape:?} with strides {:?}",
            self.data.len(),
            self.strides
        );
    }
}

/// The number of elements in a dense tensor.
#[track_caller]
pub(crate) fn volume(shape: &[usize]) -> usize {
    if shape.contains(&0) {
        return 0;
    }
    let product = shape.iter().try_fold(1usize, |all, &n| all.checked_mul(n));
    product
        .filter(|&len| len <= isize::MAX as usize / size_of::<f32>())
        .expect("the size of a tensor overflows")
}

/// One more than the offset of a strided tensor's last element.
#[track_caller]
pub(crate) fn extent(shape: &[usize], strides: &[usize]) -> usize {
    if shape.contains(&0) {
        return 0;
    }
    let mut axes = shape.iter().zip(strides);
    axes.try_fold(1usize, |end, (&n, &stride)| {
        end.checked_add((n - 1).checked_mul(stride)?)
    })
    .expect("the extent of a tensor overflows")
}

#[track_caller]
pub(crate) fn assert_dense<T>(name: &str, data: &[T], shape: &[usize]) {
    assert!(
        data.len() == volume(shape),
        "{name} has {} elements, but its shape is {shape:?}",
        data.len()
    );
}

/// A pointer that tasks share. Whoever writes through it argues that tasks write disjoint parts.
pub(crate) struct SharedMut<T>(*mut T);

// SAFETY: this only carries an address; each use is an unsafe block with its own argument.
unsafe impl<T: Send> Sync for SharedMut<T> {}

impl<T> SharedMut<T> {
    pub(crate) fn new(data: &mut [T]) -> Self {
        Self(data.as_mut_ptr())
    }

    #[inline]
    pub(crate) fn at(&self, offset: usize) -> *mut T {
        self.0.wrapping_add(offset)
    }

    /// # Safety
    /// The range lies in the original slice, and nothing else uses it while the result lives.
    #[inline]
    pub(crate) unsafe fn slice<'a>(&self, offset: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the caller's contract.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset), len) }
    }
}
