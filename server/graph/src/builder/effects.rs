//! What depends on more than the inputs' shapes: state, values that become sizes, branches and chance.

use pteron_tensor::DType;

use crate::{
    Builder, Condition, Dim, Error, ErrorKind, Op, Result, StateMeta, Symbol, Type, Value,
};

/// The most values that one method may read back. Each is a pause in its run.
const MAX_READS: usize = 256;

impl Builder {
    /// What a slot of the program's state holds when the call begins.
    pub fn state(&mut self, slot: usize, meta: &StateMeta) -> Result<Value> {
        let shape: Vec<_> = meta.shape.iter().map(|&size| size.into()).collect();
        self.push(Op::State(slot), Vec::new(), Type::new(meta.dtype, shape))
    }

    /// Leaves `x` in a slot when the call ends. Give the result to [`Builder::finish`], after the
    /// method's own outputs, once for a slot.
    pub fn store(&mut self, slot: usize, meta: &StateMeta, x: Value) -> Result<Value> {
        let shape: Vec<_> = meta.shape.iter().map(|&size| size.into()).collect();
        let x = self.cast(x, meta.dtype)?;
        let x = self.reshape(x, &shape)?;
        self.push(Op::Store(slot), vec![x], Type::new(meta.dtype, shape))
    }

    /// Gives the values that the call in hand has shown its reads to have, in their order.
    pub fn set_reads(&mut self, reads: &[Option<i64>]) {
        self.known_reads = reads.to_vec();
    }

    /// The value of a tensor of one integer or bool, as a dimension.
    ///
    /// `guess` is its example until a call shows better, and yields to requirements. If the dimension
    /// only ever becomes a tensor again, nothing is read back.
    pub fn read(&mut self, x: Value, guess: i64) -> Result<Dim> {
        self.read_within(x, guess, (i64::MIN, i64::MAX))
    }

    /// The same, for a count that the lowering knows to lie between 0 and `most`.
    pub fn read_count(&mut self, x: Value, most: &Dim) -> Result<Dim> {
        let symbols = &self.graph.symbols;
        self.read_within(x, symbols.hint(most) as i64, (0, symbols.greatest(most)))
    }

    /// Whether a dimension depends on a read. Prefer `min` and `max` to [`Builder::holds`] on one: a
    /// guard that it misses starts the call again.
    pub fn is_read(&self, dim: &Dim) -> bool {
        self.graph.symbols.last_read(dim).is_some()
    }

    /// `a` if the one element of `condition` is not zero, and else `b`, in one type and shape.
    ///
    /// What only the other needs is not computed, and can't fail the call. Build `condition` before
    /// either branch, with [`Builder::branch_on`].
    pub fn branch(&mut self, condition: Symbol, a: Value, b: Value) -> Result<Value> {
        let (shape, other) = (self.shape(a), self.shape(b));
        if self.dtype(a) != self.dtype(b) || shape.len() != other.len() {
            return Err(Error::invalid(
                "both branches must give the same type and rank",
            ));
        }

        let taken = Dim::from(condition);
        let mut joint = Vec::new();
        for (a, b) in shape.iter().zip(&other) {
            joint.push(match self.proves(Condition::eq(a, b)) {
                true => a.clone(),
                false => b + (a - b) * &taken,
            });
        }
        let ty = Type::new(self.dtype(a), joint);
        self.push(Op::If(condition), vec![a, b], ty)
    }

    /// The symbol that is 1 if the one element of `condition` is not zero, and else 0.
    pub fn branch_on(&mut self, condition: Value) -> Result<Symbol> {
        let flag = self.cast(condition, DType::Bool)?;
        let flag = self.as_integer(flag)?;
        self.declare_read(flag, 1, (0, 1))
    }

    /// Uniform `F64` in `[0, 1)`, new in each call and independent of every other such node.
    pub fn random(&mut self, shape: &[Dim]) -> Result<Value> {
        self.require_sizes(shape)?;
        let op = Op::Random(self.graph.nodes.len());
        self.push(op, Vec::new(), Type::new(DType::F64, shape))
    }

    fn read_within(&mut self, x: Value, guess: i64, range: (i64, i64)) -> Result<Dim> {
        let x = self.as_integer(x)?;
        if let Some(dim) = self.dims_of_tensors.get(&x) {
            return self.checked(dim);
        }
        let dim = match &self.graph[x].op {
            Op::Size(dim) => return self.checked(dim),
            Op::Const(constant) => return Ok(constant.0.get(0).to_i64().into()),
            _ => Dim::from(self.declare_read(x, guess, range)?),
        };
        self.dims_of_tensors.insert(x, dim.clone());
        self.tensors_of_dims.insert(dim.clone(), x);
        Ok(dim)
    }

    fn as_integer(&mut self, x: Value) -> Result<Value> {
        if self.dtype(x).is_float() {
            return Err(Error::unsupported(
                "a float that is read from a tensor can't be a size",
            ));
        }
        let x = self.reshape(x, &[])?;
        self.cast(x, DType::I64)
    }

    fn declare_read(&mut self, x: Value, guess: i64, range: (i64, i64)) -> Result<Symbol> {
        let ordinal = self.graph.symbols.read_count();
        if ordinal == MAX_READS {
            let message =
                format!("a method may read at most {MAX_READS} sizes or conditions from tensors");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let known = self.known_reads.get(ordinal).copied().flatten();
        let symbol = self.graph.symbols.declare_read(range, known, guess);
        self.push(Op::Read(symbol), vec![x], Type::new(DType::I64, []))?;
        Ok(symbol)
    }
}
