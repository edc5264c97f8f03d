//! A fake engine, whose programs are lines of text and whose timing a test controls.
//!
//! A program such as `fake scale=2 weights=600 arena=100 probe=7` has two methods. `forward`
//! multiplies a float32 vector by `scale` and adds the number of .ptd files. `echo` returns its
//! inputs: an int8 tensor, a string and None.
//!
//! | Setting | Effect |
//! |---|---|
//! | `state=N` | A session has N bytes, and `forward` adds the first elements of its earlier calls. |
//! | `weights=N`, `unforeseen=N` | Bytes for the model. Its estimate has only the former. |
//! | `arena=N`, `arena_each=N` | Bytes for a call, and for each of its elements. |
//! | `leak=N` | Bytes that are never given back. |
//! | `batches=1` | Calls of one length share a batch. |
//! | `tiny=1` | Its plan says that calls take microseconds. |

#![allow(
    dead_code,
    reason = "the service's tests use this file too, but not all of it"
)]

#[path = "fake_text.rs"]
pub(crate) mod text;

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use bytes::Bytes;
use pteron_devices::{Account, ByteCount, Lease, MemoryKind};
use pteron_graph::{
    Axis, Error, ErrorKind, Graph, MethodMeta, Program, Reading, Result, StateMeta, TensorMeta,
    ValueMeta,
};
use pteron_pool::Engine;
use pteron_runtime::{
    BackendEntry, BatchKey, Call, Decoder, Device, Hardware, Lane, LoadOptions, MethodReport,
    Model, Prepared, Progress, Registry, State, StepTime, Turn,
};
use pteron_tensor::{DType, EValue, Tensor};
use tokio::sync::Semaphore;

/// As a call's first element, it holds the lane until [`Probe::release`].
pub(crate) const BLOCK: f32 = -1.0;
/// As a call's first element, it makes the lane panic.
pub(crate) const PANIC: f32 = -2.0;
/// As a call's first element, it fails the call after it began to write its state.
pub(crate) const TEAR: f32 = -3.0;
/// As a call's first element, it is an invalid input that only the lane can find.
pub(crate) const REFUSED: f32 = -4.0;
/// As a call's first element, it stops the call for a plan that waits for [`Probe::release`].
pub(crate) const MISS: f32 = -5.0;
/// Longer vectors need a second plan.
pub(crate) const SHORT: usize = 4;

static PROBES: Mutex<Vec<Arc<Probe>>> = Mutex::new(Vec::new());

/// Sees what the programs that name it do.
pub(crate) struct Probe {
    pub(crate) id: usize,
    pub(crate) loads: AtomicUsize,
    /// The first element of each call that reached a lane.
    runs: Mutex<Vec<f32>>,
    /// The size of each batch of more than one.
    batches: Mutex<Vec<usize>>,
    pub(crate) steps: text::Steps,
    fails_device: AtomicBool,
    blocked: Semaphore,
    released: (Mutex<bool>, Condvar),
}

impl Probe {
    pub(crate) fn new() -> Arc<Self> {
        let mut probes = PROBES.lock().unwrap();
        let probe = Arc::new(Self {
            id: probes.len(),
            loads: AtomicUsize::new(0),
            runs: Mutex::default(),
            batches: Mutex::default(),
            steps: Default::default(),
            fails_device: AtomicBool::new(false),
            blocked: Semaphore::new(0),
            released: Default::default(),
        });
        probes.push(probe.clone());
        probe
    }

    pub(crate) fn runs(&self) -> Vec<f32> {
        self.runs.lock().unwrap().clone()
    }

    pub(crate) async fn until_blocked(&self) {
        self.blocked.acquire().await.unwrap().forget();
    }

    pub(crate) fn release(&self) {
        *self.released.0.lock().unwrap() = true;
        self.released.1.notify_all();
    }

    /// Undoes [`Self::release`].
    pub(crate) fn close(&self) {
        *self.released.0.lock().unwrap() = false;
    }

    pub(crate) fn batches(&self) -> Vec<usize> {
        self.batches.lock().unwrap().clone()
    }

    /// Has the device of the next call fail for good.
    pub(crate) fn fail_next_device(&self) {
        self.fails_device.store(true, SeqCst);
    }

    fn block(&self) {
        self.blocked.add_permits(1);
        let (released, changed) = &self.released;
        drop(changed.wait_while(released.lock().unwrap(), |released| !*released));
    }
}

