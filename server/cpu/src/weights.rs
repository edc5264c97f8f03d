//! What a set of plans does with its constants: packs them, or reads them where they are.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use pteron_compiler::{Plan, Step, Storage};
use pteron_kernels::{Slab, ThreadGroup};
use pteron_runtime::Footprint;
use pteron_tensor::Tensor;

use crate::steps::{Packed, Packing};

#[derive(Default)]
pub(crate) struct Weights {
    /// Distinct, and in the order of their first use. A step prefetches what follows its own.
    packings: Vec<Packing>,
    /// For each step of each plan, the position of its packing.
    steps: Vec<Vec<Option<usize>>>,
    /// The constants that some step reads other than through its packed weights.
    in_place: BTreeSet<usize>,
}

impl Weights {
    pub(crate) fn of(plans: &[&Plan]) -> Self {
        let (mut all, mut positions) = (Self::default(), HashMap::new());
        for plan in plans {
            let mut steps = Vec::new();
            for step in plan.steps() {
                let packing = Packing::of(plan, step);
                all.in_place.extend(read_in_place(step, packing.as_ref()));
                steps.push(packing.map(|packing| {
                    *positions.entry(packing).or_insert_with_key(|packing| {
                        all.packings.push(packing.clone());
                        all.packings.len() - 1
                    })
                }));
            }
            all.steps.push(steps);
        }
        all
    }

    pub(crate) fn footprint(&self) -> Footprint {
        let sizes = self.packings.iter().map(Packing::footprint);
        Footprint {
            own: sizes.fold(0, usize::saturating_add),
            borrowed: self.in_place.iter().copied().collect(),
        }
    }

    /// The packed weights of each step of each plan.
    pub(crate) fn pack(&self, constants: &[Tensor]) -> Vec<Vec<Option<Arc<Packed>>>> {
        // One thread, so that a load leaves the other cores to the calls that are running.
        let threads = ThreadGroup::new(1);
        let mut slab = Slab::new(self.packings.iter().map(Packing::slab_size).sum());
        let pack = |packing: &Packing| Arc::new(packing.pack(constants, &mut slab, &threads));
        let packed: Vec<_> = self.packings.iter().map(pack).collect();

        let of_step = |position: &Option<usize>| position.map(|at| packed[at].clone());
        let of_plan = |steps: &Vec<_>| steps.iter().map(of_step).collect();
        self.steps.iter().map(of_plan).collect()
    }

    /// Drops the constants that no kernel reads as they are.
    pub(crate) fn keep(&self, constants: Vec<Tensor>) -> Vec<Option<Tensor>> {
        (constants.into_iter().enumerate())
            .map(|(index, constant)| self.in_place.contains(&index).then_some(constant))
            .collect()
    }
}

fn read_in_place(step: &Step, packing: Option<&Packing>) -> impl Iterator<Item = usize> {
    let packed = packing.map_or(0..0, Packing::positions);
    (step.inputs.iter().enumerate()).filter_map(move |(position, view)| match view.storage {
        Storage::Constant(constant) if !packed.contains(&position) => Some(constant),
        _ => None,
    })
}
