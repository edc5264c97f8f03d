//! Reductions over one axis. Long sums are added pairwise, so their error grows only slowly.

use crate::memory::{SharedMut, assert_dense};
use crate::simd::{CHAINS, Isa, Vector, dispatch};
use crate::threads::ThreadGroup;

/// The longest run of a dense row that is added in sequence.
const ROW_RUN: usize = 1024;

/// The most rows that are added in sequence, and how many of their columns at a time.
const COLUMN_RUN: usize = 32;
const COLUMNS: usize = 256;

/// The parts of a tall matrix that threads share. It is a power of two.
const BANDS: usize = 8;

/// `Max` and `Min` propagate NaN. Reducing nothing gives 0, minus infinity or infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Max,
    Min,
}

impl Reduction {
    #[inline(always)]
    pub(crate) fn identity(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
            Self::Min => f32::INFINITY,
        }
    }

    #[inline(always)]
    pub(crate) fn combine<S: Isa>(self, a: Vector<S>, b: Vector<S>) -> Vector<S> {
        match self {
            Self::Sum => a + b,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
        }
    }

    #[inline(always)]
    fn combine_scalars(self, a: f32, b: f32) -> f32 {
        match self {
            Self::Sum => a + b,
            Self::Max if a > b || a.is_nan() => a,
            Self::Min if a < b || a.is_nan() => a,
            Self::Max | Self::Min => b,
        }
    }
}

/// Compiles `$body` once for each reduction, so that its loops do not branch on the kind.
macro_rules! specialize {
    ($kind:ident, |$isa:ident| $body:expr) => {
        match $kind {
            Reduction::Sum => specialize!(@ Sum, $kind, $isa, $body),
            Reduction::Max => specialize!(@ Max, $kind, $isa, $body),
            Reduction::Min => specialize!(@ Min, $kind, $isa, $body),
        }
    };
    (@ $variant:ident, $kind:ident, $isa:ident, $body:expr) => {
        dispatch!(|$isa| {
            let $kind = Reduction::$variant;
            $body
        })
    };
}

/// Reduces the middle axis of the dense `[outer, n, inner]` tensor `src` into `dst`.
pub fn reduce(
    kind: Reduction,
    [outer, n, inner]: [usize; 3],
    src: &[f32],
    dst: &mut [f32],
    threads: &ThreadGroup,
) {
    assert_dense("the input", src, &[outer, n, inner]);
    assert_dense("the output", dst, &[outer, inner]);
    if src.is_empty() {
        return dst.fill(kind.identity());
    }

    if inner == 1 {
        let per_task = threads.items_per_task(outer, n);
        return threads.for_each_chunk(dst, per_task, &|task, dst| {
            for (dst, row) in dst
                .iter_mut()
                .zip(src[task * per_task * n..].chunks_exact(n))
            {
                *dst = reduce_row(kind, row);
            }
        });
    }

    let across = inner.div_ceil(COLUMNS);
    let parts = outer * across;
    if parts < BANDS.min(2 * threads.threads()) && n > BANDS * COLUMN_RUN {
        for (index, dst) in dst.chunks_exact_mut(inner).enumerate() {
            for (part, dst) in dst.chunks_mut(COLUMNS).enumerate() {
                let src = &src[index * n * inner + part * COLUMNS..];
                reduce_bands(kind, src, n, inner, dst, threads);
            }
        }
        return;
    }

    let per_task = threads.items_per_task(parts, n * inner.min(COLUMNS));
    let dst = SharedMut::new(dst);
    threads.for_each(parts.div_ceil(per_task), &|task, _| {
        for part in task * per_task..parts.min((task + 1) * per_task) {
            let (index, column) = (part / across, part % across * COLUMNS);
            // SAFETY: parts lie in `dst` and are disjoint.
            let dst = unsafe { dst.slice(index * inner + column, COLUMNS.min(inner - column)) };
            reduce_columns(kind, &src[index * n * inner + column..], n, inner, dst);
        }
    });
}

pub(crate) fn reduce_row(kind: Reduction, row: &[f32]) -> f32 {
    if row.len() > ROW_RUN {
        let (left, right) = row.split_at(row.len().div_ceil(ROW_RUN) / 2 * ROW_RUN);
        return kind.combine_scalars(reduce_row(kind, left), reduce_row(kind, right));
    }

    specialize!(kind, |isa| {
        let identity = kind.identity();
        let mut chains = [isa.splat(identity); CHAINS];
        let mut chunks = row.chunks_exact(CHAINS * isa.lanes());
        for chunk in &mut chunks {
            for c in 0..CHAINS {
                chains[c] = kind.combine(chains[c], isa.read(&chunk[c * isa.lanes()..]));
            }
        }
        let [a, b, c, d] = chains;
        let mut all = kind.combine(kind.combine(a, b), kind.combine(c, d));
        for rest in chunks.remainder().chunks(isa.lanes()) {
            all = kind.combine(all, isa.read_or(rest, identity));
        }
        match kind {
            Reduction::Sum => all.sum(),
            _ => all
                .as_slice()
                .iter()
                .fold(identity, |a, &b| kind.combine_scalars(a, b)),
        }
    })
}

