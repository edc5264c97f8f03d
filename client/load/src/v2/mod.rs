//! Calls to any server of the Open Inference Protocol (KServe v2).
//!
//! A request is encoded once, and each call shares those bytes. Replies are read, but not decoded.

mod grpc;
mod rest;
mod workload;

use std::collections::BTreeMap;

use bytes::Bytes;
use http::HeaderMap;
use pteron_tensor::{DType, Tensor};
use pteron_transport::Endpoint;
use serde::{Deserialize, Serialize};

use self::grpc::Grpc;
use self::rest::Rest;
use crate::Failure;
use crate::wire::Payload;

pub use workload::{Share, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    /// With binary tensors if the server has that extension, and else as `HttpJson`.
    Http,
    HttpJson,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Model {
    pub name: String,
    /// Empty for the default.
    pub version: String,
}

/// An input, as the server's metadata describes it.
#[derive(Clone, Debug, Deserialize)]
pub struct Port {
    pub name: String,
    pub datatype: String,
    /// A dynamic axis is -1.
    pub shape: Vec<i64>,
}

impl Port {
    /// None for BYTES, and for what the protocol doesn't have.
    pub fn dtype(&self) -> Option<DType> {
        (DType::ALL.into_iter()).find(|&dtype| datatype(dtype) == self.datatype)
    }
}

fn datatype(dtype: DType) -> String {
    let name = dtype.name().replace("bfloat", "bf");
    name.replace("float", "fp").to_uppercase()
}

#[derive(Clone, Debug)]
pub enum Value {
    Tensor(Tensor),
    /// BYTES, with the same text in every element.
    Text {
        shape: Vec<usize>,
        text: String,
    },
}

impl Value {
    pub fn datatype(&self) -> String {
        match self {
            Self::Tensor(tensor) => datatype(tensor.dtype()),
            Self::Text { .. } => "BYTES".into(),
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Tensor(tensor) => tensor.shape(),
            Self::Text { shape, .. } => shape,
        }
    }

    fn raw(&self) -> Bytes {
        match self {
            Self::Tensor(tensor) => tensor.bytes().clone(),
            Self::Text { shape, text } => {
                let element = [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
                element.repeat(shape.iter().product()).into()
            }
        }
    }
}

/// One request's inputs, by name.
pub type Inputs = Vec<(String, Value)>;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Parameter {
    Bool(bool),
    Int(i64),
    Text(String),
}

pub type Parameters = BTreeMap<String, Parameter>;

/// A call's place in a sequence.
#[derive(Clone, Copy, Debug)]
struct Step {
    id: u32,
    start: bool,
    end: bool,
}

impl Step {
    fn parameters(self) -> Parameters {
        Parameters::from([
            ("sequence_id".into(), Parameter::Int(self.id.into())),
            ("sequence_start".into(), Parameter::Bool(self.start)),
            ("sequence_end".into(), Parameter::Bool(self.end)),
        ])
    }
}

/// Connections to a server.
pub struct Server(Wire);

enum Wire {
    Grpc(Grpc),
    Rest(Box<Rest>),
}

/// A request that can be sent any number of times.
enum Encoded {
    Grpc(Payload),
    Rest(rest::Encoded),
}

impl Server {
    /// Over gRPC it opens `connections` to each of the server's addresses. Over HTTP, where a
    /// connection carries one call at a time, it opens them as they are needed, and uses up to
    /// that many at once.
    pub async fn connect(
        endpoint: Endpoint,
        protocol: Protocol,
        connections: usize,
        headers: HeaderMap,
    ) -> Result<Self, Failure> {
        let binary = protocol == Protocol::Http;
        Ok(Self(match protocol {
            Protocol::Grpc => Wire::Grpc(Grpc::connect(endpoint, connections, headers).await?),
            _ => Wire::Rest(
                Rest::connect(endpoint, connections, headers, binary)
                    .await?
                    .into(),
            ),
        }))
    }

    /// The one that is in use.
    pub fn protocol(&self) -> Protocol {
        match &self.0 {
            Wire::Grpc(_) => Protocol::Grpc,
            Wire::Rest(rest) if rest.is_binary() => Protocol::Http,
            Wire::Rest(_) => Protocol::HttpJson,
        }
    }

    pub async fn inputs(&self, model: &Model) -> Result<Vec<Port>, Failure> {
        match &self.0 {
            Wire::Grpc(grpc) => grpc.inputs(model).await,
            Wire::Rest(rest) => rest.inputs(model).await,
        }
    }

    fn encode(
        &self,
        model: &Model,
        inputs: &Inputs,
        parameters: &Parameters,
    ) -> Result<Encoded, Failure> {
        Ok(match &self.0 {
            Wire::Grpc(_) => Encoded::Grpc(grpc::encode(model, inputs, parameters)?),
            Wire::Rest(rest) => Encoded::Rest(rest.encode(model, inputs, parameters)?),
        })
    }

    async fn infer(&self, request: &Encoded, step: Option<Step>) -> Result<(), Failure> {
        match (&self.0, request) {
            (Wire::Grpc(grpc), Encoded::Grpc(request)) => grpc.infer(request, step).await,
            (Wire::Rest(rest), Encoded::Rest(request)) => rest.infer(request, step).await,
            _ => unreachable!("a server is only given what it encoded"),
        }
    }
}
