//! The register tile that every matrix product, dense convolution and attention runs on.
//!
//! The left operand is never packed. A tile reads its rows through a table of pointers, one set for
//! each *tap*, so a convolution is a product whose table points into the image.

use std::ops::Range;
use std::ptr::null;

use crate::elementwise::apply_to_tile;
use crate::epilogue::{Activation, Epilogue};
use crate::memory::LINE;
use crate::simd::{Isa, MAX_LANES, Vector, prefetch, prefetch_to_write, with_isa};

/// The most rows that a tile has on any instruction set.
pub(crate) const MAX_ROWS: usize = 8;

const UNROLL: usize = 4;

/// Where each row of a tile starts, for one tap. Tables may lie in scratch, so it is as loosely
/// aligned as an `f32`.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct RowStarts(pub [*const f32; MAX_ROWS]);

impl RowStarts {
    /// A tap that adds nothing.
    pub(crate) const ABSENT: Self = Self([null(); MAX_ROWS]);
}

/// The rows of a tile, and the columns of a panel.
pub(crate) fn tile_shape() -> [usize; 2] {
    with_isa!(|isa| isa.tile())
}

/// A product with a packed right operand, as raw pointers. A null pointer is an absent term.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub taps: usize,
    /// The length of a row at each tap.
    pub depth: usize,
    pub columns: usize,
    pub panels: *const f32,
    /// The rows that were packed: at least `taps * depth`.
    pub packed_depth: usize,
    pub out: *mut f32,
    /// The row stride of `out` and of `residual`.
    pub stride: usize,
    pub bias: *const f32,
    pub residual: *const f32,
    pub activation: Activation,
    /// Weights that will be needed next, to fetch from memory in the shadow of this product.
    pub upcoming: (*const f32, usize),
}

// SAFETY: this only carries addresses; the functions that follow them are unsafe.
unsafe impl Sync for Product {}

impl Product {
    /// A plain product, with one tap and no epilogue.
    pub(crate) fn new(panels: &[f32], [depth, columns]: [usize; 2], out: *mut f32) -> Self {
        Self {
            taps: 1,
            depth,
            columns,
            panels: panels.as_ptr(),
            packed_depth: depth,
            out,
            stride: columns,
            bias: null(),
            residual: null(),
            activation: Activation::None,
            upcoming: (panels.as_ptr(), 0),
        }
    }

    pub(crate) fn with_epilogue(self, epilogue: &Epilogue) -> Self {
        Self {
            bias: epilogue.bias.map_or(null(), <[f32]>::as_ptr),
            residual: epilogue.residual.map_or(null(), <[f32]>::as_ptr),
            activation: epilogue.activation,
            ..self
        }
    }

    /// Moves the output and the residual down by `rows`.
    pub(crate) fn skip_rows(self, rows: usize) -> Self {
        Self {
            out: self.out.wrapping_add(rows * self.stride),
            residual: advance(self.residual, rows * self.stride),
            ..self
        }
    }

    /// Moves the output and the epilogue right by `columns`, but not the weights.
    pub(crate) fn shift_output(self, columns: usize) -> Self {
        Self {
            out: self.out.wrapping_add(columns),
            bias: advance(self.bias, columns),
            residual: advance(self.residual, columns),
            ..self
        }
    }

    /// Narrows to `columns`, which start at a panel, and expects as many again to come next.
    pub(crate) fn select(self, columns: Range<usize>) -> Self {
        let panel = |column: usize| self.panels.wrapping_add(column * self.packed_depth);
        let upcoming = columns.len().min(self.columns - columns.end);
        Self {
            columns: columns.len(),
            panels: panel(columns.start),
            upcoming: (panel(columns.end), upcoming * self.packed_depth),
            ..self.shift_output(columns.start)
        }
    }

    /// [`Self::select`], for a task whose weights and bias come from memory. The `last` of a step
    /// expects what follows them in their slab, which is usually the next step's.
    pub(crate) fn begin_task(self, columns: Range<usize>, last: bool) -> Self {
        let mut task = self.select(columns);
        if last {
            task.upcoming.1 = task.columns * task.packed_depth;
        }
        if !task.bias.is_null() {
            for column in (0..task.columns).step_by(LINE) {
                prefetch(task.bias.wrapping_add(column));
            }
        }
        task
    }

