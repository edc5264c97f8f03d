//! The calls for those who run a server: its repository and its diagnostics.

use std::collections::BTreeMap;
use std::time::Duration;

use pteron_proto::v1 as pb;

use crate::meta::{all, unless_empty};
use crate::retry::Terms;
use crate::{Client, DeviceInfo, Error, Module, TextMeta};

/// Bytes by kind, such as `weights`, `arena` or `state`.
pub type Memory = BTreeMap<String, u64>;

/// A server, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerStatus {
    /// Most preferred first.
    pub devices: Vec<DeviceStatus>,
    /// By name, and then by version.
    pub models: Vec<ModelStatus>,
    /// Sessions and sequences.
    pub sessions: Vec<SessionStatus>,
    /// One that stays is a bug in the server.
    pub leaks: Vec<Leak>,
}

/// A device, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceStatus {
    /// Its name, cap and use.
    pub info: DeviceInfo,
    /// False for a CPU that only reads files and keeps idle sessions.
    pub runs_models: bool,
    /// What is leased on it.
    pub memory: Memory,
    /// Whether it is above the server's pressure threshold.
    pub under_pressure: bool,
    /// Inputs and session state.
    pub to_device: Transfers,
    /// Outputs and session state.
    pub to_host: Transfers,
    /// Why it is out of service, if it is.
    pub fault: Option<String>,
}

/// Copies in one direction since the server started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfers {
    /// How many there were.
    pub count: u64,
    /// Their total size.
    pub bytes: u64,
}

/// Whether a version of a model is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelState {
    /// A request would load it.
    Unloaded,
    /// It is being loaded, or waits for that.
    Loading,
    /// It is loaded and warm.
    Ready,
    /// Its last load failed.
    Failed,
}

/// One version of a model, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelStatus {
    /// Its name in the repository.
    pub name: String,
    /// Its version.
    pub version: u64,
    /// Whether calls that name no version get this one.
    pub is_default: bool,
    /// Whether it is loaded.
    pub state: ModelState,
    /// Why its present files have not loaded. If it is ready, earlier files are serving.
    pub problem: Option<String>,
    /// Where it is loaded.
    pub replicas: Vec<Replica>,
    /// Requests that have not begun to run.
    pub waiting: u64,
    /// While it is loaded, if it generates text.
    pub text: Option<TextMeta>,
    /// Why a loaded language model serves only tensors.
    pub text_problem: Option<String>,
    /// Generations that have begun and not ended.
    pub generating: u64,
}

/// A copy of a model on one device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Replica {
    /// The device's name.
    pub device: String,
    /// What it and its sessions have leased.
    pub memory: Memory,
    /// Whether it only finishes the calls and sessions that it has.
    pub retired: bool,
    /// Zero while it is in use.
    pub idle: Duration,
    /// At load and since.
    pub plans_compiled: u64,
    /// How often a call fitted none of the plans at hand.
    pub guard_misses: u64,
    /// By device, why it was or wasn't chosen. The wording may change between releases.
    pub placement: BTreeMap<String, String>,
}

/// A session or a sequence, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionStatus {
    /// Its model's name.
    pub model: String,
    /// Its model's version.
    pub version: u64,
    /// Where its calls run. Empty while it opens.
    pub device: String,
    /// The size of its state.
    pub state_bytes: u64,
    /// Whether its state has moved to the host until its next call.
    pub on_host: bool,
    /// Zero during a call.
    pub idle: Duration,
}

/// Memory that is still leased although its owner has gone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Leak {
    /// For people, such as `resnet/2`.
    pub owner: String,
    /// The device's name.
    pub device: String,
    /// What is still leased.
    pub memory: Memory,
    /// The time since the owner went.
    pub age: Duration,
}

/// What a method was compiled to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The method's name.
    pub method: String,
    /// For people. Its form may change between releases.
    pub text: String,
}

impl Client {
    /// Each version of each model in the repository.
    pub async fn models(&self) -> Result<Vec<ModelStatus>, Error> {
        let send = |request| async { self.admin_stub().list_models(request).await };
        let reply = self.call(pb::ListModelsRequest {}, self.terms(), send);
        all(reply.await?.models, model).ok_or_else(Error::unreadable_reply)
    }

