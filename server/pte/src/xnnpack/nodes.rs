//! One lowering a node, on real values. Images are `[N, H, W, C]`, as in the graph.

use pteron_aten::fragments;
use pteron_graph::{
    BinaryOp, Builder, Condition, Dim, Error, PoolKind, Result, UnaryOp, Value, Window,
};

use crate::format::xnnpack::{Attributes, Node};

const TRANSPOSE_WEIGHTS: u32 = 0x01;
const ALIGN_CORNERS: u32 = 0x08;
const KEEP_DIMS: u32 = 0x40;

#[derive(Clone, Copy)]
pub(crate) enum Lowering {
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// A function of the node and its inputs, and the flags that the function knows.
    With(fn(&mut Builder, &Node, &[Value]) -> Result<Value>, u32),
    /// A function that only moves elements, whatever their type.
    Moves(fn(&mut Builder, &Node, &[Value]) -> Result<Value>),
    /// A function whose second result is a tensor of indices.
    WithIndices(fn(&mut Builder, &Node, &[Value]) -> Result<[Value; 2]>),
}

use Lowering::{Binary, Moves, Unary, With, WithIndices};

#[rustfmt::skip]
const NODES: &[(&str, Lowering)] = &[
    ("xnn::XNNAbs", Unary(UnaryOp::Abs)),
    ("xnn::XNNAdd", Binary(BinaryOp::Add)),
    ("xnn::XNNApproxGelu", Unary(UnaryOp::GeluTanh)),
    ("xnn::XNNArgMaxPooling2d", WithIndices(arg_max_pool)),
    ("xnn::XNNAvgPooling2d", With(average_pool, KEEP_DIMS)),
    ("xnn::XNNBatchMatrixMultiply", With(batch_matmul, TRANSPOSE_WEIGHTS)),
    ("xnn::XNNCeiling", Unary(UnaryOp::Ceil)),
    ("xnn::XNNClamp", With(identity, 0)),
    ("xnn::XNNConcatenate2", Moves(concatenate)),
    ("xnn::XNNConcatenate3", Moves(concatenate)),
    ("xnn::XNNConcatenate4", Moves(concatenate)),
    ("xnn::XNNConcatenate5", Moves(concatenate)),
    ("xnn::XNNConv2d", With(conv, 0)),
    ("xnn::XNNConvTranspose2d", With(transposed_conv, 0)),
    ("xnn::XNNConvert", With(identity, 0)),
    ("xnn::XNNCopy", Moves(identity)),
    ("xnn::XNNCos", Unary(UnaryOp::Cos)),
    ("xnn::XNNDepthwiseConv2d", With(depthwise_conv, 0)),
    ("xnn::XNNDiv", Binary(BinaryOp::Div)),
    ("xnn::XNNELU", With(elu, 0)),
    ("xnn::XNNExp", Unary(UnaryOp::Exp)),
    ("xnn::XNNFloor", Unary(UnaryOp::Floor)),
    ("xnn::XNNFullyConnected", With(fully_connected, TRANSPOSE_WEIGHTS)),
    ("xnn::XNNGelu", Unary(UnaryOp::Gelu)),
    ("xnn::XNNGlobalAvgPooling2d", With(global_average_pool, KEEP_DIMS)),
    ("xnn::XNNHardswish", Unary(UnaryOp::HardSwish)),
    ("xnn::XNNLeakyReLU", With(leaky_relu, 0)),
    ("xnn::XNNLog", Unary(UnaryOp::Log)),
    ("xnn::XNNMaxPooling2d", With(max_pool, KEEP_DIMS)),
    ("xnn::XNNMaximum", Binary(BinaryOp::Max)),
    ("xnn::XNNMinimum", Binary(BinaryOp::Min)),
    ("xnn::XNNMultiply", Binary(BinaryOp::Mul)),
    ("xnn::XNNNegate", Unary(UnaryOp::Neg)),
    ("xnn::XNNPReLU", With(prelu, 0)),
    ("xnn::XNNReciprocalSquareRoot", With(rsqrt, 0)),
    ("xnn::XNNScaledDotProductAttention", With(attention, 0)),
    ("xnn::XNNSigmoid", Unary(UnaryOp::Sigmoid)),
    ("xnn::XNNSin", Unary(UnaryOp::Sin)),
    ("xnn::XNNSoftmax", With(softmax, 0)),
    ("xnn::XNNSquare", With(square, 0)),
    ("xnn::XNNSquareRoot", Unary(UnaryOp::Sqrt)),
    ("xnn::XNNStaticConstantPad", With(pad, 0)),
    ("xnn::XNNStaticReshape", Moves(reshape)),
    ("xnn::XNNStaticResizeBilinear2D", With(resize, ALIGN_CORNERS)),
    ("xnn::XNNStaticSlice", Moves(slice)),
    ("xnn::XNNStaticTranspose", Moves(transpose)),
    ("xnn::XNNSubtract", Binary(BinaryOp::Sub)),
    ("xnn::XNNTanh", Unary(UnaryOp::Tanh)),
];

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    NODES.iter().map(|&(name, _)| name)
}

