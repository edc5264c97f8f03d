//! Simplifications around quantization, which keep work on the integers or remove it.

use pteron_graph::{BinaryOp, Op, PoolKind, Quantizer, Result, Term, Type, Value};
use pteron_tensor::DType;

use crate::pattern::{REACH, base, view_chain};
use crate::rewrite::Rewriter;

/// Takes into a quantizer the clamps before it, and a round trip through the same integers.
pub(super) fn requantize(g: &mut Rewriter, x: Value) -> Result<Option<Value>> {
    let Some(quantizer) = as_quantizer(g, x) else {
        return Ok(None);
    };
    let (quantizer, real) = without_clamps(g, quantizer, g[x].inputs[0]);

    if let Some((affine, q)) = g.as_int8(real)?
        && affine == quantizer.affine
    {
        if (quantizer.least, quantizer.greatest) == (-128, 127) {
            return Ok(Some(q));
        }
        if let Some(narrowed) = narrowed(g, real, quantizer)? {
            return Ok(Some(narrowed));
        }
    }
    let changed = real != g[x].inputs[0];
    changed
        .then(|| g.quantize(real, quantizer, DType::I8))
        .transpose()
}

fn as_quantizer(g: &Rewriter, x: Value) -> Option<Quantizer> {
    match g.as_term(x)? {
        Term::Quantize(quantizer, _) if g.dtype(x) == DType::I8 && quantizer.fits_int8() => {
            Some(quantizer)
        }
        _ => None,
    }
}

/// Quantizing keeps the order, so a clamp only narrows the range. NaN is quantized as zero is, so
/// the clamp must let zero pass.
fn without_clamps(g: &Rewriter, mut quantizer: Quantizer, mut real: Value) -> (Quantizer, Value) {
    for _ in 0..REACH {
        let step = |limit: f64| quantizer.quantize(limit as f32) as i32;
        let bounds = [BinaryOp::Max, BinaryOp::Min].map(|op| g.with_number(real, op));
        match bounds {
            _ if !g.has_one_use(real) => break,
            [Some((source, low)), _] if low <= 0.0 => (quantizer.least, real) = (step(low), source),
            [_, Some((source, high))] if high >= 0.0 => {
                (quantizer.greatest, real) = (step(high), source);
            }
            _ => break,
        }
    }
    (quantizer, real)
}

/// The integers that `real` is dequantized from, under its views, and limited to the range of `outer` as they are made.
fn narrowed(g: &mut Rewriter, real: Value, outer: Quantizer) -> Result<Option<Value>> {
    let q = g[base(g.graph(), real)].inputs[0];
    let made = base(g.graph(), q);
    let unshared = [real, q].map(|x| view_chain(g.graph(), x).all(|x| g.has_one_use(x)));
    let Some(mut inner) = as_quantizer(g, made).filter(|_| unshared == [true; 2]) else {
        return Ok(None);
    };

    for bound in [&mut inner.least, &mut inner.greatest] {
        *bound = (*bound).clamp(outer.least, outer.greatest);
    }
    let source = g[made].inputs[0];
    let made = g.quantize(source, inner, DType::I8)?;
    let q = g.same_views(q, made)?;
    g.same_views(real, q).map(Some)
}

/// Dequantizing keeps the order, so the maximum can be taken of the integers.
pub(super) fn integer_max_pool(g: &mut Rewriter, x: Value) -> Result<Option<Value>> {
    let node = g[x].clone();
    let Op::Pool {
        kind: PoolKind::Max,
        window,
    } = node.op
    else {
        return Ok(None);
    };
    match g.as_int8(node.inputs[0])? {
        Some((affine, q)) if window.always_meets_input() => {
            let pooled = g.push(node.op, vec![q], Type::new(DType::I8, node.ty.shape))?;
            g.dequantize(pooled, affine).map(Some)
        }
        _ => Ok(None),
    }
}
