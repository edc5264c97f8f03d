//! Whether a call should start beside those that run, on a device whose lanes share its threads.

use super::Load;

/// A call gains little from more threads than this, so it is not worth waiting for them.
const AMPLE: usize = 4;

/// `batch` is the most calls that pay to share its run. `threads` is what its lane would have.
///
/// A model that has no lane gets one, if one is free. A second lane
/// raises throughput, but slows the first and thins its batches, so that takes a backlog.
pub(crate) fn is_worth_a_lane(model: Load, batch: usize, threads: usize) -> bool {
    model.running == 0 || model.waiting > batch || (batch == 1 && threads >= AMPLE)
}

/// Whether the last free lane is kept for a model that has none. Of two lanes, that would cost too much.
pub(crate) fn is_kept_for_another(model: Load, running: usize, lanes: usize) -> bool {
    model.running > 0 && lanes > 2 && running + 1 == lanes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_lane_takes_a_backlog_or_threads_to_spare() {
        for (running, waiting, batch, threads, expected) in [
            (0, 1, 64, 1, true),
            (1, 1, 1, 1, false),
            (1, 2, 1, 1, true),
            (1, 1, 1, 32, true),
            (1, 31, 64, 32, false),
            (1, 8, 7, 1, true),
        ] {
            let load = Load { running, waiting };
            assert_eq!(is_worth_a_lane(load, batch, threads), expected, "{load:?}");
        }
    }
}
