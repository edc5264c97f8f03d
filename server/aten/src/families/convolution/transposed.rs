//! Transposed convolution, with no product by an inserted zero.
//!
//! Along an axis of stride `s`, output `i * s + p` sums `x[i - t] * filter[t * s + p]` over `t`. So
//! each phase `p` is a plain convolution of its own. Phases with the same number of taps run as one,
//! with more output channels, and their results are then interleaved.

use std::ops::Range;

use pteron_graph::{Builder, Condition, Dim, Error, Operand, Result, Value, Window};

use super::{Slide, correlate};
use crate::axes::{flatten, with_trailing};

/// The largest size, stride, dilation or padding. No arithmetic here can overflow below it.
const MAX_STEP: usize = 1 << 24;

/// The transpose of a convolution over `[N, H, W, C]`, with a filter `[O, KH, KW, C / groups]`.
///
/// The window's padding is cut from the result, and `extra` is added at its far ends.
pub fn transposed_conv(
    g: &mut Builder,
    x: Value,
    filter: Value,
    bias: Option<Value>,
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
    correlate_transposed(g, x, filter, bias, &slides, &extra, groups)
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
    bias: Option<Value>,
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

    let outputs = [g.dim(filter, 0)?];
    let bias = bias
        .map(|bias| g.broadcast_to(bias, &outputs))
        .transpose()?;
    let layer = Layer {
        x,
        filter,
        bias,
        axes: &axes,
        groups,
    };
    let y = layer.join(g, &[])?;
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

struct Layer<'a> {
    x: Value,
    filter: Value,
    bias: Option<Value>,
    axes: &'a [Axis],
    groups: usize,
}

impl Layer<'_> {
    /// `[N, rows, phases, .., groups, O / groups]`, with the `chosen` phases of the leading axes and
    /// all phases of the others.
    fn join(&self, g: &mut Builder, chosen: &[Phases]) -> Result<Value> {
        let count = chosen.len();
        if let Some(axis) = self.axes.get(count) {
            let parts = axis
                .phases()
                .map(|phases| self.join(g, &[chosen, &[phases]].concat()));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            return g.concat(&parts, 2 + 2 * count);
        }

        let mut channels = vec![Dim::from(self.groups)];
        channels.extend(chosen.iter().map(|phases| Dim::from(phases.range.len())));
        channels.push(g.dim(self.filter, 0)?.floor_div(self.groups));
        let y = self.convolve(g, chosen, &channels)?;
        let y = g.reshape_unchecked(y, &[&g.shape(y)[..=count], &channels].concat())?;

        let interleaved = (1..=count).flat_map(|axis| [axis, count + 1 + axis]);
        let order = [0]
            .into_iter()
            .chain(interleaved)
            .chain([count + 1, 2 * count + 2]);
        g.permute(y, &order.collect::<Vec<_>>())
    }

    /// `[N, rows, .., channels]`, where the channels are `[groups, phases, .., O / groups]`, flattened.
    fn convolve(&self, g: &mut Builder, chosen: &[Phases], channels: &[Dim]) -> Result<Value> {
        let coordinates = coordinates(g, channels)?;
        let (group, phases, member) = (coordinates[0], &coordinates[1..], chosen.len());
        let group_start = g.mul(group, &channels[member + 1])?;
        let outputs = g.add(group_start, phases[member])?;
        let bias = self
            .bias
            .map(|bias| g.gather(bias, &[outputs], false))
            .transpose()?;

        if chosen.iter().any(|phases| phases.taps == 0) {
            let mut shape = vec![g.dim(self.x, 0)?];
            shape.extend(self.axes.iter().map(|axis| axis.rows.clone()));
            shape.push(g.dim(outputs, 0)?);
            let fill = bias.map_or(Operand::from(0), Operand::from);
            return g.full(g.dtype(self.x), &shape, fill);
        }

        // The mirrored taps are one gather, so that they fold to a plain constant.
        let mut indices = vec![with_trailing(g, outputs, chosen.len())?];
        let (mut slides, mut starts) = (Vec::new(), Vec::new());
        for (position, (axis, Phases { range, taps })) in self.axes.iter().zip(chosen).enumerate() {
            let farthest = Dim::from((taps - 1) * axis.stride + range.start);
            let farthest = g.add(phases[position], farthest)?;
            let farthest = with_trailing(g, farthest, chosen.len())?;
            let steps = g.iota(*taps)?;
            let steps = g.mul(steps, Dim::from(axis.stride))?;
            let steps = with_trailing(g, steps, chosen.len() - position - 1)?;
            indices.push(g.sub(farthest, steps)?);

            let reach = (taps - 1) * axis.dilation;
            starts.push(axis.first.saturating_sub(reach));
            slides.push(Slide {
                stride: 1,
                dilation: axis.dilation,
                padding: [reach.saturating_sub(axis.first), axis.overhang],
            });
        }
        let filter = g.gather(self.filter, &indices, false)?;

        let mut y = correlate(g, self.x, filter, &slides, self.groups)?;
        if let Some(bias) = bias {
            y = g.add(y, bias)?;
        }
        for (position, (axis, start)) in (1..).zip(self.axes.iter().zip(starts)) {
            y = g.slice(y, position, start, &axis.rows, 1)?;
        }
        Ok(y)
    }
}

/// For each axis of `shape`, the position along it of each element, in row-major order.
fn coordinates(g: &mut Builder, shape: &[Dim]) -> Result<Vec<Value>> {
    let along = |axis| {
        let positions = g.positions(shape, axis)?;
        flatten(g, positions)
    };
    (0..shape.len()).map(along).collect()
}
