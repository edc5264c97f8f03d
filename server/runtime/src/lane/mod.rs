//! Runs a prepared call stage by stage: bind, lease, launch, read back.

mod batch;
mod step;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use pteron_compiler::{Binding, BoundStep, Storage, View};
use pteron_devices::{Account, Lease, MemoryKind};
use pteron_graph::{Admission, Error, ErrorKind, Result};
use pteron_tensor::{EValue, Tensor};

use crate::arena::Arena;
use crate::backend::Memories;
use crate::executor::Metered;
use crate::model::Job;
use crate::state::BackendState;
use crate::variant::{Bound, Executable};
use crate::{Backend, Call, Failure, Lane, Progress, State, StepTime, Turn, exhausted, signature};

pub(crate) struct BackendLane<B: Backend> {
    backend: Arc<Metered<B>>,
    stream: B::Stream,
    account: Account,
    /// For outputs and stacked inputs.
    host: Account,
    arena: Arena<B>,
    /// Holds a call's inputs, if the device can't read them where they are.
    inbox: Arena<B>,
}

/// What the caller wants between steps.
struct Watch<'a> {
    cancelled: &'a dyn Fn() -> bool,
    times: Option<Vec<StepTime>>,
}

impl<'a> Watch<'a> {
    fn new(cancelled: &'a dyn Fn() -> bool) -> Self {
        let times = None;
        Self { cancelled, times }
    }
}

impl<B: Backend> Lane for BackendLane<B> {
    fn run(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<EValue>> {
        self.run_alone(own(call)?, state, &mut Watch::new(cancelled))
    }

    fn run_batch(
        &mut self,
        calls: Vec<Call>,
        cancelled: &dyn Fn() -> bool,
    ) -> Vec<Result<Vec<EValue>>> {
        let (count, watch) = (calls.len(), &mut Watch::new(cancelled));
        let jobs = match calls.into_iter().map(own).collect::<Result<Vec<_>>>() {
            Ok(jobs) => jobs,
            Err(error) => return vec![Err(error); count],
        };
        match (count > 1).then(|| self.run_stacked(&jobs, watch)) {
            Some(Ok(outputs)) => outputs.into_iter().map(Ok).collect(),
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::DeviceLost) =>
            {
                vec![Err(error); count]
            }
            _ => (jobs.into_iter().map(|job| self.run_alone(job, None, watch))).collect(),
        }
    }

