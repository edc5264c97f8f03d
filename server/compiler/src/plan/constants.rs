use std::collections::HashMap;

use pteron_graph::{Constant, Result};
use pteron_tensor::Tensor;

use crate::{Budget, Layout};

/// The tensors that [`Storage::Constant`](super::Storage) refers to. Plans that are scheduled with one
/// table number a constant alike, so a backend holds it once.
#[derive(Default)]
pub(crate) struct Constants {
    pub(crate) tensors: Vec<Tensor>,
    numbers: HashMap<Constant, usize>,
    rearranged: HashMap<(usize, Layout<usize>), usize>,
}

impl Constants {
    pub(super) fn number(&mut self, constant: &Constant) -> usize {
        *self.numbers.entry(constant.clone()).or_insert_with(|| {
            self.tensors.push(constant.0.clone());
            self.tensors.len() - 1
        })
    }

    /// The number of a dense copy of a constant's view.
    pub(super) fn rearrange(
        &mut self,
        view: (usize, Layout<usize>),
        budget: Budget<'_>,
    ) -> Result<usize> {
        if let Some(&copy) = self.rearranged.get(&view) {
            return Ok(copy);
        }
        let (source, layout) = (&self.tensors[view.0], &view.1);
        budget(layout.element_count() * source.dtype().size())?;
        let copy = source.strided(layout.offset, &layout.shape, &layout.strides);
        let copy = self.number(&Constant(copy));
        self.rearranged.insert(view, copy);
        Ok(copy)
    }
}
