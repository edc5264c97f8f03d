//! Reads a strided view in row-major order.

/// The longest line that is not worth a loop of its own.
const SHORT: usize = 8;

/// A view's axes, with those merged that step through memory as one.
#[derive(Clone, Debug)]
pub(crate) struct Walk {
    /// Size and stride, innermost first. There is always one.
    axes: Vec<(usize, usize)>,
}

impl Walk {
    pub(crate) fn new(shape: &[usize], strides: &[usize]) -> Self {
        let mut axes: Vec<(usize, usize)> = Vec::new();
        for (&size, &stride) in shape.iter().zip(strides).rev().filter(|axis| *axis.0 != 1) {
            match axes.last_mut() {
                Some(inner) if inner.0.checked_mul(inner.1) == Some(stride) => inner.0 *= size,
                _ => axes.push((size, stride)),
            }
        }
        if axes.is_empty() {
            axes.push((1, 1));
        }
        Self { axes }
    }

    pub(crate) fn is_dense(&self) -> bool {
        matches!(self.axes[..], [(_, 1)])
    }

    /// For a view that is rows of neighbouring elements: their length, and the stride between them.
    pub(crate) fn as_rows(&self) -> Option<(usize, usize)> {
        match self.axes[..] {
            [(width, 1)] => Some((width, width)),
            [(_, pitch)] => Some((1, pitch)),
            [(width, 1), (_, pitch)] => Some((width, pitch)),
            _ => None,
        }
    }

    /// Where the element at a row-major position is.
    #[inline]
    pub(crate) fn offset(&self, mut position: usize) -> usize {
        let mut offset = 0;
        for &(size, stride) in &self.axes {
            if position < size {
                return offset + position * stride;
            }
            offset += position % size * stride;
            position /= size;
        }
        offset
    }

    /// Fills `into` with the elements from the row-major position `start` on.
    pub(crate) fn read<T: Copy>(&self, from: &[T], mut start: usize, mut into: &mut [T]) {
        let (width, stride) = self.axes[0];
        let (height, pitch) = self.axes.get(1).copied().unwrap_or((1, 0));
        while !into.is_empty() {
            if into.len() >= width && start.is_multiple_of(width) {
                let lines = (into.len() / width).min(height - start / width % height);
                let (block, rest) = into.split_at_mut(lines * width);
                let from = &from[self.offset(start)..];
                if width <= SHORT {
                    // A column at a time, as when channels move to the last axis.
                    for column in 0..width {
                        for (index, line) in block.chunks_exact_mut(width).enumerate() {
                            line[column] = from[index * pitch + column * stride];
                        }
                    }
                } else {
                    for (index, line) in block.chunks_exact_mut(width).enumerate() {
                        read_line(&from[index * pitch..], stride, line);
                    }
                }
                (start, into) = (start + lines * width, rest);
                continue;
            }

            let length = into.len().min(width - start % width);
            let (line, rest) = into.split_at_mut(length);
            read_line(&from[self.offset(start)..], stride, line);
            (start, into) = (start + length, rest);
        }
    }
}

#[inline]
fn read_line<T: Copy>(from: &[T], stride: usize, line: &mut [T]) {
    match stride {
        0 => line.fill(from[0]),
        1 => line.copy_from_slice(&from[..line.len()]),
        _ => (line.iter_mut().enumerate()).for_each(|(i, x)| *x = from[i * stride]),
    }
}

/// Evaluates `$body` with `$T` as an unsigned integer of `$dtype`'s size, for code that only moves elements.
macro_rules! with_word {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_word!(@arms $dtype.size(), $T, $body, 1 u8, 2 u16, 4 u32, _ u64)
    };
    (@arms $size:expr, $T:ident, $body:expr, $($bytes:tt $ty:ty),*) => {
        match $size {
            $($bytes => {
                type $T = $ty;
                $body
            })*
        }
    };
}

pub(crate) use with_word;
