//! Fourier transforms, and the other operators that are made for complex tensors.

use pteron_graph::{Builder, Condition, Dim, Error, Result, UnaryOp, Value};

use crate::Arg;
use crate::axes::{axes, take, with_trailing};
use crate::complex::Complex;
use crate::precision::widen;
use crate::registry::family;

family! {
    "aten::_conj_physical.out" => conjugate,
    "aten::_fft_c2r.out" => to_real,
    "aten::_fft_r2c.out" => from_real,
    "aten::view_as_real_copy.out" => view_as_real,
}

fn view_as_real(_: &mut Builder, Complex(pairs): Complex) -> Result<Value> {
    Ok(pairs)
}

fn conjugate(g: &mut Builder, x: Arg) -> Result<Arg> {
    let Arg::Complex(pairs) = x else {
        return Ok(x);
    };
    let [re, im] = Complex(pairs).parts(g)?;
    let im = g.unary(UnaryOp::Neg, im)?;
    Ok(Arg::Complex(Complex::new(g, [re, im])?.0))
}

/// The axis of which half is stored, and the other axes that are transformed.
fn transformed_axes(g: &Builder, x: Value, dims: &[i64]) -> Result<(usize, Vec<usize>)> {
    let mut axes = axes(g, x, dims)?;
    let halved = axes.pop();
    let halved = halved.ok_or_else(|| Error::invalid("a transform needs an axis"))?;
    Ok((halved, axes))
}

/// Mode 0 leaves `y` as it is, 1 divides by the root of the signal's size, and 2 by its size.
fn normalized(g: &mut Builder, y: Value, mode: i64, signal: &[Dim]) -> Result<Value> {
    let count = g.count(signal)?;
    g.require(Condition::ge(&count, 1), "a signal must not be empty")?;
    let count = g.cast(count, g.dtype(y))?;
    let divisor = match mode {
        0 => return Ok(y),
        1 => g.unary(UnaryOp::Sqrt, count)?,
        2 => count,
        _ => return Err(Error::invalid("the normalization must be 0, 1 or 2")),
    };
    g.div(y, divisor)
}

fn from_real(
    g: &mut Builder,
    x: Value,
    dims: Vec<i64>,
    normalization: i64,
    one_sided: bool,
) -> Result<Complex> {
    let ((halved, others), shape) = (transformed_axes(g, x, &dims)?, g.shape(x));
    let wide = widen(g, x)?;
    let Complex(pairs) = Complex::from_real(g, wide)?;

    let mut y = g.fft(pairs, halved, false)?;
    if one_sided {
        y = g.slice(y, halved, 0, shape[halved].floor_div(2) + 1, 1)?;
    }
    let mut signal = vec![shape[halved].clone()];
    for axis in others {
        y = g.fft(y, axis, false)?;
        signal.push(shape[axis].clone());
    }
    let y = normalized(g, y, normalization, &signal)?;
    g.cast(y, g.dtype(x)).map(Complex)
}

/// The half of the spectrum that is left out mirrors the conjugates of the other.
fn to_real(
    g: &mut Builder,
    x: Complex,
    dims: Vec<i64>,
    normalization: i64,
    length: Dim,
) -> Result<Value> {
    let [re, _] = x.parts(g)?;
    let (halved, others) = transformed_axes(g, re, &dims)?;
    let need = "the spectrum must have half as many points as the signal, and one more";
    g.require(Condition::gt(g.dim(re, halved)?, length.floor_div(2)), need)?;

    let (mut y, mut signal) = (widen(g, x.0)?, vec![length.clone()]);
    for axis in others {
        y = g.fft(y, axis, true)?;
        signal.push(g.dim(y, axis)?);
    }

    let frequencies = g.iota(&length)?;
    let opposites = g.sub(&length, frequencies)?;
    let (sources, mirrored) = (
        g.min(frequencies, opposites)?,
        g.lt(opposites, frequencies)?,
    );
    let mirrored = with_trailing(g, mirrored, g.rank(re) - halved - 1)?;
    let [re, im] = Complex(take(g, y, halved, sources)?).parts(g)?;
    let negated = g.unary(UnaryOp::Neg, im)?;
    let im = g.select(mirrored, negated, im)?;
    let Complex(spectrum) = Complex::new(g, [re, im])?;

    let [y, _] = Complex(g.fft(spectrum, halved, true)?).parts(g)?;
    let y = normalized(g, y, normalization, &signal)?;
    g.cast(y, g.dtype(x.0))
}
