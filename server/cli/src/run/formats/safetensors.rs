use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use pteron_pool::Quoted;
use pteron_tensor::{DType, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::Given;

fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}

pub(super) fn read(file: &Bytes) -> Result<Vec<(String, Given)>> {
    let read = |(name, view): (&str, TensorView)| {
        let (quoted, stored) = (Quoted(name), view.dtype());
        let dtype = DType::ALL
            .into_iter()
            .find(|&dtype| stored_as(dtype) == stored);
        let dtype = dtype.with_context(|| format!("{quoted} is {stored}, which no model takes"))?;

        let tensor = Tensor::from_bytes(dtype, view.shape().into(), file.slice_ref(view.data()));
        let tensor = tensor.map_err(|error| anyhow!("{quoted} {error}"))?;
        Ok((name.to_owned(), Given::Tensor(tensor)))
    };
    let tensors = SafeTensors::deserialize(file).context("it is not a .safetensors file")?;
    tensors.iter().map(read).collect()
}

pub(super) fn write(tensors: &[(&str, Tensor)]) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        let dtype = stored_as(tensor.dtype());
        views.push((
            name,
            TensorView::new(dtype, tensor.shape().into(), tensor.bytes())?,
        ));
    }
    Ok(safetensors::serialize(views, None)?)
}
