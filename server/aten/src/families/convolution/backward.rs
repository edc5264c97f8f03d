//! The gradients of a convolution, which are convolutions too.

use pteron_graph::{Builder, Condition, Dim, Reduction, Result, Value};

use super::{Geometry, Slide, channels_last, correlate, correlate_transposed, swap_channels};
use crate::args::Ignored;

/// The gradients of the input, the weight and the bias. One that is not `wanted` is empty.
pub(super) fn gradients(
    g: &mut Builder,
    gradient: Value,
    x: Value,
    weight: Value,
    _bias_sizes: Ignored,
    geometry: Geometry,
    wanted: Vec<bool>,
) -> Result<[Value; 3]> {
    let (rank, dtype, groups) = (g.rank(x), g.dtype(x), geometry.groups);
    let slides = geometry.slides(g, &[gradient, x, weight])?;
    let (gradient, x) = (channels_last(g, gradient)?, channels_last(g, x)?);
    let mut results = [g.full(dtype, &[Dim::ZERO], 0)?; 3];

    if wanted.first() == Some(&true) {
        let y = if geometry.transposed {
            let filter = g.move_axis(weight, 1, rank - 1)?;
            correlate(g, gradient, filter, &slides, groups)?
        } else {
            let filter = swap_channels(g, weight, groups)?;
            let unread: Vec<_> = slides.iter().map(|s| s.stride.saturating_sub(1)).collect();
            correlate_transposed(g, gradient, filter, None, &slides, &unread, groups)?
        };
        let y = cropped(g, y, &g.shape(x))?;
        results[0] = g.move_axis(y, rank - 1, 1)?;
    }
    if wanted.get(1) == Some(&true) {
        let [image, response] = if geometry.transposed {
            [gradient, x]
        } else {
            [x, gradient]
        };
        let y = filter_gradient(g, image, response, &slides, groups)?;
        results[1] = cropped(g, y, &g.shape(weight))?;
    }
    if wanted.get(2) == Some(&true) {
        let others: Vec<_> = (0..rank - 1).collect();
        let sums = g.reduce(Reduction::Sum, gradient, &others)?;
        results[2] = g.squeeze(sums, &others)?;
    }

    for result in &mut results {
        *result = g.cast(*result, dtype)?;
    }
    Ok(results)
}

/// `[O, C / groups, ..]`: the response `[N, .., O]` slides over the image `[N, .., C]`, with the batch
/// as the channels. The result may go on past the filter's size.
fn filter_gradient(
    g: &mut Builder,
    image: Value,
    response: Value,
    slides: &[Slide],
    groups: usize,
) -> Result<Value> {
    let (shape, last) = (g.shape(image), g.rank(image) - 1);
    let need = "the gradient must have the input's batch size";
    g.require(Condition::eq(&shape[0], g.dim(response, 0)?), need)?;

    let depth = shape[last].floor_div(groups);
    let grouped = g.reshape(
        image,
        &[&shape[..last], &[groups.into(), depth.clone()]].concat(),
    )?;
    let swapped = g.transpose(grouped, 0, last + 1)?;
    let image = [&[depth], &shape[1..last], &[&shape[0] * groups]].concat();
    let image = g.reshape_unchecked(swapped, &image)?;

    let exchange = |slide: &Slide| Slide {
        stride: slide.dilation,
        dilation: slide.stride,
        padding: slide.padding,
    };
    let slides: Vec<_> = slides.iter().map(exchange).collect();
    let filter = g.transpose(response, 0, last)?;
    let y = correlate(g, image, filter, &slides, groups)?;
    g.move_axis(y, last, 0)
}

fn cropped(g: &mut Builder, x: Value, shape: &[Dim]) -> Result<Value> {
    (shape.iter().enumerate()).try_fold(x, |x, (axis, size)| g.slice(x, axis, 0, size, 1))
}
