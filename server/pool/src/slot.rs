//! The life cycle of one version of a model on one device: absent, loading, ready or failed.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pteron_devices::ByteCount;
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::lanes::ModelId;
use crate::replica::{OpenDevice, Replica};
use crate::source::Stamp;
use crate::{Engine, Error, Reason, Result, Source, Statistics};

/// How long a load that ran out of memory is believed while no more has come free. What was in
/// its way may have been gone again by the time it failed.
const OUT_OF_MEMORY_PAUSE: Duration = Duration::from_secs(5);

/// One version of a model, whether or not it is loaded anywhere.
pub(crate) struct Version {
    pub(crate) id: ModelId,
    pub(crate) name: String,
    pub(crate) number: u64,
    pub(crate) source: Source,
    /// A permit for each request that may wait: for a load, a plan or a lane.
    pub(crate) places: Arc<Semaphore>,
    pub(crate) statistics: Mutex<Statistics>,
}

impl Version {
    pub(crate) fn statistics(&self) -> MutexGuard<'_, Statistics> {
        let statistics = self.statistics.lock();
        statistics.unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Slot {
    pub(crate) version: Arc<Version>,
    pub(crate) device: Arc<OpenDevice>,
    engine: Arc<Engine>,
    warm_up: bool,
    state: Mutex<State>,
}

enum State {
    Absent,
    Loading(watch::Receiver<Option<Result<Arc<Replica>>>>),
    Ready(Arc<Replica>),
    Failed(Failure),
}

/// A failed load, and the conditions that it met.
#[derive(Clone)]
struct Failure {
    error: Error,
    stamp: Option<Stamp>,
    available: ByteCount,
    at: Instant,
}

impl Failure {
    fn would_recur(&self, stamp: &Option<Stamp>, available: ByteCount) -> bool {
        let same_files = stamp.is_some() && *stamp == self.stamp;
        let same_room = available <= self.available && self.at.elapsed() < OUT_OF_MEMORY_PAUSE;
        same_files && (same_room || self.error.reason != Reason::DeviceLimit)
    }
}

impl Slot {
    pub(crate) fn new(
        version: Arc<Version>,
        device: Arc<OpenDevice>,
        engine: Arc<Engine>,
        warm_up: bool,
    ) -> Self {
        Self {
            version,
            device,
            engine,
            warm_up,
            state: Mutex::new(State::Absent),
        }
    }

    pub(crate) fn resident(&self) -> Option<Arc<Replica>> {
        match &*self.state() {
            State::Ready(replica) => Some(replica.clone()),
            _ => None,
        }
    }

    /// The loaded model. Callers share one load, which goes on even if they all leave.
    pub(crate) async fn replica(self: &Arc<Self>) -> Result<Arc<Replica>> {
        let mut outcome = {
            let mut state = self.state();
            match &*state {
                State::Ready(replica) => return Ok(replica.clone()),
                State::Loading(outcome) => outcome.clone(),
                State::Absent => self.start_loading(&mut state, None),
                State::Failed(failure) => {
                    let failure = failure.clone();
                    self.start_loading(&mut state, Some(failure))
                }
            }
        };

        let outcome = outcome.wait_for(Option::is_some).await;
        let outcome = outcome.ok().and_then(|outcome| outcome.clone());
        outcome.unwrap_or_else(|| Err(Error::new(Reason::Internal, "the load was abandoned")))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start_loading(
        self: &Arc<Self>,
        state: &mut State,
        earlier: Option<Failure>,
    ) -> watch::Receiver<Option<Result<Arc<Replica>>>> {
        let (publish, outcome) = watch::channel(None);
        *state = State::Loading(outcome.clone());

        let slot = self.clone();
        tokio::spawn(async move {
            let result = slot.load_unless_hopeless(earlier).await;
            *slot.state() = result.clone().map_or_else(State::Failed, State::Ready);
            publish.send_replace(Some(result.map_err(|failure| failure.error)));
        });
        outcome
    }

    async fn load_unless_hopeless(
        &self,
        earlier: Option<Failure>,
    ) -> Result<Arc<Replica>, Failure> {
        let source = self.version.source.clone();
        let stamp = spawn_blocking(move || source.stamp()).await.ok().flatten();
        let available = self.device.available();
        if let Some(failure) = earlier.filter(|failure| failure.would_recur(&stamp, available)) {
            return Err(failure);
        }

        let _turn = self.device.loading.lock().await;
        let started = Instant::now();
        let mut result = self.load().await;
        if result
            .as_ref()
            .is_err_and(|error| error.reason == Reason::DeviceLimit)
            && self.device.make_room().await
        {
            result = self.load().await;
        }
        self.record(result.as_ref().err(), started.elapsed());

        result.map(Arc::new).map_err(|error| Failure {
            error: error.in_model(&self.version.name),
            stamp,
            available: self.device.available(),
            at: Instant::now(),
        })
    }

    async fn load(&self) -> Result<Replica> {
        let load = async {
            let replica = Replica::load(&self.version.source, &self.engine, &self.device).await?;
            if self.warm_up {
                replica.warm_up(self.version.id, &self.device).await?;
            }
            Ok(replica)
        };
        let result = load.await;
        let _ = spawn_blocking(self.engine.release_freed_memory).await;
        result
    }

    fn record(&self, error: Option<&Error>, time: Duration) {
        let (model, version) = (&self.version.name, self.version.number);
        let device = self.device.name();
        match error {
            None => {
                self.version.statistics().loads.add(time);
                tracing::info!(model, version, device, ms = time.as_millis(), "loaded");
            }
            Some(error) => {
                self.version.statistics().failed_loads.add(time);
                let reason = error.to_string();
                tracing::warn!(model, version, device, reason, "failed to load");
            }
        }
    }
}
