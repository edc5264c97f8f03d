//! A method's values and signature as v2 tensors. A scalar has rank 0, and None is left out.

use bytes::Bytes;
use pteron_graph::{Axis, ValueMeta};
use pteron_pool::{Method, Port, Result};
use pteron_proto::inference::ModelInferRequest;
use pteron_proto::inference::model_infer_response::InferOutputTensor;
use pteron_proto::inference::model_metadata_response::TensorMetadata;
use pteron_tensor::{DType, EValue, Tensor};

use super::{BYTES, datatype, find_port, parameters};
use crate::wire::{bad_input, write_shape};

/// For each output of a method, the name to send it under, if it is wanted.
pub(super) struct Wanted(Vec<Option<String>>);

pub(super) fn travels(port: &Port) -> bool {
    !matches!(port.meta, ValueMeta::Fixed(EValue::None))
}

pub(super) fn select(method: &Method, request: &ModelInferRequest) -> Result<Wanted> {
    if request.outputs.is_empty() {
        // A client that passes the aliases over was written without them, so it gets none back.
        let passed_over = |port: &Port| {
            port.alias.is_some() && request.inputs.iter().any(|input| input.name == port.name)
        };
        let by_position = method.inputs.iter().any(passed_over);
        let name = |port: &Port| match by_position {
            true => Some(port.name.clone()),
            false => Some(port.shown_name().into()),
        };
        return Ok(Wanted(method.outputs.iter().map(name).collect()));
    }

    let mut names = vec![None; method.outputs.len()];
    for output in &request.outputs {
        let position = find_port(&method.outputs, "output", &output.name)?;
        parameters::refuse_any(&output.name, &output.parameters)?;
        if names[position].replace(output.name.clone()).is_some() {
            return Err(bad_input(&output.name, "is requested twice"));
        }
    }
    Ok(Wanted(names))
}

pub(super) fn write(wanted: Wanted, values: Vec<EValue>) -> (Vec<InferOutputTensor>, Vec<Bytes>) {
    let write = |(name, value): (Option<String>, EValue)| {
        let (name, (datatype, shape, data)) = (name?, encode(value)?);
        let tensor = InferOutputTensor {
            name,
            datatype: datatype.into(),
            shape,
            ..Default::default()
        };
        Some((tensor, data))
    };
    wanted.0.into_iter().zip(values).filter_map(write).unzip()
}

fn encode(value: EValue) -> Option<(&'static str, Vec<i64>, Bytes)> {
    let tensor = match value {
        EValue::None => return None,
        EValue::String(text) => {
            let data = [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
            return Some((BYTES, Vec::new(), data.into()));
        }
        EValue::Bool(x) => Tensor::scalar(DType::Bool, x),
        EValue::Int(x) => Tensor::scalar(DType::I64, x),
        EValue::Double(x) => Tensor::scalar(DType::F64, x),
        EValue::Tensor(tensor) => tensor,
    };
    let (dtype, shape) = (tensor.dtype(), write_shape(tensor.shape()));
    Some((datatype(dtype), shape, tensor.into_bytes()))
}

pub(super) fn describe(port: &Port) -> Option<TensorMetadata> {
    let size = |axis: &Axis| match *axis {
        Axis::Fixed(size) => size as i64,
        Axis::UpTo(_) => -1,
    };
    let (datatype, shape) = match &port.meta {
        ValueMeta::Tensor(tensor) => (
            datatype(tensor.dtype),
            tensor.axes.iter().map(size).collect(),
        ),
        ValueMeta::Scalar(dtype) => (datatype(*dtype), Vec::new()),
        ValueMeta::Fixed(value) => encode(value.clone()).map(|(name, shape, _)| (name, shape))?,
    };
    Some(TensorMetadata {
        name: port.shown_name().into(),
        datatype: datatype.into(),
        shape,
    })
}
