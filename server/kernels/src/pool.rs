//! Pooling of NHWC images.

use crate::reduce::Reduction;
use crate::simd::{CHAINS, Isa, dispatch};
use crate::threads::ThreadGroup;
use crate::window::{Images, Window};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// Propagates NaN. A window with no tap inside the input gives minus infinity.
    Max,
    Sum,
}

/// Pooling that ignores the taps outside the input. It needs no scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pool {
    pub kind: PoolKind,
    pub channels: usize,
    pub window: Window,
}

impl Pool {
    pub fn run(&self, images: Images, input: &[f32], out: &mut [f32], threads: &ThreadGroup) {
        let (channels, window) = (self.channels, self.window);
        window.assert_fits(images, (input.len(), channels), (out.len(), channels));
        window.for_each_row(images, out, threads, &|row, out| match self.kind {
            PoolKind::Max => {
                dispatch!(|isa| self.row(isa, Reduction::Max, images, input, row, out))
            }
            PoolKind::Sum => {
                dispatch!(|isa| self.row(isa, Reduction::Sum, images, input, row, out))
            }
        });
    }

    #[inline(always)]
    fn row<S: Isa>(
        &self,
        isa: S,
        kind: Reduction,
        images: Images,
        input: &[f32],
        row: usize,
        out: &mut [f32],
    ) {
        let (channels, window, [height, width]) = (self.channels, self.window, images.input);
        let (image, y) = (row / images.output[0], row % images.output[0]);
        let rows = window.taps_inside(0, y, height);
        let steps = [
            window.dilation[0].wrapping_mul(width * channels),
            window.dilation[1].wrapping_mul(channels),
        ];

        for (x, out) in out.chunks_exact_mut(channels).enumerate() {
            let columns = window.taps_inside(1, x, width);
            if rows.is_empty() || columns.is_empty() {
                out.fill(kind.identity());
                continue;
            }

            let top = image * height + window.source(0, y, rows.start);
            let corner = (top * width + window.source(1, x, columns.start)) * channels;
            let taps = [rows.len(), columns.len()];
            let (wide, rest) = out.split_at_mut(channels - channels % (CHAINS * S::LANES));
            let mut at = corner;
            for out in wide.chunks_exact_mut(CHAINS * S::LANES) {
                fold_taps::<S, CHAINS>(isa, kind, &input[at..], taps, steps, out);
                at += CHAINS * S::LANES;
            }
            for out in rest.chunks_mut(S::LANES) {
                fold_taps::<S, 1>(isa, kind, &input[at..], taps, steps, out);
                at += S::LANES;
            }
        }
    }
}

/// Reduces each row of taps apart, which keeps the sum of a large window accurate.
#[inline(always)]
fn fold_taps<S: Isa, const VECTORS: usize>(
    isa: S,
    kind: Reduction,
    input: &[f32],
    taps: [usize; 2],
    steps: [usize; 2],
    out: &mut [f32],
) {
    let mut all = [isa.splat(kind.identity()); VECTORS];
    for y in 0..taps[0] {
        let mut row = all;
        let first = &input[y * steps[0]..][..out.len()];
        for v in 0..VECTORS {
            row[v] = isa.read(&first[v * S::LANES..]);
        }
        for x in 1..taps[1] {
            let tap = &input[y * steps[0] + x * steps[1]..][..out.len()];
            for v in 0..VECTORS {
                row[v] = kind.combine(row[v], isa.read(&tap[v * S::LANES..]));
            }
        }
        for v in 0..VECTORS {
            all[v] = kind.combine(all[v], row[v]);
        }
    }
    for v in 0..VECTORS {
        all[v].write(&mut out[v * S::LANES..]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, assert_close, dirty, fold, taps, with_every_group};

    #[test]
    fn pooling_matches_the_reference() {
        let mut random = Random::new();
        with_every_group(|threads| {
            for _ in 0..150 {
                let (window, channels) = (random.window(), random.pick(&[0, 1, 5, 16, 77]));
                let images = random.images(window);
                let (kind, reduction) = random.pick(&[
                    (PoolKind::Max, Reduction::Max),
                    (PoolKind::Sum, Reduction::Sum),
                ]);
                let mut input =
                    random.values(images.batch * images.input[0] * images.input[1] * channels);
                random.poison(&mut input);

                let pool = Pool {
                    kind,
                    channels,
                    window,
                };
                let mut out = dirty(images.output_pixels() * channels);
                pool.run(images, &input, &mut out, threads);
                let want = (0..out.len()).map(|at| {
                    let pixels = taps(window, images, at / channels).into_iter();
                    fold(
                        reduction,
                        pixels.map(|(_, pixel)| input[pixel * channels + at % channels]),
                    )
                });
                assert_close(&out, want, 1e-6, (pool, images));
            }
        });
    }
}
