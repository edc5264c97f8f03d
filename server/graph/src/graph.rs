use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use pteron_tensor::DType;

use crate::{Branch, Dim, Op, Symbol, Symbols};

/// A node's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// The node's position in its graph.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

impl Type {
    pub fn new(dtype: DType, shape: impl Into<Vec<Dim>>) -> Self {
        let shape = shape.into();
        Self { dtype, shape }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn element_count(&self) -> Dim {
        Dim::product(&self.shape)
    }

    /// The shape, if it depends on no symbol.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        let size = |dim: &Dim| dim.as_const()?.try_into().ok();
        self.shape.iter().map(size).collect()
    }
}

/// The place in the model file that a node came from, for errors and profiles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub operator: Arc<str>,
    pub instruction: Option<usize>,
    /// The node runs only in calls that get here. Only nodes of this branch and an [`Op::If`] read it.
    pub branch: Option<Branch>,
}

impl Origin {
    pub fn new(operator: impl Into<Arc<str>>, instruction: usize) -> Self {
        Self {
            operator: operator.into(),
            instruction: Some(instruction),
            branch: None,
        }
    }
}

impl Default for Origin {
    fn default() -> Self {
        Self {
            operator: "the program".into(),
            instruction: None,
            branch: None,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.instruction {
            Some(instruction) => write!(f, "{} (instruction {instruction})", self.operator),
            None => write!(f, "{}", self.operator),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Value>,
    pub ty: Type,
    pub origin: Origin,
}

impl Node {
    /// The symbols that must have their values before the node runs, with repeats.
    pub fn symbols(&self) -> Vec<Symbol> {
        let own = match &self.op {
            Op::Size(dim) | Op::Slice { start: dim, .. } => dim.symbols(),
            Op::If(symbol) => vec![*symbol],
            _ => Vec::new(),
        };
        self.ty
            .shape
            .iter()
            .flat_map(Dim::symbols)
            .chain(own)
            .collect()
    }
}

/// A function from inputs and state to outputs and state, for the input shapes that its symbols admit.
///
/// Nodes come after their inputs, and each one leads to an output or to a guard.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Value>,
    pub(crate) symbols: Symbols,
}

impl Graph {
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> + ExactSizeIterator {
        let nodes = self.nodes.iter().enumerate();
        nodes.map(|(index, node)| (Value(index as u32), node))
    }

    /// The method's computed outputs, and then each [`Op::Store`].
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    pub fn symbols(&self) -> &Symbols {
        &self.symbols
    }

    /// How many nodes and outputs read each value, by its index.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        let inputs = self.nodes.iter().flat_map(|node| &node.inputs);
        for value in inputs.chain(&self.outputs) {
            counts[value.index()] += 1;
        }
        counts
    }
}

impl Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.index()]
    }
}