    /// Computes `rows` of the output, from a matrix whose row `r` starts at `a + r * a_stride`.
    ///
    /// # Safety
    /// As for [`Self::sweep`]; there is one tap.
    pub(crate) unsafe fn sweep_dense(&self, a: *const f32, a_stride: usize, rows: Range<usize>) {
        if rows.is_empty() {
            return;
        }
        let table = RowStarts(std::array::from_fn(|r| {
            a.wrapping_add(r.wrapping_mul(a_stride))
        }));
        let mut tile = Tile::<true>::first(self, rows.clone(), a_stride);
        (tile.table, tile.shift) = (&table, rows.start.wrapping_mul(a_stride));
        if tile.follows_rows {
            let next = rows.start + tile_shape()[0];
            tile.ahead[1] = a.wrapping_add(next.wrapping_mul(a_stride));
        }

        for (height, count) in even_tiles(rows.len()) {
            // SAFETY: the caller's contract, for these rows.
            unsafe { with_isa!(|isa| tile.run(isa, height, count)) };
        }
    }

    /// Computes `rows` of the output, a tile at a time. `locate` gives the table of the next so many.
    ///
    /// # Safety
    /// Each table has `taps` entries, each absent or readable for `depth` elements. `panels`
    /// holds a packed `[packed_depth, columns]` matrix. The bias, and `rows` of the residual and
    /// the output, are valid for `columns`, and nothing else uses that part of the output.
    #[inline]
    pub(crate) unsafe fn sweep(
        &self,
        rows: Range<usize>,
        mut locate: impl FnMut(usize) -> *const RowStarts,
    ) {
        if rows.is_empty() {
            return;
        }
        let mut tile = Tile::<false>::first(self, rows.clone(), 0);
        for (height, count) in even_tiles(rows.len()) {
            for _ in 0..count {
                tile.table = locate(height);
                // SAFETY: the caller's contract, for these rows.
                unsafe { with_isa!(|isa| tile.run(isa, height, 1)) };
            }
        }
    }
}

/// Two heights of tiles and how many there are of each, since a last tile of one or two rows would
/// wait on its own sums.
#[inline]
fn even_tiles(rows: usize) -> impl Iterator<Item = (usize, usize)> {
    let tiles = rows.div_ceil(tile_shape()[0]);
    let (height, taller) = (rows / tiles, rows % tiles);
    ([(height + 1, taller), (height, tiles - taller)].into_iter()).filter(|&(_, count)| count > 0)
}

fn advance(optional: *const f32, by: usize) -> *const f32 {
    optional.wrapping_add(if optional.is_null() { 0 } else { by })
}

/// A few rows of a [`Product`]. Its methods share the contract of [`Product::sweep`]. A `DENSE` one
/// has one tap, which is never absent.
struct Tile<'a, const DENSE: bool> {
    product: &'a Product,
    table: *const RowStarts,
    /// How far past the table's pointers the rows start, and how much further with each row.
    shift: usize,
    row_shift: usize,
    /// Of the first row, in the output and the residual.
    offset: usize,
    /// The rows of the sweep from here on.
    left: usize,
    /// Two streams to prefetch. The first is of upcoming weights.
    ahead: [*const f32; 2],
    /// How far each moves in an unrolled step: at most a line.
    pace: [usize; 2],
    /// Whether the second is of the next tile's rows, and not of more weights.
    follows_rows: bool,
}

impl<'a, const DENSE: bool> Tile<'a, DENSE> {
    /// The first of some `rows`, which has no table yet.
    #[inline]
    fn first(product: &'a Product, rows: Range<usize>, row_shift: usize) -> Self {
        let [tile_rows, width] = tile_shape();
        let tiles = rows.len().div_ceil(tile_rows);
        let steps = product.columns.div_ceil(width) * product.taps * (product.depth / UNROLL);
        let (upcoming, len) = product.upcoming;
        let pace = len.div_ceil((steps * tiles).max(1));
        // A lone tile is already waiting on memory, and more requests would only delay its own.
        let (second, pace, follows_rows) = if pace > LINE && tiles > 1 {
            (upcoming.wrapping_add(len / 2), [pace.div_ceil(2); 2], false)
        } else if row_shift == product.depth {
            let row_pace = (tile_rows * row_shift).div_ceil(steps.max(1));
            (upcoming, [pace, row_pace], true)
        } else {
            (upcoming, [pace, 0], false)
        };
        Self {
            product,
            table: null(),
            shift: 0,
            row_shift,
            offset: rows.start * product.stride,
            left: rows.len(),
            ahead: [upcoming, second],
            pace: pace.map(|pace| pace.min(LINE)),
            follows_rows,
        }
    }

