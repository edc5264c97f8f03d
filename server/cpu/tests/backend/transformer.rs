//! The fused forms of attention, norms and activations give what their pieces give.

use pteron_graph::Axis::{Fixed, UpTo};
use pteron_graph::{Builder, Dim, Reduction, Result, UnaryOp, Value, reference};
use pteron_tensor::{DType, Scalar, Tensor};

use crate::harness::{Function, Loaded, difference, is_cpu, noise};

const HEADS: usize = 2;
const WIDTH: usize = 8;

fn linear(g: &mut Builder, x: Value, seed: u64) -> Result<Value> {
    let shape = g.shape(x);
    let rows = g.reshape(x, &[&shape[0] * &shape[1], WIDTH.into()])?;
    let weight = g.constant(noise(&[WIDTH, WIDTH], seed))?;
    let weight = g.transpose(weight, 0, 1)?;
    let bias = g.constant(noise(&[WIDTH], seed + 100))?;
    let product = g.matmul(rows, weight)?;
    let sum = g.add(product, bias)?;
    g.reshape(sum, &shape)
}

/// A batched product as exporters write it: the heads join the batch, and part from it again.
fn bmm(g: &mut Builder, a: Value, b: Value) -> Result<Value> {
    let (left, right) = (g.shape(a), g.shape(b));
    let flat = |shape: &[Dim]| [&shape[0] * &shape[1], shape[2].clone(), shape[3].clone()];
    let (a, b) = (g.reshape(a, &flat(&left))?, g.reshape(b, &flat(&right))?);
    let product = g.matmul(a, b)?;
    g.reshape(product, &[&left[..3], &right[3..]].concat())
}

#[derive(Clone, Copy)]
enum Spelling {
    /// PyTorch's decomposition of `scaled_dot_product_attention`.
    Decomposed,
    /// `(q @ k / 2).masked_fill(~visible, -inf).softmax(-1)`
    ByHand,
}

fn block(g: &mut Builder, x: Value, visible: Value, spelling: Spelling) -> Result<Value> {
    let [batch, length, _] = g.dims(x, "x")?;
    let split = [
        batch.clone(),
        length.clone(),
        HEADS.into(),
        (WIDTH / HEADS).into(),
    ];
    let mut heads = |seed, order: [usize; 4]| {
        let projected = linear(g, x, seed)?;
        let split = g.reshape(projected, &split)?;
        g.permute(split, &order)
    };
    let (q, k, v) = (
        heads(1, [0, 2, 1, 3])?,
        heads(2, [0, 2, 3, 1])?,
        heads(3, [0, 2, 1, 3])?,
    );
    let visible = g.reshape(visible, &[batch, Dim::ONE, Dim::ONE, length])?;

    let weights = match spelling {
        Spelling::Decomposed => {
            let (q, k) = (g.mul(q, 0.5f64.sqrt())?, g.mul(k, 0.5f64.sqrt())?);
            let scores = bmm(g, q, k)?;
            let mask = g.select(visible, 0.0, f64::NEG_INFINITY)?;
            let scores = g.add(scores, mask)?;
            let weights = g.softmax(scores, 3)?;
            let hidden = g.eq(scores, f64::NEG_INFINITY)?;
            let seen = g.unary(UnaryOp::Not, hidden)?;
            let any = g.reduce(Reduction::Max, seen, &[3])?;
            let none = g.unary(UnaryOp::Not, any)?;
            g.select(none, 0.0, weights)?
        }
        Spelling::ByHand => {
            let scores = bmm(g, q, k)?;
            let scores = g.div(scores, 2.0)?;
            let scores = g.select(visible, scores, f64::NEG_INFINITY)?;
            g.softmax(scores, 3)?
        }
    };
    let attended = bmm(g, weights, v)?;
    let attended = g.permute(attended, &[0, 2, 1, 3])?;
    let attended = g.reshape(attended, &g.shape(x))?;
    let attended = linear(g, attended, 4)?;
    let x = g.add(attended, x)?;

    let normalized = layer_norm(g, x)?;
    let hidden = linear(g, normalized, 5)?;
    gelu(g, hidden)
}

fn layer_norm(g: &mut Builder, x: Value) -> Result<Value> {
    let mean = g.mean(x, &[2])?;
    let centered = g.sub(x, mean)?;
    let squares = g.binary(pteron_graph::BinaryOp::Pow, centered, 2.0)?;
    let variance = g.mean(squares, &[2])?;
    let variance = g.add(variance, 1e-5)?;
    let deviation = g.unary(UnaryOp::Sqrt, variance)?;
    let normalized = g.div(centered, deviation)?;
    let (weight, bias) = (
        g.constant(noise(&[WIDTH], 6))?,
        g.constant(noise(&[WIDTH], 7))?,
    );
    let scaled = g.mul(weight, normalized)?;
    g.add(scaled, bias)
}

