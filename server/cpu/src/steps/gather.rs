//! Checks every index, and then copies the rows that they select.

use bytemuck::cast_slice_mut;
use pteron_compiler::BoundStep;
use pteron_graph::reference::resolve_index;

use super::{GRAIN, Routine};
use crate::walk::{Walk, with_word};

pub(super) fn bind(wrap: bool, step: &BoundStep) -> Routine {
    let (data, indices) = (step.inputs[0].layout.clone(), &step.inputs[1..]);
    let walks: Vec<_> = (indices.iter())
        .map(|index| Walk::new(&index.layout.shape, &index.layout.strides))
        .collect();
    let entries = indices[0].layout.element_count();

    let row = Walk::new(&data.shape[walks.len()..], &data.strides[walks.len()..]);
    let width: usize = data.shape[walks.len()..].iter().product();
    let rows_per_task = GRAIN.div_ceil(width);

    with_word!(step.output.dtype, T => Routine::new(entries * size_of::<usize>(), move |cx| {
        let starts: &mut [usize] = cast_slice_mut(cx.scratch);
        starts.fill(0);
        for (axis, walk) in walks.iter().enumerate() {
            let index = cx.memory.read::<i64>(1 + axis);
            for (entry, start) in starts.iter_mut().enumerate() {
                let position = resolve_index(index[walk.offset(entry)], data.shape[axis], wrap)?;
                *start += position * data.strides[axis];
            }
        }

        let (source, output) = (cx.memory.read::<T>(0), cast_slice_mut(cx.output));
        cx.threads.for_each_chunk(output, rows_per_task * width, &|task, rows| {
            for (line, &start) in rows.chunks_mut(width).zip(&starts[task * rows_per_task..]) {
                match line {
                    [only] => *only = source[start],
                    _ => row.read(&source[start..], 0, line),
                }
            }
        });
        Ok(())
    }))
}