    /// Computes `count` tiles, and moves on past them.
    #[inline(always)]
    unsafe fn run<S: Isa>(&mut self, isa: S, height: usize, count: usize) {
        // SAFETY: the caller's contract.
        unsafe {
            match height {
                1 => self.rows::<S, 1>(isa, count),
                2 => self.rows::<S, 2>(isa, count),
                3 if const { S::TILE_ROWS >= 3 } => self.rows::<S, 3>(isa, count),
                4 if const { S::TILE_ROWS >= 4 } => self.rows::<S, 4>(isa, count),
                5 if const { S::TILE_ROWS >= 5 } => self.rows::<S, 5>(isa, count),
                6 if const { S::TILE_ROWS >= 6 } => self.rows::<S, 6>(isa, count),
                7 if const { S::TILE_ROWS >= 7 } => self.rows::<S, 7>(isa, count),
                8 if const { S::TILE_ROWS >= 8 } => self.rows::<S, 8>(isa, count),
                _ => unreachable!("a tile of {height} rows"),
            }
        }
    }

    #[inline(always)]
    unsafe fn rows<S: Isa, const ROWS: usize>(&mut self, isa: S, count: usize) {
        isa.enter(
            #[inline(always)]
            || {
                for _ in 0..count {
                    // SAFETY: the caller's contract.
                    unsafe {
                        if const { S::TILE_VECTORS == 4 } {
                            self.panels::<S, ROWS, 4, 2>(isa);
                        } else {
                            self.panels::<S, ROWS, 2, 1>(isa);
                        }
                        if self.product.activation.is_deferred() {
                            self.activate(ROWS);
                        }
                    }
                    let shift = self.row_shift.wrapping_mul(ROWS);
                    self.shift = self.shift.wrapping_add(shift);
                    self.offset += ROWS * self.product.stride;
                    self.left -= ROWS;
                }
            },
        );
    }

    #[inline(never)]
    unsafe fn activate(&self, rows: usize) {
        let product = self.product;
        let start = product.out.wrapping_add(self.offset);
        let size = [rows, product.columns];
        // SAFETY: this part of the output is the caller's, and was just written.
        unsafe { apply_to_tile(product.activation, start, size, product.stride) };
    }

    #[inline(always)]
    unsafe fn panels<S: Isa, const ROWS: usize, const FULL: usize, const HALF: usize>(
        &mut self,
        isa: S,
    ) {
        let (columns, mut column, mut ahead) = (self.product.columns, 0, self.ahead);
        // SAFETY: the caller's contract. Only a last panel of at most half the width is narrow.
        unsafe {
            while column + HALF * S::LANES < columns {
                let sums = self.accumulate::<S, ROWS, FULL>(isa, column, &mut ahead);
                self.finish(isa, sums, column);
                column += FULL * S::LANES;
            }
            if column < columns {
                let sums = self.accumulate::<S, ROWS, HALF>(isa, column, &mut ahead);
                self.finish(isa, sums, column);
            }
        }
        if self.follows_rows {
            ahead[1] = self.ahead[1].wrapping_add(ROWS * self.row_shift);
        }
        self.ahead = ahead;
    }

