//! Transcendental functions on vectors, accurate to about 1e-6 relative, plus 1e-8 for GELU.
//!
//! The polynomials interpolate at Chebyshev nodes unless they say otherwise, and are listed from the
//! constant term up. Every function propagates NaN.

#![allow(clippy::excessive_precision)]

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, SQRT_2};

use crate::simd::{Isa, Vector};

/// Adding this rounds a small value to an integer, and leaves that integer in the low bits.
const ROUND: f32 = (3 << 22) as f32;

/// `ln 2` in two parts. The first has few bits, so its product with an exponent is exact.
const LN_2_HIGH: f32 = 0.693_359_375;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// Past this many deviations, the normal distribution's tail vanishes beside 1.
const TAIL_END: f32 = 6.0;

impl<S: Isa, const N: usize> Vector<S, N> {
    #[inline(always)]
    fn polynomial<const TERMS: usize>(self, coefficients: [f32; TERMS]) -> Self {
        let mut value = self.splat(coefficients[TERMS - 1]);
        for index in (0..TERMS - 1).rev() {
            value = value.mul_add(self, self.splat(coefficients[index]));
        }
        value
    }

    /// `2^n`, where `self` is `n + ROUND` and `n` is the exponent of a normal number, or 128.
    #[inline(always)]
    fn power_of_two(self) -> Self {
        self.shift_left(23).add_bits(1f32.to_bits())
    }

    /// `m` and `n + ROUND`, such that `e^self = m * 2^n`.
    #[inline(always)]
    fn exp_parts(self) -> (Self, Self) {
        let rounded = self.mul_add(self.splat(LOG2_E), self.splat(ROUND));
        let n = rounded - ROUND;
        let rest = n.mul_add(self.splat(-LN_2_HIGH), self);
        let rest = n.mul_add(self.splat(-LN_2_LOW), rest);
        let series = [
            1.0,
            1.0,
            0.5,
            1.66665768e-1,
            4.16665499e-2,
            8.36320388e-3,
            1.39267117e-3,
        ];
        (rest.polynomial(series), rounded)
    }

    #[inline(always)]
    pub(crate) fn exp(self) -> Self {
        let bounded = self.at_least(self.splat(-105.0)).at_most(self.splat(89.0));
        let (mantissa, rounded) = bounded.exp_parts();

        // Two factors reach subnormal numbers and infinity, which one exponent field cannot.
        let half = (rounded - ROUND).mul_add(self.splat(0.5), self.splat(ROUND));
        let other = rounded - (half - ROUND);
        mantissa * half.power_of_two() * other.power_of_two()
    }

    /// `e^self` for `self <= 0`, flushed to zero below 2e-35 so that subnormal numbers seldom slow down
    /// the arithmetic that follows.
    #[inline(always)]
    pub(crate) fn exp_of_nonpositive(self) -> Self {
        let floor = self.splat(-80.0);
        let (mantissa, rounded) = self.at_least(floor).exp_parts();
        // Taking off the value at the floor is cheaper than choosing zero there.
        let least = floor.exp_parts();
        mantissa.mul_add(rounded.power_of_two(), -(least.0 * least.1.power_of_two()))
    }

    /// `1 + e^self`, which is infinite from 2.4e38 on. Beside 1, no subnormal number counts.
    #[inline(always)]
    fn one_plus_exp(self) -> Self {
        let bounded = self.at_least(self.splat(-80.0)).at_most(self.splat(89.0));
        let (mantissa, rounded) = bounded.exp_parts();
        mantissa.mul_add(rounded.power_of_two(), self.splat(1.0))
    }

