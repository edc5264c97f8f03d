//! Winograd's method for 3x3 convolutions of stride 1.
//!
//! The output is cut into square tiles. Each tile's input is transformed to a square of *points*,
//! each point is a matrix product over the channels, and the products are transformed back.
//!
//! The transforms mix a tile's pixels, so one NaN, infinity or vast outlier would spoil them all. A
//! tile whose result is not finite, or spans too many orders of magnitude, is therefore computed again
//! by the definition. A filter that is not finite is never packed this way.

mod tiles;
mod transform;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Call, ConvSpec, Filter, direct, is_finite};
use crate::gemm::pack::{packed_len, padded_columns};
use crate::gemm::tile::{Product, tile_shape};
use crate::memory::{LINE, SharedMut, volume};
use crate::simd::{Isa, dispatch};
use crate::threads::{ThreadGroup, scratch_for, share};
use crate::window::Images;

/// With fewer channels, the transforms cost more than the products save.
const MIN_CHANNELS: usize = 32;

/// Elements of transformed input that a block of tiles aims for, to stay in the second-level cache.
const BLOCK_POINTS: usize = 64 * 1024;

/// The size of an output tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variant {
    TwoByTwo,
    FourByFour,
}

impl Variant {
    /// A larger tile saves more arithmetic, but swells the filter 4 times rather than 16/9 times.
    /// That pays only when there are enough tiles to share the cost of reading it.
    pub(super) fn choose(spec: &ConvSpec) -> Option<Self> {
        let window = spec.window;
        let fits = window.kernel == [3, 3] && window.stride == [1, 1] && window.dilation == [1, 1];
        if !fits || spec.groups > 1 || spec.input_channels.min(spec.output_channels) < MIN_CHANNELS
        {
            return None;
        }

        let [height, width] = spec.typical_output;
        match (height.min(width), height.saturating_mul(width)) {
            (4.., 169..) => Some(Self::FourByFour),
            (2.., 36..) => Some(Self::TwoByTwo),
            _ => None,
        }
    }

    fn side(self) -> usize {
        match self {
            Self::TwoByTwo => 2,
            Self::FourByFour => 4,
        }
    }

    fn points(self) -> usize {
        (self.side() + 2).pow(2)
    }

    /// A panel holds its matrix for each point in turn.
    pub(super) fn packed_len(self, spec: &ConvSpec) -> usize {
        packed_len(
            volume(&[self.points(), spec.input_channels]),
            spec.output_channels,
        )
    }

    /// Returns whether the packed filter is finite.
    pub(super) fn pack(
        self,
        spec: &ConvSpec,
        filter: Filter,
        packed: &mut [f32],
        threads: &ThreadGroup,
    ) -> bool {
        let (width, finite) = (tile_shape()[1], AtomicBool::new(true));
        let panel_len = self.points() * spec.input_channels * width;
        threads.for_each_chunk(packed, panel_len, &|index, panel| {
            let outputs = index * width..spec.output_channels.min((index + 1) * width);
            let point_len = panel.len() / self.points();
            direct::pack_panel(spec, filter, outputs, &mut panel[..9 * point_len]);
            match self {
                Self::TwoByTwo => dispatch!(|isa| transform_filter::<_, 2>(isa, panel)),
                Self::FourByFour => dispatch!(|isa| transform_filter::<_, 4>(isa, panel)),
            }
            if !is_finite(panel) {
                finite.store(false, Relaxed);
            }
        });
        finite.into_inner()
    }

    pub(super) fn scratch_len(self, spec: &ConvSpec, images: Images, threads: usize) -> usize {
        let plan = Plan::new(self, spec, images, threads);
        let copies = if plan.shared { 1 } else { threads };
        scratch_for(plan.points_len(), copies) + scratch_for(plan.products_len(), threads)
    }

    pub(super) fn run(self, call: &Call, scratch: &mut [f32], threads: &ThreadGroup) {
        let plan = Plan::new(self, call.spec, call.images, threads.threads());
        let panels = call.spec.output_channels.div_ceil(tile_shape()[1]);
        let (points_len, products_len) = (plan.points_len(), plan.products_len());

        if !plan.shared {
            let per_worker = points_len + products_len;
            return threads.for_each_with_scratch(
                plan.blocks,
                scratch,
                per_worker,
                &|block, scratch| {
                    let (points, products) = scratch.split_at_mut(points_len);
                    let tiles = share(plan.tiles, plan.blocks, block);
                    // SAFETY: `points` is this task's own, and so are these tiles of the output.
                    unsafe {
                        plan.transform_inputs(call, tiles.clone(), &SharedMut::new(points), 0);
                        for panel in 0..panels {
                            plan.finish_panel(call, tiles.clone(), panel, points, products);
                        }
                    }
                },
            );
        }

        let (points, products) = scratch.split_at_mut(points_len);
        for block in 0..plan.blocks {
            let tiles = share(plan.tiles, plan.blocks, block);
            let parts = tiles.len().min(threads.threads() * 4);
            let shared = SharedMut::new(points);
            threads.for_each(parts, &|part, _| {
                let rows = share(tiles.len(), parts, part);
                let tiles = tiles.start + rows.start..tiles.start + rows.end;
                // SAFETY: each task writes its own rows of the block.
                unsafe { plan.transform_inputs(call, tiles, &shared, rows.start) };
            });
            threads.for_each_with_scratch(panels, products, products_len, &|panel, products| {
                // SAFETY: each task writes its own channels of the output.
                unsafe { plan.finish_panel(call, tiles.clone(), panel, points, products) };
            });
        }
    }
}

