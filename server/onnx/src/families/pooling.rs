//! Pooling over the spatial axes of `[N, C, ..]`.

use pteron_aten::fragments::{
    Slide, flatten, mean_of_taps, over_reals, padded_tap_counts, with_trailing,
};
use pteron_graph::{
    BinaryOp, Builder, Condition, Error, PoolKind, Reduction, Result, UnaryOp, Value, Window,
};

use super::convolution::{given_slides, reach, slides};
use super::family;
use crate::call::Call;

family! {
    "AveragePool" => average,
    "GlobalAveragePool" => global_average,
    "GlobalLpPool" => global_norm,
    "GlobalMaxPool" => global_max,
    "LpPool" => norm,
    "MaxPool" => max,
    "MaxUnpool" => unpool,
}

/// A window for each two spatial axes, from the last. An axis that is left over is a width.
fn windows(g: &mut Builder, call: &Call, x: Value) -> Result<Vec<Window>> {
    let (kernel, ceil_mode): (Vec<usize>, _) =
        (call.required("kernel_shape")?, call.flag("ceil_mode")?);
    let still = Slide {
        stride: 1,
        dilation: 1,
        padding: [0, 0],
    };
    let axes: Vec<_> = slides(g, call, x, &kernel)?
        .into_iter()
        .zip(kernel)
        .collect();
    let window = |axes: &[(Slide, usize)]| {
        let pair = [
            if axes.len() == 2 { axes[0] } else { (still, 1) },
            axes[axes.len() - 1],
        ];
        Window {
            kernel: pair.map(|(_, taps)| taps),
            stride: pair.map(|(slide, _)| slide.stride),
            dilation: pair.map(|(slide, _)| slide.dilation),
            pad_before: pair.map(|(slide, _)| slide.padding[0]),
            pad_after: pair.map(|(slide, _)| slide.padding[1]),
            ceil_mode,
        }
    };
    Ok(axes.rchunks(2).map(window).collect())
}

/// Applies a pooling of `[N, H, W, C]` to two axes at a time. Sums, means and maxima all split so.
fn pool(
    g: &mut Builder,
    call: &Call,
    x: Value,
    pooling: impl Fn(&mut Builder, Value, Window) -> Result<Value>,
) -> Result<Value> {
    let (windows, last) = (windows(g, call, x)?, g.rank(x).saturating_sub(1));
    let mut y = g.move_axis(x, 1, last)?;
    for (done, window) in windows.into_iter().enumerate() {
        let (mut shape, end) = (g.shape(y), last - 2 * done);
        let start = (end - 2).max(1);
        let (outer, inner) = (g.count(&shape[..start])?, g.count(&shape[end..])?);
        let height = g.count(&shape[start..end - 1])?;
        let images = g.reshape_unchecked(y, &[outer, height, shape[end - 1].clone(), inner])?;
        let pooled = pooling(g, images, window)?;
        shape[start..end].clone_from_slice(&g.shape(pooled)[3 - (end - start)..3]);
        y = g.reshape_unchecked(pooled, &shape)?;
    }
    g.move_axis(y, last, 1)
}

fn average(g: &mut Builder, call: &Call) -> Result<Value> {
    average_of(g, call, call.input(0)?)
}

pub(super) fn average_of(g: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let counts_padding = call.flag("count_include_pad")?;
    over_reals(g, x, |g, x| {
        pool(g, call, x, |g, x, window| {
            if !counts_padding {
                return mean_of_taps(g, x, window);
            }
            let sums = g.pool(PoolKind::Sum, x, window)?;
            let counts = padded_tap_counts(g, x, sums, window)?;
            g.div(sums, counts)
        })
    })
}

/// `total(|x|^p)^(1/p)`
fn p_norm(
    g: &mut Builder,
    call: &Call,
    total: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let p = call.int("p", 2)? as f64;
    over_reals(g, call.input(0)?, |g, x| {
        let magnitudes = g.unary(UnaryOp::Abs, x)?;
        let powers = g.binary(BinaryOp::Pow, magnitudes, p)?;
        let sums = total(g, powers)?;
        g.binary(BinaryOp::Pow, sums, p.recip())
    })
}

fn norm(g: &mut Builder, call: &Call) -> Result<Value> {
    p_norm(g, call, |g, x| {
        pool(g, call, x, |g, x, window| g.pool(PoolKind::Sum, x, window))
    })
}

pub(super) fn spatial(g: &Builder, x: Value) -> Vec<usize> {
    (2..g.rank(x)).collect()
}

fn global_norm(g: &mut Builder, call: &Call) -> Result<Value> {
    p_norm(g, call, |g, x| g.reduce(Reduction::Sum, x, &spatial(g, x)))
}

fn global_average(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    g.mean(x, &spatial(g, x))
}

fn global_max(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    g.reduce(Reduction::Max, x, &spatial(g, x))
}

/// The maxima, and their positions in the whole of the input.
fn max(g: &mut Builder, call: &Call) -> Result<[Option<Value>; 2]> {
    let (x, by_columns) = (call.input(0)?, call.flag("storage_order")?);
    let mut pooled = |kind| pool(g, call, x, |g, x, window| g.pool(kind, x, window));
    let y = pooled(PoolKind::Max)?;
    if !call.wants(1) {
        return Ok([Some(y), None]);
    }
    let (mut within, shape) = (pooled(PoolKind::ArgMax)?, g.shape(x));
    match &shape[2..] {
        [height, width] if by_columns => {
            let row = g.binary(BinaryOp::Div, within, width)?;
            let column = g.binary(BinaryOp::Rem, within, width)?;
            let column_start = g.mul(column, height)?;
            within = g.add(column_start, row)?;
        }
        [_] | [_, _] => {}
        _ => {
            return Err(Error::unsupported(
                "indices are supported for one or two spatial axes",
            ));
        }
    }
    let planes = g.iota(&shape[0] * &shape[1])?;
    let planes = g.reshape_unchecked(planes, &shape[..2])?;
    let planes = with_trailing(g, planes, shape.len() - 2)?;
    let plane_starts = g.mul(planes, g.count(&shape[2..])?)?;
    Ok([Some(y), Some(g.add(plane_starts, within)?)])
}

fn unpool(g: &mut Builder, call: &Call) -> Result<Value> {
    let ([x, indices], kernel): (_, Vec<usize>) = (call.inputs()?, call.required("kernel_shape")?);
    let mut shape = g.shape(x);
    let need = "the kernel must have the input's spatial axes";
    g.require(Condition::eq(shape.len(), kernel.len() + 2), need)?;
    let slides = given_slides(call, kernel.len())?;
    for ((size, slide), taps) in shape[2..].iter_mut().zip(slides).zip(kernel) {
        *size =
            (&*size - 1) * slide.stride + reach(taps, &slide) - slide.padding[0] - slide.padding[1];
    }
    let shape = call.sizes(g, 2, "output_shape")?.unwrap_or(shape);

    let zeros = g.full(g.dtype(x), &[g.count(&shape)?], 0)?;
    let (indices, updates) = (flatten(g, indices)?, flatten(g, x)?);
    let y = g.scatter(zeros, &[indices], updates, None, false)?;
    g.reshape(y, &shape)
}
