//! Checks that each node keeps its operator's contract, at the example's sizes.

use pteron_tensor::DType;

use crate::{
    Activations, Branch, Epilogue, Error, Formula, Graph, Node, Op, PoolKind, Result, Term, Type,
    WeightFormat, Window,
};

/// A type at the example's sizes.
#[derive(Clone, PartialEq)]
struct Sized {
    dtype: DType,
    shape: Vec<i64>,
}

impl Sized {
    fn is(&self, dtype: DType, shape: &[i64]) -> bool {
        self.dtype == dtype && self.shape == shape
    }

    /// Whether this is a vector along the last axis of `other`.
    fn spans(&self, other: &Self) -> bool {
        (other.shape.last()).is_some_and(|&width| self.is(other.dtype, &[width]))
    }

    fn with(&self, axis: usize, size: i64) -> Option<Vec<i64>> {
        let mut shape = self.shape.clone();
        *shape.get_mut(axis)? = size;
        Some(shape)
    }
}

impl Graph {
    /// A failure is a bug in the builder or in a pass.
    pub fn verify(&self) -> Result<()> {
        let examples = self.symbols().examples();
        let sized = |ty: &Type| Sized {
            dtype: ty.dtype,
            shape: ty.shape.iter().map(|dim| dim.evaluate(examples)).collect(),
        };

        for (value, node) in self.nodes() {
            let inputs: Vec<_> = node.inputs.iter().map(|&x| sized(&self[x].ty)).collect();
            let result = sized(&node.ty);
            let sound = node.inputs.iter().all(|&input| input < value)
                && self.has_its_inputs(node)
                && result.shape.iter().all(|&size| size >= 0)
                && fits(&node.op, &inputs, &result, examples) == Some(true);
            if !sound {
                let inputs: Vec<_> = node
                    .inputs
                    .iter()
                    .map(|&x| self[x].ty.to_string())
                    .collect();
                let message = format!("`{}` can't make {} of {inputs:?}", node.op, node.ty);
                return Err(Error::internal(message).at(&node.origin));
            }
        }
        Ok(())
    }

    /// Whether each input is computed in every call in which the node reads it.
    fn has_its_inputs(&self, node: &Node) -> bool {
        node.inputs.iter().enumerate().all(|(position, &input)| {
            let taken = position == 0;
            let place = match node.op {
                Op::If(condition) => Some(Branch { condition, taken }),
                _ => node.origin.branch,
            };
            let mut path = self.symbols().path(place);
            (self[input].origin.branch).is_none_or(|own| path.any(|branch| branch == own))
        })
    }
}

