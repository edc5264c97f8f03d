//! Builds graphs: infers shapes, checks them, and makes broadcasting and promotion explicit.

mod contract;
mod effects;
mod elementwise;
mod index;
mod quantize;
mod reduce;
mod view;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use pteron_tensor::{DType, Scalar, Tensor, element_count};

pub use self::elementwise::Operand;
use crate::dim::MAX_PRODUCT_TERMS;
use crate::{
    Axis, Branch, Condition, Constant, Dim, Error, Graph, Node, Op, Origin, Reading, Result, Shape,
    Symbols, Type, Value,
};

/// The most axes that a node may have. ExecuTorch allows 16, and some lowerings add axes.
pub const MAX_RANK: usize = 32;

/// The most atoms that one dimension may have.
const MAX_COMPLEXITY: usize = 128;

/// The sizes that may be looked at or checked, for each node of the limit.
const STEPS_PER_NODE: usize = 128;

/// A graph under construction. Asking twice for the same node gives the same value.
///
/// Shapes that an operator can't accept are [`ErrorKind::InvalidInput`](crate::ErrorKind). The
/// importer adds the operator's name to such an error.
#[derive(Default)]
pub struct Builder {
    graph: Graph,
    /// Each node by its hash. Copies of the nodes as keys would be freed in random order, which is slow.
    existing: HashMap<u64, Value>,
    origin: Origin,
    input_count: usize,
    known_reads: Vec<Reading>,
    /// Each read, from its tensor to its symbol and back.
    dims_of_tensors: HashMap<(Value, Option<Branch>), Dim>,
    tensors_of_dims: HashMap<(Dim, Option<Branch>), Value>,
    node_limit: Option<usize>,
    /// The nodes asked for, whether or not they existed already.
    requests: usize,
    /// The sizes looked at or checked. A view that changes nothing takes those, but asks for no node.
    steps: Cell<usize>,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses to be asked for more than `limit` nodes, which bounds the work that a file can cause.
    pub fn with_node_limit(limit: usize) -> Self {
        Self {
            node_limit: Some(limit),
            ..Self::default()
        }
    }

    /// An empty graph over the symbols and guards of another, for a pass to fill.
    pub fn with_symbols(symbols: Symbols) -> Self {
        let mut builder = Self::new();
        builder.graph.symbols = symbols;
        builder
    }

    /// Sets where the nodes and requirements that follow come from.
    pub fn set_origin(&mut self, origin: Origin) {
        let branch = self.graph.symbols.current.or(origin.branch);
        self.origin = Origin { branch, ..origin };
    }

