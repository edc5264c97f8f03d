//! Convolution as one matrix product for each group, whose rows are read in place from the image.
//!
//! A row is made of *runs* of adjacent elements. A run is usually one tap's channels. With few
//! channels, as in a network's stem, it is a whole row of the window, and the runs that cross the
//! image's side are copied out with their zeros.

use std::ops::Range;

use super::{Call, ConvSpec, Filter};
use crate::gemm::blocks::Blocks;
use crate::gemm::pack::{self, pack_rows, padded_columns, scale_panel};
use crate::gemm::tile::{MAX_ROWS, Product, RowStarts, tile_shape};
use crate::memory::{Strided, volume};
use crate::threads::{ThreadGroup, scratch_for};

/// Below this many channels, a run is a row of the window.
const FEW_CHANNELS: usize = 32;

fn merges_taps(spec: &ConvSpec) -> bool {
    let adjacent = spec.groups == 1 && spec.window.dilation[1] == 1;
    adjacent && spec.window.kernel[1] > 1 && spec.input_channels < FEW_CHANNELS
}

pub(super) fn run_len(spec: &ConvSpec) -> usize {
    let taps = if merges_taps(spec) {
        spec.window.kernel[1]
    } else {
        1
    };
    volume(&[taps, spec.group_inputs()])
}

fn runs(spec: &ConvSpec) -> usize {
    if merges_taps(spec) {
        spec.window.kernel[0]
    } else {
        spec.taps()
    }
}

fn depth(spec: &ConvSpec) -> usize {
    volume(&[spec.taps(), spec.group_inputs()])
}

fn group_len(spec: &ConvSpec) -> usize {
    pack::packed_len(depth(spec), spec.group_outputs())
}

pub(super) fn packed_len(spec: &ConvSpec) -> usize {
    volume(&[spec.groups, group_len(spec)])
}

fn table_len(spec: &ConvSpec) -> usize {
    volume(&[runs(spec), size_of::<RowStarts>() / size_of::<f32>()])
}

pub(super) fn scratch_len(spec: &ConvSpec, threads: usize) -> usize {
    let copies = if merges_taps(spec) {
        MAX_ROWS * depth(spec)
    } else {
        0
    };
    scratch_for(table_len(spec) + copies, threads)
}

pub(super) fn pack(spec: &ConvSpec, filter: Filter, packed: &mut [f32], threads: &ThreadGroup) {
    let (width, outputs) = (tile_shape()[1], spec.group_outputs());
    // Whichever of the two loops is not nested runs in parallel.
    threads.for_each_chunk(packed, group_len(spec), &|group, panels| {
        threads.for_each_chunk(panels, depth(spec) * width, &|index, panel| {
            let first = group * outputs + index * width;
            pack_panel(
                spec,
                filter,
                first..(first + width).min((group + 1) * outputs),
                panel,
            );
        });
    });
}

/// Packs and scales some `outputs` of a filter that is not empty, as one panel.
pub(super) fn pack_panel(
    spec: &ConvSpec,
    filter: Filter,
    outputs: Range<usize>,
    panel: &mut [f32],
) {
    let [output, y, x, input] = filter.values.strides;
    let tap_len = spec.group_inputs() * padded_columns(outputs.len());
    let width = spec.window.kernel[1];
    for (tap, rows) in panel.chunks_exact_mut(tap_len).enumerate() {
        let matrix = Strided {
            data: &filter.values.data[tap / width * y + tap % width * x..],
            strides: [input, output],
        };
        pack_rows(matrix, outputs.clone(), rows);
    }
    if let Some(scale) = filter.scale {
        scale_panel(panel, &scale[outputs]);
    }
}

pub(super) fn run(call: &Call, scratch: &mut [f32], threads: &ThreadGroup) {
    let spec = call.spec;
    let sizes = [
        call.images.output_pixels(),
        depth(spec),
        spec.group_outputs(),
    ];
    let blocks = Blocks::new(sizes, spec.groups, threads.threads());
    let tasks = spec.groups * blocks.count();
    threads.for_each_with_scratch(tasks, scratch, scratch_len(spec, 1), &|task, scratch| {
        let group = task % spec.groups;
        let [pixels, columns] = blocks.get(task / spec.groups);
        let product = product(call, group).begin_task(columns, task + 1 == tasks);
        let product = product.skip_rows(pixels.start);
        // SAFETY: the call's sizes were checked, and blocks are disjoint.
        unsafe { sweep(call, &product, group, pixels, scratch) };
    });
}

/// All pixels and output channels of a group.
pub(super) fn product(call: &Call, group: usize) -> Product {
    let (spec, outputs) = (call.spec, call.spec.group_outputs());
    let panels = &call.weights[group * group_len(spec)..][..group_len(spec)];
    let product = Product {
        taps: runs(spec),
        depth: run_len(spec),
        stride: call.pitch,
        ..Product::new(panels, [depth(spec), outputs], call.out.at(0))
    };
    (product.with_epilogue(&call.epilogue)).shift_output(group * outputs)
}

/// Computes `pixels` of a group as the first rows of `product`.
///
/// # Safety
/// The pixels lie in the call's output, and `product` is as for [`Product::sweep`].
pub(super) unsafe fn sweep(
    call: &Call,
    product: &Product,
    group: usize,
    pixels: Range<usize>,
    scratch: &mut [f32],
) {
    let (spec, rows) = (call.spec, 0..pixels.len());
    let input = (call.input.as_ptr()).wrapping_add(group * spec.group_inputs());
    if spec.window.is_pointwise(call.images) {
        let first = input.wrapping_add(pixels.start * spec.input_channels);
        // SAFETY: the caller's contract.
        return unsafe { product.sweep_dense(first, spec.input_channels, rows) };
    }
    let mut locator = Locator::new(call, input, pixels.start, scratch);
    // SAFETY: the caller's contract, and the locator points only at whole runs.
    unsafe { product.sweep(rows, |rows| locator.next_tile(rows)) };
}

