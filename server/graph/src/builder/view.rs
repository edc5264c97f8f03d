//! Operators that move no data of their own. Chains of one kind collapse as they are built.

use pteron_tensor::Scalar;

use crate::{Builder, Condition, Dim, Error, Op, Result, Type, Value};

impl Builder {
    /// Every size is given: the importer works out a `-1`.
    pub fn reshape(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        // Bounds the product below before it is formed.
        let shape = shape.iter().map(|dim| self.checked(dim));
        let shape = shape.collect::<Result<Vec<_>>>()?;
        self.require_sizes(&shape)?;

        let counts = [self.count(&self.shape(x))?, self.count(&shape)?];
        let condition = Condition::eq(&counts[0], &counts[1]);
        self.require(condition, "a reshape must keep the number of elements")?;
        self.reshape_unchecked(x, &shape)
    }

    /// A reshape that the caller knows to keep the number of elements. It adds no guard.
    pub fn reshape_unchecked(&mut self, mut x: Value, shape: &[Dim]) -> Result<Value> {
        if self.graph[x].op == Op::Reshape {
            x = self.graph[x].inputs[0];
        }
        self.view(Op::Reshape, x, shape)
    }

    /// The product of `dims`.
    pub fn count(&self, dims: &[Dim]) -> Result<Dim> {
        (dims.iter()).try_fold(Dim::ONE, |count, dim| self.checked(&(count * dim)))
    }

    /// Inserts an axis of size 1 before `axis`, or at the end.
    pub fn unsqueeze(&mut self, x: Value, axis: usize) -> Result<Value> {
        let mut shape = self.shape(x);
        if axis != shape.len() {
            self.dim(x, axis)?;
        }
        shape.insert(axis, Dim::ONE);
        self.reshape_unchecked(x, &shape)
    }

    /// Removes axes, which must have size 1.
    pub fn squeeze(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        for &axis in axes {
            let condition = Condition::eq(self.dim(x, axis)?, 1);
            self.require(condition, "only an axis of size 1 can be removed")?;
        }
        let shape = self.shape(x).into_iter().enumerate();
        let kept = shape.filter_map(|(axis, dim)| (!axes.contains(&axis)).then_some(dim));
        self.reshape_unchecked(x, &kept.collect::<Vec<_>>())
    }

    /// The result's axis `i` is the axis `order[i]` of `x`.
    pub fn permute(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        let shape = self.shape(x);
        if order.len() != shape.len() || !(0..shape.len()).all(|axis| order.contains(&axis)) {
            let shape = self.describe(&shape);
            return Err(Error::invalid(format!(
                "{order:?} is no order for the axes of shape {shape}"
            )));
        }

        if let Op::Permute(inner) = &self.graph[x].op {
            let combined: Vec<_> = order.iter().map(|&axis| inner[axis]).collect();
            return self.permute(self.graph[x].inputs[0], &combined);
        }
        if order.is_sorted() {
            return Ok(x);
        }
        let shape: Vec<_> = order.iter().map(|&axis| shape[axis].clone()).collect();
        let ty = Type::new(self.dtype(x), shape);
        self.push(Op::Permute(order.to_vec()), vec![x], ty)
    }

    /// Swaps two axes.
    pub fn transpose(&mut self, x: Value, a: usize, b: usize) -> Result<Value> {
        self.dim(x, a.max(b))?;
        let mut order: Vec<_> = (0..self.rank(x)).collect();
        order.swap(a, b);
        self.permute(x, &order)
    }

