use super::*;
use crate::quantized::{dequantize_rows, round_rows};
use crate::testing::{Random, assert_close, dirty, with_every_group};

fn multiply(
    matrix: &NibbleMatrix,
    a: &[f32],
    epilogue: Epilogue,
    threads: &ThreadGroup,
) -> Vec<f32> {
    let MatrixSpec { k, n, .. } = matrix.spec;
    let m = a.len() / k;
    let (mut out, mut scratch) = (
        dirty(m * n),
        dirty(NibbleMatrix::scratch_len(&matrix.spec, m)),
    );
    matrix.multiply([m, k], a, epilogue, &mut out, &mut scratch, threads);
    out
}

fn pack([k, n, groups]: [usize; 3], data: &[u8], scales: &[f32]) -> NibbleMatrix {
    let (format, strides) = (Format::Int4, [k / 2, 1]);
    let spec = MatrixSpec {
        format,
        k,
        n,
        groups,
    };
    let slab = &mut Slab::new(NibbleMatrix::footprint(&spec));
    NibbleMatrix::new(spec, Strided { data, strides }, scales, slab)
}

#[test]
fn products_match_the_definition_and_no_row_depends_on_the_others() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..25 {
            let (groups, n) = (random.pick(&[1, 3, 18]), random.pick(&[1, 16, 37, 150]));
            let (k, m) = (
                groups * random.pick(&[32, 64]),
                random.pick(&[1, 2, 3, 4, 9, 131]),
            );
            let data: Vec<_> = (0..n * k / 2).map(|_| random.below(256) as u8).collect();
            let bits = random.pick(&[!0, !0 << 16]);
            let scale = |x: &f32| f32::from_bits((x / 64.0).to_bits() & bits);
            let scales: Vec<_> = random.values(n * groups).iter().map(scale).collect();
            let (matrix, mut a) = (pack([k, n, groups], &data, &scales), random.values(m * k));
            random.poison(&mut a);

            let (mut weights, mut rounded) = (dirty(n * k), dirty(m * k));
            dequantize_rows(
                Format::Int4,
                [k, groups],
                &data,
                &scales,
                &mut weights,
                threads,
            );
            round_rows(k, &a, &mut rounded, threads);
            let epilogue = random.epilogue(m, n);
            let want = (0..m * n).map(|at| {
                let pairs = rounded[at / n * k..][..k]
                    .iter()
                    .zip(&weights[at % n * k..]);
                epilogue.finish(at, pairs.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum())
            });
            assert_close(
                &multiply(&matrix, &a, epilogue.borrow(), threads),
                want,
                2e-5,
                matrix.spec,
            );

            let plain = |a: &[f32]| multiply(&matrix, a, Epilogue::default(), threads);
            let apart = a.chunks(k).flat_map(plain);
            assert!(
                plain(&a)
                    .iter()
                    .zip(apart)
                    .all(|(a, b)| *a == b || (a.is_nan() && b.is_nan()))
            );
        }
    });
}

#[test]
fn the_largest_sums_do_not_overflow_and_zeros_give_zeros() {
    with_every_group(|threads| {
        for (weights, sign) in (0..=u8::MAX)
            .step_by(15)
            .zip([1.0, -1.0].into_iter().cycle())
        {
            for pattern in [0b1111_1111, 0b0000_1111, 0b1111_0000, 0b0101_0101, 0] {
                let a: Vec<_> = (0..32)
                    .map(|at| sign * f32::from(pattern >> (at % 8) & 1u8) * 255.0)
                    .collect();
                let nibble = |at: usize| f32::from(weights >> (at % 2 * 4) & 15) - 8.0;
                let want: f32 = (0..32).map(|at| a[at] * nibble(at)).sum();
                let matrix = pack([32, 1, 1], &[weights; 16], &[1.0]);
                assert_eq!(multiply(&matrix, &a, Epilogue::default(), threads), [want]);
            }
        }
    });
}
