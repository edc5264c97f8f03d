//! Holds the compiled path to the reference evaluator, at other shapes than it was compiled for.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use pteron_graph::Axis::{Fixed, UpTo};
use pteron_graph::{
    Admission, BinaryOp, Builder, Dim, Error, PoolKind, Program, Reduction, Result, UnaryOp, Value,
    WeightFormat, Window, reference,
};
use pteron_tensor::{DType, Tensor};

use crate::harness::{Function, Loaded, difference, noise};
use crate::quantized;

/// Which operator to add, and the numbers that it makes its choices with.
type Move = (u8, [u8; 4]);

const MOVES: u8 = 26;

/// The moves that follow round their operand, so both paths must have computed it to the same bits.
const STATIC_LINEAR: u8 = 26;
const STATIC_CONV: u8 = 27;
const INTEGER_POOL: u8 = 28;
const INTEGER_ADD: u8 = 29;
const INTEGER_CLAMP: u8 = 30;
const HALF_PRODUCT: u8 = 31;
const DYNAMIC_LINEAR: u8 = 32;
const DYNAMIC_CONV: u8 = 33;

/// Moves whose result has the same bits on both paths, if their operands have.
fn exact_moves() -> impl Strategy<Value = u8> {
    prop_oneof![1 => 6..12u8, 2 => STATIC_LINEAR..=HALF_PRODUCT]
}

/// Some exact moves, perhaps a dynamic quantization, and then any moves that don't round.
fn moves() -> impl Strategy<Value = Vec<Move>> {
    use prop::collection::vec;
    let choices = any::<[u8; 4]>;
    let rounding = (
        vec((exact_moves(), choices()), 0..8),
        vec((DYNAMIC_LINEAR..=DYNAMIC_CONV, choices()), 0..2),
        vec((0..MOVES, choices()), 0..4),
    );
    prop_oneof![
        vec((0..MOVES, choices()), 1..16),
        rounding.prop_map(|(exact, dynamic, rest)| [exact, dynamic, rest].concat()),
    ]
}

fn pick<T: Copy>(options: &[T], choice: usize) -> T {
    options[choice % options.len()]
}

