//! The integer product's tile on a processor that multiplies bytes, four to a sum.
//!
//! It reads the same panels as the tile of words, two steps at a time, and gives the same sums.
//! Its rows keep their zero point, which the totals of the columns take out again.

use super::panels::{Format, Shape};
use super::product::{COLUMNS, with_height};
use crate::simd::bytes::{ByteIsa, Step, with_byte_isa};
use crate::simd::integer::SPAN;
use crate::simd::prefetch;

/// The most products whose sum fits an `i32`: each is at most `255 * 128`.
const MAX_DEPTH: usize = 1 << 16;

pub(super) fn is_available() -> bool {
    with_byte_isa!(|_isa| ()).is_some()
}

pub(super) fn suits(shape: &Shape) -> bool {
    (shape.format, shape.groups) == (Format::Int8, 1)
        && (1..=MAX_DEPTH).contains(&shape.group_len)
        && is_available()
}

/// Multiplies a few `rows`, `pitch` apart, by neighbouring `panels` of `steps` each. It leaves the
/// sums in rows of [`COLUMNS`], and meanwhile fetches `pace` bytes a step from `ahead` on.
pub(super) fn multiply(
    (rows, pitch): (&[u8], usize),
    (panels, steps): (&[Step], usize),
    (ahead, pace): (*const u8, usize),
    out: &mut [i32],
) {
    let tile = Tile {
        rows,
        pitch,
        panels,
        steps,
        ahead,
        pace,
    };
    with_byte_isa!(
        |isa| with_height!(rows.len() / pitch, HEIGHT => tile.run::<_, HEIGHT>(isa, out))
    )
    .expect("the shape suits this machine");
}

struct Tile<'a> {
    rows: &'a [u8],
    pitch: usize,
    panels: &'a [Step],
    steps: usize,
    ahead: *const u8,
    pace: usize,
}

impl Tile<'_> {
    #[inline(always)]
    fn run<S: ByteIsa, const HEIGHT: usize>(&self, isa: S, out: &mut [i32]) {
        assert!(self.rows.len() >= HEIGHT * self.pitch && self.pitch >= 4 * self.steps.div_ceil(2));
        isa.enter(
            #[inline(always)]
            || {
                let mut ahead = self.ahead;
                for (index, panel) in self.panels.chunks_exact(self.steps).enumerate() {
                    let (pairs, odd) = panel.as_chunks::<2>();
                    let mut sums = [isa.zeros(); HEIGHT];
                    for (at, [first, second]) in pairs.iter().enumerate() {
                        prefetch(ahead.cast());
                        ahead = ahead.wrapping_add(2 * self.pace);
                        // SAFETY: the rows were checked to have four bytes for each pair of steps.
                        unsafe { self.add(isa, &mut sums, at, isa.quads(first, second)) };
                    }
                    if let [last] = odd {
                        let quads = isa.quads(last, &[0; 2 * SPAN]);
                        // SAFETY: as above.
                        unsafe { self.add(isa, &mut sums, pairs.len(), quads) };
                    }
                    for r in 0..HEIGHT {
                        let out = &mut out[r * COLUMNS + index * SPAN..][..SPAN];
                        out.copy_from_slice(&isa.in_order(sums[r]));
                    }
                }
            },
        );
    }

    /// # Safety
    /// There are `HEIGHT` rows, and each has four bytes from `4 * at` on.
    #[inline(always)]
    unsafe fn add<S: ByteIsa, const HEIGHT: usize>(
        &self,
        isa: S,
        sums: &mut [S::Sums; HEIGHT],
        at: usize,
        quads: S::Quads,
    ) {
        for r in 0..HEIGHT {
            // SAFETY: the caller's contract.
            let left = unsafe { *self.rows.as_ptr().add(r * self.pitch + 4 * at).cast() };
            sums[r] = isa.add(sums[r], left, quads);
        }
    }
}
