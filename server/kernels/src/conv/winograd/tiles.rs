//! Tiles of an image on their way to points, and back.

use std::ops::Range;

use super::transform::{self, MAX_SPAN, both_axes};
use super::{Plan, Variant};
use crate::conv::Call;
use crate::elementwise::apply_in_place;
use crate::gemm::pack::padded_columns;
use crate::memory::SharedMut;
use crate::simd::{Isa, Vector, dispatch};

/// How many times larger than its smallest pixel a tile's largest may be. Each gets an error of some
/// parts in ten million of the largest.
const MAX_SPREAD: f32 = 1024.0;

/// The image of a tile, and the row and column of its first output.
type Corner = [usize; 3];

/// One vector of channels, for each output of a tile.
type Sums<S, const OUT: usize> = [[Vector<S>; OUT]; OUT];

impl Plan {
    #[inline(always)]
    fn corners(&self, tiles: Range<usize>) -> impl Iterator<Item = Corner> {
        let ([down, across], side) = (self.grid, self.variant.side());
        let mut next = [
            tiles.start / across / down,
            tiles.start / across % down,
            tiles.start % across,
        ];
        tiles.map(move |_| {
            let [image, y, x] = next;
            next = match next {
                _ if x + 1 < across => [image, y, x + 1],
                _ if y + 1 < down => [image, y + 1, 0],
                _ => [image + 1, 0, 0],
            };
            [image, y * side, x * side]
        })
    }

    /// Writes the points of `tiles`, from row `first_row` of each point's matrix.
    ///
    /// # Safety
    /// `points` has this plan's length, the rows lie in a block, and nothing else uses them.
    pub(super) unsafe fn transform_inputs(
        &self,
        call: &Call,
        tiles: Range<usize>,
        points: &SharedMut<f32>,
        first_row: usize,
    ) {
        for (row, corner) in (first_row..).zip(self.corners(tiles)) {
            let (to, stride) = (points.at(row * call.spec.input_channels), self.point_stride);
            // SAFETY: the caller's contract.
            unsafe {
                match self.variant {
                    Variant::TwoByTwo => {
                        dispatch!(|isa| to_points::<_, 2>(isa, call, corner, to, stride))
                    }
                    Variant::FourByFour => {
                        dispatch!(|isa| to_points::<_, 4>(isa, call, corner, to, stride))
                    }
                }
            }
        }
    }

    /// Writes the `outputs` channels of `tiles`, from the `products` of the panel at `weights`.
    ///
    /// # Safety
    /// `tiles` is a block of this plan, and nothing else uses these channels of it.
    pub(super) unsafe fn transform_outputs(
        &self,
        call: &Call,
        tiles: Range<usize>,
        outputs: Range<usize>,
        weights: &[f32],
        products: &[f32],
    ) {
        assert!(products.len() >= self.products_len());
        let width = padded_columns(outputs.len());
        let panel = Panel {
            call,
            outputs,
            width,
            weights,
            products,
            stride: self.product_stride,
        };
        let corners = self.corners(tiles);
        // SAFETY: the caller's contract.
        unsafe {
            match self.variant {
                Variant::TwoByTwo => dispatch!(|isa| panel.write::<_, 2>(isa, corners)),
                Variant::FourByFour => dispatch!(|isa| panel.write::<_, 4>(isa, corners)),
            }
        }
    }
}

