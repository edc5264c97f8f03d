//! Single-threaded arithmetic on slices of equal length. Every function propagates NaN.

use std::mem::MaybeUninit;
use std::ops::Neg;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::epilogue::Activation;
use crate::gemm::tile::MAX_ROWS;
use crate::simd::{CHAINS, Isa, Vector, dispatch};

/// A source and a destination, which are either disjoint or the same.
#[derive(Clone, Copy)]
struct Operands<'a> {
    from: *const f32,
    to: *mut f32,
    len: usize,
    /// There are so many runs of `len` elements, which start `stride` apart.
    rows: usize,
    stride: usize,
    borrow: std::marker::PhantomData<&'a mut [f32]>,
}

impl<'a> Operands<'a> {
    #[track_caller]
    fn new(src: &'a [f32], dst: &'a mut [f32]) -> Self {
        assert_eq!(src.len(), dst.len(), "the slices differ in length");
        Self {
            from: src.as_ptr(),
            ..Self::in_place(dst)
        }
    }

    fn in_place(data: &'a mut [f32]) -> Self {
        let to = data.as_mut_ptr();
        Self {
            from: to,
            to,
            len: data.len(),
            rows: 1,
            stride: 0,
            borrow: std::marker::PhantomData,
        }
    }

    /// `wide` and `narrow` are the same function.
    #[inline(always)]
    fn map<S: Isa>(
        self,
        isa: S,
        wide: impl Fn(Vector<S, CHAINS>) -> Vector<S, CHAINS>,
        narrow: impl Fn(Vector<S>) -> Vector<S>,
    ) {
        let len = self.len;
        for row in 0..self.rows {
            let ((from, to), mut at) = (self.row(row), 0);
            // SAFETY: both rows have `len` elements that are borrowed for `'a`, and no reference to
            // the source is alive when the destination is written.
            unsafe {
                while at + CHAINS * S::LANES <= len {
                    wide(Vector::load(isa, from.add(at))).store(to.add(at));
                    at += CHAINS * S::LANES;
                }
                while at < len {
                    let x = isa.read(from_raw_parts(from.add(at), len - at));
                    narrow(x).write(from_raw_parts_mut(to.add(at), len - at));
                    at += S::LANES;
                }
            }
        }
    }

    #[inline(always)]
    fn row(self, row: usize) -> (*const f32, *mut f32) {
        let start = row * self.stride;
        (self.from.wrapping_add(start), self.to.wrapping_add(start))
    }

    /// In two passes. The processor overlaps the turns of a short loop, where those of a long one
    /// would wait for their own results.
    #[inline(always)]
    fn gelu<S: Isa>(self, isa: S) {
        const RUN: usize = 256;

        let (whole, rest) = (self.len - self.len % S::LANES, self.len % S::LANES);
        let mut logs = MaybeUninit::<[[f32; RUN]; MAX_ROWS]>::uninit();
        let logs = logs.as_mut_ptr().cast::<f32>();
        // SAFETY: as in `map`. `logs` has room for a run of each row, and the second pass reads only
        // what the first wrote.
        unsafe {
            for start in (0..whole).step_by(RUN) {
                let len = RUN.min(whole - start);
                for row in 0..self.rows {
                    let (from, logs) = (self.row(row).0.add(start), logs.add(row * len));
                    for at in (0..len / S::LANES).map(|index| index * S::LANES) {
                        isa.load(from.add(at)).log_tail().store(logs.add(at));
                    }
                }
                for row in 0..self.rows {
                    let ((from, to), logs) = (self.row(row), logs.add(row * len));
                    for at in (0..len / S::LANES).map(|index| index * S::LANES) {
                        let x = isa.load(from.add(start + at));
                        x.gelu(isa.load(logs.add(at))).store(to.add(start + at));
                    }
                }
            }
            for row in 0..if rest > 0 { self.rows } else { 0 } {
                let (from, to) = self.row(row);
                let x = isa.read(from_raw_parts(from.add(whole), rest));
                (x.gelu(x.log_tail())).write(from_raw_parts_mut(to.add(whole), rest));
            }
        }
    }
}

macro_rules! map {
    ($operands:expr, |$x:ident| $value:expr) => {
        dispatch!(|isa| $operands.map(
            isa,
            #[inline(always)]
            |$x| $value,
            #[inline(always)]
            |$x| $value
        ))
    };
}

fn activate(activation: Activation, operands: Operands) {
    match activation {
        Activation::None => map!(operands, |x| x),
        Activation::Clamp { min, max } => {
            map!(operands, |x| x.at_least(x.splat(min)).at_most(x.splat(max)));
        }
        Activation::Gelu => dispatch!(|isa| operands.gelu(isa)),
        Activation::GeluTanh => map!(operands, |x| x.gelu_tanh()),
        Activation::Silu => map!(operands, |x| x.silu()),
        Activation::HardSwish => map!(operands, |x| x.hard_swish()),
        Activation::Sigmoid => map!(operands, |x| x.sigmoid()),
        Activation::Tanh => map!(operands, |x| x.tanh()),
    }
}

pub fn apply(activation: Activation, src: &[f32], dst: &mut [f32]) {
    activate(activation, Operands::new(src, dst));
}

pub fn apply_in_place(activation: Activation, data: &mut [f32]) {
    if activation != Activation::None {
        activate(activation, Operands::in_place(data));
    }
}

