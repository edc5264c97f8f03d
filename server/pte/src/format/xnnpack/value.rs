//! A blob's tensors: their types, their constant data and how they are quantized.

use pteron_graph::{Affine, Error, Result, WeightFormat};
use pteron_tensor::{DType, Tensor, bf16, element_count};

use super::{damaged, sizes};
use crate::format::container;
use crate::format::flatbuffer::{Field, Table, item};
use crate::format::weights::Weights;

const PER_CHANNEL: u8 = 1;
const PER_TENSOR: u8 = 2;
const PER_TOKEN: u8 = 3;
const PER_GROUP: u8 = 4;

pub(crate) struct BlobValue {
    /// The type of what is stored.
    pub(crate) dtype: DType,
    pub(crate) encoding: Encoding,
    pub(crate) constant: Option<Tensor>,
}

/// How what is stored stands for reals.
pub(crate) enum Encoding {
    Plain,
    Affine(Affine),
    /// Floats that are quantized in each call. The last axes make one row.
    Dynamic {
        row_rank: usize,
    },
    /// Symmetric integers, with a scale for each position along an axis.
    Channels {
        axis: usize,
        scales: Tensor,
    },
    /// Rows of `width` [`WeightFormat::Int4`] weights, with scales `[rows, groups]`.
    Nibbles {
        width: usize,
        scales: Tensor,
    },
}

/// Where a constant's bytes are.
pub(super) enum Source<'a> {
    Bytes(&'a [u8]),
    Named(&'a str),
}

impl<'a> Source<'a> {
    pub(super) fn read(entry: Table<'a>, data: &'a [u8]) -> Result<Self> {
        match entry.name(2)? {
            "" => container::part(data, entry.get(0)?, entry.get(1)?)
                .map(Self::Bytes)
                .ok_or_else(|| damaged("has a constant outside its data")),
            name => Ok(Self::Named(name)),
        }
    }
}

impl BlobValue {
    pub(super) fn read(
        tensor: Table<'_>,
        parameters: Option<(u8, Table<'_>)>,
        sources: &[Source<'_>],
        weights: &mut Weights<'_>,
    ) -> Result<Self> {
        let mut constants = Constants { sources, weights };
        let mut shape = sizes(tensor, 2)?;

        let (dtype, encoding) = match (tensor.get::<i16>(0)?, parameters) {
            (1 | 13, None) => (DType::F32, Encoding::Plain),
            (2, None) => (DType::F16, Encoding::Plain),
            (12, None) => (DType::I32, Encoding::Plain),
            (14, None) => (DType::BF16, Encoding::Plain),
            (3, Some((PER_TENSOR, table))) => (DType::I8, affine(table)?),
            (4, Some((PER_TENSOR, table))) => (DType::U8, affine(table)?),
            (5, Some((PER_TENSOR, table))) => (DType::I32, affine(table)?),
            (6, Some((PER_CHANNEL, table))) => (DType::I8, constants.channels(table, &shape)?),
            (7, Some((PER_CHANNEL, table))) => (DType::I32, constants.channels(table, &shape)?),
            (8, Some((kind @ PER_CHANNEL, table))) | (10, Some((kind @ PER_GROUP, table))) => {
                let encoding = constants.nibbles(kind, table, &shape)?;
                shape[1] = WeightFormat::Int4.row_size(shape[1]);
                (DType::U8, encoding)
            }
            (9 | 11, Some((PER_TOKEN, table))) => {
                let row_rank = table.get::<u32>(0)? as usize;
                (DType::F32, Encoding::Dynamic { row_rank })
            }
            _ => return Err(damaged("has a value of an unknown type")),
        };

        Ok(Self {
            dtype,
            encoding,
            constant: constants.get(tensor.get(3)?, dtype, &shape)?,
        })
    }
}

fn affine(table: Table<'_>) -> Result<Encoding> {
    let (scale, zero_point) = (table.get::<f32>(0)?, table.get(1)?);
    if !scale.is_normal() || scale < 0.0 {
        return Err(damaged("has a scale that is not a positive number"));
    }
    Ok(Encoding::Affine(Affine { scale, zero_point }))
}

struct Constants<'a, 'file> {
    sources: &'a [Source<'a>],
    weights: &'a mut Weights<'file>,
}

impl Constants<'_, '_> {
    /// Position 0 stands for no constant.
    fn get(&mut self, position: u32, dtype: DType, shape: &[usize]) -> Result<Option<Tensor>> {
        if position == 0 {
            return Ok(None);
        }
        element_count(shape).ok_or_else(|| damaged("has a shape that overflows"))?;
        Ok(Some(
            match item(self.sources, position, "XNNPACK constant")? {
                Source::Bytes(bytes) => self.weights.copy(bytes, dtype, shape)?,
                Source::Named(name) => self.weights.named(name, dtype, shape)?,
            },
        ))
    }

    fn channels(&mut self, table: Table<'_>, shape: &[usize]) -> Result<Encoding> {
        let axis = table.get::<u32>(1)? as usize;
        let count = *item(shape, axis as i64, "a quantized tensor's axis")?;
        let scales = self.channel_scales(table, &[count])?;
        Ok(Encoding::Channels { axis, scales })
    }

    fn nibbles(&mut self, kind: u8, table: Table<'_>, shape: &[usize]) -> Result<Encoding> {
        let (&[rows, width], 0) = (shape, table.get::<u32>(1)?) else {
            return Err(Error::unsupported(
                "4-bit XNNPACK weights must be a matrix with a row for each output",
            ));
        };
        let scales = match kind {
            PER_CHANNEL => self.channel_scales(table, &[rows, 1])?,
            _ => {
                let groups = width.checked_div(table.get::<u32>(2)? as usize);
                let groups = groups.ok_or_else(|| damaged("has empty groups of weights"))?;
                self.group_scales(table, &[rows, groups])?
            }
        };
        Ok(Encoding::Nibbles { width, scales })
    }

    fn channel_scales(&mut self, table: Table<'_>, shape: &[usize]) -> Result<Tensor> {
        match self.get(table.get(2)?, DType::F32, shape)? {
            Some(scales) => Ok(scales),
            None => listed(table, 0, shape, |scale: f32| scale),
        }
    }

    /// XNNPACK rounds them to `BF16`, however they are stored.
    fn group_scales(&mut self, table: Table<'_>, shape: &[usize]) -> Result<Tensor> {
        match self.get(table.get(4)?, DType::BF16, shape)? {
            Some(scales) => Ok(scales),
            None if table.has(3) => listed(table, 3, shape, bf16::from_bits),
            None => listed(table, 0, shape, bf16::from_f32),
        }
    }
}

/// Scales in the flatbuffer itself, where older releases keep them.
fn listed<T: bytemuck::Pod, U: pteron_tensor::Element>(
    table: Table<'_>,
    field: Field,
    shape: &[usize],
    convert: impl Fn(T) -> U,
) -> Result<Tensor> {
    let scales = table.numbers(field, |scale| Ok(convert(scale)))?;
    if element_count(shape) != Some(scales.len()) {
        return Err(damaged("has the wrong number of scales"));
    }
    Ok(Tensor::from_vec(shape.to_vec(), scales))
}
