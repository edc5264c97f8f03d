//! Activations of the form `c * x * gate(x)`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use pteron_graph::BinaryOp::{Add, Max, Min};
use pteron_graph::{Result, UnaryOp, Value};

use crate::pattern::near;
use crate::rewrite::Rewriter;

/// Gives the `x` of a gate.
type Gate = fn(&Rewriter, Value) -> Option<Value>;

const ACTIVATIONS: [(UnaryOp, f64, Gate); 4] = [
    (UnaryOp::Gelu, 0.5, erf_gate),
    (UnaryOp::GeluTanh, 0.5, tanh_gate),
    (UnaryOp::Silu, 1.0, sigmoid_gate),
    (UnaryOp::HardSwish, 1.0 / 6.0, hard_gate),
];

pub(super) fn rule(g: &mut Rewriter, product: Value) -> Result<Option<Value>> {
    for gate in g.factors(product, None).1 {
        for (op, expected, argument) in ACTIVATIONS {
            let Some(x) = argument(g, gate) else { continue };
            let (coefficient, factors) = g.factors(product, Some(x));
            if near(coefficient, expected) && factors == [x, gate] {
                return g.unary(op, x).map(Some);
            }
        }
    }
    Ok(None)
}

/// `1 + erf(x / √2)`
fn erf_gate(g: &Rewriter, gate: Value) -> Option<Value> {
    let erf = expect(g.with_number(gate, Add), 1.0)?;
    expect(g.as_scaled(g.as_unary(erf, UnaryOp::Erf)?), FRAC_1_SQRT_2)
}

/// `1 + tanh(√(2/π) * (x + 0.044715 x³))`
fn tanh_gate(g: &Rewriter, gate: Value) -> Option<Value> {
    let tanh = expect(g.with_number(gate, Add), 1.0)?;
    let scaled = g.as_scaled(g.as_unary(tanh, UnaryOp::Tanh)?);
    let sum = expect(scaled, FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?;
    g.either_way(sum, Add).find_map(|(x, cubic)| {
        let (coefficient, factors) = g.factors(cubic, Some(x));
        (near(coefficient, 0.044715) && factors == [x; 3]).then_some(x)
    })
}

fn sigmoid_gate(g: &Rewriter, gate: Value) -> Option<Value> {
    g.as_unary(gate, UnaryOp::Sigmoid)
}

/// `clamp(x + 3, 0, 6)`
fn hard_gate(g: &Rewriter, gate: Value) -> Option<Value> {
    let raised = expect(g.with_number(gate, Min), 6.0)?;
    let shifted = expect(g.with_number(raised, Max), 0.0)?;
    expect(g.with_number(shifted, Add), 3.0)
}

fn expect(found: Option<(Value, f64)>, number: f64) -> Option<Value> {
    found.and_then(|(x, actual)| near(actual, number).then_some(x))
}
