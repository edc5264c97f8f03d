//! The meaning of each operator, written to be read and not to be fast.
//!
//! It folds constants, and every pass and backend is tested against it. Sums are kept in `f64`.

mod contract;
mod fourier;
mod movement;
mod quantized;
mod rows;
mod sample;
mod scalar;

use pteron_tensor::{DType, Scalar, Tensor};

pub use self::movement::resolve_index;
pub use self::scalar::{binary, cast, unary};
use crate::{
    Admission, Dim, Error, Formula, Graph, Op, Reading, Result, Term, Value, WeightFormat,
};

/// Why a run gave no outputs.
#[derive(Debug, PartialEq)]
pub enum Stop {
    Failed(Error),
    /// The call misses a guard. It needs the graph that is imported with these reads.
    Missed(Vec<Reading>),
}

/// Runs a graph that has no state, on a call that its guards admit.
pub fn evaluate(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    run(graph, inputs, &mut []).map_err(|stop| match stop {
        Stop::Failed(error) => error,
        Stop::Missed(_) => Error::internal("the call misses the graph's guards"),
    })
}

/// Runs a graph. The inputs must have the types and lie within the bounds that it was built for.
pub fn run(graph: &Graph, inputs: &[Tensor], state: &mut [Tensor]) -> Result<Vec<Tensor>, Stop> {
    let mut reads = Vec::new();
    let admitted = |admission, reads: &Vec<_>| match admission {
        Admission::Admitted(symbols) => Ok(symbols),
        Admission::Missed => Err(Stop::Missed(reads.clone())),
        Admission::Refused(error) => Err(Stop::Failed(error)),
    };
    let shapes: Vec<_> = inputs.iter().map(Tensor::shape).collect();
    let mut symbols = admitted(graph.symbols().admit(&shapes), &reads)?;

    let mut values: Vec<Option<Tensor>> = Vec::new();
    let value = |values: &[Option<Tensor>], x: &Value| {
        let skipped = || Stop::Failed(Error::internal("a value is read outside its branch"));
        values[x.index()].clone().ok_or_else(skipped)
    };
    for (_, node) in graph.nodes() {
        if !graph.symbols().reaches(node.origin.branch, &symbols) {
            values.push(None);
            continue;
        }
        let operands = match node.op {
            Op::Input(position) => vec![inputs[position].clone()],
            Op::State(slot) => vec![state[slot].clone()],
            Op::If(symbol) => {
                let branch = usize::from(Dim::from(symbol).evaluate(&symbols) == 0);
                vec![value(&values, &node.inputs[branch])?]
            }
            _ => (node.inputs.iter().map(|x| value(&values, x))).collect::<Result<_, _>>()?,
        };
        let size = |dim: &Dim| dim.evaluate(&symbols) as usize;
        let shape: Vec<_> = node.ty.shape.iter().map(size).collect();
        let result = apply(&node.op, &operands, node.ty.dtype, &shape, &symbols)
            .map_err(|error| Stop::Failed(error.at(&node.origin)))?;

        if let Op::Read(symbol) = node.op {
            let value = result.get(0).to_i64();
            graph.symbols().record(&mut reads, symbol, value);
            symbols = admitted(graph.symbols().admit_read(symbols, symbol, value), &reads)?;
        }
        values.push(Some(result));
    }

    let results = graph.outputs().iter().map(|x| value(&values, x));
    let results = results.collect::<Result<Vec<_>, _>>()?;
    let mut outputs = Vec::new();
    for (&x, result) in graph.outputs().iter().zip(results) {
        match graph[x].op {
            Op::Store(slot) => state[slot] = result,
            _ => outputs.push(result),
        }
    }
    Ok(outputs)
}