pub(crate) fn engine() -> Engine {
    engine_with_lanes::<1>()
}

/// The lanes share as many threads.
pub(crate) fn engine_with_lanes<const LANES: usize>() -> Engine {
    let backend = BackendEntry {
        name: "cpu",
        describe: || "fake".into(),
        count: None,
        switches: &[],
        open: |_| Ok(Arc::new(FakeDevice(LANES))),
    };
    Engine {
        parse,
        external_files: |_| Err(Error::unsupported("this engine reads no ONNX")),
        parse_onnx: |_, _, _| unreachable!(),
        operators: vec!["fake::scale".into()],
        delegates: Vec::new(),
        registry: Registry::new([backend]),
        release_freed_memory: || {},
    }
}

/// A device sees only `dyn Program`, so the settings ride among the operators.
struct FakeProgram(Vec<MethodMeta>, Vec<StateMeta>);

fn parse(pte: Bytes, data: &[Bytes]) -> Result<Arc<dyn Program>> {
    let text = String::from_utf8_lossy(&pte);
    assert_ne!(text, "panic", "the parser's own fault");
    let Some(words) = text.strip_prefix("fake") else {
        return Err(Error::malformed("this is not a program"));
    };
    let setting = |word: &str| {
        let (key, value) = word.split_once('=').unwrap();
        (key.to_owned(), value.parse().unwrap())
    };
    let mut operators: Vec<_> = words.split_whitespace().map(setting).collect();
    operators.push(("data".into(), data.len()));

    let tensor = |dtype, axes: &[Axis]| {
        ValueMeta::Tensor(TensorMeta {
            dtype,
            axes: axes.into(),
            dim_order: (0..axes.len()).collect(),
        })
    };
    let method = |name: &str, inputs: Vec<ValueMeta>| MethodMeta {
        name: name.into(),
        outputs: inputs.clone(),
        inputs,
        operators: operators.clone(),
        ..MethodMeta::default()
    };
    let echoed = vec![
        tensor(DType::I8, &[Axis::Fixed(2), Axis::UpTo(9), Axis::UpTo(9)]),
        ValueMeta::Fixed(EValue::String("né".into())),
        ValueMeta::Fixed(EValue::None),
    ];
    let vector = vec![tensor(DType::F32, &[Axis::UpTo(1 << 24)])];
    let state = operators.iter().filter(|(key, _)| key == "state");
    let state = state.map(|&(_, size)| StateMeta {
        dtype: DType::U8,
        shape: vec![size],
        initial: None,
    });
    let mut methods = vec![method("forward", vector), method("echo", echoed)];
    if words.contains("context=") {
        methods.push(method("get_max_context_len", Vec::new()));
        methods.push(method("read", vec![tensor(DType::I64, &[Axis::UpTo(9)])]));
    }
    Ok(Arc::new(FakeProgram(methods, state.collect())))
}

impl Program for FakeProgram {
    fn methods(&self) -> &[MethodMeta] {
        &self.0
    }

    fn import(&self, _: usize, _: &[Vec<usize>], _: &[Reading]) -> Result<Graph> {
        Err(Error::internal("a fake has no graph"))
    }

    fn state(&self) -> &[StateMeta] {
        &self.1
    }

    fn size_in_bytes(&self) -> usize {
        0
    }
}

#[derive(Clone)]
struct Settings(HashMap<String, usize>);

type Job = (Settings, Vec<EValue>);

impl Settings {
    fn of(program: &dyn Program) -> Self {
        Self(program.methods()[0].operators.iter().cloned().collect())
    }

    fn get(&self, key: &str) -> usize {
        self.0.get(key).copied().unwrap_or_default()
    }

    fn probe(&self) -> Arc<Probe> {
        let named = self
            .0
            .get("probe")
            .map(|&id| PROBES.lock().unwrap()[id].clone());
        named.unwrap_or_else(Probe::new)
    }
}

fn exhausted(error: pteron_devices::Exhausted) -> Error {
    Error::new(ErrorKind::Exhausted, error.to_string())
}

struct FakeDevice(usize);

impl Device for FakeDevice {
    fn hardware(&self) -> Hardware {
        Hardware {
            description: "fake".into(),
            memory: None,
        }
    }

    fn estimate(&self, program: &dyn Program) -> ByteCount {
        Settings::of(program).get("weights").into()
    }

