//! One compiled form of a method: its plan, the plan for a batch, and their bindings.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use pteron_compiler::{Binding, Compiled, DecoderSizes, Plan};
use pteron_devices::{Account, ByteCount, Lease, MemoryKind};
use pteron_graph::{Error, Graph, Op, Result};

use crate::recent::Recent;
use crate::{Backend, LoadOptions, allocated, exhausted};

/// How many sets of shapes each stage of a plan stays bound to. Binding again takes well under a millisecond.
const BINDINGS: usize = 32;

/// The same for a device that runs ahead. It records each binding, and each size of a batch is one.
const RECORDED_BINDINGS: usize = 128;

/// About what a backend keeps on the host for a step, once compiled and again for each binding.
const STEP_SIZE: usize = 384;

/// A method, compiled for the shapes that one set of guards admits.
pub(crate) struct Variant<B: Backend> {
    pub(crate) single: Executable<B>,
    /// It shares the weights. The error says why there is none.
    pub(crate) batched: Result<Executable<B>>,
    /// It shares them too.
    pub(crate) decoder: Result<(Executable<B>, DecoderSizes)>,
    pub(crate) weights: Lease,
    /// The size of each of the program's own constants that the kernels share, by its address.
    pub(crate) shared: HashMap<usize, usize>,
}

/// A plan with its kernels.
pub(crate) struct Executable<B: Backend> {
    pub(crate) plan: Plan,
    pub(crate) kernels: B::Kernels,
    /// For each stage.
    bindings: Vec<Recent<Bound<B>>>,
    /// For the bindings.
    host: Account,
    _lease: Lease,
}

/// A stage at the shapes of one call.
pub(crate) struct Bound<B: Backend> {
    pub(crate) binding: Binding,
    /// One for each of the binding's steps.
    pub(crate) launches: Vec<B::Launch>,
    /// The buffers, and the scratch after them.
    pub(crate) arena_size: usize,
    /// None if there was no room to keep it beyond its call.
    lease: Option<Lease>,
}

impl<B: Backend> Variant<B> {
    /// `context` asks for a decoder's plan as well.
    pub(crate) fn compile(
        backend: &B,
        graph: &Graph,
        account: &Account,
        options: &LoadOptions,
        context: Option<usize>,
    ) -> Result<Self> {
        let (target, batching) = (backend.target(options.precision), options.max_batch > 1);

        let host = account.on_host();
        let folded = host.reserve(MemoryKind::Loading, ByteCount::ZERO);
        let mut folded = folded.map_err(exhausted)?;
        let mut budget = |size: usize| {
            let total = folded.bytes() + ByteCount::from(size);
            folded.resize(total).map_err(exhausted)
        };
        let Compiled {
            single,
            batched,
            decoder,
            constants,
        } = pteron_compiler::compile(graph, &target, batching, context, &mut budget)?;
        let others = batched.iter().chain(decoder.iter().map(|(plan, _)| plan));
        let plans: Vec<_> = [&single].into_iter().chain(others).collect();

        let footprint = backend.footprint(&plans, &constants);
        let borrowed = footprint.borrowed.iter().map(|&c| constants[c].bytes());
        let borrowed: HashMap<_, _> = borrowed.map(|b| (b.as_ptr().addr(), b.len())).collect();
        let size = borrowed
            .values()
            .fold(footprint.own, |a, &b| a.saturating_add(b));
        let weights = (account.reserve(MemoryKind::Weights, size.into())).map_err(exhausted)?;

        let kernels = backend.compile(&plans, constants, options.precision);
        let mut kernels = allocated(&weights, kernels)?.into_iter();
        let mut executable = |plan: Plan| {
            let kernels = kernels.next();
            let size = plan.size_in_bytes() + plan.steps().len() * STEP_SIZE;
            Ok(Executable {
                _lease: (host.reserve(MemoryKind::Weights, size.into())).map_err(exhausted)?,
                host: host.clone(),
                kernels: kernels.ok_or_else(|| Error::internal("a plan got no kernels"))?,
                bindings: (0..=plan.pauses().len())
                    .map(|_| {
                        Recent::new(if B::RUNS_AHEAD {
                            RECORDED_BINDINGS
                        } else {
                            BINDINGS
                        })
                    })
                    .collect(),
                plan,
            })
        };
        let imported = graph.nodes().filter_map(|(_, node)| match &node.op {
            Op::Const(constant) => borrowed.get_key_value(&constant.0.bytes().as_ptr().addr()),
            _ => None,
        });
        Ok(Self {
            shared: imported.map(|(&address, &size)| (address, size)).collect(),
            single: executable(single)?,
            batched: match batched {
                Ok(plan) => Ok(executable(plan)?),
                Err(why) => Err(why),
            },
            decoder: match decoder {
                Ok((plan, sizes)) => Ok((executable(plan)?, sizes)),
                Err(why) => Err(why),
            },
            weights,
        })
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.single.plan
    }
}

impl<B: Backend> Executable<B> {
    pub(crate) fn bind(
        &self,
        backend: &B,
        stage: usize,
        symbols: &[i64],
        slots: &[Range<usize>],
    ) -> Result<Arc<Bound<B>>> {
        let same = |bound: &Bound<B>| (bound.binding.symbols == symbols).then_some(());
        if let Some((bound, ())) = self.bindings[stage].find(same) {
            return Ok(bound);
        }

        let binding = self.plan.bind(stage, symbols, slots)?;
        let launches = (binding
            .steps
            .iter()
            .map(|step| backend.bind(&self.kernels, &binding, step)))
        .collect::<Result<Vec<_>>>()?;
        let scratch = launches.iter().map(|launch| backend.scratch_size(launch));
        let arena_size = binding
            .arena_size
            .saturating_add(scratch.max().unwrap_or(0));

        let size = binding.size_in_bytes() + launches.len() * STEP_SIZE;
        let reserve = || self.host.reserve(MemoryKind::Cache, size.into()).ok();
        let lease = reserve().or_else(|| {
            self.bindings[stage].remove_oldest()?;
            reserve()
        });
        let bound = Bound {
            binding,
            launches,
            arena_size,
            lease,
        };
        Ok(match bound.lease {
            Some(_) => self.bindings[stage].insert(bound),
            None => Arc::new(bound),
        })
    }
}
