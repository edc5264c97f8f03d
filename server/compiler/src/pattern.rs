//! Questions that rules ask about a value. They see maps of one term, so they come before fusion.

use std::slice;

use pteron_graph::{Affine, BinaryOp, Dim, Graph, Op, Result, Term, UnaryOp, Value};
use pteron_tensor::{DType, Scalar};

use crate::rewrite::Rewriter;

/// How far a rule follows a chain of nodes. It keeps each pass linear in the graph's size.
pub(crate) const REACH: usize = 12;

/// `x`, then what it is a view of, and so on.
pub(crate) fn view_chain(graph: &Graph, x: Value) -> impl Iterator<Item = Value> {
    let source = |&x: &Value| graph[x].op.is_view().then(|| graph[x].inputs[0]);
    std::iter::successors(Some(x), source).take(REACH)
}

/// The node that holds the elements of `x`.
pub(crate) fn base(graph: &Graph, x: Value) -> Value {
    view_chain(graph, x).last().unwrap_or(x)
}

/// The one number that fills `x`.
pub(crate) fn fill(graph: &Graph, x: Value) -> Option<Scalar> {
    match &graph[base(graph, x)].op {
        Op::Const(constant) if constant.0.len() == 1 => Some(constant.0.get(0)),
        _ => None,
    }
}

/// Whether two numbers agree about as well as a constant that was typed by hand, or rounded to f32.
pub(crate) fn near(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-6 * b.abs()
}

impl Rewriter {
    pub(crate) fn is_constant(&self, x: Value) -> bool {
        matches!(self[base(self.graph(), x)].op, Op::Const(_))
            && view_chain(self.graph(), x).all(|x| self[x].symbols().is_empty())
    }

    /// The `I8` that `x` is dequantized from, under the same views.
    pub(crate) fn as_int8(&mut self, x: Value) -> Result<Option<(Affine, Value)>> {
        let real = base(self.graph(), x);
        let Some(Term::Dequantize(affine, _)) = self.as_term(real) else {
            return Ok(None);
        };
        let q = self[real].inputs[0];
        let usual =
            (1e-30..1e30).contains(&affine.scale) && i8::try_from(affine.zero_point).is_ok();
        match usual && self.dtype(q) == DType::I8 {
            true => Ok(Some((affine, self.same_views(x, q)?))),
            false => Ok(None),
        }
    }

    pub(crate) fn as_number(&self, x: Value) -> Option<f64> {
        fill(self.graph(), x).map(|number| number.to_f64())
    }

    pub(crate) fn as_term(&self, x: Value) -> Option<Term> {
        match &self[x].op {
            Op::Map(formula) => formula.as_single(),
            _ => None,
        }
    }

    pub(crate) fn as_unary(&self, x: Value, op: UnaryOp) -> Option<Value> {
        (self.as_term(x)? == Term::Unary(op, 0)).then(|| self[x].inputs[0])
    }

    pub(crate) fn as_binary(&self, x: Value, op: BinaryOp) -> Option<(Value, Value)> {
        let inputs = &self[x].inputs;
        (self.as_term(x)? == Term::Binary(op, 0, 1)).then(|| (inputs[0], inputs[1]))
    }

    /// The condition and the two choices.
    pub(crate) fn as_select(&self, x: Value) -> Option<[Value; 3]> {
        let inputs = self[x].inputs[..].try_into().ok();
        inputs.filter(|_| self.as_term(x) == Some(Term::Select(0, 1, 2)))
    }

    /// The operands of a commutative operator, in both orders.
    pub(crate) fn either_way(
        &self,
        x: Value,
        op: BinaryOp,
    ) -> impl Iterator<Item = (Value, Value)> + use<> {
        (self.as_binary(x, op).into_iter()).flat_map(|(a, b)| [(a, b), (b, a)])
    }

    /// The other operand of a commutative operator, and the number that it meets.
    pub(crate) fn with_number(&self, x: Value, op: BinaryOp) -> Option<(Value, f64)> {
        (self.either_way(x, op)).find_map(|(a, b)| Some((a, self.as_number(b)?)))
    }

    /// `(y, c)` where `x` is the float `y` times the number `c`, or divided by its reciprocal.
    pub(crate) fn as_scaled(&self, x: Value) -> Option<(Value, f64)> {
        let divided = || {
            let (dividend, divisor) = self.as_binary(x, BinaryOp::Div)?;
            Some((dividend, self.as_number(divisor)?.recip()))
        };
        (self.with_number(x, BinaryOp::Mul).or_else(divided))
            .filter(|(_, factor)| self.dtype(x).is_float() && factor.is_normal())
    }

    /// A product as a number and its other factors, sorted. `atom` is not taken apart.
    pub(crate) fn factors(&self, x: Value, atom: Option<Value>) -> (f64, Vec<Value>) {
        let (mut coefficient, mut factors, mut pending) = (1.0, Vec::new(), vec![x]);
        let mut splits = 0..REACH;
        while let Some(x) = pending.pop() {
            if Some(x) == atom || splits.next().is_none() {
                factors.push(x);
            } else if let Some((rest, factor)) = self.as_scaled(x) {
                coefficient *= factor;
                pending.push(rest);
            } else if let Some((a, b)) = self.as_binary(x, BinaryOp::Mul) {
                pending.extend([a, b]);
            } else {
                factors.push(x);
            }
        }
        factors.sort_unstable();
        (coefficient, factors)
    }

    /// What `x` repeats, or `x` itself.
    pub(crate) fn before_broadcast(&self, x: Value) -> Value {
        match self[x].op {
            Op::Broadcast => self[x].inputs[0],
            _ => x,
        }
    }

    /// `x` as a vector, if it varies along its last axis alone.
    pub(crate) fn as_vector(&mut self, x: Value) -> Result<Option<Value>> {
        let small = self.before_broadcast(x);
        let (shape, full) = (self.shape(small), self.shape(x));
        let (Some((own, leading)), Some(width)) = (shape.split_last(), full.last()) else {
            return Ok(None);
        };
        if !leading.iter().all(Dim::is_one) {
            return Ok(None);
        }
        let vector = self.reshaped(small, slice::from_ref(own))?;
        self.broadcast_unchecked(vector, slice::from_ref(width))
            .map(Some)
    }
}
