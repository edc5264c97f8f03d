//! The packed form of narrow weights, which is the same on every machine.
//!
//! A `[depth, columns]` matrix is cut into panels of [`SPAN`] columns, padded with zeros. A panel is
//! a run of *steps* for each group of rows that share a scale. A step holds two rows, and a group of
//! odd length ends in a row of zeros.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::quads;
use crate::memory::volume;
use crate::simd::Vector;
use crate::simd::integer::{IntegerIsa, SPAN};
use crate::slab::Weights;

/// How weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Int8,
    /// Two to a byte, the low nibble first, each stored plus 8.
    Int4,
    F16,
    Bf16,
}

impl Format {
    /// The bytes of `count` weights.
    #[inline]
    pub(super) const fn row_size(self, count: usize) -> usize {
        match self {
            Self::Int8 => count,
            Self::Int4 => count.div_ceil(2),
            Self::F16 | Self::Bf16 => 2 * count,
        }
    }

    #[inline]
    pub(super) const fn step_size(self) -> usize {
        self.row_size(2 * SPAN)
    }

    #[inline]
    pub(super) fn is_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }

    /// Weight `index` of a stored row, whose bytes `byte` gives.
    #[inline(always)]
    pub(super) fn integer(self, index: usize, byte: impl Fn(usize) -> u8) -> i8 {
        match self {
            Self::Int8 => byte(index) as i8,
            Self::Int4 => (byte(index / 2) >> (index % 2 * 4) & 15) as i8 - 8,
            Self::F16 | Self::Bf16 => panic!("{self:?} holds no integers"),
        }
    }

    /// A step of integers: for each half of the panel, the two weights of each column.
    ///
    /// # Safety
    /// `step` is readable for a step.
    #[inline(always)]
    pub(super) unsafe fn words<S: IntegerIsa>(self, isa: S, step: *const u8) -> [S::Words; 2] {
        let bytes = step.cast::<[i8; SPAN]>();
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                Self::Int8 => [isa.widen(*bytes), isa.widen(*bytes.add(1))],
                _ => isa.widen_nibbles(*bytes),
            }
        }
    }

    /// The two rows of a step, before their scale.
    ///
    /// # Safety
    /// `step` is readable for a step.
    #[inline(always)]
    pub(super) unsafe fn floats<S: IntegerIsa>(
        self,
        isa: S,
        step: *const u8,
    ) -> [[Vector<S>; 2]; 2] {
        let mut rows = [[isa.splat(0.0); 2]; 2];
        for (row, pick) in [(0, [1, 0]), (1, [0, 1])] {
            for v in 0..2 {
                let halves = step.cast::<[u16; 8]>().wrapping_add(2 * row + v);
                // SAFETY: the caller's contract.
                rows[row][v] = unsafe {
                    match self {
                        Self::F16 => isa.widen_f16(halves.read_unaligned()),
                        Self::Bf16 => isa.widen_bf16(halves.read_unaligned()),
                        _ => isa.to_floats(isa.dot(self.words(isa, step)[v], isa.repeat(pick))),
                    }
                };
            }
        }
        rows
    }

    /// Writes the two weights of a column, as their low bits, into a step that starts as zeros.
    #[inline(always)]
    fn place(self, step: &mut [u8], column: usize, pair: [u16; 2]) {
        for (row, bits) in pair.into_iter().enumerate() {
            match self {
                Self::Int8 => step[2 * column + row] = bits as u8,
                Self::Int4 => step[column % 8 * 2 + row] |= (bits as u8 & 15) << (column / 8 * 4),
                Self::F16 | Self::Bf16 => {
                    step[2 * (row * SPAN + column)..][..2].copy_from_slice(&bits.to_ne_bytes());
                }
            }
        }
    }
}

/// The sizes of `copies` packed matrices, one for each group of a convolution.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub format: Format,
    pub copies: usize,
    pub columns: usize,
    /// Runs of rows that share their scales.
    pub groups: usize,
    pub group_len: usize,
}