    fn profile(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<(Vec<EValue>, Vec<StepTime>)> {
        let times = Some(Vec::new());
        let mut watch = Watch { cancelled, times };
        let outputs = self.run_alone(own(call)?, state, &mut watch)?;
        Ok((outputs, watch.times.unwrap_or_default()))
    }

    fn step(
        &mut self,
        turns: &mut [Turn<'_>],
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<Option<u32>>> {
        self.run_step(turns, cancelled)
    }

    fn advance(
        &mut self,
        call: Call,
        state: Option<&mut dyn State>,
        profile: bool,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Progress> {
        let (mut job, times) = (own(call)?, profile.then(Vec::new));
        let mut watch = Watch { cancelled, times };
        Ok(
            match self.run_on_known_plans(&mut job, state, &mut watch)? {
                Some(outputs) => Progress::Done(outputs, watch.times.unwrap_or_default()),
                None => {
                    Progress::NeedsPlan(Box::new(|| job.compile_plan().map(|()| Call::new(job))))
                }
            },
        )
    }

    fn rest(&mut self) {
        self.backend.rest(&mut self.stream);
    }

    fn shrink(&mut self) {
        for arena in [&mut self.arena, &mut self.inbox] {
            if let Ok(empty) = Arena::new(&**self.backend, &self.account, 0) {
                *arena = empty;
            }
        }
    }
}

impl<B: Backend> BackendLane<B> {
    pub(crate) fn open(backend: Arc<Metered<B>>, account: Account) -> Result<Self> {
        Ok(Self {
            stream: backend.open_stream()?,
            arena: Arena::new(&**backend, &account, 0)?,
            inbox: Arena::new(&**backend, &account, 0)?,
            host: account.on_host(),
            backend,
            account,
        })
    }

    fn send(&mut self, tensors: &[Tensor]) -> Result<B::Inputs> {
        let (backend, size) = (&self.backend, self.backend.inputs_size(tensors));
        if self.inbox.size() < size {
            self.inbox.resize(backend, &self.account, size, 0)?;
        }
        backend.send(&mut self.stream, tensors, &mut self.inbox.memory)
    }

    fn run_alone(
        &mut self,
        mut job: Job<B>,
        mut state: Option<&mut dyn State>,
        watch: &mut Watch<'_>,
    ) -> Result<Vec<EValue>> {
        loop {
            match self.run_on_known_plans(&mut job, state.as_deref_mut(), watch)? {
                Some(outputs) => return Ok(outputs),
                None => job.compile_plan()?,
            }
        }
    }

    /// `None` if the job needs [`Job::compile_plan`].
    fn run_on_known_plans(
        &mut self,
        job: &mut Job<B>,
        state: Option<&mut dyn State>,
        watch: &mut Watch<'_>,
    ) -> Result<Option<Vec<EValue>>> {
        let state = match state {
            Some(state) => (state as &mut dyn Any).downcast_mut(),
            None => Some(&mut job.model.new_state()?),
        };
        let usable = |state: &&mut BackendState<B>| {
            !state.torn && Arc::ptr_eq(&state.layout, &job.model.state)
        };
        let Some(state) = state.filter(usable) else {
            return Err(Error::internal("the state is torn, or another model's"));
        };

        let inputs = self.send(&job.tensors)?;
        loop {
            if let Some(outputs) = self.attempt(job, &inputs, state, watch)? {
                return signature::outputs(job.meta(), outputs).map(Some);
            }
            if !job.find_plan()? {
                return Ok(None);
            }
        }
    }

    /// `None` if a value that was read misses the plan's guards. The state is then untouched.
    fn attempt(
        &mut self,
        job: &mut Job<B>,
        inputs: &B::Inputs,
        state: &mut BackendState<B>,
        watch: &mut Watch<'_>,
    ) -> Result<Option<Vec<Tensor>>> {
        let (variant, mut symbols, mut alive) = (job.variant.clone(), job.symbols.clone(), 0);
        for stage in 0.. {
            let bound = variant
                .single
                .bind(&self.backend, stage, &symbols, &state.layout.slots)?;
            let leases = self.make_room(&bound, &bound.binding.outputs, alive)?;
            self.launch(job, &variant.single, &bound, inputs, state, watch)?;
            alive = bound.binding.arena_size;

            let Some(pause) = variant.plan().pauses().get(stage) else {
                let outputs = bound.binding.outputs.iter().zip(leases);
                let outputs = outputs.map(|(view, lease)| self.output(&bound.binding, view, lease));
                let outputs = outputs.collect::<Result<_>>()?;
                state.torn = false;
                return Ok(Some(outputs));
            };
            let Some((view, lease)) = bound.binding.outputs.iter().zip(leases).next() else {
                continue;
            };

            let value = self.output(&bound.binding, view, lease)?.get(0).to_i64();
            let guards = variant.plan().symbols();
            guards.record(&mut job.reads, pause.symbol, value);
            symbols = match guards.admit_read(symbols, pause.symbol, value) {
                Admission::Admitted(symbols) => symbols,
                Admission::Missed => {
                    job.note_miss(&pause.suspects)?;
                    break;
                }
                Admission::Refused(error) => return Err(job.blame(&pause.suspects, error)),
            };
        }
        Ok(None)
    }

    /// Makes the arena large enough, with its first `alive` bytes kept, and leases each output.
    fn make_room(
        &mut self,
        bound: &Bound<B>,
        outputs: &[View<usize>],
        alive: usize,
    ) -> Result<Vec<Lease>> {
        let (backend, account, host) = (&**self.backend, &self.account, &self.host);
        let lease = |view: &View<usize>| {
            let size = view.layout.element_count() * view.dtype.size();
            host.reserve(MemoryKind::Outputs, size.into())
                .map_err(exhausted)
        };
        let leases = || outputs.iter().map(lease).collect();

        // What an earlier, larger call left behind must not keep this one out.
        if self.arena.size() >= bound.arena_size
            && let Ok(leases) = leases()
        {
            return Ok(leases);
        }
        self.arena
            .resize(backend, account, bound.arena_size, alive)?;
        leases()
    }

    fn launch(
        &mut self,
        job: &Job<B>,
        Executable { plan, kernels, .. }: &Executable<B>,
        bound: &Bound<B>,
        inputs: &B::Inputs,
        state: &mut BackendState<B>,
        watch: &mut Watch<'_>,
    ) -> Result<()> {
        let at_once = match B::RUNS_AHEAD && watch.times.is_none() {
            true => bound.launches.len().max(1),
            false => 1,
        };
        let write_state = |steps: &[BoundStep]| {
            (steps.iter()).any(|step| matches!(step.output.storage, Storage::State(_)))
        };

        for (steps, launches) in
            (bound.binding.steps.chunks(at_once)).zip(bound.launches.chunks(at_once))
        {
            // A call that has begun to write its state runs to the end, so that the state stays whole.
            let was_torn = state.torn;
            if !was_torn && (watch.cancelled)() {
                return Err(Error::new(ErrorKind::Cancelled, "the call was cancelled"));
            }
            state.torn |= write_state(steps);

            let started = watch.times.is_some().then(Instant::now);
            let memories = Memories {
                inputs,
                arena: &mut self.arena.memory,
                state: &mut state.memory,
                pages: Vec::new(),
            };
            let launched = (self.backend).launch(&mut self.stream, kernels, launches, memories);
            if let Err(Failure { launch, error }) = launched {
                let Some(failed) = launch else {
                    return Err(error);
                };
                if error.kind() == ErrorKind::InvalidInput {
                    state.torn = was_torn || write_state(&steps[..failed]);
                }
                let step = &plan.steps()[steps[failed].step];
                return Err(job.blame(&step.suspects, error.at(&step.origin)));
            }

            if let (Some(times), Some(started)) = (&mut watch.times, started) {
                let step = &plan.steps()[steps[0].step];
                let (time, kernels) = (started.elapsed(), self.backend.kernel_names(&launches[0]));
                times.push(StepTime {
                    time,
                    operator: match kernels.is_empty() {
                        true => step.op.to_string(),
                        false => format!("{}, by {}", step.op, kernels.join(" and ")),
                    },
                    origin: step.origin.to_string(),
                    kernels,
                    shape: steps[0].output.layout.shape.clone(),
                });
            }
        }
        Ok(())
    }

    fn output(&mut self, binding: &Binding, view: &View<usize>, lease: Lease) -> Result<Tensor> {
        leased_tensor(view, self.receive(binding, view)?, lease)
    }

    fn receive(&mut self, binding: &Binding, view: &View<usize>) -> Result<Bytes> {
        let Storage::Buffer(buffer) = view.storage else {
            return Err(Error::internal("an output lies outside the arena"));
        };
        let (Range { start, end }, buffer) = (view.bytes(), binding.buffers[buffer].start);
        (self.backend).receive(
            &mut self.stream,
            &self.arena.memory,
            buffer + start..buffer + end,
        )
    }
}

fn leased_tensor(view: &View<usize>, bytes: Bytes, lease: Lease) -> Result<Tensor> {
    let bytes = Bytes::from_owner(Leased {
        bytes,
        _lease: lease,
    });
    Tensor::from_bytes(view.dtype, view.layout.shape.clone(), bytes)
        .map_err(|error| Error::internal(format!("an output {error}")))
}

fn own<B: Backend>(call: Call) -> Result<Job<B>> {
    (call.into_job()).ok_or_else(|| Error::internal("the call was prepared for another device"))
}

/// An output holds its lease until the last reader, usually the socket, lets go of it.
struct Leased {
    bytes: Bytes,
    _lease: Lease,
}

impl AsRef<[u8]> for Leased {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
