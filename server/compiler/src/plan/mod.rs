//! What a backend runs: kernel steps that read and write strided views of buffers.

mod bind;
mod constants;
mod in_place;
mod memory;
mod parts;
mod schedule;
mod size;
mod work;

use std::fmt;
use std::ops::Range;

use pteron_graph::{Branch, Dim, Op, Origin, Shape, Symbol, Symbols};
use pteron_tensor::DType;

pub use self::bind::{Binding, BoundStep};
pub(crate) use self::constants::Constants;
pub(crate) use self::schedule::schedule;
pub use self::work::Work;
use self::work::Workload;
use crate::{Access, Layout};

/// A compiled graph. Its sizes are symbolic, so it serves all shapes that its symbols admit.
///
/// Its pauses divide it into stages. Most plans have none, and so one stage.
#[derive(Clone, Debug)]
pub struct Plan {
    symbols: Symbols,
    steps: Vec<Step>,
    pauses: Vec<Pause>,
    buffers: Vec<Buffer>,
    /// Dense views of buffers.
    outputs: Vec<View<Dim>>,
    workload: Workload,
}

/// One kernel launch. The operator computes: it is no view, concatenation, branch, state or read.
///
/// A scatter has no `data` among its inputs. The output holds that already, and may have any strides.
/// A step that fails with an invalid input has written nothing that outlives the call.
#[derive(Clone, Debug)]
pub struct Step {
    pub op: Op,
    pub inputs: Vec<View<Dim>>,
    /// Lies in a buffer or slot that no input does. It is dense, unless it is part of a concatenation.
    pub output: View<Dim>,
    pub origin: Origin,
    /// The graph's inputs whose values can make this step fail.
    pub suspects: Vec<usize>,
    /// The backend may leave this step to the next. That alone reads the output, as its first input,
    /// and these inputs stay whole through it.
    pub joins_next: bool,
}

/// A place between steps where the host reads a symbol's value from the device.
#[derive(Clone, Debug)]
pub struct Pause {
    pub symbol: Symbol,
    /// The graph's inputs that the value depends on.
    pub suspects: Vec<usize>,
    view: View<Dim>,
    branch: Option<Branch>,
    /// How many steps and buffers come before it.
    steps: usize,
    buffers: usize,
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
    /// A slot of the session's state.
    State(usize),
}

#[derive(Clone, Debug)]
struct Buffer {
    dtype: DType,
    shape: Vec<Dim>,
    /// It takes no memory in a call that does not get here.
    branch: Option<Branch>,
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

    pub fn pauses(&self) -> &[Pause] {
        &self.pauses
    }

    /// `None` if it depends on values that are read on the way.
    pub fn work(&self, symbols: &[i64]) -> Option<Work> {
        self.pauses.is_empty().then(|| self.workload.at(symbols))
    }

    /// Whether its rows belong to conversations. A backend must then give a row the same bits,
    /// however many others there are.
    pub fn is_decoder(&self) -> bool {
        self.steps.last().is_some_and(|step| step.op == Op::Sample)
    }
}

impl View<usize> {
    /// The part at one position of the first axis.
    pub fn row(&self, position: usize) -> Self {
        let mut row = self.clone();
        row.layout.shape.remove(0);
        row.layout.offset += position * row.layout.strides.remove(0);
        row
    }

    /// The bytes of its storage from the first element to the last.
    pub fn bytes(&self) -> Range<usize> {
        let (end, size) = (self.layout.end(), self.dtype.size());
        self.layout.offset.min(end) * size..end.saturating_mul(size)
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
            Storage::State(slot) => write!(f, "{mark}state{slot}"),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.symbols)?;

        let mut pauses = self.pauses.iter().peekable();
        for position in 0..=self.steps.len() {
            while let Some(pause) = pauses.next_if(|pause| pause.steps == position) {
                self.symbols.write_path(f, pause.branch)?;
                writeln!(f, "{} = read {}", Dim::from(pause.symbol), pause.view)?;
            }
            if let Some(step) = self.steps.get(position) {
                let (op, inputs, output) = (&step.op, Shape(&step.inputs), &step.output);
                let (dtype, shape) = (output.dtype, Shape(&output.layout.shape));
                self.symbols.write_path(f, step.origin.branch)?;
                writeln!(f, "{output}: {dtype}{shape} = {op} {inputs}")?;
            }
        }
        writeln!(f, "return {}", Shape(&self.outputs))
    }
}
