//! Gives a plan the sizes of one call. It is arithmetic alone, and compiles nothing.

use std::ops::Range;

use pteron_graph::{Dim, Error, ErrorKind, Result};
use pteron_tensor::element_count;

use super::{Buffer, Plan, View, Work, memory};

/// One stage's views and memory at particular values of its symbols.
#[derive(Debug)]
pub struct Binding {
    pub symbols: Vec<i64>,
    /// The steps that run, and that have something to compute.
    pub steps: Vec<BoundStep>,
    /// What the host reads afterwards: the plan's outputs, or the pause's value unless it is skipped.
    pub outputs: Vec<View<usize>>,
    /// The bytes of the arena that each buffer takes. They start at multiples of 64, and stay where
    /// earlier stages had them.
    pub buffers: Vec<Range<usize>>,
    pub arena_size: usize,
    /// The bytes of the state that each slot takes.
    pub slots: Vec<Range<usize>>,
    /// See [`Plan::work`].
    pub work: Option<Work>,
}

#[derive(Debug)]
pub struct BoundStep {
    /// Its position in the plan.
    pub step: usize,
    pub inputs: Vec<View<usize>>,
    pub output: View<usize>,
}

impl Plan {
    /// `symbols` are the values with which the plan's symbols admitted the call so far.
    pub fn bind(&self, stage: usize, symbols: &[i64], slots: &[Range<usize>]) -> Result<Binding> {
        let pause = self.pauses.get(stage);
        let first = stage
            .checked_sub(1)
            .map_or(0, |before| self.pauses[before].steps);
        let (end, born) = pause.map_or((self.steps.len(), self.buffers.len()), |p| {
            (p.steps, p.buffers)
        });
        let runs = |branch| self.symbols.reaches(branch, symbols);

        let too_large = || {
            let message = "at these shapes the method needs more memory than can be addressed";
            Error::new(ErrorKind::Exhausted, message)
        };
        let sized = |buffer: &Buffer| {
            let size = |dim: &Dim| dim.evaluate(symbols).max(0).try_into().ok();
            let shape = buffer.shape.iter().map(size).collect::<Option<Vec<_>>>()?;
            let bytes = match runs(buffer.branch) {
                true => element_count(&shape)? * buffer.dtype.size(),
                false => 0,
            };
            Some((bytes, buffer.first_use..=buffer.last_use))
        };
        let buffers: Option<Vec<_>> = self.buffers[..born].iter().map(sized).collect();
        let placed = buffers.as_deref().and_then(memory::place);
        let (buffers, arena_size) = placed.ok_or_else(too_large)?;

        let view = |view: &View<Dim>| {
            let layout = view.layout.evaluate(symbols);
            Ok(View {
                storage: view.storage,
                dtype: view.dtype,
                layout: (layout.filter(|l| element_count(&l.shape).is_some()))
                    .ok_or_else(too_large)?,
            })
        };
        let views = |views: &[View<Dim>]| views.iter().map(view).collect::<Result<Vec<_>>>();
        let mut steps = Vec::new();
        for step in (first..end).filter(|&step| runs(self.steps[step].origin.branch)) {
            let (inputs, output) = (
                views(&self.steps[step].inputs)?,
                view(&self.steps[step].output)?,
            );
            if output.layout.element_count() > 0 {
                steps.push(BoundStep {
                    step,
                    inputs,
                    output,
                });
            }
        }

        Ok(Binding {
            steps,
            outputs: match pause {
                None => views(&self.outputs)?,
                Some(pause) if runs(pause.branch) => vec![view(&pause.view)?],
                Some(_) => Vec::new(),
            },
            slots: slots.to_vec(),
            work: self.work(symbols),
            buffers,
            arena_size,
            symbols: symbols.to_vec(),
        })
    }
}
