//! Runs a method's instructions on graph values.

use std::collections::HashMap;
use std::sync::Arc;

use pteron_aten::Arg;
use pteron_graph::{
    Builder, Condition, Dim, Error, Graph, MethodMeta, Origin, Result, Value, ValueMeta,
};
use pteron_tensor::EValue;

use crate::call::{KernelCall, VIEW};
use crate::format::pte::{Delegate, Instruction, Method, Slot, SlotId, Storage, TensorSpec};
use crate::format::xnnpack::Blob;
use crate::memory::Memory;
use crate::survey::argument;
use crate::xnnpack;

/// The one operator whose result depends on how its input lies in memory.
const AS_STRIDED: &str = "aten::as_strided_copy.out";

/// The method's survey must have found nothing unsupported, and `examples` must fit its signature.
pub(crate) fn import(
    method: &Method,
    meta: &MethodMeta,
    examples: &[Vec<usize>],
    reads: &[Option<i64>],
    node_limit: usize,
) -> Result<Graph> {
    let mut importer = Importer {
        method,
        g: Builder::with_node_limit(node_limit),
        memory: Memory::new(),
        shapes: HashMap::new(),
        scalars: HashMap::new(),
    };
    importer.g.set_reads(reads);

    for ((position, input), example) in meta.tensor_inputs().zip(examples) {
        let x = importer.g.input(input.dtype, &input.axes, example)?;
        importer.write_tensor(method.inputs[position], x)?;
    }

    let names: Vec<Arc<str>> = method
        .operators
        .iter()
        .map(|name| name[..].into())
        .collect();
    for (position, instruction) in method.instructions.iter().enumerate() {
        match *instruction {
            Instruction::Kernel { operator, ref args } => {
                let origin = Origin::new(names[operator].clone(), position);
                importer.g.set_origin(origin.clone());
                (importer.kernel(&names[operator], args)).map_err(|error| error.at(origin))?;
            }
            Instruction::Delegate { delegate, ref args } => match &method.delegates[delegate] {
                Delegate::Xnnpack(blob) => importer.xnnpack(blob, args, position)?,
                Delegate::Foreign(_) => return Err(unsurveyed()),
            },
            Instruction::Move { .. } | Instruction::Jump => return Err(unsurveyed()),
            Instruction::Free => {}
        }
    }

    importer.g.set_origin(Origin::default());
    let mut outputs = Vec::new();
    for (&slot, output) in method.outputs.iter().zip(&meta.outputs) {
        match *output {
            ValueMeta::Tensor(_) => outputs.push(importer.read_tensor(slot)?),
            ValueMeta::Scalar(dtype) => {
                let number = importer.read(slot)?.operand().ok_or_else(wrong_kind)?;
                outputs.push(importer.g.cast(number, dtype)?);
            }
            ValueMeta::Fixed(_) => {}
        }
    }
    Ok(importer.g.finish(&outputs))
}

fn unsurveyed() -> Error {
    Error::internal("the method needs something that its survey did not report")
}

fn wrong_kind() -> Error {
    Error::malformed("the file is damaged: an instruction uses a value of the wrong kind")
}

/// What a write left in memory. It is kept in its logical shape, whatever the dim order.
#[derive(Clone, Copy)]
struct Content {
    value: Value,
    writer: SlotId,
}

struct Importer<'a> {
    method: &'a Method,
    g: Builder,
    memory: Memory<Content>,
    /// The shape that each dynamic tensor was last given.
    shapes: HashMap<SlotId, Vec<Dim>>,
    /// The scalars that instructions have overwritten.
    scalars: HashMap<SlotId, Arg>,
}