    fn transfers(&self) -> pteron_runtime::Transfers {
        Default::default()
    }

    fn load(
        &self,
        program: Arc<dyn Program>,
        account: Account,
        options: &LoadOptions,
    ) -> Result<Arc<dyn Model>> {
        let settings = Settings::of(&*program);
        settings.probe().loads.fetch_add(1, SeqCst);
        if settings.get("block_load") == 1 {
            settings.probe().block();
        }
        std::mem::forget(account.reserve(MemoryKind::Cache, settings.get("leak").into()));
        let size = settings.get("weights") + settings.get("unforeseen");
        let weights = account.reserve(MemoryKind::Weights, size.into());
        Ok(Arc::new(FakeModel {
            _weights: weights.map_err(exhausted)?,
            decoder: options
                .text
                .then(|| text::FakeDecoder::new(&settings, &account)),
            program,
            account,
            settings,
            max_batch: options.max_batch,
            plans: AtomicU64::new(1),
        }))
    }

    fn lane_count(&self) -> usize {
        self.0
    }

    fn shared_threads(&self) -> Option<usize> {
        Some(self.0)
    }

    fn open_lane(&self, account: Account) -> Result<Box<dyn Lane>> {
        let arena = account.reserve(MemoryKind::Arena, 0.into());
        Ok(Box::new(FakeLane(arena.map_err(exhausted)?)))
    }

    fn open_portable_lane(&self, account: Account) -> Result<Option<Box<dyn Lane + Send>>> {
        let arena = account.reserve(MemoryKind::Arena, 0.into());
        Ok(Some(Box::new(FakeLane(arena.map_err(exhausted)?))))
    }
}

struct FakeModel {
    program: Arc<dyn Program>,
    settings: Settings,
    account: Account,
    max_batch: usize,
    plans: AtomicU64,
    decoder: Option<text::FakeDecoder>,
    _weights: Lease,
}

impl Model for FakeModel {
    fn is_stateful(&self) -> bool {
        self.settings.get("state") > 0
    }

    fn open_state(&self) -> Result<Box<dyn State>> {
        self.restore_state(&[0; 4])
    }

    fn methods(&self) -> &[MethodMeta] {
        self.program.methods()
    }

    fn prepare(&self, _: usize, inputs: &[EValue]) -> Result<Prepared> {
        let job = (self.settings.clone(), inputs.to_vec());
        match inputs {
            [] => Err(Error::invalid("input_0 is missing")),
            [EValue::Tensor(x)] if x.len() > SHORT && self.plans_compiled() == 1 => {
                Ok(Prepared::NeedsPlan)
            }
            [EValue::Tensor(x)] if self.settings.get("batches") == 1 => {
                let key = BatchKey(x.len() as u64);
                Ok(Prepared::Ready(Call::batched(job, key, self.max_batch)))
            }
            _ => Ok(Prepared::Ready(
                Call::new(job).tiny_if(self.settings.get("tiny") == 1),
            )),
        }
    }

    fn specialize(&self, _: usize, inputs: &[EValue]) -> Result<Call> {
        if self.settings.get("block_plan") == 1 {
            self.settings.probe().block();
        }
        self.plans.fetch_add(1, SeqCst);
        Ok(Call::new((self.settings.clone(), inputs.to_vec())))
    }

    fn restore_state(&self, saved: &[u8]) -> Result<Box<dyn State>> {
        let lease = self
            .account
            .reserve(MemoryKind::State, self.settings.get("state").into());
        Ok(Box::new(FakeState {
            sum: f32::from_le_bytes(saved.try_into().unwrap()),
            torn: false,
            lease: lease.map_err(exhausted)?,
        }))
    }

    fn guard_misses(&self) -> u64 {
        self.plans_compiled() - 1
    }

    fn warm_up_inputs(&self, method: usize) -> Option<Vec<EValue>> {
        (method == 0).then(|| vec![Tensor::from_vec(vec![1], vec![0f32]).into()])
    }

    fn report(&self, _: usize) -> MethodReport {
        MethodReport {
            unbatched: None,
            state: self.settings.get("state").into(),
            plan: "scale".into(),
            weights: self.settings.get("weights").into(),
            arena: self.settings.get("arena").into(),
        }
    }

    fn decoder(&self) -> Result<&dyn Decoder> {
        let decoder = self.decoder.as_ref();
        Ok(decoder.ok_or_else(|| Error::unsupported("it was not loaded for text"))?)
    }

