//! One try at a load: read, choose a device and reserve, compile, warm up, and take traffic.

use std::sync::Arc;

use pteron_devices::{ByteCount, DeviceId};
use pteron_runtime::LoadOptions;
use tokio::task::spawn_blocking;

use super::{Loader, Purpose};
use crate::device::OpenDevice;
use crate::error::{Cause, contain};
use crate::job::{self, Mode, Work};
use crate::policy::{Priority, Rank, Spread};
use crate::replica::{Handle, Replica};
use crate::repository::{Parsed, Source};
use crate::room::{Exclusive, Means, Reservation, Site};
use crate::version::Version;
use crate::{Error, PlacementNote, Reason, Result, lock, model_toml, text};

/// How often a load, or a call that warms it up, may find that it needs more than it thought.
const MAX_TRIES: usize = 32;

/// How often a GPU may refuse one load its memory before the load goes elsewhere.
const MAX_REFUSALS: usize = 2;

/// What reading a version's files has taught about where they can go, so that a load that would
/// find no room is refused without reading them again.
#[derive(Clone)]
pub(crate) struct Needs {
    source: Arc<Source>,
    pinned: Option<DeviceId>,
    preferred: Option<DeviceId>,
    /// The peak of a load on each device: an estimate until one has been tried there.
    memory: Vec<ByteCount>,
}

impl Loader {
    pub(super) async fn attempt(
        &self,
        version: &Arc<Version>,
        source: &Arc<Source>,
        purpose: Purpose,
        _: &Exclusive,
    ) -> Result<Handle> {
        let means = purpose.means();
        let known = lock(&version.state).needs.clone();
        let known = known.filter(|needs| needs.source == *source);
        if let Some(needs) = &known {
            self.room
                .check(&self.sites(version, needs, purpose)?.0, means)?;
        }

        let parsed = Arc::new(self.read(version, source, means).await?);
        let mut needs = known.map_or_else(|| self.estimate(source, &parsed), Ok)?;
        let result = self.place(version, &parsed, &mut needs, purpose).await;
        drop(parsed);

        let outdated = {
            let mut state = lock(&version.state);
            state.needs = Some(needs);
            if let Ok(replica) = &result {
                self.room.register(replica);
                state.replicas.push(Arc::clone(replica));
                state.failure = None;
                state.is_unloaded = false;
            }
            state
                .replicas
                .extract_if(.., |old| result.is_ok() && old.source != *source)
                .collect()
        };
        self.room.free(outdated).await;
        result
    }

    async fn read(&self, version: &Version, source: &Source, means: Means) -> Result<Parsed> {
        let host = Site {
            device: self.room.devices.host,
            rank: Rank::of(0),
            need: source.memory_to_read(),
        };
        let name = format!("the files of {}/{}", version.name, version.number);
        let reservation = self.room.reserve(&name, &[host], means).await?;
        self.repository
            .read(source, &self.engine, reservation.owner.account())
            .await
    }

    fn estimate(
        &self,
        source: &Arc<Source>,
        Parsed {
            program, settings, ..
        }: &Parsed,
    ) -> Result<Needs> {
        let devices = &self.room.devices;
        let pinned = settings
            .device
            .as_deref()
            .map(|name| devices.find(name))
            .transpose();
        let pinned = pinned.map_err(|error| {
            Error::new(error.reason, format!("{}: {error}", model_toml::FILE_NAME))
        })?;
        let preferred = settings.prefer_device.as_deref().and_then(|name| {
            let warn =
                |error: &Error| tracing::warn!(reason = error.to_string(), "ignored prefer_device");
            devices.find(name).inspect_err(warn).ok()
        });

        let estimate = |on: &Arc<OpenDevice>| {
            let beside = if on.descriptor.is_discrete() {
                0
            } else {
                program.size_in_bytes()
            };
            contain(|| Ok(on.device.estimate(&**program) + beside.into()))
        };
        Ok(Needs {
            source: source.clone(),
            pinned: pinned.map(|device| device.id),
            preferred: preferred.map(|device| device.id),
            memory: devices.open.iter().map(estimate).collect::<Result<_>>()?,
        })
    }