/// The channels of each input pixel of a tile; zeros outside the image.
#[inline(always)]
fn pixels<'a, const OUT: usize>(
    call: &Call<'a>,
    [image, top, left]: Corner,
) -> [[&'a [f32]; MAX_SPAN]; MAX_SPAN] {
    let (window, [height, width]) = (call.spec.window, call.images.input);
    let channels = call.spec.input_channels;
    let mut pixels = [[&call.zeros[..channels]; MAX_SPAN]; MAX_SPAN];
    for y in 0..OUT + 2 {
        for x in 0..OUT + 2 {
            let (row, column) = (window.source(0, top, y), window.source(1, left, x));
            if row < height && column < width {
                pixels[y][x] =
                    &call.input[((image * height + row) * width + column) * channels..][..channels];
            }
        }
    }
    pixels
}

/// # Safety
/// `to + point * stride` is writable for the input channels, at each point.
#[inline(always)]
unsafe fn to_points<S: Isa, const OUT: usize>(
    isa: S,
    call: &Call,
    corner: Corner,
    to: *mut f32,
    stride: usize,
) {
    let (span, channels) = (OUT + 2, call.spec.input_channels);
    let pixels = pixels::<OUT>(call, corner);
    for channel in (0..channels).step_by(S::LANES) {
        // The last vector steps back to stay whole; the method is chosen only with room for that.
        let channel = channel.min(channels - S::LANES);
        both_axes(
            isa,
            [span, span],
            #[inline(always)]
            |line| transform::input::<S, OUT>(line),
            // SAFETY: `channel` starts a whole vector of each pixel.
            #[inline(always)]
            |y, x| unsafe { isa.load(pixels[y][x].as_ptr().add(channel)) },
            #[inline(always)]
            |y, row| {
                for x in 0..span {
                    // SAFETY: the caller's contract.
                    unsafe { row[x].store(to.add((y * span + x) * stride + channel)) };
                }
            },
        );
    }
}

/// One panel of output channels, for a block of tiles.
struct Panel<'a> {
    call: &'a Call<'a>,
    outputs: Range<usize>,
    /// The panel's width, padding included.
    width: usize,
    weights: &'a [f32],
    products: &'a [f32],
    stride: usize,
}

