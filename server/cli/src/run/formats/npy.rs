use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use npyz::{NpyHeader, Order, WriteOptions, WriterBuilder};
use pteron_tensor::{DType, Tensor};

/// NumPy's code for a dtype, without the byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::BF16 => return None,
        DType::Bool => 'b',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_unsigned() => 'u',
        _ => 'i',
    };
    Some(format!("{kind}{}", dtype.size()))
}

pub(super) fn read(file: Bytes) -> Result<Tensor> {
    let mut rest = &file[..];
    let header = NpyHeader::from_reader(&mut rest).context("it is not a .npy file")?;
    let mut data = file.slice(file.len() - rest.len()..);

    let descr = match header.dtype() {
        npyz::DType::Plain(plain) => plain.to_string(),
        _ => "a record".into(),
    };
    let (byte_order, wanted) = descr.split_at(1);
    let dtype = DType::ALL
        .into_iter()
        .find(|&dtype| code(dtype).as_deref() == Some(wanted));
    let dtype =
        dtype.with_context(|| format!("it holds {descr}, and not bools, integers or floats"))?;
    if byte_order == ">" {
        let elements = data.chunks(dtype.size());
        data = elements
            .flat_map(|bytes| bytes.iter().rev().copied())
            .collect();
    }

    let mut shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    let tensor = Tensor::from_bytes(dtype, shape.clone(), data).map_err(|e| anyhow!("it {e}"))?;
    if header.order() == Order::C {
        return Ok(tensor);
    }
    shape.reverse();
    let reversed: Vec<_> = (0..shape.len()).rev().collect();
    Ok(tensor.reshaped(shape).permuted(&reversed))
}

pub(super) fn write(tensor: &Tensor) -> Result<Vec<u8>> {
    let code = code(tensor.dtype()).context(".npy has no bfloat16; use .safetensors")?;
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as u64).collect();

    let mut file = WriteOptions::new_header_only()
        .dtype(npyz::DType::Plain(format!("<{code}").parse()?))
        .shape(&shape)
        .writer(Vec::new())
        .write_header_only()?;
    file.extend_from_slice(tensor.bytes());
    Ok(file)
}
