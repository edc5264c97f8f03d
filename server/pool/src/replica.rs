//! The copy of a model that lives on one device.

use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use pteron_devices::{ByteCount, Owner};
use pteron_runtime::{Call, Model, Prepared};
use pteron_tensor::EValue;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::device::OpenDevice;
use crate::error::contain;
use crate::policy::{Rank, Size, Timing, Timings};
use crate::repository::Source;
use crate::text::TextModel;
use crate::version::{Version, VersionId};
use crate::{Description, PlacementNote, Result, lock};

pub(crate) struct Replica {
    /// These two come before `owner`, so that they are dropped first and are no leak.
    pub(crate) model: Arc<dyn Model>,
    pub(crate) text: Option<TextModel>,
    pub(crate) owner: Owner,
    pub(crate) description: Arc<Description>,
    pub(crate) device: Arc<OpenDevice>,
    pub(crate) version: Weak<Version>,
    pub(crate) version_id: VersionId,
    pub(crate) source: Arc<Source>,
    pub(crate) rank: Rank,
    /// Whether it may get requests that name no device.
    pub(crate) takes_any: bool,
    pub(crate) placement: Vec<PlacementNote>,
    /// The size of one session's state.
    pub(crate) state_size: ByteCount,
    pub(crate) activity: Mutex<Activity>,
    pub(crate) timings: Mutex<Timings>,
    /// Held while a plan compiles, so that requests that need the same plan share it.
    pub(crate) compiling: Arc<tokio::sync::Mutex<()>>,
    /// How many of the model's plans and guard misses are in its version's statistics.
    pub(crate) reported: Mutex<(u64, u64)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Activity {
    pub(crate) handles: usize,
    /// Those of the handles that won't go by waiting.
    pub(crate) holds: usize,
    pub(crate) last_used: Instant,
}

impl Default for Activity {
    fn default() -> Self {
        Self {
            handles: 0,
            holds: 0,
            last_used: Instant::now(),
        }
    }
}

impl Activity {
    /// Zero while the replica is in use.
    pub(crate) fn unused(&self) -> Duration {
        match self.handles {
            0 => self.last_used.elapsed(),
            _ => Duration::ZERO,
        }
    }
}

impl Replica {
    pub(crate) fn activity(&self) -> Activity {
        *lock(&self.activity)
    }

    /// For a request.
    pub(crate) fn handle(self: &Arc<Self>) -> Handle {
        Handle::new(self, false)
    }

    /// For a session, or whatever else must not be waited for.
    pub(crate) fn hold(self: &Arc<Self>) -> Handle {
        Handle::new(self, true)
    }

    /// Brings the version's statistics, which outlive the replica, up to date with the model's counts.
    pub(crate) fn report_plans(&self) {
        let Some(version) = self.version.upgrade() else {
            return;
        };
        let (mut reported, mut statistics) = (lock(&self.reported), lock(&version.statistics));
        let (plans, misses) = (self.model.plans_compiled(), self.model.guard_misses());
        statistics.plans_compiled += plans - reported.0;
        statistics.guard_misses += misses - reported.1;
        *reported = (plans, misses);
    }

    pub(crate) fn record_run(&self, size: Size, run: Timing, calls: usize) {
        if let Some(version) = self.version.upgrade() {
            let mut statistics = lock(&version.statistics);
            statistics
                .batches
                .entry(calls)
                .or_default()
                .add(run.latency);
        }
        lock(&self.timings).add(size, run);
    }

    /// Checks the inputs and finds their plan, which is compiled off this thread if need be.
    pub(crate) async fn prepare(
        self: &Arc<Self>,
        method: usize,
        inputs: &[EValue],
    ) -> Result<Call> {
        if let Prepared::Ready(call) = contain(|| Ok(self.model.prepare(method, inputs)?))? {
            return Ok(call);
        }

        let inputs = inputs.to_vec();
        let compile = self.compile(move |model| match model.prepare(method, &inputs)? {
            Prepared::Ready(call) => Ok(call),
            Prepared::NeedsPlan => model.specialize(method, &inputs),
        });
        Box::pin(compile).await
    }

    /// Runs `compile` off this thread, once the model's earlier compilations have ended.
    pub(crate) async fn compile(
        self: &Arc<Self>,
        compile: impl FnOnce(&dyn Model) -> pteron_graph::Result<Call> + Send + 'static,
    ) -> Result<Call> {
        let turn = self.compiling.clone().lock_owned().await;
        self.off_thread(move |model| {
            let _turn = turn;
            Ok(compile(model)?)
        })
        .await
    }

    /// Does blocking work that leases from the model's account.
    pub(crate) async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&dyn Model) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let replica = self.handle();
        spawn_blocking(move || replica.watching(work)).await?
    }

    pub(crate) fn watching<T>(&self, work: impl FnOnce(&dyn Model) -> Result<T>) -> Result<T> {
        let watch = self.owner.account().watch();
        contain(|| work(&*self.model)).map_err(|error| {
            self.device.note(&error);
            error.short_of(watch.shortage())
        })
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.report_plans();
    }
}

/// Keeps a replica alive, and marks it as in use.
pub(crate) struct Handle {
    replica: Arc<Replica>,
    holds: bool,
}

impl Handle {
    fn new(replica: &Arc<Replica>, holds: bool) -> Self {
        let mut activity = lock(&replica.activity);
        activity.handles += 1;
        activity.holds += usize::from(holds);
        let replica = replica.clone();
        Self { replica, holds }
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        Self::new(&self.replica, self.holds)
    }
}

impl Deref for Handle {
    type Target = Arc<Replica>;

    fn deref(&self) -> &Arc<Replica> {
        &self.replica
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut activity = lock(&self.replica.activity);
        activity.handles -= 1;
        activity.holds -= usize::from(self.holds);
        activity.last_used = Instant::now();
    }
}
