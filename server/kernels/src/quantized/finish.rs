//! Takes a contraction's sums, while they are in the first-level cache, to its output.

use super::Output;
use super::convert::Rounding;
use crate::epilogue::Epilogue;
use crate::memory::{SharedMut, volume};
use crate::simd::integer::IntegerIsa;

pub(super) struct Finish<'a> {
    epilogue: Epilogue<'a>,
    destination: Destination,
    columns: usize,
}

enum Destination {
    Float(SharedMut<f32>),
    Quantized(SharedMut<i8>, Rounding),
    /// The rounding stands for all of the epilogue but its bias.
    Fused(SharedMut<i8>, Rounding),
}

impl<'a> Finish<'a> {
    /// `None` if the output is empty.
    #[track_caller]
    pub(super) fn new(
        [rows, columns]: [usize; 2],
        epilogue: Epilogue<'a>,
        out: Output<'a>,
    ) -> Option<Self> {
        let len = volume(&[rows, columns]);
        assert_eq!(out.len(), len, "the output is not {rows} by {columns}");
        epilogue.assert_fits(rows, columns);

        let destination = match out {
            Output::Float(out) => Destination::Float(SharedMut::new(out)),
            Output::Quantized(out, quantizer) => {
                let (out, rounding) = (SharedMut::new(out), Rounding::new(quantizer));
                if epilogue.residual.is_some() || epilogue.activation.is_deferred() {
                    Destination::Quantized(out, rounding)
                } else {
                    let bounds = epilogue.activation.bounds();
                    Destination::Fused(out, bounds.map_or(rounding, |b| rounding.after_clamp(b)))
                }
            }
        };
        (len > 0).then_some(Self {
            epilogue,
            destination,
            columns,
        })
    }

    /// Finishes `sums * factor`, the part of `row` from `column` on. It may overwrite `sums`.
    ///
    /// # Safety
    /// That part lies in the output, and no other task writes it.
    #[inline(always)]
    pub(super) unsafe fn row<S: IntegerIsa>(
        &self,
        isa: S,
        [row, column]: [usize; 2],
        factor: f32,
        sums: &mut [f32],
    ) {
        let (offset, len) = (row * self.columns + column, sums.len());
        // SAFETY: the caller's contract.
        unsafe {
            match &self.destination {
                Destination::Fused(out, rounding) => {
                    let bias = self.epilogue.bias.map(|bias| &bias[column..][..len]);
                    rounding.apply(isa, sums, factor, bias, out.slice(offset, len));
                }
                Destination::Quantized(out, rounding) => {
                    sums.iter_mut().for_each(|sum| *sum *= factor);
                    self.epilogue.apply(offset, column, sums);
                    rounding.quantize(sums, out.slice(offset, len));
                }
                Destination::Float(out) => {
                    let out = out.slice(offset, len);
                    (out.iter_mut().zip(sums)).for_each(|(out, sum)| *out = *sum * factor);
                    self.epilogue.apply(offset, column, out);
                }
            }
        }
    }
}
