//! Which replica a request goes to, whether it is worth queueing, and how many replicas there are.

use std::cmp::Reverse;
use std::time::Duration;

use super::{LONG_IDLE, Rank};

/// A queue of this many calls for each replica earns another replica.
const LONG_QUEUE: usize = 8;

/// A replica, as a request sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) rank: Rank,
    /// The work that each lane of its device has yet to do.
    pub(crate) backlog: Duration,
    /// How long its calls take.
    pub(crate) cost: Duration,
}

/// The best-ranked replica if its device is idle, and otherwise the one that would answer first.
pub(crate) fn route(routes: &[Route]) -> Option<usize> {
    let best = routes.iter().map(|route| route.rank).max()?;
    (0..routes.len()).min_by_key(|&at| {
        let Route {
            rank,
            backlog,
            cost,
        } = routes[at];
        let is_ideal = rank == best && backlog.is_zero();
        (Some(backlog + cost).filter(|_| !is_ideal), Reverse(rank))
    })
}

/// How long a call waits behind `own` work of its model, on a device that has `backlog` in all and
/// shares its time between `models`.
pub(crate) fn expected_wait(own: Duration, backlog: Duration, models: usize) -> Duration {
    let others = own.saturating_mul(models.saturating_sub(1) as u32);
    own + others.min(backlog.saturating_sub(own))
}

/// Whether a call that should take `expected` is not worth starting. Under overload, calls that
/// only just make it would otherwise fill the device with work that is cut off.
pub(crate) fn is_too_late(expected: Duration, left: Duration) -> bool {
    expected + expected / 4 > left
}

/// A replica, as the upkeep sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Presence {
    pub(crate) rank: Rank,
    /// Zero while it is in use.
    pub(crate) unused: Duration,
}

/// A replica that a model can do without: one that is long idle and is not its best.
pub(crate) fn surplus(replicas: &[Presence]) -> Option<usize> {
    let best =
        (0..replicas.len()).max_by_key(|&at| (replicas[at].rank, Reverse(replicas[at].unused)))?;
    (0..replicas.len()).find(|&at| at != best && replicas[at].unused >= LONG_IDLE)
}

/// Where a model should get another replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spread {
    Nowhere,
    /// Its queue is long.
    Anywhere,
    /// It is in demand, so it should be on a better device than this if one has room.
    Above(Rank),
}

/// `queue` is the longest that the model's queue has lately been, counting only the requests that
/// were free to go to any device.
pub(crate) fn spread(replicas: &[Presence], queue: usize) -> Spread {
    match replicas.iter().map(|replica| replica.rank).max() {
        Some(_) if queue >= LONG_QUEUE * replicas.len() => Spread::Anywhere,
        Some(best) if queue > 0 => Spread::Above(best),
        _ => Spread::Nowhere,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_request_goes_to_the_least_wait_but_an_idle_best_device_always_wins() {
        for (replicas, expected) in [
            (&[(10, 0, 1), (100, 0, 5)][..], 1),
            (&[(10, 0, 50), (100, 20, 5)], 1),
            (&[(10, 0, 50), (100, 200, 5)], 0),
            (&[(100, 1, 5), (100, 0, 9), (100, 0, 5)], 1),
            (&[(100, 30, 5), (100, 10, 5)], 1),
        ] {
            let routes = replicas.iter().map(|&(priority, backlog, cost)| Route {
                rank: Rank::of(priority),
                backlog: MS * backlog,
                cost: MS * cost,
            });
            assert_eq!(
                route(&routes.collect::<Vec<_>>()),
                Some(expected),
                "{replicas:?}"
            );
        }
    }

    #[test]
    fn other_models_delay_a_call_by_no_more_than_their_share_or_their_work() {
        assert_eq!(expected_wait(MS * 10, MS * 1000, 3), MS * 30);
        assert_eq!(expected_wait(MS * 10, MS * 14, 3), MS * 14);
    }
}