impl<'a> Importer<'a> {
    fn kernel(&mut self, name: &str, args: &[SlotId]) -> Result<()> {
        let operator = pteron_aten::find(name).ok_or_else(unsurveyed)?;
        let call = KernelCall::new(self.method, name, args)?;
        if let (AS_STRIDED, Some(&input)) = (name, call.inputs.first())
            && !self.spec(input)?.dim_order.is_sorted()
        {
            return Err(Error::unsupported("the input must be contiguous"));
        }

        let args = call.inputs.iter().map(|&slot| self.read(slot));
        let args = args.collect::<Result<Vec<_>>>()?;
        let outs = call.results.iter().filter_map(|&slot| self.spec(slot).ok());
        let outs: Vec<_> = outs.map(|spec| spec.dtype).collect();
        let mut results = operator.lower(&mut self.g, &args, &outs)?;
        if results.len() != call.results.len() {
            return Err(Error::malformed(format!(
                "the operator has {} results, but the call expects {}",
                results.len(),
                call.results.len()
            )));
        }
        for (result, &slot) in results.iter_mut().zip(&call.results) {
            if let Ok(spec) = self.spec(slot) {
                result.convert(&mut self.g, spec.dtype, spec.complex)?;
            }
        }

        if let (VIEW, &[base, ..], &[view], &[Arg::Tensor(x)]) =
            (name, call.inputs, &call.results[..], &results[..])
        {
            self.memory.share(view, base, self.spec(base)?);
            return self.set_shape(view, x);
        }
        if let (Some(slot), Some(result)) = (call.mutated, results.first()) {
            self.write(slot, result.clone())?;
        }
        (call.results.iter().zip(results)).try_for_each(|(&slot, result)| self.write(slot, result))
    }

    /// A blob sees each tensor in the shape that it has in memory.
    fn xnnpack(&mut self, blob: &Blob, args: &[SlotId], position: usize) -> Result<()> {
        let origin = Origin::new("the XNNPACK delegate", position);
        self.g.set_origin(origin.clone());
        let mut inputs = Vec::new();
        for input in &blob.inputs {
            let slot = argument(args, input)?;
            let x = self.read_tensor(slot).map_err(|error| error.at(&origin))?;
            inputs.push(self.g.permute(x, &self.spec(slot)?.dim_order)?);
        }

        let results = xnnpack::inline(&mut self.g, blob, &inputs, position)?;

        self.g.set_origin(origin.clone());
        for (output, result) in blob.outputs.iter().zip(results) {
            let written = self.write_physical(argument(args, output)?, result);
            written.map_err(|error| error.at(&origin))?;
        }
        Ok(())
    }

    fn write_physical(&mut self, slot: SlotId, mut x: Value) -> Result<()> {
        let order = &self.spec(slot)?.dim_order;
        // XNNPACK gives a scalar one axis.
        if order.is_empty() || self.g.rank(x) == 0 {
            x = self.g.reshape(x, &vec![Dim::ONE; order.len()])?;
        }
        let x = self.logical(x, order)?;
        self.write_tensor(slot, x)
    }

    /// Undoes a dim order.
    fn logical(&mut self, physical: Value, dim_order: &[usize]) -> Result<Value> {
        let mut order: Vec<_> = (0..dim_order.len()).collect();
        order.sort_by_key(|&position| dim_order[position]);
        self.g.permute(physical, &order)
    }

