//! The parts of a transformer, as ONNX Runtime's optimizer fuses them.

use pteron_aten::fragments::{select, split_with_sizes, stack, widen, with_bias, with_trailing};
use pteron_graph::{BinaryOp, Builder, Condition, Dim, Error, Reduction, Result, UnaryOp, Value};
use pteron_tensor::DType;

use super::attention::{
    Scores, cleared_from, distances, join_heads, laid_out_like, remembered, rotate, split_heads,
};
use super::family;
use super::fused::scaled_sums;
use super::normalization::{rescaled, statistics};
use super::quantized::{Steps, integer_product};
use crate::call::Call;

family! {
    "Attention" => projected_attention,
    "EmbedLayerNormalization" => embedding(false),
    "GroupQueryAttention" => grouped_attention,
    "MultiHeadAttention" => multi_head_attention,
    "QAttention" => quantized_attention,
    "QEmbedLayerNormalization" => embedding(true),
    "RotaryEmbedding" => rotary_embedding,
    "SkipLayerNormalization" => skip_norm(true),
    "SkipSimplifiedLayerNormalization" => skip_norm(false),
}

fn epsilon(call: &Call) -> Result<f64> {
    call.float("epsilon", 1e-12)
}

fn norm(
    g: &mut Builder,
    call: &Call,
    x: Value,
    centered: bool,
    weight: Value,
    bias: Option<Value>,
) -> Result<Value> {
    let wide = widen(g, x)?;
    let y = g.norm(wide, centered, epsilon(call)?, [None, None])?;
    rescaled(g, [x, y], weight, bias)
}

/// The norm of `x + bias + skip`. Then come its statistics, and that sum.
fn skip_norm(g: &mut Builder, call: &Call, centered: bool) -> Result<[Option<Value>; 4]> {
    let [x, skip, weight] = call.inputs()?;
    let shift = if centered { call.optional(3)? } else { None };
    let x = with_bias(g, x, call.optional(3 + usize::from(centered))?)?;
    let sum = g.add(x, skip)?;
    let y = norm(g, call, sum, centered, weight, shift)?;
    let (last, is_wanted) = (
        g.rank(sum).saturating_sub(1),
        call.wants(1) || call.wants(2),
    );
    let [mean, inverse] = match is_wanted {
        true => statistics(g, sum, last, centered, epsilon(call)?)?.map(Some),
        false => [None, None],
    };
    Ok([Some(y), mean, inverse, Some(sum)])
}

/// The norm of the summed embeddings, the length of each row of the mask, and the sum.
fn embedding(g: &mut Builder, call: &Call, is_quantized: bool) -> Result<[Value; 3]> {
    call.ignore(&["mask_index_type"]);
    let ids = call.input(0)?;
    let [batch, length] = g.dims(ids, "the ids")?;
    let positions = if is_quantized {
        None
    } else {
        call.optional(8)?
    };
    let positions = positions.map_or_else(|| g.iota(length), Ok)?;

    // Inputs 2 to 6 have their scales from input 8 on, and their zero points from 13 on.
    let real = |g: &mut Builder, position: usize, x: Value| match is_quantized {
        true => {
            let steps = Steps {
                zero_points: call.optional(position + 11)?,
                scales: call.input(position + 6)?,
                axis: -1,
                block: 0,
            };
            steps.dequantize(g, call, x)
        }
        false => Ok(x),
    };
    let words = g.gather(call.input(2)?, &[ids], false)?;
    let mut sum = real(g, 2, words)?;
    for (position, index) in [(3, Some(positions)), (4, call.optional(1)?)] {
        if let (Some(table), Some(index)) = (call.optional(position)?, index) {
            let rows = g.gather(table, &[index], false)?;
            let rows = real(g, position, rows)?;
            sum = g.add(sum, rows)?;
        }
    }
    let weight = real(g, 5, call.input(5)?)?;
    let bias = call.optional(6)?.map(|x| real(g, 6, x)).transpose()?;

    let lengths = match call.optional(7)? {
        Some(mask) => {
            let kept = g.eq(mask, 1)?;
            let kept = g.cast(kept, DType::I32)?;
            let counts = g.reduce(Reduction::Sum, kept, &[1])?;
            g.squeeze(counts, &[1])?
        }
        None => g.full(DType::I32, &[batch], 0)?,
    };
    Ok([norm(g, call, sum, true, weight, bias)?, lengths, sum])
}

