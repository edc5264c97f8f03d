//! Scaled dot-product attention, a few rows of scores at a time.

mod scores;
#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::gemm::pack::{pack, packed_len, padded_columns};
use crate::gemm::tile::{MAX_ROWS, Product, tile_shape};
use crate::memory::{LINE, SharedMut, Strided, assert_dense, volume};
use crate::reduce::dot;
use crate::simd::{CHAINS, Isa, dispatch, prefetch};
use crate::threads::{ThreadGroup, scratch_for, share};
use scores::normalize;

/// With no more queries than this for a head of keys, packing costs more than it saves.
const FEW_QUERIES: usize = 4;

/// Register tiles in a block of queries.
const BLOCK_TILES: usize = 4;

/// Elements of packed keys or values that fit the first-level cache beside a block of queries.
const PART: usize = 4096;

/// The fewest multiplications that are worth another thread.
const WORK: usize = 32 * 1024;

/// `softmax(scale * Q K^T + mask) V`
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    /// A multiple of `key_heads`. Consecutive heads share a head of keys and values.
    pub heads: usize,
    pub key_heads: usize,
    pub depth: usize,
    pub value_depth: usize,
    pub scale: f32,
    /// Query `i` sees only the keys up to `i`.
    pub causal: bool,
    /// A row whose scores are all minus infinity gives zeros rather than NaN.
    pub zero_masked_rows: bool,
    /// A mask entry other than zero takes the score's place, and is not added to it.
    pub mask_replaces: bool,
}

/// The matrices of one head of one batch entry.
struct Head<'a> {
    q: Strided<'a, 2>,
    k: Strided<'a, 2>,
    v: Strided<'a, 2>,
    mask: Option<Strided<'a, 2>>,
    out: &'a SharedMut<f32>,
    out_start: usize,
}

impl Head<'_> {
    /// Fetches one row of the next head's operands, if heads are adjacent in memory. The processor
    /// does not foresee such short runs so far apart.
    #[inline(always)]
    fn prefetch_next(&self, op: &Attention, row: usize) {
        for (matrix, depth) in [
            (self.q, op.depth),
            (self.k, op.depth),
            (self.v, op.value_depth),
        ] {
            let start = row.wrapping_mul(matrix.strides[0]).wrapping_add(depth);
            for at in (0..depth).step_by(LINE) {
                prefetch(matrix.data.as_ptr().wrapping_add(start).wrapping_add(at));
            }
        }
    }
}

impl Attention {
    pub fn scratch_len(&self, threads: usize) -> usize {
        scratch_for(self.scratch_parts().iter().sum(), threads)
    }

    /// Packed keys, packed values, and scores.
    fn scratch_parts(&self) -> [usize; 3] {
        let keys = self.visible_keys(self.queries);
        if self.has_few_queries() {
            return [0, 0, keys];
        }
        [
            packed_len(self.depth, keys),
            packed_len(keys, self.value_depth),
            volume(&[BLOCK_TILES * tile_shape()[0], padded_columns(keys)]),
        ]
        .map(|len| len.next_multiple_of(LINE))
    }

    fn group(&self) -> usize {
        self.heads / self.key_heads.max(1)
    }

    fn has_few_queries(&self) -> bool {
        self.queries.saturating_mul(self.group()) <= FEW_QUERIES
    }

    /// How many keys the first `queries` queries see.
    fn visible_keys(&self, queries: usize) -> usize {
        if self.causal {
            self.keys.min(queries)
        } else {
            self.keys
        }
    }