impl Panel<'_> {
    /// # Safety
    /// As for [`Plan::transform_outputs`].
    #[inline(always)]
    unsafe fn write<S: Isa, const OUT: usize>(
        &self,
        isa: S,
        corners: impl Iterator<Item = Corner>,
    ) {
        let (span, stride) = (OUT + 2, self.stride);
        for (row, corner) in corners.enumerate() {
            for lane in (0..self.outputs.len()).step_by(S::LANES) {
                let products = self.products[row * self.width + lane..].as_ptr();
                let mut sums = [[isa.splat(0.0); OUT]; OUT];
                let mut total = isa.splat(0.0);
                both_axes(
                    isa,
                    [span, OUT],
                    #[inline(always)]
                    |line| transform::output::<S, OUT>(line),
                    // SAFETY: each point's product has a padded row for each tile of the block.
                    #[inline(always)]
                    |y, x| unsafe { isa.load(products.add((y * span + x) * stride)) },
                    #[inline(always)]
                    |y, line| {
                        let mut row_total = line[0];
                        sums[y][0] = line[0];
                        for x in 1..OUT {
                            sums[y][x] = line[x];
                            row_total = row_total + line[x];
                        }
                        total = total + row_total;
                    },
                );

                if !total.sum().is_finite() || self.is_lopsided::<S, OUT>(isa, corner, &sums) {
                    sums = isa.enter(
                        #[inline(always)]
                        || self.recompute::<S, OUT>(isa, corner, lane),
                    );
                }
                // SAFETY: the caller's contract.
                unsafe { self.store::<S, OUT>(isa, corner, lane, &sums) };
            }
            if self.call.epilogue.activation.is_deferred() {
                // SAFETY: the caller's contract.
                unsafe { self.activate::<OUT>(corner) };
            }
        }
    }

    /// Whether some pixel of a tile is so much smaller than another that it may be mostly rounding.
    #[inline(always)]
    fn is_lopsided<S: Isa, const OUT: usize>(
        &self,
        isa: S,
        corner: Corner,
        sums: &Sums<S, OUT>,
    ) -> bool {
        let ([rows, columns], _) = self.place::<OUT>(corner);
        let (mut least, mut greatest) = (isa.splat(f32::INFINITY), isa.splat(0.0));
        for y in 0..OUT {
            for x in 0..OUT {
                if y < rows && x < columns {
                    let size = sums[y][x].abs();
                    (least, greatest) = (least.at_most(size), greatest.at_least(size));
                }
            }
        }
        greatest.largest() > MAX_SPREAD * least.largest()
    }

    /// The rows and columns of a tile that lie in the output, and the offset of its first pixel.
    #[inline(always)]
    fn place<const OUT: usize>(&self, [image, top, left]: Corner) -> ([usize; 2], usize) {
        let [height, width] = self.call.images.output;
        let pixel = (image * height + top) * width + left;
        let size = [OUT.min(height - top), OUT.min(width - left)];
        (size, pixel * self.call.pitch)
    }

    /// # Safety
    /// Nothing else uses the panel's channels of this tile.
    #[inline(always)]
    unsafe fn store<S: Isa, const OUT: usize>(
        &self,
        isa: S,
        corner: Corner,
        lane: usize,
        sums: &Sums<S, OUT>,
    ) {
        let (call, channel) = (self.call, self.outputs.start + lane);
        let (epilogue, pitch) = (call.epilogue, call.pitch);
        let (width, out) = (call.images.output[1], call.out.at(0));
        let len = S::LANES.min(self.outputs.end - channel);
        let bias = match epilogue.bias {
            Some(bias) => isa.read(&bias[channel..]),
            None => isa.splat(0.0),
        };
        let [min, max] = epilogue
            .activation
            .bounds()
            .unwrap_or([f32::NEG_INFINITY, f32::INFINITY]);

        let ([rows, columns], start) = self.place::<OUT>(corner);
        if [rows, columns, len] == [OUT, OUT, S::LANES] {
            let residual = epilogue.residual.map(<[f32]>::as_ptr);
            for y in 0..OUT {
                for x in 0..OUT {
                    let offset = start + (y * width + x) * pitch + channel;
                    let mut value = sums[y][x] + bias;
                    // SAFETY: the caller's contract; the residual is laid out like the output.
                    unsafe {
                        if let Some(residual) = residual {
                            value = value + isa.load(residual.add(offset));
                        }
                        (value.at_least(isa.splat(min)).at_most(isa.splat(max)))
                            .store(out.add(offset));
                    }
                }
            }
            return;
        }
        for y in 0..rows {
            for x in 0..columns {
                let offset = start + (y * width + x) * pitch + channel;
                let mut value = sums[y][x] + bias;
                if let Some(residual) = epilogue.residual {
                    value = value + isa.read(&residual[offset..]);
                }
                // SAFETY: the caller's contract; the pixel and its `len` channels exist.
                let out = unsafe { std::slice::from_raw_parts_mut(out.add(offset), len) };
                value
                    .at_least(isa.splat(min))
                    .at_most(isa.splat(max))
                    .write(out);
            }
        }
    }

    /// # Safety
    /// Nothing else uses the panel's channels of this tile.
    unsafe fn activate<const OUT: usize>(&self, corner: Corner) {
        let (call, ([rows, columns], start)) = (self.call, self.place::<OUT>(corner));
        for y in 0..rows {
            for x in 0..columns {
                let pixel = start + (y * call.images.output[1] + x) * call.pitch;
                // SAFETY: the caller's contract; the pixel and these channels exist.
                let out = unsafe {
                    call.out
                        .slice(pixel + self.outputs.start, self.outputs.len())
                };
                apply_in_place(call.epilogue.activation, out);
            }
        }
    }

    /// Computes one vector of a tile by the definition, with taps recovered from the packed filter.
    #[inline(always)]
    fn recompute<S: Isa, const OUT: usize>(
        &self,
        isa: S,
        corner: Corner,
        lane: usize,
    ) -> Sums<S, OUT> {
        let (span, channels) = (OUT + 2, self.call.spec.input_channels);
        let pixels = pixels::<OUT>(self.call, corner);
        let mut sums = [[isa.splat(0.0); OUT]; OUT];

        for channel in 0..channels {
            both_axes(
                isa,
                [span, 3],
                #[inline(always)]
                |line| transform::taps::<S, OUT>(line),
                #[inline(always)]
                |y, x| {
                    isa.read(
                        &self.weights[((y * span + x) * channels + channel) * self.width + lane..],
                    )
                },
                #[inline(always)]
                |tap_y, taps: [Vector<S>; MAX_SPAN]| {
                    for y in 0..OUT {
                        for x in 0..OUT {
                            for tap_x in 0..3 {
                                let value = isa.splat(pixels[y + tap_y][x + tap_x][channel]);
                                sums[y][x] = value.mul_add(taps[tap_x], sums[y][x]);
                            }
                        }
                    }
                },
            );
        }
        sums
    }
}
