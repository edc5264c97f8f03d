use super::*;
use crate::elementwise::apply_in_place;
use crate::memory::extent;
use crate::testing::{ACTIVATIONS, Random, assert_close, dirty, with_every_group};

fn layout(random: &mut Random, [rows, columns]: [usize; 2]) -> [usize; 2] {
    random.pick(&[
        [columns, 1],
        [1, rows],
        [columns + 3, 1],
        [1, rows + 1],
        [2 * columns, 2],
        [0, 1],
    ])
}

fn dot(a: Strided<2>, b: Strided<2>, row: usize, column: usize, k: usize) -> f64 {
    let at = |m: Strided<2>, r, c| f64::from(m.data[r * m.strides[0] + c * m.strides[1]]);
    (0..k).map(|i| at(a, row, i) * at(b, i, column)).sum()
}

fn sizes(random: &mut Random) -> [usize; 3] {
    [
        random.pick(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 13, 50, 263]),
        random.pick(&[0, 1, 3, 4, 9, 64, 301]),
        random.pick(&[0, 1, 4, 8, 9, 16, 17, 24, 41, 64, 133]),
    ]
}

#[test]
fn packed_products_match_the_reference() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..150 {
            let [m, k, n] = sizes(&mut random);
            let (a_stride, strides) = (k + random.below(3), layout(&mut random, [k, n]));
            let mut a = random.values(extent(&[m, k], &[a_stride, 1]));
            random.poison(&mut a);
            let b = random.values(extent(&[k, n], &strides));
            let b = Strided { data: &b, strides };
            let (scale, epilogue) = (random.maybe_values(n), random.epilogue(m, n));

            let mut out = dirty(m * n);
            let slab = &mut Slab::new(PackedMatrix::footprint(k, n));
            let packed = PackedMatrix::new(k, n, b, scale.as_deref(), slab, threads);
            packed.multiply(m, &a, a_stride, epilogue.borrow(), &mut out, threads);

            let a = Strided {
                data: &a,
                strides: [a_stride, 1],
            };
            let want = (0..m * n).map(|at| {
                let scale = scale.as_ref().map_or(1.0, |scale| scale[at % n].into());
                epilogue.finish(at, dot(a, b, at / n, at % n, k) * scale)
            });
            assert_close(&out, want, 2e-5, (m, k, n, strides));
        }
    });
}

#[test]
fn batched_products_match_the_reference() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..150 {
            let ([m, k, n], batch) = (sizes(&mut random), random.pick(&[0, 1, 1, 3]));
            let strides = [layout(&mut random, [m, k]), layout(&mut random, [k, n])];
            let lens = [extent(&[m, k], &strides[0]), extent(&[k, n], &strides[1])];
            let data = [random.values(lens[0] * 3), random.values(lens[1] * 2)];
            let [a, b] = [0, 1].map(|i| Strided {
                data: &data[i],
                strides: strides[i],
            });
            let offsets = |index: usize| [index * lens[0], index % 2 * lens[1]];
            let epilogue = random.epilogue(batch * m, n);

            let product = BatchedProduct { batch, m, k, n };
            let mut out = dirty(batch * m * n);
            let scratch = &mut dirty(product.scratch_len(threads.threads()));
            product.run(
                a,
                b,
                &offsets,
                epilogue.borrow(),
                &mut out,
                scratch,
                threads,
            );

            let want = (0..out.len()).map(|at| {
                let [a_start, b_start] = offsets(at / n / m);
                epilogue.finish(
                    at,
                    dot(a.skip(a_start), b.skip(b_start), at / n % m, at % n, k),
                )
            });
            assert_close(&out, want, 2e-5, (product, strides));
        }
    });
}

/// A long row is activated in several runs, and a deep product's rows in tiles with gaps.
#[test]
fn an_activated_row_has_the_bits_of_that_row_alone() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for [m, k, n] in [[13, 70, 1003], [23, 3, 531], [7, 1601, 45]] {
            let (a, b) = (random.values(m * k), random.values(k * n));
            let b = Strided {
                data: &b,
                strides: [n, 1],
            };
            let slab = &mut Slab::new(PackedMatrix::footprint(k, n));
            let packed = PackedMatrix::new(k, n, b, None, slab, threads);

            for activation in ACTIVATIONS {
                let (mut together, mut alone) = (dirty(m * n), dirty(m * n));
                let epilogue = Epilogue {
                    activation,
                    ..Epilogue::default()
                };
                packed.multiply(m, &a, k, epilogue, &mut together, threads);
                for (a, out) in a.chunks(k).zip(alone.chunks_mut(n)) {
                    packed.multiply(1, a, k, Epilogue::default(), out, threads);
                    apply_in_place(activation, out);
                }
                let want = alone.into_iter().map(f64::from);
                assert_close(&together, want, 0.0, (m, k, n, activation));
            }
        }
    });
}

#[test]
#[should_panic(expected = "the left operand has 5 elements")]
fn a_short_operand_is_refused() {
    with_every_group(|threads| {
        let b = Strided {
            data: &[1.0; 3],
            strides: [1, 1],
        };
        let slab = &mut Slab::new(PackedMatrix::footprint(3, 1));
        let packed = PackedMatrix::new(3, 1, b, None, slab, threads);
        packed.multiply(2, &[1.0; 5], 3, Epilogue::default(), &mut [0.0; 2], threads);
    });
}
