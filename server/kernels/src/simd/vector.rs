//! Vectors of `f32` with ordinary operators.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Isa, MAX_LANES};

const SIGN: u32 = 1 << 31;

/// `N` registers that are operated on in step. More than one interleaves the dependency chains of a
/// long formula, which the processor cannot look far enough ahead to do itself.
#[derive(Clone, Copy)]
pub(crate) struct Vector<S: Isa, const N: usize = 1>(pub(super) S, pub(super) [S::f32s; N]);

#[derive(Clone, Copy)]
pub(crate) struct Mask<S: Isa, const N: usize>([S::m32s; N]);

/// An array of `N` values. Unlike `array::from_fn`, it is sure to be inlined.
macro_rules! each {
    (|$i:ident| $value:expr) => {{
        let $i = 0;
        let mut all = [$value; N];
        for $i in 1..N {
            all[$i] = $value;
        }
        all
    }};
}

impl<S: Isa, const N: usize> Mask<S, N> {
    #[inline(always)]
    pub(crate) fn select(self, yes: Vector<S, N>, no: Vector<S, N>) -> Vector<S, N> {
        Vector(
            yes.0,
            each!(|i| yes.0.select_f32s(self.0[i], yes.1[i], no.1[i])),
        )
    }
}

impl<S: Isa> Vector<S> {
    /// Writes as many lanes as fit.
    #[inline(always)]
    pub(crate) fn write(self, to: &mut [f32]) {
        if to.len() >= S::LANES {
            // SAFETY: the length was just checked.
            unsafe { self.store(to.as_mut_ptr()) }
        } else {
            self.0.partial_store_f32s(to, self.1[0]);
        }
    }

    /// Keeps `count` lanes, and sets the others to `fill`.
    #[inline(always)]
    pub(crate) fn first_lanes(self, count: usize, fill: f32) -> Self {
        const INDEX: [f32; MAX_LANES] = [
            0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.,
        ];
        if count >= S::LANES {
            return self;
        }
        let kept = self.0.read(&INDEX).less(self.splat(count as u8 as f32));
        kept.select(self, self.splat(fill))
    }

    #[inline(always)]
    pub(crate) fn sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1[0])
    }

    /// The largest lane. No lane may be NaN.
    #[inline(always)]
    pub(crate) fn largest(self) -> f32 {
        self.0.reduce_max_f32s(self.1[0])
    }
}

impl<S: Isa, const N: usize> Vector<S, N> {
    /// # Safety
    /// `from` is readable for `N` registers.
    #[inline(always)]
    pub(crate) unsafe fn load(isa: S, from: *const f32) -> Self {
        // SAFETY: the caller's contract; any bits are a valid register.
        unsafe {
            Self(
                isa,
                each!(|i| from.cast::<S::f32s>().add(i).read_unaligned()),
            )
        }
    }

    /// # Safety
    /// `to` is writable for `N` registers.
    #[inline(always)]
    pub(crate) unsafe fn store(self, to: *mut f32) {
        for i in 0..N {
            // SAFETY: the caller's contract.
            unsafe { to.cast::<S::f32s>().add(i).write_unaligned(self.1[i]) }
        }
    }

    #[inline(always)]
    pub(crate) fn add_registers(self) -> Vector<S> {
        let mut sum = self.1[0];
        for i in 1..N {
            sum = self.0.add_f32s(sum, self.1[i]);
        }
        Vector(self.0, [sum])
    }

    #[inline(always)]
    pub(crate) fn as_slice(&self) -> &[f32] {
        bytemuck::cast_slice(&self.1)
    }

    #[inline(always)]
    pub(crate) fn splat(self, value: f32) -> Self {
        Self(self.0, [self.0.splat_f32s(value); N])
    }