    /// The nodes so far. Their dimensions may hold symbols that guards have solved since.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn dtype(&self, x: Value) -> DType {
        self.graph[x].ty.dtype
    }

    pub fn rank(&self, x: Value) -> usize {
        self.graph[x].ty.rank()
    }

    pub fn shape(&self, x: Value) -> Vec<Dim> {
        self.steps.update(|steps| steps + self.rank(x));
        let shape = self.graph[x].ty.shape.iter();
        shape.map(|dim| self.graph.symbols.resolve(dim)).collect()
    }

    /// The size of one axis.
    pub fn dim(&self, x: Value, axis: usize) -> Result<Dim> {
        match self.graph[x].ty.shape.get(axis) {
            Some(dim) => Ok(self.graph.symbols.resolve(dim)),
            None => Err(Error::invalid(format!(
                "a tensor of rank {} has no axis {axis}",
                self.rank(x)
            ))),
        }
    }

    /// The shape of a tensor that must have rank `N`. `what` names it in the error.
    pub fn dims<const N: usize>(&self, x: Value, what: &str) -> Result<[Dim; N]> {
        self.shape(x).try_into().map_err(|shape: Vec<_>| {
            let shape = self.describe(&shape);
            Error::invalid(format!("{what} must have rank {N}, but has shape {shape}"))
        })
    }

    /// A shape as the example call has it, for an error message.
    pub fn describe(&self, shape: &[Dim]) -> String {
        let examples = self.graph.symbols.examples();
        let sizes: Vec<_> = shape.iter().map(|dim| dim.evaluate(examples)).collect();
        Shape(&sizes).to_string()
    }

    /// Whether the symbols' ranges show a condition to be true. It adds no guard.
    pub fn proves(&self, condition: Condition) -> bool {
        self.graph.symbols.proves(&condition)
    }

    /// Decides a condition. Calls for which it comes out otherwise get another graph.
    pub fn holds(&mut self, condition: Condition) -> bool {
        self.graph.symbols.holds(condition)
    }

    /// [`Builder::holds`], for a condition that most calls meet. The guess of a read yields to it.
    pub fn expects(&mut self, condition: Condition) -> bool {
        self.graph.symbols.expects(condition)
    }

    /// Makes a condition a demand on every call. `need` reads like "the inner sizes must agree".
    pub fn require(&mut self, condition: Condition, need: &str) -> Result<()> {
        self.step()?;
        self.graph.symbols.require(condition, &self.origin, need)
    }

    /// The value of `dim`, at the price of one graph for each value. A last resort.
    pub fn pin(&mut self, dim: &Dim) -> i64 {
        self.graph.symbols.pin(dim)
    }

    /// Simplifies a dimension that a program computed, and refuses one that has grown too intricate.
    pub fn checked(&self, dim: &Dim) -> Result<Dim> {
        self.step()?;
        if dim.complexity() > MAX_COMPLEXITY {
            return Err(Error::unsupported(format!(
                "a size is computed from more than {MAX_COMPLEXITY} terms"
            )));
        }
        Ok(self.graph.symbols.resolve(dim))
    }

    /// Declares the next tensor input. `example` has a size for each axis.
    pub fn input(&mut self, dtype: DType, axes: &[Axis], example: &[usize]) -> Result<Value> {
        let (input, symbols) = (self.input_count, &mut self.graph.symbols);
        self.input_count += 1;

        let sizes = axes.iter().zip(example).enumerate();
        let shape = sizes.map(|(position, (&axis, &example))| match axis {
            Axis::Fixed(size) => Dim::from(size),
            Axis::UpTo(bound) => symbols.declare((input, position), bound, example),
        });
        let ty = Type::new(dtype, shape.collect::<Vec<_>>());
        self.push(Op::Input(input), Vec::new(), ty)
    }

    /// Declares the number of calls in a batch, as the last symbol.
    pub fn call_count(&mut self) -> Dim {
        self.graph.symbols.declare_calls()
    }

    pub fn constant(&mut self, tensor: Tensor) -> Result<Value> {
        let shape: Vec<_> = tensor.shape().iter().map(|&size| size.into()).collect();
        let ty = Type::new(tensor.dtype(), shape);
        self.push(Op::Const(Constant(tensor)), Vec::new(), ty)
    }

    /// A constant of rank 0.
    pub fn scalar(&mut self, dtype: DType, value: impl Into<Scalar>) -> Result<Value> {
        self.constant(Tensor::scalar(dtype, value))
    }

    /// A dimension's value, as `I64` of rank 0.
    pub fn size(&mut self, dim: &Dim) -> Result<Value> {
        let dim = self.checked(dim)?;
        let enclosing = self.graph.symbols.path(self.origin.branch).map(Some);
        let known = |branch| self.tensors_of_dims.get(&(dim.clone(), branch)).copied();
        if let Some(tensor) = enclosing.chain([None]).find_map(known) {
            return Ok(tensor);
        }
        match dim.as_const() {
            Some(value) => self.scalar(DType::I64, value),
            None => self.push(Op::Size(dim), Vec::new(), Type::new(DType::I64, [])),
        }
    }

    /// `0, 1, .. length - 1` in `I64`.
    pub fn iota(&mut self, length: impl Into<Dim>) -> Result<Value> {
        let shape = [length.into()];
        self.require_sizes(&shape)?;
        self.push(Op::Iota, Vec::new(), Type::new(DType::I64, shape))
    }

    /// Adds a node as it is given, with no inference and no guard. For passes, which know that it fits.
    pub fn push(&mut self, op: Op, inputs: Vec<Value>, mut ty: Type) -> Result<Value> {
        self.requests += 1;
        if let Some(limit) = self.node_limit.filter(|&limit| self.requests > limit) {
            let message = format!("the graph needs more than the limit of {limit} nodes");
            return Err(Error::new(crate::ErrorKind::Exhausted, message));
        }
        if ty.rank() > MAX_RANK {
            return Err(Error::unsupported(format!(
                "a tensor has {} axes, and the limit is {MAX_RANK}",
                ty.rank()
            )));
        }
        for dim in &mut ty.shape {
            *dim = self.checked(dim)?;
        }
        if !Dim::is_small_product(&ty.shape) {
            return Err(Error::unsupported(format!(
                "the sizes of a tensor multiply out to more than {MAX_PRODUCT_TERMS} terms"
            )));
        }
        let sizes: Vec<_> = ty
            .shape
            .iter()
            .map(|d| self.graph.symbols.hint(d))
            .collect();
        if element_count(&sizes).is_none() {
            return Err(Error::invalid(format!(
                "the size of shape {sizes:?} overflows"
            )));
        }

        let is_given = matches!(op, Op::Const(_) | Op::Input(_) | Op::State(_));
        let branch = self.origin.branch.filter(|_| !is_given);
        let key = (&op, &inputs, &ty, branch);
        let hash = self.existing.hasher().hash_one(key);
        if let Some(&same) = self.existing.get(&hash)
            && let node = &self.graph[same]
            && (&node.op, &node.inputs, &node.ty, node.origin.branch) == key
        {
            return Ok(same);
        }

        let value = Value(self.graph.nodes.len() as u32);
        self.existing.insert(hash, value);
        let origin = Origin {
            branch,
            ..self.origin.clone()
        };
        self.graph.nodes.push(Node {
            op,
            inputs,
            ty,
            origin,
        });
        Ok(value)
    }

    /// The graph of `outputs`, without the nodes that they don't need.
    pub fn finish(self, outputs: &[Value]) -> Graph {
        let Graph {
            mut nodes, symbols, ..
        } = self.graph;

        let mut needed = vec![false; nodes.len()];
        let mut used: HashSet<_> = symbols.guarded_reads().collect();
        outputs.iter().for_each(|x| needed[x.index()] = true);
        for (index, node) in nodes.iter_mut().enumerate().rev() {
            needed[index] |= matches!(node.op, Op::Read(symbol) if used.contains(&symbol));
            if !needed[index] {
                continue;
            }
            let attribute = match &mut node.op {
                Op::Size(dim) | Op::Slice { start: dim, .. } => Some(dim),
                _ => None,
            };
            for dim in node.ty.shape.iter_mut().chain(attribute) {
                *dim = symbols.resolve(dim);
            }
            used.extend(node.symbols());
            used.extend(node.origin.branch.map(|branch| branch.condition));
            node.inputs.iter().for_each(|x| needed[x.index()] = true);
        }

        let mut renamed = Vec::with_capacity(nodes.len());
        let mut kept = 0;
        nodes.retain_mut(|node| {
            let is_needed = needed[renamed.len()];
            renamed.push(Value(kept));
            if is_needed {
                node.inputs.iter_mut().for_each(|x| *x = renamed[x.index()]);
                kept += 1;
            }
            is_needed
        });

        Graph {
            nodes,
            outputs: outputs.iter().map(|x| renamed[x.index()]).collect(),
            symbols,
        }
    }

    fn step(&self) -> Result<()> {
        self.steps.update(|steps| steps + 1);
        match self.node_limit.map(|nodes| nodes * STEPS_PER_NODE) {
            Some(limit) if self.steps.get() > limit => {
                let message =
                    format!("the graph needs more than the limit of {limit} checks of sizes");
                Err(Error::new(crate::ErrorKind::Exhausted, message))
            }
            _ => Ok(()),
        }
    }

    fn require_sizes(&mut self, shape: &[Dim]) -> Result<()> {
        let need = "a size must not be negative";
        (shape.iter()).try_for_each(|dim| self.require(Condition::ge(dim, 0), need))
    }

    fn require_float(&self, x: Value) -> Result<DType> {
        match self.dtype(x) {
            dtype if dtype.is_float() => Ok(dtype),
            dtype => Err(Error::invalid(format!(
                "the input must be floating-point, but is {dtype}"
            ))),
        }
    }
}
