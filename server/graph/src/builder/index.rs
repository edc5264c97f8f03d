//! Indexing by tensors. To index other axes than the leading ones, permute first: that is free.

use pteron_tensor::DType;

use crate::{Builder, Dim, Error, Op, Reduction, Result, Type, Value};

impl Builder {
    /// `data[i, j, ..]`, with integer indices that broadcast together.
    ///
    /// With `wrap`, a negative index counts from the end. Any other that is out of range fails the call.
    pub fn gather(&mut self, data: Value, indices: &[Value], wrap: bool) -> Result<Value> {
        let (indices, shape) = self.selection(data, indices)?;
        let ty = Type::new(self.dtype(data), shape);
        self.push(Op::Gather { wrap }, [vec![data], indices].concat(), ty)
    }

    /// `data` after `data[i, j, ..] = updates`, which are cast and broadcast to fit.
    pub fn scatter(
        &mut self,
        data: Value,
        indices: &[Value],
        updates: Value,
        combine: Option<Reduction>,
        wrap: bool,
    ) -> Result<Value> {
        let (indices, shape) = self.selection(data, indices)?;
        let updates = self.full(self.dtype(data), &shape, updates)?;
        let ty = Type::new(self.dtype(data), self.shape(data));
        let inputs = [vec![data, updates], indices].concat();
        self.push(Op::Scatter { wrap, combine }, inputs, ty)
    }

    /// Each element's position along `axis`, in a tensor of `shape`.
    pub fn positions(&mut self, shape: &[Dim], axis: usize) -> Result<Value> {
        let Some(length) = shape.get(axis) else {
            let shape = self.describe(shape);
            return Err(Error::invalid(format!("shape {shape} has no axis {axis}")));
        };
        let mut aligned = vec![Dim::ONE; shape.len()];
        aligned[axis] = length.clone();

        let iota = self.iota(length)?;
        let iota = self.reshape_unchecked(iota, &aligned)?;
        self.broadcast_to(iota, shape)
    }

    /// The indices as `I64` of one shape, and the shape of what they select.
    fn selection(&mut self, data: Value, indices: &[Value]) -> Result<(Vec<Value>, Vec<Dim>)> {
        if !(1..=self.rank(data)).contains(&indices.len()) {
            return Err(Error::invalid(format!(
                "a tensor of rank {} can't take {} indices",
                self.rank(data),
                indices.len()
            )));
        }

        let widen = |&index: &Value| match self.dtype(index) {
            dtype if dtype.is_integer() => self.cast(index, DType::I64),
            dtype => Err(Error::invalid(format!(
                "an index must be an integer, but is {dtype}"
            ))),
        };
        let indices = indices.iter().map(widen).collect::<Result<Vec<_>>>()?;
        let indices = self.broadcast_all(&indices)?;

        let mut shape = self.shape(indices[0]);
        shape.extend_from_slice(&self.shape(data)[indices.len()..]);
        Ok((indices, shape))
    }
}