/// `None` is a misfit too: an axis that isn't there.
fn fits(op: &Op, inputs: &[Sized], y: &Sized, examples: &[i64]) -> Option<bool> {
    let count = |x: &Sized| x.shape.iter().copied().fold(1, i64::saturating_mul);
    Some(match (op, inputs) {
        (Op::Input(_) | Op::State(_), []) => true,
        (Op::Random(_), []) => y.dtype == DType::F64,
        (Op::Store(_), [x]) => x == y,
        (Op::Read(_), [x]) => x == y && y.is(DType::I64, &[]),
        (Op::If(_), [a, b]) => {
            [a, b].map(|x| (x.dtype, x.shape.len())) == [(y.dtype, y.shape.len()); 2]
        }
        (Op::QuantizeDynamic { axis }, [x]) => {
            x == y && x.dtype == DType::F32 && *axis < x.shape.len()
        }
        (Op::Dequantize(format), [data, scales]) => {
            *y == dequantized(*format, data, scales, *y.shape.last()?)?
        }
        (Op::Fft { .. }, [x]) => x == y && x.dtype.is_float() && matches!(x.shape[..], [.., _, 2]),
        (Op::Const(constant), []) => {
            let shape: Vec<_> = constant.0.shape().iter().map(|&size| size as i64).collect();
            y.is(constant.0.dtype(), &shape)
        }
        (Op::Size(_), []) => y.is(DType::I64, &[]),
        (Op::Iota, []) => y.is(DType::I64, &[count(y)]),

        (Op::Reshape, [x]) => x.dtype == y.dtype && count(x) == count(y),
        (Op::Permute(order), [x]) => {
            let shape: Option<Vec<_>> = order.iter().map(|&a| x.shape.get(a).copied()).collect();
            y.is(x.dtype, &shape?) && (0..x.shape.len()).all(|axis| order.contains(&axis))
        }
        (Op::Broadcast, [x]) => {
            let mut pairs = x.shape.iter().zip(&y.shape);
            (x.dtype, x.shape.len()) == (y.dtype, y.shape.len())
                && pairs.all(|(a, b)| a == b || *a == 1)
        }
        (Op::Slice { axis, start, step }, [x]) => {
            let (start, length) = (start.evaluate(examples), *y.shape.get(*axis)?);
            let last = start.checked_add((length - 1).checked_mul((*step).try_into().ok()?)?)?;
            y.is(x.dtype, &x.with(*axis, length)?) && start >= 0 && last < x.shape[*axis]
        }
        (Op::Concat { axis }, parts) => {
            let others = y.with(*axis, 0)?;
            (parts.iter()).all(|x| x.dtype == y.dtype && x.with(*axis, 0).as_ref() == Some(&others))
                && parts.iter().map(|x| x.shape[*axis]).sum::<i64>() == y.shape[*axis]
        }

        (Op::Map(formula), _) => {
            inputs.iter().all(|x| x.shape == y.shape) && result_type(formula, inputs)? == y.dtype
        }
        (Op::Gather { .. }, [data, indices @ ..]) => y.is(data.dtype, &selection(data, indices)?),
        (Op::Scatter { .. }, [data, updates, indices @ ..]) => {
            data == y && updates.is(data.dtype, &selection(data, indices)?)
        }

        (Op::Reduce { axes, .. }, [x]) => {
            let mut shape = x.shape.clone();
            shape.get_mut(axes.clone())?.fill(1);
            y.is(x.dtype, &shape)
        }
        (Op::ArgReduce { axis, .. }, [x]) => y.is(DType::I64, &x.with(*axis, 1)?),
        (Op::Cumulative { axis, .. }, [x]) => x == y && *axis < x.shape.len(),
        (Op::ArgSort { .. }, [x]) => y.is(DType::I64, &x.shape) && !x.shape.is_empty(),
        (Op::Softmax { .. }, [x]) => x == y && x.dtype.is_float() && !x.shape.is_empty(),
        (Op::Norm(norm), [x, vectors @ ..]) => {
            vectors.len() == usize::from(norm.weight) + usize::from(norm.bias)
                && vectors.iter().all(|vector| vector.spans(x))
                && (x == y && x.dtype.is_float() && !x.shape.is_empty())
        }

        (Op::MatMul(epilogue), [a, b, rest @ ..]) => {
            epilogue_fits(epilogue, rest, product(a, b)?, y)
        }
        (
            Op::Conv {
                window,
                groups,
                epilogue,
            },
            [x, filter, rest @ ..],
        ) => epilogue_fits(
            epilogue,
            rest,
            convolution(x, filter, window, *groups, y)?,
            y,
        ),
        (
            Op::QMatMul {
                activations,
                format,
                epilogue,
            },
            [x, data, scales, rest @ ..],
        ) => {
            let mut weights = dequantized(*format, data, scales, *x.shape.last()?)?;
            weights.shape.reverse();
            !epilogue.scale
                && epilogue_fits(
                    epilogue,
                    rest,
                    product(&real(*activations, x)?, &weights)?,
                    y,
                )
        }
        (
            Op::QConv {
                activations,
                window,
                groups,
                epilogue,
            },
            [x, filter, scales, rest @ ..],
        ) => {
            let real_filter = Sized {
                dtype: DType::F32,
                ..filter.clone()
            };
            let result = convolution(&real(*activations, x)?, &real_filter, window, *groups, y)?;
            (filter.dtype == DType::I8 && scales.is(DType::F32, &[filter.shape[0], 1]))
                && (!epilogue.scale && epilogue_fits(epilogue, rest, result, y))
        }
        (Op::Pool { kind, .. }, [x]) => {
            let ([batch, _, _, channels], [_, height, width, _]) = (axes(x)?, axes(y)?);
            let dtype = if *kind == PoolKind::ArgMax {
                DType::I64
            } else {
                x.dtype
            };
            y.is(dtype, &[batch, height, width, channels])
        }
        (Op::Attention(_), [q, k, v, mask @ ..]) => {
            let ([batch, queries, heads, depth], [_, keys, groups, width]) = (axes(q)?, axes(v)?);
            (q.dtype.is_float() && mask.len() <= 1 && heads.checked_rem(groups)? == 0)
                && k.is(q.dtype, &[batch, keys, groups, depth])
                && v.is(q.dtype, &[batch, keys, groups, width])
                && y.is(q.dtype, &[batch, queries, heads, width])
                && (mask.iter()).all(|mask| mask.is(q.dtype, &[batch, heads, queries, keys]))
        }
        (Op::CachedAttention { .. }, [q, k, v, places]) => {
            let ([rows, _, heads, depth], [_, _, groups, width]) = (axes(q)?, axes(v)?);
            (places.is(DType::I64, &[rows, 2]) && heads.checked_rem(groups)? == 0)
                && q.is(DType::F32, &[rows, 1, heads, depth])
                && k.is(DType::F32, &[rows, 1, groups, depth])
                && v.is(DType::F32, &[rows, 1, groups, width])
                && y.is(DType::F32, &[rows, 1, heads, width])
        }
        (Op::Sample, [logits, settings]) => {
            let [rows, _] = logits.shape[..].try_into().ok()?;
            (logits.dtype == DType::F32 && settings.is(DType::F64, &[rows, 4]))
                && y.is(DType::I64, &[rows])
        }
        _ => false,
    })
}

