use std::ops::Range;

use bytes::Bytes;
use pteron_compiler::{Binding, BoundStep, Plan, Target};
use pteron_graph::{Error, Result};
use pteron_tensor::Tensor;

use crate::{Costs, Hardware, Precision};

/// The kernels of one kind of device. Every call is synchronous.
///
/// A plan is **compiled** once, **bound** once for each set of shapes, and then **launched**.
/// A backend allocates only what it has been asked the size of, so that the executor can lease it first.
pub trait Backend: Sized + Send + Sync + 'static {
    /// A plan's kernels, with its weights in the form that they read.
    type Kernels: Send + Sync;
    /// One step at particular shapes.
    type Launch: Send + Sync;
    /// A lane's threads or queue. It stays on the thread that opened it.
    type Stream;
    /// A block of device memory: an arena, or a session's state.
    type Memory: Send;
    /// One call's tensors, where the kernels can read them.
    type Inputs;

    /// Whether steps queue up on the device while the host goes on. The executor then launches a whole
    /// stage at once, and otherwise looks for a cancellation after each step.
    const RUNS_AHEAD: bool;

    /// How many pages of a conversation's cache are allocated together.
    const BLOCK_PAGES: usize = 1;

    fn hardware(&self) -> Hardware;

    fn target(&self, precision: Precision) -> Target;

    fn costs(&self) -> Costs;

    fn lane_count(&self) -> usize;

    /// See [`Device::shared_threads`](crate::Device::shared_threads).
    fn shared_threads(&self) -> Option<usize> {
        None
    }

    /// What [`Backend::compile`] will hold.
    fn footprint(&self, plans: &[&Plan], constants: &[Tensor]) -> Footprint;

    /// The kernels of each plan. A weight that several use is held once.
    fn compile(
        &self,
        plans: &[&Plan],
        constants: Vec<Tensor>,
        precision: Precision,
    ) -> Result<Vec<Self::Kernels>>;

    fn bind(
        &self,
        kernels: &Self::Kernels,
        binding: &Binding,
        step: &BoundStep,
    ) -> Result<Self::Launch>;

    /// The bytes that a launch needs after the binding's own, at the end of the arena.
    fn scratch_size(&self, launch: &Self::Launch) -> usize;

    /// The kernels and libraries that a launch would now use, for profiles.
    fn kernel_names(&self, _: &Self::Launch) -> Vec<&'static str> {
        Vec::new()
    }

    /// Waits for whatever [`Backend::bind`] left to be tuned in the background.
    fn await_tuning(&self, _: &Self::Launch) {}

    fn open_stream(&self) -> Result<Self::Stream>;

    /// See [`Lane::rest`](crate::Lane::rest).
    fn rest(&self, _: &mut Self::Stream) {}

    /// Zeros, aligned to 64 bytes or more.
    fn allocate(&self, size: usize) -> Result<Self::Memory>;

    /// The same for a lane's arena, which every call goes over.
    fn allocate_arena(&self, size: usize) -> Result<Self::Memory> {
        self.allocate(size)
    }

    fn write(&self, memory: &mut Self::Memory, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Copies bytes to the host, as they are after all launches so far.
    fn read(&self, memory: &Self::Memory, bytes: Range<usize>) -> Result<Bytes>;

    /// The device memory that [`Backend::copy_in`] needs.
    fn inputs_size(&self, inputs: &[Tensor]) -> usize;

    /// What a block of [`Backend::BLOCK_PAGES`] pages of this size takes of the device.
    fn block_size(&self, page: usize) -> usize {
        page * Self::BLOCK_PAGES
    }

    /// Such a block, with any contents.
    fn allocate_block(&self, page: usize) -> Result<Self::Memory> {
        self.allocate(self.block_size(page))
    }

    /// Where each page of a decoder's step is, if its kernels need that as a last input.
    fn page_table(
        &self,
        _blocks: &mut dyn Iterator<Item = &Self::Memory>,
        _page: usize,
    ) -> Option<Tensor> {
        None
    }

    fn copy_in(
        &self,
        stream: &mut Self::Stream,
        inputs: &[Tensor],
        memory: &mut Self::Memory,
    ) -> Result<Self::Inputs>;

    /// [`Backend::read`], by way of a lane's own stream.
    fn copy_out(
        &self,
        _: &mut Self::Stream,
        memory: &Self::Memory,
        bytes: Range<usize>,
    ) -> Result<Bytes> {
        self.read(memory, bytes)
    }

    /// Runs neighbouring steps of one binding. Those after a failure write no state.
    fn launch(
        &self,
        stream: &mut Self::Stream,
        kernels: &Self::Kernels,
        launches: &[Self::Launch],
        memories: Memories<'_, Self>,
    ) -> Result<(), Failure>;

    /// Called once a compilation's temporaries have been dropped.
    fn release_freed_memory(&self) {}
}

/// What a launch reads and writes, beside its kernels' own weights.
pub struct Memories<'a, B: Backend> {
    pub inputs: &'a B::Inputs,
    pub arena: &'a mut B::Memory,
    pub state: &'a mut B::Memory,
    /// The blocks of all conversations in a decoder's step.
    pub pages: Vec<&'a mut B::Memory>,
}

/// Why launches stopped.
pub struct Failure {
    /// The position of the one that failed, if the device can tell.
    pub launch: Option<usize>,
    pub error: Error,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let launch = None;
        Self { launch, error }
    }
}

/// The memory that a plan's kernels hold.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    /// Bytes that the backend allocates.
    pub own: usize,
    /// The constants that it keeps and reads where they are.
    pub borrowed: Vec<usize>,
}
