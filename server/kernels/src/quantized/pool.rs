//! Max pooling of NHWC images of `i8`.

use crate::simd::dispatch;
use crate::threads::ThreadGroup;
use crate::window::{Images, Window};

/// Channels that are compared at once.
const RUN: usize = 32;

/// Taps outside the input are left out, and a window with none inside gives `i8::MIN`.
pub fn max_pool(
    (images, window): (Images, Window),
    channels: usize,
    input: &[i8],
    out: &mut [i8],
    threads: &ThreadGroup,
) {
    window.assert_fits(images, (input.len(), channels), (out.len(), channels));
    let [height, width] = images.input;
    window.for_each_row(images, out, threads, &|row, out| {
        let (image, y) = (row / images.output[0], row % images.output[0]);
        let rows = window.taps_inside(0, y, height);
        out.fill(i8::MIN);
        dispatch!(
            |_isa| for (x, out) in out.chunks_exact_mut(channels).enumerate() {
                let columns = window.taps_inside(1, x, width);
                for tap_y in rows.clone() {
                    let line = (image * height + window.source(0, y, tap_y)) * width;
                    for tap_x in columns.clone() {
                        let start = (line + window.source(1, x, tap_x)) * channels;
                        raise(out, &input[start..][..channels]);
                    }
                }
            }
        );
    });
}

#[inline(always)]
fn raise(out: &mut [i8], values: &[i8]) {
    let ((runs, rest), values) = (out.as_chunks_mut::<RUN>(), values.as_chunks::<RUN>());
    for (run, values) in runs.iter_mut().zip(values.0) {
        let (mut largest, values) = (*run, *values);
        for i in 0..RUN {
            largest[i] = largest[i].max(values[i]);
        }
        *run = largest;
    }
    for (out, &value) in rest.iter_mut().zip(values.1) {
        *out = value.max(*out);
    }
}