/// Applies a move to the newest value. An error means that it doesn't fit there.
fn apply(g: &mut Builder, values: &[Value], (kind, choices): Move) -> Result<Value> {
    let [a, b, c, d] = choices.map(usize::from);
    let (x, other) = (values[values.len() - 1], pick(values, d));
    let (shape, rank) = (g.shape(x), g.rank(x));
    let misfit = || Error::invalid("the move does not fit");
    let fixed = |axis: usize| {
        shape
            .get(axis)
            .and_then(Dim::as_const)
            .map(|n| n as usize)
            .ok_or_else(misfit)
    };
    let axis = a.checked_rem(rank).ok_or_else(misfit)?;
    let weights = |g: &mut Builder, shape: &[usize]| g.constant(noise(shape, (b * 256 + c) as u64));
    let arithmetic = pick(
        &[BinaryOp::Add, BinaryOp::Mul, BinaryOp::Sub, BinaryOp::Max],
        c,
    );
    let half = pick(&[DType::F16, DType::BF16], b);

    match kind {
        0 => {
            use UnaryOp::*;
            g.unary(
                pick(
                    &[
                        Gelu, GeluTanh, Tanh, Sigmoid, Silu, HardSwish, Abs, Neg, Sin, Erf,
                    ],
                    b,
                ),
                x,
            )
        }
        1 => g.binary(
            pick(&[arithmetic, BinaryOp::Min], b),
            x,
            a as f64 / 200.0 - 0.5,
        ),
        2 | 3 => g.binary(arithmetic, x, other),
        4 | 5 => {
            let axis = pick(&[axis, 1.min(rank - 1), rank - 1], d);
            let mut small = vec![1; rank - axis];
            small[0] = fixed(axis)?;
            let vector = weights(g, &small)?;
            g.binary(arithmetic, x, vector)
        }
        6 => g.transpose(x, axis, b % rank),
        7 => {
            let joined = [Dim::product(shape.get(axis..axis + 2).ok_or_else(misfit)?)];
            g.reshape(x, &[&shape[..axis], &joined, &shape[axis + 2..]].concat())
        }
        8 => {
            let inner = pick(&[1, 2, 3], b);
            let parts = [shape[axis].floor_div(inner), inner.into()];
            g.reshape(x, &[&shape[..axis], &parts, &shape[axis + 1..]].concat())
        }
        9 => {
            let (start, step) = (b % 2, 1 + c % 2);
            g.slice(x, axis, start, (&shape[axis] - start).ceil_div(step), step)
        }
        10 => g.concat(&[x, pick(&[x, other], b)], axis),
        11 => g.pad(x, axis, [(b % 3).into(), (c % 2).into()], 0.25),
        12 => g.reduce(
            pick(&[Reduction::Sum, Reduction::Max, Reduction::Min], c),
            x,
            &[axis, b % rank],
        ),
        13 if b % 2 == 0 => g.softmax(x, axis),
        13 => g.log_softmax(x, axis),
        14 => g.norm(x, b % 2 == 0, 0.1, [None, None]),
        15 | 16 => {
            let stored = weights(g, &[1 + d % 20, fixed(rank - 1)?])?;
            let transposed = g.transpose(stored, 0, 1)?;
            g.matmul(x, transposed)
        }
        17 => {
            let transposed = g.transpose(pick(&[x, other], b), rank.saturating_sub(2), rank - 1)?;
            let product = g.matmul(x, transposed)?;
            g.unary(UnaryOp::Tanh, product)
        }
        18..=20 | STATIC_CONV | INTEGER_POOL | DYNAMIC_CONV => {
            let x = match kind {
                STATIC_CONV | INTEGER_POOL => quantized::rounded(g, x, a)?,
                DYNAMIC_CONV => g.quantize_dynamic(x, 1)?,
                _ => x,
            };
            let window = Window {
                stride: [1 + b % 2, 1 + b / 2 % 2],
                pad_before: [c % 2; 2],
                pad_after: [c % 2; 2],
                ceil_mode: matches!(kind, 20 | INTEGER_POOL) && d % 2 == 0,
                ..Window::new([2 + a % 2, 2 + a / 2 % 2])
            };
            let image = g.permute(x, &[0, 2, 3, 1])?;
            let result = if kind == 20 {
                g.pool(pick(&[PoolKind::Max, PoolKind::Sum], d / 2), image, window)?
            } else if kind == INTEGER_POOL {
                g.pool(PoolKind::Max, image, window)?
            } else {
                let (channels, [height, width]) = (fixed(1)?, window.kernel);
                let groups = pick(&[1, 1, channels.max(1)], d);
                let outputs = pick(&[channels, groups * 3], d / 3);
                if kind < MOVES {
                    let filter = weights(g, &[outputs, channels / groups, height, width])?;
                    let filter = g.permute(filter, &[0, 2, 3, 1])?;
                    g.conv(image, filter, window, groups)?
                } else {
                    quantized::conv(g, image, window, [outputs, channels, groups])?
                }
            };
            g.permute(result, &[0, 3, 1, 2])
        }
        21 => {
            let positions = g.iota(&shape[axis])?;
            let from_the_end = g.sub(-1i64, positions)?;
            let moved = g.move_axis(x, axis, 0)?;
            g.gather(moved, &[from_the_end], true)
        }
        22 => {
            let positions = g.positions(&shape, axis)?;
            let early = g.lt(positions, shape[axis].floor_div(2))?;
            g.select(early, x, other)
        }
        24 => quantized::half_linear(g, x, half, [1 + d % 20, fixed(rank - 1)?]),
        25 | STATIC_LINEAR | DYNAMIC_LINEAR => {
            let x = match kind {
                STATIC_LINEAR => quantized::rounded(g, x, a)?,
                DYNAMIC_LINEAR => g.quantize_dynamic(x, pick(&[rank - 1, rank - 1, axis], c))?,
                _ => x,
            };
            let format = pick(&[WeightFormat::Int8, WeightFormat::Int4], b);
            let sizes = [1 + d % 20, fixed(rank - 1)?, pick(&[1, 1, 2, 3], b / 2)];
            quantized::linear(g, x, format, sizes)
        }
        INTEGER_ADD => {
            let (x, other) = (
                quantized::rounded(g, x, a)?,
                quantized::rounded(g, other, b)?,
            );
            let result = g.binary(arithmetic, x, other)?;
            quantized::rounded(g, result, d)
        }
        INTEGER_CLAMP => {
            let x = quantized::rounded(g, x, a)?;
            let clamped = g.clamp(x, b as f64 / 200.0 - 1.0, c as f64 / 200.0 - 0.2)?;
            quantized::rounded(g, clamped, pick(&[a, a, d], d))
        }
        HALF_PRODUCT => {
            let narrow = g.cast(x, half)?;
            let product = g.mul(narrow, 0.7)?;
            g.cast(product, DType::F32)
        }
        _ => {
            let column = g.unsqueeze(x, axis)?;
            let wider = [&shape[..axis], &[Dim::new(2)], &shape[axis..]].concat();
            g.broadcast_to(column, &wider)
        }
    }
}

