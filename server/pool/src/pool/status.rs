//! Diagnostics. All of it is gathered when somebody asks.

use std::sync::Arc;
use std::time::Duration;

use pteron_devices::{ByteCount, Coherence, DeviceDescriptor, DeviceId, Leak, Usage};
use pteron_runtime::Transfers;
use tokio::task::spawn_blocking;

use super::Pool;
use crate::catalog::Model;
use crate::replica::Replica;
use crate::session::Live;
use crate::version::Version;
use crate::{Result, Statistics, TextDescription, lock};

/// A device, at one moment.
#[derive(Clone, Debug)]
pub struct DeviceStatus {
    pub descriptor: DeviceDescriptor,
    /// False for a host that only reads files and keeps idle sessions.
    pub runs_models: bool,
    /// What its backend found on this machine.
    pub description: String,
    pub usage: Usage,
    pub is_under_pressure: bool,
    pub transfers: Transfers,
    /// The time that it has spent running calls. A GPU's is a mean over its lanes.
    pub busy: Duration,
    /// Why it is out of service, if it is.
    pub fault: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelState {
    Unloaded,
    Loading,
    Ready,
    Failed,
}

/// One version of a model, at one moment.
#[derive(Clone, Debug)]
pub struct ModelStatus {
    pub name: String,
    pub version: u64,
    pub is_default: bool,
    pub state: ModelState,
    /// Why its present files have not loaded. Earlier ones may still be serving.
    pub problem: Option<String>,
    pub replicas: Vec<ReplicaStatus>,
    /// Requests that wait for a load, a session, a plan or a lane.
    pub waiting: usize,
    /// The time that all requests have spent waiting, however they ended.
    pub waited: Duration,
    pub statistics: Statistics,
    /// While it is loaded, if it generates text.
    pub text: Option<TextDescription>,
    /// Why a loaded language model does not.
    pub text_problem: Option<String>,
    /// Whether it generates text, going by its files unless it is loaded.
    pub seems_to_generate: bool,
    /// Generations that have begun and not ended.
    pub generating: usize,
}

#[derive(Clone, Debug)]
pub struct ReplicaStatus {
    pub device: String,
    pub usage: Usage,
    /// Whether it only finishes the calls and sessions that it has.
    pub is_retired: bool,
    /// Zero while it is in use.
    pub unused: Duration,
    pub plans_compiled: u64,
    pub guard_misses: u64,
    /// A verdict on each device, from when it was loaded.
    pub placement: Vec<PlacementNote>,
}

/// Why a device did or didn't get a replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacementNote {
    pub device: String,
    pub reason: String,
}

/// A session or a sequence. Its id is left out, since that is all it takes to use it.
#[derive(Clone, Debug)]
pub struct SessionStatus {
    pub model: String,
    pub version: u64,
    /// Empty while it opens.
    pub device: String,
    pub state_size: ByteCount,
    pub coherence: Option<Coherence>,
    /// Zero during a call.
    pub unused: Duration,
}

/// Leases that have outlived their owner.
#[derive(Clone, Debug)]
pub struct LeakStatus {
    pub owner: String,
    pub device: String,
    pub usage: Usage,
    pub age: Duration,
}

impl Pool {
    /// Most preferred first.
    pub fn devices(&self) -> Vec<DeviceStatus> {
        let devices = &self.loader.room.devices;
        let status = |(id, descriptor): (DeviceId, &DeviceDescriptor)| {
            let open = devices.open.get(id.0);
            let description = open.map(|open| open.device.hardware().description);
            let description = description.unwrap_or_else(|| "the host".into());
            DeviceStatus {
                descriptor: descriptor.clone(),
                runs_models: open.is_some(),
                description: match descriptor.is_simulated() {
                    true => format!("simulated on the CPU ({description})"),
                    false => description,
                },
                usage: devices.ledger.usage(id),
                is_under_pressure: devices.is_under_pressure(id),
                transfers: open.map(|open| open.device.transfers()).unwrap_or_default(),
                busy: open.map(|open| open.lanes.busy()).unwrap_or_default(),
                fault: open.and_then(|open| open.fault.borrow().clone()),
            }
        };
        devices.ledger.devices().map(status).collect()
    }

