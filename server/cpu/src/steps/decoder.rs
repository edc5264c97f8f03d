//! The steps that only a decoder has: attention over pages, and sampling.

use bytemuck::{cast_slice, cast_slice_mut};
use pteron_compiler::BoundStep;
use pteron_graph::PAGE_TOKENS;
use pteron_kernels::{Draw, PAGE, PagedAttention};
use pteron_tensor::Scalar;

use super::{Routine, floats};

const _: () = assert!(PAGE == PAGE_TOKENS);

pub(super) fn attention(scale: Scalar, offset: usize, step: &BoundStep) -> Routine {
    let [q, v] = [0, 2].map(|input| &step.inputs[input].layout.shape);
    let attention = PagedAttention {
        heads: q[2],
        depth: q[3],
        groups: v[2],
        width: v[3],
        scale: scale.to_f64() as f32,
        offset,
    };
    Routine::of_floats(0, move |cx| {
        let operands = [0, 1, 2].map(|input| cx.memory.read(input));
        let places = cast_slice(cx.memory.read::<i64>(3));
        let mut pages: Vec<_> = cx.pages.map(floats).collect();
        attention.run(places, operands, &mut pages, floats(cx.output), cx.threads);
    })
}

pub(super) fn sample(step: &BoundStep, threads: usize) -> Routine {
    let width = step.inputs[0].layout.shape[1];
    let per_worker = Draw::scratch_len(width);
    Routine::of_floats(threads * per_worker, move |cx| {
        let (logits, settings) = (cx.memory.read::<f32>(0), cx.memory.read::<[f64; 4]>(1));
        let task = |row: usize, token: &mut [i64], scratch: &mut [f32]| {
            let [temperature, top_k, top_p, chance] = settings[row];
            let draw = Draw {
                temperature: temperature as f32,
                top_k: top_k as usize,
                top_p,
                chance,
            };
            token[0] =
                (draw.from(&logits[row * width..][..width], scratch)).map_or(-1, |x| x as i64);
        };
        let (tokens, scratch) = (cast_slice_mut(cx.output), floats(cx.scratch));
        (cx.threads).for_each_chunk_with_scratch(tokens, 1, scratch, per_worker, &task);
    })
}
