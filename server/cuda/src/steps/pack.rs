//! Which views a kernel can move in the packs of `pack.cuh`, whatever the values of the symbols.
//! Every storage begins on a multiple of 64 bytes.

use pteron_compiler::{Layout, Step};
use pteron_graph::Dim;
use pteron_tensor::DType;

/// The elements that fill the widest load, but no more than a thread has registers for.
pub(super) fn full(dtype: DType) -> usize {
    (16 / dtype.size()).min(8)
}

fn divides(length: usize, size: &Dim) -> bool {
    size.modulo(length).as_const() == Some(0)
}

/// Whether a view that is dense along its last axis has whole, aligned packs there.
pub(super) fn fits_lines(length: usize, layout: &Layout<Dim>) -> bool {
    let Some((width, outer)) = layout.shape.split_last() else {
        return false;
    };
    let mut outer = outer.iter().zip(&layout.strides);
    divides(length, width)
        && divides(length, &layout.offset)
        && outer.all(|(size, stride)| size.is_one() || divides(length, stride))
}

/// The length of a pack for a step whose views are all dense: a full one, or else 1.
pub(super) fn of_dense(step: &Step) -> usize {
    let length = full(step.inputs[0].dtype);
    let mut views = step.inputs.iter().chain([&step.output]);
    match views.all(|view| fits_lines(length, &view.layout)) {
        true => length,
        false => 1,
    }
}
