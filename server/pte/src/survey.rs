//! What can be known of a method without building its graph: its signature and what it needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use pteron_graph::{Axis, Error, MethodMeta, Result, TensorMeta, ValueMeta};
use pteron_tensor::{DType, EValue};

use crate::call::{KernelCall, VIEW};
use crate::format::pte::{Delegate, Instruction, Method, Slot, SlotId, Storage, TensorSpec};
use crate::format::xnnpack::{BACKEND, Blob, External};
use crate::limits::{Budget, MAX_DYNAMIC_AXES, MAX_INSTRUCTIONS, check_limit};
use crate::memory::Memory;
use crate::xnnpack;

const STATE: &str = "mutable state (a buffer that is kept between calls)";
const CONTROL_FLOW: &str = "control flow (cond, map, scan or while)";
const DATA_DEPENDENT: &str = "sizes or scalars that depend on a tensor's data";
const LIST_IN_SIGNATURE: &str = "lists as inputs or outputs";

/// Operators whose result has a size, or is a scalar, that only their input's data decides.
const DATA_DEPENDENT_OPERATORS: [&str; 4] = [
    "aten::_local_scalar_dense",
    "aten::masked_select.out",
    "aten::nonzero.out",
    "aten::repeat_interleave.Tensor_out",
];

/// Roughly what importing takes, in bytes: of one operand, and of one inlined XNNPACK node.
const OPERAND_COST: usize = 16;
const NODE_COST: usize = 128;

/// Also pays for the operands that importing the method will read.
pub(crate) fn survey(method: &Method, budget: &Budget) -> Result<MethodMeta> {
    let mut survey = Survey {
        method,
        budget,
        memory: Memory::new(),
        computed: HashMap::new(),
        operators: BTreeMap::new(),
        delegates: BTreeSet::new(),
        unsupported: BTreeSet::new(),
        steps: 0,
        has_jumps: (method.instructions.iter()).any(|step| matches!(step, Instruction::Jump)),
    };

    let inputs = survey.signature(&method.inputs)?;
    for &slot in &method.inputs {
        survey.write(slot);
    }
    for instruction in &method.instructions {
        survey.instruction(instruction)?;
    }
    let outputs = survey.signature(&method.outputs)?;
    for &slot in &method.outputs {
        survey.read(slot)?;
    }

    let operators = survey.operators.into_iter();
    let meta = MethodMeta {
        name: method.name.clone(),
        inputs,
        outputs,
        operators: operators.map(|(name, uses)| (name.into(), uses)).collect(),
        delegates: survey.delegates.into_iter().map(String::from).collect(),
        unsupported: survey.unsupported.into_iter().collect(),
    };
    let axes = meta.tensor_inputs().flat_map(|(_, input)| &input.axes);
    let dynamic = axes.filter(|axis| matches!(axis, Axis::UpTo(_))).count();
    check_limit(dynamic, MAX_DYNAMIC_AXES, "dynamic axes of inputs")?;
    Ok(meta)
}

struct Survey<'a> {
    method: &'a Method,
    budget: &'a Budget,
    memory: Memory<()>,
    /// The type of each scalar that an instruction has written.
    computed: HashMap<SlotId, DType>,
    operators: BTreeMap<&'a str, usize>,
    delegates: BTreeSet<&'a str>,
    unsupported: BTreeSet<String>,
    steps: usize,
    has_jumps: bool,
}

impl<'a> Survey<'a> {
    fn lacks(&mut self, what: &str) {
        if !self.unsupported.contains(what) {
            self.unsupported.insert(what.to_owned());
        }
    }

    fn instruction(&mut self, instruction: &'a Instruction) -> Result<()> {
        match *instruction {
            Instruction::Kernel { operator, ref args } => {
                self.kernel(&self.method.operators[operator], args)?;
            }
            Instruction::Delegate { delegate, ref args } => {
                match &self.method.delegates[delegate] {
                    Delegate::Xnnpack(blob) => self.xnnpack(blob, args)?,
                    Delegate::Foreign(name) => self.foreign(name, args),
                }
            }
            Instruction::Move { from, to } => {
                self.lacks(CONTROL_FLOW);
                self.read(from)?;
                self.write(to);
            }
            Instruction::Jump => self.lacks(CONTROL_FLOW),
            Instruction::Free => {}
        }
        check_limit(
            self.steps,
            MAX_INSTRUCTIONS,
            "instructions and XNNPACK nodes",
        )
    }

    fn uses(&mut self, operator: &'a str, supported: bool) {
        self.steps += 1;
        *self.operators.entry(operator).or_default() += 1;
        if !supported {
            self.lacks(operator);
        }
    }