    /// Writes the dense `[batch, queries, heads, value_depth]` tensor `out`.
    ///
    /// `q` is `[batch, queries, heads, depth]`, `k` is `[batch, keys, key_heads, depth]`, `v` is
    /// `[batch, keys, key_heads, value_depth]`, and the additive `mask` is
    /// `[batch, heads, queries, keys]`. The last stride of each is 1; the mask's may also be 0.
    /// With no keys, the output is zero.
    pub fn run(
        &self,
        [q, k, v]: [Strided<4>; 3],
        mask: Option<Strided<4>>,
        out: &mut [f32],
        scratch: &mut [f32],
        threads: &ThreadGroup,
    ) {
        self.assert_fits([q, k, v], mask, out);
        if out.is_empty() || self.keys == 0 {
            return out.fill(0.0);
        }

        // A task packs one head of keys and values, and takes some of the queries that use it.
        let (group, key_heads) = (self.group(), self.batch * self.key_heads);
        let block_rows = BLOCK_TILES * tile_shape()[0];
        let blocks = self.queries.div_ceil(block_rows);
        let parts = match threads.threads() {
            1 => 1,
            count => (2 * count).div_ceil(key_heads).min(group * blocks),
        };
        let work = (out.len() * 2).saturating_mul(self.keys);
        let tasks = (key_heads * parts).min(work.div_ceil(WORK));

        let out = SharedMut::new(out);
        threads.for_each_with_scratch(tasks, scratch, self.scratch_len(1), &|task, scratch| {
            let [keys_len, values_len, _] = self.scratch_parts();
            let (keys, scratch) = scratch.split_at_mut(keys_len);
            let (values, scores) = scratch.split_at_mut(values_len);

            for unit in share(key_heads * parts, tasks, task) {
                let (entry, key_head) =
                    (unit / parts / self.key_heads, unit / parts % self.key_heads);
                // Interleaved, since causal blocks grow more costly as they go.
                let items = (unit % parts..group * blocks).step_by(parts);
                for (index, item) in items.enumerate() {
                    let head = key_head * group + item / blocks;
                    let head = Head {
                        q: matrix(q, entry, 2, head),
                        k: matrix(k, entry, 2, key_head),
                        v: matrix(v, entry, 2, key_head),
                        mask: mask.map(|mask| matrix(mask, entry, 1, head)),
                        out: &out,
                        out_start: (entry * self.queries * self.heads + head) * self.value_depth,
                    };
                    let rows = share(self.queries, blocks, item % blocks);
                    if self.has_few_queries() {
                        // SAFETY: the sizes were checked, and each block belongs to one task.
                        dispatch!(|isa| unsafe { self.single_rows(isa, &head, rows, scores) });
                        continue;
                    }
                    if index == 0 {
                        self.pack(&head, keys, values);
                    }
                    // SAFETY: as above, and this head's keys and values are packed.
                    unsafe { self.block(&head, rows, keys, values, scores) };
                }
            }
        });
    }

    fn assert_fits(&self, [q, k, v]: [Strided<4>; 3], mask: Option<Strided<4>>, out: &[f32]) {
        let Self {
            batch,
            queries,
            keys,
            heads,
            key_heads,
            depth,
            value_depth,
            ..
        } = *self;
        assert!(
            heads.is_multiple_of(key_heads),
            "{heads} heads cannot share {key_heads} heads of keys"
        );
        assert_dense("the output", out, &[batch, queries, heads, value_depth]);
        for (name, tensor, shape) in [
            ("the query", q, [batch, queries, heads, depth]),
            ("the key", k, [batch, keys, key_heads, depth]),
            ("the value", v, [batch, keys, key_heads, value_depth]),
        ] {
            tensor.assert_holds(name, shape);
            assert!(
                tensor.strides[3] == 1 || shape[3] <= 1,
                "{name} needs a last stride of 1"
            );
        }
        if let Some(mask) = mask {
            mask.assert_holds("the mask", [batch, heads, queries, keys]);
            assert!(
                mask.strides[3] <= 1 || keys <= 1,
                "the mask needs a last stride of 0 or 1"
            );
        }
    }

    fn pack(&self, head: &Head, keys: &mut [f32], values: &mut [f32]) {
        let visible = self.visible_keys(self.queries);
        let transposed = Strided {
            strides: [1, head.k.strides[0]],
            ..head.k
        };
        pack(transposed, self.depth, 0..visible, keys);
        pack(head.v, visible, 0..self.value_depth, values);
    }

    /// # Safety
    /// `head` fits `self`, nothing else uses its `rows` of the output, and the three slices are
    /// the [`Self::scratch_parts`], with the head packed in them.
    unsafe fn block(
        &self,
        head: &Head,
        rows: Range<usize>,
        keys: &[f32],
        values: &[f32],
        scores: &mut [f32],
    ) {
        let (packed, visible) = (self.visible_keys(self.queries), self.visible_keys(rows.end));
        // Whole panels, as they were packed.
        let stride = padded_columns(packed).min(visible.next_multiple_of(tile_shape()[1]));
        let q = head
            .q
            .data
            .as_ptr()
            .wrapping_add(rows.start * head.q.strides[0]);
        let product = Product::new(keys, [self.depth, stride], scores.as_mut_ptr());
        // SAFETY: the caller's contract; `scores` has room for a block of padded rows.
        unsafe { sweep_in_parts(product, q, head.q.strides[0], rows.len()) };

        // A pass at a time over the whole block, so that no row waits for its own maximum or sum.
        let mut totals = [0.0; BLOCK_TILES * MAX_ROWS];
        dispatch!(|isa| {
            let mut lanes = [isa.splat(0.0); BLOCK_TILES * MAX_ROWS];
            let mut maxima = [0.0; BLOCK_TILES * MAX_ROWS];
            for (index, row) in rows.clone().enumerate() {
                lanes[index] = self.adjust(isa, head, row, &mut scores[index * stride..][..stride]);
            }
            for index in 0..rows.len() {
                maxima[index] = lanes[index].largest();
            }
            for (index, row) in rows.clone().enumerate() {
                head.prefetch_next(self, row);
                lanes[index] =
                    self.weigh(isa, &mut scores[index * stride..][..stride], maxima[index]);
            }
            for index in 0..rows.len() {
                totals[index] = lanes[index].sum();
            }
        });

        let out_stride = self.heads * self.value_depth;
        let out = head.out.at(head.out_start + rows.start * out_stride);
        let product = Product {
            packed_depth: packed,
            stride: out_stride,
            ..Product::new(values, [visible, self.value_depth], out)
        };
        // SAFETY: the caller's contract; `visible` is at most `stride` and `packed`.
        unsafe { sweep_in_parts(product, scores.as_ptr(), stride, rows.len()) };

        dispatch!(|isa| for (row, total) in rows.zip(totals) {
            // SAFETY: the caller's contract.
            normalize(isa, unsafe { self.out_row(head, row) }, total);
        });
    }

