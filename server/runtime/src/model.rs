//! A program's methods on one device, and the choice of a plan for each call.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use pteron_devices::{Account, Lease, MemoryKind};
use pteron_graph::{Admission, Axis, Error, ErrorKind, MethodMeta, Program, Result, ValueMeta};
use pteron_tensor::{EValue, Scalar, Tensor, element_count};

use crate::lane::Job;
use crate::recent::Recent;
use crate::variant::Variant;
use crate::{Backend, Call, MethodReport, Model, Prepared, exhausted, signature};

/// How many plans a method keeps beside the one from its load.
const EXTRA_VARIANTS: usize = 8;

/// A method whose smallest inputs take more bytes than this is not warmed up.
const MAX_WARM_UP_SIZE: usize = 32 << 20;

/// The values of a plan's symbols for a call, or why no plan can run it.
type Decision = Result<Vec<i64>>;

pub(crate) struct CompiledModel<B: Backend> {
    backend: Arc<B>,
    account: Account,
    metas: Arc<[MethodMeta]>,
    methods: Vec<Method<B>>,
    /// Kept only if some call could need another plan.
    source: Option<(Arc<dyn Program>, Lease)>,
    plans_compiled: AtomicU64,
}

struct Method<B: Backend> {
    /// Compiled at load, with the bounds as its example.
    first: Arc<Variant<B>>,
    extra: Recent<Variant<B>>,
    /// Held while a variant is compiled, so that callers with the same need share one.
    compiling: Mutex<()>,
}

impl<B: Backend> CompiledModel<B> {
    pub(crate) fn load(
        backend: Arc<B>,
        program: Arc<dyn Program>,
        account: Account,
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

        let reserve = |kind, size: usize| account.reserve(kind, size.into()).map_err(exhausted);
        let loading = reserve(MemoryKind::Loading, program.size_in_bytes())?;
        let mut methods = Vec::new();
        for (index, meta) in metas.iter_mut().enumerate() {
            let method = Method::load(&*backend, &*program, index, meta, &account);
            methods.push(method.map_err(|error| error.at(format_args!("method {}", meta.name)))?);
        }
        drop(loading);

        let mut source = None;
        if methods.iter().any(|m| m.first.plan.symbols().can_miss()) {
            let shared: HashMap<_, _> = methods.iter().flat_map(|m| &m.first.shared).collect();
            let rest = (program.size_in_bytes()).saturating_sub(shared.into_values().sum());
            source = Some((program, reserve(MemoryKind::Weights, rest)?));
        }
        Ok(Self {
            plans_compiled: AtomicU64::new(methods.len() as u64),
            metas: metas.into(),
            backend,
            account,
            methods,
            source,
        })
    }