    /// `self * factor + addend`
    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, addend: Self) -> Self {
        if S::HAS_FMA {
            Self(
                self.0,
                each!(|i| self.0.mul_add_f32s(self.1[i], factor.1[i], addend.1[i])),
            )
        } else {
            self * factor + addend
        }
    }

    #[inline(always)]
    pub(crate) fn less(self, other: Self) -> Mask<S, N> {
        Mask(each!(|i| self.0.less_than_f32s(self.1[i], other.1[i])))
    }

    #[inline(always)]
    pub(crate) fn equals(self, other: Self) -> Mask<S, N> {
        Mask(each!(|i| self.0.equal_f32s(self.1[i], other.1[i])))
    }

    /// Keeps a NaN in `self`, and ignores one in `bound`.
    #[inline(always)]
    pub(crate) fn at_least(self, bound: Self) -> Self {
        if S::NAN_PICKS_SECOND {
            Self(self.0, each!(|i| self.0.max_f32s(bound.1[i], self.1[i])))
        } else {
            self.less(bound).select(bound, self)
        }
    }

    /// Keeps a NaN in `self`, and ignores one in `bound`.
    #[inline(always)]
    pub(crate) fn at_most(self, bound: Self) -> Self {
        if S::NAN_PICKS_SECOND {
            Self(self.0, each!(|i| self.0.min_f32s(bound.1[i], self.1[i])))
        } else {
            bound.less(self).select(bound, self)
        }
    }

    /// NaN if either is.
    #[inline(always)]
    pub(crate) fn max(self, other: Self) -> Self {
        other.equals(other).select(self.at_least(other), other)
    }

    /// NaN if either is.
    #[inline(always)]
    pub(crate) fn min(self, other: Self) -> Self {
        other.equals(other).select(self.at_most(other), other)
    }

    #[inline(always)]
    pub(crate) fn sqrt(self) -> Self {
        Self(self.0, each!(|i| self.0.sqrt_f32s(self.1[i])))
    }

    #[inline(always)]
    pub(crate) fn abs(self) -> Self {
        self.and_bits(!SIGN)
    }

    /// `self`, which must not be negative, with the sign of `other`.
    #[inline(always)]
    pub(crate) fn with_sign_of(self, other: Self) -> Self {
        self.or(other.and_bits(SIGN))
    }

    #[inline(always)]
    pub(crate) fn or(self, other: Self) -> Self {
        let isa = self.0;
        Self(
            isa,
            each!(|i| isa.transmute_f32s_u32s(isa.or_u32s(self.bits(i), other.bits(i)))),
        )
    }

    #[inline(always)]
    fn bits(self, index: usize) -> S::u32s {
        self.0.transmute_u32s_f32s(self.1[index])
    }
}

macro_rules! bitwise {
    ($($method:ident => $native:ident,)*) => {
        impl<S: Isa, const N: usize> Vector<S, N> {$(
            #[inline(always)]
            pub(crate) fn $method(self, operand: u32) -> Self {
                let (isa, operand) = (self.0, self.0.splat_u32s(operand));
                Self(isa, each!(|i| isa.transmute_f32s_u32s(isa.$native(self.bits(i), operand))))
            }
        )*}
    };
}

bitwise! {
    and_bits => and_u32s,
    add_bits => add_u32s,
    shift_left => wrapping_dyn_shl_u32s,
    shift_right => wrapping_dyn_shr_u32s,
}

macro_rules! operator {
    ($trait:ident, $method:ident, $native:ident) => {
        impl<S: Isa, const N: usize> $trait for Vector<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, each!(|i| self.0.$native(self.1[i], other.1[i])))
            }
        }

        impl<S: Isa, const N: usize> $trait<f32> for Vector<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.splat(other))
            }
        }
    };
}

operator!(Add, add, add_f32s);
operator!(Sub, sub, sub_f32s);
operator!(Mul, mul, mul_f32s);
operator!(Div, div, div_f32s);

impl<S: Isa, const N: usize> Neg for Vector<S, N> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(self.0, each!(|i| self.0.neg_f32s(self.1[i])))
    }
}
