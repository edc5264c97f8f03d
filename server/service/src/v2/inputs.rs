//! Named v2 tensors to a method's inputs.

use std::fmt::Display;

use bytes::Bytes;
use pteron_graph::{Axis, ValueMeta};
use pteron_pool::{Error, Method, Port, Quoted, Result};
use pteron_proto::inference::InferTensorContents;
use pteron_proto::inference::model_infer_request::InferInputTensor;
use pteron_tensor::{DType, EValue, Element, Tensor};

use super::outputs::{describe, travels};
use super::{BYTES, datatype, dtype, find_port, json, parameters};
use crate::access::Caller;
use crate::message_limit::MessageLimit;
use crate::wire::{bad_input, off_thread, read_shape, read_tensor};

/// An input's elements, where they travel apart from its description.
pub(crate) enum Data {
    Raw(Bytes),
    /// The text of a JSON value.
    Json(Bytes),
}

/// Describes `data` as the only input of `method`.
pub(super) fn describe_bare(method: &Method, data: &Bytes) -> Result<InferInputTensor> {
    let needs = |what| Error::invalid(format!("a request with no JSON needs a method {what}"));
    let ports: Vec<_> = method.inputs.iter().filter(|port| travels(port)).collect();
    let [
        port @ Port {
            meta: ValueMeta::Tensor(tensor),
            ..
        },
    ] = ports[..]
    else {
        return Err(needs("whose only input is a tensor"));
    };

    let fixed = tensor.axes.iter().filter_map(|axis| match axis {
        Axis::Fixed(size) => Some(*size),
        Axis::UpTo(_) => None,
    });
    if fixed.clone().count() + 1 < tensor.axes.len() {
        return Err(needs("whose input has one dynamic axis at most"));
    }
    let step = fixed.product::<usize>() * tensor.dtype.size();
    let size = |axis: &Axis| match *axis {
        Axis::Fixed(size) => size as i64,
        Axis::UpTo(_) => data.len().checked_div(step).unwrap_or(0) as i64,
    };
    Ok(InferInputTensor {
        name: port.shown_name().into(),
        datatype: datatype(tensor.dtype).into(),
        shape: tensor.axes.iter().map(size).collect(),
        ..Default::default()
    })
}

/// `raw` has an entry for each of `inputs`, or none if they hold their own contents.
pub(super) async fn read(
    caller: &Caller,
    method: &Method,
    inputs: Vec<InferInputTensor>,
    raw: Vec<Data>,
    limit: MessageLimit,
) -> Result<Vec<EValue>> {
    if !raw.is_empty() && raw.len() != inputs.len() {
        let (raw, inputs) = (raw.len(), inputs.len());
        return Err(Error::invalid(format!(
            "raw_input_contents needs one entry for each input, {inputs} in all, but it has {raw}"
        )));
    }

    let mut raw = raw.into_iter();
    let mut values = vec![None; method.inputs.len()];
    let mut total = 0usize;
    for input in inputs {
        let position = find_port(&method.inputs, "input", &input.name)?;
        if values[position].is_some() {
            return Err(bad_input(&input.name, "is given twice"));
        }
        let (port, data) = (&method.inputs[position], raw.next());
        let shape = check(port, &input)?;
        if let (Some(Data::Json(text)), Some(dtype)) = (&data, dtype(&input.datatype)) {
            // Two bytes of text can stand for eight, so the limit holds for what they become too.
            let count = shape.iter().product::<usize>().min(text.len());
            total = total.saturating_add(count * dtype.size());
            limit.check_decoded_request(total)?;
            caller.hold_to_the_end(count * dtype.size())?;
        }
        values[position] = Some(read_value(port, input, shape, data).await?);
    }

    let complete = |(port, value): (&Port, Option<EValue>)| match value {
        Some(value) => Ok(value),
        None if !travels(port) => Ok(EValue::None),
        None => {
            let problem = format!("is missing; it takes {}", expectation(port));
            Err(bad_input(port.shown_name(), problem))
        }
    };
    method.inputs.iter().zip(values).map(complete).collect()
}

fn expectation(port: &Port) -> String {
    let datatype = describe(port).unwrap_or_default().datatype;
    match &port.meta {
        ValueMeta::Tensor(tensor) => format!("{datatype}, as {tensor}"),
        ValueMeta::Fixed(value) => format!("{value}, as {datatype} with shape []"),
        ValueMeta::Scalar(_) => format!("{datatype} with shape []"),
    }
}

/// The input's shape, if its description suits the port.
fn check(port: &Port, input: &InferInputTensor) -> Result<Vec<usize>> {
    let name = &input.name;
    parameters::refuse_any(name, input.parameters.keys())?;
    let shape = read_shape(name, &input.shape)?;

    let suits = match &port.meta {
        ValueMeta::Tensor(tensor) => input.datatype == datatype(tensor.dtype),
        _ => input.datatype == describe(port).unwrap_or_default().datatype && shape.is_empty(),
    };
    if !suits {
        let (given, expected) = (Quoted(&input.datatype), expectation(port));
        let problem = format!("is {given} with shape {shape:?}, but it takes {expected}");
        return Err(bad_input(name, problem));
    }
    Ok(shape)
}