impl Shape {
    #[inline]
    pub(super) fn depth(&self) -> usize {
        self.groups * self.group_len
    }

    #[inline]
    pub(super) fn group_steps(&self) -> usize {
        self.group_len.div_ceil(2)
    }

    /// In bytes.
    #[inline]
    pub(super) fn panel_size(&self) -> usize {
        self.groups * self.group_steps() * self.format.step_size()
    }

    pub(super) fn footprint(&self) -> usize {
        let packed: usize = self.lens().map(Weights::footprint).iter().sum();
        packed + self.totals_len() * size_of::<i32>()
    }

    fn totals_len(&self) -> usize {
        match quads::suits(self) {
            true => volume(&[self.copies, self.columns]),
            false => 0,
        }
    }

    /// Of the steps and of the scales, in `f32`.
    fn lens(&self) -> [usize; 2] {
        let groups = volume(&[self.copies, self.columns.div_ceil(SPAN), self.groups]);
        let step = self.format.step_size() / size_of::<f32>();
        [
            volume(&[groups, self.group_steps(), step]),
            volume(&[groups, SPAN]),
        ]
    }
}

pub(super) struct Panels {
    pub shape: Shape,
    steps: Weights,
    scales: Weights,
    /// The sum of each column of each copy, where the products are of bytes.
    pub totals: Vec<i32>,
}

impl Panels {
    /// `read(column, bits)` gives the weights of a column, counted over all copies, as their low
    /// bits. `scales` is `[copies * columns, groups]`.
    pub(super) fn new(
        shape: Shape,
        mut read: impl FnMut(usize, &mut [u16]),
        scales: impl Fn(usize) -> f32,
    ) -> Self {
        let [mut steps, mut packed_scales] = shape.lens().map(Weights::zeroed);
        let (format, size) = (shape.format, shape.panel_size());
        let mut bits = vec![0; if steps.is_empty() { 0 } else { shape.depth() }];
        let mut totals = vec![0; shape.totals_len()];

        for index in 0..shape.copies * shape.columns {
            let (copy, column) = (index / shape.columns, index % shape.columns);
            let panel = copy * shape.columns.div_ceil(SPAN) + column / SPAN;
            for group in 0..shape.groups {
                packed_scales[(panel * shape.groups + group) * SPAN + column % SPAN] =
                    scales(index * shape.groups + group);
            }

            read(index, &mut bits);
            if let Some(total) = totals.get_mut(index) {
                *total = bits.iter().map(|&bits| i32::from(bits as i8)).sum();
            }
            let panel = &mut cast_slice_mut::<_, u8>(&mut steps)[panel * size..][..size];
            let mut steps = panel.chunks_exact_mut(format.step_size());
            for group in bits.chunks_exact(shape.group_len.max(1)) {
                for (pair, step) in group.chunks(2).zip(&mut steps) {
                    let pair = [pair[0], pair.get(1).copied().unwrap_or(0)];
                    format.place(step, column % SPAN, pair);
                }
            }
        }
        Self {
            shape,
            steps,
            scales: packed_scales,
            totals,
        }
    }

    /// The steps of the panels that hold `columns`, which start at a panel.
    #[inline]
    pub(super) fn steps(&self, copy: usize, columns: Range<usize>) -> &[u8] {
        let first = copy * self.shape.columns.div_ceil(SPAN) + columns.start / SPAN;
        let size = self.shape.panel_size();
        &cast_slice(&self.steps)[first * size..][..columns.len().div_ceil(SPAN) * size]
    }

    /// The steps and the scales of the panel that holds a column.
    #[inline(always)]
    pub(super) fn panel(&self, copy: usize, column: usize) -> (&[u8], &[f32]) {
        let index = copy * self.shape.columns.div_ceil(SPAN) + column / SPAN;
        let (size, scales) = (self.shape.panel_size(), self.shape.groups * SPAN);
        (
            &cast_slice(&self.steps)[index * size..][..size],
            &self.scales[index * scales..][..scales],
        )
    }
}
