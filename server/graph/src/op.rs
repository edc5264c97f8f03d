//! The operator set. Each variant's comment is its contract; [`reference`](crate::reference) is
//! its definition.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use pteron_tensor::{Scalar, Tensor};

use crate::{Activations, BinaryOp, Dim, Formula, Quantizer, Symbol, UnaryOp, WeightFormat};

/// The tokens in one page of a conversation's cache.
pub const PAGE_TOKENS: usize = 32;

/// What a node computes. Nothing broadcasts or promotes implicitly, and the result's shape is the
/// node's type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The graph's tensor input at this position.
    Input(usize),
    Const(Constant),
    /// A dimension's value, as `I64` of rank 0.
    Size(Dim),
    /// `0, 1, 2, ...` as `I64` of rank 1.
    Iota,
    /// Uniform `F64` in `[0, 1)`, new in each call. The number keeps nodes apart.
    Random(usize),

    /// What a slot of the program's state holds when the call begins.
    State(usize),
    /// Leaves its input in a slot when the call ends. It is an output of the graph, and nothing reads it.
    Store(usize),
    /// Gives a symbol the value of its input, `I64` of rank 0. Nodes that use the symbol come later.
    Read(Symbol),
    /// The first input if the symbol is 1, and the second if it is 0. The other is not computed.
    If(Symbol),

    Reshape,
    /// The result's axis `i` is the input's axis `order[i]`.
    Permute(Vec<usize>),
    /// Repeats each axis whose size is the constant 1. The rank stays.
    Broadcast,
    Slice {
        axis: usize,
        start: Dim,
        step: usize,
    },
    Concat {
        axis: usize,
    },

    /// Applies a formula to inputs that all have the result's shape.
    Map(Formula),

    /// `data[i, j, ..]` for inputs `data, i, j, ..`. The indices are `I64` and share one shape, which
    /// replaces the leading axes of `data`. An index out of range fails the call.
    Gather {
        /// Whether a negative index counts from the end.
        wrap: bool,
    },
    /// `data` after `data[i, j, ..] = updates`, for inputs `data, updates, i, j, ..`, in the
    /// row-major order of the indices. `updates` has the shape that a gather would give.
    Scatter {
        wrap: bool,
        /// How an update meets the value in its place. `None` replaces it.
        combine: Option<Reduction>,
    },

    /// Reduces neighbouring axes, which stay with size 1.
    Reduce {
        reduction: Reduction,
        axes: Range<usize>,
    },
    /// The first position of the extreme along an axis, which stays with size 1. NaN wins.
    ArgReduce {
        largest: bool,
        axis: usize,
    },
    Cumulative {
        reduction: Reduction,
        axis: usize,
    },
    /// The positions that sort the last axis, stably. NaN is the largest value.
    ArgSort {
        descending: bool,
    },

    /// `[.., M, K]` times `[K, N]`, or times `[.., K, N]` with the same leading axes. `F32` may be
    /// multiplied by a `[K, N]` of `F16` or `BF16`.
    MatMul(Epilogue),
    /// Correlates `[N, H, W, C]` with a filter `[O, KH, KW, C / groups]`, giving `[N, H', W', O]`.
    Conv {
        window: Window,
        groups: usize,
        epilogue: Epilogue,
    },
    /// [`Op::MatMul`] by the transpose of [`Op::Dequantize`], for inputs `x, data, scales`.
    QMatMul {
        activations: Activations,
        format: WeightFormat,
        epilogue: Epilogue,
    },
    /// [`Op::Conv`] for inputs `x, filter, scales`, with an `I8` filter and scales `[O, 1]`.
    QConv {
        activations: Activations,
        window: Window,
        groups: usize,
        epilogue: Epilogue,
    },
    /// Pools `[N, H, W, C]`. Taps in the padding are left out.
    Pool {
        kind: PoolKind,
        window: Window,
    },

    /// Over the last axis.
    Softmax {
        log: bool,
    },
    Norm(Norm),
    Attention(Attention),
    /// [`Op::Attention`] of each row's token over its conversation, up to and with itself.
    ///
    /// The inputs are `F32` Q, K and V with one token for each of `B` rows, and `I64` `[B, 2]`: the
    /// number of the conversation's first page, and the token's position. K and V are first written
    /// to the pages, for all rows. A page holds [`PAGE_TOKENS`] tokens. From `offset` times that many
    /// floats on, it has each group's keys `[D, PAGE_TOKENS]` and then its values `[PAGE_TOKENS, E]`.
    ///
    /// Pages are no tensors, so the reference evaluator runs the graph that this was made from.
    CachedAttention {
        scale: Scalar,
        offset: usize,
    },
    /// A token `I64` `[B]` from `F32` logits `[B, V]`, or -1 if they have a NaN or no finite peak.
    ///
    /// The second input is `F64` `[B, 4]`: the temperature, top-k, top-p and a number in `[0, 1)`. That
    /// number picks among the kept tokens in their own order, each as wide as its probability.
    Sample,

    /// `F32` `[N, K]` from stored rows and scales `[N, G]`, each of which serves `K / G` neighbours.
    Dequantize(WeightFormat),
    /// Rounds each row of `F32` to 256 even steps that span it and zero. A row is the axes from `axis` on.
    QuantizeDynamic {
        axis: usize,
    },
    /// The unscaled discrete Fourier transform of `[.., N, 2]`: real and imaginary parts.
    Fft {
        inverse: bool,
    },
}

