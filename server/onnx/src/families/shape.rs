//! The same elements, or some of them, under another shape, and padding.

use pteron_aten::fragments::{
    at_least_zero, from_end, lesser, pad_or_crop, padded_positions, range, reflect, repeat,
    replicate, reverse, split_with_sizes, take, view,
};
use pteron_graph::{BinaryOp, Builder, Condition, Dim, Error, Result, Value};
use pteron_tensor::Scalar;

use super::family;
use crate::call::{Call, axes_among, axis_of, missing};
use crate::contents::NO_LIMIT;

family! {
    "CenterCropPad" => center_crop_pad,
    "Concat" => concat,
    "DepthToSpace" => depth_to_space,
    "Expand" => expand,
    "Flatten" => flatten,
    "Pad" => pad,
    "Reshape" => reshape,
    "Slice" => slice,
    "SpaceToDepth" => space_to_depth,
    "Split" => split,
    "Squeeze" => squeeze,
    "Tile" => tile,
    "Transpose" => transpose,
    "Unsqueeze" => unsqueeze,
}

fn concat(g: &mut Builder, call: &Call) -> Result<Value> {
    let parts = call.variadic()?;
    g.concat(&parts, axis_of(g, parts[0], call.required("axis")?)?)
}

fn expand(g: &mut Builder, call: &Call) -> Result<Value> {
    let (x, asked) = (call.input(0)?, call.sizes_of(g, call.input(1)?)?);
    let shape = g.broadcast_shape(&[g.shape(x), asked])?;
    g.broadcast_to(x, &shape)
}

/// The axes before `axis` become the rows, and the others the columns.
pub(super) fn as_matrix(g: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let shape = g.shape(x);
    g.reshape_unchecked(x, &[g.count(&shape[..axis])?, g.count(&shape[axis..])?])
}

fn flatten(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    match call.int("axis", 1)? {
        axis if axis == g.rank(x) as i64 => as_matrix(g, x, g.rank(x)),
        axis => as_matrix(g, x, axis_of(g, x, axis)?),
    }
}

/// A size of -1 takes what the others leave, and one of 0 is that of the input's axis.
fn reshape(g: &mut Builder, call: &Call) -> Result<Value> {
    let (x, keeps_zero) = (call.input(0)?, call.flag("allowzero")?);
    let mut shape = call
        .sizes(g, 1, "shape")?
        .ok_or_else(|| missing("the shape"))?;
    for (axis, size) in shape.iter_mut().enumerate() {
        let own = g.dim(x, axis).ok().filter(|own| !keeps_zero && own != size);
        if g.holds(Condition::lt(&*size, 0)) {
            *size = g.pin(size).into();
        } else if let Some(own) = own.filter(|_| g.holds(Condition::eq(&*size, 0))) {
            *size = own;
        }
    }
    view(g, x, shape)
}

/// The axes that an input or the attribute `axes` names, or else the first `count`.
fn chosen_axes(g: &mut Builder, call: &Call, position: usize, count: usize) -> Result<Vec<usize>> {
    let axes = call.constants(g, position, "axes")?;
    let axes = axes.unwrap_or_else(|| (0..count as i64).collect());
    axes_among(g.rank(call.input(0)?), &axes)
}

