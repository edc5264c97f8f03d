//! The Hadamard transform of the last axis, as a product of small matrices.

use std::sync::LazyLock;

use pteron_graph::{Builder, Dim, Error, Result, Value};
use pteron_tensor::Tensor;

/// The largest power of two that is one matrix.
const BLOCK: usize = 64;

/// Every call shares its matrices, and so their packed form. Those of Sylvester are by exponent.
static SYLVESTER: LazyLock<Vec<Tensor>> = LazyLock::new(|| {
    (0..=BLOCK.ilog2())
        .map(|k| matrix(1 << k, sylvester))
        .collect()
});
static WILLIAMSON: LazyLock<Tensor> = LazyLock::new(|| matrix(28, williamson));

/// The length must be a power of two, or 28 times one. As in ExecuTorch, only that power is normalized.
pub(super) fn transform(g: &mut Builder, x: Value) -> Result<Value> {
    let shape = g.shape(x);
    let length = g.pin(&g.dim(x, shape.len().saturating_sub(1))?) as usize;
    let (mut power, mut factors) = match length % 28 {
        0 => (length / 28, vec![WILLIAMSON.clone()]),
        _ => (length, Vec::new()),
    };
    if !power.is_power_of_two() || !g.dtype(x).is_float() {
        return Err(Error::invalid(format!(
            "the last axis must be floats, a power of two or 28 times one, but has {length}"
        )));
    }
    let scale = (power as f64).sqrt().recip();
    while power > 1 {
        factors.push(SYLVESTER[power.min(BLOCK).ilog2() as usize].clone());
        power /= power.min(BLOCK);
    }

    // Each factor works on the innermost axis, which then becomes the outermost.
    let rows = g.count(&shape[..shape.len() - 1])?;
    let mut y = x;
    for factor in factors.into_iter().rev() {
        let order = factor.shape()[0];
        let factor = g.constant(factor)?;
        y = g.reshape(y, &[rows.clone(), Dim::from(length / order), order.into()])?;
        y = g.matmul(y, factor)?;
        y = g.transpose(y, 1, 2)?;
    }
    let y = g.mul(y, scale)?;
    let y = g.reshape(y, &shape)?;
    g.cast(y, g.dtype(x))
}

fn matrix(order: usize, is_negative: fn(usize, usize) -> bool) -> Tensor {
    let sign = |at: usize| match is_negative(at / order, at % order) {
        true => -1f32,
        false => 1.0,
    };
    Tensor::from_vec(vec![order, order], (0..order * order).map(sign).collect())
}

fn sylvester(row: usize, column: usize) -> bool {
    (row & column).count_ones() % 2 == 1
}

/// ExecuTorch's matrix of order 28: four circulant blocks, placed and signed as quaternions multiply.
fn williamson(row: usize, column: usize) -> bool {
    const BLOCKS: [&[u8; 7]; 4] = [b"+------", b"--++++-", b"-+-++-+", b"-++--++"];
    const SIGNS: [&[u8; 4]; 4] = [b"++++", b"-+-+", b"-++-", b"--++"];
    let (i, j) = (row / 7, column / 7);
    BLOCKS[i ^ j][(7 + column % 7 - row % 7) % 7] != SIGNS[i][j]
}
