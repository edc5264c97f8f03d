//! Attention over a cache of keys and values, `[batch, position, head, depth]`.
//!
//! The position stays symbolic and is held only by requirements, so one plan serves them all.

use pteron_graph::{Attention, Builder, Condition, Dim, Error, Result, Value};
use pteron_tensor::DType;

use crate::args::{Call, Ignored, Parameter};

/// How the scores are made from the products of queries and keys.
pub(super) struct Scores {
    mask: Option<Value>,
    causal: bool,
    scale: Option<f64>,
}

impl Parameter for Scores {
    fn take(g: &mut Builder, call: &mut Call<'_>) -> Result<Self> {
        let ((mask, _dropout), (causal, scale)): ((_, Ignored), _) = Parameter::take(g, call)?;
        Ok(Self {
            mask,
            causal,
            scale,
        })
    }
}

/// The position after `count` tokens from `start` on, which must all have a place in the cache.
fn end(g: &mut Builder, cache: Value, start: &Dim, count: Dim) -> Result<Dim> {
    let [_, room, _, _] = g.dims(cache, "the cache")?;
    let end = start + count;
    g.require(Condition::ge(start, 0), "the position must not be negative")?;
    g.require(
        Condition::le(&end, room),
        "the tokens must fit in the cache",
    )?;
    Ok(end)
}

/// `cache[:, start : start + tokens] = value`, after a result that means nothing.
pub(super) fn update_cache(
    g: &mut Builder,
    value: Value,
    cache: Value,
    start: Dim,
) -> Result<[Value; 2]> {
    let [_, tokens, _, _] = g.dims(value, "the value")?;
    end(g, cache, &start, tokens.clone())?;
    let steps = g.iota(tokens)?;
    let positions = g.add(steps, start)?;
    update_cache_with_indices(g, value, cache, Ignored, positions)
}

/// `cache[b, positions[b, i]] = value[b, i]`, after a result that means nothing.
pub(super) fn update_cache_with_indices(
    g: &mut Builder,
    value: Value,
    cache: Value,
    _start: Ignored,
    positions: Value,
) -> Result<[Value; 2]> {
    let given = g.dims::<4>(value, "the value")?;
    let held = g.dims::<4>(cache, "the cache")?;
    for axis in [0, 2, 3] {
        let need = "the value must have the cache's batch, heads and depth";
        g.require(Condition::eq(&given[axis], &held[axis]), need)?;
    }

    let rows = g.positions(&given[..2], 0)?;
    let cache = g.scatter(cache, &[rows, positions], value, None, false)?;
    Ok([g.full(g.dtype(value), &[Dim::ONE], 0)?, cache])
}

/// The result, and then both caches.
pub(super) fn sdpa_with_kv_cache(
    g: &mut Builder,
    query: Value,
    (key, value): (Value, Value),
    (keys, values): (Value, Value),
    start: Dim,
    _tokens: Ignored,
    scores: Scores,
) -> Result<[Value; 3]> {
    let [_, keys] = update_cache(g, key, keys, start.clone())?;
    let [_, values] = update_cache(g, value, values, start.clone())?;
    Ok([sdpa(g, query, keys, values, start, scores)?, keys, values])
}

pub(super) fn sdpa(
    g: &mut Builder,
    query: Value,
    keys: Value,
    values: Value,
    start: Dim,
    scores: Scores,
) -> Result<Value> {
    let seen = scores.seen(g, query, keys, &start)?;
    let (keys, values) = (
        g.slice(keys, 1, 0, &seen, 1)?,
        g.slice(values, 1, 0, seen, 1)?,
    );
    scores.attend(g, [query, keys, values], &start)
}

/// A zero point and a scale for each token of each head.
type Steps = (Value, Value);

/// [`sdpa`] of `I8` operands, in `F32`.
pub(super) fn quantized_sdpa(
    g: &mut Builder,
    query: Value,
    keys: Value,
    values: Value,
    start: Dim,
    scores: Scores,
    query_steps: Steps,
    key_steps: Steps,
    value_steps: Steps,
    heads_first: bool,
) -> Result<Value> {
    let swapped = |g: &mut Builder, x| match heads_first {
        true => g.transpose(x, 1, 2),
        false => Ok(x),
    };
    let real = |g: &mut Builder, x, (zero, scale): Steps, tokens: &Dim| {
        let [x, zero, scale] = [x, zero, scale].map(|x| {
            let x = swapped(g, x)?;
            let x = g.slice(x, 1, 0, tokens, 1)?;
            g.cast(x, DType::F32)
        });
        let centered = g.sub(x?, zero?)?;
        g.mul(centered, scale?)
    };

    let (q, k) = (swapped(g, query)?, swapped(g, keys)?);
    let (tokens, seen) = (g.dim(q, 1)?, scores.seen(g, q, k, &start)?);
    let operands = [
        real(g, query, query_steps, &tokens)?,
        real(g, keys, key_steps, &seen)?,
        real(g, values, value_steps, &seen)?,
    ];
    let y = scores.attend(g, operands, &start)?;
    swapped(g, y)
}

impl Scores {
    /// How many keys take part: with a mask all of them, and else those up to the last query.
    fn seen(&self, g: &mut Builder, query: Value, keys: Value, start: &Dim) -> Result<Dim> {
        match self.mask {
            Some(_) => g.dim(keys, 1),
            None => end(g, keys, start, g.dim(query, 1)?),
        }
    }

    fn attend(&self, g: &mut Builder, [q, k, v]: [Value; 3], start: &Dim) -> Result<Value> {
        let [_, tokens, _, depth] = g.dims(q, "the queries")?;
        let need = "the queries must have the depth of the keys";
        g.require(Condition::eq(&depth, g.dim(k, 3)?), need)?;
        let mask = match (self.mask, self.causal) {
            (Some(_), true) => return Err(Error::invalid("causal attention takes no mask")),
            (Some(mask), _) if !g.dtype(mask).is_float() => {
                return Err(Error::invalid("the mask must be floating-point"));
            }
            (None, true) if !tokens.is_one() => {
                let shape = [tokens, g.dim(k, 1)?];
                let (query, key) = (g.positions(&shape, 0)?, g.positions(&shape, 1)?);
                let last = g.add(query, start)?;
                let visible = g.le(key, last)?;
                Some(g.select(visible, 0.0, f64::NEG_INFINITY)?)
            }
            (mask, _) => mask,
        };

        let scale = (self.scale).unwrap_or_else(|| (g.pin(&depth) as f64).sqrt().recip());
        let attention = Attention {
            scale: scale.into(),
            causal: false,
            zero_masked_rows: false,
            mask_replaces: false,
        };
        g.attention(attention, [q, k, v], mask)
    }
}
