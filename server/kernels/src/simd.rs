//! The choice of instruction set, and a vector type with operators over it.
//!
//! Code that touches a [`Vector`] must be inlined into a [`dispatch!`] or an [`Isa::enter`], since
//! only there is the instruction set enabled. Mark such functions and closures `#[inline(always)]`.

use std::ops::{Add, Div, Mul, Neg, Sub};
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Generic(pulp::Scalar128b),
    /// The lanes and tiles of AVX-512 in plain Rust, to test them on any machine.
    #[cfg(test)]
    Wide(pulp::Scalar512b),
}

impl Target {
    /// What this machine can run, best first.
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Self::Neon),
            Some(Self::Generic(pulp::Scalar128b)),
        ]
        .into_iter()
        .flatten()
    }

    /// Constant for the life of the process, which packed layouts rely on.
    #[inline]
    pub(crate) fn current() -> Self {
        static BEST: LazyLock<Target> =
            LazyLock::new(|| Target::available().next().expect("generic is available"));

        #[cfg(test)]
        if let Some(target) = crate::testing::forced_target() {
            return target;
        }
        *BEST
    }
}

/// The instruction set that kernels use on this machine: `avx512`, `avx2`, `neon` or `generic`.
pub fn instruction_set() -> &'static str {
    with_isa!(|isa| isa.name())
}

/// Evaluates an expression with the current [`Isa`], without enabling its instructions.
macro_rules! with_isa {
    (|$isa:ident| $body:expr) => {
        match $crate::simd::Target::current() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Target::Avx512($isa) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Target::Avx2($isa) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Target::Neon($isa) => $body,
            $crate::simd::Target::Generic($isa) => $body,
            #[cfg(test)]
            $crate::simd::Target::Wide($isa) => $body,
        }
    };
}
pub(crate) use with_isa;

/// Evaluates an expression with the current [`Isa`], compiled for its instructions.
macro_rules! dispatch {
    (|$isa:ident| $body:expr) => {
        $crate::simd::with_isa!(|$isa| $crate::simd::Isa::enter(
            $isa,
            #[inline(always)]
            || $body
        ))
    };
}
pub(crate) use dispatch;

pub(crate) const MAX_LANES: usize = 16;

pub(crate) fn lanes() -> usize {
    with_isa!(|isa| isa.lanes())
}

/// An instruction set. Holding a value proves that the machine has it.
pub(crate) trait Isa: pulp::Simd {
    const NAME: &'static str;
    const LANES: usize = Self::F32_LANES;
    /// Rows of the matrix product's register tile.
    const TILE_ROWS: usize;
    /// Vectors in a row of that tile: 2 or 4.
    const TILE_VECTORS: usize;
    const HAS_FMA: bool;
    /// Whether the native minimum and maximum return their second operand if either is NaN.
    const NAN_PICKS_SECOND: bool;

    fn name(self) -> &'static str {
        Self::NAME
    }

    #[inline(always)]
    fn lanes(self) -> usize {
        Self::LANES
    }

    fn tile(self) -> [usize; 2] {
        [Self::TILE_ROWS, Self::TILE_VECTORS * Self::LANES]
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        pulp::Simd::vectorize(self, body)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector<Self> {
        Vector(self, self.splat_f32s(value))
    }

    /// # Safety
    /// `from` is readable for one vector.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Vector<Self> {
        // SAFETY: the caller's contract; any bits are a valid vector.
        Vector(self, unsafe { from.cast::<Self::f32s>().read_unaligned() })
    }

    /// The first vector of `from`, with zeros past its end.
    #[inline(always)]
    fn read(self, from: &[f32]) -> Vector<Self> {
        if from.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            unsafe { self.load(from.as_ptr()) }
        } else {
            Vector(self, self.partial_load_f32s(from))
        }
    }

    /// The first vector of `from`, with `fill` past its end.
    #[inline(always)]
    fn read_or(self, from: &[f32], fill: f32) -> Vector<Self> {
        self.read(from).first_lanes(from.len(), fill)
    }
}

macro_rules! isa {
    ($type:ty, $name:literal, $rows:literal x $vectors:literal, fma: $fma:literal, x86: $x86:literal) => {
        impl Isa for $type {
            const NAME: &'static str = $name;
            const TILE_ROWS: usize = $rows;
            const TILE_VECTORS: usize = $vectors;
            const HAS_FMA: bool = $fma;
            const NAN_PICKS_SECOND: bool = $x86;
        }
    };
}

#[cfg(target_arch = "x86_64")]
isa!(pulp::x86::V4, "avx512", 8 x 2, fma: true, x86: true);
#[cfg(target_arch = "x86_64")]
isa!(pulp::x86::V3, "avx2", 6 x 2, fma: true, x86: true);
#[cfg(target_arch = "aarch64")]
isa!(pulp::aarch64::Neon, "neon", 6 x 4, fma: true, x86: false);
isa!(pulp::Scalar128b, "generic", 2 x 4, fma: false, x86: false);
#[cfg(test)]
isa!(pulp::Scalar512b, "wide", 8 x 2, fma: false, x86: false);

#[derive(Clone, Copy)]
pub(crate) struct Vector<S: Isa>(S, S::f32s);

