//! Kernels on quantized tensors, and on weights that stay narrower than `f32`.
//!
//! Integer sums are exact. They become floats before any scale is applied.

mod conv;
mod convert;
mod depthwise;
mod finish;
mod floats;
mod matrix;
mod nibbles;
mod panels;
mod patches;
mod pool;
mod product;
mod quads;
#[cfg(test)]
mod tests;
mod winograd;

pub use conv::QuantizedConv;
pub use convert::{dequantize, dequantize_rows, quantize, round_rows};
pub use matrix::{MatrixSpec, NarrowMatrix};
pub use nibbles::NibbleMatrix;
pub use panels::Format;
pub use pool::max_pool;

/// `real = (q - zero_point) * scale`
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affine {
    pub scale: f32,
    pub zero_point: i8,
}

/// Multiplies by the scale's reciprocal, rounds to even, adds the zero point and clamps. NaN counts
/// as zero. The scale must be positive, and `least` at most `greatest`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantizer {
    pub affine: Affine,
    pub least: i8,
    pub greatest: i8,
}

/// The left operand of an integer contraction.
#[derive(Clone, Copy, Debug)]
pub enum Input<'a> {
    Static(&'a [i8], Affine),
    /// Each row or image is first rounded as by [`round_rows`].
    Dynamic(&'a [f32]),
}

/// Where a contraction leaves its dense result, after the epilogue.
#[derive(Debug)]
pub enum Output<'a> {
    Float(&'a mut [f32]),
    Quantized(&'a mut [i8], Quantizer),
}

impl Input<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Static(data, _) => data.len(),
            Self::Dynamic(data) => data.len(),
        }
    }
}

impl Output<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Float(data) => data.len(),
            Self::Quantized(data, _) => data.len(),
        }
    }
}
