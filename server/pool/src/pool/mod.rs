//! The pool as its callers see it.

mod admission;
mod status;
mod text;
mod upkeep;

use std::sync::Arc;

use pteron_devices::DeviceId;

pub use status::{
    DeviceStatus, LeakStatus, ModelState, ModelStatus, PlacementNote, ReplicaStatus, SessionStatus,
};

use crate::catalog::Catalog;
use crate::device::Devices;
use crate::loader::{Loader, Purpose};
use crate::replica::Handle;
use crate::room::Room;
use crate::session_table::SessionTable;
use crate::version::Version;
use crate::{Description, Engine, Error, PoolOptions, Reason, Repository, Result, lock};

/// The model that a request or a session is for. Whatever it leaves out, the pool chooses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target<'a> {
    pub model: &'a str,
    pub version: Option<u64>,
    pub device: Option<&'a str>,
}

/// Every model of a repository, served from a set of devices.
pub struct Pool {
    catalog: Catalog,
    loader: Arc<Loader>,
}

impl Pool {
    /// Opens the devices and lists the repository. No model is loaded yet.
    pub async fn open(
        repository: Repository,
        engine: Engine,
        options: PoolOptions,
    ) -> Result<Self> {
        let devices = Devices::open(&engine, &options)?;
        let sessions = SessionTable::new(options.max_sessions, options.session_timeout);
        let room = Room::new(
            devices,
            sessions,
            options.memory_wait,
            engine.release_freed_memory,
        );
        Ok(Self {
            catalog: Catalog::new(repository.scan(None).await?),
            loader: Arc::new(Loader {
                repository,
                engine,
                room,
                options,
            }),
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.loader.engine
    }

    pub fn options(&self) -> &PoolOptions {
        &self.loader.options
    }

    pub fn has_model(&self, model: &str) -> bool {
        self.catalog.contains(model)
    }

    pub fn model_names(&self) -> Vec<String> {
        self.catalog
            .all()
            .iter()
            .map(|model| model.default.name.clone())
            .collect()
    }

    /// A model's versions, ascending.
    pub fn versions(&self, model: &str) -> Result<Vec<u64>> {
        Ok(self.catalog.model(model)?.versions.into_keys().collect())
    }

    /// Loads the default version of each model that fits. One that fails is logged and left out.
    pub async fn load_all(&self) {
        for model in self.catalog.all() {
            let load = |version| async move { self.loader.obtain(&version, Purpose::Eager).await };
            let _ = self.on_version(&model.default.name, None, load).await;
        }
    }

    /// A model's methods and the version that they are of. Loads the model if need be.
    pub async fn describe(
        &self,
        model: &str,
        version: Option<u64>,
    ) -> Result<(u64, Arc<Description>)> {
        let describe = |version: Arc<Version>| async move {
            let loaded = (lock(&version.state).replicas.first()).map(|r| r.description.clone());
            let description = match loaded {
                Some(description) => description,
                None => self.acquire(&version, None).await?.description.clone(),
            };
            Ok((version.number, description))
        };
        self.on_version(model, version, describe).await
    }

    /// Whether a request would be served, as far as is known without a load. A model that was unloaded
    /// on request is not ready until it is loaded again.
    pub fn is_ready(&self, model: &str, version: Option<u64>) -> bool {
        self.catalog.version(model, version).is_ok_and(|version| {
            let state = lock(&version.state);
            !state.replicas.is_empty() || (state.can_load() && !state.is_unloaded)
        })
    }

    /// Takes up the model's files as they are now, without waiting for a poll, and loads it.
    pub async fn load(&self, target: Target<'_>) -> Result<ModelStatus> {
        let refreshed = self.catalog.refresh(target.model, &self.loader).await;
        let version = self.catalog.version(target.model, target.version);
        // Another version's trouble is no concern of a caller that named its own.
        let is_own =
            |version: &Arc<Version>| target.version.is_none() || lock(&version.state).is_stale();
        if version.as_ref().ok().is_none_or(is_own) {
            refreshed?;
        }
        let version = version?;
        let mut _replica = self.acquire(&version, target.device).await?;
        // That may have joined a load of the earlier files.
        if lock(&version.state).is_stale() {
            (self.loader.obtain(&version, Purpose::Succeed(version.id))).await?;
            _replica = self.acquire(&version, target.device).await?;
        }
        self.model_status(target.model, version.number)
    }

    /// Frees one version of a model, or all, as their calls and sessions end. A later request loads
    /// it again.
    pub async fn unload(&self, model: &str, version: Option<u64>) -> Result<()> {
        let versions = match version {
            Some(_) => vec![self.catalog.version(model, version)?],
            None => self.catalog.model(model)?.versions.into_values().collect(),
        };
        for version in &versions {
            self.catalog.give_way(version);
            lock(&version.state).is_unloaded = true;
        }
        let replicas = versions.iter().flat_map(|version| version.retire(|_| true));
        self.loader.room.free(replicas.collect()).await;
        Ok(())
    }

    /// Does `work` on a version. If none is named and the default proves unable to load, the one that
    /// takes its place is tried. If none can, the error is the first one's.
    async fn on_version<T, F: Future<Output = Result<T>>>(
        &self,
        model: &str,
        number: Option<u64>,
        work: impl Fn(Arc<Version>) -> F,
    ) -> Result<T> {
        let (mut tried, mut first_error) = (Vec::new(), None);
        loop {
            let version = self.catalog.version(model, number)?;
            if tried.contains(&version.id)
                && let Some(error) = first_error
            {
                return Err(error);
            }
            match work(version.clone()).await {
                Err(error) if number.is_none() && version.cannot_load() => {
                    // A version that has gone explains nothing about the others.
                    if first_error
                        .as_ref()
                        .is_none_or(|e: &Error| e.reason == Reason::ModelNotFound)
                    {
                        first_error = Some(error);
                    }
                    tried.push(version.id);
                    // Boxed, so that every other request's future is the smaller.
                    Box::pin(self.catalog.pass_over(&version, &self.loader)).await;
                }
                result => return result,
            }
        }
    }

    async fn acquire(&self, version: &Arc<Version>, device: Option<&str>) -> Result<Handle> {
        let pinned = self
            .pin(device)
            .map_err(|error| error.in_model(&version.name))?;
        self.loader.acquire(version, pinned).await
    }

    fn pin(&self, device: Option<&str>) -> Result<Option<DeviceId>> {
        let find = |name| {
            let device = self.loader.room.devices.find(name)?;
            device.check().map(|()| device.id)
        };
        device.map(find).transpose()
    }
}
