//! An inference reply as JSON, with any binary tensors after it.

use std::collections::HashMap;
use std::convert::Infallible;

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream;
use pteron_pool::Result;
use pteron_proto::inference::ModelInferResponse;
use pteron_proto::inference::infer_parameter::ParameterChoice::StringParam;
use pteron_proto::inference::model_infer_response::InferOutputTensor;
use pteron_tensor::Tensor;
use serde::ser::Error as _;
use serde::{Serialize, Serializer};

use crate::access::Caller;
use crate::draft::Draft;
use crate::message_limit::MessageLimit;
use crate::v2::{Number, dtype};
use crate::wire::off_thread;

pub(crate) const JSON_LENGTH: HeaderName =
    HeaderName::from_static("inference-header-content-length");

/// Which outputs are to be binary.
#[derive(Default)]
pub(super) struct Forms {
    pub(super) is_binary: bool,
    pub(super) exceptions: HashMap<String, bool>,
}

impl Forms {
    fn is_binary(&self, output: &InferOutputTensor) -> bool {
        *self.exceptions.get(&output.name).unwrap_or(&self.is_binary)
    }
}

#[derive(Serialize)]
struct Reply<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    id: &'a str,
    parameters: HashMap<&'a str, &'a str>,
    outputs: Vec<Output<'a>>,
}

#[derive(Serialize)]
struct Output<'a> {
    name: &'a str,
    datatype: &'a str,
    shape: &'a [i64],
    #[serde(flatten)]
    contents: Contents<'a>,
}

#[derive(Serialize)]
enum Contents<'a> {
    #[serde(rename = "parameters")]
    Binary { binary_data_size: usize },
    #[serde(rename = "data")]
    Json(Elements<'a>),
}

/// A datatype and raw data, as one flat list.
struct Elements<'a>(&'a str, &'a Bytes);

impl Serialize for Elements<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Self(datatype, data) = *self;
        let Some(dtype) = dtype(datatype) else {
            return to.collect_seq(strings(data));
        };
        let flat = Tensor::from_bytes(dtype, vec![data.len() / dtype.size()], data.clone());
        let flat = flat.map_err(S::Error::custom)?;
        to.collect_seq(flat.scalars().map(|scalar| Number(scalar, dtype)))
    }
}

fn strings(mut data: &[u8]) -> impl Iterator<Item = impl Serialize> {
    std::iter::from_fn(move || {
        let (length, rest) = data.split_first_chunk()?;
        let text;
        (text, data) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        Some(String::from_utf8_lossy(text))
    })
}

pub(super) async fn write(
    caller: &Caller,
    response: ModelInferResponse,
    forms: Forms,
    limit: MessageLimit,
) -> Result<Response> {
    let outputs = response.outputs.iter().zip(&response.raw_output_contents);
    let (binary, text): (Vec<_>, Vec<_>) = outputs.partition(|(output, _)| forms.is_binary(output));
    let binary: Vec<_> = binary.into_iter().map(|(_, data)| data.clone()).collect();
    let binary_size: usize = binary.iter().map(Bytes::len).sum();
    let work = text.iter().map(|(_, data)| data.len()).sum();

    let mut draft = Draft::new(caller, limit, binary_size);
    let json = off_thread(work, move || {
        draft.push_json(&describe(&response, &forms))?;
        Ok(draft.finish())
    });
    let json = json.await?;

    if binary.is_empty() {
        return Ok(([(CONTENT_TYPE, "application/json")], json).into_response());
    }
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (CONTENT_LENGTH, (json.len() + binary_size).to_string()),
        (JSON_LENGTH, json.len().to_string()),
    ];
    let chunks = [json].into_iter().chain(binary).map(Ok::<_, Infallible>);
    Ok((headers, Body::from_stream(stream::iter(chunks))).into_response())
}

fn describe<'a>(response: &'a ModelInferResponse, forms: &Forms) -> Reply<'a> {
    let output = |(output, data): (&'a InferOutputTensor, &'a Bytes)| Output {
        name: &output.name,
        datatype: &output.datatype,
        shape: &output.shape,
        contents: match forms.is_binary(output) {
            true => Contents::Binary {
                binary_data_size: data.len(),
            },
            false => Contents::Json(Elements(&output.datatype, data)),
        },
    };
    let outputs = response.outputs.iter().zip(&response.raw_output_contents);
    let parameters =
        response
            .parameters
            .iter()
            .filter_map(|(key, value)| match &value.parameter_choice {
                Some(StringParam(text)) => Some((key.as_str(), text.as_str())),
                _ => None,
            });
    Reply {
        model_name: &response.model_name,
        model_version: &response.model_version,
        id: &response.id,
        parameters: parameters.collect(),
        outputs: outputs.map(output).collect(),
    }
}
