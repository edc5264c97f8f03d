//! The recurrence of gated linear attention. It is unrolled, so each number of tokens has its own plan.

use pteron_graph::{Builder, Condition, Dim, Result, Value};

/// For each token, `S = decay * S; S += kᵀ beta (v - k S); y = q S`. Gives every `y`, and the last `S`.
///
/// Operands are `[batch, head, token, depth]`, and `S` is `[batch, head, key depth, value depth]`.
/// Neighbouring heads of the queries may share an `S`.
pub(super) fn gated_delta_rule(
    g: &mut Builder,
    query: Value,
    key: Value,
    value: Value,
    mut decay: Value,
    beta: Value,
    mut state: Value,
) -> Result<[Value; 2]> {
    let [_, query_heads, ..] = g.dims::<4>(query, "the queries")?;
    let [batch, heads, tokens, depth] = g.dims(key, "the keys")?;
    let [.., width] = g.dims::<4>(value, "the values")?;
    g.require(Condition::ge(&heads, 1), "the keys must have a head")?;
    if g.rank(decay) == 3 {
        decay = g.unsqueeze(decay, 3)?;
    }
    let beta = g.unsqueeze(beta, 3)?;
    for operand in [query, value, decay, beta] {
        let need = "all operands must have the same number of tokens";
        g.require(Condition::eq(g.dim(operand, 2)?, &tokens), need)?;
    }

    let group = query_heads.floor_div(&heads);
    let grouped = [&batch, &heads, &group, &depth].map(Dim::from);
    let joined = |tokens: usize| [&batch, &query_heads, &tokens.into(), &width].map(Dim::from);
    let mut outputs = vec![g.full(g.dtype(value), &joined(0), 0)?];
    for token in 0..g.pin(&tokens) {
        let operands = [query, key, value, decay, beta];
        let [q, k, v, decay, beta] = operands.map(|x| g.slice(x, 2, token, 1, 1));

        let decay = g.transpose(decay?, 2, 3)?;
        state = g.mul(state, decay)?;
        let (k, v) = (k?, v?);
        let predicted = g.matmul(k, state)?;
        let error = g.sub(v, predicted)?;
        let (column, step) = (g.transpose(k, 2, 3)?, g.mul(error, beta?)?);
        let change = g.mul(column, step)?;
        state = g.add(state, change)?;

        let q = g.reshape(q?, &grouped)?;
        let y = g.matmul(q, state)?;
        outputs.push(g.reshape(y, &joined(1))?);
    }
    Ok([g.concat(&outputs, 2)?, state])
}
