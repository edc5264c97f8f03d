//! How a product is cut into tasks that fit the cache.
//!
//! The depth is never cut, so sums stay in registers until their epilogue, and the result does not
//! depend on the number of threads. A task's weights stay in the second-level cache while each tile
//! of rows passes over them.

use std::ops::Range;

use super::tile::tile_shape;
use crate::threads::share;

/// Elements of weights in a task, unless one panel is larger.
const WEIGHTS: usize = 24 * 1024;

/// The most rows in a task.
const ROWS: usize = 256;

/// The fewest multiplications that are worth a task.
const WORK: usize = 128 * 1024;

/// Tasks for each thread, so that one that is delayed holds little back.
const TASKS_PER_THREAD: usize = 8;

pub(crate) struct Blocks {
    rows: usize,
    columns: usize,
    tile: [usize; 2],
    row_blocks: usize,
    column_blocks: usize,
}

impl Blocks {
    /// Cuts each of `copies` products of `[rows, depth]` and `[depth, columns]`. Neither `rows` nor
    /// `columns` is zero.
    pub(crate) fn new(sizes: [usize; 3], copies: usize, threads: usize) -> Self {
        let most = [ROWS, Self::most_columns(sizes[1])];
        Self::within(sizes, tile_shape(), most, copies, threads)
    }

    /// The same for any tile. A task has at `most` this many rows and columns, in whole tiles.
    pub(crate) fn within(
        [rows, depth, columns]: [usize; 3],
        tile: [usize; 2],
        most: [usize; 2],
        copies: usize,
        threads: usize,
    ) -> Self {
        let (tiles, panels) = (rows.div_ceil(tile[0]), columns.div_ceil(tile[1]));
        let mut row_blocks = rows.div_ceil(most[0]);
        let mut column_blocks = panels.div_ceil(most[1].div_ceil(tile[1]));

        if threads > 1 {
            let work = rows.max(tile[0]).saturating_mul(columns * depth.max(1));
            let wanted = (threads * TASKS_PER_THREAD).div_ceil(copies);
            let wanted = wanted.min(work / WORK).max(1);

            // Dividing the rows makes every thread read all the weights. Dividing the columns makes
            // each read all the input, and moves activations between cores, which costs more.
            if depth * columns > 2 * rows * (depth + columns) || tiles < 2 * threads {
                column_blocks = column_blocks.max(wanted.div_ceil(row_blocks)).min(panels);
                row_blocks = row_blocks.max(wanted.div_ceil(column_blocks)).min(tiles);
            } else if wanted > 1 {
                row_blocks = row_blocks
                    .max(wanted.div_ceil(column_blocks))
                    .next_multiple_of(threads)
                    .min(tiles);
            }
        }

        Self {
            rows,
            columns,
            tile,
            row_blocks,
            column_blocks,
        }
    }

    /// The most columns in a task: a number of whole panels.
    pub(crate) fn most_columns(depth: usize) -> usize {
        let width = tile_shape()[1];
        (WEIGHTS / width / depth.max(1)).max(1) * width
    }

    pub(crate) fn count(&self) -> usize {
        self.row_blocks * self.column_blocks
    }

    /// The rows and columns of a task.
    pub(crate) fn get(&self, task: usize) -> [Range<usize>; 2] {
        let cut = |len: usize, unit: usize, parts, index| {
            let units = share(len.div_ceil(unit), parts, index);
            units.start * unit..len.min(units.end * unit)
        };
        let (row, column) = (task / self.column_blocks, task % self.column_blocks);
        [
            cut(self.rows, self.tile[0], self.row_blocks, row),
            cut(self.columns, self.tile[1], self.column_blocks, column),
        ]
    }
}
