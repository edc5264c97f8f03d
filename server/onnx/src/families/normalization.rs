//! Normalization.

use pteron_aten::fragments::{
    moments, normalize, over_reals, per_channel, rsqrt, standardize, widen, with_trailing,
};
use pteron_graph::{BinaryOp, Builder, Condition, Dim, PoolKind, Result, UnaryOp, Value, Window};
use pteron_tensor::DType;

use super::family;
use super::reduction::{euclidean_norm, sum_of_magnitudes};
use crate::call::{Call, axes_among};

family! {
    "BatchNormalization" => batch,
    "GroupNormalization" => group,
    "InstanceNormalization" => instance,
    "LRN" => local_response,
    "LayerNormalization" => layer,
    "LpNormalization" => unit_length,
    "MeanVarianceNormalization" => mean_variance,
    "RMSNormalization" => root_mean_square,
    "SimplifiedLayerNormalization" => root_mean_square,
}

/// Statistics are always kept in `F32` or better.
fn epsilon(call: &Call) -> Result<f64> {
    call.ignore(&["stash_type"]);
    call.float("epsilon", 1e-5)
}

/// In training mode it uses the batch's own statistics, and also gives the running ones.
fn batch(g: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    call.only("spatial", 1)?;
    let ([x, weight, bias, mean, variance], momentum) =
        (call.inputs()?, call.float("momentum", 0.9)?);
    let (affine, epsilon) = ([Some(weight), Some(bias)], epsilon(call)?);
    if !call.flag("training_mode")? {
        return Ok(vec![standardize(g, x, affine, [mean, variance], epsilon)?]);
    }

    let (wide, others) = (
        widen(g, x)?,
        Vec::from_iter((0..g.rank(x)).filter(|&axis| axis != 1)),
    );
    let [own_variance, own_mean] = moments(g, wide, &others, 0.0)?;
    let own = [
        g.squeeze(own_mean, &others)?,
        g.squeeze(own_variance, &others)?,
    ];
    let mut results = vec![standardize(g, x, affine, own, epsilon)?];
    for (old, new) in [mean, variance].into_iter().zip(own) {
        let (kept, added) = (g.mul(old, momentum)?, g.mul(new, 1.0 - momentum)?);
        let running = g.add(kept, added)?;
        results.push(g.cast(running, g.dtype(old))?);
    }
    Ok(results)
}

fn group(g: &mut Builder, call: &Call) -> Result<Value> {
    let ([x, weight, bias], groups) = (call.inputs()?, call.required::<usize>("num_groups")?);
    g.require(Condition::ge(groups, 1), "there must be a group")?;
    let (depth, shape) = (g.dim(x, 1)?.floor_div(groups), g.shape(x));
    let grouped = g.reshape(
        x,
        &[
            shape[0].clone(),
            groups.into(),
            depth,
            g.count(&shape[2..])?,
        ],
    )?;
    let [mut y, ..] = normalize(g, grouped, 2, epsilon(call)?, [None, None])?;

    // Before opset 21, the weight and the bias were those of a whole group.
    if call.version() >= 21 {
        y = g.reshape_unchecked(y, &shape)?;
    }
    let y = per_channel(g, y, Some(weight), Some(bias))?;
    let y = g.reshape_unchecked(y, &shape)?;
    g.cast(y, g.dtype(x))
}

fn instance(g: &mut Builder, call: &Call) -> Result<Value> {
    let [x, weight, bias] = call.inputs()?;
    g.dim(x, 1)?;
    let [y, ..] = normalize(g, x, 2, epsilon(call)?, [None, None])?;
    let y = per_channel(g, y, Some(weight), Some(bias))?;
    g.cast(y, g.dtype(x))
}

/// `y * weight + bias` in the type of `x`. The compiler takes vectors into the norm.
pub(super) fn rescaled(
    g: &mut Builder,
    [x, y]: [Value; 2],
    weight: Value,
    bias: Option<Value>,
) -> Result<Value> {
    let mut y = y;
    for (op, operand) in [(BinaryOp::Mul, Some(weight)), (BinaryOp::Add, bias)] {
        if let Some(operand) = operand {
            let operand = g.full(g.dtype(y), &g.shape(y), operand)?;
            y = g.binary(op, y, operand)?;
        }
    }
    g.cast(y, g.dtype(x))
}

