//! The integer and half-precision instructions that quantized kernels use.
//!
//! They work on 256 bits everywhere: as AVX2 on x86-64, AVX-512 machines included, and as plain Rust
//! elsewhere. Products are taken of 16-bit words, since AVX2's product of bytes saturates.

use std::array::from_fn;

use bytemuck::{Pod, cast};
use pulp::Scalar256b;

use super::{Isa, Vector};

/// Words in a register, and floats or sums in two.
pub(crate) const SPAN: usize = 16;

/// An instruction set of eight lanes. Get one from [`dispatch_integers!`].
pub(crate) trait IntegerIsa: Isa {
    /// Sixteen `i16`.
    type Words: Pod;
    /// Eight `i32`.
    type Sums: Pod;

    /// Runs `body`, compiled for these instructions.
    fn enter_integers<R>(self, body: impl FnOnce() -> R) -> R;

    fn widen(self, bytes: [i8; SPAN]) -> Self::Words;

    /// The low nibbles and the high nibbles, as signed numbers.
    fn widen_nibbles(self, bytes: [i8; SPAN]) -> [Self::Words; 2];

    /// Repeats a pair of words.
    fn repeat(self, pair: [i16; 2]) -> Self::Words;

    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;

    fn subtract(self, a: Self::Words, b: Self::Words) -> Self::Words;

    /// Pairs each word of `a` with its word of `b`, in an order that [`Self::in_order`] undoes.
    fn interleave(self, a: Self::Words, b: Self::Words) -> [Self::Words; 2];

    fn in_order(self, sums: [Self::Sums; 2]) -> [Self::Sums; 2];

    /// `a[2i] * b[2i] + a[2i + 1] * b[2i + 1]`
    fn dot(self, a: Self::Words, b: Self::Words) -> Self::Sums;

    fn add_sums(self, a: Self::Sums, b: Self::Sums) -> Self::Sums;

    fn subtract_sums(self, a: Self::Sums, b: Self::Sums) -> Self::Sums;

    fn to_floats(self, sums: Self::Sums) -> Vector<Self>;

    fn widen_f16(self, bits: [u16; 8]) -> Vector<Self>;

    fn widen_bf16(self, bits: [u16; 8]) -> Vector<Self>;

    /// Rounds to even, NaN to 0, adds `zero` modulo 256, and clamps. Each lane must fit an `i32`.
    fn round(self, steps: [Vector<Self>; 2], zero: i8, range: [i8; 2]) -> [i8; SPAN];
}

/// Evaluates an expression with the current [`IntegerIsa`], compiled for its instructions.
macro_rules! dispatch_integers {
    (|$isa:ident| $body:expr) => {
        match $crate::simd::integer::avx2() {
            #[cfg(target_arch = "x86_64")]
            Some($isa) => $crate::simd::integer::dispatch_integers!(@ $isa, $body),
            _ => {
                let $isa = pulp::Scalar256b;
                $crate::simd::integer::dispatch_integers!(@ $isa, $body)
            }
        }
    };
    (@ $isa:ident, $body:expr) => {
        $crate::simd::integer::IntegerIsa::enter_integers(
            $isa,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use dispatch_integers;

#[cfg(not(target_arch = "x86_64"))]
#[inline]
pub(crate) fn avx2() -> Option<()> {
    None
}

/// AVX2, if the machine has F16C too.
#[cfg(target_arch = "x86_64")]
#[inline]
pub(crate) fn avx2() -> Option<pulp::x86::V3> {
    let isa = match super::Target::current() {
        super::Target::Avx512(isa) => *isa,
        super::Target::Avx2(isa) => isa,
        _ => return None,
    };
    is_x86_feature_detected!("f16c").then_some(isa)
}

impl IntegerIsa for Scalar256b {
    type Words = [i16; SPAN];
    type Sums = [i32; 8];

    #[inline]
    fn enter_integers<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn widen(self, bytes: [i8; SPAN]) -> Self::Words {
        bytes.map(i16::from)
    }

    #[inline(always)]
    fn widen_nibbles(self, bytes: [i8; SPAN]) -> [Self::Words; 2] {
        let (low, high) = (bytes.map(|x| x << 4 >> 4), bytes.map(|x| x >> 4));
        [self.widen(low), self.widen(high)]
    }

    #[inline(always)]
    fn repeat(self, pair: [i16; 2]) -> Self::Words {
        cast([pair; 8])
    }

    #[inline(always)]
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|i| a[i].wrapping_add(b[i]))
    }

    #[inline(always)]
    fn subtract(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|i| a[i].wrapping_sub(b[i]))
    }

    #[inline(always)]
    fn interleave(self, a: Self::Words, b: Self::Words) -> [Self::Words; 2] {
        cast::<[_; SPAN], _>(from_fn(|i| [a[i], b[i]]))
    }

    #[inline(always)]
    fn in_order(self, sums: [Self::Sums; 2]) -> [Self::Sums; 2] {
        sums
    }

    #[inline(always)]
    fn dot(self, a: Self::Words, b: Self::Words) -> Self::Sums {
        let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
        from_fn(|i| product(2 * i).wrapping_add(product(2 * i + 1)))
    }

    #[inline(always)]
    fn add_sums(self, a: Self::Sums, b: Self::Sums) -> Self::Sums {
        from_fn(|i| a[i].wrapping_add(b[i]))
    }

    #[inline(always)]
    fn subtract_sums(self, a: Self::Sums, b: Self::Sums) -> Self::Sums {
        from_fn(|i| a[i].wrapping_sub(b[i]))
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Sums) -> Vector<Self> {
        self.read(&sums.map(|sum| sum as f32))
    }

    #[inline(always)]
    fn widen_f16(self, bits: [u16; 8]) -> Vector<Self> {
        self.read(&bits.map(|bits| half::f16::from_bits(bits).to_f32()))
    }

    #[inline(always)]
    fn widen_bf16(self, bits: [u16; 8]) -> Vector<Self> {
        self.read(&bits.map(|bits| f32::from_bits(u32::from(bits) << 16)))
    }

    #[inline(always)]
    fn round(self, steps: [Vector<Self>; 2], zero: i8, [least, greatest]: [i8; 2]) -> [i8; SPAN] {
        let steps: [f32; SPAN] = cast([steps[0].1, steps[1].1]);
        let byte = |x: f32| (x.round_ties_even() as i32 as i8).wrapping_add(zero);
        steps.map(|x| byte(x).max(least).min(greatest))
    }
}

