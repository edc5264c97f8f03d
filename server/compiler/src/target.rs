use pteron_graph::{Dim, Op};
use pteron_tensor::DType;

use crate::View;

/// What the compiler needs to know of a backend.
#[derive(Clone, Copy)]
pub struct Target {
    /// Whether contractions, pooling, softmax and attention have `F16` and `BF16` kernels. If not,
    /// they are computed in `F32`.
    pub half_precision: bool,
    /// Whether the backend multiplies an epilogue's scale into the weights as it packs them. If not,
    /// the compiler does, and no epilogue has a scale.
    pub packs_weights: bool,
    /// Whether one wide product is faster than three for an attention's queries, keys and values.
    pub merges_projections: bool,
    /// Whether a product is so much faster than a convolution that it pays to copy out an image's patches.
    pub unfolds_patches: bool,
    /// The half-precision type in which the contractions of `F32` graphs are to run.
    pub narrow_to: Option<DType>,
    /// How the kernel of an operator reads the one of its inputs that is at a position.
    pub access: fn(op: &Op, inputs: &[View<Dim>], position: usize) -> Access,
    /// Whether an operator's kernel can write [`Access::Rows`], and so its own part of a concatenation.
    pub writes_rows: fn(op: &Op, result: DType) -> bool,
    /// Whether the backend may compute a step within the next, if that alone reads its result.
    pub may_join: fn(first: &Op, second: &Op) -> bool,
}

/// The layouts that a kernel can read. The planner copies an operand that has another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Any strides.
    Strided,
    /// Any strides, but neighbours along the last axis are neighbours in memory.
    Lines,
    /// `Lines` that lie at one stride from each other, like the rows of a matrix.
    Rows,
    /// Row-major with no gaps.
    Dense,
}
