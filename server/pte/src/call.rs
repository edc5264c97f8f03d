//! How a kernel call lays out its arguments.

use pteron_graph::{Error, Result};

use crate::format::pte::{Method, Slot, SlotId};

/// Gives a tensor a new shape and the memory of another.
pub(crate) const VIEW: &str = "executorch_prim::et_view.default";

/// Overwrites its first argument without reading it.
pub(crate) const COPY: &str = "aten::copy_";

/// Adds a row to the result of a loop. It has no return value.
pub(crate) const STACK: &str = "executorch_prim::et_copy_index.tensor";

pub(crate) struct KernelCall<'a> {
    /// The operator's arguments in the order of its schema, without its `out` arguments.
    pub(crate) inputs: &'a [SlotId],
    pub(crate) results: Vec<SlotId>,
    /// The argument that an in-place operator overwrites with its result.
    pub(crate) mutated: Option<SlotId>,
    /// The arguments that the operator overwrites with something else.
    pub(crate) updated: Vec<SlotId>,
}

impl<'a> KernelCall<'a> {
    /// A call ends with its return value, a list if there are several. An `out` variant has the
    /// same tensors just before that, singly or as a list.
    pub(crate) fn new(method: &Method, operator: &str, args: &'a [SlotId]) -> Result<Self> {
        let Some((&returned, rest)) = args.split_last() else {
            return Err(Error::malformed(format!(
                "the file is damaged: a call of {operator} has no arguments"
            )));
        };
        let items = |slot: SlotId| match &method.slots[slot] {
            Slot::List(items) => items.iter().flatten().copied().collect(),
            _ => vec![slot],
        };
        let results: Vec<_> = items(returned);

        let name = operator.split('.').next().unwrap_or(operator);
        let in_place = name.ends_with('_') && !name.ends_with("__");
        let lists_results = |slot: SlotId| match &method.slots[slot] {
            Slot::List(items) => items.iter().copied().eq(results.iter().copied().map(Some)),
            _ => false,
        };
        let inputs = match rest.split_last() {
            _ if in_place || matches!(method.slots[returned], Slot::Plain(_)) => rest,
            Some((&outs, inputs)) if lists_results(outs) => inputs,
            _ => rest.strip_suffix(&results[..]).unwrap_or(rest),
        };
        let mutated = inputs.first().copied().filter(|_| in_place);
        let updated = pteron_aten::updated_arguments(operator).iter();
        Ok(Self {
            updated: updated.filter_map(|&at| inputs.get(at).copied()).collect(),
            inputs,
            results,
            mutated,
        })
    }
}
