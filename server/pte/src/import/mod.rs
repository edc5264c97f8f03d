//! Runs a method's instructions on graph values.

mod control;
mod values;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use pteron_aten::Arg;
use pteron_graph::{
    Builder, Dim, Error, Graph, MethodMeta, Origin, Result, StateMeta, Value, ValueMeta,
};

use crate::call::{COPY, KernelCall, VIEW};
use crate::flow::Step;
use crate::format::pte::{Delegate, Instruction, Method, SlotId};
use crate::format::xnnpack::Blob;
use crate::journal::Journaled;
use crate::memory::Memory;
use crate::state::Buffer;
use crate::survey::argument;
use crate::xnnpack;

/// The one operator whose result depends on how its input lies in memory.
const AS_STRIDED: &str = "aten::as_strided_copy.out";

/// A method, with what its instructions leave implicit.
pub(crate) struct Source {
    pub(crate) method: Method,
    pub(crate) flow: Vec<Step>,
    pub(crate) buffers: Vec<Buffer>,
}

/// The method's survey must have found nothing unsupported, and `examples` must fit its signature.
pub(crate) fn import(
    g: Builder,
    source: &Source,
    meta: &MethodMeta,
    state: &[StateMeta],
    examples: &[Vec<usize>],
) -> Result<Graph> {
    let method = &source.method;
    let mut importer = Importer {
        method,
        g,
        names: (method.operators.iter().map(|name| name[..].into())).collect(),
        memory: Memory::new(),
        shapes: HashMap::new(),
        scalars: Journaled::new(),
        rows: None,
        unrolled: 0,
    };

    let at_start = source.buffers.iter().map(|b| importer.open(b, state));
    let at_start = at_start.collect::<Result<Vec<_>>>()?;
    for ((position, input), example) in meta.tensor_inputs().zip(examples) {
        let x = importer.g.input(input.dtype, &input.axes, example)?;
        importer.write_tensor(method.inputs[position], x)?;
    }

    importer.run(&source.flow)?;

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
    for (buffer, at_start) in source.buffers.iter().zip(at_start) {
        outputs.extend(importer.close(buffer, state, at_start)?);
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
    names: Vec<Arc<str>>,
    memory: Memory<Content>,
    /// The shape that each dynamic tensor was last given.
    shapes: HashMap<SlotId, Vec<Dim>>,
    /// The scalars that instructions have overwritten. `None` where two branches left different ones.
    scalars: Journaled<SlotId, Option<Arg>>,
    /// Within a loop, the rows that it has stacked so far.
    rows: Option<BTreeMap<SlotId, Vec<Value>>>,
    /// The instructions that loops have run.
    unrolled: usize,
}

impl Importer<'_> {
    fn instruction(&mut self, position: usize) -> Result<()> {
        match self.method.instructions[position] {
            Instruction::Kernel { operator, ref args } => {
                let name = self.names[operator].clone();
                self.at(name.clone(), position, |this| this.kernel(&name, args))
            }
            Instruction::Delegate { delegate, ref args } => {
                match &self.method.delegates[delegate] {
                    Delegate::Xnnpack(blob) => self.xnnpack(blob, args, position),
                    Delegate::Foreign(_) => Err(unsurveyed()),
                }
            }
            Instruction::Move { from, to } => self.at("a move", position, |this| {
                let x = this.read_tensor(from)?;
                this.write_tensor(to, x)
            }),
            Instruction::JumpUnless { .. } => Err(unsurveyed()),
            Instruction::Free => Ok(()),
        }
    }

    /// Names an instruction as the origin of the nodes and errors that `work` makes.
    fn at<T>(
        &mut self,
        operator: impl Into<Arc<str>>,
        position: usize,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let origin = Origin::new(operator, position);
        self.g.set_origin(origin.clone());
        work(self).map_err(|error| error.at(origin))
    }

    fn kernel(&mut self, name: &str, args: &[SlotId]) -> Result<()> {
        let operator = pteron_aten::find(name).ok_or_else(unsurveyed)?;
        let call = KernelCall::new(self.method, name, args)?;
        if let (AS_STRIDED, Some(&input)) = (name, call.inputs.first())
            && !self.spec(input)?.dim_order.is_sorted()
        {
            return Err(Error::unsupported("the input must be contiguous"));
        }

        let args = (call.inputs.iter().enumerate()).map(|(position, &slot)| {
            match (name, position, call.inputs.get(1)) {
                (COPY, 0, Some(&source)) => self.blank(slot, source),
                _ => self.read(slot),
            }
        });
        let args = args.collect::<Result<Vec<_>>>()?;
        let outs = call.results.iter().filter_map(|&slot| self.spec(slot).ok());
        let outs: Vec<_> = outs.map(|spec| spec.dtype).collect();
        let mut results = operator.lower(&mut self.g, &args, &outs)?;
        if results.len() != call.results.len() + call.updated.len() {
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
        let mut written = call.results.iter().chain(&call.updated).zip(results);
        written.try_for_each(|(&slot, result)| self.write(slot, result))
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
}