    /// Attends straight from the keys and values, as a decoder's step does.
    ///
    /// # Safety
    /// `head` fits `self`, and nothing else uses its `rows` of the output.
    #[inline(always)]
    unsafe fn single_rows<S: Isa>(
        &self,
        isa: S,
        head: &Head,
        rows: Range<usize>,
        scores: &mut [f32],
    ) {
        for row in rows {
            let scores = &mut scores[..self.visible_keys(row + 1)];
            let q = &head.q.data[row * head.q.strides[0]..][..self.depth];
            for (key, score) in scores.iter_mut().enumerate() {
                *score = dot(
                    isa,
                    q,
                    &head.k.data[key * head.k.strides[0]..][..self.depth],
                );
            }
            let max = self.adjust(isa, head, row, scores).largest();
            let total = self.weigh(isa, scores, max).sum();

            // SAFETY: the caller's contract.
            let out = unsafe { self.out_row(head, row) };
            let wide = out.len() - out.len() % (CHAINS * S::LANES);
            for at in (0..wide).step_by(CHAINS * S::LANES) {
                mix::<S, CHAINS>(
                    isa,
                    scores,
                    head.v.skip(at),
                    &mut out[at..][..CHAINS * S::LANES],
                );
            }
            for (index, out) in out[wide..].chunks_mut(S::LANES).enumerate() {
                mix::<S, 1>(isa, scores, head.v.skip(wide + index * S::LANES), out);
            }
            normalize(isa, out, total);
        }
    }

    /// # Safety
    /// `head` fits `self`, and nothing else uses this row of its output.
    unsafe fn out_row<'a>(&self, head: &Head, row: usize) -> &'a mut [f32] {
        let start = head.out_start + row * self.heads * self.value_depth;
        // SAFETY: the caller's contract.
        unsafe { head.out.slice(start, self.value_depth) }
    }
}

/// A few panels at a time, which stay in cache for all the rows however many keys there are.
///
/// # Safety
/// As for [`Product::sweep_dense`].
unsafe fn sweep_in_parts(product: Product, a: *const f32, a_stride: usize, rows: usize) {
    let panel = tile_shape()[1];
    let width = (PART / panel / product.depth.max(1)).max(1) * panel;
    for first in (0..product.columns).step_by(width) {
        let part = product.select(first..product.columns.min(first + width));
        // SAFETY: the caller's contract.
        unsafe { part.sweep_dense(a, a_stride, 0..rows) };
    }
}

/// The matrix of one batch entry and head, whose heads lie along `head_axis`, 1 or 2.
fn matrix(tensor: Strided<4>, entry: usize, head_axis: usize, head: usize) -> Strided<2> {
    // A depth of zero leaves nothing for the strides to point at.
    let strides = if tensor.data.is_empty() {
        [0; 4]
    } else {
        tensor.strides
    };
    Strided {
        data: &tensor.data[entry * strides[0] + head * strides[head_axis]..],
        strides: [strides[3 - head_axis], strides[3]],
    }
}

/// Sums the rows of `values` by their `weights`.
#[inline(always)]
fn mix<S: Isa, const VECTORS: usize>(isa: S, weights: &[f32], values: Strided<2>, out: &mut [f32]) {
    let mut sums = [isa.splat(0.0); VECTORS];
    for (key, &weight) in weights.iter().enumerate() {
        let row = &values.data[key * values.strides[0]..][..out.len()];
        for v in 0..VECTORS {
            sums[v] = isa
                .read(&row[v * S::LANES..])
                .mul_add(isa.splat(weight), sums[v]);
        }
    }
    for v in 0..VECTORS {
        sums[v].write(&mut out[v * S::LANES..]);
    }
}