    /// Every version of every model.
    pub fn models(&self) -> Vec<ModelStatus> {
        let replicas = self.loader.room.replicas();
        let versions = |model: &Model| {
            model
                .versions
                .values()
                .map(|version| status(version, model, &replicas))
                .collect::<Vec<_>>()
        };
        self.catalog.all().iter().flat_map(versions).collect()
    }

    pub fn model_status(&self, model: &str, version: u64) -> Result<ModelStatus> {
        let version = self.catalog.version(model, Some(version))?;
        Ok(status(
            &version,
            &self.catalog.model(model)?,
            &self.loader.room.replicas(),
        ))
    }

    /// The first compiled plan of each method, as its name and text. Loads the model if need be.
    pub async fn plans(&self, model: &str, version: Option<u64>) -> Result<Vec<(String, String)>> {
        let replica = self
            .acquire(&self.catalog.version(model, version)?, None)
            .await?;
        let plans = move || {
            let names = replica
                .description
                .methods
                .iter()
                .map(|method| method.name.clone());
            names
                .zip((0..).map(|method| replica.model.report(method).plan))
                .collect()
        };
        Ok(spawn_blocking(plans).await?)
    }

    pub fn sessions(&self) -> Vec<SessionStatus> {
        let status = |live: Arc<Live>| {
            let summary = live.summary();
            SessionStatus {
                model: live.version.name.clone(),
                version: live.version.number,
                device: summary
                    .device
                    .map(|device| device.name().into())
                    .unwrap_or_default(),
                state_size: summary.state_size,
                coherence: summary.coherence,
                unused: live.idle_time().unwrap_or_default(),
            }
        };
        let mut sessions: Vec<_> = self
            .loader
            .room
            .sessions
            .all()
            .into_iter()
            .map(status)
            .collect();
        sessions
            .sort_by(|a, b| (&a.model, a.version, a.unused).cmp(&(&b.model, b.version, b.unused)));
        sessions
    }

    pub fn leaks(&self) -> Vec<LeakStatus> {
        let ledger = &self.loader.room.devices.ledger;
        let status = |Leak {
                          owner,
                          device,
                          usage,
                          age,
                      }| {
            let device = ledger.descriptor(device).name.clone();
            LeakStatus {
                owner,
                device,
                usage,
                age,
            }
        };
        ledger.leaks().into_iter().map(status).collect()
    }
}

fn status(version: &Version, model: &Model, replicas: &[Arc<Replica>]) -> ModelStatus {
    let replicas = (replicas.iter()).filter(|replica| replica.version_id == version.id);
    replicas.clone().for_each(|replica| replica.report_plans());

    let state = lock(&version.state);
    let describe = |replica: &Arc<Replica>| ReplicaStatus {
        device: replica.device.name().into(),
        usage: replica.owner.account().usage(),
        is_retired: !state
            .replicas
            .iter()
            .any(|other| Arc::ptr_eq(other, replica)),
        unused: replica.activity().unused(),
        plans_compiled: replica.model.plans_compiled(),
        guard_misses: replica.model.guard_misses(),
        placement: replica.placement.clone(),
    };
    let failure = state
        .failure
        .as_ref()
        .filter(|(source, _)| *source == state.source);
    let loaded = state.replicas.first().map(|replica| &replica.description);
    ModelStatus {
        text: loaded.and_then(|description| description.text.clone()),
        text_problem: loaded.and_then(|description| description.text_problem.clone()),
        seems_to_generate: match (loaded, &state.source) {
            (Some(description), _) => description.text.is_some(),
            (None, source) => {
                state.can_load() && source.as_ref().is_some_and(|it| it.has_tokenizer())
            }
        },
        generating: replicas.clone().map(|replica| replica.generating()).sum(),
        name: version.name.clone(),
        version: version.number,
        is_default: version.id == model.default.id,
        state: match () {
            () if !state.replicas.is_empty() => ModelState::Ready,
            () if state.loading.is_some() => ModelState::Loading,
            () if failure.is_some() => ModelState::Failed,
            () => ModelState::Unloaded,
        },
        problem: match state.source {
            Some(_) => failure.map(|(_, error)| error.to_string()),
            None => Some("its files are no longer in the repository".into()),
        },
        replicas: replicas.map(describe).collect(),
        waiting: version.waiting(),
        waited: version.waited(),
        statistics: lock(&version.statistics).clone(),
    }
}
