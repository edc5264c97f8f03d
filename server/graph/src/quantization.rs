//! How integers stand for reals.

use std::hash::{Hash, Hasher};

/// `real = (q - zero_point) * scale`, for a whole tensor.
#[derive(Clone, Copy, Debug)]
pub struct Affine {
    pub scale: f32,
    pub zero_point: i32,
}

impl Affine {
    #[inline]
    pub fn dequantize(self, q: i64) -> f32 {
        q.wrapping_sub(self.zero_point.into()) as f32 * self.scale
    }
}

impl PartialEq for Affine {
    fn eq(&self, other: &Self) -> bool {
        (self.scale.to_bits(), self.zero_point) == (other.scale.to_bits(), other.zero_point)
    }
}

impl Eq for Affine {}

impl Hash for Affine {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.scale.to_bits(), self.zero_point).hash(state);
    }
}

/// Rounds a real to the nearest integer of an [`Affine`] that lies in a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantizer {
    pub affine: Affine,
    pub least: i32,
    pub greatest: i32,
}

impl Quantizer {
    /// Whether the range and the zero point lie within `I8`, and the scale is an ordinary one.
    pub fn fits_int8(self) -> bool {
        let limits = [self.least, self.affine.zero_point, self.greatest];
        (limits.iter().all(|&limit| i8::try_from(limit).is_ok()) && self.least <= self.greatest)
            && (1e-30..1e30).contains(&self.affine.scale)
    }

    /// It multiplies by the scale's reciprocal, as PyTorch and XNNPACK do. NaN gives the zero point.
    #[inline]
    pub fn quantize(self, x: f32) -> i64 {
        let steps = (x * self.affine.scale.recip()).round_ties_even() as i64;
        let q = steps.saturating_add(self.affine.zero_point.into());
        q.max(self.least.into()).min(self.greatest.into())
    }
}

/// How symmetric weights are stored along a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// `I8`.
    Int8,
    /// Two to a `U8`, the low nibble first, each stored plus 8. A row starts on a new byte.
    Int4,
}

impl WeightFormat {
    /// The bytes of a row of `count` weights.
    pub fn row_size(self, count: usize) -> usize {
        match self {
            Self::Int8 => count,
            Self::Int4 => count.div_ceil(2),
        }
    }
}

/// The left operand of a quantized contraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activations {
    /// `I8` that stands for reals.
    Static(Affine),
    /// `F32`, after [`Op::QuantizeDynamic`](crate::Op::QuantizeDynamic) of each row or image.
    Dynamic,
    /// `F32` as it is.
    Float,
}
