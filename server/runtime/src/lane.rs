//! Runs a prepared call: bind, lease, launch each step, copy out.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use pteron_compiler::{Binding, Step, Storage, View};
use pteron_devices::{Account, ByteCount, Lease, MemoryKind};
use pteron_graph::{Error, ErrorKind, MethodMeta, Result, Shape};
use pteron_tensor::{EValue, Tensor};
use tracing::Level;

use crate::variant::Variant;
use crate::{Backend, Call, Lane, exhausted, signature};

/// The log target under which each step's time is traced.
const STEPS: &str = "pteron::steps";

/// What a [`Call`] holds.
pub(crate) struct Job<B: Backend> {
    pub(crate) metas: Arc<[MethodMeta]>,
    pub(crate) method: usize,
    pub(crate) variant: Arc<Variant<B>>,
    pub(crate) symbols: Vec<i64>,
    pub(crate) tensors: Vec<Tensor>,
}

pub(crate) struct BackendLane<B: Backend> {
    backend: Arc<B>,
    stream: B::Stream,
    account: Account,
    /// The arena's lease, while there is an arena.
    arena: Option<Lease>,
}

impl<B: Backend> BackendLane<B> {
    pub(crate) fn open(backend: Arc<B>, account: Account) -> Result<Self> {
        Ok(Self {
            stream: backend.open_stream()?,
            backend,
            account,
            arena: None,
        })
    }

    fn reserve(&self, kind: MemoryKind, size: usize) -> Result<Lease> {
        self.account.reserve(kind, size.into()).map_err(exhausted)
    }

    /// Leases an arena of at least `arena` bytes, and then each output.
    fn make_room(&mut self, arena: usize, outputs: &[View<usize>]) -> Result<Vec<Lease>> {
        let held = self.arena.as_ref().map(Lease::bytes);
        if held < Some(arena.into()) {
            self.shrink();
            let lease = self.reserve(MemoryKind::Arena, arena)?;
            self.backend.resize_arena(&mut self.stream, arena)?;
            self.arena = Some(lease);
        }

        let size = |view: &View<usize>| view.layout.element_count() * view.dtype.size();
        let leases = outputs
            .iter()
            .map(|view| self.reserve(MemoryKind::Outputs, size(view)));
        let leases: Result<_> = leases.collect();
        if leases.is_err() && held > Some(ByteCount::from(arena)) {
            // What an earlier, larger call left behind must not keep this one out.
            self.shrink();
            return self.make_room(arena, outputs);
        }
        leases
    }

    fn copy_out(&mut self, binding: &Binding, view: &View<usize>, lease: Lease) -> Result<Tensor> {
        let Storage::Buffer(buffer) = view.storage else {
            return Err(Error::internal("an output lies outside the arena"));
        };
        let (count, size) = (view.layout.element_count(), view.dtype.size());
        let start = binding.buffers[buffer].start + view.layout.offset * size;
        let bytes = match count {
            0 => Bytes::new(),
            _ => (self.backend).copy_out(&mut self.stream, start..start + count * size)?,
        };

        let bytes = Bytes::from_owner(Leased(bytes, lease));
        Tensor::from_bytes(view.dtype, view.layout.shape.clone(), bytes)
            .map_err(|error| Error::internal(format!("an output {error}")))
    }
}

impl<B: Backend> Lane for BackendLane<B> {
    fn run(&mut self, call: Call, cancelled: &dyn Fn() -> bool) -> Result<Vec<EValue>> {
        let Ok(job) = call.0.downcast::<Job<B>>() else {
            return Err(Error::internal("the call was prepared for another device"));
        };
        let (variant, meta) = (&job.variant, &job.metas[job.method]);
        let bound = variant.bind(&self.backend, job.symbols)?;
        let leases = self.make_room(bound.arena_size, &bound.binding.outputs)?;
        let inputs = self.backend.copy_in(&mut self.stream, &job.tensors)?;

        for (position, launch) in &bound.launches {
            if cancelled() {
                return Err(Error::new(ErrorKind::Cancelled, "the call was cancelled"));
            }
            let step = &variant.plan.steps()[*position];
            let started = tracing::enabled!(target: STEPS, Level::TRACE).then(Instant::now);
            (self
                .backend
                .launch(&mut self.stream, &variant.kernels, launch, &inputs))
            .map_err(|error| blame(meta, &job.tensors, step, error))?;

            if let Some(started) = started {
                let shape = Shape(&bound.binding.steps[*position].output.layout.shape);
                let micros = started.elapsed().as_micros() as u64;
                tracing::trace!(target: STEPS, step = position, micros, "{shape} = {}", step.op);
            }
        }

        let outputs = (bound.binding.outputs.iter().zip(leases))
            .map(|(view, lease)| self.copy_out(&bound.binding, view, lease));
        signature::outputs(meta, outputs.collect::<Result<_>>()?)
    }

    fn shrink(&mut self) {
        if self.backend.resize_arena(&mut self.stream, 0).is_ok() {
            self.arena = None;
        }
    }
}

/// Names the operator that failed and, if the inputs were at fault, their values or their shapes.
fn blame(method: &MethodMeta, tensors: &[Tensor], step: &Step, error: Error) -> Error {
    let error = error.at(&step.origin);
    if error.kind() != ErrorKind::InvalidInput {
        return error;
    }

    let suspects: Vec<_> = (method.tensor_inputs().enumerate())
        .filter(|(input, _)| step.suspects.contains(input))
        .map(|(_, (position, _))| format!("input_{position}"))
        .collect();
    if suspects.is_empty() {
        let shapes: Vec<_> = tensors.iter().map(Tensor::shape).collect();
        return signature::blame_shapes(method, &shapes, error);
    }
    error.at(format_args!("{} has a bad value", suspects.join(" or ")))
}

/// An output holds its lease until the last reader, usually the socket, lets go of it.
struct Leased(
    Bytes,
    #[expect(dead_code, reason = "it is held to be dropped")] Lease,
);

impl AsRef<[u8]> for Leased {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