    fn plans_compiled(&self) -> u64 {
        self.plans.load(SeqCst)
    }
}

struct FakeState {
    sum: f32,
    torn: bool,
    lease: Lease,
}

impl State for FakeState {
    fn is_intact(&self) -> bool {
        !self.torn
    }

    fn size(&self) -> ByteCount {
        self.lease.bytes()
    }

    fn save(&self) -> Result<Bytes> {
        Ok(self.sum.to_le_bytes().to_vec().into())
    }
}

struct FakeLane(Lease);

impl Lane for FakeLane {
    fn run(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        _: &dyn Fn() -> bool,
    ) -> Result<Vec<EValue>> {
        let (settings, inputs) = call.into_job::<Job>().unwrap();
        let [EValue::Tensor(input)] = &inputs[..] else {
            return Ok(inputs);
        };
        if settings.probe().fails_device.swap(false, SeqCst) {
            return Err(Error::new(ErrorKind::DeviceLost, "the bus fell off"));
        }
        let arena = settings.get("arena") + settings.get("arena_each") * input.len();
        let arena = self.0.bytes().max(arena.into());
        self.0.resize(arena).map_err(exhausted)?;

        let elements = input.elements::<f32>().unwrap();
        settings
            .probe()
            .runs
            .lock()
            .unwrap()
            .extend(elements.first());
        match elements.first() {
            Some(&BLOCK) => settings.probe().block(),
            Some(&PANIC) => panic!("the kernel's own fault"),
            Some(&REFUSED) => return Err(Error::invalid("input_0 is out of range")),
            Some(0.0) if settings.get("no_zeros") == 1 => {
                return Err(Error::invalid("input_0 is 0"));
            }
            _ => {}
        }

        let (scale, mut shift) = (settings.get("scale") as f32, settings.get("data") as f32);
        if let Some(state) = state {
            let state: &mut FakeState = (state as &mut dyn Any).downcast_mut().unwrap();
            assert!(!state.torn, "a call ran on torn state");
            shift += state.sum;
            state.sum += elements[0];
            state.torn = elements[0] == TEAR;
            if state.torn {
                return Err(Error::new(ErrorKind::Exhausted, "the kernel gave up"));
            }
        }
        let output = elements.iter().map(|x| x * scale + shift);
        let output = output
            .cycle()
            .take(elements.len() * settings.get("repeat").max(1));
        let output: Vec<_> = output.collect();
        Ok(vec![Tensor::from_vec(vec![output.len()], output).into()])
    }

    fn run_batch(
        &mut self,
        calls: Vec<Call>,
        cancelled: &dyn Fn() -> bool,
    ) -> Vec<Result<Vec<EValue>>> {
        let jobs: Vec<Job> = calls
            .into_iter()
            .map(|call| call.into_job().unwrap())
            .collect();
        jobs[0].0.probe().batches.lock().unwrap().push(jobs.len());
        let run = |job| self.run(Call::new(job), None, cancelled);
        jobs.into_iter().map(run).collect()
    }

    fn profile(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<(Vec<EValue>, Vec<StepTime>)> {
        let step = StepTime {
            operator: "scale".into(),
            origin: "fake::scale".into(),
            kernels: Vec::new(),
            shape: vec![1],
            time: Duration::from_micros(5),
        };
        Ok((self.run(call, state, cancelled)?, vec![step]))
    }

    fn advance(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        profile: bool,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Progress> {
        let (mut settings, inputs) = call.into_job::<Job>().unwrap();
        let misses = matches!(&inputs[..], [EValue::Tensor(x)] if x.elements() == Some(&[MISS]));
        if misses && settings.0.insert("has_plan".into(), 1).is_none() {
            return Ok(Progress::NeedsPlan(Box::new(move || {
                settings.probe().block();
                Ok(Call::new((settings, inputs)))
            })));
        }
        let (outputs, mut steps) = self.profile(Call::new((settings, inputs)), state, cancelled)?;
        steps.truncate(profile.into());
        Ok(Progress::Done(outputs, steps))
    }

    fn step(&mut self, turns: &mut [Turn<'_>], _: &dyn Fn() -> bool) -> Result<Vec<Option<u32>>> {
        text::step(&mut self.0, turns)
    }

    fn shrink(&mut self) {
        self.0.resize(0.into()).unwrap();
    }
}
