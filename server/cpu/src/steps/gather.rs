//! Checks every index, and then copies the rows that they select.

use bytemuck::cast_slice_mut;
use pteron_compiler::{BoundStep, Layout, View};
use pteron_graph::Result;
use pteron_graph::reference::resolve_index;

use super::{GRAIN, Routine};
use crate::context::Memory;
use crate::walk::{Walk, with_word};

/// The rows of some data that a step's inputs, from the second on, select.
pub(super) struct Selection {
    data: Layout<usize>,
    indices: Vec<Walk>,
    entries: usize,
    wrap: bool,
    pub(super) row: Walk,
    pub(super) width: usize,
}

impl Selection {
    pub(super) fn new(data: &Layout<usize>, indices: &[View<usize>], wrap: bool) -> Self {
        let (shape, strides) = (&data.shape[indices.len()..], &data.strides[indices.len()..]);
        let walk = |index: &View<usize>| Walk::new(&index.layout.shape, &index.layout.strides);
        Self {
            data: data.clone(),
            indices: indices.iter().map(walk).collect(),
            entries: indices[0].layout.element_count(),
            wrap,
            row: Walk::new(shape, strides),
            width: shape.iter().product(),
        }
    }

    pub(super) fn scratch_size(&self) -> usize {
        self.entries * size_of::<usize>()
    }

    /// Where each selected row starts.
    pub(super) fn resolve<'a>(
        &self,
        memory: Memory<'_>,
        scratch: &'a mut [u8],
    ) -> Result<&'a [usize]> {
        if scratch.is_empty() {
            return Ok(&[]);
        }
        let starts: &mut [usize] = cast_slice_mut(scratch);
        starts.fill(0);
        for (axis, walk) in self.indices.iter().enumerate() {
            let (index, size) = (memory.read::<i64>(1 + axis), self.data.shape[axis]);
            for (entry, start) in starts.iter_mut().enumerate() {
                *start += resolve_index(index[walk.offset(entry)], size, self.wrap)?
                    * self.data.strides[axis];
            }
        }
        Ok(starts)
    }
}

pub(super) fn bind(wrap: bool, step: &BoundStep) -> Routine {
    let selection = Selection::new(&step.inputs[0].layout, &step.inputs[1..], wrap);
    let (width, rows_per_task) = (selection.width, GRAIN.div_ceil(selection.width));

    with_word!(step.output.dtype, T => Routine::new(selection.scratch_size(), move |cx| {
        let starts = selection.resolve(cx.memory, cx.scratch)?;
        let (source, output) = (cx.memory.read::<T>(0), cast_slice_mut(cx.output));
        cx.threads.for_each_chunk(output, rows_per_task * width, &|task, rows| {
            for (line, &start) in rows.chunks_mut(width).zip(&starts[task * rows_per_task..]) {
                match line {
                    [only] => *only = source[start],
                    _ => selection.row.read(&source[start..], 0, line),
                }
            }
        });
        Ok(())
    }))
}
