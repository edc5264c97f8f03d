//! One inference request, from its message to its reply.

use std::time::Duration;

use bytes::Bytes;
use pteron_pool::{Result, Sequence, Target};
use pteron_proto::inference as pb;
use pteron_proto::inference::infer_parameter::ParameterChoice;

use super::{Data, Parameters, inputs, outputs, parameters, read_version};
use crate::Shared;
use crate::access::Caller;
use crate::telemetry::Observation;

/// A request, however it came.
pub(crate) struct Call {
    /// Its `model_name` and `raw_input_contents` are not read.
    pub(crate) message: pb::ModelInferRequest,
    pub(crate) contents: Contents,
    /// The transport's own deadline.
    pub(crate) timeout: Option<Duration>,
}

pub(crate) enum Contents {
    /// One for each of the message's inputs, or none if they hold their own.
    Listed(Vec<Data>),
    /// The bytes of the method's only input, which the message doesn't describe.
    Bare(Bytes),
}

/// For a request that fails before it can enter its sequence. If it was a start, the calls that
/// follow it must not go on from the old state.
pub(crate) fn abandon_start(caller: &Caller, model: &str, parameters: &Parameters) {
    if let Some(id) = parameters::meant_to_start(parameters) {
        let (start, end) = (true, true);
        let _ = caller.enter_sequence(model, Sequence { id, start, end });
    }
}

/// `encode` puts the reply in the transport's form. If it fails, so does the request.
pub(crate) async fn infer<T, F: Future<Output = Result<T>>>(
    shared: &Shared,
    caller: &Caller,
    observation: &mut Observation<'_>,
    model: &str,
    call: Call,
    encode: impl FnOnce(pb::ModelInferResponse) -> F,
) -> Result<T> {
    let (mut message, limit) = (call.message, shared.message_limit);
    let sequence = parameters::sequence(&message.parameters);
    let sequence = sequence.inspect_err(|_| abandon_start(caller, model, &message.parameters))?;
    let step = sequence.map(|sequence| caller.enter_sequence(model, sequence));
    let step = step.transpose()?;

    let mut asked = parameters::read(&message.parameters)?;
    asked.terms.timeout = asked.terms.timeout.into_iter().chain(call.timeout).min();
    let target = Target {
        model,
        version: read_version(&message.model_version)?,
        device: asked.device,
    };
    let mut request = match &step {
        // Boxed, so that every other request's future is the smaller.
        Some(step) => Box::pin(caller.begin_in_sequence(target, step, asked.terms)).await?,
        None => caller.begin(target, asked.terms).await?,
    };
    observation.admitted(request.version());

    let method = request.method();
    let read = async {
        let data = match call.contents {
            Contents::Listed(data) => data,
            Contents::Bare(bytes) => {
                message.inputs = vec![inputs::describe_bare(method, &bytes)?];
                vec![Data::Raw(bytes)]
            }
        };
        let wanted = outputs::select(method, &message)?;
        let described = std::mem::take(&mut message.inputs);
        let inputs = inputs::read(caller, method, described, data, limit).await?;
        Ok((wanted, inputs))
    };
    let (wanted, inputs) = read.await.map_err(|error| request.locate(error))?;

    let reply = request.execute(inputs).await?;
    observation.ran(&request, &reply);

    let device = pb::InferParameter {
        parameter_choice: Some(ParameterChoice::StringParam(request.device().into())),
    };
    let model_version = request.version().to_string();
    let write = async {
        caller.check_room_for(&reply.outputs)?;
        let (outputs, raw_output_contents) =
            outputs::write(caller, wanted, reply.outputs, limit).await?;
        let response = pb::ModelInferResponse {
            model_name: model.into(),
            model_version,
            id: message.id,
            parameters: [("device".into(), device)].into(),
            outputs,
            raw_output_contents,
        };
        encode(response).await
    };
    let encoded = write.await.map_err(|error| request.locate(error))?;
    request.succeed();
    Ok(encoded)
}
