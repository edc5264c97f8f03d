//! Makes a graph that answers many calls at once, by giving each value a new leading axis.
//!
//! The axis is new even if the program has a batch axis of its own, since nothing shows that the rows
//! of that one are independent. No rule reads across the new axis, so no call affects another.

use pteron_graph::{Builder, Dim, Error, Graph, Node, Op, Result, Type, Value};

use crate::rewrite::Rewriter;

/// The graph of stacked inputs and outputs. The number of calls is a new, last symbol.
///
/// An error says why calls of this graph must run one at a time.
pub(crate) fn run(graph: &Graph) -> Result<Graph> {
    let mut builder = Builder::with_symbols(graph.symbols().clone());
    let calls = builder.call_count();
    let mut batcher = Batcher::new(builder, calls);

    let mut renamed: Vec<Operand> = Vec::new();
    for (_, node) in graph.nodes() {
        batcher.g.set_origin(node.origin.clone());
        let inputs: Vec<_> = node.inputs.iter().map(|x| renamed[x.index()]).collect();
        let operand = batcher.add(node, &inputs);
        renamed.push(operand.map_err(|error| error.at(&node.origin))?);
    }

    let outputs: Vec<_> = graph.outputs().iter().map(|x| renamed[x.index()]).collect();
    let outputs = batcher.stack_all(&outputs)?;
    let batched = batcher.g.finish(&outputs);
    batched.verify()?;
    Ok(batched)
}

#[derive(Clone, Copy)]
pub(crate) enum Operand {
    /// The same in every call, and so without the new axis.
    Shared(Value),
    Stacked(Value),
}

impl Operand {
    /// A weight, which a kernel takes once for all rows.
    fn weight(self) -> Result<Value> {
        match self {
            Self::Shared(x) => Ok(x),
            Self::Stacked(_) => Err(Error::unsupported("its weights differ between calls")),
        }
    }
}

pub(crate) struct Batcher {
    pub(crate) g: Rewriter,
    pub(crate) calls: Dim,
}

impl Batcher {
    pub(crate) fn new(builder: Builder, calls: Dim) -> Self {
        let g = Rewriter::new(builder);
        Self { g, calls }
    }

    pub(crate) fn add(&mut self, node: &Node, inputs: &[Operand]) -> Result<Operand> {
        let shared: Result<Vec<_>> = inputs.iter().map(|x| x.weight()).collect();
        match (&node.op, shared) {
            (Op::State(_) | Op::Store(_), _) => Err(Error::unsupported("it has state")),
            (Op::Read(_) | Op::If(_), _) => Err(Error::unsupported(
                "a tensor's value decides a size or a branch",
            )),
            (Op::Input(_) | Op::Random(_), _) | (_, Err(_)) => {
                self.stacked(node, inputs).map(Operand::Stacked)
            }
            (op, Ok(inputs)) => {
                (self.g.node(op.clone(), inputs, node.ty.clone())).map(Operand::Shared)
            }
        }
    }

    fn stacked(&mut self, node: &Node, inputs: &[Operand]) -> Result<Value> {
        let ty = Type::new(node.ty.dtype, self.with_calls(&node.ty.shape));
        let inputs = match (&node.op, inputs) {
            (Op::Gather { .. }, [Operand::Shared(data), indices @ ..]) => {
                [vec![*data], self.stack_all(indices)?].concat()
            }
            (Op::Gather { .. }, _) => self.index_own_call(inputs, 1)?,
            (Op::Scatter { .. }, _) => self.index_own_call(inputs, 2)?,

            (Op::MatMul(_), [_, Operand::Shared(b), ..]) if self.g.rank(*b) == 2 => {
                self.stack_rows(node, inputs)?
            }
            (Op::MatMul(_), _) => self.pair_matrices(node, inputs)?,
            (Op::QMatMul { .. } | Op::Norm(_), _) => self.stack_rows(node, inputs)?,

            (Op::Conv { .. } | Op::QConv { .. }, _) => {
                let mut inputs = self.stack_rows(node, inputs)?;
                for position in row_operands(node) {
                    inputs[position] = self.merge(inputs[position])?;
                }
                return self.merged(node, inputs, ty);
            }
            (Op::Pool { .. } | Op::Attention(_) | Op::Dequantize(_), _)
            | (Op::CachedAttention { .. } | Op::Sample, _) => {
                let inputs = self.stack_all(inputs)?.into_iter();
                let inputs = inputs.map(|x| self.merge(x)).collect::<Result<_>>()?;
                return self.merged(node, inputs, ty);
            }
            _ => self.stack_all(inputs)?,
        };
        self.g.node(shifted(&node.op), inputs, ty)
    }

    fn with_calls(&self, shape: &[Dim]) -> Vec<Dim> {
        [std::slice::from_ref(&self.calls), shape].concat()
    }

