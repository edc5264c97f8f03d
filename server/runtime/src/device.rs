//! The face that the engine shows to the pool: devices, loaded models, lanes and calls.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pteron_devices::{Account, ByteCount};
use pteron_graph::{Error, MethodMeta, Program, Result};
use pteron_tensor::EValue;

use crate::{Decoder, Precision, Transfers, Turn};

/// Something that runs programs.
pub trait Device: Send + Sync {
    fn hardware(&self) -> Hardware;

    /// About what a load will take beside the program itself. The account has the true figure afterwards.
    fn estimate(&self, program: &dyn Program) -> ByteCount;

    /// Compiles every method for this device. Blocks, so it must not run on an I/O thread.
    ///
    /// All that the model allocates, now or for later plans, is leased from `account`. That includes
    /// `program`, for as long as the model keeps it.
    fn load(
        &self,
        program: Arc<dyn Program>,
        account: Account,
        options: &LoadOptions,
    ) -> Result<Arc<dyn Model>>;

    /// How many lanes should be opened.
    fn lane_count(&self) -> usize;

    /// The threads that the lanes at work divide between them, so that one alone has all. `None` if
    /// a lane is no quicker for being alone.
    fn shared_threads(&self) -> Option<usize> {
        None
    }

    /// Opens a lane that belongs to the calling thread. Its arena and the outputs of its calls are
    /// leased from `account`.
    fn open_lane(&self, account: Account) -> Result<Box<dyn Lane>>;

    /// A lane that any thread may run [tiny](Call::is_tiny) calls on, if the device has such.
    fn open_portable_lane(&self, _: Account) -> Result<Option<Box<dyn Lane + Send>>> {
        Ok(None)
    }

    fn transfers(&self) -> Transfers;
}

/// What a device is, and how its memory stands now.
#[derive(Clone, Debug)]
pub struct Hardware {
    pub description: String,
    /// `None` if it uses the host's.
    pub memory: Option<DeviceMemory>,
}

#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    pub total: ByteCount,
    /// What no process holds.
    pub free: ByteCount,
}

#[derive(Clone, Debug)]
pub struct LoadOptions {
    /// The most calls in one batch. 1 turns batching off.
    pub max_batch: usize,
    pub precision: Precision,
    /// Whether to compile the program as a [`Decoder`] too.
    pub text: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            max_batch: 64,
            precision: Precision::F32,
            text: false,
        }
    }
}

/// A program that is compiled for one device. Dropping it and its calls returns its leases.
///
/// `method` is always an index into [`Model::methods`]. Errors name the input, but neither the model
/// nor the method.
pub trait Model: Send + Sync {
    fn methods(&self) -> &[MethodMeta];

    /// Whether calls in one session see what earlier ones left.
    fn is_stateful(&self) -> bool;

    /// Leases and fills the state of a new session.
    fn open_state(&self) -> Result<Box<dyn State>>;

    /// Leases a state and fills it with what [`State::save`] gave, on any device, for the same program.
    fn restore_state(&self, saved: &[u8]) -> Result<Box<dyn State>>;

    /// Checks the inputs and finds the plan for their shapes. It is quick enough for an I/O thread.
    fn prepare(&self, method: usize, inputs: &[EValue]) -> Result<Prepared>;

    /// Compiles the plan that [`Prepared::NeedsPlan`] asked for. Blocks, as [`Device::load`] does.
    fn specialize(&self, method: usize, inputs: &[EValue]) -> Result<Call>;

    /// Zeros in the smallest shapes that the method accepts, to warm it up with.
    fn warm_up_inputs(&self, method: usize) -> Option<Vec<EValue>>;

    fn report(&self, method: usize) -> MethodReport;

    /// How many plans have been compiled, at load and since.
    fn plans_compiled(&self) -> u64;

    /// How often a call's shapes or values have fitted none of the plans at hand.
    fn guard_misses(&self) -> u64;

    /// The model as a generator of text, or why it is none. See [`LoadOptions::text`].
    fn decoder(&self) -> Result<&dyn Decoder> {
        Err(Error::unsupported("this device generates no text"))
    }
}

pub enum Prepared {
    Ready(Call),
    /// The shapes miss the guards of every plan so far.
    NeedsPlan,
}

/// Checked inputs and the plan for them, ready for a lane of the model's device.
pub struct Call {
    job: Box<dyn Any + Send>,
    batch: Option<(BatchKey, usize)>,
    is_tiny: bool,
}

/// Calls with equal keys can share a batch. Keys that are equal by chance cost time, and nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchKey(pub u64);

impl Call {
    /// A call that runs alone.
    pub fn new(job: impl Any + Send) -> Self {
        Self {
            job: Box::new(job),
            batch: None,
            is_tiny: false,
        }
    }

