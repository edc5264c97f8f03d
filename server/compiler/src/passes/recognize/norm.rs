//! Layer norm and RMS norm, and the weight and bias that follow one.

use pteron_graph::BinaryOp::{Add, Div, Mul, Sub};
use pteron_graph::{Norm, Op, Reduction, Result, UnaryOp, Value};
use pteron_tensor::Scalar;

use crate::pattern::near;
use crate::rewrite::Rewriter;

/// `y / sqrt(mean(y²) + epsilon)`, where `y` is `x` or `x - mean(x)`.
pub(super) fn rule(g: &mut Rewriter, result: Value) -> Result<Option<Value>> {
    let divided = g.as_binary(result, Div);
    let multiplied = g.either_way(result, Mul).filter_map(|(y, reciprocal)| {
        let (one, root) = g.as_binary(g.before_broadcast(reciprocal), Div)?;
        (g.as_number(one)? == 1.0).then_some((y, root))
    });
    let found = divided.into_iter().chain(multiplied).find_map(|(y, root)| {
        let radicand = g.as_unary(g.before_broadcast(root), UnaryOp::Sqrt)?;
        let (variance, epsilon) = g.with_number(radicand, Add)?;
        (g.as_binary(averaged(g, variance)?, Mul)? == (y, y)).then_some((y, epsilon))
    });
    let Some((y, epsilon)) = found else {
        return Ok(None);
    };

    let uncentered = (g.as_binary(y, Sub))
        .and_then(|(x, mean)| averaged(g, g.before_broadcast(mean)).filter(|&of| of == x));
    let op = Op::Norm(Norm {
        centered: uncentered.is_some(),
        epsilon: Scalar::Float(epsilon),
        weight: false,
        bias: false,
    });
    let ty = g[result].ty.clone();
    g.push(op, vec![uncentered.unwrap_or(y)], ty).map(Some)
}

/// `norm * weight` and `norm + bias`.
pub(super) fn affine(g: &mut Rewriter, result: Value) -> Result<Option<Value>> {
    for op in [Mul, Add] {
        for (source, operand) in g.either_way(result, op) {
            let mut node = g[source].clone();
            let Op::Norm(norm) = &mut node.op else {
                continue;
            };
            if norm.bias || (op == Mul && norm.weight) || !g.has_one_use(source) {
                continue;
            }
            let Some(vector) = g.as_vector(operand)? else {
                continue;
            };

            *(if op == Mul {
                &mut norm.weight
            } else {
                &mut norm.bias
            }) = true;
            node.inputs.push(vector);
            return g.push(node.op, node.inputs, node.ty).map(Some);
        }
    }
    Ok(None)
}

/// What `mean` is the mean of, along the last axis.
fn averaged(g: &Rewriter, mean: Value) -> Option<Value> {
    let (sum, factor) = g.as_scaled(mean)?;
    let Op::Reduce {
        reduction: Reduction::Sum,
        axes,
    } = &g[sum].op
    else {
        return None;
    };
    let x = g[sum].inputs[0];
    let width = g[x].ty.shape.last()?.as_const()?;
    (*axes == (g.rank(x) - 1..g.rank(x)) && near(factor * width as f64, 1.0)).then_some(x)
}
