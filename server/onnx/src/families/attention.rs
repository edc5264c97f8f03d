//! Attention, and the rotation of its queries and keys.

use pteron_aten::fragments::{select, stack, widen, with_trailing};
use pteron_graph::{
    Attention, BinaryOp, Builder, Condition, Dim, Error, Reduction, Result, UnaryOp, Value,
};
use pteron_tensor::DType;

use super::family;
use crate::call::Call;

family! {
    "Attention" => attention,
    "LinearAttention" => linear_attention,
    "RotaryEmbedding" => rotary_embedding,
}

/// `[B, L, H * D]` as `[B, L, H, D]`
pub(super) fn split_heads(g: &mut Builder, x: Value, heads: impl Into<Dim>) -> Result<Value> {
    let ([batch, length, width], heads) = (g.dims(x, "an input with joined heads")?, heads.into());
    g.require(Condition::ge(&heads, 1), "there must be a head")?;
    g.reshape(x, &[batch, length, heads.clone(), width.floor_div(heads)])
}

pub(super) fn join_heads(g: &mut Builder, x: Value) -> Result<Value> {
    let [batch, length, heads, depth] = g.dims(x, "the heads")?;
    g.reshape_unchecked(x, &[batch, length, heads * depth])
}

/// `[B, L, H, D]`, from `[B, H, L, D]` or from joined heads whose count is an attribute.
fn heads_of(g: &mut Builder, call: &Call, x: Value, count: &str) -> Result<Value> {
    call.ignore(&[count]);
    match g.rank(x) {
        4 => g.transpose(x, 1, 2),
        _ => split_heads(g, x, call.required::<usize>(count)?),
    }
}

/// `[B, L, H, D]` in the layout of `model`.
pub(super) fn laid_out_like(g: &mut Builder, y: Value, model: Value) -> Result<Value> {
    if g.rank(model) == 4 {
        g.transpose(y, 1, 2)
    } else {
        join_heads(g, y)
    }
}

/// Appends `[B, L, H, D]` to a past of `[B, H, P, D]`. The result has the layout of the past.
pub(super) fn remembered(g: &mut Builder, past: Option<Value>, new: Value) -> Result<Value> {
    let new = g.transpose(new, 1, 2)?;
    past.map_or(Ok(new), |past| g.concat(&[past, new], 2))
}

/// Zeros the slots of `[B, L, H, D]` from `ends` on, which is `[B, 1]`. A cache's unused part may hold
/// anything, and a mask does not hide a NaN.
pub(super) fn cleared_from(g: &mut Builder, cache: Value, ends: Value) -> Result<Value> {
    let slots = g.iota(g.dim(cache, 1)?)?;
    let is_used = g.lt(slots, ends)?;
    let is_used = with_trailing(g, is_used, 2)?;
    g.select(is_used, cache, 0)
}

/// Repeats each entry of an axis, so that it has `count`.
fn repeated(g: &mut Builder, x: Value, axis: usize, count: &Dim) -> Result<Value> {
    let mut shape = g.shape(x);
    shape.insert(axis + 1, count.floor_div(g.dim(x, axis)?));
    let single = g.unsqueeze(x, axis + 1)?;
    let copies = g.broadcast_to(single, &shape)?;
    shape.splice(axis..axis + 2, [count.clone()]);
    g.reshape(copies, &shape)
}

/// How scores are made from the products of queries and keys.
pub(super) struct Scores {
    /// By default, one over the root of a head's depth.
    scale: Option<f64>,
    /// If positive, the scores go through `cap * tanh(x / cap)`.
    cap: f64,
    /// Broadcasts to `[B, H, Lq, Lk]`, and is added.
    bias: Option<Value>,
}

impl Scores {
    pub(super) fn of(call: &Call) -> Result<Self> {
        Ok(Self {
            scale: call.get("scale")?.filter(|&scale| scale != 0.0),
            cap: call.float("softcap", 0.0)?,
            bias: None,
        })
    }

    pub(super) fn add(&mut self, g: &mut Builder, bias: Value) -> Result<()> {
        self.bias = Some(self.bias.map_or(Ok(bias), |sum| g.add(sum, bias))?);
        Ok(())
    }

