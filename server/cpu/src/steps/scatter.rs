//! Checks every index, and then writes the updates into the output in their order.

use bytemuck::cast_slice_mut;
use pteron_compiler::BoundStep;
use pteron_graph::{Reduction, reference};
use pteron_tensor::{DType, Element, with_element};

use super::Routine;
use super::gather::Selection;
use crate::walk::Walk;

pub(super) fn bind(wrap: bool, combine: Option<Reduction>, step: &BoundStep) -> Routine {
    let selection = Selection::new(&step.output.layout, &step.inputs[1..], wrap);
    let (dtype, updates) = (step.output.dtype, &step.inputs[0].layout);
    let updates = Walk::new(&updates.shape, &updates.strides);
    let combine = combine.map(|reduction| match reduction {
        Reduction::Sum if dtype == DType::Bool => Reduction::Max.operator(),
        _ => reduction.operator(),
    });

    with_element!(dtype, T => Routine::new(selection.scratch_size(), move |cx| {
        let starts = selection.resolve(cx.memory, cx.scratch)?;
        let (source, output) = (cx.memory.read::<T>(0), cast_slice_mut::<_, T>(cx.output));
        let Selection { row, width, .. } = &selection;

        for (entry, &start) in starts.iter().enumerate() {
            if combine.is_none() && row.is_dense() {
                updates.read(source, entry * width, &mut output[start..start + width]);
                continue;
            }
            for i in 0..*width {
                let (old, new) = (&mut output[start + row.offset(i)], source[updates.offset(entry * width + i)]);
                *old = match combine {
                    Some(op) => T::from_scalar(reference::binary(op, T::DTYPE, old.to_scalar(), new.to_scalar())?),
                    None => new,
                };
            }
        }
        Ok(())
    }))
}
