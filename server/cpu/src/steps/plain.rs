//! Runs a step that has no tuned kernel through the reference evaluator.

use pteron_compiler::{BoundStep, View};
use pteron_graph::{Error, Op, reference};
use pteron_tensor::{Scalar, Tensor};

use super::Routine;
use crate::walk::{Walk, with_word};

pub(super) fn bind(op: &Op, step: &BoundStep, symbols: &[i64]) -> Routine {
    let (op, symbols) = (op.clone(), symbols.to_vec());
    let (inputs, output) = (step.inputs.clone(), step.output.clone());

    // The evaluator allocates as it goes. Scratch that stays untouched leases that memory.
    let size = |view: &View<usize>, each| view.layout.element_count().saturating_mul(each);
    let copies = inputs.iter().map(|view| size(view, view.dtype.size()));
    let results = size(&output, 2 * size_of::<Scalar>() + output.dtype.size());

    Routine::new(copies.fold(results, usize::saturating_add), move |cx| {
        let tensor = |(position, View { dtype, layout, .. }): (usize, &View<usize>)| {
            let bytes = with_word!(dtype, T => {
                let mut elements: Vec<T> = vec![0; layout.element_count()];
                let walk = Walk::new(&layout.shape, &layout.strides);
                walk.read(cx.memory.read(position), 0, &mut elements);
                Tensor::from_vec(layout.shape.clone(), elements).into_bytes()
            });
            Tensor::from_bytes(*dtype, layout.shape.clone(), bytes)
                .map_err(|error| Error::internal(format!("an operand {error}")))
        };
        let inputs: Vec<_> = inputs
            .iter()
            .enumerate()
            .map(tensor)
            .collect::<Result<_, _>>()?;

        let result = reference::apply(&op, &inputs, output.dtype, &output.layout.shape, &symbols)?;
        cx.output.copy_from_slice(result.bytes());
        Ok(())
    })
}