    /// Adds `penalty` wherever a key is not visible.
    pub(super) fn hide(&mut self, g: &mut Builder, visible: Value, penalty: f64) -> Result<()> {
        let bias = g.select(visible, 0.0, penalty)?;
        self.add(g, bias)
    }

    fn scale(&self, g: &mut Builder, q: Value) -> Result<f64> {
        let depth = g.dim(q, 3)?;
        Ok((self.scale).unwrap_or_else(|| (g.pin(&depth) as f64).sqrt().recip()))
    }

    /// The queries are `[B, Lq, H, D]`, as is the result. Keys and values are `[B, G, Lk, D]`.
    pub(super) fn attend(&self, g: &mut Builder, [q, k, v]: [Value; 3]) -> Result<Value> {
        if self.cap > 0.0 {
            let [.., weights] = self.stages(g, q, k)?;
            let values = repeated(g, v, 1, &g.dim(q, 2)?)?;
            let y = g.matmul(weights, values)?;
            let y = g.cast(y, g.dtype(q))?;
            return g.transpose(y, 1, 2);
        }
        let attention = Attention {
            scale: self.scale(g, q)?.into(),
            causal: false,
            zero_masked_rows: true,
            mask_replaces: false,
        };
        let operands = [q, g.transpose(k, 1, 2)?, g.transpose(v, 1, 2)?];
        g.attention(attention, operands, self.bias)
    }

    /// `[B, H, Lq, Lk]` after the scale, the cap, the bias and the softmax.
    fn stages(&self, g: &mut Builder, q: Value, k: Value) -> Result<[Value; 4]> {
        let (scale, keys) = (self.scale(g, q)?, repeated(g, k, 1, &g.dim(q, 2)?)?);
        let (rows, columns) = (g.transpose(q, 1, 2)?, g.transpose(keys, 2, 3)?);
        let rows = widen(g, rows)?;
        let products = g.matmul(rows, columns)?;
        let scores = g.mul(products, scale)?;
        let mut capped = scores;
        if self.cap > 0.0 {
            capped = g.div(scores, self.cap)?;
            capped = g.unary(UnaryOp::Tanh, capped)?;
            capped = g.mul(capped, self.cap)?;
        }
        let biased = self.bias.map_or(Ok(capped), |bias| g.add(capped, bias))?;
        let (weights, visible) = (g.softmax(biased, 3)?, g.ne(biased, f64::NEG_INFINITY)?);
        let sees_any = g.reduce(Reduction::Max, visible, &[3])?;
        Ok([scores, capped, biased, g.select(sees_any, weights, 0.0)?])
    }
}

/// How far each key lies before each query, when the first query has the position `offset`.
pub(super) fn distances(g: &mut Builder, lengths: &[Dim; 2], offset: Value) -> Result<Value> {
    let (queries, keys) = (g.positions(lengths, 0)?, g.positions(lengths, 1)?);
    let within = g.sub(queries, keys)?;
    g.add(within, offset)
}

