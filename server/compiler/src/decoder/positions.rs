//! What a graph's sizes and integers are at each position, in a call with one token.
//!
//! Every position is tried, so what is found here holds for all, however the program computes it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use pteron_graph::{Admission, Dim, Error, Graph, Node, Op, Result, Value, reference};
use pteron_tensor::{DType, Scalar, Tensor};

/// A number for each position.
pub(super) type Series = Rc<[i64]>;

/// The most numbers that are kept, for all values and positions. What lies past them is not known.
const MAX_NUMBERS: usize = 1 << 26;

pub(super) struct Positions<'a> {
    graph: &'a Graph,
    /// The values of the symbols at each position that the guards admit.
    symbols: Vec<Vec<i64>>,
    /// For each integer tensor whose elements are all one number, that number at each position.
    numbers: HashMap<Value, Tensor>,
    sizes: RefCell<HashMap<Dim, Series>>,
}

impl<'a> Positions<'a> {
    /// They end at `limit`, or at the first one that the program refuses.
    pub(super) fn of(graph: &'a Graph, limit: usize) -> Result<Self> {
        let Admission::Admitted(symbols) = graph.symbols().admit(&[&[1, 1], &[1]]) else {
            return Err(Error::unsupported("a single token takes another plan"));
        };
        let mut positions = Self {
            graph,
            symbols: vec![symbols; limit],
            numbers: HashMap::new(),
            sizes: RefCell::default(),
        };
        for (value, node) in graph.nodes() {
            if let Op::Read(_) = node.op {
                positions
                    .read(node)
                    .map_err(|error| error.at(&node.origin))?;
            }
            if positions.numbers.len() * limit < MAX_NUMBERS
                && let Some(number) = positions.evaluate(node, limit)
            {
                positions.numbers.insert(value, number);
            }
        }
        Ok(positions)
    }

    pub(super) fn count(&self) -> usize {
        self.symbols.len()
    }

    pub(super) fn size(&self, dim: &Dim) -> Series {
        let evaluate = || self.symbols.iter().map(|at| dim.evaluate(at)).collect();
        let mut sizes = self.sizes.borrow_mut();
        if sizes.len() * self.count() > MAX_NUMBERS {
            sizes.clear();
        }
        sizes.entry(dim.clone()).or_insert_with(evaluate).clone()
    }

    /// The size, if it is the same at all positions.
    pub(super) fn fixed(&self, dim: &Dim) -> Option<i64> {
        dim.as_const().or_else(|| {
            let sizes = self.size(dim);
            sizes.iter().all(|&size| size == sizes[0]).then(|| sizes[0])
        })
    }

    pub(super) fn number(&self, x: Value) -> Option<Series> {
        let numbers = self.numbers.get(&x)?.scalars().take(self.count());
        Some(numbers.map(|number| number.to_i64()).collect())
    }

    /// Where a view has the `axis` of its input, if it keeps that axis whole or cuts only its end.
    pub(super) fn follow(&self, view: &Node, axis: usize) -> Option<usize> {
        let (old, new) = (&self.graph[view.inputs[0]].ty.shape, &view.ty.shape);
        let count = |dims: &[Dim]| self.fixed(&Dim::product(dims));
        match &view.op {
            Op::Permute(order) => order.iter().position(|&from| from == axis),
            Op::Reshape => (0..new.len()).find(|&to| {
                count(&new[..to]).is_some_and(|before| count(&old[..axis]) == Some(before))
                    && self.size(&new[to]) == self.size(&old[axis])
            }),
            Op::Slice {
                axis: cut,
                start,
                step,
            } if *cut == axis => (*step == 1 && self.fixed(start) == Some(0)).then_some(axis),
            Op::Slice { start, .. } => self.fixed(start).map(|_| axis),
            Op::Broadcast => (self.size(&new[axis]) == self.size(&old[axis])).then_some(axis),
            _ => None,
        }
    }

    fn read(&mut self, node: &Node) -> Result<()> {
        let (&Op::Read(symbol), Some(values)) = (&node.op, self.number(node.inputs[0])) else {
            return Err(Error::unsupported(
                "a size depends on more than the position",
            ));
        };
        let guards = self.graph.symbols();
        for (at, &value) in std::mem::take(&mut self.symbols).into_iter().zip(&*values) {
            match guards.admit_read(at, symbol, value) {
                Admission::Admitted(at) => self.symbols.push(at),
                Admission::Refused(_) if self.count() > 0 => break,
                _ => {
                    let message = format!("position {} takes another plan", self.count());
                    return Err(Error::unsupported(message));
                }
            }
        }
        self.sizes.take();
        Ok(())
    }

    /// The result has `limit` elements, of which those past the last position mean nothing.
    fn evaluate(&self, node: &Node, limit: usize) -> Option<Tensor> {
        let dtype = Some(node.ty.dtype).filter(|dtype| !dtype.is_float())?;
        let series = |at: &dyn Fn(usize) -> i64| {
            let numbers = (0..limit).map(|position| Scalar::Int(at(position)));
            Tensor::from_scalars(dtype, vec![limit], numbers)
        };
        let input = |x| self.numbers.get(x).cloned();
        match &node.op {
            Op::Input(1) => Some(series(&|position| position as i64)),
            Op::Const(constant) if constant.0.len() == 1 && dtype != DType::U64 => {
                Some(series(&|_| constant.0.get(0).to_i64()))
            }
            Op::Iota => (self.fixed(&node.ty.shape[0])? == 1).then(|| series(&|_| 0)),
            Op::Size(dim) => {
                let sizes = self.size(dim);
                Some(series(&|position| sizes[position.min(sizes.len() - 1)]))
            }
            Op::Map(_) => {
                let inputs: Vec<_> = node.inputs.iter().map(input).collect::<Option<_>>()?;
                reference::apply(&node.op, &inputs, dtype, &[limit], &[]).ok()
            }
            op if op.is_view() || matches!(op, Op::Read(_)) => input(&node.inputs[0]),
            _ => None,
        }
    }
}

/// Whether each number is its position plus `offset`.
pub(super) fn is_position(series: &[i64], offset: i64) -> bool {
    series
        .iter()
        .copied()
        .eq(offset..offset + series.len() as i64)
}
