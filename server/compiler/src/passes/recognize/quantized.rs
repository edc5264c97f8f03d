//! Contractions and lookups of dequantized operands, which run on the integers themselves.
//!
//! This must come before folding, which would turn the weights into `F32`.

use std::slice;

use pteron_graph::{Activations, Dim, Op, Result, Term, Type, Value, WeightFormat};
use pteron_tensor::DType;

use crate::pattern::base;
use crate::rewrite::Rewriter;

pub(super) fn rule(g: &mut Rewriter, result: Value) -> Result<Option<Value>> {
    let node = g[result].clone();
    let (op, inputs) = match (&node.op, &node.inputs[..]) {
        (&Op::MatMul(epilogue), &[x, weights])
            if g.rank(weights) == 2 && g.is_invariant(weights) =>
        {
            let rows = g.permuted(weights, &[1, 0])?;
            let stored = match g[rows].op {
                Op::Dequantize(format) => Some((format, [g[rows].inputs[0], g[rows].inputs[1]])),
                _ => int8_channels(g, rows)?.map(|stored| (WeightFormat::Int8, stored)),
            };
            let Some((format, [data, scales])) = stored else {
                return Ok(None);
            };
            let (activations, x) = activations(g, x, g.rank(x) - 1)?;
            (
                Op::QMatMul {
                    activations,
                    format,
                    epilogue,
                },
                vec![x, data, scales],
            )
        }
        (
            &Op::Conv {
                window,
                groups,
                epilogue,
            },
            &[x, filter],
        ) if g.is_invariant(filter) => {
            let (activations, x) = activations(g, x, 1)?;
            let stored = int8_channels(g, filter)?.filter(|_| activations != Activations::Float);
            let Some([data, scales]) = stored else {
                return Ok(None);
            };
            (
                Op::QConv {
                    activations,
                    window,
                    groups,
                    epilogue,
                },
                vec![x, data, scales],
            )
        }
        (&Op::Gather { wrap }, &[table, index]) => return lookup(g, table, index, wrap),
        _ => return Ok(None),
    };
    g.push(op, inputs, node.ty).map(Some)
}

/// Picks the rows of a quantized table first, so that only they are expanded.
fn lookup(g: &mut Rewriter, table: Value, index: Value, wrap: bool) -> Result<Option<Value>> {
    let node = g[table].clone();
    let (leading, per_tensor) = (g.shape(index), g.as_term(table));
    let per_tensor = matches!(per_tensor, Some(Term::Dequantize(..)));
    if !(per_tensor || matches!(node.op, Op::Dequantize(_))) || !g.is_invariant(table) {
        return Ok(None);
    }

    let rows = Dim::product(&leading);
    let index = g.reshaped(index, slice::from_ref(&rows))?;
    let picked = |shape: &[Dim]| [slice::from_ref(&rows), &shape[1..]].concat();
    let mut inputs = Vec::new();
    for stored in node.inputs {
        let ty = Type::new(g.dtype(stored), picked(&g.shape(stored)));
        inputs.push(g.push(Op::Gather { wrap }, vec![stored, index], ty)?);
    }
    let real = g.push(
        node.op,
        inputs,
        Type::new(DType::F32, picked(&node.ty.shape)),
    )?;
    g.reshaped(real, &[&leading, &node.ty.shape[1..]].concat())
        .map(Some)
}

/// How `x` is quantized, and the tensor that the kernel takes. A dynamic row starts at `row_axis`.
fn activations(g: &mut Rewriter, x: Value, row_axis: usize) -> Result<(Activations, Value)> {
    if let Some((affine, q)) = g.as_int8(x)? {
        return Ok((Activations::Static(affine), q));
    }

    let rounded = base(g.graph(), x);
    let Op::QuantizeDynamic { axis } = g[rounded].op else {
        return Ok((Activations::Float, x));
    };
    let row = |x: Value, axis: usize| Dim::product(&g[x].ty.shape[axis..]);
    let same_rows = row(x, row_axis) == row(rounded, axis)
        && (x == rounded || g[x].inputs[0] == rounded)
        && match &g[x].op {
            Op::Permute(order) => axis == row_axis && order[..axis].iter().all(|&a| a < axis),
            op => x == rounded || *op == Op::Reshape,
        };
    Ok(match same_rows {
        true => (Activations::Dynamic, g.same_views(x, g[rounded].inputs[0])?),
        false => (Activations::Float, x),
    })
}

/// The `I8` and the scales `[O, 1]` of symmetric weights whose scale varies along the first axis alone.
fn int8_channels(g: &mut Rewriter, weights: Value) -> Result<Option<[Value; 2]>> {
    let real = base(g.graph(), weights);
    let (inputs, shape) = (g[real].inputs.clone(), g.shape(real));
    let scales = match (&g[real].op, g.as_term(real)) {
        (Op::Dequantize(WeightFormat::Int8), _) if g[inputs[1]].ty.shape[1].is_one() => {
            g.broadcast_unchecked(inputs[1], &shape)?
        }
        (_, Some(Term::Dequantize(affine, _)))
            if affine.zero_point == 0 && g.dtype(inputs[0]) == DType::I8 =>
        {
            g.full(DType::F32, &shape, f64::from(affine.scale))?
        }
        _ => return Ok(None),
    };

    let scales = g.same_views(weights, scales)?;
    let scales = g.before_broadcast(scales);
    let mut shape = g.shape(scales);
    if !shape[1..].iter().all(Dim::is_one) {
        return Ok(None);
    }
    shape.truncate(2);
    let scales = g.reshaped(scales, &shape)?;
    let column = [g.dim(weights, 0)?, Dim::ONE];
    Ok(Some([
        g.same_views(weights, inputs[0])?,
        g.broadcast_unchecked(scales, &column)?,
    ]))
}
