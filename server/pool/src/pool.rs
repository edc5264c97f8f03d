use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pteron_devices::{DeviceDescriptor, DeviceMemoryManager, DeviceSpec, Usage, host_memory};
use pteron_runtime::DeviceOptions;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::lanes::{Lanes, ModelId};
use crate::replica::OpenDevice;
use crate::request::{Record, within};
use crate::session::{Contents, Live, Turn};
use crate::session_table::SessionTable;
use crate::slot::{Slot, Version};
use crate::{
    Description, Engine, Error, Quoted, Reason, Repository, Request, Result, Sequence, Session,
    Statistics, Terms,
};

#[derive(Clone, Debug)]
pub struct PoolOptions {
    pub devices: Vec<DeviceSpec>,
    /// Host threads for compute.
    pub threads: usize,
    /// How many requests may wait for one version of a model.
    pub max_queue: usize,
    pub max_sessions: usize,
    /// How long a session may go without a call.
    pub session_timeout: Duration,
    /// Whether a load ends by running each method once.
    pub warm_up: bool,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            devices: vec![DeviceSpec::cpu()],
            threads: pteron_devices::host_threads(),
            max_queue: 1024,
            max_sessions: 1024,
            session_timeout: Duration::from_secs(600),
            warm_up: true,
        }
    }
}

/// The model that a request or a session is for. Whatever it leaves out, the pool chooses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target<'a> {
    pub model: &'a str,
    pub version: Option<u64>,
    pub device: Option<&'a str>,
}

/// One version of a model, at one moment.
#[derive(Clone, Debug)]
pub struct ModelStatus {
    pub name: String,
    pub version: u64,
    pub loaded: bool,
    /// Requests that wait for a load, a plan or a lane.
    pub waiting: usize,
    pub plans_compiled: u64,
    pub statistics: Statistics,
}

/// A device, at one moment.
#[derive(Clone, Debug)]
pub struct DeviceStatus {
    pub descriptor: DeviceDescriptor,
    /// What its backend found on this machine.
    pub description: String,
    pub usage: Usage,
}

/// One version of a model, with a slot for each device, most preferred first.
struct Entry {
    version: Arc<Version>,
    slots: Vec<Arc<Slot>>,
}

/// Every model of a repository, served from a set of devices.
pub struct Pool {
    engine: Arc<Engine>,
    manager: DeviceMemoryManager,
    models: BTreeMap<String, BTreeMap<u64, Entry>>,
    max_queue: usize,
    sessions: Arc<SessionTable>,
}

