//! Products whose operands are both known only at run time.

use std::ops::Range;

use super::blocks::Blocks;
use super::pack::{pack, packed_len};
use super::tile::{MAX_ROWS, Product, tile_shape};
use crate::copy::copy_matrix;
use crate::epilogue::Epilogue;
use crate::memory::{SharedMut, Strided, assert_dense, volume};
use crate::reduce::dot;
use crate::simd::dispatch;
use crate::threads::{ThreadGroup, scratch_for};

/// `batch` products of an `[m, k]` and a `[k, n]` matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchedProduct {
    pub batch: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

impl BatchedProduct {
    pub fn scratch_len(&self, threads: usize) -> usize {
        scratch_for(self.panels_len() + volume(&[MAX_ROWS, self.k]), threads)
    }

    fn panels_len(&self) -> usize {
        packed_len(self.k, self.n.min(Blocks::most_columns(self.k)))
    }

    /// Writes `epilogue(a * b)` to the dense `[batch, m, n]` tensor `out`. `offsets(i)` gives where
    /// the matrices of product `i` start, in `a` and in `b`.
    #[allow(clippy::too_many_arguments)]
    pub fn run(
        &self,
        a: Strided<2>,
        b: Strided<2>,
        offsets: &(dyn Fn(usize) -> [usize; 2] + Sync),
        epilogue: Epilogue,
        out: &mut [f32],
        scratch: &mut [f32],
        threads: &ThreadGroup,
    ) {
        let Self { batch, m, k, n } = *self;
        assert_dense("the output", out, &[batch, m, n]);
        epilogue.assert_fits(volume(&[batch, m]), n);
        if out.is_empty() {
            return;
        }

        let out = SharedMut::new(out);
        let blocks = Blocks::new([m, k, n], batch, threads.threads());
        let (tasks, per_worker) = (batch * blocks.count(), self.scratch_len(1));
        threads.for_each_with_scratch(tasks, scratch, per_worker, &|task, scratch| {
            let index = task / blocks.count();
            let [rows, columns] = blocks.get(task % blocks.count());
            // Empty operands have no elements for an offset to point at.
            let [a_start, b_start] = if k == 0 { [0, 0] } else { offsets(index) };
            let (a, b) = (a.skip(a_start), b.skip(b_start));
            a.assert_holds("the left operand", [m, k]);
            b.assert_holds("the right operand", [k, n]);

            let (panels, gathered) = scratch.split_at_mut(self.panels_len());
            let whole = Product::new(panels, [k, n], out.at(0)).with_epilogue(&epilogue);
            let block = |first_row: usize, panels: &[f32]| Product {
                columns: columns.len(),
                panels: panels.as_ptr(),
                ..whole
                    .skip_rows(index * m + first_row)
                    .shift_output(columns.start)
            };

            if m <= 2 && k > 0 && a.strides[1] == 1 && b.strides[0] == 1 {
                for row in rows {
                    let start = (index * m + row) * n + columns.start;
                    // SAFETY: this row of the block lies in the output, and blocks are disjoint.
                    let out = unsafe { out.slice(start, columns.len()) };
                    dot_row(&a.data[row * a.strides[0]..][..k], b, columns.clone(), out);
                    epilogue.apply(start, columns.start, out);
                }
                return;
            }

            pack(b, k, columns.clone(), panels);
            if a.strides[1] == 1 || k <= 1 {
                // SAFETY: the sizes were checked above, `panels` holds these columns, and blocks
                // are disjoint.
                return unsafe {
                    block(0, panels).sweep_dense(a.data.as_ptr(), a.strides[0], rows)
                };
            }

            let height = tile_shape()[0];
            for first in rows.clone().step_by(height) {
                let height = height.min(rows.end - first);
                copy_matrix(a.skip(first * a.strides[0]), [height, k], gathered, k);
                // SAFETY: as above, and `gathered` holds these rows densely.
                unsafe { block(first, panels).sweep_dense(gathered.as_ptr(), k, 0..height) };
            }
        });
    }
}

/// One row of a product whose right operand has dense columns, where packing would cost more than
/// the arithmetic.
fn dot_row(a: &[f32], b: Strided<2>, columns: Range<usize>, out: &mut [f32]) {
    dispatch!(|isa| for (out, column) in out.iter_mut().zip(columns) {
        *out = dot(isa, a, &b.data[column * b.strides[1]..][..a.len()]);
    });
}
