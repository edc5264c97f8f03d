//! Reductions, running totals and orderings along an axis of a dense tensor of any type.

use std::cmp::Ordering;
use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};
use pteron_compiler::BoundStep;
use pteron_graph::Reduction;
use pteron_tensor::{DType, Element, Scalar, with_element};

use super::{GRAIN, Routine};

/// Lines that lie side by side are walked together, this many at a time.
const STRIP: usize = 64;

/// The sizes before, along and after some axes of a step's input.
pub(super) fn sizes(step: &BoundStep, axes: Range<usize>) -> [usize; 3] {
    let shape = &step.inputs[0].layout.shape;
    [0..axes.start, axes.clone(), axes.end..shape.len()].map(|part| shape[part].iter().product())
}

/// What totals of `T` are kept in: `f64`, or an integer that wraps.
trait Total: Copy + PartialOrd + Send + Sync {
    fn of<T: Element>(x: T) -> Self;
    fn scalar(self) -> Scalar;
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
}

macro_rules! total {
    ($type:ty, $from:ident, $scalar:ident, $add:path, $multiply:path) => {
        impl Total for $type {
            fn of<T: Element>(x: T) -> Self {
                x.to_scalar().$from() as Self
            }

            fn scalar(self) -> Scalar {
                Scalar::$scalar(self as _)
            }

            fn add(self, other: Self) -> Self {
                $add(self, other)
            }

            fn multiply(self, other: Self) -> Self {
                $multiply(self, other)
            }
        }
    };
}

total!(f64, to_f64, Float, std::ops::Add::add, std::ops::Mul::mul);
total!(i64, to_i64, Int, i64::wrapping_add, i64::wrapping_mul);
total!(u64, to_i64, Int, u64::wrapping_add, u64::wrapping_mul);

fn is_nan<T: PartialOrd>(x: T) -> bool {
    x.partial_cmp(&x).is_none()
}

/// Whether `new` takes the place of `best` as an extreme. The first NaN wins.
fn beats<T: Copy + PartialOrd>(new: T, best: T, side: Ordering) -> bool {
    new.partial_cmp(&best)
        .map_or(!is_nan(best), |order| order == side)
}

/// Calls `body` with each `[length, inner]` block of the input, and its `per_block` outputs.
fn blockwise<T: Element, U: Pod + Send>(
    [_, length, inner]: [usize; 3],
    per_block: usize,
    body: impl Fn(&[T], &mut [U]) + Send + Sync + 'static,
) -> Routine {
    let size = length * inner;
    let per_task = GRAIN.div_ceil(size.max(1));
    Routine::of_floats(0, move |cx| {
        let (input, output) = (cx.memory.read::<T>(0), cast_slice_mut(cx.output));
        cx.threads
            .for_each_chunk(output, per_task * per_block, &|task, output| {
                for (block, output) in (task * per_task..).zip(output.chunks_mut(per_block)) {
                    body(&input[block * size..][..size], output);
                }
            });
    })
}

/// The total of each line, or with `running` each of its partial totals.
pub(super) fn fold(
    reduction: Reduction,
    axes: Range<usize>,
    running: bool,
    step: &BoundStep,
) -> Routine {
    let (sizes, dtype) = (sizes(step, axes), step.output.dtype);
    let of_none = i64::from(matches!(reduction, Reduction::Product | Reduction::Min));
    let reduction = match (dtype, reduction) {
        (DType::Bool, Reduction::Sum) => Reduction::Max,
        (DType::Bool, Reduction::Product) => Reduction::Min,
        _ => reduction,
    };
    let fold = Fold {
        reduction,
        sizes,
        running,
        of_none,
    };
    with_element!(dtype, T => if const { T::DTYPE.is_float() } {
        fold.bind::<T, f64>()
    } else if const { T::DTYPE.is_unsigned() } {
        fold.bind::<T, u64>()
    } else {
        fold.bind::<T, i64>()
    })
}

#[derive(Clone, Copy)]
struct Fold {
    reduction: Reduction,
    sizes: [usize; 3],
    running: bool,
    /// The total of an empty line.
    of_none: i64,
}

impl Fold {
    fn bind<T: Element, A: Total>(self) -> Routine {
        let [_, length, inner] = self.sizes;
        let per_block = if self.running { length * inner } else { inner };
        let extreme = |side| move |best: A, new: A| if beats(new, best, side) { new } else { best };
        blockwise(self.sizes, per_block, move |block: &[T], out| {
            match self.reduction {
                _ if length == 0 => out.fill(T::from_scalar(self.of_none.into())),
                Reduction::Sum => self.block(block, out, A::add),
                Reduction::Product => self.block(block, out, A::multiply),
                Reduction::Min => self.block(block, out, extreme(Ordering::Less)),
                Reduction::Max => self.block(block, out, extreme(Ordering::Greater)),
            }
        })
    }

