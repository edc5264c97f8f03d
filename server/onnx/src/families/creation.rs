//! New tensors.

use pteron_aten::fragments::{at_least_zero, diagonal_offsets, normal, uniform, widen, wrap_axis};
use pteron_graph::{Builder, Condition, Dim, Error, Result, UnaryOp, Value};
use pteron_tensor::{DType, Tensor};

use super::family;
use crate::call::{Call, Floats, Ints, Item, missing};

family! {
    "Constant" => constant,
    "ConstantOfShape" => filled,
    "Dropout" => dropout,
    "EyeLike" => eye,
    "Identity" => identity,
    "OneHot" => one_hot,
    "RandomNormal" => random_normal,
    "RandomNormalLike" => random_normal,
    "RandomUniform" => random_uniform,
    "RandomUniformLike" => random_uniform,
    "Range" => range,
    "Shape" => shape,
    "Size" => size,
}

fn constant(g: &mut Builder, call: &Call) -> Result<Value> {
    let tensor = if let Some(tensor) = call.get::<&Tensor>("value")? {
        tensor.clone()
    } else if let Some(x) = call.get::<f64>("value_float")? {
        Tensor::scalar(DType::F32, x)
    } else if let Some(x) = call.get::<i64>("value_int")? {
        Tensor::scalar(DType::I64, x)
    } else if let Some(Floats(list)) = call.get("value_floats")? {
        list
    } else if let Some(Ints(list)) = call.get("value_ints")? {
        list
    } else {
        return Err(Error::unsupported("only dense numbers are supported"));
    };
    g.constant(tensor)
}

fn filled(g: &mut Builder, call: &Call) -> Result<Value> {
    let (shape, zero) = (
        call.sizes_of(g, call.input(0)?)?,
        Tensor::scalar(DType::F32, 0.0),
    );
    let value = g.constant(call.get::<&Tensor>("value")?.cloned().unwrap_or(zero))?;
    let value = g.reshape(value, &[])?;
    g.broadcast_to(value, &shape)
}

fn identity(_: &mut Builder, call: &Call) -> Result<Item> {
    Ok(call.item(0))
}

/// Before opset 12, ONNX leaves the mask open outside training, and ONNX Runtime gives zeros.
fn dropout(g: &mut Builder, call: &Call) -> Result<[Value; 2]> {
    call.ignore(&["ratio", "seed"]);
    let (x, _ratio) = (call.input(0)?, call.optional(1)?);
    if call.optional(2)?.is_some() {
        let is_training = call.size(g, 2)?;
        if !g.expects(Condition::eq(is_training, 0)) {
            return Err(Error::unsupported("training mode is not supported"));
        }
    }
    let dtype = if call.version() < 10 {
        g.dtype(x)
    } else {
        DType::Bool
    };
    Ok([x, g.full(dtype, &g.shape(x), call.version() >= 12)?])
}

fn eye(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let offsets = diagonal_offsets(g, x)?;
    let on_diagonal = g.eq(offsets, call.int("k", 0)?)?;
    g.cast(on_diagonal, call.or("dtype", g.dtype(x))?)
}

fn one_hot(g: &mut Builder, call: &Call) -> Result<Value> {
    let [indices, depth, values] = call.inputs()?;
    let axis = wrap_axis(call.int("axis", -1)?, g.rank(indices) + 1)?;
    let (indices, depth) = (g.cast(indices, DType::I64)?, g.cast(depth, DType::I64)?);
    let depth = g.reshape(depth, &[])?;
    let depth = call.sizes_of(g, depth)?.remove(0);

    let (negative, from_end) = (g.lt(indices, 0)?, g.add(indices, &depth)?);
    let indices = g.select(negative, from_end, indices)?;
    let indices = g.unsqueeze(indices, axis)?;
    let mut shape = g.shape(indices);
    shape[axis] = depth;
    let positions = g.positions(&shape, axis)?;
    let is_hot = g.eq(positions, indices)?;
    let (off, on) = (g.slice(values, 0, 0, 1, 1)?, g.slice(values, 0, 1, 1, 1)?);
    g.select(is_hot, on, off)
}

/// `offset + scale * draw`, in the shape of the input or of the attribute. Draws follow no seed.
fn random(
    g: &mut Builder,
    call: &Call,
    draw: fn(&mut Builder, &[Dim], DType) -> Result<Value>,
    [offset, scale]: [f64; 2],
) -> Result<Value> {
    call.ignore(&["seed"]);
    let (shape, dtype) = match call.optional(0)? {
        Some(x) => (g.shape(x), g.dtype(x)),
        None => (
            call.sizes(g, 0, "shape")?.ok_or_else(|| missing("shape"))?,
            DType::F32,
        ),
    };
    let draws = draw(g, &shape, call.or("dtype", dtype)?)?;
    let draws = g.mul(draws, scale)?;
    g.add(draws, offset)
}

fn random_normal(g: &mut Builder, call: &Call) -> Result<Value> {
    random(
        g,
        call,
        normal,
        [call.float("mean", 0.0)?, call.float("scale", 1.0)?],
    )
}

fn random_uniform(g: &mut Builder, call: &Call) -> Result<Value> {
    let (low, high) = (call.float("low", 0.0)?, call.float("high", 1.0)?);
    random(g, call, uniform, [low, high - low])
}

/// `start + i * delta`, for the first `ceil((limit - start) / delta)` of `i`
fn range(g: &mut Builder, call: &Call) -> Result<Value> {
    call.ignore(&["stash_type"]);
    let dtype = g.dtype(call.input(0)?);
    let [start, limit, delta] = call
        .inputs()?
        .map(|x| g.reshape(x, &[]).and_then(|x| widen(g, x)));
    let (start, limit, delta) = (start?, limit?, delta?);

    let length = if dtype.is_float() {
        let distance = g.sub(limit, start)?;
        let (distance, step) = (g.cast(distance, DType::F64)?, g.cast(delta, DType::F64)?);
        let steps = g.div(distance, step)?;
        let steps = g.unary(UnaryOp::Ceil, steps)?;
        let steps = g.cast(steps, DType::I64)?;
        call.sizes_of(g, steps)?.remove(0)
    } else {
        let (distance, step) = (call.size(g, 1)? - call.size(g, 0)?, call.size(g, 2)?);
        g.require(Condition::ne(&step, 0), "the step must not be 0")?;
        match g.holds(Condition::gt(&step, 0)) {
            true => distance.ceil_div(step),
            false => (-distance).ceil_div(-step),
        }
    };

    let length = at_least_zero(g, &length);
    let mut y = g.iota(length)?;
    y = g.cast(y, g.dtype(start))?;
    if call
        .number(g, delta)
        .is_none_or(|delta| delta.to_f64() != 1.0)
    {
        y = g.mul(y, delta)?;
    }
    if call.number(g, start).is_none_or(|start| start.to_bool()) {
        y = g.add(y, start)?;
    }
    g.cast(y, dtype)
}

fn shape(g: &mut Builder, call: &Call) -> Result<Value> {
    let shape = g.shape(call.input(0)?);
    let rank = shape.len() as i64;
    let within = |x: i64| (if x < 0 { x + rank } else { x }).clamp(0, rank) as usize;
    let (start, end) = (
        within(call.int("start", 0)?),
        within(call.int("end", rank)?),
    );
    (call.contents.borrow_mut()).vector(g, &shape[start..end.max(start)])
}

fn size(g: &mut Builder, call: &Call) -> Result<Value> {
    let count = g.count(&g.shape(call.input(0)?))?;
    g.size(&count)
}
