//! Strided copies, with transposes blocked for the cache.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::memory::{LINE, SharedMut, Strided, assert_dense, extent};
use crate::simd::dispatch;
use crate::threads::ThreadGroup;

/// Each axis that is kept has two or more elements, so no tensor in memory has more than this.
const MAX_AXES: usize = 64;

/// The side of a block of a transpose, whose source and destination stay in the first-level cache.
const BLOCK: usize = 32;

#[derive(Clone, Copy, Default)]
struct Axis {
    len: usize,
    from: usize,
    to: usize,
}

/// Gathers the tensor of `shape` that `strides` describe in `src` into the dense `dst`. This covers
/// permutations (NCHW to NHWC and back), slices and broadcasts of any 4-byte elements.
pub fn copy_strided(
    shape: &[usize],
    src: &[u32],
    strides: &[usize],
    dst: &mut [u32],
    threads: &ThreadGroup,
) {
    assert_eq!(shape.len(), strides.len(), "each axis needs a stride");
    assert!(
        extent(shape, strides) <= src.len(),
        "the source is too short"
    );
    assert_dense("the destination", dst, shape);
    if dst.is_empty() {
        return;
    }

    // Innermost first, without axes of one, and with neighbours merged where they can be.
    let mut axes = [Axis {
        len: 1,
        from: 1,
        to: 1,
    }; MAX_AXES];
    let (mut rank, mut to) = (0, 1);
    for (&len, &from) in shape.iter().zip(strides).rev().filter(|axis| *axis.0 > 1) {
        match axes[..rank].last_mut() {
            Some(inner) if inner.from * inner.len == from => inner.len *= len,
            _ => {
                axes[rank] = Axis { len, from, to };
                rank += 1;
            }
        }
        to *= len;
    }

    // A task copies part of a matrix, whose rows run along the source's dense axis if there is one.
    let rank = rank.max(2);
    if let Some(dense) = (1..rank).find(|&axis| axes[0].from != 1 && axes[axis].from == 1) {
        axes.swap(1, dense);
    }
    let (columns, rows, outer) = (axes[0], axes[1], &axes[2..rank]);
    let matrices = dst.len() / (rows.len * columns.len);

    let (mut height, mut width) = (rows.len, columns.len);
    if rows.len >= columns.len || (columns.from == 1 && rows.len > 1) {
        height = threads
            .items_per_task(rows.len * matrices, width)
            .next_multiple_of(LINE);
    } else {
        width = threads
            .items_per_task(columns.len * matrices, height)
            .next_multiple_of(LINE);
    }
    let across = columns.len.div_ceil(width);
    let parts = rows.len.div_ceil(height) * across;
    let per_task = threads.items_per_task(matrices * parts, dst.len() / (matrices * parts));

    let src: &[f32] = bytemuck::cast_slice(src);
    let dst = SharedMut::new(bytemuck::cast_slice_mut::<u32, f32>(dst));
    threads.for_each((matrices * parts).div_ceil(per_task), &|task, _| {
        for part in task * per_task..(matrices * parts).min((task + 1) * per_task) {
            let (row, column) = (part % parts / across * height, part % across * width);
            let mut from = row * rows.from + column * columns.from;
            let mut to = row * rows.to + column;
            let mut index = part / parts;
            for axis in outer {
                from += index % axis.len * axis.from;
                to += index % axis.len * axis.to;
                index /= axis.len;
            }

            let size = [height.min(rows.len - row), width.min(columns.len - column)];
            let strides = [rows.from, columns.from];
            // SAFETY: both extents were checked above, and parts of a dense tensor are disjoint.
            unsafe { copy_raw(src.as_ptr().add(from), strides, size, dst.at(to), rows.to) };
        }
    });
}

/// Copies a matrix of `shape` to `dst`, whose rows start `dst_stride` apart.
pub(crate) fn copy_matrix(src: Strided<2>, shape: [usize; 2], dst: &mut [f32], dst_stride: usize) {
    src.assert_holds("the source", shape);
    assert!(extent(&shape, &[dst_stride, 1]) <= dst.len());
    if !shape.contains(&0) {
        // SAFETY: both extents were just checked.
        unsafe {
            copy_raw(
                src.data.as_ptr(),
                src.strides,
                shape,
                dst.as_mut_ptr(),
                dst_stride,
            )
        }
    }
}

