//! The softmax between attention's two products, in stages.
//!
//! A stage leaves its maximum or its sum as lanes. Reducing those takes long and little work, so a
//! block of rows does it in a pass of its own.

use super::{Attention, Head};
use crate::memory::Strided;
use crate::simd::{Isa, Vector};
use crate::softmax::{exponentiate_run, update};

impl Attention {
    /// Scales and masks a row of dot products. Returns each lane's largest score that is not NaN.
    #[inline(always)]
    pub(super) fn adjust<S: Isa>(
        &self,
        isa: S,
        head: &Head,
        row: usize,
        scores: &mut [f32],
    ) -> Vector<S> {
        let (visible, scale) = (self.visible_keys(row + 1), isa.splat(self.scale));
        let (whole, edge) = scores.split_at_mut(visible - visible % S::LANES);
        let (terms, constant) = match head.mask.map(|mask| mask.skip(row * mask.strides[0])) {
            None => (None, isa.splat(0.0)),
            Some(Strided {
                data,
                strides: [_, 0],
            }) => (None, isa.splat(data[0])),
            Some(Strided { data, .. }) => (Some(data), isa.splat(0.0)),
        };

        let mut max = match terms {
            Some(terms) if self.mask_replaces => {
                scale_and_mask::<S, true>(isa, whole, scale, terms)
            }
            Some(terms) => scale_and_mask::<S, false>(isa, whole, scale, terms),
            None => {
                let mut max = isa.splat(f32::NEG_INFINITY);
                for vector in whole.chunks_exact_mut(S::LANES) {
                    let score = masked(isa.read(vector), scale, constant, self.mask_replaces);
                    score.write(vector);
                    max = max.at_least(score);
                }
                max
            }
        };
        for (index, vector) in edge.chunks_mut(S::LANES).enumerate() {
            let mut score = isa.splat(f32::NEG_INFINITY);
            if index == 0 {
                let term = match terms {
                    Some(terms) => isa.read(&terms[whole.len()..]),
                    None => constant,
                };
                score = masked(isa.read(vector), scale, term, self.mask_replaces)
                    .first_lanes(visible % S::LANES, f32::NEG_INFINITY);
                max = max.at_least(score);
            }
            score.write(vector);
        }
        max
    }

    /// Turns a row of scores into weights. Returns each lane's sum. All are zero only for a masked row.
    #[inline(always)]
    pub(super) fn weigh<S: Isa>(&self, isa: S, scores: &mut [f32], max: f32) -> Vector<S> {
        if self.zero_masked_rows && max == f32::NEG_INFINITY && scores.iter().all(|&x| x == max) {
            scores.fill(0.0);
            return isa.splat(0.0);
        }
        exponentiate_run(isa, scores, max)
    }
}

#[inline(always)]
fn masked<S: Isa>(dots: Vector<S>, scale: Vector<S>, term: Vector<S>, replaces: bool) -> Vector<S> {
    let sum = dots.mul_add(scale, term);
    match replaces {
        true => term.equals(term.splat(0.0)).select(sum, term),
        false => sum,
    }
}

/// Turns whole vectors of dot products into scores. Returns each lane's largest that is not NaN.
#[inline(always)]
fn scale_and_mask<S: Isa, const REPLACES: bool>(
    isa: S,
    dots: &mut [f32],
    scale: Vector<S>,
    terms: &[f32],
) -> Vector<S> {
    let mut max = isa.splat(f32::NEG_INFINITY);
    for (vector, term) in dots
        .chunks_exact_mut(S::LANES)
        .zip(terms.chunks_exact(S::LANES))
    {
        let score = masked(isa.read(vector), scale, isa.read(term), REPLACES);
        score.write(vector);
        max = max.at_least(score);
    }
    max
}

/// Divides a row of the output by the sum of its weights.
#[inline(always)]
pub(super) fn normalize<S: Isa>(isa: S, out: &mut [f32], total: f32) {
    if total == 0.0 {
        return out.fill(0.0);
    }
    let factor = total.recip();
    update(
        isa,
        out,
        #[inline(always)]
        |x| x * factor,
    );
}
