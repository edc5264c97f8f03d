//! Softmax over dense rows. As in PyTorch, a row with NaN or infinity, or with nothing but minus
//! infinity, gives NaN throughout.

use crate::simd::{CHAINS, Isa, Vector, dispatch};
use crate::threads::ThreadGroup;

/// Elements whose exponentials are added in `f32` before they join the total.
const RUN: usize = 1024;

/// Writes the softmax of each `row_len` elements of `src` to `dst`.
pub fn softmax(row_len: usize, src: &[f32], dst: &mut [f32], threads: &ThreadGroup) {
    for_each_row(row_len, src, dst, threads, &|src, dst| {
        dst.copy_from_slice(src);
        dispatch!(|isa| {
            let factor = exponentiate(isa, dst, largest(isa, src)).recip();
            update(
                isa,
                dst,
                #[inline(always)]
                |x| x * factor,
            );
        });
    });
}

/// Writes the logarithm of the softmax of each `row_len` elements of `src` to `dst`.
pub fn log_softmax(row_len: usize, src: &[f32], dst: &mut [f32], threads: &ThreadGroup) {
    for_each_row(row_len, src, dst, threads, &|src, dst| {
        dst.copy_from_slice(src);
        dispatch!(|isa| {
            let max = largest(isa, src);
            let log_sum = exponentiate(isa, dst, max).ln();
            dst.copy_from_slice(src);
            update(
                isa,
                dst,
                #[inline(always)]
                |x| (x - max) - log_sum,
            );
        });
    });
}

fn for_each_row(
    row_len: usize,
    src: &[f32],
    dst: &mut [f32],
    threads: &ThreadGroup,
    task: &(dyn Fn(&[f32], &mut [f32]) + Sync),
) {
    for_each_rows(row_len, src, dst, threads, &|src, dst| {
        for (src, dst) in src.chunks_exact(row_len).zip(dst.chunks_exact_mut(row_len)) {
            task(src, dst);
        }
    });
}

/// Gives each task some whole rows.
pub(crate) fn for_each_rows(
    row_len: usize,
    src: &[f32],
    dst: &mut [f32],
    threads: &ThreadGroup,
    task: &(dyn Fn(&[f32], &mut [f32]) + Sync),
) {
    assert!(
        src.len() == dst.len() && src.len().is_multiple_of(row_len),
        "{} inputs and {} outputs are not the same rows of {row_len}",
        src.len(),
        dst.len()
    );
    if src.is_empty() {
        return;
    }

    let chunk_len = threads.items_per_task(src.len() / row_len, row_len) * row_len;
    threads.for_each_chunk(dst, chunk_len, &|index, dst| {
        task(&src[index * chunk_len..][..dst.len()], dst);
    });
}

/// The largest element that is not NaN.
#[inline(always)]
fn largest<S: Isa>(isa: S, row: &[f32]) -> f32 {
    let [mut even, mut odd] = [isa.splat(f32::NEG_INFINITY); 2];
    let mut pairs = row.chunks_exact(2 * S::LANES);
    for pair in &mut pairs {
        even = even.at_least(isa.read(pair));
        odd = odd.at_least(isa.read(&pair[S::LANES..]));
    }
    for rest in pairs.remainder().chunks(S::LANES) {
        even = even.at_least(isa.read_or(rest, f32::NEG_INFINITY));
    }
    even.at_least(odd).largest()
}

/// Replaces each `x` with `e^(x - max)`, and returns their sum.
#[inline(always)]
fn exponentiate<S: Isa>(isa: S, row: &mut [f32], max: f32) -> f32 {
    let mut total = 0.0;
    for run in row.chunks_mut(RUN) {
        total += f64::from(exponentiate_run(isa, run, max).sum());
    }
    total as f32
}

/// The same, with each lane's sum in `f32`.
#[inline(always)]
pub(crate) fn exponentiate_run<S: Isa>(isa: S, run: &mut [f32], max: f32) -> Vector<S> {
    let mut sum = isa.splat(0.0);
    let mut chunks = run.chunks_exact_mut(CHAINS * S::LANES);
    for chunk in &mut chunks {
        // SAFETY: the chunk holds this many registers.
        let values = unsafe { Vector::<S, CHAINS>::load(isa, chunk.as_ptr()) };
        let values = (values - max).exp_of_nonpositive();
        // SAFETY: as above.
        unsafe { values.store(chunk.as_mut_ptr()) };
        sum = sum + values.add_registers();
    }
    for rest in chunks.into_remainder().chunks_mut(S::LANES) {
        let value = (isa.read_or(rest, max) - max).exp_of_nonpositive();
        value.write(rest);
        sum = sum + value.first_lanes(rest.len(), 0.0);
    }
    sum
}

#[inline(always)]
pub(crate) fn update<S: Isa>(isa: S, row: &mut [f32], function: impl Fn(Vector<S>) -> Vector<S>) {
    let mut vectors = row.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        function(isa.read(vector)).write(vector);
    }
    let rest = vectors.into_remainder();
    if !rest.is_empty() {
        function(isa.read(rest)).write(rest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, assert_close, dirty, exact_log_softmax, with_every_group};

    #[test]
    fn a_hidden_element_gets_exactly_zero() {
        with_every_group(|threads| {
            let pattern = [f32::NEG_INFINITY, f32::MIN, -1e4, -80.5, -79.0, 0.0];
            let src = pattern.repeat(13);
            let mut dst = dirty(src.len());
            softmax(src.len(), &src, &mut dst, threads);
            for (x, y) in src.iter().zip(dst) {
                assert!(y >= 0.0 && (y == 0.0) == (*x < -80.0), "{x} gave {y}");
            }
        });
    }

    #[test]
    fn rows_match_the_reference() {
        let mut random = Random::new();
        with_every_group(|threads| {
            for len in [0, 1, 2, 7, 16, 37, 197, 5003] {
                let mut src: Vec<_> = random
                    .values(9 * len)
                    .iter()
                    .map(|x| x * 9.0 - 500.0)
                    .collect();
                random.poison(&mut src[len..]);
                src[..len].fill(f32::NEG_INFINITY);
                let rows = src.chunks(len.max(1));
                let want: Vec<_> = rows
                    .flat_map(|row| exact_log_softmax(row.iter().map(|&x| x.into()).collect()))
                    .collect();

                let mut dst = dirty(src.len());
                softmax(len, &src, &mut dst, threads);
                assert_close(&dst, want.iter().map(|x| x.exp()), 1e-6, len);
                log_softmax(len, &src, &mut dst, threads);
                assert_close(&dst, want, 1e-6, len);
            }
        });
    }
}