    /// The server's devices, models, sessions and leaks. Of several replicas, one answers.
    pub async fn status(&self) -> Result<ServerStatus, Error> {
        let send = |request| async { self.admin_stub().get_status(request).await };
        let reply = self.call(pb::GetStatusRequest {}, self.terms(), send);
        server(reply.await?).ok_or_else(Error::unreadable_reply)
    }
}

impl Module {
    /// Has the server take up the model's files as they are now, and waits until it is warm.
    /// Of several replicas, it reaches one.
    pub async fn load(&self) -> Result<ModelStatus, Error> {
        let request = pb::LoadModelRequest {
            model: Some(self.model.clone()),
            placement: Some(self.placement.clone()),
        };
        let send = |request| async { self.client.admin_stub().load_model(request).await };
        let reply = self.client.call(request, Terms::once(self.timeout), send);
        let status = reply.await?.status;
        status.and_then(model).ok_or_else(Error::unreadable_reply)
    }

    /// Frees the chosen version, or else all, as calls and sessions end. A later call loads it again.
    /// Of several replicas, it reaches one.
    pub async fn unload(&self) -> Result<(), Error> {
        let model = Some(self.model.clone());
        let request = pb::UnloadModelRequest { model };
        let send = |request| async { self.client.admin_stub().unload_model(request).await };
        let reply = self.client.call(request, Terms::once(self.timeout), send);
        reply.await.map(drop)
    }

    /// What its methods were compiled to. The server loads the model if need be.
    pub async fn plans(&self) -> Result<Vec<Plan>, Error> {
        let model = Some(self.model.clone());
        let send = |request| async { self.client.admin_stub().get_plans(request).await };
        let reply = (self.client).call(pb::GetPlansRequest { model }, self.terms(), send);
        let plans = reply.await?.plans.into_iter();
        Ok(plans
            .map(|pb::Plan { method, text }| Plan { method, text })
            .collect())
    }
}

fn server(wire: pb::GetStatusResponse) -> Option<ServerStatus> {
    let leak = |wire: pb::Leak| Leak {
        owner: wire.owner,
        device: wire.device,
        memory: wire.memory,
        age: Duration::from_nanos(wire.age_nanos),
    };
    Some(ServerStatus {
        devices: all(wire.devices, device)?,
        models: all(wire.models, model)?,
        sessions: all(wire.sessions, session)?,
        leaks: wire.leaks.into_iter().map(leak).collect(),
    })
}

fn device(wire: pb::DeviceStatus) -> Option<DeviceStatus> {
    let transfers = |pb::Transfers { count, bytes }| Transfers { count, bytes };
    Some(DeviceStatus {
        info: DeviceInfo::from_wire(wire.device?)?,
        runs_models: wire.runs_models,
        memory: wire.memory,
        under_pressure: wire.under_pressure,
        to_device: transfers(wire.to_device?),
        to_host: transfers(wire.to_host?),
        fault: unless_empty(wire.fault),
    })
}

fn model(wire: pb::ModelStatus) -> Option<ModelStatus> {
    let state = match wire.state() {
        pb::ModelState::Unspecified | pb::ModelState::Unloaded => ModelState::Unloaded,
        pb::ModelState::Loading => ModelState::Loading,
        pb::ModelState::Ready => ModelState::Ready,
        pb::ModelState::Failed => ModelState::Failed,
    };
    let replica = |wire: pb::Replica| Replica {
        device: wire.device,
        memory: wire.memory,
        retired: wire.retired,
        idle: Duration::from_nanos(wire.idle_nanos),
        plans_compiled: wire.plans_compiled,
        guard_misses: wire.guard_misses,
        placement: wire
            .placement
            .into_iter()
            .map(|note| (note.device, note.reason))
            .collect(),
    };
    let model = wire.model?;
    Some(ModelStatus {
        name: model.name,
        version: model.version?,
        is_default: wire.is_default,
        state,
        problem: unless_empty(wire.problem),
        replicas: wire.replicas.into_iter().map(replica).collect(),
        waiting: wire.waiting,
        text: wire.text.map(TextMeta::from_wire),
        text_problem: unless_empty(wire.text_problem),
        generating: wire.generating,
    })
}

fn session(wire: pb::SessionStatus) -> Option<SessionStatus> {
    let (on_host, model) = (wire.location() == pb::StateLocation::Host, wire.model?);
    Some(SessionStatus {
        model: model.name,
        version: model.version?,
        device: wire.device,
        state_bytes: wire.state_bytes,
        on_host,
        idle: Duration::from_nanos(wire.idle_nanos),
    })
}