/// Activates a tile's `rows` of `len` elements in place.
///
/// # Safety
/// They start `stride` apart from `start`, are valid and disjoint, and nothing else uses them.
pub(crate) unsafe fn apply_to_tile(
    activation: Activation,
    start: *mut f32,
    [rows, len]: [usize; 2],
    stride: usize,
) {
    assert!(rows <= MAX_ROWS);
    let (rows, len) = if len == stride {
        (1, rows * len)
    } else {
        (rows, len)
    };
    let operands = Operands {
        from: start,
        to: start,
        len,
        rows,
        stride,
        borrow: std::marker::PhantomData,
    };
    activate(activation, operands);
}

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident => $method:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(src: &[f32], dst: &mut [f32]) {
            let operands = Operands::new(src, dst);
            map!(operands, |x| x.$method());
        }
    )*};
}

unary! {
    exp => exp,
    /// The natural logarithm.
    log => ln,
    erf => erf,
    tanh => tanh,
    sigmoid => sigmoid,
    sqrt => sqrt,
    neg => neg,
}

#[inline(always)]
fn zip<S: Isa>(
    isa: S,
    [a, b]: [&[f32]; 2],
    dst: &mut [f32],
    function: impl Fn(Vector<S>, Vector<S>) -> Vector<S>,
) {
    let (a, b) = (a.chunks_exact(S::LANES), b.chunks_exact(S::LANES));
    let (a_rest, b_rest) = (a.remainder(), b.remainder());
    let (whole, rest) = dst.split_at_mut(dst.len() - a_rest.len());
    for ((dst, a), b) in whole.chunks_exact_mut(S::LANES).zip(a).zip(b) {
        function(isa.read(a), isa.read(b)).write(dst);
    }
    if !rest.is_empty() {
        function(isa.read(a_rest), isa.read(b_rest)).write(rest);
    }
}

macro_rules! binary {
    ($($name:ident => |$x:ident, $y:ident| $value:expr,)*) => {$(
        pub fn $name(a: &[f32], b: &[f32], dst: &mut [f32]) {
            assert!(a.len() == dst.len() && b.len() == dst.len(), "the slices differ in length");
            dispatch!(|isa| zip(isa, [a, b], dst, #[inline(always)] |$x, $y| $value));
        }
    )*};
}

binary! {
    add => |x, y| x + y,
    sub => |x, y| x - y,
    mul => |x, y| x * y,
    div => |x, y| x / y,
    max => |x, y| x.max(y),
    min => |x, y| x.min(y),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{ACTIVATIONS, activate, on_every_target};

    /// Every magnitude and both signs, a fine grid near zero, and the special values.
    fn samples() -> Vec<f32> {
        let special = [
            0.0,
            -0.0,
            f32::INFINITY,
            f32::NEG_INFINITY,
            f32::MAX,
            88.72,
            1.0,
        ];
        let spread = (0..u32::MAX).step_by(40_009).map(f32::from_bits);
        let grid = (-12_000..12_001).map(|step| step as f32 / 1000.0);
        spread.chain(grid).chain(special).collect()
    }

    fn assert_accurate(
        name: &str,
        function: impl Fn(&[f32], &mut [f32]),
        exact: impl Fn(f64) -> f64,
        floor: f32,
    ) {
        let input = samples();
        let mut output = vec![7.0; input.len()];
        function(&input, &mut output);
        for (&x, &got) in input.iter().zip(&output) {
            let want = exact(x.into()) as f32;
            let close = want.is_finite() && (got - want).abs() <= 1e-6 * want.abs() + floor;
            let same = got == want || (got.is_nan() && want.is_nan());
            assert!(close || same, "{name}({x:e}) is {got:e}, not {want:e}");
        }
    }

    #[test]
    fn functions_are_accurate_over_the_whole_range() {
        on_every_target(|| {
            assert_accurate("exp", exp, f64::exp, 2e-45);
            assert_accurate("log", log, f64::ln, 0.0);
            assert_accurate("erf", erf, libm::erf, 2e-45);
            assert_accurate("tanh", tanh, f64::tanh, 0.0);
            assert_accurate("sqrt", sqrt, f64::sqrt, 0.0);
            assert_accurate("sigmoid", sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 1e-38);
        });
    }

    #[test]
    fn activations_match_their_definitions() {
        on_every_target(|| {
            for activation in ACTIVATIONS {
                assert_accurate(
                    &format!("{activation:?}"),
                    |src, dst| apply(activation, src, dst),
                    |x| activate(activation, x),
                    5e-8,
                );
            }
        });
    }

    #[test]
    fn binary_functions_handle_every_length_and_nan() {
        type Case = (fn(&[f32], &[f32], &mut [f32]), fn(f32, f32) -> f32);
        let cases: [Case; 6] = [
            (add, |x, y| x + y),
            (sub, |x, y| x - y),
            (mul, |x, y| x * y),
            (div, |x, y| x / y),
            (max, |x, y| if x > y || x.is_nan() { x } else { y }),
            (min, |x, y| if x < y || x.is_nan() { x } else { y }),
        ];
        let values = [1.5, f32::NAN, -2.0, f32::INFINITY, 0.0, f32::NEG_INFINITY];
        on_every_target(|| {
            for (function, exact) in cases {
                for len in 0..40 {
                    let a: Vec<_> = (0..len).map(|i| values[i % 6]).collect();
                    let b: Vec<_> = (0..len).map(|i| values[i / 6 % 6]).collect();
                    let mut out = vec![7.0; len];
                    function(&a, &b, &mut out);
                    for i in 0..len {
                        let want = exact(a[i], b[i]);
                        assert!(out[i] == want || (out[i].is_nan() && want.is_nan()));
                    }
                }
            }
        });
    }
}
