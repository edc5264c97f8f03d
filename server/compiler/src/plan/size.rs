//! The heap that plans and bindings take, near enough for the ledger.

use pteron_graph::Op;

use super::{Binding, Plan, View};

impl Plan {
    pub fn size_in_bytes(&self) -> usize {
        let steps = self.steps.iter().map(|step| {
            // The backend has a copy of the formula too.
            let formula = match &step.op {
                Op::Map(formula) => 2 * list(&formula.terms),
                _ => 0,
            };
            formula + views(&step.inputs) + view(&step.output)
        });
        let buffers = self.buffers.iter().map(|buffer| list(&buffer.shape));
        let lists = list(&self.steps) + list(&self.pauses) + list(&self.buffers);
        lists + views(&self.outputs) + steps.chain(buffers).sum::<usize>()
    }
}

impl Binding {
    pub fn size_in_bytes(&self) -> usize {
        let steps = (self.steps.iter()).map(|step| views(&step.inputs) + view(&step.output));
        let lists = list(&self.steps) + list(&self.buffers) + list(&self.slots);
        lists + views(&self.outputs) + steps.sum::<usize>()
    }
}

fn list<T>(items: &Vec<T>) -> usize {
    items.capacity() * size_of::<T>()
}

fn view<D>(view: &View<D>) -> usize {
    list(&view.layout.shape) + list(&view.layout.strides)
}

fn views<D>(views: &Vec<View<D>>) -> usize {
    list(views) + views.iter().map(view).sum::<usize>()
}
