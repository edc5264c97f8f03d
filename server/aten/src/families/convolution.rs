//! Convolution over one, two or three axes, and its transpose, all as the graph's 2-d convolution.

use pteron_graph::{Builder, Condition, Dim, Error, Result, Value, Window};

use super::padding::pad_or_crop;
use super::view::reverse;
use crate::axes::{per_axis, take, window_positions};
use crate::precision::widen;
use crate::registry::family;

family! {
    "aten::convolution.out" => convolution,
}

/// How a filter moves along one axis.
#[derive(Clone, Copy)]
struct Slide {
    stride: usize,
    dilation: usize,
    padding: [usize; 2],
}

/// `x` is `[N, C, ..]`. The weight is `[O, C / groups, ..]`, or `[C, O / groups, ..]` if transposed.
fn convolution(
    g: &mut Builder,
    x: Value,
    weight: Value,
    bias: Option<Value>,
    stride: Vec<usize>,
    padding: Vec<usize>,
    dilation: Vec<usize>,
    transposed: bool,
    output_padding: Vec<usize>,
    groups: usize,
) -> Result<Value> {
    let (rank, dtype) = (g.rank(x), g.dtype(x));
    if !(3..=5).contains(&rank) || g.rank(weight) != rank {
        return Err(Error::invalid(format!(
            "the input and the weight must both have rank 3, 4 or 5, but have {rank} and {}",
            g.rank(weight)
        )));
    }
    g.require(Condition::ge(groups, 1), "there must be a group")?;

    let count = rank - 2;
    let (stride, padding) = (
        per_axis(&stride, count, "stride")?,
        per_axis(&padding, count, "padding")?,
    );
    let dilation = per_axis(&dilation, count, "dilation")?;
    let slide = |axis: usize| Slide {
        stride: stride[axis],
        dilation: dilation[axis],
        padding: [padding[axis]; 2],
    };
    let slides: Vec<_> = (0..count).map(slide).collect();

    let x = widen(g, x)?;
    let x = g.move_axis(x, 1, rank - 1)?;
    let mut y = if transposed {
        let filter = swap_channels(g, weight, groups)?;
        let filter = g.move_axis(filter, 1, rank - 1)?;
        let extra = per_axis(&output_padding, count, "output padding")?;
        correlate_transposed(g, x, filter, &slides, &extra, groups)?
    } else {
        let filter = g.move_axis(weight, 1, rank - 1)?;
        correlate(g, x, filter, &slides, groups)?
    };

    if let Some(bias) = bias {
        let bias = g.broadcast_to(bias, &g.shape(y))?;
        y = g.add(y, bias)?;
    }
    let y = g.cast(y, dtype)?;
    g.move_axis(y, rank - 1, 1)
}

/// `[C, O / groups, ..]` to `[O, C / groups, ..]`
fn swap_channels(g: &mut Builder, weight: Value, groups: usize) -> Result<Value> {
    let shape = g.shape(weight);
    let (depth, outputs, kernel) = (shape[0].floor_div(groups), &shape[1], &shape[2..]);
    let grouped = [&[groups.into(), depth.clone(), outputs.clone()], kernel].concat();
    let grouped = g.reshape(weight, &grouped)?;
    let swapped = g.transpose(grouped, 1, 2)?;
    g.reshape_unchecked(swapped, &[&[outputs * groups, depth], kernel].concat())
}

/// Correlates `[N, .., C]` with `[O, .., C / groups]`, which have a spatial axis for each slide.
fn correlate(
    g: &mut Builder,
    x: Value,
    filter: Value,
    slides: &[Slide],
    groups: usize,
) -> Result<Value> {
    match *slides {
        [along] => {
            let (x, filter) = (g.unsqueeze(x, 1)?, g.unsqueeze(filter, 1)?);
            let still = Slide {
                stride: 1,
                dilation: 1,
                padding: [0, 0],
            };
            let y = correlate(g, x, filter, &[still, along], groups)?;
            g.squeeze(y, &[1])
        }
        [down, across] => {
            let [_, rows, columns, _] = g.dims(filter, "the filter")?;
            let window = Window {
                stride: [down.stride, across.stride],
                dilation: [down.dilation, across.dilation],
                pad_before: [down.padding[0], across.padding[0]],
                pad_after: [down.padding[1], across.padding[1]],
                ..Window::new([g.pin(&rows) as usize, g.pin(&columns) as usize])
            };
            g.conv(x, filter, window, groups)
        }
        _ => correlate_volume(g, x, filter, slides, groups),
    }
}

