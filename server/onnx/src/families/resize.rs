//! Resizing, one axis at a time, and sampling at the points of a grid.

use pteron_aten::fragments::{
    Interpolation, Outside, cubic_weight, flatten, resize_linear, sample, select, stack, take,
    widen, with_trailing,
};
use pteron_graph::{BinaryOp, Builder, Condition, Dim, Error, Reduction, Result, UnaryOp, Value};
use pteron_tensor::DType;

use super::family;
use crate::call::{Call, Floats, axes_among, missing};

family! {
    "AffineGrid" => affine_grid,
    "GridSample" => grid_sample,
    "Resize" => resize,
    "Upsample" => resize,
}

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest,
    Linear,
    Cubic,
}

/// Where an output lies in the input.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    /// `HalfPixel`, but a single output lies at 0.
    PyTorch,
    /// `HalfPixel` about the centre, where the scale gives no whole size.
    Symmetric,
    /// `HalfPixel`, without the half that it takes back.
    TensorFlow,
    Corners,
    Asymmetric,
    Crop,
}

/// How a position becomes that of the nearest input.
#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Before opset 11: up on an axis that shrinks, and else down.
    ByScale,
}

struct Settings {
    filter: Filter,
    mapping: Mapping,
    rounding: Rounding,
    cubic_coefficient: f64,
    antialias: bool,
    exclude_outside: bool,
    extrapolation: f64,
}

/// One axis. The tensors are `F32` of rank 0.
struct Resize {
    axis: usize,
    from: Dim,
    to: Dim,
    scale: Value,
    /// Whether the scale is `to / from`.
    is_exact: bool,
    /// The part of the axis that is cropped to, from 0 to 1.
    region: [Value; 2],
}

impl Settings {
    fn of(call: &Call) -> Result<Self> {
        use {Filter::*, Mapping::*, Rounding::*};
        let filters = [("nearest", Nearest), ("linear", Linear), ("cubic", Cubic)];
        let mappings = [
            ("half_pixel", HalfPixel),
            ("pytorch_half_pixel", PyTorch),
            ("half_pixel_symmetric", Symmetric),
            ("tf_half_pixel_for_nn", TensorFlow),
            ("align_corners", Corners),
            ("asymmetric", Asymmetric),
            ("tf_crop_and_resize", Crop),
        ];
        let roundings = [
            ("round_prefer_floor", HalfDown),
            ("round_prefer_ceil", HalfUp),
            ("floor", Down),
            ("ceil", Up),
        ];
        let is_old = call.version() < 11;
        Ok(Self {
            filter: call.choice("mode", &filters)?,
            mapping: if is_old {
                Asymmetric
            } else {
                call.choice("coordinate_transformation_mode", &mappings)?
            },
            rounding: if is_old {
                ByScale
            } else {
                call.choice("nearest_mode", &roundings)?
            },
            cubic_coefficient: call.float("cubic_coeff_a", -0.75)?,
            antialias: call.flag("antialias")?,
            exclude_outside: call.flag("exclude_outside")?,
            extrapolation: call.float("extrapolation_value", 0.0)?,
        })
    }
}

fn resize(g: &mut Builder, call: &Call) -> Result<Value> {
    let (x, settings) = (call.input(0)?, Settings::of(call)?);
    let resizes = resizes(g, call, &settings)?;

    // A fractional scale that changes no size is a copy in ONNX Runtime, as it is in PyTorch.
    let mut keeps_size = |resize: &Resize| g.holds(Condition::eq(&resize.to, &resize.from));
    if settings.mapping != Mapping::Crop
        && resizes.iter().any(|resize| !resize.is_exact)
        && resizes.iter().all(&mut keeps_size)
    {
        return Ok(x);
    }

    // An image of many channels comes from a convolution, which left it channels-last.
    let is_image = g.rank(x) == 4 && resizes.iter().all(|resize| resize.axis >= 2);
    let is_deep = is_image && g.proves(Condition::ge(g.dim(x, 1)?, 8));
    let mut y = if is_deep { g.move_axis(x, 1, 3)? } else { x };
    if settings.filter != Filter::Nearest {
        y = g.cast(
            y,
            if g.dtype(x) == DType::F64 {
                DType::F64
            } else {
                DType::F32
            },
        )?;
    }
    for mut resize in resizes.into_iter().rev() {
        resize.axis -= usize::from(is_deep);
        y = resize.apply(g, call, y, &settings)?;
    }
    if g.dtype(y).is_float() && !g.dtype(x).is_float() {
        y = rounded_to(g, y, g.dtype(x), &settings)?;
    }
    let y = g.cast(y, g.dtype(x))?;
    if is_deep { g.move_axis(y, 3, 1) } else { Ok(y) }
}

