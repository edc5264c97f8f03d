//! Fused attention: by tiles for a prompt or an encoder, and by rows for decoding.

use pteron_compiler::Step;
use pteron_graph::Attention;
use pteron_tensor::DType;

use super::library::Terms;
use super::{Binder, Kit, TILE, pack};
use crate::compile::{number, template};
use crate::params::{Address, params};
use crate::work::{Grid, Kernel, THREADS, Work};

/// Up to this many queries would leave most of a tile empty.
const FEW: usize = 8;

/// The threads of `attend_rows`, and so the columns of the result that one block gives.
const ROW_THREADS: usize = 128;

/// The threads of `attend_warps`.
const WARP_THREADS: usize = 128;

/// The largest head that it has the registers for.
const WIDEST_FOR_WARPS: i64 = 128;

params! {
    /// An operand's strides. Its last axis is dense.
    #[derive(Default)]
    struct Heads {
        data: Address,
        batch: usize,
        row: usize,
        head: usize,
    }
}

params! {
    struct Params {
        q: Heads,
        k: Heads,
        v: Heads,
        mask: Heads,
        y: Address,
        queries: usize,
        keys: usize,
        heads: usize,
        /// The heads that have the same keys and values.
        sharing: usize,
        depth: usize,
        width: usize,
        scale: u64,
        causal: bool,
        zero_masked_rows: bool,
        mask_replaces: bool,
    }
}

impl Params {
    fn new(attention: &Attention, work: &Work<'_>) -> Self {
        let heads = |input: usize, [row, head]: [usize; 2]| {
            let strides = &work.step.inputs.get(input)?.layout.strides;
            Some(Heads {
                data: work.inputs[input],
                batch: strides[0],
                row: strides[row],
                head: strides[head],
            })
        };
        let [q, k, v] = [0, 1, 2].map(|input| heads(input, [1, 2]).unwrap_or_default());
        let (keys, result) = (&work.layout(1).shape, &work.result().shape);
        Self {
            q,
            k,
            v,
            mask: heads(3, [2, 1]).unwrap_or_default(),
            y: work.output,
            queries: result[1],
            keys: keys[1],
            heads: result[2],
            sharing: result[2] / keys[2],
            depth: keys[3],
            width: result[3],
            scale: number(work.step.output.dtype, attention.scale),
            causal: attention.causal,
            zero_masked_rows: attention.zero_masked_rows,
            mask_replaces: attention.mask_replaces,
        }
    }
}

/// The kernel for many queries.
struct Tiles {
    kernel: Kernel<Params>,
    threads: usize,
    /// The columns of the result that one block gives.
    columns: usize,
}

impl Tiles {
    /// Tiles of f64 don't fit in a block's shared memory.
    fn new(step: &Step, kit: &mut Kit) -> Option<Self> {
        let dtype = step.output.dtype;
        let template = template!("attend_tiles", "across", "tile", "attention").dtype("T", dtype);
        (dtype != DType::F64).then(|| Self {
            kernel: kit.add(template),
            threads: THREADS,
            columns: TILE,
        })
    }

    fn on_tensor_cores(step: &Step, kit: &mut Kit) -> Option<Self> {
        let (dtype, length) = (step.output.dtype, pack::full(step.output.dtype));
        let mut views = step.inputs[..3].iter().chain([&step.output]);
        if kit.architecture < 80
            || !matches!(dtype, DType::F16 | DType::BF16)
            || !views.all(|view| pack::fits_lines(length, &view.layout))
        {
            return None;
        }
        let padded = |input: usize| {
            let size = step.inputs[input].layout.shape[3].as_const();
            let size = size.filter(|size| (1..=WIDEST_FOR_WARPS).contains(size))?;
            Some((size as usize).next_multiple_of(16))
        };
        let (depth, width) = (padded(1)?, padded(2)?);

        let template = template!("attend_warps", "across", "pack", "fragments", "attention")
            .dtype("T", dtype)
            .constant("PACK", length)
            .constant("DEPTH", depth)
            .constant("WIDTH", width)
            .constant("IS_MASKED", step.inputs.len() > 3);
        Some(Self {
            kernel: kit.add(template),
            threads: WARP_THREADS,
            columns: width,
        })
    }
}

pub(super) fn choose(attention: Attention, step: &Step, kit: &mut Kit) -> Binder {
    let dtype = step.output.dtype;
    let always_few = step.output.layout.shape[1]
        .as_const()
        .is_some_and(|queries| queries <= FEW as i64);

    let by_rows = kit.add(template!("attend_rows", "across", "attention").dtype("T", dtype));
    let by_tiles = match always_few {
        true => None,
        false => Tiles::on_tensor_cores(step, kit).or_else(|| Tiles::new(step, kit)),
    };
    let library = Terms::of_cudnn(step, kit);

    Box::new(move |work| {
        let params = Params::new(&attention, work);
        let Params { queries, width, .. } = params;
        let heads = work.result().shape[0] * params.heads;
        // Decoding meets a new length at each step, which no plan would live to see again.
        if let Some(terms) = library.as_ref().filter(|_| queries > FEW) {
            terms.offer_attention(work, &attention)?;
        }
        match by_tiles.as_ref().filter(|_| queries > FEW) {
            Some(tiles) => {
                let blocks = heads * queries.div_ceil(TILE) * width.div_ceil(tiles.columns);
                work.launch(&tiles.kernel, Grid::new(blocks, [tiles.threads, 1]), params)
            }
            None => {
                let blocks = heads * queries * width.div_ceil(ROW_THREADS);
                work.launch(&by_rows, Grid::new(blocks, [ROW_THREADS, 1]), params)
            }
        }
    })
}