pub(crate) fn find(name: &str) -> Option<Lowering> {
    let entry = NODES.iter().find(|&&(known, _)| known == name);
    entry.map(|&(_, lowering)| lowering)
}

impl Lowering {
    /// The flags that a node may have.
    pub(super) fn flags(self) -> u32 {
        match self {
            With(_, flags) => flags,
            Unary(_) | Binary(_) | Moves(_) | WithIndices(_) => 0,
        }
    }
}

/// The attributes that the reader gives to the node's kind.
macro_rules! attributes {
    ($node:expr, $pattern:pat) => {
        let $pattern = &$node.attributes else {
            return Err(Error::internal("the node was read with the wrong layout"));
        };
    };
}

/// The clamp or the conversion is the one that every node ends with.
fn identity(_: &mut Builder, _: &Node, x: &[Value]) -> Result<Value> {
    Ok(x[0])
}

fn square(g: &mut Builder, _: &Node, x: &[Value]) -> Result<Value> {
    g.mul(x[0], x[0])
}

fn rsqrt(g: &mut Builder, _: &Node, x: &[Value]) -> Result<Value> {
    fragments::rsqrt(g, x[0])
}

fn elu(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(node, &Attributes::Factor(alpha));
    fragments::elu(g, x[0], alpha.into())
}

fn leaky_relu(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(node, &Attributes::Factor(slope));
    fragments::leaky_relu(g, x[0], f64::from(slope).into())
}

fn prelu(g: &mut Builder, _: &Node, x: &[Value]) -> Result<Value> {
    fragments::leaky_relu(g, x[0], x[1].into())
}

fn softmax(g: &mut Builder, _: &Node, x: &[Value]) -> Result<Value> {
    g.softmax(x[0], g.rank(x[0]).saturating_sub(1))
}

/// The weight is `[outputs, inputs]`, unless it is flagged as transposed.
fn fully_connected(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    let weight = match node.flags & TRANSPOSE_WEIGHTS {
        0 => x[1],
        _ => g.transpose(x[1], 0, 1)?,
    };
    fragments::linear(g, x[0], weight, x.get(2).copied())
}

fn batch_matmul(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    let last = g.rank(x[1]).max(2) - 1;
    let right = match node.flags & TRANSPOSE_WEIGHTS {
        0 => x[1],
        _ => g.transpose(x[1], last - 1, last)?,
    };
    g.matmul(x[0], right)
}

/// `softmax((q * scale) @ kᵀ + mask) @ v`, with a scale for each channel
fn attention(g: &mut Builder, _: &Node, x: &[Value]) -> Result<Value> {
    let [q, k, v, scale, mask] = [x[0], x[1], x[2], x[3], x[4]];
    let last = g.rank(q).max(2) - 1;
    for x in [k, v] {
        let need = "the keys and values must have the rank of the queries";
        g.require(Condition::eq(g.rank(x), last + 1), need)?;
    }

    let (q, k) = (g.mul(q, scale)?, g.transpose(k, last - 1, last)?);
    let scores = g.matmul(q, k)?;
    let scores = g.add(scores, mask)?;
    let weights = g.softmax(scores, last)?;
    g.matmul(weights, v)
}

fn window(node: &Node) -> Result<Window> {
    attributes!(node, Attributes::Window(window));
    Ok(Window {
        kernel: window.kernel,
        stride: window.stride,
        dilation: window.dilation,
        pad_before: window.before,
        pad_after: window.after,
        ceil_mode: false,
    })
}

fn conv(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(node, Attributes::Window(geometry));
    let mut window = window(node)?;
    let is_column = [g.dims::<4>(x[0], "the input")?, g.dims(x[1], "the filter")?]
        .iter()
        .all(|shape| shape[2].is_one());

    // A 1-d convolution arrives as one column, and kernels work along rows.
    let y = if is_column && [window.pad_before[1], window.pad_after[1]] == [0, 0] {
        window.kernel.reverse();
        window.stride.reverse();
        window.dilation.reverse();
        window.pad_before.reverse();
        window.pad_after.reverse();
        let (row, filter) = (turned(g, x[0])?, turned(g, x[1])?);
        let y = g.conv(row, filter, window, geometry.groups)?;
        turned(g, y)?
    } else {
        g.conv(x[0], x[1], window, geometry.groups)?
    };
    fragments::with_bias(g, y, x.get(2).copied())
}

