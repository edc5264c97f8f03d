//! What the pool does by itself as time passes.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use pteron_devices::HostBuffer;
use tokio::time::{Instant, sleep};

use super::Pool;
use crate::device::OpenDevice;
use crate::loader::Purpose;
use crate::policy::{self, Presence, Spread};
use crate::version::Version;
use crate::{Result, lock};

const TICK: Duration = Duration::from_secs(1);

/// While nothing changes, the pause after a poll is at least this many times what listing took,
/// which keeps polling well under 1% of a core.
const POLL_SPARSENESS: u32 = 200;
/// A slow listing is mostly waiting, so it stretches the pause no further than this.
const LONGEST_STRETCH: Duration = Duration::from_secs(30);

impl Pool {
    /// Keeps sessions, placement and the catalog up to date, until it is dropped. Each has a loop of
    /// its own, so that a long load holds no other up.
    pub async fn maintain(&self) {
        let sessions = async {
            loop {
                sleep(TICK).await;
                self.tidy().await;
            }
        };
        let replicas = async {
            loop {
                sleep(TICK).await;
                self.rebalance().await;
            }
        };
        tokio::join!(sessions, replicas, self.poll_for_ever());
    }

    /// Ends idle sessions, frees spare buffers, clears lost devices, and relieves those that are under pressure.
    pub async fn tidy(&self) {
        let room = &self.loader.room;
        room.sessions.end_stale();
        HostBuffer::sweep();
        for version in self.loaded_versions() {
            let lost = version.retire(|replica| replica.device.is_lost());
            if !lost.is_empty() {
                room.free(lost).await;
            }
        }
        for device in &room.devices.open {
            room.relieve(device.id).await;
        }
    }

    /// Adds replicas for long queues, moves models to better devices, and drops spare replicas.
    pub async fn rebalance(&self) {
        for version in self.loaded_versions() {
            let (spread, surplus) = {
                let mut state = lock(&version.state);
                let presence = state.replicas.iter().map(|replica| Presence {
                    rank: replica.rank,
                    unused: replica.activity().unused(),
                });
                let presence: Vec<_> = presence.collect();
                let spread = policy::spread(&presence, mem::take(&mut state.longest_queue));
                let is_current = state.source.is_some() && !state.is_stale();
                let surplus = policy::surplus(&presence).map(|at| state.replicas.remove(at));
                (if is_current { spread } else { Spread::Nowhere }, surplus)
            };

            if let Some(replica) = surplus {
                let (model, device) = (&version.name, replica.device.name());
                tracing::info!(
                    model,
                    version = version.number,
                    device,
                    "dropped an idle replica"
                );
                self.loader.room.free(vec![replica]).await;
            } else if spread != Spread::Nowhere && self.loader.has_room_to_spread(&version, spread)
            {
                let _ = self.loader.obtain(&version, Purpose::Spread(spread)).await;
            }
        }
    }

    /// Looks at the repository once, and says how long to wait before the next look. A change takes
    /// effect at the second poll that finds the same files.
    pub async fn poll(&self) -> Result<Duration> {
        let began = Instant::now();
        let scan = self.loader.repository.scan(None).await?;
        let stretched = (began.elapsed() * POLL_SPARSENESS).min(LONGEST_STRETCH);
        let interval = self.loader.options.poll;
        Ok(match self.catalog.follow(scan, &self.loader).await {
            true => interval,
            false => interval.max(stretched),
        })
    }

    async fn poll_for_ever(&self) {
        let interval = self.loader.options.poll;
        if interval.is_zero() {
            return;
        }
        let (mut pause, mut is_failing) = (interval, false);
        loop {
            sleep(pause).await;
            let polled = self.poll().await;
            match &polled {
                Ok(next) => pause = *next,
                Err(_) if is_failing => {}
                Err(error) => tracing::warn!(
                    reason = error.to_string(),
                    "serving the models that were last seen"
                ),
            }
            is_failing = polled.is_err();
        }
    }

    /// Ends once every device that takes unpinned requests has failed for good, or any discrete one
    /// has: its driver is then of no use to this process, and only a restart brings it back.
    pub async fn until_out_of_service(&self) {
        let open = &self.loader.room.devices.open;
        let lost = async |device: &Arc<OpenDevice>| {
            let _ = device.fault.subscribe().wait_for(Option::is_some).await;
        };
        let general = open.iter().filter(|device| device.takes_any);
        let discrete = open.iter().filter(|device| device.descriptor.is_discrete());
        let mut discrete: FuturesUnordered<_> = discrete.map(lost).collect();
        tokio::select! {
            _ = join_all(general.map(lost)) => {}
            Some(()) = discrete.next() => {}
        }
    }

    fn loaded_versions(&self) -> Vec<Arc<Version>> {
        let replicas = self.loader.room.replicas();
        let versions = replicas
            .iter()
            .filter_map(|replica| Some((replica.version_id, replica.version.upgrade()?)));
        versions.collect::<HashMap<_, _>>().into_values().collect()
    }
}