    fn kernel(&mut self, operator: &'a str, args: &[SlotId]) -> Result<()> {
        self.uses(operator, pteron_aten::find(operator).is_some());
        let call = KernelCall::new(self.method, operator, args)?;
        self.budget.spend(call.results.len(), OPERAND_COST)?;

        // A loop fills its own carries and outputs by copying into them. That is not state.
        let fills = matches!(
            operator,
            "aten::copy_" | "executorch_prim::et_copy_index.tensor"
        );
        if let (true, Some(&target)) = (fills && self.has_jumps, call.inputs.first()) {
            self.write(target);
        }
        for &slot in call.inputs {
            self.read(slot)?;
        }
        if DATA_DEPENDENT_OPERATORS.contains(&operator) || self.selects_by_mask(operator, &call) {
            self.lacks(DATA_DEPENDENT);
        }

        if let (VIEW, &[base, ..], &[view]) = (operator, call.inputs, &call.results[..])
            && let Slot::Tensor(spec) = &self.method.slots[base]
        {
            self.memory.share(view, base, spec);
            return Ok(());
        }
        let operands: Vec<_> = call.inputs.iter().filter_map(|&x| self.dtype(x)).collect();
        let scalar_type = pteron_aten::scalar_result_type(operator, &operands);
        for &slot in call.results.iter().chain(&call.mutated) {
            self.write(slot);
            if let Slot::Plain(_) = self.method.slots[slot] {
                self.computed.insert(slot, scalar_type);
            }
        }
        Ok(())
    }

    fn selects_by_mask(&self, operator: &str, call: &KernelCall<'_>) -> bool {
        let indices = call.inputs.get(1).map(|&slot| &self.method.slots[slot]);
        let ("aten::index.Tensor_out", Some(Slot::List(indices))) = (operator, indices) else {
            return false;
        };
        let mut dtypes = indices.iter().flatten().filter_map(|&x| self.dtype(x));
        dtypes.any(|dtype| matches!(dtype, DType::Bool | DType::U8))
    }

    fn xnnpack(&mut self, blob: &'a Blob, args: &[SlotId]) -> Result<()> {
        self.budget.spend(blob.nodes.len(), NODE_COST)?;
        self.budget.spend(blob.values.len(), OPERAND_COST)?;

        self.delegates.insert(BACKEND);
        for node in &blob.nodes {
            self.uses(node.name, xnnpack::find(node.name).is_some());
        }

        for input in &blob.inputs {
            self.read(argument(args, input)?)?;
        }
        for output in &blob.outputs {
            self.write(argument(args, output)?);
        }
        Ok(())
    }

    fn foreign(&mut self, name: &'a str, args: &[SlotId]) {
        if self.delegates.insert(name) {
            self.lacks(&format!(
                "the delegate {name} (export again with XnnpackPartitioner, or with no partitioner)"
            ));
        }

        // Only the delegate knows which arguments are its outputs.
        for &slot in args {
            match &self.method.slots[slot] {
                Slot::Tensor(spec) if self.is_constant(slot, spec) => {}
                _ => self.write(slot),
            }
        }
    }

    fn is_constant(&self, slot: SlotId, spec: &TensorSpec) -> bool {
        let owner = self.memory.owner(slot, spec);
        owner.is_some_and(|owner| match &self.method.slots[owner] {
            Slot::Tensor(spec) => matches!(spec.storage, Storage::Constant(_)),
            _ => false,
        })
    }

    fn read(&mut self, slot: SlotId) -> Result<()> {
        let count = match &self.method.slots[slot] {
            Slot::List(items) => items.len(),
            Slot::Doubles(items) => items.len(),
            Slot::Bools(items) => items.len(),
            Slot::Plain(EValue::String(text)) => text.len(),
            _ => 1,
        };
        self.budget.spend(count, OPERAND_COST)?;

        let Slot::List(items) = &self.method.slots[slot] else {
            self.read_item(slot);
            return Ok(());
        };
        for &item in items.iter().flatten() {
            match self.method.slots[item] {
                Slot::List(_) | Slot::Doubles(_) | Slot::Bools(_) => {
                    return Err(Error::malformed("the file is damaged: a list holds a list"));
                }
                Slot::Plain(EValue::String(_)) => {
                    return Err(Error::malformed("the file is damaged: a list holds text"));
                }
                _ => self.read_item(item),
            }
        }
        Ok(())
    }

    /// State is not marked in the file: it is a tensor that is read before it is written.
    fn read_item(&mut self, slot: SlotId) {
        match &self.method.slots[slot] {
            Slot::Unsupported(feature) => self.lacks(feature),
            Slot::Tensor(spec) => {
                let known = self.memory.read(slot, spec).is_some()
                    || self.is_constant(slot, spec)
                    || spec.size_in_bytes() == 0;
                if !known {
                    self.lacks(STATE);
                }
            }
            _ => {}
        }
    }

