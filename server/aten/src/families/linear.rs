//! Matrix products.

use pteron_graph::{Builder, Condition, Operand, Result, Value};

use crate::precision::{is_number, scaled, widen};
use crate::registry::family;

family! {
    "aten::addmm.out" => addmm,
    "aten::bmm.out" => bmm,
    "aten::linear.out" => linear,
    "aten::mm.out" => mm,
}

/// `beta * bias + alpha * a @ b`. If `beta` is 0, not even a NaN in the bias counts.
fn addmm(
    g: &mut Builder,
    bias: Value,
    a: Value,
    b: Value,
    beta: Operand,
    alpha: Operand,
) -> Result<Value> {
    let dtype = g.dtype(a);
    let (a, b) = (widen(g, a)?, widen(g, b)?);
    let product = mm(g, a, b)?;
    let mut y = scaled(g, product, alpha)?;
    if !is_number(&beta, 0.0) {
        let bias = widen(g, bias)?;
        let bias = scaled(g, bias, beta)?;
        let bias = g.broadcast_to(bias, &g.shape(y))?;
        y = g.add(y, bias)?;
    }
    g.cast(y, dtype)
}

fn bmm(g: &mut Builder, a: Value, b: Value) -> Result<Value> {
    let ([left, _, _], [right, _, _]) = (g.dims(a, "each operand")?, g.dims(b, "each operand")?);
    g.require(Condition::eq(left, right), "the batch sizes must agree")?;
    g.matmul(a, b)
}

/// `x @ weightᵀ + bias`, for a weight of `[outputs, inputs]`
pub fn linear(g: &mut Builder, x: Value, weight: Value, bias: Option<Value>) -> Result<Value> {
    if g.rank(x) == 1 {
        let row = g.unsqueeze(x, 0)?;
        let y = linear(g, row, weight, bias)?;
        return g.squeeze(y, &[0]);
    }

    g.dims::<2>(weight, "the weight")?;
    let (rows, columns) = (widen(g, x)?, g.transpose(weight, 0, 1)?);
    let y = g.matmul(rows, columns)?;
    let y = with_bias(g, y, bias)?;
    g.cast(y, g.dtype(x))
}

/// `y + bias`, where the bias can't make the result larger
pub fn with_bias(g: &mut Builder, y: Value, bias: Option<Value>) -> Result<Value> {
    bias.map_or(Ok(y), |bias| {
        let bias = g.broadcast_to(bias, &g.shape(y))?;
        g.add(y, bias)
    })
}

fn mm(g: &mut Builder, a: Value, b: Value) -> Result<Value> {
    g.dims::<2>(a, "each operand")?;
    g.dims::<2>(b, "each operand")?;
    g.matmul(a, b)
}