fn gelu(g: &mut Builder, x: Value) -> Result<Value> {
    let scaled = g.div(x, std::f64::consts::SQRT_2)?;
    let erf = g.unary(UnaryOp::Erf, scaled)?;
    let (half, gate) = (g.mul(x, 0.5)?, g.add(1.0, erf)?);
    g.mul(half, gate)
}

/// Runs a block at several shapes, the last row of each batch fully masked, and gives its plan.
fn check(spelling: Spelling) -> String {
    let inputs = [
        (DType::F32, &[UpTo(4), UpTo(40), Fixed(WIDTH)][..]),
        (DType::Bool, &[UpTo(4), UpTo(40)][..]),
    ];
    let function = Function::new(&inputs, 1, move |g, x| {
        Ok(vec![block(g, x[0], x[1], spelling)?])
    });
    let mut loaded = Loaded::new(function.clone());

    for (batch, length) in [(2, 1), (3, 7), (4, 40), (0, 5)] {
        let visible =
            (0..batch * length).map(|i| Scalar::Bool(i % 3 != 1 && i / length + 1 < batch));
        let inputs = [
            noise(&[batch, length, WIDTH], 9),
            Tensor::from_scalars(DType::Bool, vec![batch, length], visible),
        ];
        let expected = reference::evaluate(&function.graph_for(&inputs).unwrap(), &inputs).unwrap();
        assert_eq!(difference(&loaded.call(&inputs).unwrap(), &expected), None);
    }
    assert_eq!(loaded.model.plans_compiled(), 1);
    loaded.plan()
}

#[test]
fn decomposed_attention_is_fused_and_gives_zeros_for_masked_rows() {
    let plan = check(Spelling::Decomposed);
    if !is_cpu() {
        return assert_eq!(plan.matches("= matmul").count(), 3, "{plan}");
    }
    insta::assert_snapshot!(plan, @"
    s0 = axis 0 of tensor input 0
    s1 = axis 1 of tensor input 0
    s2 = axis 0 of tensor input 1
    s3 = axis 1 of tensor input 1
    require s2*s3 == s0*s1
    b0: float32[s0*s1, 8] = matmul +bias [in0, ~c0, c1]
    b1: float32[s0*s1, 8] = matmul +bias [in0, ~c2, c3]
    b2: float32[s0*s1, 8] = matmul +bias [in0, ~c4, c5]
    b3: float32[s0, 1, 1, s1] = map {select(x0, 0.0, -inf)} [in1]
    b4: float32[s0, s1, 2, 4] = attention scale=0.5000 zero_masked_rows [b0, b1, b2, ~b3]
    b5: float32[s0*s1, 8] = matmul +bias +residual [b4, ~c6, c7, in0]
    b6: float32[s0, s1, 8] = layer_norm +weight +bias [b5, c8, c9]
    b7: float32[s0*s1, 8] = matmul +bias +gelu [b6, ~c10, c11]
    return [b7]
    ");
}

#[test]
fn attention_that_is_written_by_hand_is_fused_too() {
    let plan = check(Spelling::ByHand);
    if !is_cpu() {
        return assert_eq!(plan.matches("= matmul").count(), 3, "{plan}");
    }
    insta::assert_snapshot!(plan, @"
    s0 = axis 0 of tensor input 0
    s1 = axis 1 of tensor input 0
    s2 = axis 0 of tensor input 1
    s3 = axis 1 of tensor input 1
    require s2*s3 == s0*s1
    b0: float32[s0*s1, 8] = matmul +bias [in0, ~c0, c1]
    b1: float32[s0*s1, 8] = matmul +bias [in0, ~c2, c3]
    b2: float32[s0*s1, 8] = matmul +bias [in0, ~c4, c5]
    b3: float32[s0, 1, 1, s1] = map {select(x0, 0.0, -inf)} [in1]
    b4: float32[s0, s1, 2, 4] = attention scale=0.5000 mask_replaces [b0, b1, b2, ~b3]
    b5: float32[s0*s1, 8] = matmul +bias +residual [b4, ~c6, c7, in0]
    b6: float32[s0, s1, 8] = layer_norm +weight +bias [b5, c8, c9]
    b7: float32[s0*s1, 8] = matmul +bias +gelu [b6, ~c10, c11]
    return [b7]
    ");
}