/// Turns a panel's first nine matrices, the taps, into its points.
#[inline(always)]
fn transform_filter<S: Isa, const OUT: usize>(isa: S, panel: &mut [f32]) {
    let span = OUT + 2;
    let point_len = panel.len() / (span * span);
    for at in (0..point_len).step_by(S::LANES) {
        let mut taps = [isa.splat(0.0); 9];
        for tap in 0..9 {
            taps[tap] = isa.read(&panel[tap * point_len + at..]);
        }
        transform::both_axes(
            isa,
            [3, span],
            #[inline(always)]
            |line| transform::filter::<S, OUT>(line),
            #[inline(always)]
            |y, x| taps[y * 3 + x],
            #[inline(always)]
            |y, row| {
                for x in 0..span {
                    row[x].write(&mut panel[(y * span + x) * point_len + at..]);
                }
            },
        );
    }
}

/// How one call's tiles are cut into blocks.
struct Plan {
    variant: Variant,
    /// Tiles down and across an image.
    grid: [usize; 2],
    tiles: usize,
    blocks: usize,
    /// Whether threads share each block and divide its panels, rather than take a block each.
    shared: bool,
    /// From one point's `[tiles, channels]` matrix to the next.
    point_stride: usize,
    /// From one point's `[tiles, panel width]` product to the next.
    product_stride: usize,
}

impl Plan {
    fn new(variant: Variant, spec: &ConvSpec, images: Images, threads: usize) -> Self {
        let ([tile_rows, width], channels) = (tile_shape(), spec.input_channels);
        let grid = images.output.map(|len| len.div_ceil(variant.side()));
        let tiles = volume(&[images.batch, grid[0], grid[1]]);

        // Each block reads the whole filter, so a filter that outgrows the cache wants tall blocks.
        let fitting = BLOCK_POINTS / (variant.points() * channels) / tile_rows;
        let large_filter = variant.packed_len(spec) > 4 * BLOCK_POINTS;
        let row_tiles = if large_filter {
            12
        } else {
            fitting.clamp(4, 12)
        };
        let blocks = tiles.div_ceil(row_tiles * tile_rows).max(1);
        let height = tiles.div_ceil(blocks);

        // An odd number of lines, so that the points of a tile fall in different cache sets.
        let stride = |len: usize| (len.div_ceil(LINE) | 1) * LINE;
        Self {
            variant,
            grid,
            tiles,
            blocks,
            shared: threads > 1 && blocks < 3 * threads,
            point_stride: stride(height * channels),
            product_stride: stride(height * width),
        }
    }

    fn points_len(&self) -> usize {
        self.variant.points() * self.point_stride
    }

    fn products_len(&self) -> usize {
        self.variant.points() * self.product_stride
    }

    /// Multiplies a block's `points` by one panel of the filter, and writes those output channels.
    ///
    /// # Safety
    /// `tiles` is a block of this plan, the slices have its lengths, and nothing else uses the
    /// panel's channels of those tiles.
    unsafe fn finish_panel(
        &self,
        call: &Call,
        tiles: Range<usize>,
        panel: usize,
        points: &[f32],
        products: &mut [f32],
    ) {
        let (channels, full) = (call.spec.input_channels, tile_shape()[1]);
        let outputs = panel * full..call.spec.output_channels.min((panel + 1) * full);
        let width = padded_columns(outputs.len());
        let matrix_len = channels * width;
        let weights = &call.weights[outputs.start * self.variant.points() * channels..];

        for point in 0..self.variant.points() {
            let (matrix, later) = weights[point * matrix_len..].split_at(matrix_len);
            let out = products[point * self.product_stride..][..tiles.len() * width].as_mut_ptr();
            let product = Product {
                upcoming: (later.as_ptr(), later.len().min(matrix_len)),
                ..Product::new(matrix, [channels, width], out)
            };
            let rows = &points[point * self.point_stride..][..tiles.len() * channels];
            // SAFETY: all three matrices were just sliced to their sizes.
            unsafe { product.sweep_dense(rows.as_ptr(), channels, 0..tiles.len()) };
        }
        // SAFETY: the caller's contract.
        unsafe { self.transform_outputs(call, tiles, outputs, weights, products) };
    }
}
