use std::ops::Range;

use bytes::Bytes;
use pteron_compiler::{Binding, Plan, Target};
use pteron_graph::Result;
use pteron_tensor::Tensor;

/// The kernels of one kind of device. Every call is synchronous.
///
/// A plan is **compiled** once, **bound** once for each set of shapes, and **launched** step by step.
/// A backend allocates only what it has been asked the size of, so that the executor can lease it first.
pub trait Backend: Send + Sync + 'static {
    /// A plan's kernels, with its weights in the form that they read.
    type Kernels: Send + Sync;
    /// One step at particular shapes.
    type Launch: Send + Sync;
    /// A lane's arena and its threads or queue. It stays on the thread that opened it.
    type Stream;
    /// One call's tensors, where the kernels can read them.
    type Inputs;

    fn target(&self) -> Target;

    fn lane_count(&self) -> usize;

    /// What [`Backend::compile`] will hold.
    fn footprint(&self, plan: &Plan, constants: &[Tensor]) -> Footprint;

    fn compile(&self, plan: &Plan, constants: Vec<Tensor>) -> Result<Self::Kernels>;

    /// The step is one whose output has elements.
    fn bind(&self, kernels: &Self::Kernels, binding: &Binding, step: usize)
    -> Result<Self::Launch>;

    /// The bytes that a launch needs after the binding's own, at the end of the arena.
    fn scratch_size(&self, launch: &Self::Launch) -> usize;

    fn open_stream(&self) -> Result<Self::Stream>;

    /// Replaces the arena. The contents are not kept.
    fn resize_arena(&self, stream: &mut Self::Stream, size: usize) -> Result<()>;

    fn copy_in(&self, stream: &mut Self::Stream, inputs: &[Tensor]) -> Result<Self::Inputs>;

    fn launch(
        &self,
        stream: &mut Self::Stream,
        kernels: &Self::Kernels,
        launch: &Self::Launch,
        inputs: &Self::Inputs,
    ) -> Result<()>;

    /// Copies bytes of the arena to the host, after all launches so far.
    fn copy_out(&self, stream: &mut Self::Stream, bytes: Range<usize>) -> Result<Bytes>;

    /// Called once a compilation's temporaries have been dropped.
    fn release_freed_memory(&self) {}
}

/// The memory that a plan's kernels hold.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    /// Bytes that the backend allocates.
    pub own: usize,
    /// The constants that it keeps and reads where they are.
    pub borrowed: Vec<usize>,
}
