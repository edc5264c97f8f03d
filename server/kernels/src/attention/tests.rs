use super::*;
use crate::memory::extent;
use crate::testing::{Random, assert_close, dirty, exact_log_softmax, with_every_group};

fn at(tensor: Strided<4>, index: [usize; 4]) -> f64 {
    let offset: usize = index
        .iter()
        .zip(tensor.strides)
        .map(|(i, stride)| i * stride)
        .sum();
    tensor.data[offset].into()
}

fn reference(op: &Attention, [q, k, v]: [Strided<4>; 3], mask: Option<Strided<4>>) -> Vec<f64> {
    let mut out = Vec::new();
    for index in 0..op.batch * op.queries * op.heads {
        let (b, i, h) = (
            index / op.heads / op.queries,
            index / op.heads % op.queries,
            index % op.heads,
        );
        let shared = h / (op.heads / op.key_heads);
        let score = |j| {
            let dot: f64 = (0..op.depth)
                .map(|d| at(q, [b, i, h, d]) * at(k, [b, j, shared, d]))
                .sum();
            let score = dot * f64::from(op.scale) + mask.map_or(0.0, |mask| at(mask, [b, h, i, j]));
            if op.causal && j > i {
                f64::NEG_INFINITY
            } else {
                score
            }
        };
        let scores: Vec<_> = (0..op.keys).map(score).collect();
        let zero = op.zero_masked_rows && scores.iter().all(|&x| x == f64::NEG_INFINITY);
        let weights: Vec<_> = exact_log_softmax(scores)
            .into_iter()
            .map(f64::exp)
            .collect();
        for d in 0..op.value_depth {
            let sum = (0..op.keys)
                .map(|j| weights[j] * at(v, [b, j, shared, d]))
                .sum();
            out.push(if zero { 0.0 } else { sum });
        }
    }
    out
}

/// A `[batch, length, heads, depth]` tensor, stored either that way or with heads first.
fn operand(random: &mut Random, shape: [usize; 4]) -> (Vec<f32>, [usize; 4]) {
    let [_, len, heads, depth] = shape;
    let row = depth + random.below(2);
    let strides = random.pick(&[
        [len * heads * row, heads * row, row, 1],
        [len * heads * row, row, len * row, 1],
    ]);
    (random.values(extent(&shape, &strides)), strides)
}

/// Hides some keys, and some whole rows.
fn mask(random: &mut Random, op: &Attention) -> (Vec<f32>, [usize; 4]) {
    let Attention {
        batch,
        heads,
        queries,
        keys,
        ..
    } = *op;
    let dense = [heads * queries * keys, queries * keys, keys, 1];
    let strides = random.pick(&[dense, [keys, 0, 0, 1], [0, 0, keys, 1], [0, 0, 1, 0]]);
    let mut values = random.values(extent(&[batch, heads, queries, keys], &strides));
    for row in values.chunks_mut(keys.max(1)) {
        let odds = random.pick(&[1, 4, 4, 4]);
        for value in row.iter_mut().filter(|_| random.below(odds) == 0) {
            *value = f32::NEG_INFINITY;
        }
    }
    random.poison(&mut values);
    (values, strides)
}

#[test]
fn attention_matches_the_definition() {
    fn view((data, strides): &(Vec<f32>, [usize; 4])) -> Strided<'_, 4> {
        Strided {
            data,
            strides: *strides,
        }
    }

    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..150 {
            let key_heads = random.pick(&[1, 2]);
            let op = Attention {
                batch: random.pick(&[0, 1, 1, 1, 2]),
                queries: random.pick(&[0, 1, 1, 2, 7, 33, 70]),
                keys: random.pick(&[0, 1, 5, 16, 39, 75]),
                heads: key_heads * random.pick(&[1, 3]),
                key_heads,
                depth: random.pick(&[0, 1, 8, 35, 64]),
                value_depth: random.pick(&[0, 1, 8, 21, 67]),
                scale: random.pick(&[0.3, -0.5]),
                causal: random.flip(),
                zero_masked_rows: random.flip(),
                mask_replaces: false,
            };
            let mut q = operand(&mut random, [op.batch, op.queries, op.heads, op.depth]);
            random.poison(&mut q.0);
            let k = operand(&mut random, [op.batch, op.keys, key_heads, op.depth]);
            let v = operand(&mut random, [op.batch, op.keys, key_heads, op.value_depth]);
            let mask = random.flip().then(|| mask(&mut random, &op));
            let (operands, mask) = ([&q, &k, &v].map(view), mask.as_ref().map(view));

            let mut out = dirty(op.batch * op.queries * op.heads * op.value_depth);
            let scratch = &mut dirty(op.scratch_len(threads.threads()));
            op.run(operands, mask, &mut out, scratch, threads);
            assert_close(&out, reference(&op, operands, mask), 1e-5, op);
        }
    });
}