/// Linear interpolation of integers truncates. A whole number must not fall by its rounding error.
fn rounded_to(g: &mut Builder, y: Value, dtype: DType, settings: &Settings) -> Result<Value> {
    if settings.filter == Filter::Cubic || settings.antialias {
        return Err(Error::unsupported(format!(
            "this filter is not supported for {dtype}"
        )));
    }
    let sign = g.unary(UnaryOp::Sign, y)?;
    let margin = g.mul(sign, 1.0 / 1024.0)?;
    let y = g.add(y, margin)?;
    g.unary(UnaryOp::Trunc, y)
}

/// The axes that change, from either their scales or their sizes.
fn resizes(g: &mut Builder, call: &Call, settings: &Settings) -> Result<Vec<Resize>> {
    let x = call.input(0)?;
    let given = |g: &Builder, position| {
        let input = call.optional(position)?;
        Ok::<_, Error>(input.filter(|&x| !g.shape(x).contains(&Dim::ZERO)))
    };
    let (regions, scales) = match (call.get("scales")?, call.version()) {
        (Some(Floats(list)), _) => (None, Some(g.constant(list)?)),
        (None, ..11) => (None, given(g, 1)?),
        (None, _) => (given(g, 1)?, given(g, 2)?),
    };
    let sizes = given(g, 3)?
        .map(|sizes| call.sizes_of(g, sizes))
        .transpose()?;
    let axes = match call.get("axes")? {
        Some(axes) => axes_among(g.rank(x), axes)?,
        None => (0..g.rank(x)).collect(),
    };
    let policies = [
        ("stretch", None),
        ("not_larger", Some(BinaryOp::Min)),
        ("not_smaller", Some(BinaryOp::Max)),
    ];
    let policy = call.choice("keep_aspect_ratio_policy", &policies)?;
    let entry = |g: &mut Builder, list, position: usize| {
        let entry = select(g, list, 0, position.into())?;
        let entry = g.reshape(entry, &[])?;
        g.cast(entry, DType::F32)
    };

    let mut factors = Vec::new();
    for (position, &axis) in axes.iter().enumerate() {
        factors.push(match (&sizes, scales) {
            (Some(sizes), _) if sizes.len() == axes.len() => {
                g.div(&sizes[position], g.dim(x, axis)?)?
            }
            (None, Some(scales)) => entry(g, scales, position)?,
            _ => return Err(missing("a scale or a size for each axis")),
        });
    }
    let policy = policy.filter(|_| sizes.is_some());
    if let (Some(op), Some((&first, rest))) = (policy, factors.split_first()) {
        let common = rest.iter().try_fold(first, |a, &b| g.binary(op, a, b))?;
        factors.fill(common);
    }

    let mut resizes = Vec::new();
    for (position, (&axis, scale)) in axes.iter().zip(factors).enumerate() {
        let from = g.dim(x, axis)?;
        let whole = call.number(g, scale).map(|scale| scale.to_f64());
        let whole = whole.filter(|scale| scale.fract() == 0.0 && (1.0..1e6).contains(scale));
        let (to, is_exact) = match (sizes.as_ref().filter(|_| policy.is_none()), whole) {
            (Some(sizes), _) => (sizes[position].clone(), true),
            (None, Some(whole)) => (&from * whole as i64, true),
            (None, None) => {
                let to = g.mul(scale, &from)?;
                let to = g.add(to, if policy.is_some() { 0.5 } else { 0.0 })?;
                let to = g.cast(to, DType::I64)?;
                (call.sizes_of(g, to)?.remove(0), false)
            }
        };
        let region = match regions.filter(|_| settings.mapping == Mapping::Crop) {
            Some(list) => [
                entry(g, list, position)?,
                entry(g, list, axes.len() + position)?,
            ],
            None => [g.scalar(DType::F32, 0.0)?, g.scalar(DType::F32, 1.0)?],
        };
        if !(is_exact && to == from) || settings.mapping == Mapping::Crop {
            resizes.push(Resize {
                axis,
                from,
                to,
                scale,
                is_exact,
                region,
            });
        }
    }
    Ok(resizes)
}

