//! Matrix products.

mod batched;
pub(crate) mod blocks;
pub(crate) mod pack;
#[cfg(test)]
mod tests;
pub(crate) mod tile;

pub use batched::BatchedProduct;

use crate::epilogue::Epilogue;
use crate::memory::{Strided, assert_dense};
use crate::slab::{Slab, Weights};
use crate::threads::ThreadGroup;
use blocks::Blocks;
use pack::{pack_rows, packed_len, scale_panel};
use tile::{Product, tile_shape};

/// A constant `[k, n]` right operand, packed for this machine.
pub struct PackedMatrix {
    panels: Weights,
    k: usize,
    n: usize,
}

impl PackedMatrix {
    /// The most that a packed `[k, n]` matrix takes of a slab.
    pub fn footprint(k: usize, n: usize) -> usize {
        Weights::footprint(packed_len(k, n))
    }

    /// Packs the `[k, n]` matrix `b`, with column `j` multiplied by `scale[j]`. Weights stored as
    /// `[n, k]` have strides `[1, k]`.
    pub fn new(
        k: usize,
        n: usize,
        b: Strided<2>,
        scale: Option<&[f32]>,
        slab: &mut Slab,
        threads: &ThreadGroup,
    ) -> Self {
        b.assert_holds("the matrix", [k, n]);
        if let Some(scale) = scale {
            assert_dense("the scale", scale, &[n]);
        }

        let width = tile_shape()[1];
        let mut panels = Weights::within(slab, packed_len(k, n));
        threads.for_each_chunk(&mut panels, k * width, &|index, panel| {
            let columns = index * width..n.min((index + 1) * width);
            pack_rows(b, columns.clone(), panel);
            if let Some(scale) = scale {
                scale_panel(panel, &scale[columns]);
            }
        });
        Self { panels, k, n }
    }

    /// `[k, n]`
    pub fn shape(&self) -> [usize; 2] {
        [self.k, self.n]
    }

    /// Writes `epilogue(a * self)` to the dense `[m, n]` matrix `out`. Row `i` of the `[m, k]`
    /// matrix `a` starts at `i * a_stride`. This needs no scratch.
    pub fn multiply(
        &self,
        m: usize,
        a: &[f32],
        a_stride: usize,
        epilogue: Epilogue,
        out: &mut [f32],
        threads: &ThreadGroup,
    ) {
        let strides = [a_stride, 1];
        Strided { data: a, strides }.assert_holds("the left operand", [m, self.k]);
        assert_dense("the output", out, &[m, self.n]);
        epilogue.assert_fits(m, self.n);
        if out.is_empty() {
            return;
        }

        let product =
            Product::new(&self.panels, self.shape(), out.as_mut_ptr()).with_epilogue(&epilogue);
        let blocks = Blocks::new([m, self.k, self.n], 1, threads.threads());
        threads.for_each(blocks.count(), &|task, _| {
            let [rows, columns] = blocks.get(task);
            let block = product.begin_task(columns, task + 1 == blocks.count());
            // SAFETY: every operand's size was checked above, and blocks are disjoint.
            unsafe { block.sweep_dense(a.as_ptr(), a_stride, rows) };
        });
    }
}