fn attention(g: &mut Builder, call: &Call) -> Result<[Option<Value>; 4]> {
    call.ignore(&["softmax_precision"]);
    let [queries, keys, values] = call.inputs()?;
    let q = heads_of(g, call, queries, "q_num_heads")?;
    let (k, v) = (
        heads_of(g, call, keys, "kv_num_heads")?,
        heads_of(g, call, values, "kv_num_heads")?,
    );
    let fresh = g.dim(k, 1)?;
    let (k, v) = (
        remembered(g, call.optional(4)?, k)?,
        remembered(g, call.optional(5)?, v)?,
    );
    let (lengths, mut scores) = ([g.dim(q, 1)?, g.dim(k, 2)?], Scores::of(call)?);

    if let Some(mut mask) = call.optional(3)? {
        if g.dtype(mask) == DType::Bool {
            mask = g.select(mask, 0.0, f64::NEG_INFINITY)?;
        }
        mask = g.cast(mask, g.dtype(mask).promote(DType::F16))?;
        // From opset 24 on, a short mask hides the keys that it leaves out. Before, it must broadcast.
        if call.version() >= 24 {
            let last = g.rank(mask).saturating_sub(1);
            let widths = [Dim::ZERO, &lengths[1] - g.dim(mask, last)?];
            if !g.holds(Condition::eq(&widths[1], 0)) {
                mask = g.pad(mask, last, widths, f64::NEG_INFINITY)?;
            }
        }
        scores.add(g, mask)?;
    }
    let mut offset = g.size(&(&lengths[1] - fresh))?;
    let mut operands = [q, k, v];
    if let Some(filled) = call.optional(6)? {
        let ends = with_trailing(g, filled, 1)?;
        for cache in &mut operands[1..] {
            let slots = g.transpose(*cache, 1, 2)?;
            let slots = cleared_from(g, slots, ends)?;
            *cache = g.transpose(slots, 1, 2)?;
        }
        let (filled, keys) = (with_trailing(g, filled, 3)?, g.iota(&lengths[1])?);
        let visible = g.lt(keys, filled)?;
        scores.hide(g, visible, f64::NEG_INFINITY)?;
        offset = g.sub(filled, &lengths[0])?;
    }
    let (behind, ahead) = (
        call.int("left_window_size", -1)?,
        call.int("right_window_size", -1)?,
    );
    let ahead = if call.flag("is_causal")? { 0 } else { ahead };
    for (sign, reach) in [(1, behind), (-1, ahead)].into_iter().filter(|x| x.1 >= 0) {
        let distances = distances(g, &lengths, offset)?;
        let visible = if sign > 0 {
            g.le(distances, reach)?
        } else {
            g.ge(distances, -reach)?
        };
        scores.hide(g, visible, f64::NEG_INFINITY)?;
    }

    let y = scores.attend(g, operands)?;
    let stage: usize = call.or("qk_matmul_output_mode", 0)?;
    let stages = call.wants(3).then(|| scores.stages(g, q, k)).transpose()?;
    let shown = stages.and_then(|stages| stages.get(stage).copied());
    let shown = shown.map(|x| g.cast(x, g.dtype(q))).transpose()?;
    Ok([Some(laid_out_like(g, y, queries)?), Some(k), Some(v), shown])
}

/// Turns pairs of `[B, L, H, D]` by angles `[B, L, pairs]`. The rest of a head stays as it is.
pub(super) fn rotate(
    g: &mut Builder,
    x: Value,
    [cos, sin]: [Value; 2],
    interleaved: bool,
) -> Result<Value> {
    let ([_, _, pairs], depth) = (g.dims(cos, "the angles")?, g.dim(x, 3)?);
    let (cos, sin, wide) = (g.unsqueeze(cos, 2)?, g.unsqueeze(sin, 2)?, widen(g, x)?);
    let (second, step) = if interleaved {
        (Dim::ONE, 2)
    } else {
        (pairs.clone(), 1)
    };
    let (a, b) = (
        g.slice(wide, 3, 0, &pairs, step)?,
        g.slice(wide, 3, second, &pairs, step)?,
    );
    let mut mixed = |op, [p, q]: [Value; 2]| {
        let (p, q) = (g.mul(a, p)?, g.mul(b, q)?);
        g.binary(op, p, q)
    };
    let turned = vec![
        mixed(BinaryOp::Sub, [cos, sin])?,
        mixed(BinaryOp::Add, [sin, cos])?,
    ];

    let turned = stack(g, turned, if interleaved { 4 } else { 3 })?;
    let turned = g.reshape(turned, &[&g.shape(x)[..3], &[&pairs * 2]].concat())?;
    let rest = g.slice(wide, 3, &pairs * 2, depth - &pairs * 2, 1)?;
    let y = g.concat(&[turned, rest], 3)?;
    g.cast(y, g.dtype(x))
}

