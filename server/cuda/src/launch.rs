//! A step that is ready to be queued, given where a call's memory lies.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pteron_graph::Result;

use crate::driver::Stream;
use crate::offload::{Handles, Offload};
use crate::params::{Address, Base};
use crate::work::Dispatch;

pub(crate) struct Launch {
    /// No other launch of this process has it, so it can stand for a recording of this one.
    pub(crate) serial: u64,
    /// The step's position in its plan.
    pub(crate) step: usize,
    pub(crate) scratch_size: usize,
    pub(crate) route: Arc<Route>,
}

/// What a launch queues.
pub(crate) struct Route {
    pub(crate) plain: Vec<Dispatch>,
    pub(crate) offload: Option<Offload>,
}

/// Where each [`Base`] is in one call.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Bases {
    pub(crate) inputs: Vec<u64>,
    pub(crate) arena: u64,
    pub(crate) state: u64,
    pub(crate) fault: u64,
}

impl Bases {
    pub(crate) fn of(&self, base: Base) -> u64 {
        match base {
            Base::Input(input) => self.inputs[input],
            Base::Arena => self.arena,
            Base::State => self.state,
            Base::Pages => self.inputs[self.inputs.len() - 1],
            Base::Fault => self.fault,
            Base::Seed => fastrand::u64(..),
        }
    }
}

impl Launch {
    pub(crate) fn new(step: usize, scratch_size: usize, route: Route) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        Self {
            serial: SERIALS.fetch_add(1, Relaxed),
            step,
            scratch_size,
            route: Arc::new(route),
        }
    }

    pub(crate) fn uses(&self, base: Base) -> bool {
        (self.route.plain.iter()).any(|dispatch| dispatch.words.uses(base))
    }

    /// Whether every later run would queue the same as one now.
    pub(crate) fn is_repeatable(&self) -> bool {
        !self.uses(Base::Seed) && self.route.offload.iter().all(Offload::is_decided)
    }

    pub(crate) fn kernel_names(&self) -> Vec<&'static str> {
        let offload = self.route.offload.as_ref();
        let (library, dispatches) =
            match offload.and_then(|it| Some((it.library()?, &it.afterwards))) {
                Some((library, afterwards)) => (Some(library), afterwards),
                None => (None, &self.route.plain),
            };
        let own = dispatches.iter().map(|dispatch| dispatch.function.name);
        let mut names: Vec<_> = library.into_iter().chain(own).collect();
        names.dedup();
        names
    }

    /// # Safety
    /// The bases are those of memory as large as the step's binding needs. It and the plan's weights
    /// stay until the stream has been waited for.
    pub(crate) unsafe fn queue(
        &self,
        stream: &Stream,
        handles: &Handles,
        bases: &Bases,
        words: &mut Vec<u64>,
    ) -> Result<()> {
        let address = |at: Address| at.offset + at.base.map_or(0, |base| bases.of(base));
        let dispatches = match &self.route.offload {
            // SAFETY: the caller's promise.
            Some(offload) if unsafe { offload.queue(stream, handles, address) }? => {
                &offload.afterwards
            }
            _ => &self.route.plain,
        };
        for dispatch in dispatches {
            dispatch.words.resolve(|base| bases.of(base), words);
            // SAFETY: the words are of the kernel's own `Params`, and point into views that were
            // checked against their storage when the step was bound.
            unsafe { stream.launch(&dispatch.function, dispatch.blocks, dispatch.threads, words) }?;
        }
        Ok(())
    }
}