fn slice(g: &mut Builder, call: &Call) -> Result<Value> {
    let mut x = call.input(0)?;
    let mut limits = |position, name| match call.get::<&[i64]>(name)? {
        Some(list) => Ok(list.iter().copied().map(Dim::new).collect()),
        None => call.limits_of(g, call.input(position)?),
    };
    let (starts, ends): (Vec<Dim>, Vec<Dim>) = (limits(1, "starts")?, limits(2, "ends")?);
    let axes = chosen_axes(g, call, 3, starts.len())?;
    let steps = (call.sizes(g, 4, "steps")?).unwrap_or(vec![Dim::ONE; starts.len()]);
    if [starts.len(), ends.len(), steps.len()] != [axes.len(); 3] {
        return Err(Error::invalid("each axis needs a start, an end and a step"));
    }

    for (((axis, start), end), step) in axes.into_iter().zip(starts).zip(ends).zip(steps) {
        let (size, step) = (g.dim(x, axis)?, g.pin(&step));
        let mut bounds = [start, end];
        if step < 0 {
            // A start before the first element still takes that one.
            let start = from_end(g, &bounds[0], &size);
            bounds[0] = at_least_zero(g, &start);
            // ONNX Runtime takes the greatest integer as "to the end" in either direction.
            if g.holds(Condition::ge(&bounds[1], NO_LIMIT))
                || g.holds(Condition::eq(&bounds[1], i32::MAX))
            {
                bounds[1] = Dim::new(-1) - &size;
            }
            bounds = bounds.map(|position| Dim::new(-1) - position);
            x = reverse(g, x, axis)?;
        }
        let step = step.unsigned_abs().min(1 << 48) as usize;
        let (start, length) = range(g, &size, bounds.map(Some), step)?;
        x = g.slice(x, axis, start, length, step)?;
    }
    Ok(x)
}

fn split(g: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let (x, count) = (call.input(0)?, call.output_count().max(1));
    if call.or("num_outputs", count)? != count {
        return Err(Error::malformed(
            "num_outputs must be the number of outputs",
        ));
    }
    let axis = call.axis(g, x, 0)?;
    let lengths = match call.sizes(g, 1, "split")? {
        Some(lengths) => lengths,
        None => {
            let size = g.dim(x, axis)?;
            let mut lengths = vec![size.ceil_div(count); count];
            lengths[count - 1] = size - &lengths[0] * (count - 1);
            lengths
        }
    };
    g.require(
        Condition::eq(lengths.len(), count),
        "each output needs a length",
    )?;
    split_with_sizes(g, x, lengths, axis as i64)
}

fn squeeze(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let axes = match call
        .constants(g, 1, "axes")?
        .filter(|axes| !axes.is_empty())
    {
        Some(axes) => axes_among(g.rank(x), &axes)?,
        None => {
            let shape = g.shape(x);
            let is_single = |&axis: &usize| g.holds(Condition::eq(&shape[axis], 1));
            (0..shape.len()).filter(is_single).collect()
        }
    };
    g.squeeze(x, &axes)
}

fn unsqueeze(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let axes = call
        .constants(g, 1, "axes")?
        .ok_or_else(|| missing("axes"))?;
    g.require(
        Condition::le(axes.len(), pteron_graph::MAX_RANK),
        "there are too many axes",
    )?;
    let mut axes = axes_among(g.rank(x) + axes.len(), &axes)?;
    axes.sort_unstable();
    axes.into_iter().try_fold(x, |x, axis| g.unsqueeze(x, axis))
}

fn tile(g: &mut Builder, call: &Call) -> Result<Value> {
    let counts = call.sizes_of(g, call.input(1)?)?;
    repeat(g, call.input(0)?, counts)
}

fn transpose(g: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let order: Vec<usize> = call.or("perm", (0..g.rank(x)).rev().collect())?;
    g.permute(x, &order)
}

/// The side of a block, and how the depth `[rows, columns, channels]` or `[channels, rows, columns]`
/// and the image's axes go to `[N, C, H, rows, W, columns]`.
fn blocks(g: &mut Builder, call: &Call) -> Result<(Dim, [usize; 6])> {
    let side = Dim::from(call.required::<usize>("blocksize")?);
    g.require(Condition::ge(&side, 1), "a block must not be empty")?;
    let orders = [("DCR", [0, 3, 4, 1, 5, 2]), ("CRD", [0, 1, 4, 2, 5, 3])];
    Ok((side, call.choice("mode", &orders)?))
}

fn depth_to_space(g: &mut Builder, call: &Call) -> Result<Value> {
    let (x, (side, order)) = (call.input(0)?, blocks(g, call)?);
    let [n, depth, h, w] = g.dims(x, "the input")?;
    let c = depth.floor_div(&side * &side);
    let mut shape = vec![Dim::ONE; 6];
    for (axis, size) in order.into_iter().zip([&n, &c, &h, &side, &w, &side]) {
        shape[axis] = size.clone();
    }
    let parts = g.reshape(x, &shape)?;
    let moved = g.permute(parts, &order)?;
    g.reshape_unchecked(moved, &[n, c, h * &side, w * &side])
}