/// Runs one node of a sound graph, whose result has `dtype` and `shape`.
///
/// [`Op::Input`], [`Op::State`] and [`Op::If`] take the tensor that they give as their one operand.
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
        Op::Input(_) | Op::State(_) | Op::Store(_) | Op::Read(_) | Op::If(_) | Op::Reshape => {
            return Ok(inputs[0].reshaped(shape.to_vec()));
        }
        Op::Permute(order) => return Ok(inputs[0].permuted(order)),
        Op::Broadcast => return Ok(movement::broadcast(&inputs[0], shape)),
        Op::Slice { axis, start, step } => {
            let start = start.evaluate(symbols) as usize;
            return Ok(movement::slice(&inputs[0], *axis, start, *step, shape));
        }
        Op::Concat { axis } => return movement::concat(inputs, *axis, shape),

        Op::Dequantize(format) => {
            return Ok(quantized::dequantize(
                *format, &inputs[0], &inputs[1], shape[1],
            ));
        }
        Op::QuantizeDynamic { axis } => return Ok(quantized::quantize_dynamic(&inputs[0], *axis)),

        Op::Random(_) => {
            let draws = std::iter::repeat_with(|| Scalar::Float(fastrand::f64()));
            draws.take(shape.iter().product()).collect()
        }
        Op::Fft { inverse } => fourier::transform(&inputs[0], *inverse),
        Op::Size(dim) => vec![Scalar::Int(dim.evaluate(symbols))],
        Op::Iota => (0..shape[0] as i64).map(Scalar::Int).collect(),
        Op::Map(formula) => return map(formula, inputs, dtype, shape),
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
        Op::QMatMul {
            activations,
            format,
            epilogue,
        } => {
            let last = shape.len() - 1;
            let weights =
                quantized::dequantize(*format, &inputs[1], &inputs[2], inputs[0].shape()[last]);
            let inputs =
                quantized::real_inputs(*activations, last, weights.permuted(&[1, 0]), inputs);
            contract::matmul(&inputs, epilogue, shape)?
        }
        Op::QConv {
            activations,
            window,
            groups,
            epilogue,
        } => {
            let (filter, width) = (inputs[1].shape(), inputs[1].len() / shape[3]);
            let weights = quantized::dequantize(WeightFormat::Int8, &inputs[1], &inputs[2], width);
            let inputs =
                quantized::real_inputs(*activations, 1, weights.reshaped(filter.to_vec()), inputs);
            contract::conv(&inputs, window, *groups, epilogue, shape)?
        }
        Op::Pool { kind, window } => contract::pool(&inputs[0], *kind, window, shape)?,
        Op::Attention(attention) => contract::attention(attention, inputs, shape),
        Op::Sample => sample::sample(&inputs[0], &inputs[1]),
        Op::CachedAttention { .. } => return Err(Error::internal("the evaluator has no pages")),
    };
    Ok(Tensor::from_scalars(dtype, shape.to_vec(), elements))
}

/// It makes the tensor as it goes, since what is folded this way can be a whole table of weights.
fn map(formula: &Formula, inputs: &[Tensor], dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let mut values: Vec<Scalar> = Vec::new();
    let dtype_of = |term: usize| formula.terms[term].1;
    let element = |position| {
        values.clear();
        for &(term, dtype) in &formula.terms {
            let value = match term {
                Term::Input(input) => inputs[input].get(position),
                Term::Const(value) => value,
                Term::Cast(a) => cast(values[a], dtype_of(a), dtype),
                Term::Quantize(quantizer, a) => {
                    quantizer.quantize(values[a].to_f64() as f32).into()
                }
                Term::Dequantize(affine, a) => {
                    f64::from(affine.dequantize(values[a].to_i64())).into()
                }
                Term::Unary(op, a) => unary(op, dtype, values[a]),
                Term::Binary(op, a, b) => binary(op, dtype_of(a), values[a], values[b])?,
                Term::Select(c, a, b) => values[if values[c].to_bool() { a } else { b }],
            };
            values.push(value.cast(dtype));
        }
        Ok(values[values.len() - 1])
    };
    let mut failure = None;
    let elements = (0..shape.iter().product())
        .map(element)
        .map(|element: Result<Scalar>| {
            element.unwrap_or_else(|error| {
                failure.get_or_insert(error);
                Scalar::Int(0)
            })
        });
    let tensor = Tensor::from_scalars(dtype, shape.to_vec(), elements);
    failure.map_or(Ok(tensor), Err)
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