/// The keys that a mask of positions shows. It begins with the end of each row. If it is twice as long
/// as the batch, their starts follow. The offsets that follow in a longer one say nothing new.
fn keys_between(g: &mut Builder, mask: Value, batch: &Dim, keys: &Dim) -> Result<Value> {
    let (count, keys) = (g.dim(mask, 0)?, g.iota(keys)?);
    let has_ends_alone =
        g.holds(Condition::eq(&count, batch)) || g.holds(Condition::eq(&count, batch * 3 + 2));
    if !has_ends_alone {
        let need = "a mask of positions must have an end, or an end and a start, for each row";
        g.require(Condition::eq(count, batch * 2), need)?;
    }
    let compared = |g: &mut Builder, op, first: &Dim| {
        let limits = g.slice(mask, 0, first, batch, 1)?;
        let limits = with_trailing(g, limits, 3)?;
        g.binary(op, limits, keys)
    };
    let is_past_end = compared(g, BinaryOp::Le, &Dim::ZERO)?;
    let is_before_end = g.unary(UnaryOp::Not, is_past_end)?;
    if has_ends_alone {
        return Ok(is_before_end);
    }
    let has_started = compared(g, BinaryOp::Le, batch)?;
    g.binary(BinaryOp::And, has_started, is_before_end)
}

/// Attention with a mask of keys and a bias, where the first `past` keys are from earlier calls.
/// Gives the result with its heads joined.
fn masked_attention(
    g: &mut Builder,
    call: &Call,
    [q, k, v]: [Value; 3],
    [mask, bias]: [Option<Value>; 2],
    past: Dim,
) -> Result<Value> {
    let (mut scores, lengths) = (Scores::of(call)?, [g.dim(q, 1)?, g.dim(k, 2)?]);
    let penalty = call.float("mask_filter_value", -10000.0)?;
    if let Some(mask) = mask {
        let visible = match &g.shape(mask)[..] {
            [_] => {
                let batch = g.dim(q, 0)?;
                keys_between(g, mask, &batch, &lengths[1])?
            }
            [_, _] | [_, _, _] => {
                let visible = g.gt(mask, 0)?;
                (g.rank(mask)..4).try_fold(visible, |x, _| g.unsqueeze(x, 1))?
            }
            _ => return Err(Error::unsupported("the mask must have rank 1, 2 or 3")),
        };
        scores.hide(g, visible, penalty)?;
    }
    if let Some(bias) = bias {
        scores.add(g, bias)?;
    }
    if call.flag("unidirectional")? {
        // ONNX Runtime shows the last query every key, even if there are more new keys than queries.
        let queries = g.positions(&[lengths[0].clone(), Dim::ONE], 0)?;
        let is_last = g.eq(queries, &lengths[0] - 1)?;
        let offset = g.select(is_last, &lengths[1], past)?;
        let distances = distances(g, &lengths, offset)?;
        let visible = g.ge(distances, 0)?;
        scores.hide(g, visible, f64::NEG_INFINITY)?;
    }
    let y = scores.attend(g, [q, k, v])?;
    join_heads(g, y)
}

fn projected_attention(g: &mut Builder, call: &Call) -> Result<[Option<Value>; 2]> {
    let [x, weights] = call.inputs()?;
    let all = g.matmul(x, weights)?;
    let (mask, past, bias) = (call.optional(3)?, call.optional(4)?, call.optional(5)?);
    packed_attention(g, call, all, past, [mask, bias])
}

fn quantized_attention(g: &mut Builder, call: &Call) -> Result<[Option<Value>; 2]> {
    let zero_points = [call.optional(6)?, call.optional(7)?];
    let sums = integer_product(g, call, call.inputs()?, zero_points)?;
    let all = scaled_sums(g, sums, [call.input(3)?, call.input(4)?], None)?;
    packed_attention(g, call, all, call.optional(8)?, [call.optional(5)?, None])
}

