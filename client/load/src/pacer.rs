//! When an open loop's calls are due.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::mpsc;
use tokio::time::Instant;

/// A Poisson process. The times depend on nothing but the arguments.
pub(crate) struct Poisson {
    rate: f64,
    span: Range<Instant>,
    rng: Rng,
    /// Seconds since the start.
    offset: f64,
}

impl Poisson {
    pub(crate) fn new(rate: f64, span: Range<Instant>, rng: Rng) -> Self {
        Self {
            rate,
            span,
            rng,
            offset: 0.0,
        }
    }
}

impl Iterator for Poisson {
    type Item = Instant;

    fn next(&mut self) -> Option<Instant> {
        self.offset -= (1.0 - self.rng.f64()).ln() / self.rate;
        let offset = Duration::try_from_secs_f64(self.offset).ok()?;
        (offset < self.span.end - self.span.start).then(|| self.span.start + offset)
    }
}

/// Gives each time as it comes. It has a thread, since Tokio's timers are up to 2 ms late, and that
/// would count as latency.
pub(crate) fn pace(times: Poisson) -> mpsc::Receiver<Instant> {
    let (sender, receiver) = mpsc::channel(1024);
    std::thread::spawn(move || {
        for due in times {
            std::thread::sleep(due.duration_since(Instant::now()));
            if sender.blocking_send(due).is_err() {
                break;
            }
        }
    });
    receiver
}

/// [`pace`] on Tokio's timers, for when latency is not wanted. It wakes one thread fewer for each call.
pub(crate) fn pace_roughly(times: Poisson) -> mpsc::Receiver<Instant> {
    let (sender, receiver) = mpsc::channel(1024);
    tokio::spawn(async move {
        for due in times {
            tokio::time::sleep_until(due).await;
            if sender.send(due).await.is_err() {
                break;
            }
        }
    });
    receiver
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_exponential_with_the_right_mean() {
        let start = Instant::now();
        let times: Vec<_> = Poisson::new(
            1000.0,
            start..start + Duration::from_secs(100),
            Rng::with_seed(1),
        )
        .collect();
        assert!((99_000..101_000).contains(&times.len()));

        for means in [1, 2, 4] {
            let long = |pair: &&[Instant]| pair[1] - pair[0] > Duration::from_millis(means);
            let share = times.windows(2).filter(long).count() as f64 / times.len() as f64;
            assert!((share - (-(means as f64)).exp()).abs() < 0.005, "{share}");
        }
    }
}