fn layer(g: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [x, weight] = call.inputs()?;
    let axis = call.axis(g, x, -1)?;
    let [y, mean, inverse] = normalize(g, x, axis, epsilon(call)?, [None, None])?;
    let mut results = vec![rescaled(g, [x, y], weight, call.optional(2)?)?];
    for statistic in [mean, inverse] {
        let statistic = with_trailing(g, statistic, g.rank(x) - axis)?;
        results.push(g.cast(statistic, call.or("stash_type", DType::F32)?)?);
    }
    Ok(results)
}

/// The mean over the axes from `axis` on, and what a norm over them multiplies by. Both are `F32`.
pub(super) fn statistics(
    g: &mut Builder,
    x: Value,
    axis: usize,
    centered: bool,
    epsilon: f64,
) -> Result<[Value; 2]> {
    let (x, axes) = (g.cast(x, DType::F32)?, Vec::from_iter(axis..g.rank(x)));
    let mean = g.mean(x, &axes)?;
    let x = if centered { g.sub(x, mean)? } else { x };
    let squares = g.mul(x, x)?;
    let spread = g.mean(squares, &axes)?;
    let spread = g.add(spread, epsilon)?;
    Ok([mean, rsqrt(g, spread)?])
}

fn root_mean_square(g: &mut Builder, call: &Call) -> Result<[Option<Value>; 2]> {
    let [x, weight] = call.inputs()?;
    let (axis, shape, wide) = (call.axis(g, x, -1)?, g.shape(x), widen(g, x)?);
    let rows = g.reshape_unchecked(
        wide,
        &[&shape[..axis], &[g.count(&shape[axis..])?]].concat(),
    )?;
    let y = g.norm(rows, false, epsilon(call)?, [None, None])?;
    let y = g.reshape_unchecked(y, &shape)?;
    let inverse = match call.wants(1) {
        true => Some(statistics(g, x, axis, false, epsilon(call)?)?[1]),
        false => None,
    };
    Ok([Some(rescaled(g, [weight, y], weight, None)?), inverse])
}

/// `x / (bias + alpha * mean(x²))^beta`, with the mean over `size` neighbouring channels
fn local_response(g: &mut Builder, call: &Call) -> Result<Value> {
    let size: usize = call.required("size")?;
    let window = Window {
        pad_before: [size.saturating_sub(1) / 2, 0],
        pad_after: [size / 2, 0],
        ..Window::new([size, 1])
    };
    over_reals(g, call.input(0)?, |g, x| {
        let (channels, shape, squares) = (g.dim(x, 1)?, g.shape(x), g.mul(x, x)?);
        let column = [shape[0].clone(), channels, Dim::ONE, g.count(&shape[2..])?];
        let squares = g.reshape_unchecked(squares, &column)?;
        let sums = g.pool(PoolKind::Sum, squares, window)?;
        let sums = g.reshape_unchecked(sums, &shape)?;
        let energy = g.mul(sums, call.float("alpha", 1e-4)? / size as f64)?;
        let energy = g.add(energy, call.float("bias", 1.0)?)?;
        let divisor = g.binary(BinaryOp::Pow, energy, call.float("beta", 0.75)?)?;
        g.div(x, divisor)
    })
}

/// A line of zeros stays zeros.
fn unit_length(g: &mut Builder, call: &Call) -> Result<Value> {
    over_reals(g, call.input(0)?, |g, x| {
        let axes = [call.axis(g, x, -1)?];
        let length = match call.int("p", 2)? {
            1 => sum_of_magnitudes(g, x, &axes)?,
            _ => call
                .only("p", 2)
                .and_then(|()| euclidean_norm(g, x, &axes))?,
        };
        let y = g.div(x, length)?;
        g.select(length, y, 0.0)
    })
}

/// `(x - mean) / (deviation + epsilon)`
fn mean_variance(g: &mut Builder, call: &Call) -> Result<Value> {
    over_reals(g, call.input(0)?, |g, x| {
        let axes = match call.or::<&[i64]>("axes", &[0, 2, 3])? {
            [] => (0..g.rank(x)).collect(),
            axes => axes_among(g.rank(x), axes)?,
        };
        let [variance, mean] = moments(g, x, &axes, 0.0)?;
        let (centered, deviation) = (g.sub(x, mean)?, g.unary(UnaryOp::Sqrt, variance)?);
        let divisor = g.add(deviation, call.float("epsilon", 1e-9)?)?;
        g.div(centered, divisor)
    })
}
