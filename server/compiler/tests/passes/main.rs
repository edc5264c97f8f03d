//! Snapshots of what the passes make of small graphs. Each is also held to the reference evaluator.

mod products;

use insta::assert_snapshot;
use pteron_compiler::{Access, Target, compile, optimize};
use pteron_graph::{
    Axis, BinaryOp, Builder, Dim, Graph, PoolKind, Result, UnaryOp, Value, Window, reference,
};
use pteron_tensor::{DType, Scalar, Tensor};

const TARGET: Target = Target {
    half_precision: false,
    packs_weights: true,
    merges_projections: false,
    unfolds_patches: false,
    writes_rows: |_, _| false,
    may_join: |_, _| false,
    narrow_to: None,
    access: |op, _, position| match (op, position) {
        (pteron_graph::Op::Map(_), _) | (_, 1) => Access::Strided,
        _ => Access::Dense,
    },
};

fn wave(dtype: DType, shape: &[usize]) -> Tensor {
    let count = shape.iter().product::<usize>();
    let elements = (0..count).map(|i| Scalar::Float(((i * i + count) as f64).sin()));
    Tensor::from_scalars(dtype, shape.to_vec(), elements)
}

fn weights(g: &mut Builder, shape: &[usize]) -> Result<Value> {
    g.constant(wave(DType::F32, shape))
}

/// The plan for a function of one input, once the optimized graph has given the same answer.
fn plan_for(
    target: &Target,
    dtype: DType,
    shape: &[usize],
    build: impl Fn(&mut Builder, Value) -> Result<Value>,
) -> String {
    let mut g = Builder::new();
    let axes: Vec<_> = shape.iter().map(|&size| Axis::Fixed(size)).collect();
    let x = g.input(dtype, &axes, shape).unwrap();
    let y = build(&mut g, x).unwrap();
    let graph = g.finish(&[y]);

    let run = |graph: &Graph| {
        reference::evaluate(graph, &[wave(dtype, shape)])
            .unwrap()
            .remove(0)
    };
    let (before, after) = (
        run(&graph),
        run(&optimize(&graph, target, &mut |_| Ok(())).unwrap()),
    );
    assert_eq!(
        (before.dtype(), before.shape()),
        (after.dtype(), after.shape())
    );
    for (a, b) in before.scalars().zip(after.scalars()) {
        assert!((a.to_f64() - b.to_f64()).abs() < 1e-4, "{a} became {b}");
    }
    compile(&graph, target, false, None, &mut |_| Ok(()))
        .unwrap()
        .single
        .to_string()
}

fn plan(shape: &[usize], build: impl Fn(&mut Builder, Value) -> Result<Value>) -> String {
    plan_for(&TARGET, DType::F32, shape, build)
}

/// A channels-first 3x3 convolution, then a batch norm.
fn conv_and_norm(g: &mut Builder, x: Value) -> Result<Value> {
    let filter = weights(g, &[4, 4, 3, 3])?;
    let (x, filter) = (
        g.permute(x, &[0, 2, 3, 1])?,
        g.permute(filter, &[0, 2, 3, 1])?,
    );
    let window = Window {
        pad_before: [1, 1],
        pad_after: [1, 1],
        ..Window::new([3, 3])
    };
    let y = g.conv(x, filter, window, 1)?;
    let y = g.permute(y, &[0, 3, 1, 2])?;

    let mean = weights(g, &[4, 1, 1])?;
    let variance = g.unary(UnaryOp::Exp, mean)?;
    let scale = g.binary(BinaryOp::Pow, variance, -0.5)?;
    let centered = g.sub(y, mean)?;
    let scaled = g.mul(centered, scale)?;
    g.add(scaled, 0.5)
}

