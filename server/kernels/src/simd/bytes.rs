//! Instructions that add four products of bytes to each sum: x86's VNNI, and Arm's dot product.

use super::integer::SPAN;

/// What is added to an `i8` to give a left operand. VNNI's is unsigned.
pub(crate) const BIAS: i32 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

/// Two rows of a panel: the pair of weights of each column in turn.
pub(crate) type Step = [i8; 2 * SPAN];

/// Holding a value proves that the machine has the instructions.
pub(crate) trait ByteIsa: Copy {
    /// One `i32` for each column of a panel.
    type Sums: Copy;
    /// Four weights for each column.
    type Quads: Copy;

    /// Runs `body`, compiled for these instructions.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn zeros(self) -> Self::Sums;

    fn quads(self, first: &Step, second: &Step) -> Self::Quads;

    /// Sums wrap.
    fn add(self, sums: Self::Sums, left: [u8; 4], right: Self::Quads) -> Self::Sums;

    fn in_order(self, sums: Self::Sums) -> [i32; SPAN];
}

/// Evaluates an expression with the machine's [`ByteIsa`], without enabling its instructions.
/// `None` if it has none.
macro_rules! with_byte_isa {
    (|$isa:ident| $body:expr) => {{
        #[cfg(target_arch = "x86_64")]
        let result = {
            use $crate::simd::bytes::x86::*;
            let result = None.or_else(|| Vnni::<AVX>::new().map(|$isa| $body));
            let result = result.or_else(|| Vnni::<AVX512>::new().map(|$isa| $body));
            #[cfg(test)]
            let result = result.or_else(|| Vnni::<EMULATED>::new().map(|$isa| $body));
            result
        };
        #[cfg(target_arch = "aarch64")]
        let result = $crate::simd::bytes::arm::Dot::new().map(|$isa| $body);
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let result = None;
        result
    }};
}
pub(crate) use with_byte_isa;

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{ByteIsa, SPAN, Step};
    use crate::simd::Target;

    /// The instruction has two encodings, and most processors know only one.
    pub(crate) const AVX: u8 = 0;
    pub(crate) const AVX512: u8 = 1;
    /// AVX2 with plain Rust for that one instruction, to test the rest on any machine.
    #[cfg(test)]
    pub(crate) const EMULATED: u8 = 2;

    #[derive(Clone, Copy)]
    pub(crate) struct Vnni<const FORM: u8>(());

    impl<const FORM: u8> Vnni<FORM> {
        #[inline]
        pub(crate) fn new() -> Option<Self> {
            let present = match (FORM, Target::current()) {
                (AVX, Target::Avx2(_) | Target::Avx512(_)) => is_x86_feature_detected!("avxvnni"),
                (AVX512, Target::Avx512(_)) => is_x86_feature_detected!("avx512vnni"),
                #[cfg(test)]
                (EMULATED, Target::Wide(_)) => is_x86_feature_detected!("avx2"),
                _ => false,
            };
            present.then_some(Self(()))
        }
    }

    impl<const FORM: u8> ByteIsa for Vnni<FORM> {
        type Sums = [__m256i; 2];
        type Quads = [__m256i; 2];

        #[inline(always)]
        fn enter<R>(self, body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "avx2,avxvnni")]
            fn avx<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            #[target_feature(enable = "avx512vl,avx512vnni")]
            fn avx512<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            // SAFETY: `new` has checked for VNNI, and its target for the rest.
            unsafe {
                match FORM {
                    AVX => avx(body),
                    AVX512 => avx512(body),
                    _ => body(),
                }
            }
        }

        #[inline(always)]
        fn zeros(self) -> Self::Sums {
            cast([0; SPAN])
        }

        #[inline(always)]
        fn quads(self, first: &Step, second: &Step) -> Self::Quads {
            let (a, b) = (cast(*first), cast(*second));
            // SAFETY: `self` proves AVX2.
            unsafe { [_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)] }
        }

        #[inline(always)]
        fn add(self, mut sums: Self::Sums, left: [u8; 4], right: Self::Quads) -> Self::Sums {
            // SAFETY: `self` proves AVX2, and this form of the instruction.
            unsafe {
                let left = _mm256_set1_epi32(i32::from_le_bytes(left));
                for v in 0..2 {
                    sums[v] = match FORM {
                        AVX => _mm256_dpbusd_avx_epi32(sums[v], left, right[v]),
                        #[cfg(test)]
                        EMULATED => cast(emulated(cast(sums[v]), cast(left), cast(right[v]))),
                        _ => _mm256_dpbusd_epi32(sums[v], left, right[v]),
                    };
                }
            }
            sums
        }

        #[inline(always)]
        fn in_order(self, [low, high]: Self::Sums) -> [i32; SPAN] {
            let ([a, c], [b, d]): ([[i32; 4]; 2], [[i32; 4]; 2]) = (cast(low), cast(high));
            cast([a, b, c, d])
        }
    }

    #[cfg(test)]
    fn emulated(mut sums: [i32; 8], left: [u8; 32], right: [i8; 32]) -> [i32; 8] {
        for at in 0..32 {
            sums[at / 4] = sums[at / 4].wrapping_add(i32::from(left[at]) * i32::from(right[at]));
        }
        sums
    }
}

