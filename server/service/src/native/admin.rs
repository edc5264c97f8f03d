//! The repository and the diagnostics, as `pteron.v1.AdminService`.

use std::collections::BTreeMap;
use std::sync::Arc;

use pteron_devices::{Coherence, MemoryKind, Usage};
use pteron_pool::{
    DeviceStatus, LeakStatus, ModelState, ModelStatus, ReplicaStatus, SessionStatus,
};
use pteron_proto::v1::{self as pb, admin_service_server::AdminService};
use tonic::{Request, Response, Status};

use super::{model_ref, target, text, write_device};
use crate::Shared;
use crate::access::Caller;
use crate::status::to_status;

pub(crate) struct Admin(pub(crate) Arc<Shared>);

#[tonic::async_trait]
impl AdminService for Admin {
    async fn list_models(
        &self,
        request: Request<pb::ListModelsRequest>,
    ) -> Result<Response<pb::ListModelsResponse>, Status> {
        let caller = Caller::of(request.extensions())?;
        let models = caller.models().into_iter().map(model).collect();
        Ok(Response::new(pb::ListModelsResponse { models }))
    }

    async fn load_model(
        &self,
        request: Request<pb::LoadModelRequest>,
    ) -> Result<Response<pb::LoadModelResponse>, Status> {
        let caller = Caller::of(request.extensions())?;
        let message = request.into_inner();
        let (name, placement) = (
            message.model.unwrap_or_default(),
            message.placement.unwrap_or_default(),
        );
        let loaded = caller.load(target(&name, &placement)).await;
        let status = Some(model(loaded.map_err(to_status)?));
        Ok(Response::new(pb::LoadModelResponse { status }))
    }

    async fn unload_model(
        &self,
        request: Request<pb::UnloadModelRequest>,
    ) -> Result<Response<pb::UnloadModelResponse>, Status> {
        let caller = Caller::of(request.extensions())?;
        let pb::ModelRef { name, version } = request.into_inner().model.unwrap_or_default();
        caller.unload(&name, version).await.map_err(to_status)?;
        Ok(Response::new(pb::UnloadModelResponse {}))
    }

    async fn get_status(
        &self,
        _: Request<pb::GetStatusRequest>,
    ) -> Result<Response<pb::GetStatusResponse>, Status> {
        let pool = &self.0.pool;
        Ok(Response::new(pb::GetStatusResponse {
            devices: pool.devices().into_iter().map(device).collect(),
            models: pool.models().into_iter().map(model).collect(),
            sessions: pool.sessions().into_iter().map(session).collect(),
            leaks: pool.leaks().into_iter().map(leak).collect(),
        }))
    }

    async fn get_plans(
        &self,
        request: Request<pb::GetPlansRequest>,
    ) -> Result<Response<pb::GetPlansResponse>, Status> {
        let caller = Caller::of(request.extensions())?;
        let pb::ModelRef { name, version } = request.into_inner().model.unwrap_or_default();
        let plans = caller.plans(&name, version).await.map_err(to_status)?;
        let plans = plans
            .into_iter()
            .map(|(method, text)| pb::Plan { method, text })
            .collect();
        Ok(Response::new(pb::GetPlansResponse { plans }))
    }
}

fn memory(usage: Usage) -> BTreeMap<String, u64> {
    let kinds = MemoryKind::ALL.map(|kind| (kind.name().into(), usage.of(kind).get()));
    kinds.into_iter().filter(|&(_, bytes)| bytes > 0).collect()
}

fn device(device: DeviceStatus) -> pb::DeviceStatus {
    let [to_device, to_host] =
        [device.transfers.to_device, device.transfers.to_host].map(|copies| {
            Some(pb::Transfers {
                count: copies.count,
                bytes: copies.bytes,
            })
        });
    pb::DeviceStatus {
        device: Some(write_device(&device)),
        runs_models: device.runs_models,
        memory: memory(device.usage),
        under_pressure: device.is_under_pressure,
        to_device,
        to_host,
        fault: device.fault.unwrap_or_default(),
    }
}

fn model(model: ModelStatus) -> pb::ModelStatus {
    let state = match model.state {
        ModelState::Unloaded => pb::ModelState::Unloaded,
        ModelState::Loading => pb::ModelState::Loading,
        ModelState::Ready => pb::ModelState::Ready,
        ModelState::Failed => pb::ModelState::Failed,
    };
    pb::ModelStatus {
        model: model_ref(model.name, model.version),
        is_default: model.is_default,
        state: state.into(),
        problem: model.problem.unwrap_or_default(),
        replicas: model.replicas.into_iter().map(replica).collect(),
        waiting: model.waiting as u64,
        text: model.text.as_ref().map(text::write_meta),
        text_problem: model.text_problem.unwrap_or_default(),
        generating: model.generating as u64,
    }
}

fn replica(replica: ReplicaStatus) -> pb::Replica {
    let notes = replica.placement.into_iter();
    pb::Replica {
        device: replica.device,
        memory: memory(replica.usage),
        retired: replica.is_retired,
        idle_nanos: replica.unused.as_nanos() as u64,
        plans_compiled: replica.plans_compiled,
        guard_misses: replica.guard_misses,
        placement: notes
            .map(|note| pb::PlacementNote {
                device: note.device,
                reason: note.reason,
            })
            .collect(),
    }
}

fn session(session: SessionStatus) -> pb::SessionStatus {
    let location = match session.coherence {
        None => pb::StateLocation::Unspecified,
        Some(Coherence::DeviceOnly) => pb::StateLocation::Device,
        Some(Coherence::HostOnly) => pb::StateLocation::Host,
        Some(Coherence::Synchronized) => pb::StateLocation::Both,
    };
    pb::SessionStatus {
        model: model_ref(session.model, session.version),
        device: session.device,
        state_bytes: session.state_size.get(),
        location: location.into(),
        idle_nanos: session.unused.as_nanos() as u64,
    }
}

fn leak(leak: LeakStatus) -> pb::Leak {
    pb::Leak {
        owner: leak.owner,
        device: leak.device,
        memory: memory(leak.usage),
        age_nanos: leak.age.as_nanos() as u64,
    }
}