/// `all` and input 2 add up to the queries, the keys and the values. The past is both of those, stacked.
fn packed_attention(
    g: &mut Builder,
    call: &Call,
    all: Value,
    past: Option<Value>,
    masks: [Option<Value>; 2],
) -> Result<[Option<Value>; 2]> {
    call.only("do_rotary", 0)?;
    call.only("past_present_share_buffer", 0)?;
    let heads: usize = call.required("num_heads")?;
    let all = with_bias(g, all, call.optional(2)?)?;
    let widths = match call.or::<&[i64]>("qkv_hidden_sizes", &[])? {
        [] => vec![g.dim(all, 2)?.floor_div(3); 3],
        &[q, k, v] => [q, k, v].map(Dim::new).to_vec(),
        _ => return Err(Error::malformed("qkv_hidden_sizes must have 3 values")),
    };

    let mut parts = split_with_sizes(g, all, widths, 2)?;
    for (position, part) in parts.iter_mut().enumerate() {
        *part = split_heads(g, *part, heads)?;
        if let Some(half) = position.checked_sub(1) {
            let past = past.map(|past| select(g, past, 0, half.into()));
            *part = remembered(g, past.transpose()?, *part)?;
        }
    }
    let held = past.map_or(Ok(Dim::ZERO), |past| g.dim(past, 3))?;
    let y = masked_attention(g, call, [parts[0], parts[1], parts[2]], masks, held)?;
    let present = call.wants(1).then(|| stack(g, parts[1..].to_vec(), 0));
    Ok([Some(y), present.transpose()?])
}

fn multi_head_attention(g: &mut Builder, call: &Call) -> Result<[Value; 3]> {
    if call.optional(2)?.is_none() {
        return Err(Error::unsupported("packed inputs are not supported"));
    }
    let (mut parts, heads): ([Value; 3], usize) = (call.inputs()?, call.required("num_heads")?);
    let (mut start, mut held) = (Dim::ZERO, Dim::ZERO);
    for (position, part) in parts.iter_mut().enumerate() {
        // Keys and values of rank 4 come from an encoder, and are ready as they are.
        if position > 0 && g.rank(*part) == 4 {
            continue;
        }
        let width = g.dim(*part, 2)?;
        let bias = call
            .optional(3)?
            .map(|bias| g.slice(bias, 0, &start, &width, 1));
        *part = with_bias(g, *part, bias.transpose()?)?;
        *part = split_heads(g, *part, heads)?;
        if position > 0 {
            let past = call.optional(5 + position)?;
            held = past.map_or(Ok(Dim::ZERO), |past| g.dim(past, 2))?;
            *part = remembered(g, past, *part)?;
        }
        start = start + width;
    }
    let y = masked_attention(g, call, parts, [call.optional(4)?, call.optional(5)?], held)?;
    Ok([y, parts[1], parts[2]])
}

fn angles(g: &mut Builder, [cos, sin]: [Value; 2], positions: Value) -> Result<[Value; 2]> {
    Ok([
        g.gather(cos, &[positions], false)?,
        g.gather(sin, &[positions], false)?,
    ])
}

fn rotary_embedding(g: &mut Builder, call: &Call) -> Result<Value> {
    call.only("is_packed_batching", 0)?;
    let ([input, mut positions, cos, sin], heads) = (call.inputs()?, call.or("num_heads", 0usize)?);
    if call.float("scale", 1.0)? != 1.0 {
        return Err(Error::unsupported("a scale is not supported"));
    }
    let x = match (g.rank(input), heads) {
        (4, _) => g.transpose(input, 1, 2)?,
        (_, 0) => split_heads(g, input, g.dim(input, 2)?.floor_div(g.dim(cos, 1)? * 2))?,
        _ => split_heads(g, input, heads)?,
    };
    let turned = match call.or("rotary_embedding_dim", 0usize)? {
        0 => g.dim(x, 3)?,
        given => given.into(),
    };
    if !g.expects(Condition::eq(g.dim(cos, 1)?, turned.floor_div(2))) {
        return Err(Error::unsupported(
            "the tables must be half as wide as rotary_embedding_dim, or without that, as a head",
        ));
    }
    if g.rank(positions) < 2 {
        let steps = g.positions(&[Dim::ONE, g.dim(x, 1)?], 1)?;
        let first = g.reshape(positions, &[])?;
        positions = g.add(steps, first)?;
    }
    let angles = angles(g, [cos, sin], positions)?;
    let y = rotate(g, x, angles, call.flag("interleaved")?)?;
    laid_out_like(g, y, input)
}

