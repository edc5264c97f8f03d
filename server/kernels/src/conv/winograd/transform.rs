//! The transforms of F(2, 3) and F(4, 3), which make `OUT` outputs from `SPAN = OUT + 2` inputs.
//!
//! They interpolate at 0, 1, -1, (2, -2) and infinity. Arrays are sized for the larger, and the
//! smaller leaves the rest unused.

use crate::simd::{Isa, Vector};

pub(super) const MAX_SPAN: usize = 6;

type Line<S> = [Vector<S>; MAX_SPAN];
type Square<S> = [Line<S>; MAX_SPAN];

/// `SPAN` inputs to `SPAN` points.
#[inline(always)]
pub(super) fn input<S: Isa, const OUT: usize>(d: Line<S>) -> Line<S> {
    if OUT == 2 {
        return [
            d[0] - d[2],
            d[1] + d[2],
            d[2] - d[1],
            d[1] - d[3],
            d[0],
            d[0],
        ];
    }
    let (two, four) = (d[0].splat(2.0), d[0].splat(4.0));
    let (even, odd) = (d[2].mul_add(-four, d[4]), d[1].mul_add(-four, d[3]));
    let (even_gap, odd_gap) = (d[4] - d[2], d[3] - d[1]);
    [
        (d[0] - d[2]).mul_add(four, even_gap),
        even + odd,
        even - odd,
        odd_gap.mul_add(two, even_gap),
        odd_gap.mul_add(-two, even_gap),
        odd_gap.mul_add(-four, d[5] - d[3]),
    ]
}

/// Three taps to `SPAN` points.
#[inline(always)]
pub(super) fn filter<S: Isa, const OUT: usize>(g: Line<S>) -> Line<S> {
    let ends = g[0] + g[2];
    if OUT == 2 {
        return [
            g[0],
            (ends + g[1]) * 0.5,
            (ends - g[1]) * 0.5,
            g[2],
            g[0],
            g[0],
        ];
    }
    let (even, odd) = (g[0] + g[2] * 4.0, g[1] * 2.0);
    [
        g[0] * 0.25,
        (ends + g[1]) * (-1.0 / 6.0),
        (ends - g[1]) * (-1.0 / 6.0),
        (even + odd) * (1.0 / 24.0),
        (even - odd) * (1.0 / 24.0),
        g[2],
    ]
}

/// The inverse of [`filter`], up to rounding.
#[inline(always)]
pub(super) fn taps<S: Isa, const OUT: usize>(u: Line<S>) -> Line<S> {
    if OUT == 2 {
        return [u[0], u[1] - u[2], u[3], u[0], u[0], u[0]];
    }
    [u[0] * 4.0, (u[2] - u[1]) * 3.0, u[5], u[0], u[0], u[0]]
}

/// `SPAN` products to `OUT` outputs.
#[inline(always)]
pub(super) fn output<S: Isa, const OUT: usize>(m: Line<S>) -> Line<S> {
    let (sum, gap) = (m[1] + m[2], m[1] - m[2]);
    if OUT == 2 {
        return [m[0] + sum, gap - m[3], m[0], m[0], m[0], m[0]];
    }
    let (far_sum, far_gap) = (m[3] + m[4], m[3] - m[4]);
    [
        m[0] + sum + far_sum,
        far_gap.mul_add(sum.splat(2.0), gap),
        far_sum.mul_add(sum.splat(4.0), sum),
        far_gap.mul_add(sum.splat(8.0), gap) + m[5],
        m[0],
        m[0],
    ]
}

/// Applies `transform` along both axes of a square of side `from`, to give one of side `to`.
/// `load` gives the element at a row and a column, and `store` takes each finished row.
#[inline(always)]
pub(super) fn both_axes<S: Isa>(
    isa: S,
    [from, to]: [usize; 2],
    transform: impl Fn(Line<S>) -> Line<S>,
    load: impl Fn(usize, usize) -> Vector<S>,
    mut store: impl FnMut(usize, Line<S>),
) {
    let mut columns: Square<S> = [[isa.splat(0.0); MAX_SPAN]; MAX_SPAN];
    for x in 0..from {
        let mut column = [isa.splat(0.0); MAX_SPAN];
        for y in 0..from {
            column[y] = load(y, x);
        }
        columns[x] = transform(column);
    }
    for y in 0..to {
        let mut row = [isa.splat(0.0); MAX_SPAN];
        for x in 0..from {
            row[x] = columns[x][y];
        }
        store(y, transform(row));
    }
}