fn space_to_depth(g: &mut Builder, call: &Call) -> Result<Value> {
    let (x, (side, order)) = (call.input(0)?, blocks(g, call)?);
    let [n, c, h, w] = g.dims(x, "the input")?;
    let (h, w) = (h.floor_div(&side), w.floor_div(&side));
    let parts = g.reshape(x, &[&n, &c, &h, &side, &w, &side].map(Dim::from))?;
    let mut back = [0, 1, 2, 3, 4, 5];
    back.sort_by_key(|&axis| order[axis]);
    let moved = g.permute(parts, &back)?;
    g.reshape_unchecked(moved, &[n, c * &side * &side, h, w])
}

fn pad(g: &mut Builder, call: &Call) -> Result<Value> {
    type Border = fn(&mut Builder, Value, usize, &[Dim; 2]) -> Result<Value>;
    let modes: [(_, Option<Border>); 4] = [
        ("constant", None),
        ("reflect", Some(reflect)),
        ("edge", Some(replicate)),
        ("wrap", Some(wrap)),
    ];
    let (mut x, border) = (call.input(0)?, call.choice("mode", &modes)?);
    let widths = call.sizes(g, 1, "pads")?.ok_or_else(|| missing("pads"))?;
    let axes = chosen_axes(g, call, 3, g.rank(x))?;
    g.require(
        Condition::eq(widths.len(), 2 * axes.len()),
        "each axis needs two widths",
    )?;
    let value = match call
        .optional(2)?
        .filter(|&value| g.shape(value) != [Dim::ZERO])
    {
        Some(value) => g.reshape(value, &[])?,
        None => g.scalar(g.dtype(x), call.float("value", 0.0)?)?,
    };

    // What a negative width removes is gone before any border is made.
    for (position, &axis) in axes.iter().enumerate() {
        let widths = [&widths[position], &widths[axes.len() + position]];
        if widths == [&Dim::ZERO; 2] {
            continue;
        }
        let added = widths.map(|width| at_least_zero(g, width));
        let cut = [0, 1].map(|side| &added[side] - widths[side]);
        let length = g.dim(x, axis)? - &cut[0] - &cut[1];
        x = match border {
            Some(border) => {
                let kept = g.slice(x, axis, &cut[0], length, 1)?;
                border(g, kept, axis, &added)?
            }
            None => {
                let mut shape = g.shape(x);
                let [before, after] = added.clone().map(|width| {
                    shape[axis] = width;
                    g.full(g.dtype(x), &shape, value)
                });
                let padded = g.concat(&[before?, x, after?], axis)?;
                g.slice(padded, axis, &cut[0], length + &added[0] + &added[1], 1)?
            }
        };
    }
    Ok(x)
}

fn wrap(g: &mut Builder, x: Value, axis: usize, widths: &[Dim; 2]) -> Result<Value> {
    let size = g.dim(x, axis)?;
    let positions = padded_positions(g, &size, widths)?;
    let index = g.binary(BinaryOp::Mod, positions, size)?;
    take(g, x, axis, index)
}

fn center_crop_pad(g: &mut Builder, call: &Call) -> Result<Value> {
    let (mut x, sizes) = (call.input(0)?, call.sizes_of(g, call.input(1)?)?);
    let axes = chosen_axes(g, call, 2, g.rank(x))?;
    g.require(
        Condition::eq(sizes.len(), axes.len()),
        "each axis needs a size",
    )?;
    for (axis, to) in axes.into_iter().zip(sizes) {
        let from = g.dim(x, axis)?;
        let kept = lesser(g, &from, &to);
        let before = (&to - &kept).floor_div(2) - (&from - &kept).floor_div(2);
        let after = to - from - &before;
        x = pad_or_crop(g, x, axis, &[before, after], Scalar::Int(0))?;
    }
    Ok(x)
}
