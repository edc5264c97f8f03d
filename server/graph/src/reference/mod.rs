//! The meaning of each operator, written to be read and not to be fast.
//!
//! It folds constants, and every pass and backend is tested against it. Sums are kept in `f64`.

mod contract;
mod movement;
mod rows;
mod scalar;

use pteron_tensor::{DType, Scalar, Tensor};

pub use self::movement::resolve_index;
pub use self::scalar::{binary, cast, unary};
use crate::{Admission, Dim, Error, Formula, Graph, Op, Result, Term};

/// Runs a graph. The inputs must have the types and lie within the bounds that it was built for.
pub fn evaluate(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let shapes: Vec<_> = inputs.iter().map(Tensor::shape).collect();
    let symbols = match graph.symbols().admit(&shapes) {
        Admission::Admitted(symbols) => symbols,
        Admission::Missed => return Err(Error::internal("the shapes miss the graph's guards")),
        Admission::Refused(error) => return Err(error),
    };

    let mut values: Vec<Tensor> = Vec::new();
    for (_, node) in graph.nodes() {
        let operands: Vec<_> = match node.op {
            Op::Input(position) => vec![inputs[position].clone()],
            _ => (node.inputs.iter().map(|x| values[x.index()].clone())).collect(),
        };
        let size = |dim: &Dim| dim.evaluate(&symbols) as usize;
        let shape: Vec<_> = node.ty.shape.iter().map(size).collect();
        let value = apply(&node.op, &operands, node.ty.dtype, &shape, &symbols);
        values.push(value.map_err(|error| error.at(&node.origin))?);
    }
    Ok((graph.outputs().iter().map(|x| values[x.index()].clone())).collect())
}

/// Runs one node of a sound graph, whose result has `dtype` and `shape`.
///
/// The operand of [`Op::Input`] is the graph's input.
pub fn apply(
    op: &Op,
    inputs: &[Tensor],
    dtype: DType,
    shape: &[usize],
    symbols: &[i64],
) -> Result<Tensor> {
    if shape.contains(&0) {
        return Ok(Tensor::from_scalars(dtype, shape.to_vec(), []));
    }

    let elements = match op {
        Op::Const(constant) => return Ok(constant.0.clone()),
        Op::Input(_) | Op::Reshape => return Ok(inputs[0].reshaped(shape.to_vec())),
        Op::Permute(order) => return Ok(inputs[0].permuted(order)),
        Op::Broadcast => return Ok(movement::broadcast(&inputs[0], shape)),
        Op::Slice { axis, start, step } => {
            let start = start.evaluate(symbols) as usize;
            return Ok(movement::slice(&inputs[0], *axis, start, *step, shape));
        }
        Op::Concat { axis } => return movement::concat(inputs, *axis, shape),

        Op::Size(dim) => vec![Scalar::Int(dim.evaluate(symbols))],
        Op::Iota => (0..shape[0] as i64).map(Scalar::Int).collect(),
        Op::Map(formula) => map(formula, inputs, shape.iter().product())?,
        Op::Gather { wrap } => movement::gather(&inputs[0], &inputs[1..], *wrap)?,
        Op::Scatter { wrap, combine } => movement::scatter(inputs, *wrap, *combine)?,
        Op::Reduce { reduction, axes } => rows::reduce(&inputs[0], *reduction, axes.clone())?,
        Op::ArgReduce { largest, axis } => rows::arg_reduce(&inputs[0], *axis, *largest),
        Op::Cumulative { reduction, axis } => rows::cumulative(&inputs[0], *reduction, *axis)?,
        Op::ArgSort { descending } => rows::arg_sort(&inputs[0], *descending),
        Op::Softmax { log } => rows::softmax(&inputs[0], *log),
        Op::Norm(norm) => rows::norm(norm, inputs),
        Op::MatMul(epilogue) => contract::matmul(inputs, epilogue, shape)?,
        Op::Conv {
            window,
            groups,
            epilogue,
        } => contract::conv(inputs, window, *groups, epilogue, shape)?,
        Op::Pool { kind, window } => contract::pool(&inputs[0], *kind, window, shape)?,
        Op::Attention(attention) => contract::attention(attention, inputs, shape),
    };
    Ok(Tensor::from_scalars(dtype, shape.to_vec(), elements))
}

fn map(formula: &Formula, inputs: &[Tensor], count: usize) -> Result<Vec<Scalar>> {
    let mut values: Vec<Scalar> = Vec::new();
    let dtype_of = |term: usize| formula.terms[term].1;
    let element = |position| {
        values.clear();
        for &(term, dtype) in &formula.terms {
            let value = match term {
                Term::Input(input) => inputs[input].get(position),
                Term::Const(value) => value,
                Term::Cast(a) => cast(values[a], dtype_of(a), dtype),
                Term::Unary(op, a) => unary(op, dtype, values[a]),
                Term::Binary(op, a, b) => binary(op, dtype_of(a), values[a], values[b])?,
                Term::Select(c, a, b) => values[if values[c].to_bool() { a } else { b }],
            };
            values.push(value.cast(dtype));
        }
        Ok(values[values.len() - 1])
    };
    (0..count).map(element).collect()
}

/// Every index of a shape, in row-major order.
fn indices<const N: usize>(shape: &[usize]) -> impl Iterator<Item = [usize; N]> {
    (0..shape.iter().product()).map(move |mut position: usize| {
        let mut index = [0; N];
        for axis in (0..N).rev() {
            (position, index[axis]) = (position / shape[axis], position % shape[axis]);
        }
        index
    })
}

/// The element at an index.
fn at<const N: usize>(x: &Tensor, index: [usize; N]) -> Scalar {
    let axes = index.into_iter().zip(x.shape());
    x.get(axes.fold(0, |position, (i, size)| position * size + i))
}