/// # Safety
/// Every element of both matrices is valid, and nothing else uses the destination's.
unsafe fn copy_raw(
    src: *const f32,
    [row_stride, column_stride]: [usize; 2],
    [rows, columns]: [usize; 2],
    dst: *mut f32,
    dst_stride: usize,
) {
    let from = |r: usize, c: usize| src.wrapping_add(r * row_stride + c * column_stride);
    let to = |r: usize, c: usize| dst.wrapping_add(r * dst_stride + c);

    // SAFETY: every access is to a row below `rows` and a column below `columns`.
    unsafe {
        if column_stride == 1 {
            for r in 0..rows {
                match columns {
                    // A constant length is inlined, which matters for the rows of a panel.
                    LINE => to(r, 0).copy_from_nonoverlapping(from(r, 0), LINE),
                    _ => to(r, 0).copy_from_nonoverlapping(from(r, 0), columns),
                }
            }
            return;
        }

        if row_stride == 1 && dst_stride == columns {
            match columns {
                2 => return interleave::<2>(src, column_stride, rows, dst),
                3 => return interleave::<3>(src, column_stride, rows, dst),
                _ => {}
            }
        }

        let (mut done_rows, mut done_columns) = (0, 0);
        if row_stride == 1 && rows >= 4 && columns >= 4 {
            (done_rows, done_columns) = (rows / 4 * 4, columns / 4 * 4);
            for top in (0..done_rows).step_by(BLOCK) {
                for left in (0..done_columns).step_by(BLOCK) {
                    for c in (left..done_columns.min(left + BLOCK)).step_by(4) {
                        for r in (top..done_rows.min(top + BLOCK)).step_by(4) {
                            transpose_4x4(from(r, c), column_stride, to(r, c), dst_stride);
                        }
                    }
                }
            }
        }

        // What is left, with the longer side innermost and short enough to stay in cache.
        for (rows, columns) in [
            (done_rows..rows, 0..columns),
            (0..done_rows, done_columns..columns),
        ] {
            if rows.len() > columns.len() {
                for top in rows.clone().step_by(8 * BLOCK) {
                    for c in columns.clone() {
                        for r in top..rows.end.min(top + 8 * BLOCK) {
                            *to(r, c) = *from(r, c);
                        }
                    }
                }
            } else {
                for left in columns.clone().step_by(8 * BLOCK) {
                    for r in rows.clone() {
                        for c in left..columns.end.min(left + 8 * BLOCK) {
                            *to(r, c) = *from(r, c);
                        }
                    }
                }
            }
        }
    }
}

/// Mixes a few planes into pixels, as a colour image needs. The compiler finds the shuffles.
///
/// # Safety
/// Each plane is readable for `pixels` elements, and nothing else uses as many pixels at `dst`.
unsafe fn interleave<const PLANES: usize>(
    src: *const f32,
    stride: usize,
    pixels: usize,
    dst: *mut f32,
) {
    #[inline(always)]
    fn mix<const PLANES: usize>(planes: [&[f32]; PLANES], out: &mut [[f32; PLANES]]) {
        let planes = planes.map(|plane| &plane[..out.len()]);
        for at in 0..out.len() {
            for plane in 0..PLANES {
                out[at][plane] = planes[plane][at];
            }
        }
    }

    // SAFETY: the caller's contract.
    let (planes, out) = unsafe {
        let planes = std::array::from_fn(|plane| from_raw_parts(src.add(plane * stride), pixels));
        (planes, from_raw_parts_mut(dst.cast(), pixels))
    };
    dispatch!(|_isa| mix::<PLANES>(planes, out));
}

/// # Safety
/// Four rows of four elements are valid at both pointers.
#[inline(always)]
unsafe fn transpose_4x4(src: *const f32, src_stride: usize, dst: *mut f32, dst_stride: usize) {
    // SAFETY: the caller's contract; SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
        let mut rows = [0, 1, 2, 3].map(|r| _mm_loadu_ps(src.add(r * src_stride)));
        let [a, b, c, d] = &mut rows;
        _MM_TRANSPOSE4_PS(a, b, c, d);
        for r in 0..4 {
            _mm_storeu_ps(dst.add(r * dst_stride), rows[r]);
        }
    }
    // SAFETY: the caller's contract.
    #[cfg(not(target_arch = "x86_64"))]
    unsafe {
        let rows = [0, 1, 2, 3].map(|r| src.add(r * src_stride).cast::<[f32; 4]>().read());
        for r in 0..4 {
            let column = rows.map(|row| row[r]);
            dst.add(r * dst_stride).cast::<[f32; 4]>().write(column);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::volume;
    use crate::testing::{Random, with_every_group};

    fn check(shape: &[usize], strides: &[usize], threads: &ThreadGroup) {
        // Signalling NaNs, whose bits must survive.
        let src: Vec<_> = (0x7f80_0001..).take(extent(shape, strides)).collect();
        let mut dst = vec![0; volume(shape)];
        copy_strided(shape, &src, strides, &mut dst, threads);

        for (flat, &got) in dst.iter().enumerate() {
            let (mut rest, mut offset) = (flat, 0);
            for (len, stride) in shape.iter().zip(strides).rev() {
                offset += rest % len * stride;
                rest /= len;
            }
            assert_eq!(got, src[offset], "{shape:?} by {strides:?} at {flat}");
        }
    }

    #[test]
    fn images_change_layout() {
        with_every_group(|threads| {
            for (channels, pixels) in [(3, 9001), (67, 403), (300, 49), (1, 5)] {
                let image = channels * pixels;
                check(&[2, pixels, channels], &[image, 1, pixels], threads);
                check(&[2, channels, pixels], &[image, 1, channels], threads);
                check(&[2, channels, pixels], &[image, pixels, 1], threads);
            }
        });
    }

    #[test]
    fn any_strides_are_gathered() {
        let mut random = Random::new();
        with_every_group(|threads| {
            for _ in 0..200 {
                let rank = random.below(5);
                let shape: Vec<_> = (0..rank)
                    .map(|_| random.pick(&[0, 1, 2, 5, 8, 21]))
                    .collect();
                let strides: Vec<_> = (0..rank)
                    .map(|_| random.pick(&[0, 1, 1, 2, 5, 40]))
                    .collect();
                check(&shape, &strides, threads);
            }
        });
    }
}
