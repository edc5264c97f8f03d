//! The steps that only a decoder has: attention over pages, and sampling.

use pteron_compiler::Step;
use pteron_graph::PAGE_TOKENS;
use pteron_tensor::{DType, Scalar};

use super::{Binder, Kit};
use crate::compile::{number, template};
use crate::params::{Address, Base, params};
use crate::work::Grid;

/// The threads of `attend_pages`, and so the columns of the result that one block gives.
const ROW_THREADS: usize = 128;

params! {
    #[derive(Clone, Copy)]
    struct Attend {
        q: Address,
        k: Address,
        v: Address,
        places: Address,
        pages: Address,
        y: Address,
        rows: usize,
        heads: usize,
        groups: usize,
        depth: usize,
        width: usize,
        offset: usize,
        scale: u64,
    }
}

params! {
    struct Sample {
        logits: Address,
        settings: Address,
        y: Address,
        width: usize,
    }
}

pub(super) fn attention(scale: Scalar, offset: usize, kit: &mut Kit) -> Binder {
    let [write, attend] = [
        template!("cache_tokens", "pages"),
        template!("attend_pages", "across", "pages"),
    ]
    .map(|template| kit.add(template.constant("PAGE", PAGE_TOKENS)));

    Box::new(move |work| {
        let [q, v] = [0, 2].map(|input| &work.layout(input).shape);
        let params = Attend {
            q: work.inputs[0],
            k: work.inputs[1],
            v: work.inputs[2],
            places: work.inputs[3],
            pages: Address::new(Base::Pages, 0),
            y: work.output,
            rows: q[0],
            heads: q[2],
            groups: v[2],
            depth: q[3],
            width: v[3],
            offset,
            scale: number(DType::F32, scale),
        };
        work.launch(
            &write,
            Grid::of_threads(q[0] * v[2] * (q[3] + v[3])),
            params,
        )?;
        let grid = Grid {
            blocks: [q[0] * q[2], v[3].div_ceil(ROW_THREADS)],
            threads: [ROW_THREADS, 1],
        };
        work.launch(&attend, grid, params)
    })
}

pub(super) fn sample(step: &Step, kit: &mut Kit) -> Binder {
    let is_small = step.inputs[0].layout.shape[1].as_const() <= Some(1 << 13);
    let threads = if is_small { 256 } else { 1024 };
    let kernel = kit.add(template!("sample", "across").constant("THREADS", threads));
    Box::new(move |work| {
        let params = Sample {
            logits: work.inputs[0],
            settings: work.inputs[1],
            y: work.output,
            width: work.layout(0).shape[1],
        };
        let grid = Grid::new(work.result().element_count(), [threads, 1]);
        work.launch(&kernel, grid, params)
    })
}
