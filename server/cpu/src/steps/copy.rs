//! Copies a view into a dense tensor, or into its part of a concatenation.

use bytemuck::cast_slice_mut;
use pteron_compiler::BoundStep;

use super::{GRAIN, Routine};
use crate::walk::{Walk, with_word};

pub(super) fn bind(step: &BoundStep) -> Routine {
    let (dtype, input, output) = (
        step.output.dtype,
        step.inputs[0].layout.clone(),
        &step.output.layout,
    );
    let from = Walk::new(&input.shape, &input.strides);
    let to = Walk::new(&output.shape, &output.strides);

    if to.is_dense() && dtype.size() == size_of::<u32>() {
        return Routine::of_floats(0, move |cx| {
            let (source, output) = (cx.memory.read(0), cast_slice_mut(cx.output));
            pteron_kernels::copy_strided(&input.shape, source, &input.strides, output, cx.threads);
        });
    }

    let (width, pitch) = match to.is_dense() {
        true => (GRAIN, GRAIN),
        false => to
            .as_rows()
            .expect("a part of a concatenation is rows of the whole"),
    };
    let rows_per_task = GRAIN.div_ceil(width);
    with_word!(dtype, T => Routine::of_floats(0, move |cx| {
        let (source, output) = (cx.memory.read::<T>(0), cast_slice_mut(cx.output));
        cx.threads.for_each_chunk(output, rows_per_task * pitch, &|task, rows| {
            for (row, line) in (task * rows_per_task..).zip(rows.chunks_mut(pitch)) {
                let length = width.min(line.len());
                from.read(source, row * width, &mut line[..length]);
            }
        });
    }))
}