    /// The devices that may take the replica, and why each of the others may not.
    fn sites(
        &self,
        version: &Version,
        needs: &Needs,
        purpose: Purpose,
    ) -> Result<(Vec<Site>, Vec<PlacementNote>)> {
        let open = &self.room.devices.open;
        if let Some((pinned, asked)) = needs.pinned.zip(purpose.pinned())
            && pinned != asked
        {
            let (pinned, asked) = (open[pinned.0].name(), open[asked.0].name());
            return Err(Error::invalid(format!(
                "its model.toml pins it to {pinned}, so it can't run on {asked}"
            )));
        }
        let pinned = needs.pinned.or(purpose.pinned());
        pinned.map_or(Ok(()), |device| open[device.0].check())?;

        let (mut sites, mut notes) = (Vec::new(), Vec::new());
        let taken: Vec<_> = lock(&version.state)
            .replicas
            .iter()
            .map(|replica| replica.device.id)
            .collect();
        for on in open {
            let rank = needs.rank(on);
            let bar = match purpose {
                _ if on.is_lost() => "out of service",
                _ if pinned.is_some_and(|pinned| pinned != on.id) => {
                    "the model is pinned elsewhere"
                }
                _ if pinned.is_none() && !needs.takes_any(on) => "CPU fallback is off",
                Purpose::Spread(_) if taken.contains(&on.id) => "it has a replica already",
                Purpose::Spread(Spread::Above(best)) if rank <= best => {
                    "no better than the model's present device"
                }
                _ => {
                    sites.push(Site {
                        device: on.id,
                        rank,
                        need: needs.memory[on.id.0],
                    });
                    continue;
                }
            };
            notes.push(PlacementNote {
                device: on.name().into(),
                reason: bar.into(),
            });
        }

        if sites.is_empty() {
            let notes: Vec<_> = notes
                .iter()
                .map(|note| format!("{}: {}", note.device, note.reason))
                .collect();
            return Err(Error::new(
                Reason::DeviceLost,
                format!("no device can take it ({})", notes.join("; ")),
            ));
        }
        Ok((sites, notes))
    }

    /// Whether another replica could be loaded now, judged without reading anything.
    pub(crate) fn has_room_to_spread(&self, version: &Version, spread: Spread) -> bool {
        let (purpose, needs) = (Purpose::Spread(spread), lock(&version.state).needs.clone());
        let sites = needs.and_then(|needs| self.sites(version, &needs, purpose).ok());
        sites.is_some_and(|(sites, _)| self.room.check(&sites, purpose.means()).is_ok())
    }

    async fn place(
        &self,
        version: &Arc<Version>,
        parsed: &Arc<Parsed>,
        needs: &mut Needs,
        purpose: Purpose,
    ) -> Result<Handle> {
        let (name, means) = (
            format!("{}/{}", version.name, version.number),
            purpose.means(),
        );
        // Each time that a GPU has refused memory that it seemed to have.
        let (mut tries, mut refusals) = (0, Vec::new());
        let may_try = |refusals: &[DeviceId], site: &Site| {
            refusals.iter().filter(|&&on| on == site.device).count() < MAX_REFUSALS
        };
        loop {
            let (mut sites, mut barred) = self.sites(version, needs, purpose)?;
            sites.retain(|site| may_try(&refusals, site));
            let mut reservation = self.room.reserve(&name, &sites, means).await?;
            reservation.notes.append(&mut barred);
            let device = reservation.site.device;

            let result = match self.compile(version, parsed, needs, reservation).await {
                Ok(replica) => self.warm_up(&replica, means).await.map(|()| replica),
                Err(error) => Err(error),
            };
            tries += 1;
            let need = &mut needs.memory[device.0];
            match result {
                Ok(replica) => {
                    *need = replica.owner.account().peak();
                    return Ok(replica);
                }
                Err(error) => match error.shortage() {
                    Some(more) if tries < MAX_TRIES && more > *need => *need = more,
                    None if error.reason == Reason::DeviceLost => {}
                    Some(_) => {
                        refusals.push(device);
                        let is_gpu = self.room.devices.ledger.descriptor(device).is_discrete();
                        if !is_gpu || !sites.iter().any(|site| may_try(&refusals, site)) {
                            return Err(error.caused_by(Cause::Crowded));
                        }
                    }
                    None => return Err(error),
                },
            }
        }
    }

