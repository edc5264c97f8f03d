//! Steps that total each row and then rewrite it.

use pteron_compiler::Step;
use pteron_graph::{Norm, Result};
use pteron_tensor::DType;

use super::{Binder, Kit, pack, split_at_axis};
use crate::compile::{number, template};
use crate::params::{Address, params};
use crate::work::{Grid, Kernel, THREADS, Work};

const WARP: usize = 32;

/// A row up to this wide is left to one warp, which needs no barrier.
const WIDEST_FOR_A_WARP: usize = 1024;

params! {
    struct Rows {
        count: usize,
        width: usize,
        x: Address,
        y: Address,
    }
}

params! {
    struct Plain {
        rows: Rows,
    }
}

params! {
    struct Normalize {
        rows: Rows,
        centered: bool,
        epsilon: u64,
        weight: Address,
        bias: Address,
    }
}

impl Rows {
    /// The first input's, each made of the axes from `axis` on.
    fn from_axis(work: &Work<'_>, axis: usize, y: Address) -> Self {
        let ([count, width], x) = (split_at_axis(&work.layout(0).shape, axis), work.inputs[0]);
        Self { count, width, x, y }
    }

    fn last_axis(work: &Work<'_>) -> Self {
        Self::from_axis(work, work.layout(0).shape.len() - 1, work.output)
    }

    fn grid(&self) -> Grid {
        match self.width {
            ..=WIDEST_FOR_A_WARP => Grid::new(self.count.div_ceil(4), [WARP, 4]),
            wide => Grid::new(
                self.count,
                [(wide / 16).next_power_of_two().clamp(THREADS, 1024), 1],
            ),
        }
    }
}

pub(super) fn softmax(log: bool, step: &Step, kit: &mut Kit) -> Binder {
    let template = template!("softmax", "across", "pack", "row").dtype("T", step.output.dtype);
    let template = template.constant("PACK", pack::of_dense(step));
    let kernel = kit.add(template.constant("LOG", log));
    Box::new(move |work| {
        let rows = Rows::last_axis(work);
        work.launch(&kernel, rows.grid(), Plain { rows })
    })
}

pub(super) fn norm(norm: Norm, step: &Step, kit: &mut Kit) -> Binder {
    let dtype = step.output.dtype;
    let template = template!("normalize", "across", "pack", "row").dtype("T", dtype);
    let kernel = kit.add(template.constant("PACK", pack::of_dense(step)));
    Box::new(move |work| {
        let [weight, bias] = norm
            .operands(&work.inputs)
            .map(|x| x.copied().unwrap_or_default());
        let params = Normalize {
            rows: Rows::last_axis(work),
            centered: norm.centered,
            epsilon: number(dtype, norm.epsilon),
            weight,
            bias,
        };
        work.launch(&kernel, params.rows.grid(), params)
    })
}

/// Rounds a step's first input as dynamic quantization does.
pub(super) struct RowQuantizer(Kernel<Plain>);

impl RowQuantizer {
    /// With `packs`, a row becomes a byte for each element, and 16 more.
    pub(super) fn new(kit: &mut Kit, packs: bool) -> Self {
        let template = template!("quantize_rows", "across", "pack", "row").dtype("T", DType::F32);
        Self(kit.add(template.constant("PACK", 1).constant("TO_BYTES", packs)))
    }

    pub(super) fn launch(&self, work: &mut Work<'_>, axis: usize, y: Address) -> Result<()> {
        let rows = Rows::from_axis(work, axis, y);
        work.launch(&self.0, rows.grid(), Plain { rows })
    }
}

pub(super) fn quantize_dynamic(axis: usize, kit: &mut Kit) -> Binder {
    let quantizer = RowQuantizer::new(kit, false);
    Box::new(move |work| quantizer.launch(work, axis, work.output))
}