    /// A call that may run in a batch of up to `max_batch`.
    pub fn batched(job: impl Any + Send, key: BatchKey, max_batch: usize) -> Self {
        Self {
            batch: (max_batch > 1).then_some((key, max_batch)),
            ..Self::new(job)
        }
    }

    pub fn tiny_if(self, is_tiny: bool) -> Self {
        Self { is_tiny, ..self }
    }

    /// Whether its plan and shapes show that a CPU needs only some microseconds, whatever the values.
    pub fn is_tiny(&self) -> bool {
        self.is_tiny
    }

    /// `None` unless a batch pays for this call's shapes.
    pub fn batch_key(&self) -> Option<BatchKey> {
        self.batch.map(|(key, _)| key)
    }

    pub fn max_batch(&self) -> usize {
        self.batch.map_or(1, |(_, most)| most)
    }

    /// What the call was made of, if that has this type.
    pub fn into_job<T: Any>(self) -> Option<T> {
        self.job.downcast().ok().map(|job| *job)
    }
}

/// What one session keeps between calls, on its model's device. Dropping it returns its lease.
pub trait State: Any + Send {
    /// False once a call has failed after it began to write the state. No call may run on it then.
    fn is_intact(&self) -> bool;

    fn size(&self) -> ByteCount;

    /// A copy on the host. The caller leases it.
    fn save(&self) -> Result<Bytes>;
}

/// Runs one call or batch at a time, in an arena of its own.
pub trait Lane {
    /// Returns every output of the method. `cancelled` is asked between steps or stages, until the call
    /// begins to write its state. Without `state`, the call sees a fresh one and leaves none behind.
    ///
    /// The lane stays usable after an error, and after a panic that the caller catches.
    fn run(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<EValue>>;

    /// Runs calls with one [`BatchKey`] together, and gives each its own result. If the batch fails,
    /// each is run alone, so that one bad input fails one call.
    fn run_batch(
        &mut self,
        calls: Vec<Call>,
        cancelled: &dyn Fn() -> bool,
    ) -> Vec<Result<Vec<EValue>>>;

    /// [`Lane::run`], with the time of each step.
    fn profile(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<(Vec<EValue>, Vec<StepTime>)>;

    /// Adds each turn's tokens to its conversation, in one pass over the weights. Returns the next token of
    /// each turn that has a [`Sampling`](crate::Sampling). All conversations must be of one model.
    ///
    /// A turn's result depends neither on the other turns nor on how its conversation was cut into
    /// turns. Room that was not reserved is leased here. After an error, every conversation is
    /// [truncated](crate::Conversation::truncate) to the length that it had.
    fn step(
        &mut self,
        _turns: &mut [Turn<'_>],
        _cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<Option<u32>>> {
        Err(Error::unsupported("this device generates no text"))
    }

    /// [`Lane::run`] or [`Lane::profile`], but where those would compile a plan, this stops.
    fn advance(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        profile: bool,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Progress> {
        let (outputs, times) = match profile {
            true => self.profile(call, state, cancelled)?,
            false => (self.run(call, state, cancelled)?, Vec::new()),
        };
        Ok(Progress::Done(outputs, times))
    }

    /// Leaves the device's shared threads to the other lanes, until this one runs something again.
    fn rest(&mut self) {}

    /// Gives the arena back, so that its memory can serve something else.
    fn shrink(&mut self);
}

pub enum Progress {
    /// The outputs, and any profile.
    Done(Vec<EValue>, Vec<StepTime>),
    /// A value that the call read misses the guards of every plan so far. Its state is untouched.
    NeedsPlan(Replan),
}

/// Compiles the plan that a call stopped for, and gives the call to run again. It blocks.
pub type Replan = Box<dyn FnOnce() -> Result<Call> + Send>;

/// One kernel launch in a profile.
#[derive(Clone, Debug)]
pub struct StepTime {
    /// The step's operator, as the plan shows it.
    pub operator: String,
    /// The program's operator and instruction that it came from.
    pub origin: String,
    /// The kernels and libraries that ran it, where the backend names them.
    pub kernels: Vec<&'static str>,
    /// Of the result.
    pub shape: Vec<usize>,
    pub time: Duration,
}

/// What a method became.
#[derive(Clone, Debug)]
pub struct MethodReport {
    /// The compiled plan, as text.
    pub plan: String,
    /// Device memory for its packed weights and constants.
    pub weights: ByteCount,
    /// Lane memory for a call at the largest shapes.
    pub arena: ByteCount,
    /// Device memory for each session. All methods share it.
    pub state: ByteCount,
    /// Why its calls never share a batch, if so.
    pub unbatched: Option<String>,
}