impl Resize {
    fn apply(&self, g: &mut Builder, call: &Call, x: Value, settings: &Settings) -> Result<Value> {
        let is_plain = settings.filter == Filter::Linear && !settings.antialias;
        match settings.mapping {
            Mapping::Corners if is_plain => {
                return resize_linear(g, x, self.axis, self.to.clone(), true);
            }
            Mapping::HalfPixel | Mapping::PyTorch
                if is_plain && self.is_exact && g.holds(Condition::gt(&self.to, 1)) =>
            {
                return resize_linear(g, x, self.axis, self.to.clone(), false);
            }
            _ => {}
        }

        if let Some(index) = self.exactly_nearest(g, settings)? {
            return self.take(g, x, index);
        }
        let positions = self.positions(g, settings.mapping)?;
        let y = match settings.filter {
            Filter::Nearest => {
                let nearest = self.rounded(g, positions, settings.rounding)?;
                self.take(g, x, nearest)?
            }
            _ => self.filtered(g, call, x, positions, settings)?,
        };
        if settings.mapping != Mapping::Crop {
            return Ok(y);
        }
        let is_inside = self.is_inside(g, positions)?;
        let is_inside = with_trailing(g, is_inside, g.rank(x) - self.axis - 1)?;
        let outside = g.scalar(g.dtype(y), settings.extrapolation)?;
        g.select(is_inside, y, outside)
    }

    /// Rounding to the nearest input in integers, since ties are common and a float would break them
    /// by its own error. Plain floors and ceilings keep the error that ONNX Runtime's have.
    fn exactly_nearest(&self, g: &mut Builder, settings: &Settings) -> Result<Option<Value>> {
        use {Mapping::*, Rounding::*};
        let has_ties =
            matches!(settings.rounding, HalfDown | HalfUp) || settings.mapping == Symmetric;
        if !(self.is_exact && has_ties && settings.filter == Filter::Nearest) {
            return Ok(None);
        }

        // Output `i` lies half a step before `(2 * i * span + lead) / (2 * steps)`.
        let (from, to) = (self.from.clone(), self.to.max(1));
        let (span, lead, steps) = match settings.mapping {
            HalfPixel | PyTorch | Symmetric => (from.clone(), from, to),
            TensorFlow => (from.clone(), from + &to, to),
            Asymmetric => (from, to.clone(), to),
            Corners => (from - 1, (&to - 1).max(1), (&to - 1).max(1)),
            Crop => return Ok(None),
        };
        let outputs = g.iota(&self.to)?;
        let scaled = g.mul(outputs, span * 2)?;
        let shift = match settings.rounding {
            HalfUp => Dim::ZERO,
            HalfDown => Dim::new(-1),
            Down | ByScale => -steps.clone(),
            Up => &steps - 1,
        };
        let scaled = g.add(scaled, lead + shift)?;
        let index = g.binary(BinaryOp::Div, scaled, steps * 2)?;
        if settings.mapping != PyTorch {
            return Ok(Some(index));
        }
        let is_single = g.eq(&self.to, 1)?;
        g.select(is_single, 0, index).map(Some)
    }

    fn rounded(&self, g: &mut Builder, positions: Value, rounding: Rounding) -> Result<Value> {
        let (offset, op) = match rounding {
            Rounding::HalfDown => (-0.5, UnaryOp::Ceil),
            Rounding::HalfUp => (0.5, UnaryOp::Floor),
            Rounding::Down => (0.0, UnaryOp::Floor),
            Rounding::Up => (0.0, UnaryOp::Ceil),
            Rounding::ByScale => {
                let up = self.rounded(g, positions, Rounding::Up)?;
                let down = self.rounded(g, positions, Rounding::Down)?;
                let shrinks = g.lt(self.scale, 1.0)?;
                return g.select(shrinks, up, down);
            }
        };
        let moved = g.add(positions, offset)?;
        g.unary(op, moved)
    }

    fn positions(&self, g: &mut Builder, mapping: Mapping) -> Result<Value> {
        use Mapping::*;
        let outputs = g.iota(&self.to)?;
        let outputs = g.cast(outputs, DType::F32)?;
        let is_single = g.eq(&self.to, 1)?;
        if let Corners | Crop = mapping {
            let ([start, end], last) = (self.region, &self.from - 1);
            let extent = g.sub(end, start)?;
            let extent = g.mul(extent, &last)?;
            let reached = g.mul(outputs, extent)?;
            let reached = g.div(reached, (&self.to - 1).max(1))?;
            let alone = g.mul(extent, if mapping == Crop { 0.5 } else { 0.0 })?;
            let (reached, first) = (g.select(is_single, alone, reached)?, g.mul(start, last)?);
            return g.add(reached, first);
        }

        let centres = g.add(outputs, if mapping == Asymmetric { 0.0 } else { 0.5 })?;
        let positions = g.div(centres, self.scale)?;
        let positions = g.sub(
            positions,
            if matches!(mapping, Asymmetric | TensorFlow) {
                0.0
            } else {
                0.5
            },
        )?;
        match mapping {
            PyTorch => g.select(is_single, 0.0, positions),
            Symmetric if !self.is_exact => {
                let covered = g.div(&self.to, self.scale)?;
                let margins = g.sub(&self.from, covered)?;
                let margin = g.mul(margins, 0.5)?;
                g.add(positions, margin)
            }
            _ => Ok(positions),
        }
    }