impl Pool {
    /// Opens the devices and starts their lanes. No model is loaded yet.
    pub fn new(repository: Repository, engine: Engine, options: &PoolOptions) -> Result<Self> {
        let engine = Arc::new(engine);
        let manager = DeviceMemoryManager::new(describe_devices(&options.devices)?);
        let devices = open_devices(&manager, &engine, options.threads)?;
        let max_queue = options.max_queue.min(Semaphore::MAX_PERMITS);

        let mut models = BTreeMap::<_, BTreeMap<_, _>>::new();
        let sources = repository.0.into_iter().flat_map(|(name, versions)| {
            versions.into_iter().map(move |pair| (name.clone(), pair))
        });
        for (id, (name, (number, source))) in sources.enumerate() {
            let version = Arc::new(Version {
                id: ModelId(id),
                name: name.clone(),
                number,
                source,
                places: Arc::new(Semaphore::new(max_queue)),
                statistics: Default::default(),
            });
            let slot = |device| Slot::new(version.clone(), device, engine.clone(), options.warm_up);
            let slots = devices.iter().cloned().map(slot).map(Arc::new).collect();
            let versions = models.entry(name).or_default();
            versions.insert(number, Entry { version, slots });
        }

        Ok(Self {
            engine,
            manager,
            models,
            max_queue,
            sessions: SessionTable::new(options.max_sessions, options.session_timeout),
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Loads the default version of every model. One that fails is logged and left out.
    pub async fn load_all(&self) {
        for name in self.models.keys() {
            let _ = self.describe(name, None).await;
        }
    }

    /// Does what is due, every second, until it is dropped.
    pub async fn maintain(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.tidy().await;
        }
    }

    /// Ends the sessions that have been idle for too long.
    pub async fn tidy(&self) {
        self.sessions.end_idle();
    }

    /// Admits a request to its model's queue, and loads the model if need be.
    pub async fn begin(&self, target: Target<'_>, terms: Terms<'_>) -> Result<Request> {
        let entry = self.entry(target.model, target.version)?;
        let find = async {
            let slot = entry.route(target.device)?.clone();
            Ok((slot.replica().await?, slot, None))
        };
        self.admit(entry.version.clone(), terms, find).await
    }

    pub async fn open_session(&self, target: Target<'_>) -> Result<Session> {
        let version = self.entry(target.model, target.version)?.version.clone();
        let open = async {
            let live = self.sessions.open(version, None)?;
            let turn = self.fill(live.clone(), target).await?;
            let device = turn
                .contents
                .iter()
                .map(|held| held.slot.device.name())
                .collect();
            Ok(Session { live, device })
        };
        open.await
            .map_err(|error: Error| error.in_model(target.model))
    }

    /// Admits a request once the session's earlier ones are over.
    pub async fn begin_in_session(&self, session: &Session, terms: Terms<'_>) -> Result<Request> {
        let find = async { seat(session.live.clone().turn().await?) };
        self.admit(session.live.version.clone(), terms, find).await
    }

    pub async fn begin_in_sequence(
        &self,
        target: Target<'_>,
        sequence: &Sequence,
        terms: Terms<'_>,
    ) -> Result<Request> {
        let version = self.entry(target.model, target.version)?.version.clone();
        let mut request = if sequence.start {
            let start = async {
                let live = self.sessions.open(version.clone(), Some(&sequence.id))?;
                let mut turn = self.fill(live, target).await?;
                turn.ends_with = Some("its first call failed");
                seat(turn)
            };
            self.admit(version.clone(), terms, start).await?
        } else {
            let live = self.sessions.find(target.model, &sequence.id);
            let live = live.map_err(|error| error.in_model(target.model))?;
            let version = live.version.clone();
            self.admit(version, terms, async { seat(live.turn().await?) })
                .await?
        };

        let (version, device) = (request.version(), request.device());
        if target.version.is_some_and(|asked| asked != version)
            || target.device.is_some_and(|asked| asked != device)
        {
            let id = &sequence.id;
            let message =
                format!("sequence {id} began on version {version} and {device}, and stays there");
            return Err(request.locate(Error::invalid(message)));
        }
        request.is_last = sequence.end;
        Ok(request)
    }

    async fn fill(&self, live: Arc<Live>, target: Target<'_>) -> Result<Turn> {
        let mut turn = live.turn().await?;
        let entry = self.entry(target.model, target.version)?;
        let slot = entry.route(target.device)?.clone();
        let replica = slot.replica().await?;
        let model = replica.model.clone();
        let open = move || model.is_stateful().then(|| model.open_state()).transpose();
        let state = spawn_blocking(open).await??;
        *turn.contents = Some(Contents {
            slot,
            replica,
            state,
        });
        Ok(turn)
    }

    async fn admit(
        &self,
        version: Arc<Version>,
        terms: Terms<'_>,
        find: impl Future<Output = Result<Seat>>,
    ) -> Result<Request> {
        let record = Record::new(version.clone());
        let deadline = terms.timeout;
        let deadline = deadline.and_then(|timeout| record.arrived.checked_add(timeout));

        let begin = async {
            let place = version.places.clone().try_acquire_owned();
            let place = place.map_err(|_| self.queue_full())?;
            let (replica, slot, turn) = find.await?;
            Ok(Request {
                method: replica.description.find(terms.method)?,
                slot,
                replica,
                deadline,
                place: Some(place),
                record,
                turn,
                is_last: false,
            })
        };
        let request = within(deadline, begin).await;
        request.map_err(|error| error.in_model(&version.name))
    }

    /// A model's methods and the version that they are of. Loads the model if need be.
    pub async fn describe(
        &self,
        model: &str,
        version: Option<u64>,
    ) -> Result<(u64, Arc<Description>)> {
        let entry = self.entry(model, version)?;
        let replica = match entry.slots.iter().find_map(|slot| slot.resident()) {
            Some(replica) => replica,
            None => entry.route(None)?.replica().await?,
        };
        Ok((entry.version.number, replica.description.clone()))
    }

    pub fn has_model(&self, model: &str) -> bool {
        self.models.contains_key(model)
    }

    /// A model's versions, ascending.
    pub fn versions(&self, model: &str) -> Result<Vec<u64>> {
        Ok(self.entries(model)?.keys().copied().collect())
    }

    pub fn model_status(&self, model: &str, version: u64) -> Result<ModelStatus> {
        Ok(self.status(self.entry(model, Some(version))?))
    }

    /// Every version of every model.
    pub fn models(&self) -> Vec<ModelStatus> {
        let entries = self.models.values().flat_map(BTreeMap::values);
        entries.map(|entry| self.status(entry)).collect()
    }

    pub fn devices(&self) -> Vec<DeviceStatus> {
        let status = |(id, descriptor): (_, &DeviceDescriptor)| {
            let mut backends = self.engine.registry.backends().iter();
            let backend = backends.find(|backend| backend.name == descriptor.backend);
            DeviceStatus {
                descriptor: descriptor.clone(),
                description: backend.map(|b| (b.describe)()).unwrap_or_default(),
                usage: self.manager.usage(id),
            }
        };
        self.manager.devices().map(status).collect()
    }

    fn status(&self, Entry { version, slots }: &Entry) -> ModelStatus {
        let replicas: Vec<_> = slots.iter().filter_map(|slot| slot.resident()).collect();
        ModelStatus {
            name: version.name.clone(),
            version: version.number,
            loaded: !replicas.is_empty(),
            waiting: self.max_queue - version.places.available_permits(),
            plans_compiled: replicas.iter().map(|r| r.model.plans_compiled()).sum(),
            statistics: *version.statistics(),
        }
    }

    fn entries(&self, model: &str) -> Result<&BTreeMap<u64, Entry>> {
        const LISTED: usize = 20;
        self.models.get(model).ok_or_else(|| {
            let mut names: Vec<_> = self.models.keys().take(LISTED).cloned().collect();
            match self.models.len() {
                0 => names.push("none".into()),
                1..=LISTED => {}
                count => names.push(format!("and {} more", count - LISTED)),
            }
            let (model, names) = (Quoted(model), names.join(", "));
            let message = format!("there is no model {model}; the server has: {names}");
            Error::new(Reason::ModelNotFound, message)
        })
    }

    fn entry(&self, model: &str, version: Option<u64>) -> Result<&Entry> {
        let entries = self.entries(model)?;
        let entry = match version {
            Some(version) => entries.get(&version),
            None => entries.values().next_back(),
        };
        entry.ok_or_else(|| {
            let (wanted, versions) = (version.unwrap_or_default(), entries.keys());
            let message = format!("there is no version {wanted}; choose from {versions:?}");
            Error::new(Reason::ModelNotFound, message).in_model(model)
        })
    }

    fn queue_full(&self) -> Error {
        let limit = self.max_queue;
        let message = format!("its queue is full at {limit}; retry later, or raise --max-queue");
        Error::new(Reason::QueueFull, message)
    }
}

type Seat = (Arc<crate::replica::Replica>, Arc<Slot>, Option<Turn>);

fn seat(turn: Turn) -> Result<Seat> {
    let held = turn
        .contents
        .as_ref()
        .ok_or_else(|| crate::session::lost("it has not opened yet"))?;
    Ok((held.replica.clone(), held.slot.clone(), Some(turn)))
}

impl Entry {
    /// The pinned device, or else the one with the highest priority.
    fn route(&self, pinned: Option<&str>) -> Result<&Arc<Slot>> {
        let allowed = |slot: &&Arc<Slot>| pinned.is_none_or(|name| slot.device.name() == name);
        self.slots.iter().find(allowed).ok_or_else(|| {
            let names: Vec<_> = self.slots.iter().map(|slot| slot.device.name()).collect();
            let (pinned, names) = (Quoted(pinned.unwrap_or_default()), names.join(", "));
            let message = format!("there is no device {pinned}; the server has: {names}");
            Error::new(Reason::DeviceNotFound, message)
        })
    }
}

/// Most preferred first.
fn describe_devices(specs: &[DeviceSpec]) -> Result<Vec<DeviceDescriptor>> {
    let total = host_memory();
    let mut devices: Vec<DeviceDescriptor> = Vec::new();
    for device in specs.iter().map(|spec| spec.describe(total)) {
        if devices.iter().any(|other| other.name == device.name) {
            let message = format!("device {} is named twice", device.name);
            return Err(Error::invalid(message));
        }
        devices.push(device);
    }
    devices.sort_by_key(|device| Reverse(device.priority));
    Ok(devices)
}

fn open_devices(
    manager: &DeviceMemoryManager,
    engine: &Engine,
    threads: usize,
) -> Result<Vec<Arc<OpenDevice>>> {
    let open = |(id, descriptor): (_, &DeviceDescriptor)| {
        let options = DeviceOptions { threads };
        let device = engine.registry.open(&descriptor.backend, options)?;
        Ok(Arc::new(OpenDevice {
            id,
            manager: manager.clone(),
            lanes: Lanes::start(&device, || manager.account(id))?,
            device,
            loading: Default::default(),
        }))
    };
    manager.devices().map(open).collect()
}