/// An image of one column as one row, or the reverse.
fn turned(g: &mut Builder, x: Value) -> Result<Value> {
    let mut shape = g.shape(x);
    shape.swap(1, 2);
    g.reshape_unchecked(x, &shape)
}

/// The filter is `[1, KH, KW, O]`.
fn depthwise_conv(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    let mut x = x.to_vec();
    x[1] = g.transpose(x[1], 0, 3)?;
    conv(g, node, &x)
}

fn transposed_conv(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(node, Attributes::Window(geometry));
    let (extra, groups) = (geometry.adjustment, geometry.groups);
    fragments::transposed_conv(
        g,
        x[0],
        x[1],
        x.get(2).copied(),
        window(node)?,
        extra,
        groups,
    )
}

fn max_pool(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    g.pool(PoolKind::Max, x[0], window(node)?)
}

/// The maximum of each tile, and its position in the tile. Exporters use one column or one row.
fn arg_max_pool(g: &mut Builder, node: &Node, x: &[Value]) -> Result<[Value; 2]> {
    let Window {
        kernel,
        pad_before,
        pad_after,
        ..
    } = window(node)?;
    if !kernel.contains(&1) || [pad_before, pad_after] != [[0; 2]; 2] {
        return Err(Error::unsupported(
            "only a row or a column without padding is supported",
        ));
    }
    let window = Window {
        stride: kernel,
        ..Window::new(kernel)
    };
    let (y, places) = (
        g.pool(PoolKind::Max, x[0], window)?,
        g.pool(PoolKind::ArgMax, x[0], window)?,
    );

    let row_or_column = if kernel[1] == 1 {
        BinaryOp::Div
    } else {
        BinaryOp::Mod
    };
    let positions = g.binary(row_or_column, places, g.dim(x[0], 2)?)?;
    let length = Dim::from(kernel[0].max(kernel[1]));
    Ok([y, g.binary(BinaryOp::Mod, positions, length)?])
}

/// It has no dilation, and the file says 0.
fn average_pool(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    let window = Window {
        dilation: [1, 1],
        ..window(node)?
    };
    fragments::mean_of_taps(g, x[0], window)
}

fn global_average_pool(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    g.dims::<4>(x[0], "the input")?;
    let y = g.mean(x[0], &[1, 2])?;
    g.squeeze(
        y,
        if node.flags & KEEP_DIMS == 0 {
            &[1, 2]
        } else {
            &[]
        },
    )
}

fn resize(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(node, Attributes::Sizes(sizes));
    g.dims::<4>(x[0], "the input")?;
    let align_corners = node.flags & ALIGN_CORNERS != 0;
    let wide = fragments::resize_linear(g, x[0], 2, sizes[1].into(), align_corners)?;
    fragments::resize_linear(g, wide, 1, sizes[0].into(), align_corners)
}

fn transpose(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(node, Attributes::Sizes(order));
    g.permute(x[0], order)
}

/// A size of 0 is inferred.
fn reshape(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(node, Attributes::Sizes(sizes));
    let size = |&size: &usize| if size == 0 { Dim::new(-1) } else { size.into() };
    fragments::view(g, x[0], sizes.iter().map(size).collect())
}

fn concatenate(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(node, &Attributes::Axis(axis));
    g.concat(x, axis)
}

fn require_each_axis(g: &mut Builder, x: Value, lists: [&[usize]; 2]) -> Result<()> {
    let need = "the input must have the rank that it had at export";
    (lists.iter()).try_for_each(|list| g.require(Condition::eq(g.rank(x), list.len()), need))
}

fn pad(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(
        node,
        Attributes::Pad {
            before,
            after,
            value
        }
    );
    require_each_axis(g, x[0], [before, after])?;
    (0..before.len()).try_fold(x[0], |y, axis| {
        let widths = [before[axis].into(), after[axis].into()];
        g.pad(y, axis, widths, f64::from(*value))
    })
}

fn slice(g: &mut Builder, node: &Node, x: &[Value]) -> Result<Value> {
    attributes!(node, Attributes::Slice { offsets, sizes });
    require_each_axis(g, x[0], [offsets, sizes])?;
    (0..sizes.len()).try_fold(x[0], |y, axis| {
        g.slice(y, axis, offsets[axis], sizes[axis], 1)
    })
}
