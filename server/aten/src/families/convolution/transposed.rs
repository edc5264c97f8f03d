//! Transposed convolution, with no product by an inserted zero.
//!
//! Along an axis of stride `s`, output `i * s + p` sums `x[i - t] * filter[t * s + p]` over `t`. So
//! each phase `p` is a plain convolution of its own. Phases with the same number of taps run as one,
//! with more output channels, and their results are then interleaved.

use std::ops::Range;

use pteron_graph::{BinaryOp, Builder, Condition, Dim, Error, Result, Value, Window};

use super::{Slide, correlate};

/// The largest size, stride, dilation or padding. No arithmetic here can overflow below it.
const MAX_STEP: usize = 1 << 24;

/// The transpose of a convolution over `[N, H, W, C]`, with a filter `[O, KH, KW, C / groups]`.
///
/// The window's padding is cut from the result, and `extra` is added at its far ends.
pub fn transposed_conv(
    g: &mut Builder,
    x: Value,
    filter: Value,
    window: Window,
    extra: [usize; 2],
    groups: usize,
) -> Result<Value> {
    g.dims::<4>(x, "a convolution's input")?;
    g.dims::<4>(filter, "a convolution's filter")?;
    let slides = [0, 1].map(|axis| Slide {
        stride: window.stride[axis],
        dilation: window.dilation[axis],
        padding: [window.pad_before[axis], window.pad_after[axis]],
    });
    correlate_transposed(g, x, filter, &slides, &extra, groups)
}

/// One spatial axis. Either its stride or its dilation is 1.
struct Axis {
    kernel: usize,
    stride: usize,
    dilation: usize,
    /// The `i` that the output spans: the first, how many, and how far the last is past the input.
    first: usize,
    rows: Dim,
    overhang: usize,
}

/// Neighbouring phases that have the same number of taps.
#[derive(Clone)]
struct Phases {
    range: Range<usize>,
    taps: usize,
}

impl Axis {
    fn phases(&self) -> impl Iterator<Item = Phases> {
        let (taps, longer) = (self.kernel / self.stride, self.kernel % self.stride);
        [(0..longer, taps + 1), (longer..self.stride, taps)]
            .into_iter()
            .filter(|(range, _)| !range.is_empty())
            .map(|(range, taps)| Phases { range, taps })
    }
}

pub(super) fn correlate_transposed(
    g: &mut Builder,
    mut x: Value,
    filter: Value,
    slides: &[Slide],
    extra: &[usize],
    groups: usize,
) -> Result<Value> {
    g.require(Condition::ge(groups, 1), "there must be a group")?;
    let need = "the groups must divide the output channels";
    g.require(Condition::eq(g.dim(filter, 0)?.modulo(groups), 0), need)?;

    let (mut axes, mut crops) = (Vec::new(), Vec::new());
    for (axis, (slide, &extra)) in (1..).zip(slides.iter().zip(extra)) {
        let Slide {
            mut stride,
            dilation,
            padding: [before, after],
        } = *slide;
        let kernel = g.dim(filter, axis)?;
        let kernel = g.pin(&kernel) as usize;
        let steps = [kernel, stride, dilation];
        if steps.contains(&0)
            || steps
                .iter()
                .chain(&[before, after, extra])
                .any(|&x| x > MAX_STEP)
        {
            return Err(Error::invalid(format!(
                "a filter's size, stride and dilation must be from 1 to {MAX_STEP}, and so must a \
                 padding that is not 0"
            )));
        }

        if stride > 1 && dilation > 1 {
            (x, stride) = (spread(g, x, axis, stride)?, 1);
        }
        let reach = (kernel - 1) * dilation + extra;
        let length = (g.dim(x, axis)? - 1) * stride + reach + 1 - before - after;
        g.require(
            Condition::ge(&length, 1),
            "the padding must leave an output",
        )?;

        axes.push(Axis {
            kernel,
            stride,
            dilation,
            first: before / stride,
            rows: (&length + before % stride).ceil_div(stride),
            overhang: reach.saturating_sub(after) / stride,
        });
        crops.push((before % stride, length));
    }

    let y = join_phases(g, [x, filter], &axes, &[], groups)?;
    let mut shape = vec![g.dim(x, 0)?];
    shape.extend(axes.iter().map(|axis| &axis.rows * axis.stride));
    shape.push(g.dim(filter, 0)?);
    let y = g.reshape_unchecked(y, &shape)?;
    (1..).zip(crops).try_fold(y, |y, (axis, (start, length))| {
        g.slice(y, axis, start, length, 1)
    })
}