    pub(crate) fn stack(&mut self, x: Operand) -> Result<Value> {
        match x {
            Operand::Stacked(x) => Ok(x),
            Operand::Shared(x) => {
                let shape = self.g.shape(x);
                let one = self.g.reshaped(x, &[&[Dim::ONE], &shape[..]].concat())?;
                let shape = self.with_calls(&shape);
                self.g.broadcast_unchecked(one, &shape)
            }
        }
    }

    fn stack_all(&mut self, inputs: &[Operand]) -> Result<Vec<Value>> {
        inputs.iter().map(|&x| self.stack(x)).collect()
    }

    /// Stacks the operands that have a row for each row of the result. The others are weights.
    fn stack_rows(&mut self, node: &Node, inputs: &[Operand]) -> Result<Vec<Value>> {
        let rows = row_operands(node);
        let operand = |(position, &x): (usize, &Operand)| match rows.contains(&position) {
            true => self.stack(x),
            false => x.weight(),
        };
        inputs.iter().enumerate().map(operand).collect()
    }

    /// The operands of a product whose right side is no single shared matrix.
    fn pair_matrices(&mut self, node: &Node, inputs: &[Operand]) -> Result<Vec<Value>> {
        let b = self.stack(inputs[1])?;
        let mut inputs = inputs.to_vec();
        inputs[1] = Operand::Shared(b);
        let mut inputs = self.stack_rows(node, &inputs)?;

        let (left, mut right) = (self.g.shape(inputs[0]), self.g.shape(b));
        if self.g.dtype(inputs[0]) != self.g.dtype(b) {
            inputs[1] = self.g.cast(b, node.ty.dtype)?;
        }
        if right.len() < left.len() {
            right.splice(1..1, vec![Dim::ONE; left.len() - right.len()]);
            let aligned = self.g.reshaped(inputs[1], &right)?;
            let leading = left.len() - 2;
            let shape = [&left[..leading], &right[leading..]].concat();
            inputs[1] = self.g.broadcast_unchecked(aligned, &shape)?;
        }
        Ok(inputs)
    }

    /// Puts each call's own number before the indices, which start at `first`.
    fn index_own_call(&mut self, inputs: &[Operand], first: usize) -> Result<Vec<Value>> {
        let mut inputs = self.stack_all(inputs)?;
        let shape = self.g.shape(inputs[first]);
        let mut aligned = vec![Dim::ONE; shape.len()];
        aligned[0] = self.calls.clone();

        let numbers = self.g.iota(&self.calls)?;
        let numbers = self.g.reshaped(numbers, &aligned)?;
        inputs.insert(first, self.g.broadcast_unchecked(numbers, &shape)?);
        Ok(inputs)
    }

    /// Joins the new axis to the one after it.
    fn merge(&mut self, x: Value) -> Result<Value> {
        let shape = merged_shape(&self.g.shape(x));
        self.g.reshaped(x, &shape)
    }

    /// An operator of fixed rank, whose own first axis takes the calls in.
    fn merged(&mut self, node: &Node, inputs: Vec<Value>, ty: Type) -> Result<Value> {
        let merged = Type::new(ty.dtype, merged_shape(&ty.shape));
        let result = self.g.push(node.op.clone(), inputs, merged)?;
        self.g.reshaped(result, &ty.shape)
    }
}

fn merged_shape(shape: &[Dim]) -> Vec<Dim> {
    [&[&shape[0] * &shape[1]], &shape[2..]].concat()
}

/// The first operand and any residual.
fn row_operands(node: &Node) -> Vec<usize> {
    match node.op.epilogue() {
        Some(epilogue) if epilogue.residual => vec![0, node.inputs.len() - 1],
        _ => vec![0],
    }
}

/// The same operator, for operands with one more leading axis. It lists every operator, so that a new
/// one can't be batched by oversight.
fn shifted(op: &Op) -> Op {
    let mut op = op.clone();
    match &mut op {
        Op::Permute(order) => *order = [0].into_iter().chain(order.iter().map(|a| a + 1)).collect(),
        Op::Reduce { axes, .. } => *axes = axes.start + 1..axes.end + 1,
        Op::Slice { axis, .. }
        | Op::Concat { axis }
        | Op::ArgReduce { axis, .. }
        | Op::Cumulative { axis, .. }
        | Op::QuantizeDynamic { axis } => *axis += 1,

        // These count their axes from the end, or have none.
        Op::Input(_) | Op::Random(_) | Op::Reshape | Op::Broadcast | Op::Map(_) => {}
        Op::ArgSort { .. } | Op::Softmax { .. } | Op::Norm(_) | Op::Fft { .. } => {}
        Op::MatMul(_) | Op::QMatMul { .. } | Op::Gather { .. } | Op::Scatter { .. } => {}

        // These are shared, refused or merged, and never get here.
        Op::Const(_) | Op::Size(_) | Op::Iota => {}
        Op::State(_) | Op::Store(_) | Op::Read(_) | Op::If(_) => {}
        Op::Conv { .. } | Op::QConv { .. } | Op::Pool { .. } => {}
        Op::Attention(_) | Op::Dequantize(_) | Op::CachedAttention { .. } | Op::Sample => {}
    }
    op
}
