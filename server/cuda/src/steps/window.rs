//! Sliding windows, and pooling over them.

use std::array;

use pteron_compiler::Step;
use pteron_graph::{PoolKind, Reduction, Result, Window};

use super::lines::of_nothing;
use super::{Binder, Kit, function, pack};
use crate::compile::template;
use crate::params::{Address, Divisor, params};
use crate::work::{Grid, Work};

params! {
    /// A window along one axis of an image.
    #[derive(Clone, Copy, Default)]
    struct Slide {
        size: usize,
        places: Divisor,
        taps: Divisor,
        stride: usize,
        dilation: usize,
        padding: usize,
    }
}

params! {
    #[derive(Clone, Copy, Default)]
    pub(super) struct Geometry {
        y: Slide,
        x: Slide,
        channels: Divisor,
    }
}

params! {
    struct Pool {
        count: usize,
        window: Geometry,
        x: Address,
        y: Address,
        of_nothing: u64,
    }
}

impl Geometry {
    /// Of a window that slides over a step's first input.
    pub(super) fn new(window: &Window, work: &Work<'_>) -> Self {
        let (image, result) = (&work.layout(0).shape, &work.result().shape);
        let [y, x] = array::from_fn(|axis| Slide {
            size: image[1 + axis],
            places: Divisor(result[1 + axis]),
            taps: Divisor(window.kernel[axis]),
            stride: window.stride[axis],
            dilation: window.dilation[axis],
            padding: window.pad_before[axis],
        });
        let channels = Divisor(image[3]);
        Self { y, x, channels }
    }
}

pub(super) fn pool(kind: PoolKind, window: Window, step: &Step, kit: &mut Kit) -> Result<Binder> {
    let dtype = step.inputs[0].dtype;
    let reduction = match kind {
        PoolKind::Sum => Reduction::Sum,
        PoolKind::Max | PoolKind::ArgMax => Reduction::Max,
    };
    let length = pack::of_dense(step);
    let mut template = template!("pool", "pack", "window")
        .dtype("T", dtype)
        .constant("PACK", length);
    if kind != PoolKind::ArgMax {
        template = template.define("COMBINE", function(reduction.operator()));
    }
    let (kernel, of_nothing) = (kit.add(template), of_nothing(reduction, dtype)?);

    Ok(Box::new(move |work| {
        let params = Pool {
            count: work.result().element_count(),
            window: Geometry::new(&window, work),
            x: work.inputs[0],
            y: work.output,
            of_nothing,
        };
        work.launch(&kernel, Grid::of_threads(params.count / length), params)
    }))
}
