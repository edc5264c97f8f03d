//! Conversions between floats and the integers that stand for them.

use super::{Affine, Format, Quantizer};
use crate::memory::assert_dense;
use crate::reduce::{Reduction, reduce_row};
use crate::simd::dispatch;
use crate::simd::integer::{IntegerIsa, SPAN, dispatch_integers};
use crate::threads::ThreadGroup;

/// A [`Quantizer`] in the form in which it is applied.
#[derive(Clone, Copy)]
pub(super) struct Rounding {
    multiplier: f32,
    /// The bounds, in steps from the zero point.
    steps: [f32; 2],
    zero_point: i8,
    range: [i8; 2],
}

impl Rounding {
    pub(super) fn new(quantizer: Quantizer) -> Self {
        let Affine { scale, zero_point } = quantizer.affine;
        let range = [quantizer.least, quantizer.greatest];
        Self::with_multiplier(scale.recip(), zero_point, range)
    }

    fn with_multiplier(multiplier: f32, zero_point: i8, range: [i8; 2]) -> Self {
        Self {
            multiplier,
            steps: range.map(|bound| f32::from(bound) - f32::from(zero_point)),
            zero_point,
            range,
        }
    }

    /// The 256 steps that span `row` and zero, and what they stand for. The scale is NaN unless the
    /// whole row is finite.
    pub(super) fn spanning(row: &[f32]) -> (Self, Affine) {
        let [low, high] = [Reduction::Min, Reduction::Max].map(|kind| reduce_row(kind, row));
        let finite = row.is_empty() || (low.is_finite() && high.is_finite());
        let (low, high) = (low.min(0.0), high.max(0.0));
        let multiplier = Some(255.0 / (high - low)).filter(|x| x.is_finite());
        let multiplier = multiplier.unwrap_or(1.0);

        let zero_point = (-128.0 - low * multiplier).round_ties_even() as i8;
        let scale = if finite { multiplier.recip() } else { f32::NAN };
        let rounding = Self::with_multiplier(multiplier, zero_point, [i8::MIN, i8::MAX]);
        (rounding, Affine { scale, zero_point })
    }

    /// The same rounding of values that are first clamped to `bounds`.
    pub(super) fn after_clamp(self, bounds: [f32; 2]) -> Self {
        let [low, high] = self.steps;
        Self {
            steps: bounds.map(|bound| (bound * self.multiplier).max(low).min(high)),
            ..self
        }
    }

    /// Rounds `values * factor + bias`.
    #[inline(always)]
    pub(super) fn apply<S: IntegerIsa>(
        self,
        isa: S,
        values: &[f32],
        factor: f32,
        bias: Option<&[f32]>,
        out: &mut [i8],
    ) {
        let len = out.len();
        assert!(values.len() == len && bias.is_none_or(|bias| bias.len() == len));
        if len < SPAN {
            let (mut padded, mut terms) = ([0.0; SPAN], [0.0; SPAN]);
            padded[..len].copy_from_slice(values);
            if let Some(bias) = bias {
                terms[..len].copy_from_slice(bias);
            }
            // SAFETY: both arrays hold a span.
            let bytes = unsafe { self.span(isa, &padded, factor, Some(&terms), 0) };
            return out.copy_from_slice(&bytes[..len]);
        }

        let mut next = 0;
        while next < len {
            // The last span steps back to stay whole.
            let at = next.min(len - SPAN);
            // SAFETY: the span lies within `len`, which all three slices have.
            unsafe {
                let to = out.as_mut_ptr().add(at).cast::<[i8; SPAN]>();
                to.write(self.span(isa, values, factor, bias, at));
            }
            next += SPAN;
        }
    }