/// Walks the output pixels in order, and writes the table of each tile.
struct Locator<'a> {
    call: &'a Call<'a>,
    /// The group's first channel in the first pixel.
    input: *const f32,
    /// The image, row and column of the next output.
    position: [usize; 3],
    table: &'a mut [RowStarts],
    copies: *mut [f32],
}

impl<'a> Locator<'a> {
    fn new(call: &'a Call, input: *const f32, pixel: usize, scratch: &'a mut [f32]) -> Self {
        let (table, copies) = scratch.split_at_mut(table_len(call.spec));
        // SAFETY: `table` has room for this many entries, which need only its alignment, and any
        // bits are a valid raw pointer.
        let table =
            unsafe { std::slice::from_raw_parts_mut(table.as_mut_ptr().cast(), runs(call.spec)) };
        Self {
            call,
            input,
            position: call.images.position(pixel),
            table,
            copies,
        }
    }

    #[inline]
    fn next_tile(&mut self, rows: usize) -> *const RowStarts {
        let interior = self.locate_interior(rows);
        for row in 0..rows {
            if !interior {
                self.locate(row);
            }
            self.position = self.call.images.after(self.position);
        }
        if !interior && self.call.skips_padding {
            self.drop_padding(rows);
        }
        self.table.as_ptr()
    }

    /// Leaves out each run that is padding for the whole tile, as most are in a widely dilated window.
    fn drop_padding(&mut self, rows: usize) {
        let zeros = self.call.zeros.as_ptr();
        for run in self.table.iter_mut() {
            if { run.0 }[..rows].iter().all(|&start| start == zeros) {
                *run = RowStarts::ABSENT;
            }
        }
    }

    fn pixel(&self, y: usize, x: usize) -> *const f32 {
        let [height, width] = self.call.images.input;
        let pixel = (self.position[0] * height + y) * width + x;
        self.input
            .wrapping_add(pixel * self.call.spec.input_channels)
    }

    fn runs_per_row(&self) -> usize {
        let spec = self.call.spec;
        if merges_taps(spec) {
            1
        } else {
            spec.window.kernel[1]
        }
    }

    /// Fills the whole table, if the tile lies in one row and clear of the image's sides.
    #[inline]
    fn locate_interior(&mut self, rows: usize) -> bool {
        let (window, images) = (&self.call.spec.window, self.call.images);
        let [_, y, x] = self.position;
        let [height, width] = images.input;
        if x + rows > images.output[1]
            || window.source(1, x, 0) >= width
            || window.source(1, x + rows - 1, window.kernel[1].saturating_sub(1)) >= width
        {
            return false;
        }

        let step = window.stride[1].wrapping_mul(self.call.spec.input_channels);
        let across = self.runs_per_row();
        for tap_y in 0..window.kernel[0] {
            let source_y = window.source(0, y, tap_y);
            for tap_x in 0..across {
                self.table[tap_y * across + tap_x] = if source_y < height {
                    let first = self.pixel(source_y, window.source(1, x, tap_x));
                    RowStarts(std::array::from_fn(|r| {
                        first.wrapping_add(r.wrapping_mul(step))
                    }))
                } else if self.call.skips_padding {
                    RowStarts::ABSENT
                } else {
                    RowStarts([self.call.zeros.as_ptr(); MAX_ROWS])
                };
            }
        }
        true
    }

    /// Fills one row of the table.
    fn locate(&mut self, row: usize) {
        let (spec, [height, width]) = (self.call.spec, self.call.images.input);
        let (window, [_, y, x]) = (&spec.window, self.position);
        let across = self.runs_per_row();
        let inside = window.taps_inside(1, x, width);
        let cut = merges_taps(spec) && !inside.is_empty() && inside.len() < window.kernel[1];

        for tap_y in 0..window.kernel[0] {
            let source_y = window.source(0, y, tap_y);
            for tap_x in 0..across {
                let run = tap_y * across + tap_x;
                self.table[run].0[row] = if source_y < height && cut {
                    self.copy_run(run * MAX_ROWS + row, source_y, inside.clone())
                } else if source_y < height && inside.contains(&tap_x) {
                    self.pixel(source_y, window.source(1, x, tap_x))
                } else {
                    self.call.zeros.as_ptr()
                };
            }
        }
    }

    /// Copies the taps `inside` the image to a slot, between zeros.
    fn copy_run(&mut self, slot: usize, source_y: usize, inside: Range<usize>) -> *const f32 {
        let spec = self.call.spec;
        let (channels, len) = (spec.input_channels, run_len(spec));
        let from = self.pixel(
            source_y,
            spec.window.source(1, self.position[2], inside.start),
        );
        assert!((slot + 1) * len <= self.copies.len());

        // SAFETY: the slot was just checked, and these taps lie in one row of the input. Going
        // through a raw pointer keeps the table's pointers to other slots valid.
        unsafe {
            let to = self.copies.cast::<f32>().add(slot * len);
            to.write_bytes(0, len);
            to.add(inside.start * channels)
                .copy_from_nonoverlapping(from, inside.len() * channels);
            to
        }
    }
}