    fn spec(&self, slot: SlotId) -> Result<&'a TensorSpec> {
        match &self.method.slots[slot] {
            Slot::Tensor(spec) => Ok(spec),
            _ => Err(wrong_kind()),
        }
    }

    /// The survey has checked that lists do not nest.
    fn read(&mut self, slot: SlotId) -> Result<Arg> {
        Ok(match &self.method.slots[slot] {
            Slot::Plain(_) if self.scalars.contains_key(&slot) => self.scalars[&slot].clone(),
            Slot::Plain(EValue::None) => Arg::None,
            Slot::Plain(EValue::Bool(x)) => Arg::Bool(*x),
            Slot::Plain(EValue::Int(x)) => Arg::Int(Dim::new(*x)),
            Slot::Plain(EValue::Double(x)) => Arg::Double(*x),
            Slot::Plain(EValue::String(x)) => Arg::String(x.clone()),
            Slot::Tensor(spec) if spec.complex => Arg::Complex(self.read_tensor(slot)?),
            Slot::Tensor(_) => Arg::Tensor(self.read_tensor(slot)?),
            Slot::Doubles(items) => Arg::List(items.iter().copied().map(Arg::Double).collect()),
            Slot::Bools(items) => Arg::List(items.iter().copied().map(Arg::Bool).collect()),
            Slot::List(items) => {
                let read = |item: &Option<SlotId>| item.map_or(Ok(Arg::None), |x| self.read(x));
                Arg::List(items.iter().map(read).collect::<Result<_>>()?)
            }
            Slot::Plain(EValue::Tensor(_)) | Slot::Unsupported(_) => return Err(unsurveyed()),
        })
    }

    /// Whatever was last written to the tensor's memory, viewed in the tensor's own shape.
    fn read_tensor(&mut self, slot: SlotId) -> Result<Value> {
        let spec = self.spec(slot)?;
        let Content { value, writer } = match self.memory.read(slot, spec) {
            Some(&content) => content,
            None => self.initial(slot, spec)?,
        };
        if writer == slot {
            return Ok(value);
        }

        let written = self.spec(writer)?;
        let shape = match self.shapes.get(&slot) {
            Some(shape) => shape.clone(),
            None if spec.sizes == written.sizes && spec.dynamic => self.g.shape(value),
            None if !spec.dynamic => spec.sizes.iter().map(|&size| size.into()).collect(),
            None => {
                return Err(Error::malformed(
                    "a dynamic tensor is read before it has a shape",
                ));
            }
        };
        let is_part =
            !spec.dynamic && !written.dynamic && spec.size_in_bytes() != written.size_in_bytes();
        if spec.dtype != written.dtype || is_part {
            return Err(Error::unsupported(
                "a tensor shares memory with one of another type or size",
            ));
        }
        self.g.reshape(value, &shape)
    }

    /// What a tensor holds before any write: a constant, or no elements at all.
    fn initial(&mut self, slot: SlotId, spec: &'a TensorSpec) -> Result<Content> {
        let writer = self.memory.owner(slot, spec).ok_or_else(unsurveyed)?;
        let spec = self.spec(writer)?;
        let value = match &spec.storage {
            Storage::Constant(tensor) => {
                let physical = self.g.constant(tensor.clone())?;
                self.logical(physical, &spec.dim_order)?
            }
            _ if spec.size_in_bytes() == 0 => {
                let shape: Vec<_> = spec.sizes.iter().map(|&size| size.into()).collect();
                self.g.full(spec.dtype, &shape, 0)?
            }
            _ => return Err(unsurveyed()),
        };
        Ok(Content { value, writer })
    }

    fn write(&mut self, slot: SlotId, result: Arg) -> Result<()> {
        match (&self.method.slots[slot], result) {
            (Slot::Tensor(_), Arg::Tensor(x)) => self.write_tensor(slot, x),
            (Slot::Plain(_), scalar @ (Arg::Bool(_) | Arg::Int(_) | Arg::Double(_))) => {
                self.scalars.insert(slot, scalar);
                Ok(())
            }
            _ => Err(wrong_kind()),
        }
    }

    /// An `out` tensor keeps its own type, so the result is converted to it.
    fn write_tensor(&mut self, slot: SlotId, x: Value) -> Result<()> {
        let spec = self.spec(slot)?;
        self.set_shape(slot, x)?;
        let value = self.g.cast(x, spec.dtype)?;
        self.memory.write(
            slot,
            spec,
            Content {
                value,
                writer: slot,
            },
        );
        Ok(())
    }

    /// A static tensor can take only the shape that it was exported with.
    fn set_shape(&mut self, slot: SlotId, x: Value) -> Result<()> {
        let (spec, shape) = (self.spec(slot)?, self.g.shape(x));
        let need = "a result must have the rank that it had at export";
        self.g
            .require(Condition::eq(shape.len(), spec.sizes.len()), need)?;
        if spec.dynamic {
            self.shapes.insert(slot, shape);
            return Ok(());
        }

        let need = "a static result must have the shape that it had at export";
        let mut sizes = shape.into_iter().zip(&spec.sizes);
        sizes.try_for_each(|(size, &fixed)| self.g.require(Condition::eq(size, fixed), need))
    }
}