    /// Moves one axis, and keeps the order of the others.
    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        self.dim(x, from.max(to))?;
        let mut order: Vec<_> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.permute(x, &order)
    }

    /// The shape that all of `shapes` broadcast to, by NumPy's rule.
    pub fn broadcast_shape(&mut self, shapes: &[Vec<Dim>]) -> Result<Vec<Dim>> {
        let rank = shapes.iter().map(Vec::len).max().unwrap_or(0);
        let mut result = vec![Dim::ONE; rank];
        for shape in shapes {
            for (joint, dim) in result[rank - shape.len()..].iter_mut().zip(shape) {
                if joint.is_one() {
                    *joint = dim.clone();
                } else if !self.stretches(dim, joint) {
                    if !self.holds(Condition::eq(&*joint, 1)) {
                        let shapes: Vec<_> = shapes.iter().map(|s| self.describe(s)).collect();
                        let shapes = shapes.join(" and ");
                        return Err(Error::invalid(format!("shapes {shapes} do not broadcast")));
                    }
                    *joint = dim.clone();
                }
            }
        }
        Ok(result)
    }

    /// Whether an axis of size `from` broadcasts to size `to`.
    fn stretches(&mut self, from: &Dim, to: &Dim) -> bool {
        from.is_one() || self.expects(Condition::eq(from, to)) || self.holds(Condition::eq(from, 1))
    }

    /// Adds leading axes to `x` and repeats its axes of size 1.
    pub fn broadcast_to(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        self.require_sizes(shape)?;
        let own = self.shape(x);
        let fits = own.len() <= shape.len()
            && (own.iter().rev().zip(shape.iter().rev())).all(|(a, b)| self.stretches(a, b));
        if !fits {
            let (own, shape) = (self.describe(&own), self.describe(shape));
            return Err(Error::invalid(format!(
                "shape {own} does not broadcast to {shape}"
            )));
        }

        let mut aligned = vec![Dim::ONE; shape.len() - own.len()];
        for (dim, target) in own.iter().zip(&shape[aligned.len()..]) {
            let same = !dim.is_one() && self.holds(Condition::eq(dim, target));
            aligned.push(if same { target.clone() } else { Dim::ONE });
        }
        let x = self.reshape_unchecked(x, &aligned)?;
        self.broadcast_unchecked(x, shape)
    }

    /// A broadcast whose input has `shape` but for sizes that are the constant 1. It adds no guard.
    pub fn broadcast_unchecked(&mut self, mut x: Value, shape: &[Dim]) -> Result<Value> {
        if self.graph[x].op == Op::Broadcast {
            x = self.graph[x].inputs[0];
        }
        self.view(Op::Broadcast, x, shape)
    }

    /// `length` elements of an axis, from `start` on and `step` apart. All must be in range.
    pub fn slice(
        &mut self,
        x: Value,
        axis: usize,
        start: impl Into<Dim>,
        length: impl Into<Dim>,
        step: usize,
    ) -> Result<Value> {
        let (start, length) = (self.checked(&start.into())?, length.into());
        let size = self.dim(x, axis)?;
        let need = "a slice must lie within its axis";
        self.require(Condition::ge(step, 1), "a slice's step must be positive")?;
        self.require(Condition::ge(&start, 0), need)?;
        self.require(Condition::ge(&length, 0), need)?;
        self.require(Condition::le(&start + (&length - 1) * step + 1, size), need)?;

        let mut shape = self.shape(x);
        shape[axis] = self.checked(&length)?;
        if shape == self.shape(x) {
            return Ok(x);
        }
        let ty = Type::new(self.dtype(x), shape);
        self.push(Op::Slice { axis, start, step }, vec![x], ty)
    }

    /// Joins tensors of one rank along an axis, in their promoted type.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let Some(&first) = parts.first() else {
            return Err(Error::invalid("there is nothing to concatenate"));
        };
        let dtype = (parts.iter()).fold(self.dtype(first), |d, &x| d.promote(self.dtype(x)));
        let mut shape = self.shape(first);
        let mut total = Dim::ZERO;

        let mut inputs = Vec::new();
        for &part in parts {
            let need = "concatenated tensors must agree on their other axes";
            self.require(Condition::eq(self.rank(part), shape.len()), need)?;
            let length = self.dim(part, axis)?;
            shape[axis] = length.clone();
            for (dim, expected) in self.shape(part).iter().zip(&shape) {
                self.require(Condition::eq(dim, expected), need)?;
            }
            if length != Dim::ZERO {
                inputs.push(self.cast(part, dtype)?);
            }
            total = self.checked(&(total + length))?;
        }

        shape[axis] = total;
        match inputs[..] {
            [] => self.cast(first, dtype),
            [only] => Ok(only),
            _ => self.push(Op::Concat { axis }, inputs, Type::new(dtype, shape)),
        }
    }

    /// Puts copies of `value` before and after `x` along an axis.
    pub fn pad(
        &mut self,
        x: Value,
        axis: usize,
        [before, after]: [Dim; 2],
        value: impl Into<Scalar>,
    ) -> Result<Value> {
        self.dim(x, axis)?;
        let value = self.scalar(self.dtype(x), value)?;
        let mut border = |width| {
            let mut shape = self.shape(x);
            shape[axis] = width;
            self.broadcast_to(value, &shape)
        };
        let parts = [border(before)?, x, border(after)?];
        self.concat(&parts, axis)
    }

    /// A reshape or broadcast, unless `x` has the shape already.
    fn view(&mut self, op: Op, x: Value, shape: &[Dim]) -> Result<Value> {
        let resolved = shape.iter().map(|dim| self.graph.symbols.resolve(dim));
        let ty = Type::new(self.dtype(x), resolved.collect::<Vec<_>>());
        if ty.shape == self.shape(x) {
            return Ok(x);
        }
        self.push(op, vec![x], ty)
    }
}
