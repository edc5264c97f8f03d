//! Draws a token from logits, without sorting them.
//!
//! Weights are integers, so their sums are exact in any order. Each cut is found digit by digit.

use bytemuck::cast_slice_mut;

use crate::reduce::{Reduction, reduce_row};
use crate::simd::{Isa, dispatch, for_each_vector};

/// The weight of the likeliest token. One that is less likely by more than this is never drawn.
const UNIT: f32 = (1 << 30) as f32;

const DIGIT: u32 = 11;

#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// 0 takes the first of the likeliest.
    pub temperature: f32,
    /// Keeps this many of the likeliest, and their ties. 0 keeps all.
    pub top_k: usize,
    /// Then keeps the fewest that have this share of the weight, and their ties.
    pub top_p: f64,
    /// In `[0, 1)`. It picks among the kept tokens in their own order, each as wide as its weight.
    pub chance: f64,
}

impl Draw {
    pub fn scratch_len(tokens: usize) -> usize {
        3 * tokens
    }

    /// `None` if the logits have a NaN, or no finite peak.
    pub fn from(&self, logits: &[f32], scratch: &mut [f32]) -> Option<usize> {
        let peak = Some(reduce_row(Reduction::Max, logits)).filter(|peak| peak.is_finite())?;
        if self.temperature == 0.0 {
            let has_peak = |run: &[f32]| run.iter().fold(false, |found, &x| found | (x == peak));
            let start = 64 * logits.chunks(64).position(has_peak)?;
            return Some(start + logits[start..].iter().position(|&x| x == peak)?);
        }

        let (weights, rest) = scratch[..Self::scratch_len(logits.len())].split_at_mut(logits.len());
        let sharpness = self.temperature.recip().min(f32::MAX);
        dispatch!(|isa| for_each_vector(
            isa,
            logits.len(),
            #[inline(always)]
            |at| {
                let exponent =
                    (isa.read(&logits[at.clone()]) - peak) * sharpness.max(f32::MIN_POSITIVE);
                (exponent.exp_of_nonpositive() * UNIT).write(&mut weights[at]);
            }
        ));

        let entries: &mut [[u32; 2]] = cast_slice_mut(rest);
        let pairs = || {
            logits
                .iter()
                .zip(&*weights)
                .map(|(&x, &weight)| [rank(x), weight as u32])
        };
        let kept = |least: u32| {
            pairs().map(move |[rank, weight]| if rank >= least { weight.into() } else { 0 })
        };
        let mut cut = |least: u32, is_count: bool, wanted: u64| {
            let mut len = 0;
            for [rank, weight] in pairs() {
                entries[len] = [rank, if is_count { 1 } else { weight }];
                len += usize::from(rank >= least);
            }
            least_rank(&mut entries[..len], wanted)
        };

        let mut least = 0;
        if (1..logits.len()).contains(&self.top_k) {
            least = cut(least, true, self.top_k as u64);
        }
        if self.top_p < 1.0 {
            let wanted = (kept(least).sum::<u64>() as f64 * self.top_p).ceil();
            least = cut(least, false, (wanted as u64).max(1));
        }

        let total: u64 = kept(least).sum();
        let (mark, mut sum) = (((total as f64 * self.chance) as u64).min(total - 1), 0);
        kept(least).position(|weight| {
            sum += weight;
            sum > mark
        })
    }
}

/// An integer with the order of the floats, and the same for both zeros.
fn rank(logit: f32) -> u32 {
    let bits = (logit + 0.0).to_bits();
    bits ^ ((bits as i32 >> 31) as u32 | 1 << 31)
}

/// The highest rank such that the entries from it upwards have `wanted`, which all together do.
/// An entry is a rank and an amount.
fn least_rank(mut entries: &mut [[u32; 2]], mut wanted: u64) -> u32 {
    for shift in (0..u32::BITS).step_by(DIGIT as usize).rev() {
        let digit = |rank: u32| (rank >> shift) as usize % (1 << DIGIT);
        let mut amounts = [0u64; 1 << DIGIT];
        for &[rank, amount] in &*entries {
            amounts[digit(rank)] += u64::from(amount);
        }

        let mut chosen = amounts.len() - 1;
        while amounts[chosen] < wanted {
            wanted -= amounts[chosen];
            chosen -= 1;
        }
        let mut len = 0;
        for at in 0..entries.len() {
            entries[len] = entries[at];
            len += usize::from(digit(entries[at][0]) == chosen);
        }
        entries = &mut entries[..len];
    }
    entries[0][0]
}