    async fn compile(
        &self,
        version: &Arc<Version>,
        parsed: &Arc<Parsed>,
        needs: &Needs,
        reservation: Reservation,
    ) -> Result<Handle> {
        let Reservation { site, owner, notes } = reservation;
        let on = self.room.devices.open[site.device.0].clone();
        let options = LoadOptions {
            max_batch: parsed.settings.max_batch.unwrap_or(self.options.max_batch),
            precision: parsed.settings.precision,
            text: parsed.wants_decoder(),
        };

        let (device, parsed, account) =
            (on.device.clone(), parsed.clone(), owner.account().clone());
        let release_freed_memory = self.engine.release_freed_memory;
        let compile = move || {
            let watch = account.watch();
            let short = |error: Error| error.short_of(watch.shortage());
            let model = device.load(parsed.program.clone(), account.clone(), &options);
            let model = model.map_err(Error::from).map_err(short)?;
            let state_size = model.is_stateful().then(|| model.report(0).state);
            let text = parsed.open_text(&*model, &account, options.max_batch);
            if parsed.wants_decoder() {
                release_freed_memory();
            }
            Ok::<_, Error>((model, state_size.unwrap_or_default(), text.map_err(short)?))
        };
        let (model, state_size, (description, text)) = spawn_blocking(compile)
            .await?
            .inspect_err(|error| on.note(error))?;
        owner.end_reservation();
        if let Some(reason) = &description.text_problem {
            tracing::warn!(
                model = version.name,
                version = version.number,
                reason,
                "serves only tensors"
            );
        }
        if let Some(reason) = model
            .decoder()
            .ok()
            .and_then(|decoder| decoder.runs_apart())
        {
            let reason = reason.to_string();
            tracing::info!(
                model = version.name,
                version = version.number,
                reason,
                "generations share no steps"
            );
        }

        let replica = Replica {
            model,
            text,
            owner,
            description: Arc::new(description),
            version: Arc::downgrade(version),
            version_id: version.id,
            source: needs.source.clone(),
            rank: site.rank,
            takes_any: needs.takes_any(&on),
            device: on,
            placement: notes,
            state_size,
            activity: Default::default(),
            timings: Default::default(),
            compiling: Arc::default(),
            reported: Default::default(),
        };
        Ok(Arc::new(replica).handle())
    }

    /// Runs each method once, so that the first real call is as quick as the rest. A text model only
    /// draws a token, since a call of its method takes the cache of a full context.
    async fn warm_up(&self, replica: &Handle, means: Means) -> Result<()> {
        if !self.options.warm_up {
            return Ok(());
        }
        if replica.text.is_some() {
            return self
                .rehearse(replica, means, || text::warm_up(replica))
                .await;
        }
        for method in 0..replica.description.methods.len() {
            let Some(inputs) = replica
                .off_thread(move |model| Ok(model.warm_up_inputs(method)))
                .await?
            else {
                continue;
            };
            let run = || async {
                let work = Work {
                    call: replica.prepare(method, &inputs).await?,
                    size: job::size_of_call(method, &inputs),
                    turn: None,
                    replica: replica.clone(),
                    mode: Mode::WarmUp,
                    priority: Priority::Normal,
                    deadline: None,
                    place: None,
                };
                work.run().await.0
            };
            self.rehearse(replica, means, run).await?;
        }
        Ok(())
    }

    /// Makes room until `run` has it. A shortage that it reports includes the model itself.
    async fn rehearse<T, F: Future<Output = Result<T>>>(
        &self,
        replica: &Handle,
        means: Means,
        run: impl Fn() -> F,
    ) -> Result<()> {
        let mut tries = 0;
        // Zeros need not be inputs that the method accepts.
        while let Some(error) = run().await.err()
            && error.reason != Reason::InvalidInput
        {
            let Some(need) = error.shortage() else {
                return Err(error);
            };
            tries += 1;
            let device = replica.device.id;
            if tries > MAX_TRIES || self.room.clear(device, need, means).await.is_err() {
                let need = replica.owner.account().used() + need;
                return Err(error.caused_by(Cause::Shortage(need)));
            }
        }
        Ok(())
    }
}

impl Needs {
    fn rank(&self, on: &OpenDevice) -> Rank {
        Rank {
            preferred: self.preferred == Some(on.id),
            priority: on.descriptor.priority,
        }
    }

    fn takes_any(&self, on: &OpenDevice) -> bool {
        on.takes_any || [self.pinned, self.preferred].contains(&Some(on.id))
    }
}
