//! The face that the engine shows to the pool: devices, loaded models, lanes and calls.

use std::any::Any;
use std::sync::Arc;

use pteron_devices::{Account, ByteCount};
use pteron_graph::{MethodMeta, Program, Result};
use pteron_tensor::EValue;

/// Something that runs programs.
pub trait Device: Send + Sync {
    /// Compiles every method for this device. Blocks, so it must not run on an I/O thread.
    ///
    /// All that the model allocates, now or for later plans, is leased from `account`. That includes
    /// `program`, for as long as the model keeps it.
    fn load(&self, program: Arc<dyn Program>, account: Account) -> Result<Arc<dyn Model>>;

    /// How many lanes should be opened.
    fn lane_count(&self) -> usize;

    /// Opens a lane that belongs to the calling thread. Its arena and the outputs of its calls are
    /// leased from `account`.
    fn open_lane(&self, account: Account) -> Result<Box<dyn Lane>>;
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

    /// Checks the inputs and finds the plan for their shapes. It is quick enough for an I/O thread.
    fn prepare(&self, method: usize, inputs: &[EValue]) -> Result<Prepared>;

    /// Compiles the plan that [`Prepared::NeedsPlan`] asked for. Blocks, as [`Device::load`] does.
    fn specialize(&self, method: usize, inputs: &[EValue]) -> Result<Call>;

    /// Zeros in the smallest shapes that the method accepts, to warm it up with.
    fn warm_up_inputs(&self, method: usize) -> Option<Vec<EValue>>;

    fn report(&self, method: usize) -> MethodReport;

    /// How many plans have been compiled, at load and since.
    fn plans_compiled(&self) -> u64;
}

pub enum Prepared {
    Ready(Call),
    /// The shapes miss the guards of every plan so far.
    NeedsPlan,
}

/// Checked inputs and the plan for them, ready for a lane of the model's device.
pub struct Call(pub Box<dyn Any + Send>);

/// What one session keeps between calls, on its model's device. Dropping it returns its lease.
pub trait State: Any + Send {
    /// False once a call has failed after it began to write the state. No call may run on it then.
    fn is_intact(&self) -> bool;
}

/// Runs one call at a time, in an arena of its own.
pub trait Lane {
    /// Returns every output of the method. `cancelled` is asked between steps, until the call
    /// begins to write its state. Without `state`, the call sees a fresh one and leaves none behind.
    ///
    /// The lane stays usable after an error, and after a panic that the caller catches.
    fn run(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<EValue>>;

    /// Gives the arena back, so that its memory can serve something else.
    fn shrink(&mut self);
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
}