    fn compile(&self, method: usize, shapes: &[&[usize]]) -> Result<()> {
        let Some((program, _)) = &self.source else {
            return Err(Error::internal("a plan is needed, but the program is gone"));
        };
        let examples: Vec<_> = shapes.iter().map(|shape| shape.to_vec()).collect();
        let graph = program
            .import(method, &examples)
            .map_err(|error| match error.kind() {
                ErrorKind::InvalidInput => {
                    signature::blame_shapes(&self.metas[method], shapes, error)
                }
                _ => error,
            })?;

        let extra = &self.methods[method].extra;
        let variant = loop {
            match Variant::compile(&*self.backend, &graph, &self.account) {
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

impl<B: Backend> Method<B> {
    fn load(
        backend: &B,
        program: &dyn Program,
        index: usize,
        meta: &mut MethodMeta,
        account: &Account,
    ) -> Result<Self> {
        // An exporter plans memory at the bounds, so a sound program runs there.
        let graph = program
            .import(index, &meta.bounds())
            .map_err(|error| match error.kind() {
                ErrorKind::InvalidInput => Error::malformed(error.to_string()),
                _ => error,
            })?;
        signature::refine(meta, &graph);

        Ok(Self {
            first: Arc::new(Variant::compile(backend, &graph, account)?),
            extra: Recent::new(EXTRA_VARIANTS),
            compiling: Mutex::new(()),
        })
    }

    /// The variant that decides on these shapes.
    fn find(&self, shapes: &[&[usize]]) -> Option<(Arc<Variant<B>>, Decision)> {
        let decide = |variant: &Variant<B>| match variant.plan.symbols().admit(shapes) {
            Admission::Admitted(symbols) => Some(Ok(symbols)),
            Admission::Refused(error) => Some(Err(error)),
            Admission::Missed => None,
        };
        match decide(&self.first) {
            Some(decision) => Some((self.first.clone(), decision)),
            None => self.extra.find(decide),
        }
    }

    fn admit(&self, shapes: &[Vec<usize>]) -> Option<Vec<i64>> {
        let shapes: Vec<_> = shapes.iter().map(Vec::as_slice).collect();
        match self.first.plan.symbols().admit(&shapes) {
            Admission::Admitted(symbols) => Some(symbols),
            _ => None,
        }
    }

    /// Small shapes that the first plan admits. Axes with the same bound shrink together.
    fn small_shapes(&self, meta: &MethodMeta) -> Vec<Vec<usize>> {
        let axes = || meta.tensor_inputs().map(|(_, tensor)| &tensor.axes);
        let bounds: BTreeSet<_> = axes().flatten().map(|axis| axis.bound()).collect();

        let mut best = meta.bounds();
        for bound in bounds {
            let shrunk = |size: usize| -> Vec<Vec<usize>> {
                let pick = |(&axis, &now): (&Axis, &usize)| {
                    if axis == Axis::UpTo(bound) { size } else { now }
                };
                let shapes = axes().zip(&best);
                shapes
                    .map(|(axes, now)| axes.iter().zip(now).map(pick).collect())
                    .collect()
            };
            let sizes = (0..usize::BITS)
                .map(|power| 1 << power)
                .take_while(|&size| size < bound);
            if let Some(smaller) = sizes
                .map(shrunk)
                .find(|shapes| self.admit(shapes).is_some())
            {
                best = smaller;
            }
        }
        best
    }
}

impl<B: Backend> Model for CompiledModel<B> {
    fn methods(&self) -> &[MethodMeta] {
        &self.metas
    }

    fn prepare(&self, method: usize, inputs: &[EValue]) -> Result<Prepared> {
        let meta = &self.metas[method];
        let tensors = signature::check(meta, inputs)?;
        let shapes: Vec<_> = tensors.iter().map(Tensor::shape).collect();
        let Some((variant, symbols)) = self.methods[method].find(&shapes) else {
            return Ok(Prepared::NeedsPlan);
        };

        let job = Job {
            symbols: symbols.map_err(|error| signature::blame_shapes(meta, &shapes, error))?,
            metas: self.metas.clone(),
            method,
            variant,
            tensors,
        };
        Ok(Prepared::Ready(Call(Box::new(job))))
    }

    fn specialize(&self, method: usize, inputs: &[EValue]) -> Result<Call> {
        let compiling = self.methods[method].compiling.lock();
        let _compiling = compiling.unwrap_or_else(PoisonError::into_inner);
        if let Prepared::Ready(call) = self.prepare(method, inputs)? {
            return Ok(call);
        }

        let tensors = signature::check(&self.metas[method], inputs)?;
        let compiled = self.compile(
            method,
            &tensors.iter().map(Tensor::shape).collect::<Vec<_>>(),
        );
        self.backend.release_freed_memory();
        compiled?;

        match self.prepare(method, inputs)? {
            Prepared::Ready(call) => Ok(call),
            Prepared::NeedsPlan => Err(Error::internal("a plan misses its own example")),
        }
    }

    fn warm_up_inputs(&self, method: usize) -> Option<Vec<EValue>> {
        let meta = &self.metas[method];
        let mut shapes = self.methods[method].small_shapes(meta).into_iter();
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
        let (meta, method) = (&self.metas[method], &self.methods[method]);
        let largest = method.admit(&meta.bounds());
        let bound = largest.and_then(|symbols| method.first.bind(&self.backend, symbols).ok());
        MethodReport {
            plan: method.first.plan.to_string(),
            weights: method.first.weights.bytes(),
            arena: bound.map_or(usize::MAX, |bound| bound.arena_size).into(),
        }
    }

    fn plans_compiled(&self) -> u64 {
        self.plans_compiled.load(Ordering::Relaxed)
    }
}
