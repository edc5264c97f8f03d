//! A program's methods on one device.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError};

use pteron_devices::{Account, Lease, MemoryKind};
use pteron_graph::{Error, ErrorKind, MethodMeta, Program, Reading, Result, ValueMeta};
use pteron_tensor::{EValue, Scalar, Tensor, element_count};

use crate::batching;
use crate::decoder::Text;
use crate::executor::Metered;
use crate::method::{Decision, Method};
use crate::state::{BackendState, StateLayout};
use crate::variant::{Executable, Variant};
use crate::{
    Backend, BatchKey, Call, Decoder, LoadOptions, MethodReport, Model, Prepared, State, exhausted,
    signature,
};

/// A method whose smallest inputs take more bytes than this is not warmed up.
const MAX_WARM_UP_SIZE: usize = 32 << 20;

/// How often one call may start again for another plan.
const MAX_REPLANS: usize = 32;

pub(crate) struct CompiledModel<B: Backend> {
    pub(crate) backend: Arc<Metered<B>>,
    pub(crate) account: Account,
    metas: Vec<MethodMeta>,
    methods: Vec<Method<B>>,
    pub(crate) state: Arc<StateLayout>,
    /// The error says why it is no text model.
    pub(crate) text: Result<Text>,
    /// Kept only if some call could need another plan.
    program: Option<Arc<dyn Program>>,
    /// For the program, or for the initial state without it.
    _host_lease: Lease,
    options: LoadOptions,
    plans_compiled: AtomicU64,
    guard_misses: AtomicU64,
}

/// What a [`Call`] holds.
pub(crate) struct Job<B: Backend> {
    pub(crate) model: Arc<CompiledModel<B>>,
    method: usize,
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) variant: Arc<Variant<B>>,
    pub(crate) symbols: Vec<i64>,
    /// The values that attempts at the call have read so far.
    pub(crate) reads: Vec<Reading>,
    replans: usize,
    /// The inputs that the last value to miss a guard came from.
    suspects: Vec<usize>,
}

impl<B: Backend> CompiledModel<B> {
    pub(crate) fn load(
        backend: Arc<Metered<B>>,
        program: Arc<dyn Program>,
        account: Account,
        options: &LoadOptions,
    ) -> Result<Self> {
        let mut metas = program.methods().to_vec();
        let missing: BTreeSet<_> = metas.iter().flat_map(|meta| &meta.unsupported).collect();
        if !missing.is_empty() {
            let missing: Vec<_> = missing.into_iter().map(String::as_str).collect();
            let message = format!(
                "the program needs what Pteron does not run: {}",
                missing.join("; ")
            );
            return Err(Error::unsupported(message));
        }

        let host = account.on_host();
        let reserve = |kind, size: usize| host.reserve(kind, size.into()).map_err(exhausted);
        let loading = reserve(MemoryKind::Loading, program.size_in_bytes())?;
        let mut options = options.clone();
        if !program.state().is_empty() {
            options.max_batch = 1;
        }
        let text = match options.text {
            true => Text::of(&*program),
            false => Err(Error::unsupported("it was not loaded as a text model")),
        };
        let compile = |(index, meta): (usize, &mut MethodMeta)| {
            let graph = program.first_graph(index);
            let first = graph.and_then(|graph| {
                signature::refine(meta, &graph);
                let own = text.as_ref().ok().filter(|text| text.method == index);
                let context = own.map(|text| text.limits.context);
                Variant::compile(&**backend, &graph, &account, &options, context)
            });
            (first.map(Method::new)).map_err(|error| error.at(format_args!("method {}", meta.name)))
        };
        let methods = (metas.iter_mut().enumerate().map(compile)).collect::<Result<Vec<_>>>()?;
        let state = Arc::new(StateLayout::new(program.state())?);
        drop(loading);
        if B::RUNS_AHEAD {
            (methods.iter().zip(&metas))
                .for_each(|(method, meta)| method.tune(&backend, meta, &state.slots));
        }

        let text = text.map(|text| {
            let decoder = &methods[text.method].first.decoder;
            text.compiled(
                decoder
                    .as_ref()
                    .map(|(_, sizes)| *sizes)
                    .map_err(Error::clone),
            )
        });
        // A decoder's method misses its guards only outside the context, where no plan could run it.
        let is_complete = |index: usize| {
            let bounds = metas[index].bounds();
            !methods[index].first.plan().symbols().can_miss()
                || text.as_ref().is_ok_and(|text| {
                    (text.method == index && text.cached.is_ok())
                        && methods[index].spans(text.limits.context, [bounds[0][1], bounds[1][0]])
                })
        };
        let program = Some(program).filter(|_| !(0..methods.len()).all(is_complete));
        let shared: HashMap<_, _> = methods.iter().flat_map(|m| &m.first.shared).collect();
        let held = program.as_ref().map_or(state.initial_size(), |program| {
            (program.size_in_bytes()).saturating_sub(shared.into_values().sum())
        });
        Ok(Self {
            _host_lease: reserve(MemoryKind::Weights, held)?,
            plans_compiled: AtomicU64::new(methods.len() as u64),
            guard_misses: AtomicU64::new(0),
            options,
            backend,
            account,
            metas,
            methods,
            state,
            text,
            program,
        })
    }

