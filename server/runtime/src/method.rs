//! The plans of one method, and the choice among them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use pteron_graph::{Admission, Axis, MethodMeta, Reading, Result};

use crate::Backend;
use crate::recent::Recent;
use crate::variant::Variant;

/// How many plans a method keeps beside the one from its load.
const EXTRA_VARIANTS: usize = 8;

/// The values of a plan's symbols for a call, or why no plan can run it.
pub(crate) type Decision = Result<Vec<i64>>;

pub(crate) struct Method<B: Backend> {
    /// Compiled at load, with the bounds or with typical sizes as its example.
    pub(crate) first: Arc<Variant<B>>,
    pub(crate) extra: Recent<Variant<B>>,
    /// Held while a variant is compiled, so that callers with the same need share one.
    pub(crate) compiling: Mutex<()>,
}

impl<B: Backend> Method<B> {
    pub(crate) fn new(first: Variant<B>) -> Self {
        Self {
            first: Arc::new(first),
            extra: Recent::new(EXTRA_VARIANTS),
            compiling: Mutex::new(()),
        }
    }

    /// The variant that decides on a call with these shapes, of which these reads are known.
    pub(crate) fn find(
        &self,
        shapes: &[&[usize]],
        reads: &[Reading],
    ) -> Option<(Arc<Variant<B>>, Decision)> {
        let decide =
            |variant: &Variant<B>| match variant.plan().symbols().admit_again(shapes, reads) {
                Admission::Admitted(symbols) => Some(Ok(symbols)),
                Admission::Refused(error) => Some(Err(error)),
                Admission::Missed => None,
            };
        match decide(&self.first) {
            Some(decision) => Some((self.first.clone(), decision)),
            None => self.extra.find(decide),
        }
    }

    /// The first plan's symbols for these shapes.
    pub(crate) fn admit(&self, shapes: &[Vec<usize>]) -> Option<Vec<i64>> {
        let shapes: Vec<_> = shapes.iter().map(Vec::as_slice).collect();
        match self.first.plan().symbols().admit(&shapes) {
            Admission::Admitted(symbols) => Some(symbols),
            _ => None,
        }
    }

    /// Whether the first plan takes up to `chunk` tokens at both ends of a context, where all that it
    /// reads is the position.
    pub(crate) fn spans(&self, context: usize, [chunk, positions]: [usize; 2]) -> bool {
        let plan = self.first.plan();
        let admits = |tokens: usize, position: usize| {
            let symbols = self.admit(&[vec![1, tokens], vec![tokens.min(positions)]])?;
            plan.pauses().iter().try_fold(symbols, |symbols, pause| {
                match plan
                    .symbols()
                    .admit_read(symbols, pause.symbol, position as i64)
                {
                    Admission::Admitted(symbols) => Some(symbols),
                    _ => None,
                }
            })
        };
        let mut lengths = 1..=chunk.min(context);
        lengths.all(|tokens| {
            admits(tokens, 0)
                .and(admits(tokens, context - tokens))
                .is_some()
        })
    }

    /// Readies the launches that will warm the method up. A fault here will be the warm-up's too.
    pub(crate) fn tune(&self, backend: &B, meta: &MethodMeta, slots: &[Range<usize>]) {
        let symbols = self.admit(&self.small_shapes(meta));
        let bound = symbols.and_then(|at| self.first.single.bind(backend, 0, &at, slots).ok());
        let launches = bound.iter().flat_map(|bound| &bound.launches);
        launches.for_each(|launch| backend.await_tuning(launch));
    }

    /// Small shapes that the first plan admits. Axes with the same bound shrink together.
    pub(crate) fn small_shapes(&self, meta: &MethodMeta) -> Vec<Vec<usize>> {
        let axes = || meta.tensor_inputs().map(|(_, tensor)| &tensor.axes);
        let bounds: BTreeSet<_> = axes().flatten().map(|axis| axis.bound()).collect();

        let mut best = self.first.plan().symbols().example_shapes(meta.bounds());
        for bound in bounds {
            let shrunk = |size: usize| -> Vec<Vec<usize>> {
                let pick = |(&axis, &now): (&Axis, &usize)| {
                    if axis == Axis::UpTo(bound) {
                        size.min(now)
                    } else {
                        now
                    }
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
