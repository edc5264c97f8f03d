//! Layer and RMS normalization of dense rows.

use crate::memory::assert_dense;
use crate::simd::{Isa, dispatch, for_each_vector};
use crate::softmax::for_each_rows;
use crate::threads::ThreadGroup;

/// Elements that are added in `f32` before they join the totals.
const RUN: usize = 512;

/// Rows that are measured before any of them is written.
const TOGETHER: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// `(x - mean) / sqrt(variance + epsilon)`
    Layer,
    /// `x / sqrt(mean(x^2) + epsilon)`
    Rms,
}

/// A normalization, then an optional weight and bias for each element of a row.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
}

#[derive(Clone, Copy, Default)]
struct Row {
    center: f32,
    /// The rounding error of that first mean, which matters when the mean dwarfs the spread.
    correction: f32,
    factor: f32,
}

impl Norm<'_> {
    /// Normalizes each `row_len` elements of `src` into `dst`.
    pub fn run(&self, row_len: usize, src: &[f32], dst: &mut [f32], threads: &ThreadGroup) {
        for term in [self.weight, self.bias].into_iter().flatten() {
            assert_dense("the weight or bias", term, &[row_len]);
        }
        for_each_rows(row_len, src, dst, threads, &|src, dst| {
            let len = TOGETHER * row_len;
            for (src, dst) in src.chunks(len).zip(dst.chunks_mut(len)) {
                dispatch!(|isa| self.rows(isa, row_len, src, dst));
            }
        });
    }

    /// A pass at a time over a few rows, so that no row waits for its own sums.
    #[inline(always)]
    fn rows<S: Isa>(&self, isa: S, len: usize, src: &[f32], dst: &mut [f32]) {
        let mut rows = [Row::default(); TOGETHER];
        if self.kind == NormKind::Layer {
            for (row, src) in rows.iter_mut().zip(src.chunks_exact(len)) {
                row.center = moments(isa, src, 0.0)[0] as f32;
            }
        }
        for (row, src) in rows.iter_mut().zip(src.chunks_exact(len)) {
            let [mean, mut variance] = moments(isa, src, row.center);
            if self.kind == NormKind::Layer {
                row.correction = mean as f32;
                variance -= mean * mean;
            }
            let variance = if variance < 0.0 { 0.0 } else { variance };
            row.factor = (variance as f32 + self.epsilon).sqrt().recip();
        }
        let pairs = src.chunks_exact(len).zip(dst.chunks_exact_mut(len));
        for (row, (src, dst)) in rows.into_iter().zip(pairs) {
            self.write(isa, row, src, dst);
        }
    }

    #[inline(always)]
    fn write<S: Isa>(&self, isa: S, row: Row, src: &[f32], dst: &mut [f32]) {
        let Self { weight, bias, .. } = *self;
        for_each_vector(
            isa,
            src.len(),
            #[inline(always)]
            |at| {
                let mut value =
                    (isa.read(&src[at.clone()]) - row.center - row.correction) * row.factor;
                if let Some(weight) = weight {
                    value = value * isa.read(&weight[at.clone()]);
                }
                if let Some(bias) = bias {
                    value = value + isa.read(&bias[at.clone()]);
                }
                value.write(&mut dst[at]);
            },
        );
    }
}

/// The means of `x - center` and of its square.
#[inline(always)]
fn moments<S: Isa>(isa: S, row: &[f32], center: f32) -> [f64; 2] {
    let mut totals = [0.0; 2];
    for run in row.chunks(RUN) {
        let mut chains = [[isa.splat(0.0); 2]; 4];
        let mut chunks = run.chunks_exact(4 * S::LANES);
        for chunk in &mut chunks {
            for (c, [sum, square]) in chains.iter_mut().enumerate() {
                let x = isa.read(&chunk[c * S::LANES..]) - center;
                (*sum, *square) = (*sum + x, x.mul_add(x, *square));
            }
        }
        for rest in chunks.remainder().chunks(S::LANES) {
            let x = isa.read_or(rest, center) - center;
            chains[0] = [chains[0][0] + x, x.mul_add(x, chains[0][1])];
        }
        for m in 0..2 {
            let all = (chains[0][m] + chains[1][m]) + (chains[2][m] + chains[3][m]);
            totals[m] += f64::from(all.sum());
        }
    }
    [totals[0] / row.len() as f64, totals[1] / row.len() as f64]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, assert_close, dirty, with_every_group};

    fn reference(norm: &Norm, row: &[f32]) -> Vec<f64> {
        let row: Vec<f64> = row.iter().map(|&x| x.into()).collect();
        let len = row.len() as f64;
        let mean = match norm.kind {
            NormKind::Layer => row.iter().sum::<f64>() / len,
            NormKind::Rms => 0.0,
        };
        let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len;
        let deviation = (variance + f64::from(norm.epsilon)).sqrt();
        let term = |term: Option<&[f32]>, i: usize, or| term.map_or(or, |t| f64::from(t[i]));
        (0..row.len())
            .map(|i| {
                (row[i] - mean) / deviation * term(norm.weight, i, 1.0) + term(norm.bias, i, 0.0)
            })
            .collect()
    }

    #[test]
    fn rows_match_the_reference_even_far_from_zero() {
        let mut random = Random::new();
        with_every_group(|threads| {
            for _ in 0..100 {
                let len = random.pick(&[0, 1, 3, 16, 45, 384, 4099]);
                let offset = random.pick(&[0.0, 1e5]);
                let mut src: Vec<_> = random.values(7 * len).iter().map(|x| x + offset).collect();
                random.poison(&mut src);
                let (weight, bias) = (random.maybe_values(len), random.maybe_values(len));
                let norm = Norm {
                    kind: random.pick(&[NormKind::Layer, NormKind::Rms]),
                    epsilon: 1e-5,
                    weight: weight.as_deref(),
                    bias: bias.as_deref(),
                };

                let mut dst = dirty(src.len());
                norm.run(len, &src, &mut dst, threads);
                let want = src.chunks(len.max(1)).flat_map(|row| reference(&norm, row));
                assert_close(&dst, want, 2e-6, (norm.kind, len, offset));
            }
        });
    }
}