    #[inline(always)]
    unsafe fn accumulate<S: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: S,
        column: usize,
        ahead: &mut [*const f32; 2],
    ) -> [[Vector<S>; VECTORS]; ROWS] {
        let Product { taps, depth, .. } = *self.product;
        let (width, [pace, row_pace]) = (VECTORS * S::LANES, self.pace);
        let mut sums = [[isa.splat(0.0); VECTORS]; ROWS];
        self.prefetch_epilogue::<ROWS>(column, width);

        // SAFETY: the caller's contract: `k` stays within the rows, and `b` moves one packed row for
        // each of the `taps * depth` steps.
        unsafe {
            let mut b = self.product.panels.add(column * self.product.packed_depth);
            for tap in 0..if DENSE { 1 } else { taps } {
                let a = (*self.table.add(tap)).0;
                if !DENSE && a[0].is_null() {
                    b = b.add(depth * width);
                    continue;
                }
                let (mut k, end) = (self.shift, self.shift + depth);
                let unrolled = end - depth % UNROLL;
                while k != unrolled {
                    prefetch(ahead[0]);
                    prefetch(ahead[1]);
                    *ahead = [ahead[0].wrapping_add(pace), ahead[1].wrapping_add(row_pace)];
                    for step in 0..UNROLL {
                        rank_one(isa, &mut sums, &a, k + step, b.add(step * width));
                    }
                    b = b.add(UNROLL * width);
                    k += UNROLL;
                }
                while k < end {
                    rank_one(isa, &mut sums, &a, k, b);
                    b = b.add(width);
                    k += 1;
                }
            }
        }
        sums
    }

    /// Fetches this tile's residual and the next tile's output, while the sums are computed.
    #[inline(always)]
    fn prefetch_epilogue<const ROWS: usize>(&self, column: usize, width: usize) {
        let Product {
            out,
            residual,
            stride,
            ..
        } = *self.product;
        let next = self.offset + if self.left > ROWS { ROWS * stride } else { 0 };
        for line in 0..width.div_ceil(LINE) {
            let column = column + line * LINE;
            for r in 0..ROWS {
                prefetch_to_write(out.wrapping_add(next + r * stride + column));
            }
            if !residual.is_null() {
                for r in 0..ROWS {
                    prefetch(residual.wrapping_add(self.offset + r * stride + column));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<S: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: S,
        mut sums: [[Vector<S>; VECTORS]; ROWS],
        column: usize,
    ) {
        let product = *self.product;
        let offset = self.offset + column;

        // SAFETY: the caller's contract; whole vectors are used only where all their columns exist.
        unsafe {
            if column + VECTORS * S::LANES > product.columns {
                let mut spilled = [[0.0; 2 * MAX_LANES]; ROWS];
                for r in 0..ROWS {
                    for v in 0..VECTORS {
                        sums[r][v].write(&mut spilled[r][v * S::LANES..]);
                    }
                }
                return self.finish_ragged(isa, &spilled, column);
            }

            if !product.bias.is_null() {
                for v in 0..VECTORS {
                    let bias = isa.load(product.bias.add(column + v * S::LANES));
                    for r in 0..ROWS {
                        sums[r][v] = sums[r][v] + bias;
                    }
                }
            }
            if !product.residual.is_null() {
                for r in 0..ROWS {
                    let row = product.residual.add(offset + r * product.stride);
                    for v in 0..VECTORS {
                        sums[r][v] = sums[r][v] + isa.load(row.add(v * S::LANES));
                    }
                }
            }
            if let Some([min, max]) = product.activation.bounds() {
                for r in 0..ROWS {
                    for v in 0..VECTORS {
                        sums[r][v] = sums[r][v].at_least(isa.splat(min)).at_most(isa.splat(max));
                    }
                }
            }
            for r in 0..ROWS {
                let row = product.out.add(offset + r * product.stride);
                for v in 0..VECTORS {
                    sums[r][v].store(row.add(v * S::LANES));
                }
            }
        }
    }

    /// The epilogue of a last panel that has more lanes than columns.
    #[inline(always)]
    unsafe fn finish_ragged<S: Isa>(&self, isa: S, sums: &[[f32; 2 * MAX_LANES]], first: usize) {
        use std::slice::{from_raw_parts, from_raw_parts_mut};

        let product = self.product;
        for (r, sums) in sums.iter().enumerate() {
            for column in (first..product.columns).step_by(S::LANES) {
                let len = S::LANES.min(product.columns - column);
                let offset = self.offset + r * product.stride + column;
                let mut sum = isa.read(&sums[column - first..]);
                // SAFETY: the caller's contract, for the `len` columns that exist.
                unsafe {
                    if !product.bias.is_null() {
                        sum = sum + isa.read(from_raw_parts(product.bias.add(column), len));
                    }
                    if !product.residual.is_null() {
                        sum = sum + isa.read(from_raw_parts(product.residual.add(offset), len));
                    }
                    if let Some([min, max]) = product.activation.bounds() {
                        sum = sum.at_least(isa.splat(min)).at_most(isa.splat(max));
                    }
                    sum.write(from_raw_parts_mut(product.out.add(offset), len));
                }
            }
        }
    }
}

/// Adds the outer product of column `k` of `a` and the packed row `b`.
#[inline(always)]
unsafe fn rank_one<S: Isa, const ROWS: usize, const VECTORS: usize>(
    isa: S,
    sums: &mut [[Vector<S>; VECTORS]; ROWS],
    a: &[*const f32; MAX_ROWS],
    k: usize,
    b: *const f32,
) {
    // SAFETY: the caller passes a column of the first `ROWS` rows, and a whole packed row.
    unsafe {
        let mut weights = [isa.splat(0.0); VECTORS];
        for v in 0..VECTORS {
            weights[v] = isa.load(b.add(v * S::LANES));
        }
        for r in 0..ROWS {
            let value = isa.splat(*a[r].add(k));
            for v in 0..VECTORS {
                sums[r][v] = value.mul_add(weights[v], sums[r][v]);
            }
        }
    }
}
