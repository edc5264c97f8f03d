//! What a backend runs: kernel steps that read and write strided views of buffers.

mod bind;
mod memory;
mod schedule;

use std::fmt;

use pteron_graph::{Dim, Op, Origin, Shape, Symbols};
use pteron_tensor::DType;

pub use self::bind::{Binding, BoundStep};
pub(crate) use self::schedule::schedule;
use crate::{Access, Layout};

/// A compiled graph. Its sizes are symbolic, so it serves all shapes that its symbols admit.
#[derive(Clone, Debug)]
pub struct Plan {
    symbols: Symbols,
    steps: Vec<Step>,
    buffers: Vec<Buffer>,
    /// Dense views of buffers.
    outputs: Vec<View<Dim>>,
}

/// One kernel launch. The operator is never an input, a constant, a view or a concatenation.
#[derive(Clone, Debug)]
pub struct Step {
    pub op: Op,
    pub inputs: Vec<View<Dim>>,
    /// Lies in a buffer that no input does. It is dense, unless a copy fills part of a concatenation.
    pub output: View<Dim>,
    pub origin: Origin,
    /// The graph's inputs whose values can make this step fail.
    pub suspects: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View<D> {
    pub storage: Storage,
    pub dtype: DType,
    pub layout: Layout<D>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    /// A tensor input of the call.
    Input(usize),
    Constant(usize),
    /// A stretch of the lane's arena.
    Buffer(usize),
}

#[derive(Clone, Debug)]
struct Buffer {
    dtype: DType,
    shape: Vec<Dim>,
    first_use: usize,
    /// The last step that uses it. An output outlasts them all.
    last_use: usize,
}

impl Plan {
    pub fn symbols(&self) -> &Symbols {
        &self.symbols
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }
}

impl View<Dim> {
    /// The constant's number and its layout, if this is the same view of a constant in every call.
    pub fn as_constant(&self) -> Option<(usize, Layout<usize>)> {
        let Storage::Constant(constant) = self.storage else {
            return None;
        };
        let Layout {
            offset,
            shape,
            strides,
        } = &self.layout;
        let mut dims = shape.iter().chain(strides).chain([offset]);
        let fixed = dims.all(|dim| dim.as_const().is_some());
        Some((constant, fixed.then(|| self.layout.evaluate(&[]))??))
    }
}

/// A view that isn't dense is marked with `~`.
impl fmt::Display for View<Dim> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.layout.allows(Access::Dense) {
            ""
        } else {
            "~"
        };
        match self.storage {
            Storage::Input(input) => write!(f, "{mark}in{input}"),
            Storage::Constant(constant) => write!(f, "{mark}c{constant}"),
            Storage::Buffer(buffer) => write!(f, "{mark}b{buffer}"),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.symbols)?;
        for Step {
            op, inputs, output, ..
        } in &self.steps
        {
            let (dtype, shape) = (output.dtype, Shape(&output.layout.shape));
            writeln!(f, "{output}: {dtype}{shape} = {op} {}", Shape(inputs))?;
        }
        writeln!(f, "return {}", Shape(&self.outputs))
    }
}