fn axes(x: &Sized) -> Option<[i64; 4]> {
    x.shape[..].try_into().ok()
}

fn selection(data: &Sized, indices: &[Sized]) -> Option<Vec<i64>> {
    let shape = &indices.first()?.shape;
    let uniform = indices.iter().all(|index| index.is(DType::I64, shape));
    uniform.then_some([shape, data.shape.get(indices.len()..)?].concat())
}

fn product(a: &Sized, b: &Sized) -> Option<Sized> {
    let ([batch @ .., m, k], [other @ .., inner, n]) = (&a.shape[..], &b.shape[..]) else {
        return None;
    };
    let compact =
        a.dtype == DType::F32 && matches!(b.dtype, DType::F16 | DType::BF16) && other.is_empty();
    let fits =
        k == inner && (a.dtype == b.dtype || compact) && (other.is_empty() || other == batch);
    let (dtype, shape) = (a.dtype, [batch, &[*m, *n]].concat());
    fits.then_some(Sized { dtype, shape })
}

/// The result before its epilogue. Its height and width are taken from `y`.
fn convolution(
    x: &Sized,
    filter: &Sized,
    window: &Window,
    groups: usize,
    y: &Sized,
) -> Option<Sized> {
    let ([batch, _, _, channels], [_, height, width, outputs]) = (axes(x)?, axes(y)?);
    let ([rows, columns], groups) = (window.kernel.map(|k| k as i64), groups as i64);
    let fits = (channels.checked_rem(groups)? == 0 && outputs % groups == 0)
        && filter.is(x.dtype, &[outputs, rows, columns, channels / groups]);
    let (dtype, shape) = (x.dtype, vec![batch, height, width, outputs]);
    fits.then_some(Sized { dtype, shape })
}

fn dequantized(format: WeightFormat, data: &Sized, scales: &Sized, width: i64) -> Option<Sized> {
    let [rows, groups] = scales.shape[..].try_into().ok()?;
    let stored = if format == WeightFormat::Int8 {
        DType::I8
    } else {
        DType::U8
    };
    let fits = data.is(stored, &[rows, format.row_size(width as usize) as i64])
        && (scales.dtype == DType::F32 && width.checked_rem(groups)? == 0);
    let (dtype, shape) = (DType::F32, vec![rows, width]);
    fits.then_some(Sized { dtype, shape })
}

fn real(activations: Activations, x: &Sized) -> Option<Sized> {
    let is_static = matches!(activations, Activations::Static(_));
    let (dtype, shape) = (DType::F32, x.shape.clone());
    (x.dtype == if is_static { DType::I8 } else { dtype }).then_some(Sized { dtype, shape })
}

fn epilogue_fits(epilogue: &Epilogue, operands: &[Sized], result: Sized, y: &Sized) -> bool {
    let [scale, bias, residual] = epilogue.operands(operands);
    operands.len() == epilogue.operand_count()
        && scale
            .into_iter()
            .chain(bias)
            .all(|vector| vector.spans(&result))
        && residual.is_none_or(|residual| *residual == result)
        && y.is(
            epilogue.quantizer.map_or(result.dtype, |_| DType::I8),
            &result.shape,
        )
}

fn result_type(formula: &Formula, inputs: &[Sized]) -> Option<DType> {
    for (position, &(term, dtype)) in formula.terms.iter().enumerate() {
        let of = |operand: usize| Some(formula.terms[..position].get(operand)?.1);
        let sound = match term {
            Term::Input(input) => inputs.get(input)?.dtype == dtype,
            Term::Const(value) => value.cast(dtype) == value || value.to_f64().is_nan(),
            Term::Cast(a) => of(a).is_some(),
            Term::Quantize(_, a) => of(a)? == DType::F32 && dtype.is_integer(),
            Term::Dequantize(_, a) => of(a)?.is_integer() && dtype == DType::F32,
            Term::Unary(op, a) => of(a)? == dtype && op.accepts(dtype),
            Term::Binary(op, a, b) => {
                let result = if op.is_comparison() {
                    DType::Bool
                } else {
                    of(a)?
                };
                of(a)? == of(b)? && op.accepts(of(a)?) && dtype == result
            }
            Term::Select(c, a, b) => [of(c)?, of(a)?, of(b)?] == [DType::Bool, dtype, dtype],
        };
        if !sound {
            return None;
        }
    }
    Some(formula.terms.last()?.1)
}
