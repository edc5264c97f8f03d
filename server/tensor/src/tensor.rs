use std::fmt;

use bytes::Bytes;

use crate::{DType, Element, Scalar, with_element};

/// An immutable row-major tensor in host memory. Clones share the data.
///
/// The data is aligned for its element type, and a `Bool` byte is 0 or 1.
#[derive(Clone, PartialEq, Eq)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Bytes,
}

/// Why bytes and a shape make no tensor. Messages read on from the tensor's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TensorError {
    #[error("has shape {0:?}, whose size overflows")]
    Overflow(Vec<usize>),

    #[error("has {given} bytes, but {dtype}{shape:?} takes {expected}")]
    ByteLength {
        dtype: DType,
        shape: Vec<usize>,
        given: usize,
        expected: usize,
    },
}

/// The product of `shape`, unless its non-zero sizes multiply to more than memory can hold.
pub fn element_count(shape: &[usize]) -> Option<usize> {
    let extent = shape
        .iter()
        .try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))
        .filter(|&count| count <= isize::MAX as usize / size_of::<u64>())?;
    Some(if shape.contains(&0) { 0 } else { extent })
}

impl Tensor {
    /// Wraps little-endian bytes. They are copied only if they are misaligned, or hold a `Bool`
    /// above 1.
    pub fn from_bytes(dtype: DType, shape: Vec<usize>, data: Bytes) -> Result<Self, TensorError> {
        let Some(count) = element_count(&shape) else {
            return Err(TensorError::Overflow(shape));
        };
        if data.len() != count * dtype.size() {
            return Err(TensorError::ByteLength {
                dtype,
                shape,
                given: data.len(),
                expected: count * dtype.size(),
            });
        }

        let data = if dtype == DType::Bool && data.iter().any(|&byte| byte > 1) {
            data.iter().map(|&byte| u8::from(byte != 0)).collect()
        } else if data.as_ptr().addr().is_multiple_of(dtype.size()) {
            data
        } else {
            with_element!(dtype, T => share(bytemuck::pod_collect_to_vec::<u8, T>(&data)))
        };
        Ok(Self { dtype, shape, data })
    }

    /// Panics if `elements` does not fill `shape`.
    pub fn from_vec<T: Element>(shape: Vec<usize>, elements: Vec<T>) -> Self {
        Self::filled(T::DTYPE, shape, elements)
    }

    /// Converts each scalar to `dtype`. Panics if `scalars` does not fill `shape`.
    pub fn from_scalars(
        dtype: DType,
        shape: Vec<usize>,
        scalars: impl IntoIterator<Item = Scalar>,
    ) -> Self {
        let scalars = scalars.into_iter();
        if dtype == DType::Bool {
            return Self::filled(dtype, shape, scalars.map(|x| x.to_bool() as u8).collect());
        }
        with_element!(dtype, T => Self::filled(dtype, shape, scalars.map(T::from_scalar).collect()))
    }

    /// A tensor of rank 0.
    pub fn scalar(dtype: DType, value: impl Into<Scalar>) -> Self {
        Self::from_scalars(dtype, Vec::new(), [value.into()])
    }

    fn filled<T: Element>(dtype: DType, shape: Vec<usize>, elements: Vec<T>) -> Self {
        assert_eq!(element_count(&shape), Some(elements.len()));
        let data = share(elements);
        Self { dtype, shape, data }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.data.len() / self.dtype.size()
    }

    pub fn is_empty(&self) -> bool {
        self.data.is_empty()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.data
    }

    pub fn into_bytes(self) -> Bytes {
        self.data
    }

    /// The elements, if `T` stores this tensor's type.
    pub fn elements<T: Element>(&self) -> Option<&[T]> {
        let stored = with_element!(self.dtype, S => S::DTYPE);
        (stored == T::DTYPE).then(|| self.stored())
    }

    fn stored<T: Element>(&self) -> &[T] {
        // Empty `Bytes` do not keep the address that they were made from.
        match self.is_empty() {
            true => &[],
            false => bytemuck::cast_slice(&self.data),
        }
    }