    pub(crate) fn decoder_plan(&self) -> Result<&Executable<B>> {
        let decoder = self.methods[self.text().method].first.decoder.as_ref();
        decoder.map(|(plan, _)| plan).map_err(Error::clone)
    }

    pub(crate) fn new_state(&self) -> Result<BackendState<B>> {
        self.state.open(&self.backend, &self.account, None)
    }

    /// The variant for a call, compiled now if there is none.
    fn plan(
        &self,
        method: usize,
        tensors: &[Tensor],
        reads: &[Reading],
    ) -> Result<(Arc<Variant<B>>, Decision)> {
        let (plans, shapes) = (&self.methods[method], shapes(tensors));
        let _compiling = plans
            .compiling
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = plans.find(&shapes, reads) {
            return Ok(found);
        }

        let compiled = self.compile(method, &shapes, reads);
        self.backend.release_freed_memory();
        compiled?;
        (plans.find(&shapes, reads)).ok_or_else(|| Error::internal("a plan misses its own example"))
    }

    fn compile(&self, method: usize, shapes: &[&[usize]], reads: &[Reading]) -> Result<()> {
        let Some(program) = &self.program else {
            return Err(match &self.text {
                Ok(text) => Error::invalid(format!(
                    "there must be tokens, and they must lie within the context of {}",
                    text.limits.context
                )),
                Err(_) => Error::internal("a plan is needed, but the program is gone"),
            });
        };
        let examples: Vec<_> = shapes.iter().map(|shape| shape.to_vec()).collect();
        let graph = program.import(method, &examples, reads)?;

        let extra = &self.methods[method].extra;
        let variant = loop {
            match Variant::compile(&**self.backend, &graph, &self.account, &self.options, None) {
                Err(error)
                    if error.kind() == ErrorKind::Exhausted && extra.remove_oldest().is_some() => {}
                result => break result?,
            }
        };
        extra.insert(variant);
        self.plans_compiled.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

impl<B: Backend> Job<B> {
    pub(crate) fn meta(&self) -> &MethodMeta {
        &self.model.metas[self.method]
    }

    pub(crate) fn blame(&self, suspects: &[usize], error: Error) -> Error {
        signature::blame(self.meta(), &shapes(&self.tensors), suspects, error)
    }

    /// Counts a miss by a value that was read from the `suspects`.
    pub(crate) fn note_miss(&mut self, suspects: &[usize]) -> Result<()> {
        self.suspects = suspects.into();
        self.replans += 1;
        self.model.guard_misses.fetch_add(1, Ordering::Relaxed);
        if self.replans > MAX_REPLANS {
            let message = format!("the call's data took it through more than {MAX_REPLANS} plans");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        Ok(())
    }

    /// Turns to the plan for the values that have been read, if there is one.
    pub(crate) fn find_plan(&mut self) -> Result<bool> {
        let found = self.model.methods[self.method].find(&shapes(&self.tensors), &self.reads);
        found.map_or(Ok(false), |found| self.turn_to(Ok(found)).map(|()| true))
    }

    pub(crate) fn compile_plan(&mut self) -> Result<()> {
        self.turn_to(self.model.plan(self.method, &self.tensors, &self.reads))
    }

    fn turn_to(&mut self, found: Result<(Arc<Variant<B>>, Decision)>) -> Result<()> {
        let blame = |error| self.blame(&self.suspects, error);
        let (variant, symbols) = found.map_err(blame)?;
        self.symbols = symbols.map_err(blame)?;
        self.variant = variant;
        Ok(())
    }
}

/// The handle that the pool holds. Calls keep the model alive too.
pub(crate) struct SharedModel<B: Backend>(pub(crate) Arc<CompiledModel<B>>);

impl<B: Backend> SharedModel<B> {
    fn call(
        &self,
        method: usize,
        tensors: Vec<Tensor>,
        (variant, symbols): (Arc<Variant<B>>, Decision),
    ) -> Result<Call> {
        let blame = |error| signature::blame(&self.0.metas[method], &shapes(&tensors), &[], error);
        let job = Job {
            symbols: symbols.map_err(blame)?,
            model: self.0.clone(),
            method,
            tensors,
            variant,
            reads: Vec::new(),
            replans: 0,
            suspects: Vec::new(),
        };
        let Some(work) = job.variant.plan().work(&job.symbols) else {
            return Ok(Call::new(job));
        };
        let input_bytes = job.tensors.iter().map(|x| x.bytes().len()).sum();
        let is_tiny = batching::is_tiny(work, input_bytes);
        if job.variant.batched.is_err() {
            return Ok(Call::new(job).tiny_if(is_tiny));
        }

        let most = self.0.backend.costs().batch_size(work);
        let identity = (Arc::as_ptr(&job.variant), &job.symbols);
        let key = BatchKey(BuildHasherDefault::<DefaultHasher>::new().hash_one(identity));
        Ok(Call::batched(job, key, most.min(self.0.options.max_batch)).tiny_if(is_tiny))
    }
}

impl<B: Backend> Model for SharedModel<B> {
    fn methods(&self) -> &[MethodMeta] {
        &self.0.metas
    }

    fn is_stateful(&self) -> bool {
        !self.0.state.slots.is_empty()
    }

    fn open_state(&self) -> Result<Box<dyn State>> {
        Ok(Box::new(self.0.new_state()?))
    }

    fn restore_state(&self, saved: &[u8]) -> Result<Box<dyn State>> {
        let CompiledModel {
            backend,
            account,
            state,
            ..
        } = &*self.0;
        Ok(Box::new(state.open(backend, account, Some(saved))?))
    }

    fn prepare(&self, method: usize, inputs: &[EValue]) -> Result<Prepared> {
        let tensors = signature::check(&self.0.metas[method], inputs)?;
        match self.0.methods[method].find(&shapes(&tensors), &[]) {
            Some(found) => self.call(method, tensors, found).map(Prepared::Ready),
            None => {
                self.0.guard_misses.fetch_add(1, Ordering::Relaxed);
                Ok(Prepared::NeedsPlan)
            }
        }
    }

    fn specialize(&self, method: usize, inputs: &[EValue]) -> Result<Call> {
        let tensors = signature::check(&self.0.metas[method], inputs)?;
        let blame = |error| signature::blame(&self.0.metas[method], &shapes(&tensors), &[], error);
        let found = self.0.plan(method, &tensors, &[]).map_err(blame)?;
        self.call(method, tensors, found)
    }

    fn warm_up_inputs(&self, method: usize) -> Option<Vec<EValue>> {
        let meta = &self.0.metas[method];
        let mut shapes = self.0.methods[method].small_shapes(meta).into_iter();
        let mut room = MAX_WARM_UP_SIZE;
        let input = |input: &ValueMeta| match input {
            ValueMeta::Tensor(tensor) => {
                let shape = shapes.next()?;
                let count = element_count(&shape)?;
                room = room.checked_sub(count * tensor.dtype.size())?;
                let zeros = std::iter::repeat_n(Scalar::Int(0), count);
                Some(Tensor::from_scalars(tensor.dtype, shape, zeros).into())
            }
            ValueMeta::Fixed(value) => Some(value.clone()),
            ValueMeta::Scalar(_) => None,
        };
        meta.inputs.iter().map(input).collect()
    }

    fn report(&self, method: usize) -> MethodReport {
        let (meta, method) = (&self.0.metas[method], &self.0.methods[method]);
        let arena = method.admit(&meta.bounds()).and_then(|symbols| {
            let mut stages = 0..=method.first.plan().pauses().len();
            stages.try_fold(0, |most, stage| {
                let bound =
                    method
                        .first
                        .single
                        .bind(&self.0.backend, stage, &symbols, &self.0.state.slots);
                Some(bound.ok()?.arena_size.max(most))
            })
        });
        MethodReport {
            plan: method.first.plan().to_string(),
            weights: method.first.weights.bytes(),
            arena: arena.unwrap_or(usize::MAX).into(),
            state: self.0.state.size().into(),
            unbatched: match self.is_stateful() {
                true => Some("the program has state".into()),
                false => method.first.batched.as_ref().err().map(Error::to_string),
            },
        }
    }

    fn plans_compiled(&self) -> u64 {
        self.0.plans_compiled.load(Ordering::Relaxed)
    }

    fn guard_misses(&self) -> u64 {
        self.0.guard_misses.load(Ordering::Relaxed)
    }

    fn decoder(&self) -> Result<&dyn Decoder> {
        (self.0.text.as_ref().map(|_| self as _)).map_err(Error::clone)
    }
}

fn shapes(tensors: &[Tensor]) -> Vec<&[usize]> {
    tensors.iter().map(Tensor::shape).collect()
}
