//! Matrices of weights that stay as narrow as they were stored.

use super::finish::Finish;
use super::panels::{Format, Panels, Shape};
use super::patches::{Patches, dynamic_scratch_len};
use super::{Input, Output, floats, product};
use crate::epilogue::Epilogue;
use crate::memory::{Strided, assert_dense, extent};
use crate::threads::ThreadGroup;
use crate::window::{Images, Window};

/// A `[k, n]` right operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixSpec {
    pub format: Format,
    pub k: usize,
    pub n: usize,
    /// The scales of each column, which share it evenly. Half precision has 1.
    pub groups: usize,
}

impl MatrixSpec {
    /// The bytes that packing allocates.
    pub fn footprint(&self) -> usize {
        self.shape().footprint()
    }

    /// For [`NarrowMatrix::multiply`] of `m` rows.
    pub fn scratch_len(&self, m: usize, dynamic: bool, threads: usize) -> usize {
        let rounded = dynamic_scratch_len(if dynamic { m } else { 0 }, self.k);
        rounded + product::scratch_len(&self.shape(), m, threads)
    }

    /// For [`NarrowMatrix::multiply_floats`] of `m` rows.
    pub fn float_scratch_len(&self, m: usize, threads: usize) -> usize {
        floats::scratch_len(&self.shape(), m, threads)
    }

    fn shape(&self) -> Shape {
        let Self { k, groups, .. } = *self;
        assert!(
            groups > 0 && k % groups == 0,
            "{groups} groups do not divide {k} rows"
        );
        Shape {
            format: self.format,
            copies: 1,
            columns: self.n,
            groups,
            group_len: k / groups,
        }
    }
}

pub struct NarrowMatrix {
    panels: Panels,
}

impl NarrowMatrix {
    /// Packs integers. `data` holds the bytes of each of the `n` columns, and `scales` is dense
    /// `[n, groups]`.
    pub fn quantized(spec: MatrixSpec, data: Strided<2, u8>, scales: &[f32]) -> Self {
        let (format, [outer, inner]) = (spec.format, data.strides);
        assert!(format.is_integer(), "{format:?} holds no integers");
        data.assert_holds("the matrix", [spec.n, format.row_size(spec.k)]);
        assert_dense("the scales", scales, &[spec.n, spec.groups]);

        let read = |column: usize, bits: &mut [u16]| {
            for (row, bits) in bits.iter_mut().enumerate() {
                *bits = format.integer(row, |at| data.data[column * outer + at * inner]) as u16;
            }
        };
        let panels = Panels::new(spec.shape(), read, |index| scales[index]);
        Self { panels }
    }

    /// Packs the bits of a `[k, n]` matrix of half precision.
    pub fn half(spec: MatrixSpec, data: Strided<2, u16>) -> Self {
        let format = spec.format;
        assert!(!format.is_integer(), "{format:?} is no half precision");
        data.assert_holds("the matrix", [spec.k, spec.n]);

        let read = |column: usize, bits: &mut [u16]| {
            for (row, bits) in bits.iter_mut().enumerate() {
                *bits = data.data[row * data.strides[0] + column * data.strides[1]];
            }
        };
        let panels = Panels::new(spec.shape(), read, |_| 1.0);
        Self { panels }
    }

    /// Writes `epilogue(a * self)` to `out`, by integer arithmetic. Row `i` of the `[m, k]` matrix
    /// `a` starts at `i * a_stride`.
    pub fn multiply(
        &self,
        [m, a_stride]: [usize; 2],
        a: Input,
        epilogue: Epilogue,
        out: Output,
        scratch: &mut [f32],
        threads: &ThreadGroup,
    ) {
        let shape = &self.panels.shape;
        assert!(shape.format.is_integer(), "the weights are no integers");
        let Some(finish) = self.check([m, a_stride], a.len(), epilogue, out) else {
            return;
        };

        let images = Images {
            batch: m,
            input: [1, 1],
            output: [1, 1],
        };
        let (geometry, pixel) = ((images, Window::POINT), [shape.depth(), a_stride]);
        let (patches, scratch) = Patches::new(a, geometry, pixel, scratch, threads);
        product::run(&self.panels, &patches, &finish, scratch, threads);
    }

    /// The same for floats that are not rounded.
    pub fn multiply_floats(
        &self,
        [m, a_stride]: [usize; 2],
        a: &[f32],
        epilogue: Epilogue,
        out: Output,
        scratch: &mut [f32],
        threads: &ThreadGroup,
    ) {
        if let Some(finish) = self.check([m, a_stride], a.len(), epilogue, out) {
            floats::run(&self.panels, (m, a, a_stride), &finish, scratch, threads);
        }
    }

    #[track_caller]
    fn check<'a>(
        &self,
        [m, a_stride]: [usize; 2],
        a_len: usize,
        epilogue: Epilogue<'a>,
        out: Output<'a>,
    ) -> Option<Finish<'a>> {
        let (k, n) = (self.panels.shape.depth(), self.panels.shape.columns);
        assert!(
            extent(&[m, k], &[a_stride, 1]) <= a_len,
            "the left operand has {a_len} elements, too few for {m} rows of {k}"
        );
        Finish::new([m, n], epilogue, out)
    }
}
