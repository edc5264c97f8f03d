//! Between what a blob stores for a value and the reals that it stands for.

use pteron_aten::fragments::{dequantize_along, widen};
use pteron_graph::{Builder, Error, Quantizer, Result, Value, WeightFormat};
use pteron_tensor::DType;

use crate::format::xnnpack::{BlobValue, Encoding};

pub(super) fn decode(g: &mut Builder, stored: Value, value: &BlobValue) -> Result<Value> {
    match value.encoding {
        Encoding::Plain => widen(g, stored),
        Encoding::Affine(affine) => g.dequantize(stored, affine),
        Encoding::Dynamic { row_rank } => {
            g.quantize_dynamic(stored, g.rank(stored).saturating_sub(row_rank))
        }
        Encoding::Channels { axis, ref scales } => {
            let scales = g.constant(scales.clone())?;
            dequantize_along(g, stored, scales, None, axis)
        }
        Encoding::Nibbles { width, ref scales } => {
            let scales = g.constant(scales.clone())?;
            g.dequantize_rows(WeightFormat::Int4, stored, scales, width)
        }
    }
}

/// A dynamically quantized value is kept as floats, and rounded where it is read.
pub(super) fn encode(g: &mut Builder, real: Value, value: &BlobValue) -> Result<Value> {
    match value.encoding {
        Encoding::Plain | Encoding::Dynamic { .. } => g.cast(real, value.dtype),
        Encoding::Affine(affine) => {
            let (least, greatest) = match value.dtype {
                DType::I8 => (i8::MIN.into(), i8::MAX.into()),
                DType::U8 => (u8::MIN.into(), u8::MAX.into()),
                _ => (i32::MIN, i32::MAX),
            };
            let quantizer = Quantizer {
                affine,
                least,
                greatest,
            };
            g.quantize(real, quantizer, value.dtype)
        }
        Encoding::Channels { .. } | Encoding::Nibbles { .. } => Err(Error::unsupported(
            "only weights can have a scale for each channel",
        )),
    }
}