    fn is_inside(&self, g: &mut Builder, positions: Value) -> Result<Value> {
        let clamped = g.clamp(positions, 0.0, &self.from - 1)?;
        g.eq(clamped, positions)
    }

    /// The inputs at whole positions. One that is outside takes the nearest inside.
    fn take(&self, g: &mut Builder, x: Value, positions: Value) -> Result<Value> {
        let index = g.cast(positions, DType::I64)?;
        let index = g.clamp(index, 0, &self.from - 1)?;
        take(g, x, self.axis, index)
    }

    /// Each output is a weighted mean under the filter. Antialiasing widens that as the image shrinks.
    fn filtered(
        &self,
        g: &mut Builder,
        call: &Call,
        x: Value,
        positions: Value,
        settings: &Settings,
    ) -> Result<Value> {
        let radius: i64 = if settings.filter == Filter::Cubic {
            2
        } else {
            1
        };
        let one = g.scalar(DType::F32, 1.0)?;
        let squeeze = if settings.antialias {
            g.min(self.scale, one)?
        } else {
            one
        };
        let reach = g.div(radius, squeeze)?;
        let reach = g.unary(UnaryOp::Ceil, reach)?;
        let reach = g.cast(reach, DType::I64)?;
        let reach = call.sizes_of(g, reach)?.remove(0);

        let (positions, taps) = (with_trailing(g, positions, 1)?, g.iota(&reach * 2)?);
        let (below, offsets) = (g.unary(UnaryOp::Floor, positions)?, g.sub(taps, reach - 1)?);
        let sources = g.add(below, offsets)?;
        let distances = g.sub(sources, positions)?;
        let distances = g.unary(UnaryOp::Abs, distances)?;
        let distances = g.mul(distances, squeeze)?;
        let distances = g.min(distances, radius)?;
        let mut weights = match settings.filter {
            Filter::Cubic => cubic_weight(g, distances, settings.cubic_coefficient)?,
            _ => g.sub(1.0, distances)?,
        };
        if settings.exclude_outside {
            let is_inside = self.is_inside(g, sources)?;
            weights = g.select(is_inside, weights, 0.0)?;
        }
        let total = g.reduce(Reduction::Sum, weights, &[1])?;
        let weights = g.div(weights, total)?;

        let weights = with_trailing(g, weights, g.rank(x) - self.axis - 1)?;
        let windows = self.take(g, x, sources)?;
        let terms = g.mul(windows, weights)?;
        let sums = g.reduce(Reduction::Sum, terms, &[self.axis + 1])?;
        g.squeeze(sums, &[self.axis + 1])
    }
}

fn grid_sample(g: &mut Builder, call: &Call) -> Result<Value> {
    use {Interpolation::*, Outside::*};
    let modes = [
        ("linear", Bilinear),
        ("bilinear", Bilinear),
        ("nearest", Nearest),
        ("cubic", Bicubic),
        ("bicubic", Bicubic),
    ];
    let borders = [
        ("zeros", Zeros),
        ("border", Border),
        ("reflection", Reflection),
    ];
    let (mode, border) = (
        call.choice("mode", &modes)?,
        call.choice("padding_mode", &borders)?,
    );
    let grid = widen(g, call.input(1)?)?;
    sample(
        g,
        call.input(0)?,
        grid,
        mode,
        border,
        call.flag("align_corners")?,
    )
}

/// `theta @ (x, y, .., 1)` for the centre of each pixel, from -1 to 1
fn affine_grid(g: &mut Builder, call: &Call) -> Result<Value> {
    let (theta, shape) = (call.input(0)?, call.sizes_of(g, call.input(1)?)?);
    let (image, corners) = (
        shape.get(2..).unwrap_or_default(),
        call.flag("align_corners")?,
    );
    let [batch, count, _] = g.dims(theta, "theta")?;

    let mut coordinates = Vec::new();
    for (axis, size) in image.iter().enumerate().rev() {
        let positions = g.positions(image, axis)?;
        let doubled = g.mul(positions, 2)?;
        let from_centre = g.sub(doubled, size - 1)?;
        let from_centre = g.cast(from_centre, g.dtype(theta))?;
        let coordinate = g.div(from_centre, (size - i64::from(corners)).max(1))?;
        coordinates.push(flatten(g, coordinate)?);
    }
    coordinates.push(g.full(g.dtype(theta), &[g.count(image)?], 1)?);
    let (points, transposed) = (stack(g, coordinates, 1)?, g.transpose(theta, 1, 2)?);
    let y = g.matmul(points, transposed)?;
    g.reshape(y, &[&[batch], image, &[count]].concat())
}