fn build(g: &mut Builder, inputs: &[Value], moves: &[Move]) -> Vec<Value> {
    let mut values = inputs.to_vec();
    for &step in moves {
        let small = |g: &Builder, x: Value| {
            g.graph().symbols().hint(&g.graph()[x].ty.element_count()) < 8000
        };
        values.extend(apply(g, &values, step).ok().filter(|&x| small(g, x)));
    }
    vec![values[values.len() - 1], values[values.len() / 2]]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn compiled_graphs_equal_the_reference(
        moves in moves(),
        dynamic in any::<bool>(),
        sizes in [0..4usize, 1..7usize, 1..7usize],
    ) {
        let [batch, height, width] = if dynamic { sizes } else { sizes.map(|size| size.max(1)) };
        let axes = match dynamic {
            true => [UpTo(3), Fixed(6), UpTo(6), UpTo(6)],
            false => [batch, 6, height, width].map(Fixed),
        };
        let function = Function::new(&[(DType::F32, &axes[..]); 2], 2, move |g, inputs| {
            Ok(build(g, inputs, &moves))
        });
        let inputs = [1, 2].map(|seed| noise(&[batch, 6, height, width], seed));

        // Moves that don't fit are skipped, so the oracle must be the graph that serves the call.
        let mut graph = function.import(0, &function.methods()[0].bounds(), &[])?;
        if graph.symbols().admit(&inputs.each_ref().map(Tensor::shape)) == Admission::Missed {
            graph = function.graph_for(&inputs)?;
        }
        let mut loaded = Loaded::new(function);
        match (loaded.call(&inputs), reference::evaluate(&graph, &inputs)) {
            (Ok(actual), Ok(expected)) => {
                prop_assert_eq!(difference(&actual, &expected), None, "{}\n{}", graph, loaded.plan());

                let other = [3, 4].map(|seed| noise(inputs[0].shape(), seed)).to_vec();
                let (batch, together) = loaded.batch(&[other.clone(), inputs.to_vec(), other]);
                prop_assert!(together, "{:?}\n{}", loaded.model.report(0).unbatched, graph);
                prop_assert_eq!(difference(&batch[1].clone()?, &expected), None, "{}", graph);
            }
            (actual, expected) => {
                let kind = |error: Error| error.kind();
                prop_assert_eq!(actual.map_err(kind), expected.map_err(kind), "{}", graph);
            }
        }
    }
}