/// Each output plane is a 2-d convolution, whose channels are those of the planes under the filter.
fn correlate_volume(
    g: &mut Builder,
    x: Value,
    filter: Value,
    slides: &[Slide],
    groups: usize,
) -> Result<Value> {
    let [outputs, taps, rows, columns, depth] = g.dims(filter, "the filter")?;
    let Slide {
        stride,
        dilation,
        padding,
    } = slides[0];
    g.require(
        Condition::ge(stride.min(dilation), 1),
        "a stride and a dilation must be positive",
    )?;

    let x = g.pad(x, 1, padding.map(Dim::from), 0)?;
    let [batch, planes, height, width, _] = g.dims(x, "the input")?;
    let room = planes - (&taps - 1) * dilation - 1;
    g.require(
        Condition::ge(&room, 0),
        "the window must fit in the padded input",
    )?;
    let planes = room.floor_div(stride) + 1;

    let index = window_positions(g, [planes.clone(), taps.clone()], stride, dilation)?;
    let stacks = take(g, x, 1, index)?;
    let (images, group_count) = (&batch * &planes, Dim::from(groups));
    let grouped = [&images, &taps, &height, &width, &group_count, &depth].map(Dim::from);
    let stacks = g.reshape(stacks, &grouped)?;
    let stacks = g.move_axis(stacks, 1, 4)?;
    let stacks = g.reshape_unchecked(
        stacks,
        &[images, height, width, group_count * &taps * &depth],
    )?;

    let filter = g.move_axis(filter, 1, 3)?;
    let filter = g.reshape_unchecked(filter, &[outputs, rows, columns, taps * depth])?;
    let y = correlate(g, stacks, filter, &slides[1..], groups)?;
    g.reshape_unchecked(y, &[&[batch, planes], &g.shape(y)[1..]].concat())
}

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
    let slides = [0, 1].map(|axis| Slide {
        stride: window.stride[axis],
        dilation: window.dilation[axis],
        padding: [window.pad_before[axis], window.pad_after[axis]],
    });
    correlate_transposed(g, x, filter, &slides, &extra, groups)
}

/// Spreads the input out by the stride, pads it by the filter's reach and correlates it with the
/// mirrored filter.
fn correlate_transposed(
    g: &mut Builder,
    mut x: Value,
    mut filter: Value,
    slides: &[Slide],
    extra: &[usize],
    groups: usize,
) -> Result<Value> {
    let mut dense = Vec::new();
    for (axis, (slide, &extra)) in (1..).zip(slides.iter().zip(extra)) {
        let gap = Dim::from(slide.stride) - 1;
        let mut spread = g.shape(x);
        spread[axis] = &spread[axis] * slide.stride;
        x = g.unsqueeze(x, axis + 1)?;
        x = g.pad(x, axis + 1, [Dim::ZERO, gap.clone()], 0)?;
        x = g.reshape_unchecked(x, &spread)?;

        let reach = (g.dim(filter, axis)? - 1) * slide.dilation;
        let widths = [
            &reach - slide.padding[0],
            reach - slide.padding[1] + extra - gap,
        ];
        x = pad_or_crop(g, x, axis, &widths, 0.into())?;
        filter = reverse(g, filter, axis)?;
        dense.push(Slide {
            stride: 1,
            padding: [0, 0],
            ..*slide
        });
    }
    correlate(g, x, filter, &dense, groups)
}