#[derive(Clone, Copy)]
pub(crate) struct Mask<S: Isa>(S::m32s);

impl<S: Isa> Mask<S> {
    #[inline(always)]
    pub(crate) fn select(self, yes: Vector<S>, no: Vector<S>) -> Vector<S> {
        Vector(yes.0, yes.0.select_f32s(self.0, yes.1, no.1))
    }
}

impl<S: Isa> Vector<S> {
    #[inline(always)]
    pub(crate) fn splat(self, value: f32) -> Self {
        self.0.splat(value)
    }

    /// # Safety
    /// `to` is writable for one vector.
    #[inline(always)]
    pub(crate) unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's contract.
        unsafe { to.cast::<S::f32s>().write_unaligned(self.1) }
    }

    /// Writes as many lanes as fit.
    #[inline(always)]
    pub(crate) fn write(self, to: &mut [f32]) {
        if to.len() >= S::LANES {
            // SAFETY: the length was just checked.
            unsafe { self.store(to.as_mut_ptr()) }
        } else {
            self.0.partial_store_f32s(to, self.1);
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
        let kept = self.0.read(&INDEX).less(self.splat(count as f32));
        kept.select(self, self.splat(fill))
    }

    /// `self * factor + addend`
    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, addend: Self) -> Self {
        if S::HAS_FMA {
            Self(self.0, self.0.mul_add_f32s(self.1, factor.1, addend.1))
        } else {
            self * factor + addend
        }
    }

    #[inline(always)]
    pub(crate) fn less(self, other: Self) -> Mask<S> {
        Mask(self.0.less_than_f32s(self.1, other.1))
    }

    #[inline(always)]
    pub(crate) fn equals(self, other: Self) -> Mask<S> {
        Mask(self.0.equal_f32s(self.1, other.1))
    }

    /// Keeps a NaN in `self`, and ignores one in `bound`.
    #[inline(always)]
    pub(crate) fn at_least(self, bound: Self) -> Self {
        if S::NAN_PICKS_SECOND {
            Self(self.0, self.0.max_f32s(bound.1, self.1))
        } else {
            self.less(bound).select(bound, self)
        }
    }

    /// Keeps a NaN in `self`, and ignores one in `bound`.
    #[inline(always)]
    pub(crate) fn at_most(self, bound: Self) -> Self {
        if S::NAN_PICKS_SECOND {
            Self(self.0, self.0.min_f32s(bound.1, self.1))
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
        Self(self.0, self.0.sqrt_f32s(self.1))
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
    pub(crate) fn sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    /// The largest lane. No lane may be NaN.
    #[inline(always)]
    pub(crate) fn largest(self) -> f32 {
        self.0.reduce_max_f32s(self.1)
    }

    #[inline(always)]
    pub(crate) fn as_slice(&self) -> &[f32] {
        bytemuck::cast_slice(std::slice::from_ref(&self.1))
    }

    #[inline(always)]
    pub(crate) fn or(self, other: Self) -> Self {
        self.with_bits(self.0.or_u32s(self.bits(), other.bits()))
    }

    #[inline(always)]
    pub(crate) fn and_bits(self, bits: u32) -> Self {
        self.with_bits(self.0.and_u32s(self.bits(), self.0.splat_u32s(bits)))
    }

    /// Wrapping addition on the bits.
    #[inline(always)]
    pub(crate) fn add_bits(self, bits: u32) -> Self {
        self.with_bits(self.0.add_u32s(self.bits(), self.0.splat_u32s(bits)))
    }

    #[inline(always)]
    pub(crate) fn shift_left(self, count: u32) -> Self {
        let count = self.0.splat_u32s(count);
        self.with_bits(self.0.wrapping_dyn_shl_u32s(self.bits(), count))
    }

    #[inline(always)]
    pub(crate) fn shift_right(self, count: u32) -> Self {
        let count = self.0.splat_u32s(count);
        self.with_bits(self.0.wrapping_dyn_shr_u32s(self.bits(), count))
    }

    #[inline(always)]
    fn bits(self) -> S::u32s {
        self.0.transmute_u32s_f32s(self.1)
    }

    #[inline(always)]
    fn with_bits(self, bits: S::u32s) -> Self {
        Self(self.0, self.0.transmute_f32s_u32s(bits))
    }
}

const SIGN: u32 = 1 << 31;

macro_rules! operator {
    ($trait:ident, $method:ident, $native:ident) => {
        impl<S: Isa> $trait for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$native(self.1, other.1))
            }
        }

        impl<S: Isa> $trait<f32> for Vector<S> {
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

impl<S: Isa> Neg for Vector<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(self.0, self.0.neg_f32s(self.1))
    }
}

/// Calls `body` with each range of one vector in `0..len`; the last may be shorter.
#[inline(always)]
pub(crate) fn for_each_vector<S: Isa>(
    _: S,
    len: usize,
    mut body: impl FnMut(std::ops::Range<usize>),
) {
    for index in 0..len / S::LANES {
        body(index * S::LANES..index * S::LANES + S::LANES);
    }
    if !len.is_multiple_of(S::LANES) {
        body(len - len % S::LANES..len);
    }
}

/// Asks for a line to be brought into the second-level cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    // SAFETY: a prefetch never faults, and changes no register or memory.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