impl Op {
    /// Whether the result is its input's elements at other strides, and so costs nothing.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Self::Reshape | Self::Permute(_) | Self::Broadcast | Self::Slice { .. }
        )
    }

    pub fn epilogue(&self) -> Option<Epilogue> {
        self.clone().epilogue_mut().copied()
    }

    pub fn epilogue_mut(&mut self) -> Option<&mut Epilogue> {
        match self {
            Self::MatMul(epilogue)
            | Self::Conv { epilogue, .. }
            | Self::QMatMul { epilogue, .. }
            | Self::QConv { epilogue, .. } => Some(epilogue),
            _ => None,
        }
    }
}

/// A tensor in a graph. Small ones are equal by content, and large ones by address.
#[derive(Clone, Debug)]
pub struct Constant(pub Tensor);

impl Constant {
    fn identity(&self) -> impl Eq + Hash + '_ {
        let bytes = self.0.bytes();
        let data = if bytes.len() <= 64 {
            Ok(&bytes[..])
        } else {
            Err(bytes.as_ptr())
        };
        (self.0.dtype(), self.0.shape(), data)
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

/// For `Bool`, `Max` is "any" and `Min` is "all".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Product,
    Min,
    Max,
}

impl Reduction {
    pub fn operator(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Product => BinaryOp::Mul,
            Self::Min => BinaryOp::Min,
            Self::Max => BinaryOp::Max,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolKind {
    Max,
    Sum,
    /// Where the maximum is, as `row * W + column` in `I64`: the first one, or the last NaN.
    ArgMax,
}

/// A sliding window. Each pair is height, then width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub pad_before: [usize; 2],
    pub pad_after: [usize; 2],
    /// Keeps a last window that overhangs the padding, if it starts before `pad_after` does.
    pub ceil_mode: bool,
}

impl Window {
    /// Stride 1, with no padding.
    pub fn new(kernel: [usize; 2]) -> Self {
        Self {
            kernel,
            stride: [1, 1],
            dilation: [1, 1],
            pad_before: [0, 0],
            pad_after: [0, 0],
            ceil_mode: false,
        }
    }

    /// Whether each place of the window is sure to have a tap inside the input.
    pub fn always_meets_input(&self) -> bool {
        let padding = |axis: usize| self.pad_before[axis].max(self.pad_after[axis]);
        (0..2).all(|axis| self.dilation[axis] == 1 && padding(axis) < self.kernel[axis])
    }
}

/// `activation(x * scale + bias + residual)` on a contraction's result.
///
/// The operands that are present follow the contraction's own, in this order. Scale and bias
/// are vectors along the last axis, and the residual has the result's shape.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    pub scale: bool,
    pub bias: bool,
    pub residual: bool,
    pub activation: Option<Activation>,
    /// Makes the result `I8`, last of all. Only a quantized contraction has one, and none has a scale.
    pub quantizer: Option<Quantizer>,
}

impl Epilogue {
    /// Picks the scale, the bias and the residual from all of a node's inputs.
    pub fn operands<'a, T>(&self, inputs: &'a [T]) -> [Option<&'a T>; 3] {
        let own = inputs.len().saturating_sub(self.operand_count());
        optional(&inputs[own..], [self.scale, self.bias, self.residual])
    }

    pub fn operand_count(&self) -> usize {
        usize::from(self.scale) + usize::from(self.bias) + usize::from(self.residual)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Clamp(Scalar, Scalar),
    Unary(UnaryOp),
}

/// `x / sqrt(mean(x²) + epsilon) * weight + bias` over the last axis. Weight and bias are vectors,
/// and follow the input if they are present.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Norm {
    /// Subtracts the mean first: layer norm, and not RMS norm.
    pub centered: bool,
    pub epsilon: Scalar,
    pub weight: bool,
    pub bias: bool,
}

impl Norm {
    /// Picks the weight and the bias from all of a node's inputs.
    pub fn operands<'a, T>(&self, inputs: &'a [T]) -> [Option<&'a T>; 2] {
        optional(&inputs[1..], [self.weight, self.bias])
    }
}

/// `softmax(scale * Q Kᵀ + mask) V` for each head.
///
/// Q is `[B, Lq, H, D]`, K is `[B, Lk, G, D]`, V is `[B, Lk, G, E]` and the result is
/// `[B, Lq, H, E]`, where each `H / G` neighbouring heads share keys and values. A fourth input is
/// the mask, `[B, H, Lq, Lk]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub scale: Scalar,
    /// Query `i` sees the keys up to `i`.
    pub causal: bool,
    /// A query whose scores are all minus infinity gives zeros, and not NaN.
    pub zero_masked_rows: bool,
    /// A mask entry other than zero takes the score's place, even that of a NaN, and is not added.
    pub mask_replaces: bool,
}

fn optional<T, const N: usize>(inputs: &[T], present: [bool; N]) -> [Option<&T>; N] {
    let mut inputs = inputs.iter();
    present.map(|present| present.then(|| inputs.next()).flatten())
}
