//! How many lanes the CPU has, and the numbers of threads that their steps are divided for.

use std::iter::successors;

use pteron_compiler::{BoundStep, Work};

/// Each lane has an arena and reads the weights for itself, so more would cost more than they gain.
const MAX_LANES: usize = 16;

/// Multiply-adds that take one core about 0.1 ms, which is what it costs to wake another.
const BRIEF_CALL: f64 = 4e6;
const SMALL_OPERAND: usize = 1 << 16;

pub(crate) fn lane_count(threads: usize) -> usize {
    threads.min(MAX_LANES)
}

/// Descending, from all threads to those of one lane when all lanes run. A step is bound for each,
/// so they are few: a lane uses the least that is no less than what it has.
pub(crate) fn widths(threads: usize) -> Vec<usize> {
    let least = threads.div_ceil(lane_count(threads));
    let narrower = |&width: &usize| (width > least).then(|| width.div_ceil(4).max(least));
    successors(Some(threads), narrower).collect()
}

/// Whether a step is best left to one thread, given the work of its whole call. `call` counts what
/// steps write, so one that only reads much is told by its operands.
pub(crate) fn is_brief(call: Work, step: &BoundStep) -> bool {
    call.multiply_adds + 4.0 * (call.weight_bytes + call.result_bytes) < BRIEF_CALL
        && (step.inputs.iter()).all(|view| view.layout.element_count() < SMALL_OPERAND)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widths_are_few_and_reach_down_to_one_lanes_share() {
        for (threads, expected) in [
            (1, &[1][..]),
            (2, &[2, 1]),
            (8, &[8, 2, 1]),
            (24, &[24, 6, 2]),
            (64, &[64, 16, 4]),
        ] {
            assert_eq!(widths(threads), expected);
        }
    }
}
