//! The native API, `pteron.v1`.

mod admin;
mod conversation;
mod session;
mod text;
mod values;

use std::sync::Arc;
use std::time::Duration;

use pteron_pool::{DeviceStatus, Priority, Result, Target, Terms};
use pteron_proto::v1::{self as pb, model_service_server::ModelService};
use tonic::{Request, Response, Status, Streaming};

pub(crate) use admin::Admin;
pub(crate) use text::Text;

use crate::access::Caller;
use crate::status::to_status;
use crate::telemetry::{Api, Observation};
use crate::wire::{grpc_timeout, unless_empty, write_shape};
use crate::{Shared, VERSION};

pub(crate) struct Native(pub(crate) Arc<Shared>);

impl Native {
    async fn call(
        &self,
        caller: &Caller,
        observation: &mut Observation<'_>,
        model: &pb::ModelRef,
        message: pb::ExecuteRequest,
        timeout: Option<Duration>,
    ) -> Result<pb::ExecuteResponse> {
        let placement = message.placement.unwrap_or_default();
        let terms = terms(&message.method, message.options, timeout);
        let request = caller.begin(target(model, &placement), terms).await?;
        execute(&self.0, caller, observation, request, message.inputs).await
    }

    async fn describe(caller: &Caller, model: pb::ModelRef) -> Result<pb::DescribeModelResponse> {
        let (version, description) = caller.describe(&model.name, model.version).await?;
        let (methods, default) = (&description.methods, description.find(None));
        Ok(pb::DescribeModelResponse {
            versions: caller.versions(&model.name)?,
            model: model_ref(model.name, version),
            methods: methods.iter().map(values::write_method).collect(),
            stateful: description.stateful,
            fingerprint: description.fingerprint,
            default_method: default.map_or(String::new(), |at| methods[at].name.clone()),
            text: description.text.as_ref().map(text::write_meta),
        })
    }
}

fn target<'a>(model: &'a pb::ModelRef, placement: &'a pb::Placement) -> Target<'a> {
    Target {
        model: &model.name,
        version: model.version,
        device: unless_empty(&placement.device),
    }
}

fn terms(method: &str, options: Option<pb::CallOptions>, timeout: Option<Duration>) -> Terms<'_> {
    let options = options.unwrap_or_default();
    Terms {
        method: unless_empty(method),
        timeout,
        priority: read_priority(options.priority()),
        profile: options.profile,
    }
}

fn read_priority(priority: pb::Priority) -> Priority {
    match priority {
        pb::Priority::High => Priority::High,
        pb::Priority::Unspecified | pb::Priority::Normal => Priority::Normal,
        pb::Priority::Low => Priority::Low,
    }
}

/// A call within a stream gives its own, where 0 means none.
fn read_timeout(nanos: u64) -> Option<Duration> {
    (nanos > 0).then(|| Duration::from_nanos(nanos))
}

fn model_ref(name: String, version: u64) -> Option<pb::ModelRef> {
    let version = Some(version);
    Some(pb::ModelRef { name, version })
}

fn write_device(device: &DeviceStatus) -> pb::Device {
    let descriptor = &device.descriptor;
    pb::Device {
        name: descriptor.name.clone(),
        backend: descriptor.backend.clone(),
        description: device.description.clone(),
        priority: descriptor.priority,
        memory_limit_bytes: descriptor.limit.get(),
        memory_used_bytes: device.usage.total().get(),
        simulated: descriptor.is_simulated(),
    }
}

async fn execute(
    shared: &Shared,
    caller: &Caller,
    observation: &mut Observation<'_>,
    mut request: pteron_pool::Request,
    inputs: Vec<pb::EValue>,
) -> Result<pb::ExecuteResponse> {
    observation.admitted(request.version());
    let inputs = values::read_inputs(inputs).await;
    let inputs = inputs.map_err(|error| request.locate(error))?;
    let reply = request.execute(inputs).await?;
    observation.ran(&request, &reply);

    let room = caller.check_room_for(&reply.outputs);
    room.map_err(|error| request.locate(error))?;

    let profile = reply.profile.into_iter().map(|step| pb::ProfileStep {
        operator: step.operator,
        origin: step.origin,
        shape: write_shape(&step.shape),
        nanos: step.time.as_nanos() as u64,
    });
    let response = pb::ExecuteResponse {
        outputs: reply.outputs.into_iter().map(values::write).collect(),
        model: model_ref(request.model().into(), request.version()),
        device: request.device().into(),
        timing: Some(pb::Timing {
            queue_nanos: reply.queue.as_nanos() as u64,
            compute_nanos: reply.compute.as_nanos() as u64,
            batch_size: reply.batch_size as u32,
        }),
        profile: profile.collect(),
        fingerprint: request.fingerprint(),
        stateful: request.is_stateful(),
    };
    let fits = shared.message_limit.check_reply(&response);
    fits.map_err(|error| request.locate(error))?;
    request.succeed();
    Ok(response)
}

#[tonic::async_trait]
impl ModelService for Native {
    type RunSessionStream = session::Replies;

    async fn run_session(
        &self,
        request: Request<Streaming<pb::SessionRequest>>,
    ) -> Result<Response<session::Replies>, Status> {
        Ok(Response::new(session::serve(
            self.0.clone(),
            Caller::of(request.extensions())?,
            self.0.telemetry.parent(request.metadata().as_ref()),
            request.into_inner(),
        )))
    }

    async fn execute(
        &self,
        request: Request<pb::ExecuteRequest>,
    ) -> Result<Response<pb::ExecuteResponse>, Status> {
        let caller = Caller::of(request.extensions())?;
        let timeout = grpc_timeout(request.metadata());
        let parent = self.0.telemetry.parent(request.metadata().as_ref());
        let mut message = request.into_inner();
        let model = message.model.take().unwrap_or_default();

        let mut observation = self.0.telemetry.observe(Api::Native, &model.name, &parent);
        let reply = self
            .call(&caller, &mut observation, &model, message, timeout)
            .await;
        observation.end(reply).map(Response::new).map_err(to_status)
    }

    async fn describe_model(
        &self,
        request: Request<pb::DescribeModelRequest>,
    ) -> Result<Response<pb::DescribeModelResponse>, Status> {
        let caller = Caller::of(request.extensions())?;
        let reply = Self::describe(&caller, request.into_inner().model.unwrap_or_default());
        reply.await.map(Response::new).map_err(to_status)
    }

    async fn describe_runtime(
        &self,
        _: Request<pb::DescribeRuntimeRequest>,
    ) -> Result<Response<pb::DescribeRuntimeResponse>, Status> {
        let pool = &self.0.pool;
        Ok(Response::new(pb::DescribeRuntimeResponse {
            version: VERSION.into(),
            operators: pool.engine().operators.clone(),
            delegates: pool.engine().delegates.clone(),
            devices: pool
                .devices()
                .iter()
                .filter(|device| device.runs_models)
                .map(write_device)
                .collect(),
            max_message_bytes: self.0.message_limit.bytes() as u64,
        }))
    }
}
