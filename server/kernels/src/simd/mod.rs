//! The choice of instruction set, and the way into code compiled for it.
//!
//! Code that touches a [`Vector`] must be inlined into a [`dispatch!`] or an [`Isa::enter`], since
//! only there is the instruction set enabled. Mark such functions and closures `#[inline(always)]`.

pub(crate) mod bytes;
pub(crate) mod integer;
mod vector;

use std::sync::LazyLock;

pub(crate) use vector::Vector;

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

/// Independent registers that it takes to hide the latency of arithmetic.
pub(crate) const CHAINS: usize = 4;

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
        Vector(self, [self.splat_f32s(value)])
    }

    /// # Safety
    /// `from` is readable for one vector.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Vector<Self> {
        // SAFETY: the caller's contract.
        unsafe { Vector::load(self, from) }
    }

    /// The first vector of `from`, with zeros past its end.
    #[inline(always)]
    fn read(self, from: &[f32]) -> Vector<Self> {
        if from.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            unsafe { self.load(from.as_ptr()) }
        } else {
            Vector(self, [self.partial_load_f32s(from)])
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
isa!(pulp::Scalar256b, "generic", 2 x 2, fma: false, x86: false);
#[cfg(test)]
isa!(pulp::Scalar512b, "wide", 8 x 2, fma: false, x86: false);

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

/// Asks for a line that will soon be written, taking it from any other core that holds it.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: *const f32) {
    // SAFETY: a prefetch never faults, and changes no register or memory.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
