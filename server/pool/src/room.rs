//! Makes room on devices. The placement policy says where and how, and this does it.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use pteron_devices::{ByteCount, DeviceId, MemoryKind, Owner};
use tokio::sync::OwnedMutexGuard;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use crate::device::{Devices, OpenDevice};
use crate::error::Cause;
use crate::policy::{self, Candidate, Effort, LONG_IDLE, Occupant, Occupation, Rank, Step};
use crate::replica::{Handle, Replica};
use crate::session_table::SessionTable;
use crate::version::VersionId;
use crate::{Error, PlacementNote, Reason, Result, lock};

/// How long busy models are waited for before one is made to leave.
const PATIENCE: Duration = Duration::from_secs(1);
/// Memory comes free in too many ways for each to announce it, such as a reply leaving the socket.
const RECHECK: Duration = Duration::from_millis(2);
/// How often one call is tried again after room was made for it.
const MAX_RETRIES: usize = 16;

/// A device that could take a demand, and how much it would need there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Site {
    pub(crate) device: DeviceId,
    pub(crate) rank: Rank,
    pub(crate) need: ByteCount,
}

/// How far a demand for memory may go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Means {
    pub(crate) effort: Effort,
    /// Whether it must stay below the pressure threshold.
    pub(crate) is_optional: bool,
    /// A version that must not make way.
    pub(crate) spares: Option<VersionId>,
}

impl Means {
    pub(crate) fn up_to(effort: Effort) -> Self {
        Self {
            effort,
            is_optional: false,
            spares: None,
        }
    }
}

pub(crate) struct Reservation {
    pub(crate) site: Site,
    pub(crate) owner: Owner,
    /// A verdict on each of the sites.
    pub(crate) notes: Vec<PlacementNote>,
}

/// The right to wait for memory. Two that waited at once could each hold what the other needs.
pub(crate) type Exclusive = OwnedMutexGuard<()>;

pub(crate) struct Room {
    pub(crate) devices: Devices,
    pub(crate) sessions: Arc<SessionTable>,
    /// How long anything waits for memory.
    pub(crate) memory_wait: Duration,
    /// Every replica that holds memory, including those that take no new requests.
    replicas: Mutex<Vec<Weak<Replica>>>,
    parked: Owner,
    exclusive: Arc<tokio::sync::Mutex<()>>,
    release_freed_memory: fn(),
}

/// The sites as the policy sees them, and the replicas that their occupants stand for.
struct Survey {
    candidates: Vec<Candidate>,
    replicas: Vec<Vec<Weak<Replica>>>,
}

/// The remedies that have been used up.
#[derive(Clone, Copy, Default)]
struct Spent {
    shrinking: bool,
    parking: bool,
}

impl Room {
    pub(crate) fn new(
        devices: Devices,
        sessions: Arc<SessionTable>,
        memory_wait: Duration,
        release_freed_memory: fn(),
    ) -> Self {
        Self {
            parked: devices.ledger.open(devices.host, "idle sessions"),
            devices,
            sessions,
            memory_wait,
            replicas: Mutex::default(),
            exclusive: Arc::default(),
            release_freed_memory,
        }
    }

    pub(crate) fn register(&self, replica: &Arc<Replica>) {
        let mut replicas = lock(&self.replicas);
        replicas.retain(|replica| replica.strong_count() > 0);
        replicas.push(Arc::downgrade(replica));
    }