#[test]
fn a_residual_block_is_two_convolutions_in_channels_last() {
    let plan = plan(&[1, 4, 6, 6], |g, x| {
        let skip = conv_and_norm(g, x)?;
        let skip = g.clamp(skip, 0.0, 6.0)?;
        let y = conv_and_norm(g, skip)?;
        let y = g.add(skip, y)?;
        let y = g.max(y, 0.0)?;
        let y = g.permute(y, &[0, 2, 3, 1])?;
        let y = g.pool(PoolKind::Max, y, Window::new([2, 2]))?;
        let y = g.permute(y, &[0, 3, 1, 2])?;
        g.mean(y, &[2, 3])
    });
    assert_snapshot!(plan, @"
    b0: float32[1, 6, 6, 4] = copy [~in0]
    b1: float32[1, 6, 6, 4] = conv 3x3 pad=1x1 +scale +bias +clamp(0.0, 6.0) [b0, ~c0, c1, c2]
    b2: float32[1, 6, 6, 4] = conv 3x3 pad=1x1 +scale +bias +residual +clamp(0.0, inf) [b1, ~c3, c1, c2, b1]
    b3: float32[1, 5, 5, 4] = pool max 2x2 [b2]
    b4: float32[1, 1, 1, 4] = sum axes=1..3 [b3]
    b5: float32[1, 1, 1, 4] = map {div(x0, 25.0)} [b4]
    return [b5]
    ");
}

#[test]
fn pixels_that_become_tokens_stay_where_they_are() {
    let plan = plan(&[1, 4, 6, 6], |g, x| {
        let y = conv_and_norm(g, x)?;
        let y = g.reshape(y, &[1, 4, 36].map(Dim::new))?;
        let (tokens, first) = (g.transpose(y, 1, 2)?, weights(g, &[1, 1, 4])?);
        g.concat(&[first, tokens], 1)
    });
    assert_snapshot!(plan, @"
    b0: float32[1, 6, 6, 4] = copy [~in0]
    b1: float32[1, 6, 6, 4] = conv 3x3 pad=1x1 +scale +bias [b0, ~c0, c1, c2]
    b2: float32[1, 1, 4] = copy [c3]
    b2: float32[1, 36, 4] = copy [b1]
    return [b2]
    ");
}

#[test]
fn a_product_that_is_read_twice_keeps_its_plain_result() {
    let plan = plan(&[2, 3], |g, x| {
        let w = weights(g, &[3, 3])?;
        let product = g.matmul(x, w)?;
        let gate = g.max(product, 0.0)?;
        g.mul(product, gate)
    });
    assert_snapshot!(plan, @"
    b0: float32[2, 3] = matmul [in0, c0]
    b1: float32[2, 3] = map {mul(x0, max(x0, 0.0))} [b0]
    return [b1]
    ");
}

#[test]
fn a_scale_after_an_activation_stays_after_it() {
    let plan = plan(&[2, 3], |g, x| {
        let (w, scale) = (weights(g, &[3, 3])?, weights(g, &[3])?);
        let product = g.matmul(x, w)?;
        let active = g.max(product, 0.0)?;
        g.mul(active, scale)
    });
    assert_snapshot!(plan, @"
    b0: float32[2, 3] = matmul +clamp(0.0, inf) [in0, c0]
    b1: float32[2, 3] = map {mul(x0, x1)} [b0, ~c1]
    return [b1]
    ");
}

#[test]
fn activations_are_recognized_in_their_usual_spellings() {
    let plan = plan(&[5], |g, x| {
        let cube = g.binary(BinaryOp::Pow, x, 3.0)?;
        let cubic = g.mul(0.044715, cube)?;
        let sum = g.add(x, cubic)?;
        let inner = g.mul((2.0 / std::f64::consts::PI).sqrt(), sum)?;
        let tanh = g.unary(UnaryOp::Tanh, inner)?;
        let (half, gate) = (g.mul(0.5, x)?, g.add(1.0, tanh)?);
        let x = g.mul(half, gate)?;

        let gate = g.unary(UnaryOp::Sigmoid, x)?;
        let x = g.mul(gate, x)?;

        let shifted = g.add(x, 3.0)?;
        let gate = g.clamp(shifted, 0.0, 6.0)?;
        let gated = g.mul(x, gate)?;
        g.div(gated, 6.0)
    });
    assert_snapshot!(plan, @"
    b0: float32[5] = map {hardswish(silu(gelutanh(x0)))} [in0]
    return [b0]
    ");
}

#[test]
fn a_near_miss_of_gelu_is_left_as_it_is() {
    let plan = plan(&[5], |g, x| {
        let scaled = g.mul(x, 0.7)?;
        let erf = g.unary(UnaryOp::Erf, scaled)?;
        let (half, gate) = (g.mul(x, 0.5)?, g.add(erf, 1.0)?);
        g.mul(half, gate)
    });
    assert_snapshot!(plan, @"
    b0: float32[5] = map {mul(mul(x0, 0.5), add(erf(mul(x0, 0.7)), 1.0))} [in0]
    return [b0]
    ");
}

#[test]
fn an_rms_norm_takes_its_weight() {
    let plan = plan(&[2, 6], |g, x| {
        let squares = g.binary(BinaryOp::Pow, x, 2.0)?;
        let mean = g.mean(squares, &[1])?;
        let mean = g.add(mean, 1e-6)?;
        let reciprocal = g.binary(BinaryOp::Pow, mean, -0.5)?;
        let normalized = g.mul(x, reciprocal)?;
        let weight = weights(g, &[6])?;
        g.mul(weight, normalized)
    });
    assert_snapshot!(plan, @"
    b0: float32[2, 6] = rms_norm +weight [in0, c0]
    return [b0]
    ");
}

#[test]
fn what_repeats_along_an_axis_is_computed_once() {
    let plan = plan(&[1, 6], |g, x| {
        let wide = g.broadcast_to(x, &[100, 6].map(Dim::from))?;
        g.unary(UnaryOp::Exp, wide)
    });
    assert_snapshot!(plan, @"
    b0: float32[1, 6] = map {exp(x0)} [in0]
    b1: float32[100, 6] = copy [~b0]
    return [b1]
    ");
}

#[test]
fn a_half_precision_product_is_computed_in_f32() {
    let plan = plan_for(&TARGET, DType::F16, &[2, 3], |g, x| {
        let w = g.constant(wave(DType::F16, &[3, 4]))?;
        g.matmul(x, w)
    });
    assert_snapshot!(plan, @"
    b0: float32[2, 3] = map {float32(x0)} [in0]
    b1: float32[2, 4] = matmul [b0, c0]
    b2: float16[2, 4] = map {float16(x0)} [b1]
    return [b2]
    ");
}

#[test]
fn folding_stops_when_its_budget_does() {
    let mut g = Builder::new();
    let w = weights(&mut g, &[100]).unwrap();
    let y = g.unary(UnaryOp::Exp, w).unwrap();
    let refusal = pteron_graph::Error::invalid("no room");
    let mut budget = |bytes| {
        if bytes < 400 {
            Ok(())
        } else {
            Err(refusal.clone())
        }
    };
    assert_eq!(
        optimize(&g.finish(&[y]), &TARGET, &mut budget).err(),
        Some(refusal)
    );
}