    fn write(&mut self, slot: SlotId) {
        match &self.method.slots[slot] {
            Slot::Unsupported(feature) => self.lacks(feature),
            Slot::Tensor(spec) if self.is_constant(slot, spec) => self.lacks(STATE),
            Slot::Tensor(spec) => self.memory.write(slot, spec, ()),
            _ => {}
        }
    }

    fn dtype(&self, slot: SlotId) -> Option<DType> {
        let declared = match &self.method.slots[slot] {
            Slot::Plain(EValue::Bool(_)) => Some(DType::Bool),
            Slot::Plain(EValue::Int(_)) => Some(DType::I64),
            Slot::Plain(EValue::Double(_)) => Some(DType::F64),
            Slot::Tensor(spec) => Some(spec.dtype),
            _ => None,
        };
        self.computed.get(&slot).copied().or(declared)
    }

    fn signature(&mut self, slots: &[SlotId]) -> Result<Vec<ValueMeta>> {
        let describe = |&slot: &SlotId| {
            self.budget.spend(1, NODE_COST)?;
            Ok(match (&self.method.slots[slot], self.computed.get(&slot)) {
                (Slot::Tensor(spec), _) => ValueMeta::Tensor(tensor_meta(spec)),
                (_, Some(&dtype)) => ValueMeta::Scalar(dtype),
                (Slot::Plain(value), None) => {
                    self.read(slot)?;
                    ValueMeta::Fixed(value.clone())
                }
                (other, None) => {
                    self.lacks(match other {
                        Slot::Unsupported(feature) => feature,
                        _ => LIST_IN_SIGNATURE,
                    });
                    ValueMeta::Fixed(EValue::None)
                }
            })
        };
        slots.iter().map(describe).collect()
    }
}

/// The value that a delegate call passes for one of its blob's inputs or outputs.
pub(crate) fn argument(args: &[SlotId], external: &External) -> Result<SlotId> {
    args.get(external.argument).copied().ok_or_else(|| {
        Error::malformed("the file is damaged: an XNNPACK blob needs more arguments than it gets")
    })
}

fn tensor_meta(spec: &TensorSpec) -> TensorMeta {
    let axis = |&size: &usize| match spec.dynamic && size > 1 {
        true => Axis::UpTo(size),
        false => Axis::Fixed(size),
    };
    TensorMeta {
        dtype: spec.dtype,
        axes: spec.sizes.iter().map(axis).collect(),
        dim_order: spec.dim_order.clone(),
    }
}

#[cfg(test)]
mod tests {
    use pteron_graph::ErrorKind;

    use super::*;
    use crate::format::pte::Address;

    /// Negates `from` into `to` for each step. Slot `i` is a tensor at `offsets[i]`, and 0 is the input.
    fn negations(offsets: &[u64], steps: &[(SlotId, SlotId)]) -> Method {
        let tensor = |&offset| {
            Slot::Tensor(Box::new(TensorSpec {
                dtype: DType::F32,
                sizes: vec![4],
                dim_order: vec![0],
                dynamic: false,
                complex: false,
                storage: Storage::Planned(Address { arena: 1, offset }),
            }))
        };
        let call = |&(from, to)| Instruction::Kernel {
            operator: 0,
            args: vec![from, to, to],
        };
        Method {
            name: "forward".into(),
            slots: offsets.iter().map(tensor).collect(),
            inputs: vec![0],
            outputs: Vec::new(),
            instructions: steps.iter().map(call).collect(),
            operators: vec!["aten::neg.out".into()],
            delegates: Vec::new(),
        }
    }

    fn unsupported(method: &Method) -> Result<Vec<String>> {
        survey(method, &Budget::for_input(0)).map(|meta| meta.unsupported)
    }

    #[test]
    fn a_tensor_that_is_read_before_it_is_written_is_state() {
        let method = negations(&[0, 16, 32], &[(1, 2), (0, 1)]);
        assert_eq!(unsupported(&method).unwrap(), [STATE]);
    }

    #[test]
    fn a_view_of_a_written_tensor_is_not_state() {
        let method = negations(&[0, 16, 16], &[(0, 1), (2, 0)]);
        assert_eq!(unsupported(&method), Ok(Vec::new()));
    }

    #[test]
    fn a_jump_is_control_flow() {
        let mut method = negations(&[0, 16], &[(0, 1)]);
        method.instructions.push(Instruction::Jump);
        assert_eq!(unsupported(&method).unwrap(), [CONTROL_FLOW]);
    }

    #[test]
    fn too_many_instructions_are_refused() {
        let method = negations(&[0], &vec![(0, 0); MAX_INSTRUCTIONS + 1]);
        let error = unsupported(&method).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exhausted);
        assert!(error.to_string().contains("limit of 250000"));
    }
}
