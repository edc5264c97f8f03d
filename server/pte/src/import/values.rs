//! Reads and writes a method's values, as its memory would have them.

use pteron_aten::Arg;
use pteron_graph::{Condition, Dim, Error, Result, StateMeta, Value};
use pteron_tensor::EValue;

use super::{Content, Importer, unsurveyed, wrong_kind};
use crate::format::pte::{Slot, SlotId, Storage, TensorSpec};
use crate::state::{Buffer, Contents};

fn dims(sizes: &[usize]) -> Vec<Dim> {
    sizes.iter().map(|&size| size.into()).collect()
}

fn lost() -> Error {
    Error::malformed("the file is damaged: a value is read where it may not have been written")
}

impl<'a> Importer<'a> {
    /// Puts in a buffer what it holds when a call begins.
    pub(super) fn open(&mut self, buffer: &Buffer, state: &[StateMeta]) -> Result<Value> {
        let spec = self.spec(buffer.slot)?;
        let x = match buffer.contents {
            Contents::State(slot) => self.g.state(slot, &state[slot])?,
            Contents::Constant(ref tensor) => self.g.constant(tensor.clone())?,
            Contents::Zeros => self.g.full(spec.dtype, &dims(&spec.physical_sizes()), 0)?,
        };
        let x = self.g.reshape(x, &dims(&spec.physical_sizes()))?;
        let x = self.logical(x, &spec.dim_order)?;
        self.write_tensor(buffer.slot, x).map(|()| x)
    }

    /// The store of a buffer that the call has changed.
    pub(super) fn close(
        &mut self,
        buffer: &Buffer,
        state: &[StateMeta],
        at_start: Value,
    ) -> Result<Option<Value>> {
        match (&buffer.contents, self.read_tensor(buffer.slot)?) {
            (&Contents::State(slot), x) if x != at_start => {
                let x = self.g.permute(x, &self.spec(buffer.slot)?.dim_order)?;
                self.g.store(slot, &state[slot], x).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Zeros in the shape of a copy's target, whose memory need not hold anything yet.
    pub(super) fn blank(&mut self, target: SlotId, source: SlotId) -> Result<Arg> {
        let spec = self.spec(target)?;
        let shape = match self.shapes.get(&target) {
            Some(shape) => shape.clone(),
            None if spec.dynamic => {
                let source = self.read_tensor(source)?;
                self.g.shape(source)
            }
            None => dims(&spec.sizes),
        };
        let zeros = self.g.full(spec.dtype, &shape, 0)?;
        Ok(match spec.complex {
            true => Arg::Complex(zeros),
            false => Arg::Tensor(zeros),
        })
    }

    /// Undoes a dim order.
    pub(super) fn logical(&mut self, physical: Value, dim_order: &[usize]) -> Result<Value> {
        let mut order: Vec<_> = (0..dim_order.len()).collect();
        order.sort_by_key(|&position| dim_order[position]);
        self.g.permute(physical, &order)
    }

    pub(super) fn spec(&self, slot: SlotId) -> Result<&'a TensorSpec> {
        match &self.method.slots[slot] {
            Slot::Tensor(spec) => Ok(spec),
            _ => Err(wrong_kind()),
        }
    }

    /// The survey has checked that lists do not nest.
    pub(super) fn read(&mut self, slot: SlotId) -> Result<Arg> {
        if let Some(scalar) = self.scalars.get(&slot) {
            return scalar.clone().ok_or_else(lost);
        }
        Ok(match &self.method.slots[slot] {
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
    pub(super) fn read_tensor(&mut self, slot: SlotId) -> Result<Value> {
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
            None if !spec.dynamic => dims(&spec.sizes),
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
        let writer = self.memory.owner(slot, spec).ok_or_else(lost)?;
        let spec = self.spec(writer)?;
        let value = match &spec.storage {
            Storage::Constant(tensor) => {
                let physical = self.g.constant(tensor.clone())?;
                self.logical(physical, &spec.dim_order)?
            }
            _ if spec.size_in_bytes() == 0 => self.g.full(spec.dtype, &dims(&spec.sizes), 0)?,
            _ => return Err(lost()),
        };
        Ok(Content { value, writer })
    }

    pub(super) fn write(&mut self, slot: SlotId, result: Arg) -> Result<()> {
        match (&self.method.slots[slot], result) {
            (Slot::Tensor(_), Arg::Tensor(x)) => self.write_tensor(slot, x),
            (Slot::Plain(_), scalar) if self.is_number(&scalar) => {
                self.scalars.set(slot, Some(Some(scalar)));
                Ok(())
            }
            _ => Err(wrong_kind()),
        }
    }

    /// A number that depends on a tensor's data may be a tensor itself.
    fn is_number(&self, arg: &Arg) -> bool {
        match *arg {
            Arg::Tensor(x) => self.g.rank(x) == 0,
            _ => matches!(arg, Arg::Bool(_) | Arg::Int(_) | Arg::Double(_)),
        }
    }

    /// An `out` tensor keeps its own type, so the result is converted to it.
    pub(super) fn write_tensor(&mut self, slot: SlotId, x: Value) -> Result<()> {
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
    pub(super) fn set_shape(&mut self, slot: SlotId, x: Value) -> Result<()> {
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