/// Puts `stride - 1` zeros between neighbours.
fn spread(g: &mut Builder, x: Value, axis: usize, stride: usize) -> Result<Value> {
    let mut shape = g.shape(x);
    shape[axis] = &shape[axis] * stride;
    let x = g.unsqueeze(x, axis + 1)?;
    let x = g.pad(x, axis + 1, [Dim::ZERO, (stride - 1).into()], 0)?;
    let x = g.reshape_unchecked(x, &shape)?;
    g.slice(x, axis, 0, &shape[axis] - (stride - 1), 1)
}

/// `[N, rows, phases, .., groups, O / groups]`, with the `chosen` phases of the leading axes and all
/// phases of the others.
fn join_phases(
    g: &mut Builder,
    operands: [Value; 2],
    axes: &[Axis],
    chosen: &[Phases],
    groups: usize,
) -> Result<Value> {
    let Some(axis) = axes.get(chosen.len()) else {
        return convolve_phases(g, operands, axes, chosen, groups);
    };
    let part = |phases| join_phases(g, operands, axes, &[chosen, &[phases]].concat(), groups);
    let parts = axis.phases().map(part).collect::<Result<Vec<_>>>()?;
    g.concat(&parts, 2 + 2 * chosen.len())
}

fn convolve_phases(
    g: &mut Builder,
    [x, filter]: [Value; 2],
    axes: &[Axis],
    chosen: &[Phases],
    groups: usize,
) -> Result<Value> {
    let mut channels = vec![Dim::from(groups)];
    channels.extend(chosen.iter().map(|phases| Dim::from(phases.range.len())));
    channels.push(g.dim(filter, 0)?.floor_div(groups));
    let mut shape = vec![g.dim(x, 0)?];
    shape.extend(axes.iter().map(|axis| axis.rows.clone()));
    shape.extend_from_slice(&channels);

    let y = if chosen.iter().any(|phases| phases.taps == 0) {
        g.full(g.dtype(x).promote(g.dtype(filter)), &shape, 0)?
    } else {
        let reaches = axes
            .iter()
            .zip(chosen)
            .map(|(a, p)| (a, (p.taps - 1) * a.dilation));
        let slide = |(axis, reach): (&Axis, usize)| Slide {
            stride: 1,
            dilation: axis.dilation,
            padding: [reach.saturating_sub(axis.first), axis.overhang],
        };
        let slides: Vec<_> = reaches.clone().map(slide).collect();
        let filter = filter_of_phases(g, filter, axes, chosen, &channels)?;
        let mut y = correlate(g, x, filter, &slides, groups)?;
        for (position, (axis, reach)) in (1..).zip(reaches) {
            y = g.slice(y, position, axis.first.saturating_sub(reach), &axis.rows, 1)?;
        }
        g.reshape_unchecked(y, &shape)?
    };

    let count = axes.len();
    let interleaved = (1..=count).flat_map(|axis| [axis, count + 1 + axis]);
    let order = [0]
        .into_iter()
        .chain(interleaved)
        .chain([count + 1, 2 * count + 2]);
    g.permute(y, &order.collect::<Vec<_>>())
}

/// Each phase's taps, mirrored, as a filter whose output channels have the shape `channels`:
/// `[groups, phases, .., O / groups]`. It is one gather, so that it folds to a plain constant.
fn filter_of_phases(
    g: &mut Builder,
    filter: Value,
    axes: &[Axis],
    chosen: &[Phases],
    channels: &[Dim],
) -> Result<Value> {
    let mut shape = vec![g.count(channels)?];
    shape.extend(chosen.iter().map(|phases| Dim::from(phases.taps)));

    let mut rest = g.positions(&shape, 0)?;
    let mut digits = Vec::new();
    for size in channels.iter().rev() {
        digits.push(g.binary(BinaryOp::Mod, rest, size)?);
        rest = g.binary(BinaryOp::Div, rest, size)?;
    }
    digits.reverse();

    let last = channels.len() - 1;
    let group_start = g.mul(digits[0], &channels[last])?;
    let mut indices = vec![g.add(group_start, digits[last])?];
    for (position, (axis, phases)) in (1..).zip(axes.iter().zip(chosen)) {
        let taps = g.positions(&shape, position)?;
        let taps = g.mul(taps, Dim::from(axis.stride))?;
        let farthest = Dim::from((phases.taps - 1) * axis.stride + phases.range.start);
        let farthest = g.add(digits[position], farthest)?;
        indices.push(g.sub(farthest, taps)?);
    }
    g.gather(filter, &indices, false)
}
