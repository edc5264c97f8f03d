//! The native API, `pteron.v1`.

mod session;
mod values;

use std::sync::Arc;

use pteron_pool::{DeviceStatus, Result, Target, Terms};
use pteron_proto::v1::{self as pb, model_service_server::ModelService};
use tonic::{Request, Response, Status, Streaming};

use crate::status::to_status;
use crate::wire::unless_empty;
use crate::{Shared, VERSION};

pub(crate) struct Native(pub(crate) Arc<Shared>);

impl Native {
    async fn call(
        &self,
        model: &pb::ModelRef,
        message: pb::ExecuteRequest,
    ) -> Result<pb::ExecuteResponse> {
        let placement = message.placement.unwrap_or_default();
        let target = Target {
            model: &model.name,
            version: model.version,
            device: unless_empty(&placement.device),
        };
        let terms = Terms {
            method: unless_empty(&message.method),
            timeout: None,
        };
        let request = self.0.pool.begin(target, terms).await?;
        execute(&self.0, request, message.inputs).await
    }

    async fn describe(&self, model: pb::ModelRef) -> Result<pb::DescribeModelResponse> {
        let (version, description) = self.0.pool.describe(&model.name, model.version).await?;
        let (methods, default) = (&description.methods, description.find(None));
        Ok(pb::DescribeModelResponse {
            versions: self.0.pool.versions(&model.name)?,
            model: Some(pb::ModelRef {
                name: model.name,
                version: Some(version),
            }),
            methods: methods.iter().map(values::write_method).collect(),
            stateful: description.stateful,
            default_method: default.map_or(String::new(), |at| methods[at].name.clone()),
        })
    }
}

async fn execute(
    shared: &Shared,
    mut request: pteron_pool::Request,
    inputs: Vec<pb::EValue>,
) -> Result<pb::ExecuteResponse> {
    let inputs = values::read_inputs(inputs).await;
    let inputs = inputs.map_err(|error| request.locate(error))?;
    let reply = request.execute(inputs).await?;

    let response = pb::ExecuteResponse {
        outputs: reply.outputs.into_iter().map(values::write).collect(),
        model: Some(pb::ModelRef {
            name: request.model().into(),
            version: Some(request.version()),
        }),
        device: request.device().into(),
        timing: Some(pb::Timing {
            queue_nanos: reply.queue.as_nanos() as i64,
            compute_nanos: reply.compute.as_nanos() as i64,
        }),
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
            request.into_inner(),
        )))
    }

    async fn execute(
        &self,
        request: Request<pb::ExecuteRequest>,
    ) -> Result<Response<pb::ExecuteResponse>, Status> {
        let mut message = request.into_inner();
        let model = message.model.take().unwrap_or_default();

        let Shared { metrics, pool, .. } = &*self.0;
        let reply = metrics.observe("native", pool, &model.name, self.call(&model, message));
        reply.await.map(Response::new).map_err(to_status)
    }

    async fn describe_model(
        &self,
        request: Request<pb::DescribeModelRequest>,
    ) -> Result<Response<pb::DescribeModelResponse>, Status> {
        let reply = self.describe(request.into_inner().model.unwrap_or_default());
        reply.await.map(Response::new).map_err(to_status)
    }

    async fn describe_runtime(
        &self,
        _: Request<pb::DescribeRuntimeRequest>,
    ) -> Result<Response<pb::DescribeRuntimeResponse>, Status> {
        let device = |device: DeviceStatus| pb::Device {
            name: device.descriptor.name,
            backend: device.descriptor.backend,
            description: device.description,
            priority: device.descriptor.priority,
            memory_limit_bytes: device.descriptor.limit.get().try_into().unwrap_or(i64::MAX),
            memory_used_bytes: device.usage.total().get() as i64,
        };
        let pool = &self.0.pool;
        Ok(Response::new(pb::DescribeRuntimeResponse {
            version: VERSION.into(),
            operators: pool.engine().operators.clone(),
            delegates: pool.engine().delegates.clone(),
            devices: pool.devices().into_iter().map(device).collect(),
            max_message_bytes: self.0.message_limit.bytes() as i64,
        }))
    }
}