/// Causal attention over a cache in which each row has its own length. Input 5 holds those lengths less
/// one, and input 6 the greatest.
fn grouped_attention(g: &mut Builder, call: &Call) -> Result<[Value; 3]> {
    if call.int("smooth_softmax", 0)? == 1 {
        return Err(Error::unsupported("smooth_softmax is not supported"));
    }
    let (heads, groups): (usize, usize) =
        (call.required("num_heads")?, call.required("kv_num_heads")?);
    let mut parts = match (call.input(0)?, call.optional(1)?, call.optional(2)?) {
        (q, Some(k), Some(v)) => vec![
            split_heads(g, q, heads)?,
            split_heads(g, k, groups)?,
            split_heads(g, v, groups)?,
        ],
        (packed, ..) => {
            let all = split_heads(g, packed, heads + 2 * groups)?;
            split_with_sizes(g, all, [heads, groups, groups].map(Dim::from).to_vec(), 2)?
        }
    };
    let [batch, tokens, _, _] = g.dims(parts[0], "the queries")?;
    let total = call.size(g, 6)?;
    g.require(
        Condition::ge(&total, &tokens),
        "the total length must count the new tokens",
    )?;

    // A first prompt starts at 0 in each row, and may be padded at its end.
    let last = g.reshape(call.input(5)?, &[batch.clone(), Dim::ONE])?;
    let last = g.cast(last, DType::I64)?;
    let (is_first, starts) = (g.eq(&total, &tokens)?, g.sub(last, &tokens - 1)?);
    let starts = g.select(is_first, 0, starts)?;
    let (rows, steps) = (g.positions(&[batch, tokens.clone()], 0)?, g.iota(&tokens)?);
    let positions = g.add(starts, steps)?;
    let (interleaved, tables) = (
        call.flag("rotary_interleaved")?,
        [call.optional(7)?, call.optional(8)?],
    );
    if call.flag("do_rotary")? {
        let [Some(cos), Some(sin)] = tables else {
            return Err(Error::malformed("the tables of angles are missing"));
        };
        let angles = angles(g, [cos, sin], call.optional(9)?.unwrap_or(positions))?;
        for part in &mut parts[..2] {
            *part = rotate(g, *part, angles, interleaved)?;
        }
    }

    for (position, part) in parts.iter_mut().enumerate().skip(1) {
        let past = match call.optional(2 + position)? {
            Some(past) => g.transpose(past, 1, 2)?,
            None => g.slice(*part, 1, 0, 0, 1)?,
        };
        let past = cleared_from(g, past, starts)?;
        let room = (&total - g.dim(past, 1)?).max(0);
        let cache = g.pad(past, 1, [Dim::ZERO, room], 0)?;
        let cache = g.scatter(cache, &[rows, positions], *part, None, false)?;
        *part = g.transpose(cache, 1, 2)?;
    }

    let (mut scores, starts) = (Scores::of(call)?, with_trailing(g, starts, 2)?);
    let distances = distances(g, &[tokens, g.dim(parts[1], 2)?], starts)?;
    let visible = g.ge(distances, 0)?;
    scores.hide(g, visible, f64::NEG_INFINITY)?;
    if let window @ 0.. = call.int("local_window_size", -1)? {
        let visible = g.lt(distances, window)?;
        scores.hide(g, visible, f64::NEG_INFINITY)?;
    }
    let y = scores.attend(g, [parts[0], parts[1], parts[2]])?;
    Ok([join_heads(g, y)?, parts[1], parts[2]])
}