    /// # Safety
    /// Both slices hold a span from `at` on.
    #[inline(always)]
    unsafe fn span<S: IntegerIsa>(
        self,
        isa: S,
        values: &[f32],
        factor: f32,
        bias: Option<&[f32]>,
        at: usize,
    ) -> [i8; SPAN] {
        let (low, high) = (isa.splat(self.steps[0]), isa.splat(self.steps[1]));
        let mut steps = [isa.splat(0.0); 2];
        for v in 0..2 {
            let at = at + v * S::LANES;
            // SAFETY: the caller's contract.
            let real = unsafe {
                let value = isa.load(values.as_ptr().add(at));
                match bias {
                    Some(bias) => value.mul_add(isa.splat(factor), isa.load(bias.as_ptr().add(at))),
                    None => value * factor,
                }
            };
            steps[v] = (real * self.multiplier).at_least(low).at_most(high);
        }
        isa.round(steps, self.zero_point, self.range)
    }

    pub(super) fn quantize(self, values: &[f32], out: &mut [i8]) {
        dispatch_integers!(|isa| self.apply(isa, values, 1.0, None, out));
    }
}

pub fn quantize(quantizer: Quantizer, src: &[f32], dst: &mut [i8]) {
    Rounding::new(quantizer).quantize(src, dst);
}

pub fn dequantize(affine: Affine, src: &[i8], dst: &mut [f32]) {
    assert_eq!(src.len(), dst.len(), "the slices differ in length");
    dispatch!(|_isa| scale_bytes(affine, src, dst));
}

#[inline(always)]
fn scale_bytes(Affine { scale, zero_point }: Affine, src: &[i8], dst: &mut [f32]) {
    for (real, &q) in dst.iter_mut().zip(src) {
        *real = (i32::from(q) - i32::from(zero_point)) as f32 * scale;
    }
}

/// Rounds each row of `width` to the 256 even steps that span it and zero. A row that is not finite
/// becomes NaN.
pub fn round_rows(width: usize, src: &[f32], dst: &mut [f32], threads: &ThreadGroup) {
    const PIECE: usize = 1024;

    assert_eq!(src.len(), dst.len(), "the slices differ in length");
    for_each_row(width, dst, threads, &|row, dst| {
        let src = &src[row * width..][..width];
        let (rounding, affine) = Rounding::spanning(src);
        let mut bytes = [0; PIECE];
        for (src, dst) in src.chunks(PIECE).zip(dst.chunks_mut(PIECE)) {
            rounding.quantize(src, &mut bytes[..src.len()]);
            dequantize(affine, &bytes[..src.len()], dst);
        }
    });
}

/// Expands dense rows of `width` integers. Each row has `groups` scales, which share it evenly.
pub fn dequantize_rows(
    format: Format,
    [width, groups]: [usize; 2],
    data: &[u8],
    scales: &[f32],
    dst: &mut [f32],
    threads: &ThreadGroup,
) {
    if dst.is_empty() {
        return;
    }
    assert!(width.is_multiple_of(groups), "the groups must divide a row");
    let (rows, size, group) = (dst.len() / width, format.row_size(width), width / groups);
    assert_dense("the data", data, &[rows, size]);
    assert_dense("the scales", scales, &[rows, groups]);

    for_each_row(width, dst, threads, &|row, dst| {
        let data = &data[row * size..][..size];
        for (index, dst) in dst.chunks_exact_mut(group).enumerate() {
            let scale = scales[row * groups + index];
            for (column, real) in (index * group..).zip(dst) {
                *real = f32::from(format.integer(column, |at| data[at])) * scale;
            }
        }
    });
}

fn for_each_row(
    width: usize,
    dst: &mut [f32],
    threads: &ThreadGroup,
    body: &(dyn Fn(usize, &mut [f32]) + Sync),
) {
    if dst.is_empty() {
        return;
    }
    assert!(dst.len().is_multiple_of(width), "the rows must be whole");
    let per_task = threads.items_per_task(dst.len() / width, width);
    threads.for_each_chunk(dst, per_task * width, &|task, dst| {
        for (row, dst) in (task * per_task..).zip(dst.chunks_exact_mut(width)) {
            body(row, dst);
        }
    });
}
