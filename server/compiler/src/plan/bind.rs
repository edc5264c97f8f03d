//! Gives a plan the sizes of one call. It is arithmetic alone, and compiles nothing.

use std::ops::Range;

use pteron_graph::{Dim, Error, ErrorKind, Result};
use pteron_tensor::element_count;

use super::{Buffer, Plan, View, memory};

/// A plan's views and memory at particular values of its symbols.
#[derive(Debug)]
pub struct Binding {
    pub symbols: Vec<i64>,
    /// One for each step of the plan.
    pub steps: Vec<BoundStep>,
    pub outputs: Vec<View<usize>>,
    /// The bytes of the arena that each buffer takes. They start at multiples of 64.
    pub buffers: Vec<Range<usize>>,
    pub arena_size: usize,
}

#[derive(Debug)]
pub struct BoundStep {
    pub inputs: Vec<View<usize>>,
    pub output: View<usize>,
}

impl Plan {
    /// `symbols` are the values with which the plan's symbols admitted the call.
    pub fn bind(&self, symbols: Vec<i64>) -> Result<Binding> {
        let too_large = || {
            let message = "at these shapes the method needs more memory than can be addressed";
            Error::new(ErrorKind::Exhausted, message)
        };
        let sized = |buffer: &Buffer| {
            let size = |dim: &Dim| dim.evaluate(&symbols).try_into().ok();
            let shape = buffer.shape.iter().map(size).collect::<Option<Vec<_>>>()?;
            let bytes = element_count(&shape)? * buffer.dtype.size();
            Some((bytes, buffer.first_use..=buffer.last_use))
        };
        let buffers: Option<Vec<_>> = self.buffers.iter().map(sized).collect();
        let placed = buffers.as_deref().and_then(memory::place);
        let (buffers, arena_size) = placed.ok_or_else(too_large)?;

        let view = |view: &View<Dim>| {
            let layout = view.layout.evaluate(&symbols);
            Ok(View {
                storage: view.storage,
                dtype: view.dtype,
                layout: (layout.filter(|l| element_count(&l.shape).is_some()))
                    .ok_or_else(too_large)?,
            })
        };
        let views = |views: &[View<Dim>]| views.iter().map(view).collect::<Result<Vec<_>>>();
        let steps = self.steps.iter().map(|step| {
            let (inputs, output) = (views(&step.inputs)?, view(&step.output)?);
            Ok(BoundStep { inputs, output })
        });

        Ok(Binding {
            steps: steps.collect::<Result<_>>()?,
            outputs: views(&self.outputs)?,
            buffers,
            arena_size,
            symbols,
        })
    }
}