    #[inline(always)]
    pub(crate) fn ln(self) -> Self {
        const TWO_TO_23: f32 = (1 << 23) as f32;
        const LOW: u32 = FRAC_1_SQRT_2.to_bits();

        let (zero, infinity) = (self.splat(0.0), self.splat(f32::INFINITY));
        let subnormal = self.less(self.splat(f32::MIN_POSITIVE));
        let normal = subnormal.select(self * TWO_TO_23, self);
        let bias = subnormal.select(self.splat(TWO_TO_23 + 150.0), self.splat(TWO_TO_23 + 127.0));

        // normal = m * 2^n, with m between 1/sqrt(2) and sqrt(2).
        let shifted = normal.add_bits(1f32.to_bits() - LOW);
        let n = shifted.shift_right(23).or(self.splat(TWO_TO_23)) - bias;
        let m = shifted.and_bits((1 << 23) - 1).add_bits(LOW);

        // ln m = 2 atanh(s)
        let s = (m - 1.0) / (m + 1.0);
        let series = (s * s).polynomial([2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
        let value = n.mul_add(self.splat(LN_2), s * series);

        let value = self.less(infinity).select(value, self);
        let not_positive = self.equals(zero).select(-infinity, self.splat(f32::NAN));
        zero.less(self).select(value, not_positive)
    }

    /// `1 / (1 + e^-self)`
    #[inline(always)]
    pub(crate) fn sigmoid(self) -> Self {
        self.splat(1.0) / (-self).one_plus_exp()
    }

    #[inline(always)]
    pub(crate) fn silu(self) -> Self {
        self / (-self).one_plus_exp()
    }

    #[inline(always)]
    pub(crate) fn tanh(self) -> Self {
        let size = self.abs();
        let series = [
            1.0,
            -3.33333289e-1,
            1.33327697e-1,
            -5.38509096e-2,
            2.09971790e-2,
            -6.09671416e-3,
        ];
        let near = size * (size * size).polynomial(series);

        let (mantissa, rounded) = (size.at_most(self.splat(10.0)) * 2.0).exp_parts();
        let one = self.splat(1.0);
        let far = one - self.splat(2.0) / mantissa.mul_add(rounded.power_of_two(), one);

        let value = size.less(self.splat(0.625)).select(near, far);
        value.with_sign_of(self)
    }

    /// `-|self|`, but no further out than the tail's end.
    #[inline(always)]
    fn in_lower_tail(self) -> Self {
        self.or(self.splat(-0.0)).at_least(self.splat(-TAIL_END))
    }

    /// The binary logarithm of the chance that a standard normal variable exceeds `|self|`. This
    /// polynomial is a minimax fit, held to 1e-6 of the chance plus 1e-8 over `|self|`.
    #[inline(always)]
    pub(crate) fn log_tail(self) -> Self {
        self.in_lower_tail().polynomial([
            -1.0,
            1.15111406,
            -4.59128948e-1,
            5.27322139e-2,
            7.39124942e-3,
            3.76357735e-4,
            -9.17345268e-5,
            -2.04064895e-5,
            -1.31883739e-6,
        ])
    }

    /// `m` and `2^n`, whose product is `2^self`, a normal number.
    #[inline(always)]
    fn exp2_parts(self) -> (Self, Self) {
        let rounded = self + ROUND;
        let mantissa = (self - (rounded - ROUND)).polynomial([
            1.0,
            LN_2,
            2.40223489e-1,
            5.55038028e-2,
            9.66637866e-3,
            1.33816986e-3,
        ]);
        (mantissa, rounded.power_of_two())
    }

    /// The chance whose [`Self::log_tail`] is `self`. The chance at the tail's end is taken off, so
    /// that it is exactly zero from there on.
    #[inline(always)]
    fn tail(self) -> Self {
        let (mantissa, power) = self.exp2_parts();
        let end = self.splat(TAIL_END).log_tail().exp2_parts();
        mantissa.mul_add(power, -(end.0 * end.1))
    }

    #[inline(always)]
    pub(crate) fn erf(self) -> Self {
        let size = self.abs();
        let near = (size * size).polynomial([
            std::f32::consts::FRAC_2_SQRT_PI,
            -3.76126267e-1,
            1.12835947e-1,
            -2.68542120e-2,
            5.18908742e-3,
            -8.01686428e-4,
            7.87587505e-5,
        ]);
        let one = self.splat(1.0);
        let tail = (size * SQRT_2).log_tail().tail();
        let far = tail.mul_add(self.splat(-2.0), one);
        size.less(one).select(size * near, far).with_sign_of(self)
    }

    /// `max(x, 0) - |x| * tail`, given the [`Self::log_tail`] of `x`. Infinity stays as it is, and
    /// minus infinity gives NaN, as in PyTorch.
    #[inline(always)]
    pub(crate) fn gelu(self, log_tail: Self) -> Self {
        let factor = self.at_most(self.in_lower_tail());
        factor.mul_add(log_tail.tail(), self.at_least(self.splat(0.0)))
    }

    /// `x (1 + tanh u) / 2`, which is `x * sigmoid(2u)`, for `u = sqrt(2/pi) (x + 0.044715 x^3)`.
    #[inline(always)]
    pub(crate) fn gelu_tanh(self) -> Self {
        const SLOPE: f32 = -SQRT_2 * std::f32::consts::FRAC_2_SQRT_PI;
        let exponent = self * (self * self).polynomial([SLOPE, SLOPE * 0.044715]);
        self / exponent.one_plus_exp()
    }

    #[inline(always)]
    pub(crate) fn hard_swish(self) -> Self {
        let gate = (self + 3.0)
            .at_least(self.splat(0.0))
            .at_most(self.splat(6.0));
        self * (gate * (1.0 / 6.0))
    }
}