#[cfg(target_arch = "aarch64")]
pub(crate) mod arm {
    use std::arch::aarch64::*;
    use std::arch::{asm, is_aarch64_feature_detected};
    use std::mem::transmute;

    use super::{ByteIsa, SPAN, Step};
    use crate::simd::Target;

    #[derive(Clone, Copy)]
    pub(crate) struct Dot(());

    impl Dot {
        #[inline]
        pub(crate) fn new() -> Option<Self> {
            let neon = matches!(Target::current(), Target::Neon(_));
            (neon && is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
        }
    }

    /// The intrinsic is not in stable Rust.
    #[inline]
    #[target_feature(enable = "neon,dotprod")]
    fn sdot(mut sums: int32x4_t, left: uint32x4_t, right: int16x8_t) -> int32x4_t {
        // SAFETY: the instruction is enabled, and touches only these registers.
        unsafe {
            asm!(
                "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) sums,
                in(vreg) left,
                in(vreg) right,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }

    impl ByteIsa for Dot {
        type Sums = [int32x4_t; 4];
        type Quads = [int16x8_t; 4];

        #[inline(always)]
        fn enter<R>(self, body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "neon,dotprod")]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            // SAFETY: `new` has checked for both.
            unsafe { enabled(body) }
        }

        #[inline(always)]
        fn zeros(self) -> Self::Sums {
            // SAFETY: `self` proves NEON.
            [unsafe { vdupq_n_s32(0) }; 4]
        }

        #[inline(always)]
        fn quads(self, first: &Step, second: &Step) -> Self::Quads {
            // SAFETY: `self` proves NEON, and any bits are a register.
            unsafe {
                let [[a, b], [c, d]] =
                    transmute::<[Step; 2], [[int16x8_t; 2]; 2]>([*first, *second]);
                [
                    vzip1q_s16(a, c),
                    vzip2q_s16(a, c),
                    vzip1q_s16(b, d),
                    vzip2q_s16(b, d),
                ]
            }
        }

        #[inline(always)]
        fn add(self, mut sums: Self::Sums, left: [u8; 4], right: Self::Quads) -> Self::Sums {
            // SAFETY: `self` proves both.
            unsafe {
                let left = vdupq_n_u32(u32::from_le_bytes(left));
                for v in 0..4 {
                    sums[v] = sdot(sums[v], left, right[v]);
                }
            }
            sums
        }

        #[inline(always)]
        fn in_order(self, sums: Self::Sums) -> [i32; SPAN] {
            // SAFETY: both are sixteen `i32`.
            unsafe { transmute(sums) }
        }
    }
}