/// [`reduce_columns`], with its first halvings shared between threads. The bits are the same.
fn reduce_bands(
    kind: Reduction,
    src: &[f32],
    rows: usize,
    stride: usize,
    dst: &mut [f32],
    threads: &ThreadGroup,
) {
    let mut bands = [[0.0; COLUMNS]; BANDS];
    threads.for_each_chunk(&mut bands, 1, &|index, band| {
        let (mut first, mut rows) = (0, rows);
        for bit in (0..BANDS.ilog2()).rev() {
            (first, rows) = match index >> bit & 1 {
                0 => (first, rows / 2),
                _ => (first + rows / 2, rows - rows / 2),
            };
        }
        reduce_columns(
            kind,
            &src[first * stride..],
            rows,
            stride,
            &mut band[0][..dst.len()],
        );
    });

    for gap in (0..BANDS.ilog2()).map(|level| 1 << level) {
        for pair in bands.chunks_exact_mut(2 * gap) {
            for column in 0..dst.len() {
                pair[0][column] = kind.combine_scalars(pair[0][column], pair[gap][column]);
            }
        }
    }
    dst.copy_from_slice(&bands[0][..dst.len()]);
}

fn reduce_columns(kind: Reduction, src: &[f32], rows: usize, stride: usize, dst: &mut [f32]) {
    if rows > COLUMN_RUN {
        let (half, mut other) = (rows / 2, [0.0; COLUMNS]);
        let other = &mut other[..dst.len()];
        reduce_columns(kind, src, half, stride, dst);
        reduce_columns(kind, &src[half * stride..], rows - half, stride, other);
        for (dst, &other) in dst.iter_mut().zip(&*other) {
            *dst = kind.combine_scalars(*dst, other);
        }
        return;
    }

    specialize!(kind, |isa| {
        let wide = dst.len() - dst.len() % (CHAINS * isa.lanes());
        let (whole, rest) = dst.split_at_mut(wide);
        fold_rows::<_, CHAINS>(isa, kind, src, [rows, stride], whole);
        fold_rows::<_, 1>(isa, kind, &src[wide..], [rows, stride], rest);
    });
}

#[inline(always)]
fn fold_rows<S: Isa, const VECTORS: usize>(
    isa: S,
    kind: Reduction,
    src: &[f32],
    [rows, stride]: [usize; 2],
    dst: &mut [f32],
) {
    for (index, dst) in dst.chunks_mut(VECTORS * S::LANES).enumerate() {
        let mut all = [isa.splat(kind.identity()); VECTORS];
        for row in 0..rows {
            // Lanes past the end of `dst` are computed from neighbours, and dropped.
            let row = &src[row * stride + index * VECTORS * S::LANES..];
            for v in 0..VECTORS {
                all[v] = kind.combine(all[v], isa.read(&row[v * S::LANES..]));
            }
        }
        for v in 0..VECTORS {
            all[v].write(&mut dst[v * S::LANES..]);
        }
    }
}

/// The dot product of two slices of equal length.
#[inline(always)]
pub(crate) fn dot<S: Isa>(isa: S, a: &[f32], b: &[f32]) -> f32 {
    let mut chains = [isa.splat(0.0); CHAINS];
    let (a, b) = (
        a.chunks_exact(CHAINS * S::LANES),
        b.chunks_exact(CHAINS * S::LANES),
    );
    let rest = a
        .remainder()
        .chunks(S::LANES)
        .zip(b.remainder().chunks(S::LANES));
    for (a, b) in a.zip(b) {
        for c in 0..CHAINS {
            let at = c * S::LANES;
            chains[c] = isa.read(&a[at..]).mul_add(isa.read(&b[at..]), chains[c]);
        }
    }
    for (a, b) in rest {
        chains[0] = isa.read(a).mul_add(isa.read(b), chains[0]);
    }
    ((chains[0] + chains[1]) + (chains[2] + chains[3])).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, assert_close, dirty, fold, with_every_group};

    #[test]
    fn reductions_match_the_reference_and_propagate_nan() {
        let mut random = Random::new();
        with_every_group(|threads| {
            for _ in 0..150 {
                let kind = random.pick(&[Reduction::Sum, Reduction::Max, Reduction::Min]);
                let outer = random.pick(&[0, 1, 5]);
                let n = random.pick(&[0, 1, 7, 33, 100, 1100]);
                let inner = random.pick(&[0, 1, 1, 1, 3, 17, 261]);
                let mut src = random.values(outer * n * inner);
                random.poison(&mut src);

                let mut dst = dirty(outer * inner);
                reduce(kind, [outer, n, inner], &src, &mut dst, threads);
                let want = (0..outer * inner).map(|at| {
                    fold(
                        kind,
                        (0..n).map(|i| src[(at / inner * n + i) * inner + at % inner]),
                    )
                });
                assert_close(&dst, want, 1e-5, (kind, outer, n, inner));
            }
        });
    }

    #[test]
    fn long_sums_stay_accurate() {
        with_every_group(|threads| {
            for inner in [1, 2] {
                let (n, mut dst) = (1 << 21, dirty(inner));
                let src = vec![0.1; n * inner];
                reduce(Reduction::Sum, [1, n, inner], &src, &mut dst, threads);
                assert_close(&dst, vec![0.1 * n as f64; inner], 1e-6, inner);
            }
        });
    }
}