#[cfg(target_arch = "x86_64")]
impl IntegerIsa for pulp::x86::V3 {
    type Words = pulp::i16x16;
    type Sums = pulp::i32x8;

    #[inline(always)]
    fn enter_integers<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves all but F16C, which `avx2` has checked.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn widen(self, bytes: [i8; SPAN]) -> Self::Words {
        cast(self.avx2._mm256_cvtepi8_epi16(cast(bytes)))
    }

    #[inline(always)]
    fn widen_nibbles(self, bytes: [i8; SPAN]) -> [Self::Words; 2] {
        let (x, words) = (self.avx2, cast(self.widen(bytes)));
        let low = x._mm256_srai_epi16::<12>(x._mm256_slli_epi16::<12>(words));
        [cast(low), cast(x._mm256_srai_epi16::<4>(words))]
    }

    #[inline(always)]
    fn repeat(self, pair: [i16; 2]) -> Self::Words {
        cast(self.avx._mm256_set1_epi32(cast(pair)))
    }

    #[inline(always)]
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words {
        cast(self.avx2._mm256_add_epi16(cast(a), cast(b)))
    }

    #[inline(always)]
    fn subtract(self, a: Self::Words, b: Self::Words) -> Self::Words {
        cast(self.avx2._mm256_sub_epi16(cast(a), cast(b)))
    }

    #[inline(always)]
    fn interleave(self, a: Self::Words, b: Self::Words) -> [Self::Words; 2] {
        [
            cast(self.avx2._mm256_unpacklo_epi16(cast(a), cast(b))),
            cast(self.avx2._mm256_unpackhi_epi16(cast(a), cast(b))),
        ]
    }

    #[inline(always)]
    fn in_order(self, [a, b]: [Self::Sums; 2]) -> [Self::Sums; 2] {
        let (x, a, b) = (self.avx2, cast(a), cast(b));
        [
            cast(x._mm256_permute2x128_si256::<0x20>(a, b)),
            cast(x._mm256_permute2x128_si256::<0x31>(a, b)),
        ]
    }

    #[inline(always)]
    fn dot(self, a: Self::Words, b: Self::Words) -> Self::Sums {
        cast(self.avx2._mm256_madd_epi16(cast(a), cast(b)))
    }

    #[inline(always)]
    fn add_sums(self, a: Self::Sums, b: Self::Sums) -> Self::Sums {
        cast(self.avx2._mm256_add_epi32(cast(a), cast(b)))
    }

    #[inline(always)]
    fn subtract_sums(self, a: Self::Sums, b: Self::Sums) -> Self::Sums {
        cast(self.avx2._mm256_sub_epi32(cast(a), cast(b)))
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Sums) -> Vector<Self> {
        Vector(self, [cast(self.avx._mm256_cvtepi32_ps(cast(sums)))])
    }

    #[inline(always)]
    fn widen_f16(self, bits: [u16; 8]) -> Vector<Self> {
        // SAFETY: `avx2` has checked for F16C.
        let floats = unsafe { std::arch::x86_64::_mm256_cvtph_ps(cast(bits)) };
        Vector(self, [cast(floats)])
    }

    #[inline(always)]
    fn widen_bf16(self, bits: [u16; 8]) -> Vector<Self> {
        let low = self.avx2._mm256_cvtepu16_epi32(cast(bits));
        Vector(self, [cast(self.avx2._mm256_slli_epi32::<16>(low))])
    }

    #[inline(always)]
    fn round(self, steps: [Vector<Self>; 2], zero: i8, [least, greatest]: [i8; 2]) -> [i8; SPAN] {
        // NaN converts to `i32::MIN`, whose low byte is 0.
        const LOW_BYTES: i32 = i32::from_le_bytes([0, 4, 8, 12]);
        let (avx, avx2, sse) = (self.avx, self.avx2, self.sse2);
        let first = avx._mm256_cvtps_epi32(cast(steps[0].1));
        let second = avx._mm256_cvtps_epi32(cast(steps[1].1));
        let both = avx2._mm256_or_si256(
            avx2._mm256_shuffle_epi8(first, cast([[LOW_BYTES, -1, -1, -1]; 2])),
            avx2._mm256_shuffle_epi8(second, cast([[-1, LOW_BYTES, -1, -1]; 2])),
        );
        let bytes = sse._mm_unpacklo_epi32(
            avx._mm256_castsi256_si128(both),
            avx2._mm256_extracti128_si256::<1>(both),
        );
        let bytes = sse._mm_add_epi8(bytes, sse._mm_set1_epi8(zero));
        let bytes = self.sse4_1._mm_max_epi8(bytes, sse._mm_set1_epi8(least));
        cast(self.sse4_1._mm_min_epi8(bytes, sse._mm_set1_epi8(greatest)))
    }
}