async fn read_value(
    port: &Port,
    input: InferInputTensor,
    shape: Vec<usize>,
    raw: Option<Data>,
) -> Result<EValue> {
    let (name, contents) = (&input.name, input.contents.unwrap_or_default());
    if raw.is_some() && typed_count(&contents) > 0 {
        return Err(bad_input(name, "has both raw and typed contents; send one"));
    }

    let Some(dtype) = dtype(&input.datatype) else {
        return read_string(name, contents, raw);
    };
    let tensor = match raw {
        Some(Data::Raw(data)) => read_tensor(name, dtype, shape, data)?,
        Some(Data::Json(text)) => {
            let read = off_thread(text.len(), move || {
                Ok(json::read_tensor(&text, dtype, shape))
            });
            read.await?.map_err(|problem| bad_input(name, problem))?
        }
        None => read_typed(name, dtype, shape, contents)?,
    };
    Ok(match dtype {
        _ if matches!(port.meta, ValueMeta::Tensor(_)) => tensor.into(),
        DType::Bool => EValue::Bool(tensor.get(0).to_bool()),
        DType::F64 => EValue::Double(tensor.get(0).to_f64()),
        _ => EValue::Int(tensor.get(0).to_i64()),
    })
}

fn typed_count(contents: &InferTensorContents) -> usize {
    contents.bool_contents.len()
        + contents.int_contents.len()
        + contents.int64_contents.len()
        + contents.uint_contents.len()
        + contents.uint64_contents.len()
        + contents.fp32_contents.len()
        + contents.fp64_contents.len()
        + contents.bytes_contents.len()
}

fn read_typed(
    name: &str,
    dtype: DType,
    shape: Vec<usize>,
    contents: InferTensorContents,
) -> Result<Tensor> {
    let given = typed_count(&contents);
    let (field, data) = match dtype {
        DType::Bool => ("bool_contents", pack::<_, u8>(contents.bool_contents)),
        DType::U8 => ("uint_contents", pack::<_, u8>(contents.uint_contents)),
        DType::U16 => ("uint_contents", pack::<_, u16>(contents.uint_contents)),
        DType::U32 => ("uint_contents", pack::<_, u32>(contents.uint_contents)),
        DType::U64 => ("uint64_contents", pack::<_, u64>(contents.uint64_contents)),
        DType::I8 => ("int_contents", pack::<_, i8>(contents.int_contents)),
        DType::I16 => ("int_contents", pack::<_, i16>(contents.int_contents)),
        DType::I32 => ("int_contents", pack::<_, i32>(contents.int_contents)),
        DType::I64 => ("int64_contents", pack::<_, i64>(contents.int64_contents)),
        DType::F32 => ("fp32_contents", pack::<_, f32>(contents.fp32_contents)),
        DType::F64 => ("fp64_contents", pack::<_, f64>(contents.fp64_contents)),
        DType::F16 | DType::BF16 => ("raw_input_contents", Ok(Bytes::new())),
    };
    let data =
        data.map_err(|value| bad_input(name, format!("holds {value}, which is no {dtype}")))?;

    let (found, expected) = (data.len() / dtype.size(), shape.iter().product::<usize>());
    if found != given {
        let problem = format!("is {}, whose elements belong in {field}", datatype(dtype));
        return Err(bad_input(name, problem));
    }
    if found != expected {
        let problem =
            format!("has {found} elements in {field}, but shape {shape:?} takes {expected}");
        return Err(bad_input(name, problem));
    }
    read_tensor(name, dtype, shape, data)
}

/// The values as the bytes of `T`s, or the first one that doesn't fit.
fn pack<V: Copy + Display, T: Element + TryFrom<V>>(values: Vec<V>) -> Result<Bytes, String> {
    let narrow = |value: V| T::try_from(value).map_err(|_| value.to_string());
    let elements: Vec<T> = values.into_iter().map(narrow).collect::<Result<_, _>>()?;
    Ok(Tensor::from_vec(vec![elements.len()], elements).into_bytes())
}

fn read_string(name: &str, contents: InferTensorContents, raw: Option<Data>) -> Result<EValue> {
    let utf8 = |bytes: &[u8]| String::from_utf8(bytes.into()).ok();
    let text = match (&raw, &contents.bytes_contents[..]) {
        (Some(Data::Raw(raw)), _) => (raw.split_first_chunk())
            .filter(|(length, text)| u32::from_le_bytes(**length) as usize == text.len())
            .and_then(|(_, text)| utf8(text)),
        (Some(Data::Json(text)), _) => json::read_string(text),
        (None, [text]) if typed_count(&contents) == 1 => utf8(text),
        (None, _) => None,
    };
    let problem = || bad_input(name, format!("must be one {BYTES} element in UTF-8"));
    Ok(EValue::String(text.ok_or_else(problem)?))
}