    /// The element at a row-major position. Panics if it is out of range.
    #[inline]
    pub fn get(&self, position: usize) -> Scalar {
        match self.dtype {
            DType::Bool => Scalar::Bool(self.data[position] != 0),
            dtype => with_element!(dtype, T => self.stored::<T>()[position].to_scalar()),
        }
    }

    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        (0..self.len()).map(|position| self.get(position))
    }

    /// The same data under another shape. Panics if the element count differs.
    pub fn reshaped(&self, shape: Vec<usize>) -> Self {
        assert_eq!(element_count(&shape), Some(self.len()));
        Self {
            dtype: self.dtype,
            shape,
            data: self.data.clone(),
        }
    }

    /// A new tensor whose element at `index` is this one's at `offset + index · strides`.
    ///
    /// Panics if that leaves the data.
    pub fn strided(&self, offset: usize, shape: &[usize], strides: &[usize]) -> Self {
        fn walk<T: Copy>(from: &[T], at: usize, axes: &[(usize, usize)], into: &mut Vec<T>) {
            match *axes {
                [] => into.push(from[at]),
                [(size, stride)] => into.extend((0..size).map(|i| from[at + i * stride])),
                [(size, stride), ref rest @ ..] => {
                    (0..size).for_each(|i| walk(from, at + i * stride, rest, into));
                }
            }
        }

        let axes: Vec<_> = shape.iter().copied().zip(strides.iter().copied()).collect();
        let count = shape.iter().product();
        with_element!(self.dtype, T => {
            let mut elements = Vec::with_capacity(count);
            if count > 0 {
                walk(self.stored::<T>(), offset, &axes, &mut elements);
            }
            Self::filled(self.dtype, shape.to_vec(), elements)
        })
    }

    /// A new tensor whose axis `i` is this one's axis `order[i]`. Panics if `order` is no
    /// permutation of the axes.
    pub fn permuted(&self, order: &[usize]) -> Self {
        assert!(order.len() == self.shape.len() && (0..order.len()).all(|i| order.contains(&i)));
        let strides = self.strides();
        let pick = |from: &[usize]| order.iter().map(|&axis| from[axis]).collect::<Vec<_>>();
        self.strided(0, &pick(&self.shape), &pick(&strides))
    }

    /// Elements between neighbours along each axis.
    pub fn strides(&self) -> Vec<usize> {
        (1..=self.shape.len())
            .map(|axis| self.shape[axis..].iter().product())
            .collect()
    }
}

fn share<T: Element>(elements: Vec<T>) -> Bytes {
    struct Owner<T>(Vec<T>);

    impl<T: Element> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }

    Bytes::from_owner(Owner(elements))
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        let shown: Vec<_> = self.scalars().take(SHOWN).map(|x| x.to_string()).collect();
        let more = if self.len() > SHOWN { ", ..." } else { "" };
        let (dtype, shape) = (self.dtype, &self.shape);
        write!(f, "{dtype}{shape:?} {{{}{more}}}", shown.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misaligned_bytes_read_the_same_as_aligned_ones() {
        for skip in 0..8 {
            let padded = [&vec![0; skip][..], &2.5f64.to_le_bytes()].concat();
            let data = Bytes::from(padded).slice(skip..);
            let tensor = Tensor::from_bytes(DType::F64, vec![1], data).unwrap();
            assert_eq!(tensor.elements::<f64>(), Some(&[2.5][..]));
        }
    }

    #[test]
    fn any_non_zero_byte_is_true() {
        let tensor = Tensor::from_bytes(DType::Bool, vec![3], vec![0, 1, 255].into()).unwrap();
        assert_eq!(tensor.bytes()[..], [0, 1, 1]);
    }

    #[test]
    fn an_overflowing_shape_is_refused_even_if_it_is_empty() {
        for shape in [vec![usize::MAX, 2], vec![1 << 40, 0, 1 << 40]] {
            let error = Tensor::from_bytes(DType::U8, shape.clone(), Bytes::new()).unwrap_err();
            assert_eq!(error, TensorError::Overflow(shape));
        }
    }

    #[test]
    fn a_wrong_byte_length_names_both_lengths() {
        let error = Tensor::from_bytes(DType::F32, vec![2, 3], vec![0; 20].into()).unwrap_err();
        assert_eq!(
            error.to_string(),
            "has 20 bytes, but float32[2, 3] takes 24"
        );
    }

    #[test]
    fn permuting_moves_elements() {
        let tensor = Tensor::from_vec(vec![2, 3], vec![0i32, 1, 2, 3, 4, 5]);
        let expected = Tensor::from_vec(vec![3, 2], vec![0i32, 3, 1, 4, 2, 5]);
        assert_eq!(tensor.permuted(&[1, 0]), expected);
    }
}