    pub(crate) fn replicas(&self) -> Vec<Arc<Replica>> {
        lock(&self.replicas)
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    pub(crate) async fn exclusive(&self) -> Exclusive {
        self.exclusive.clone().lock_owned().await
    }

    pub(crate) fn is_contended(&self) -> bool {
        self.exclusive.try_lock().is_err()
    }

    /// Whether [`Self::reserve`] would find room as things stand.
    pub(crate) fn check(&self, sites: &[Site], means: Means) -> Result<()> {
        let survey = self.survey(sites, means, Spent::default());
        let choice = policy::choose(&survey.candidates, means.effort);
        choice
            .map(drop)
            .ok_or_else(|| self.refusal(sites, &survey, means.effort))
    }

    /// Chooses among `sites`, makes room there, and sets it aside for a new owner.
    pub(crate) async fn reserve(
        &self,
        owner: &str,
        sites: &[Site],
        means: Means,
    ) -> Result<Reservation> {
        let (began, mut spent) = (Instant::now(), Spent::default());
        let mut first_choice: Option<(usize, Vec<Candidate>)> = None;
        loop {
            let mut survey = self.survey(sites, means, spent);
            let (effort, mut choice) = (self.effort(means, began), None);
            let reserved = self.devices.ledger.select_and_reserve(owner, |free| {
                for (candidate, site) in survey.candidates.iter_mut().zip(sites) {
                    candidate.free = candidate.free.min(free[site.device.0]);
                }
                choice = policy::choose(&survey.candidates, effort);
                let (site, candidate) = (sites[choice?], &survey.candidates[choice?]);
                (candidate.free >= candidate.need).then_some((site.device, site.need))
            });
            let at = choice.ok_or_else(|| self.refusal(sites, &survey, effort))?;

            // The explanation is of the devices as they were before anything made way.
            first_choice.take_if(|first| first.0 != at);
            let (_, candidates) =
                first_choice.get_or_insert_with(|| (at, survey.candidates.clone()));
            if let Some(owner) = reserved {
                let note = |(site, candidate): (&Site, _)| PlacementNote {
                    device: self.devices.ledger.descriptor(site.device).name.clone(),
                    reason: policy::explain(candidate, &candidates[at]),
                };
                let (site, notes) = (
                    sites[at],
                    sites.iter().zip(&*candidates).map(note).collect(),
                );
                return Ok(Reservation { site, owner, notes });
            }
            let step = survey.candidates[at].next_step(began.elapsed() >= PATIENCE);
            self.take(step, sites[at].device, &survey.replicas[at], &mut spent)
                .await;
        }
    }

    /// Frees `need` on a device for a call, which is about to lease it by itself.
    pub(crate) async fn clear(
        &self,
        device: DeviceId,
        need: ByteCount,
        means: Means,
    ) -> Result<()> {
        let (began, mut spent) = (Instant::now(), Spent::default());
        let sites = [Site {
            device,
            rank: Rank::of(0),
            need,
        }];
        // Shrinking is the last step, and what the arenas then take back is for calls like this one.
        while !spent.shrinking {
            let (survey, effort) = (self.survey(&sites, means, spent), self.effort(means, began));
            let candidate = &survey.candidates[0];
            if candidate.room(effort) < candidate.need {
                return Err(self.refusal(&sites, &survey, effort));
            }
            if candidate.free >= candidate.need {
                break;
            }
            let step = candidate.next_step(began.elapsed() >= PATIENCE);
            self.take(step, device, &survey.replicas[0], &mut spent)
                .await;
        }
        Ok(())
    }

    /// Brings a device below its pressure threshold, as far as that harms nobody.
    pub(crate) async fn relieve(&self, device: DeviceId) {
        let (rank, need, mut spent) = (Rank::of(0), ByteCount::ZERO, Spent::default());
        while self.devices.is_under_pressure(device) {
            let survey = self.survey(
                &[Site { device, rank, need }],
                Means::up_to(Effort::Unused),
                spent,
            );
            let Some(step) = survey.candidates[0].gentle_step() else {
                return;
            };
            self.take(step, device, &survey.replicas[0], &mut spent)
                .await;
        }
    }

    /// Drops replicas off the I/O threads, and hands their memory back to the system.
    pub(crate) async fn free(&self, replicas: Vec<Arc<Replica>>) {
        let release = self.release_freed_memory;
        let free = move || {
            drop(replicas);
            release();
        };
        let _ = spawn_blocking(free).await;
    }

    fn effort(&self, means: Means, began: Instant) -> Effort {
        match began.elapsed() < self.memory_wait {
            true => means.effort,
            false => means.effort.min(Effort::Unused),
        }
    }

    async fn take(
        &self,
        step: Step,
        device: DeviceId,
        replicas: &[Weak<Replica>],
        spent: &mut Spent,
    ) {
        match step {
            Step::ShrinkArenas => {
                spent.shrinking = true;
                self.devices.open[device.0].lanes.shrink().await;
            }
            Step::ParkSession => {
                spent.parking = !self.sessions.park_one(device, self.parked.account()).await
            }
            Step::Evict(at) => self.evict(&replicas[at]).await,
            Step::Wait => sleep(RECHECK).await,
        }
    }

    async fn evict(&self, replica: &Weak<Replica>) {
        let Some(version) = replica
            .upgrade()
            .and_then(|replica| replica.version.upgrade())
        else {
            return;
        };
        let evicted = version.retire(|other| Arc::as_ptr(other) == replica.as_ptr());
        for replica in &evicted {
            lock(&version.statistics).evictions += 1;
            let (model, device) = (&version.name, replica.device.name());
            tracing::info!(model, version = version.number, device, "evicted");
        }
        self.free(evicted).await;
    }

    fn survey(&self, sites: &[Site], means: Means, spent: Spent) -> Survey {
        let (all, devices) = (self.replicas(), &self.devices);
        let describe = |&Site { device, rank, need }: &Site| {
            let here = all.iter().filter(|replica| replica.device.id == device);
            let usage = devices.ledger.usage(device);
            let free = devices
                .ledger
                .descriptor(device)
                .limit
                .saturating_sub(usage.total());
            let unless = |unavailable, bytes| if unavailable { ByteCount::ZERO } else { bytes };
            let candidate = Candidate {
                rank,
                need: need + unless(!means.is_optional, devices.headroom(device)),
                free: free.min(devices.real_free(device)),
                arenas: unless(
                    spent.shrinking || means.is_optional,
                    usage.of(MemoryKind::Arena),
                ),
                idle_state: unless(
                    spent.parking || means.effort < Effort::Unused,
                    self.sessions.idle_state(device),
                ),
                passing: usage.of(MemoryKind::Outputs) + usage.of(MemoryKind::Loading),
                occupants: here
                    .clone()
                    .map(|replica| occupant(replica, means.spares))
                    .collect(),
            };
            (candidate, here.map(Arc::downgrade).collect())
        };
        let (candidates, replicas) = sites.iter().map(describe).unzip();
        Survey {
            candidates,
            replicas,
        }
    }

    fn refusal(&self, sites: &[Site], survey: &Survey, effort: Effort) -> Error {
        let limit = |site: &Site| self.devices.ledger.descriptor(site.device).limit;
        let reason = |(site, candidate): (&Site, &Candidate)| {
            let device = &self.devices.ledger.descriptor(site.device).name;
            let (need, room, limit) = (site.need, candidate.room(effort), limit(site));
            format!(
                "{device} is out of memory: {need} is needed, but only {room} of {limit} is free or \
                 can be freed; raise the cap with --device {device},memory=SIZE"
            )
        };
        let reasons: Vec<_> = sites.iter().zip(&survey.candidates).map(reason).collect();
        let cause = match sites.iter().any(|site| site.need <= limit(site)) {
            true => Cause::Crowded,
            false => Cause::Passing,
        };
        Error::new(Reason::DeviceLimit, reasons.join(". ")).caused_by(cause)
    }
}

fn occupant(replica: &Arc<Replica>, spared: Option<VersionId>) -> Occupant {
    let (is_routed, can_reload) = replica.version.upgrade().map_or((false, false), |version| {
        let state = lock(&version.state);
        let is_routed = state
            .replicas
            .iter()
            .any(|other| Arc::ptr_eq(other, replica));
        (is_routed, state.can_load())
    });
    let activity = replica.activity();
    let occupation = match () {
        () if activity.holds > 0 => Occupation::Held,
        () if !is_routed => Occupation::Leaving,
        () if spared == Some(replica.version_id) => Occupation::Held,
        () if !can_reload && activity.unused() < LONG_IDLE => Occupation::Held,
        () if activity.handles > 0 => Occupation::Busy,
        () => Occupation::Unused,
    };
    Occupant {
        size: replica.owner.account().used(),
        occupation,
        age: activity.last_used.elapsed(),
    }
}

/// Makes room for work on a loaded model, each time that it runs out of memory.
#[derive(Default)]
pub(crate) struct Retries {
    count: usize,
    first_short: Option<Instant>,
    /// So that nobody waits for this model to fall idle while this waits for them.
    hold: Option<Handle>,
    /// Kept until the work is done, so that no load takes the room first.
    exclusive: Option<Exclusive>,
}

impl Retries {
    /// Ok if the work that failed with `error` should be tried again, and otherwise that error.
    pub(crate) async fn after(
        &mut self,
        error: Error,
        replica: &Arc<Replica>,
        room: &Room,
    ) -> Result<()> {
        let OpenDevice { id, descriptor, .. } = &*replica.device;
        let weights = replica.owner.account().usage().of(MemoryKind::Weights);
        let need = error
            .shortage()
            .filter(|&need| need + weights <= descriptor.limit);
        self.count += 1;
        let Some(need) = need.filter(|_| self.count <= MAX_RETRIES) else {
            return Err(error);
        };

        if replica.device.lanes.keep_to_one().await {
            return Ok(());
        }

        let first_short = *self.first_short.get_or_insert_with(Instant::now);
        self.hold = Some(replica.hold());
        if self.exclusive.is_none() {
            if self.count == 1
                && room
                    .clear(*id, need, Means::up_to(Effort::Unused))
                    .await
                    .is_ok()
            {
                return Ok(());
            }
            self.exclusive = Some(room.exclusive().await);
        }
        // Time behind others counts, or each of many starved calls would wait in full in its turn.
        let effort = room.effort(Means::up_to(Effort::Wait), first_short);
        room.clear(*id, need, Means::up_to(effort)).await
    }
}
