//! The two unary RPCs that carry tensors. They pass the router and tonic's codec by, since those
//! copy a tensor twice each way and cost a small call more than its model does.

use std::mem;
use std::sync::Arc;

use axum::http::request::Parts;
use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, message};
use pteron_pool::Error;
use pteron_proto::inference::ModelInferResponse;
use pteron_proto::inference::grpc_inference_service_server::GrpcInferenceService;
use pteron_proto::v1::model_service_server::ModelService;
use pteron_proto::v1::{ExecuteResponse, e_value::Value};
use tonic::metadata::MetadataMap;
use tonic::{Request, Status};

use crate::Shared;
use crate::native::Native;
use crate::rope::{Rope, RopeWriter};
use crate::status::to_status;
use crate::v2::V2;

// Field numbers.
const RAW_OUTPUT_CONTENTS: u32 = 6;
const OUTPUTS: u32 = 1;
const TENSOR_VALUE: u32 = 2;
const DATA: u32 = 4;

#[derive(Clone, Copy)]
pub(crate) enum TensorRpc {
    ModelInfer,
    Execute,
}

impl TensorRpc {
    pub(crate) fn at(path: &str) -> Option<Self> {
        match path {
            "/inference.GRPCInferenceService/ModelInfer" => Some(Self::ModelInfer),
            "/pteron.v1.ModelService/Execute" => Some(Self::Execute),
            _ => None,
        }
    }

    /// The reply's message, behind its prefix.
    pub(crate) async fn serve(
        self,
        shared: Arc<Shared>,
        head: Parts,
        message: Bytes,
    ) -> Result<Rope, Status> {
        Ok(match self {
            Self::ModelInfer => {
                let reply = V2(shared).model_infer(decode(head, message)?).await?;
                encode_v2(reply.into_inner())
            }
            Self::Execute => {
                let reply = Native(shared).execute(decode(head, message)?).await?;
                encode_native(reply.into_inner())
            }
        })
    }
}

fn decode<M: Message + Default>(head: Parts, message: Bytes) -> Result<Request<M>, Status> {
    let message =
        M::decode(message).map_err(|error| to_status(Error::invalid(error.to_string())))?;
    let metadata = MetadataMap::from_headers(head.headers);
    Ok(Request::from_parts(metadata, head.extensions, message))
}

fn encode_v2(mut reply: ModelInferResponse) -> Rope {
    let mut out = begin(&reply);
    let contents = mem::take(&mut reply.raw_output_contents);
    reply.encode_raw(&mut out.tail);
    for data in contents {
        begin_field(&mut out, RAW_OUTPUT_CONTENTS, data.len());
        out.share(data);
    }
    out.finish()
}

fn encode_native(mut reply: ExecuteResponse) -> Rope {
    let mut out = begin(&reply);
    for mut output in mem::take(&mut reply.outputs) {
        let length = output.encoded_len();
        match &mut output.value {
            Some(Value::TensorValue(tensor)) if !tensor.data.is_empty() => {
                begin_field(&mut out, OUTPUTS, length);
                begin_field(&mut out, TENSOR_VALUE, tensor.encoded_len());
                let data = mem::take(&mut tensor.data);
                tensor.encode_raw(&mut out.tail);
                begin_field(&mut out, DATA, data.len());
                out.share(data);
            }
            _ => message::encode(OUTPUTS, &output, &mut out.tail),
        }
    }
    reply.encode_raw(&mut out.tail);
    out.finish()
}

/// The reply has been held to the message limit, which is under 4 GiB.
fn begin(reply: &impl Message) -> RopeWriter {
    let length = reply.encoded_len();
    let [a, b, c, d] = (length as u32).to_be_bytes();
    let prefix = [0, a, b, c, d];
    let mut out = RopeWriter::new(prefix.len() + length);
    out.tail.extend(prefix);
    out
}

fn begin_field(out: &mut RopeWriter, number: u32, length: usize) {
    encode_key(number, WireType::LengthDelimited, &mut out.tail);
    encode_varint(length as u64, &mut out.tail);
}

#[cfg(test)]
mod tests {
    use bytes::Buf;
    use pteron_proto::v1::{EValue, Tensor};

    use super::*;

    fn contents() -> [Bytes; 4] {
        [3, 100_000, 0, 200].map(|length| (0..length).map(|n| n as u8).collect())
    }

    fn read<M: Message + Default>(mut rope: Rope) -> M {
        assert_eq!(rope.get_u8(), 0);
        assert_eq!(rope.get_u32() as usize, rope.remaining());
        M::decode(rope).unwrap()
    }

    #[test]
    fn replies_decode_to_what_they_were() {
        let v2 = ModelInferResponse {
            model_name: "m".into(),
            raw_output_contents: contents().into(),
            ..Default::default()
        };
        assert_eq!(read::<ModelInferResponse>(encode_v2(v2.clone())), v2);

        let tensor = |data: Bytes| {
            Value::TensorValue(Tensor {
                shape: vec![data.len() as i64],
                data,
                ..Default::default()
            })
        };
        let values = contents()
            .into_iter()
            .map(tensor)
            .chain([Value::IntValue(7)]);
        let native = ExecuteResponse {
            outputs: values.map(Some).map(|value| EValue { value }).collect(),
            device: "cpu".into(),
            ..Default::default()
        };
        assert_eq!(
            read::<ExecuteResponse>(encode_native(native.clone())),
            native
        );
    }
}