fn rotary_embedding(g: &mut Builder, call: &Call) -> Result<Value> {
    let [input, cos, sin] = call.inputs()?;
    let x = heads_of(g, call, input, "num_heads")?;
    let turned = match call.or("rotary_embedding_dim", 0usize)? {
        0 => g.dim(x, 3)?,
        given => given.into(),
    };
    let mut angles = |table| {
        let rows = call
            .optional(3)?
            .map_or(Ok(table), |ids| g.gather(table, &[ids], false))?;
        g.slice(rows, 2, 0, turned.floor_div(2), 1)
    };
    let angles = [angles(cos)?, angles(sin)?];
    let y = rotate(g, x, angles, call.flag("interleaved")?)?;
    laid_out_like(g, y, input)
}

/// Each token decays a state `[B, H, Dk, Dv]`, writes its value under its key, and reads with its query.
/// It is unrolled, so each number of tokens takes a graph of its own.
fn linear_attention(g: &mut Builder, call: &Call) -> Result<[Value; 3]> {
    call.ignore(&["chunk_size"]);
    let rules = [
        ("gated_delta", [true; 2]),
        ("linear", [false; 2]),
        ("gated", [true, false]),
        ("delta", [false, true]),
    ];
    let (past, decay, rate) = (call.optional(3)?, call.optional(4)?, call.optional(5)?);
    if call.choice("update_rule", &rules)? != [decay.is_some(), rate.is_some()] {
        return Err(Error::malformed(
            "the inputs are not those of the update rule",
        ));
    }
    let (q_heads, k_heads): (usize, usize) = (
        call.required("q_num_heads")?,
        call.required("kv_num_heads")?,
    );
    let heads = Dim::from(
        Some(call.or("v_num_heads", 0)?)
            .filter(|&x| x > 0)
            .unwrap_or(k_heads),
    );
    let readers = heads.max(q_heads);
    let mut split = |x, own: Dim, count: &Dim| {
        let x = widen(g, x)?;
        let x = split_heads(g, x, own)?;
        repeated(g, x, 2, count)
    };
    let [queries, keys, values] = call.inputs()?;
    let (q, k) = (
        split(queries, q_heads.into(), &readers)?,
        split(keys, k_heads.into(), &heads)?,
    );
    let v = split(values, heads.clone(), &heads)?;
    let decay = decay.map(|x| split(x, heads.clone(), &heads)).transpose()?;
    let [batch, tokens, _, depth] = g.dims(k, "the keys")?;
    let mut state = match past {
        Some(past) => widen(g, past)?,
        None => g.full(g.dtype(k), &[batch, heads, depth, g.dim(v, 3)?], 0)?,
    };

    let (mut outputs, mut states, scale) = (Vec::new(), Vec::new(), Scores::of(call)?.scale(g, q)?);
    for token in 0..g.pin(&tokens) {
        // `[B, H, .., 1]`
        let column = |g: &mut Builder, x| {
            let own = select(g, x, 1, token.into())?;
            with_trailing(g, own, 4usize.saturating_sub(g.rank(own)))
        };
        let read = |g: &mut Builder, column, state| {
            let row = g.transpose(column, 2, 3)?;
            g.matmul(row, state)
        };
        if let Some(decay) = decay {
            let decay = column(g, decay)?;
            let kept = g.unary(UnaryOp::Exp, decay)?;
            state = g.mul(state, kept)?;
        }
        let (query, key, value) = (column(g, q)?, column(g, k)?, column(g, v)?);
        let mut value = g.transpose(value, 2, 3)?;
        if let Some(rate) = rate {
            let (known, rate) = (read(g, key, state)?, column(g, rate)?);
            let surprise = g.sub(value, known)?;
            value = g.mul(surprise, rate)?;
        }
        let written = g.mul(key, value)?;
        state = g.add(state, written)?;
        let shared = repeated(g, state, 1, &readers)?;
        let output = read(g, query, shared)?;
        outputs.push(g.squeeze(output, &[2])?);
        states.push(state);
    }

    let (y, states) = (stack(g, outputs, 1)?, stack(g, states, 1)?);
    let y = g.mul(y, scale)?;
    let (y, kept) = (join_heads(g, y)?, g.dtype(past.unwrap_or(queries)));
    Ok([
        g.cast(y, g.dtype(queries))?,
        g.cast(state, kept)?,
        g.cast(states, kept)?,
    ])
}
