//! The inner loops of the 4-bit product, by AVX2's product of bytes.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::cast;

use super::{BLOCK, BLOCK_SIZE, Block, Line, PANEL, Product, Sums, Tile};

#[target_feature(enable = "avx2")]
pub(super) fn arrange(bytes: &[[i8; BLOCK]], blocks: &mut [Block]) {
    const EVEN_THEN_ODD: [i8; 16] = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];

    for (&bytes, block) in bytes.iter().zip(blocks) {
        let bytes: __m256i = cast(bytes);
        block.quads = cast(_mm256_shuffle_epi8(bytes, cast([EVEN_THEN_ODD; 2])));
        let unsigned = _mm256_xor_si256(bytes, _mm256_set1_epi8(i8::MIN));
        let sums: [i64; 4] = cast(_mm256_sad_epu8(unsigned, _mm256_setzero_si256()));
        block.offsets = [-4 * (sums.iter().sum::<i64>() - 128 * BLOCK as i64) as i16; 2];
    }
}

/// # Safety
/// As for [`Product::run`].
#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn sweep(product: &Product, rows: Range<usize>, panels: Range<usize>) {
    let sum = |tile: &Tile, sums: &mut Sums| match tile.rows.len() {
        len if len == tile.pitch => sum::<1>(tile, sums),
        len if len == 2 * tile.pitch => sum::<2>(tile, sums),
        len if len == 3 * tile.pitch => sum::<3>(tile, sums),
        _ => sum::<4>(tile, sums),
    };
    // SAFETY: the caller's contract.
    unsafe { product.sweep(rows, panels, sum) }
}

#[target_feature(enable = "avx2,fma")]
#[inline(never)]
fn sum<const HEIGHT: usize>(tile: &Tile, out: &mut Sums) {
    assert_eq!(tile.rows.len(), HEIGHT * tile.pitch);
    let (nibbles, ones) = (_mm256_set1_epi8(15), _mm256_set1_epi16(1));
    let (mut ahead, pace) = tile.ahead;
    let Range { start: mut b, end } = tile.panel.as_ptr_range();
    let mut a = tile.rows[2..].as_ptr().cast::<i32>();
    out[..HEIGHT].fill(Line::default());

    // SAFETY: the panel is whole groups, and each row has as many blocks as the panel. A prefetch
    // never faults.
    unsafe {
        while b < end {
            let scales = b;
            b = b.add(PANEL * tile.scale_size);
            for _ in 0..tile.group_blocks {
                let fetch =
                    |line: usize| _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(64 * line).cast());
                fetch(0);
                if pace > 64 {
                    (1..5).for_each(fetch);
                }
                ahead = ahead.wrapping_add(pace);

                let word = |row: usize, at: usize| _mm256_set1_epi32(*a.add(row * tile.pitch + at));
                let mut sums = [[ones; 2]; HEIGHT];
                for r in 0..HEIGHT {
                    sums[r] = [word(r, 8); 2];
                }
                // The compiler would leave a loop of this size rolled, with its sums in memory.
                macro_rules! unrolled {
                    ($($quad:literal)*) => {$(
                        let mut weights = [ones; 2];
                        for v in 0..2 {
                            let packed = _mm256_loadu_si256(b.add($quad / 2 * 64 + 32 * v).cast());
                            let shifted = _mm256_srli_epi16::<{ $quad % 2 * 4 }>(packed);
                            weights[v] = _mm256_and_si256(shifted, nibbles);
                        }
                        for r in 0..HEIGHT {
                            let quad = word(r, $quad);
                            for v in 0..2 {
                                let products = _mm256_maddubs_epi16(weights[v], quad);
                                sums[r][v] = settled(_mm256_add_epi16(sums[r][v], products));
                            }
                        }
                    )*};
                }
                unrolled!(0 1 2 3 4 5 6 7);

                for v in 0..2 {
                    let scale = match tile.scale_size {
                        2 => {
                            let short = _mm_loadu_si128(scales.add(16 * v).cast());
                            cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(short)))
                        }
                        _ => _mm256_loadu_ps(scales.add(32 * v).cast()),
                    };
                    for r in 0..HEIGHT {
                        let exact = _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[r][v], ones));
                        // Volatile, since the totals must not take registers from the sums.
                        let total = out[r].0.as_mut_ptr().cast::<__m256>().add(v);
                        total.write_volatile(_mm256_fmadd_ps(exact, scale, total.read_volatile()));
                    }
                }
                a = a.add(size_of::<Block>() / size_of::<i32>());
                b = b.add(BLOCK_SIZE);
            }
        }
    }
}

/// Keeps the compiler from reordering the sums, for which it would run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn settled(mut sums: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}
