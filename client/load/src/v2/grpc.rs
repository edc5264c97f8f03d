use http::{HeaderMap, Uri};
use prost::Message;
use pteron_proto::inference::infer_parameter::ParameterChoice;
use pteron_proto::inference::model_infer_request::InferInputTensor;
use pteron_proto::inference::{
    InferParameter, ModelInferRequest, ModelMetadataRequest, ModelMetadataResponse,
};
use pteron_transport::Endpoint;

use super::{Inputs, Model, Parameter, Parameters, Port, Step};
use crate::Failure;
use crate::grpc::{Channels, frame};
use crate::wire::Payload;

pub(super) struct Grpc {
    channels: Channels,
    infer: Uri,
}

impl Grpc {
    pub(super) async fn connect(
        endpoint: Endpoint,
        connections: usize,
        headers: HeaderMap,
    ) -> Result<Self, Failure> {
        let channels = Channels::connect(endpoint, connections, headers).await?;
        let infer = channels.uri("/inference.GRPCInferenceService/ModelInfer");
        Ok(Self { channels, infer })
    }

    pub(super) async fn inputs(&self, model: &Model) -> Result<Vec<Port>, Failure> {
        let Model { name, version } = model.clone();
        let path = "/inference.GRPCInferenceService/ModelMetadata";
        let request = ModelMetadataRequest { name, version };
        let metadata: ModelMetadataResponse = self.channels.ask(path, &request, "metadata").await?;
        let ports = metadata.inputs.into_iter().map(|input| Port {
            name: input.name,
            datatype: input.datatype,
            shape: input.shape,
        });
        Ok(ports.collect())
    }

    pub(super) async fn infer(&self, request: &Payload, step: Option<Step>) -> Result<(), Failure> {
        let payload = match step {
            None => request.clone(),
            // Two encoded messages in a row read as one, with the fields of both.
            Some(step) => {
                let first = with_parameters(step.parameters()).encode_to_vec();
                frame(&first, request.shared.clone())
            }
        };
        let affinity = step.map(|step| step.id as usize);
        self.channels.call(&self.infer, payload, affinity).await
    }
}

pub(super) fn encode(
    model: &Model,
    inputs: &Inputs,
    parameters: &Parameters,
) -> Result<Payload, Failure> {
    let described = inputs.iter().map(|(name, value)| InferInputTensor {
        name: name.clone(),
        datatype: value.datatype(),
        shape: value.shape().iter().map(|&size| size as i64).collect(),
        ..InferInputTensor::default()
    });
    let request = ModelInferRequest {
        model_name: model.name.clone(),
        model_version: model.version.clone(),
        inputs: described.collect(),
        raw_input_contents: inputs.iter().map(|(_, value)| value.raw()).collect(),
        ..with_parameters(parameters.clone())
    };
    if request.encoded_len() > i32::MAX as usize {
        return Err(Failure::new("UNSENT", "a gRPC message holds 2 GiB at most"));
    }

    Ok(frame(&[], request.encode_to_vec().into()))
}

fn with_parameters(parameters: Parameters) -> ModelInferRequest {
    let entry = |(name, value)| {
        let parameter_choice = Some(match value {
            Parameter::Bool(x) => ParameterChoice::BoolParam(x),
            Parameter::Int(x) => ParameterChoice::Int64Param(x),
            Parameter::Text(x) => ParameterChoice::StringParam(x),
        });
        (name, InferParameter { parameter_choice })
    };
    ModelInferRequest {
        parameters: parameters.into_iter().map(entry).collect(),
        ..ModelInferRequest::default()
    }
}
