//! One version of a model, whether or not it is loaded anywhere.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pteron_devices::DeviceId;
use tokio::time::Instant;

use crate::loader::{Needs, PendingLoad};
use crate::policy::{self, Priority, Route};
use crate::replica::{Handle, Replica};
use crate::repository::Source;
use crate::{Error, Reason, Result, Statistics, lock};

/// What a generation that is under way counts as, in choosing among replicas.
const GENERATION: Duration = Duration::from_millis(1);

/// Tells versions apart in a device's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct VersionId(u64);

pub(crate) struct Version {
    pub(crate) id: VersionId,
    pub(crate) name: String,
    pub(crate) number: u64,
    pub(crate) state: Mutex<VersionState>,
    pub(crate) statistics: Mutex<Statistics>,
    queue: Mutex<Queue>,
}

/// The requests that wait for a load, a session, a plan or a lane.
struct Queue {
    length: usize,
    /// The time that all requests had spent in it when its length last changed.
    waited: Duration,
    changed: Instant,
}

impl Queue {
    fn set_length(&mut self, length: usize) {
        let now = Instant::now();
        self.waited += (now - self.changed) * self.length as u32;
        (self.length, self.changed) = (length, now);
    }
}

#[derive(Default)]
pub(crate) struct VersionState {
    /// Its files as they were last seen, or None if they have gone.
    pub(crate) source: Option<Arc<Source>>,
    /// Those that take new requests. All come from the same files, perhaps not the latest.
    pub(crate) replicas: Vec<Arc<Replica>>,
    pub(crate) loading: Option<PendingLoad>,
    /// How the last load failed, if it did.
    pub(crate) failure: Option<(Option<Arc<Source>>, Error)>,
    pub(crate) needs: Option<Needs>,
    /// Whether an unload call has come since the last load.
    pub(crate) is_unloaded: bool,
    /// The longest queue that a request for no particular device has joined since the last upkeep.
    pub(crate) longest_queue: usize,
}

impl VersionState {
    /// The error that a load of the present files is sure to give.
    pub(crate) fn lasting_failure(&self) -> Option<&Error> {
        let (source, error) = self.failure.as_ref()?;
        (*source == self.source && error.is_lasting()).then_some(error)
    }

    /// Whether its files are there, and not known to fail.
    pub(crate) fn can_load(&self) -> bool {
        self.source.is_some() && self.lasting_failure().is_none()
    }

    /// Whether what is loaded comes from files that have since been replaced.
    pub(crate) fn is_stale(&self) -> bool {
        let loaded = self.replicas.first().map(|replica| &replica.source);
        loaded
            .zip(self.source.as_ref())
            .is_some_and(|(loaded, latest)| loaded != latest)
    }

    pub(crate) fn route(&self, pinned: Option<DeviceId>) -> Option<Handle> {
        if let [only] = &self.replicas[..] {
            return only.suits(pinned).then(|| only.handle());
        }
        let allowed = self.replicas.iter().filter(|replica| replica.suits(pinned));
        let route = |replica: &Arc<Replica>| Route {
            rank: replica.rank,
            backlog: replica.device.lanes.backlog() + GENERATION * replica.generating() as u32,
            cost: lock(&replica.timings).overall().cost,
        };
        let routes: Vec<_> = allowed.clone().map(route).collect();
        allowed
            .clone()
            .nth(policy::route(&routes)?)
            .map(Replica::handle)
    }
}

impl Replica {
    pub(crate) fn suits(&self, pinned: Option<DeviceId>) -> bool {
        pinned.map_or(self.takes_any, |device| device == self.device.id) && !self.device.is_lost()
    }
}

impl Version {
    pub(crate) fn new(name: &str, number: u64) -> Arc<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: VersionId(COUNT.fetch_add(1, Relaxed)),
            name: name.into(),
            number,
            state: Mutex::default(),
            statistics: Mutex::default(),
            queue: Mutex::new(Queue {
                length: 0,
                waited: Duration::ZERO,
                changed: Instant::now(),
            }),
        })
    }

    pub(crate) fn waiting(&self) -> usize {
        lock(&self.queue).length
    }

    /// The time that all requests have spent waiting, with those that still do.
    pub(crate) fn waited(&self) -> Duration {
        let queue = lock(&self.queue);
        queue.waited + queue.changed.elapsed() * queue.length as u32
    }

    /// Requests of low priority may fill only half of the queue, so that they can't shut others out.
    pub(crate) fn join_queue(self: &Arc<Self>, limit: usize, priority: Priority) -> Result<Place> {
        let (limit, whose) = match priority {
            Priority::Low => (limit.div_ceil(2), " for low priority"),
            _ => (limit, ""),
        };
        let mut queue = lock(&self.queue);
        let length = queue.length;
        if length >= limit {
            let message =
                format!("its queue is full at {limit}{whose}; retry later, or raise --max-queue");
            return Err(Error::new(Reason::QueueFull, message));
        }
        queue.set_length(length + 1);
        Ok(Place(self.clone()))
    }

    pub(crate) fn is_loaded(&self) -> bool {
        !lock(&self.state).replicas.is_empty()
    }

    /// Whether it is not loaded, and its files have gone or are known not to load.
    pub(crate) fn cannot_load(&self) -> bool {
        let state = lock(&self.state);
        state.replicas.is_empty() && !state.can_load()
    }

    /// Turns new requests away from the replicas that `which` picks. Each is freed once it has been
    /// dropped here and its calls and sessions have ended.
    pub(crate) fn retire(&self, which: impl Fn(&Arc<Replica>) -> bool) -> Vec<Arc<Replica>> {
        lock(&self.state)
            .replicas
            .extract_if(.., |replica| which(replica))
            .collect()
    }
}

/// A place in a version's queue, given up when the call starts to run.
pub(crate) struct Place(Arc<Version>);

impl Drop for Place {
    fn drop(&mut self) {
        let mut queue = lock(&self.0.queue);
        let length = queue.length;
        queue.set_length(length - 1);
    }
}