    fn block<T: Element, A: Total>(self, block: &[T], out: &mut [T], combine: impl Fn(A, A) -> A) {
        let ([_, length, inner], narrow) = (self.sizes, |total: A| T::from_scalar(total.scalar()));
        if inner == 1 && !self.running {
            let rest = block[1..].iter().map(|&x| A::of(x));
            out[0] = narrow(rest.fold(A::of(block[0]), combine));
            return;
        }

        let mut totals = [A::of(block[0]); STRIP];
        for first in (0..inner).step_by(STRIP) {
            let totals = &mut totals[..STRIP.min(inner - first)];
            for index in 0..length {
                let start = index * inner + first;
                for (total, &x) in totals.iter_mut().zip(&block[start..]) {
                    *total = if index == 0 {
                        A::of(x)
                    } else {
                        combine(*total, A::of(x))
                    };
                }
                if self.running || index + 1 == length {
                    let out = &mut out[if self.running { start } else { first }..];
                    (out.iter_mut().zip(&*totals)).for_each(|(out, &total)| *out = narrow(total));
                }
            }
        }
    }
}

pub(super) fn arg_reduce(largest: bool, axis: usize, step: &BoundStep) -> Routine {
    let sizes @ [_, _, inner] = sizes(step, axis..axis + 1);
    let side = if largest {
        Ordering::Greater
    } else {
        Ordering::Less
    };
    with_element!(step.inputs[0].dtype, T => blockwise(sizes, inner, move |block: &[T], out| {
        first_extremes(side, block, out);
    }))
}

fn first_extremes<T: Copy + PartialOrd>(side: Ordering, block: &[T], out: &mut [i64]) {
    if let [position] = out {
        let entries = block.iter().copied().zip(0..);
        let best = entries.reduce(|best, new| {
            if beats(new.0, best.0, side) {
                new
            } else {
                best
            }
        });
        *position = best.map_or(0, |best| best.1);
        return;
    }

    let inner = out.len();
    for (first, out) in (0..).step_by(STRIP).zip(out.chunks_mut(STRIP)) {
        let mut best = [block[0]; STRIP];
        for (index, row) in (0..).zip(block.chunks_exact(inner)) {
            for ((position, best), &new) in out.iter_mut().zip(&mut best).zip(&row[first..]) {
                if index == 0 || beats(new, *best, side) {
                    (*position, *best) = (index, new);
                }
            }
        }
    }
}

/// Sorts pairs of a key and a position, which no two elements share, so the sort is stable.
pub(super) fn arg_sort(descending: bool, step: &BoundStep, threads: usize) -> Routine {
    let width = step.output.layout.shape.last().copied().unwrap_or(1).max(1);
    let (per_task, flip) = (GRAIN.div_ceil(width), if descending { u64::MAX } else { 0 });
    let keys: fn(&[u8], &mut [[u64; 2]]) = with_element!(step.inputs[0].dtype, T => |row, pairs| {
        let row = bytemuck::cast_slice::<_, T>(row);
        (pairs.iter_mut().zip(row)).for_each(|(pair, &x)| pair[0] = sort_key(x));
    });
    let row_size = width * step.inputs[0].dtype.size();

    Routine::of_floats(width.saturating_mul(4 * threads), move |cx| {
        let task = |task: usize, output: &mut [u64], pairs: &mut [[u64; 2]]| {
            for (row, output) in (task * per_task..).zip(output.chunks_mut(width)) {
                keys(&cx.memory.read(0)[row * row_size..][..row_size], pairs);
                for (position, pair) in (0..).zip(pairs.iter_mut()) {
                    *pair = [pair[0] ^ flip, position];
                }
                pairs.sort_unstable_by_key(|pair| u128::from(pair[0]) << 64 | u128::from(pair[1]));
                (output.iter_mut().zip(&*pairs)).for_each(|(out, pair)| *out = pair[1]);
            }
        };
        let (output, scratch) = (cast_slice_mut(cx.output), cast_slice_mut(cx.scratch));
        (cx.threads).for_each_chunk_with_scratch(output, per_task * width, scratch, width, &task);
    })
}

/// Keeps the order. Both zeros have one key, and every NaN has the largest.
fn sort_key<T: Element>(x: T) -> u64 {
    const SIGN: u64 = 1 << 63;
    match x.to_scalar() {
        Scalar::Float(x) if x.is_nan() => u64::MAX,
        Scalar::Float(x) if x < 0.0 => !x.to_bits(),
        Scalar::Float(x) => x.to_bits() | SIGN,
        x if T::DTYPE.is_unsigned() => x.to_i64() as u64,
        x => x.to_i64() as u64 ^ SIGN,
    }
}
