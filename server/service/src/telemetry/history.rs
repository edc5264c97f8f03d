//! A model's last few minutes, so that the status page has rates to show from the moment it opens.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

pub(super) const STEP: Duration = Duration::from_secs(5);

/// Five minutes of steps are kept, and figures cover the last minute of them.
pub(super) const KEPT: usize = 60;
const WINDOW: usize = 12;

/// Calls since the model's first.
#[derive(Clone)]
pub(super) struct Totals {
    pub(super) answered: u64,
    pub(super) failed: u64,
    /// How many were answered within each bucket's bound.
    pub(super) within: Vec<u64>,
}

impl Totals {
    pub(super) fn none(buckets: usize) -> Self {
        Self {
            answered: 0,
            failed: 0,
            within: vec![0; buckets],
        }
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub(crate) struct Recent {
    /// Answers a second.
    rate: f64,
    failure_rate: f64,
    /// In seconds, if there were answers.
    p50: Option<f64>,
    p99: Option<f64>,
    /// Answers a second in each step, oldest first.
    trend: Vec<f64>,
}

pub(super) struct History {
    bounds: &'static [f64],
    /// Never empty.
    steps: Mutex<VecDeque<(Instant, Totals)>>,
}

impl History {
    pub(super) fn new(bounds: &'static [f64]) -> Self {
        let nothing = Totals::none(bounds.len());
        let steps = Mutex::new([(Instant::now(), nothing)].into());
        Self { bounds, steps }
    }

    pub(super) fn push(&self, totals: Totals) {
        let mut steps = self.steps.lock().unwrap_or_else(PoisonError::into_inner);
        if steps.len() > KEPT {
            steps.pop_front();
        }
        steps.push_back((Instant::now(), totals));
    }

    /// `now` is asked under the lock, so that no step is later than its answer.
    pub(super) fn since(&self, now: impl FnOnce() -> Totals) -> Recent {
        let steps = self.steps.lock().unwrap_or_else(PoisonError::into_inner);
        let (now, (start, then)) = (now(), &steps[steps.len().saturating_sub(WINDOW + 1)]);
        let seconds = start.elapsed().max(STEP).as_secs_f64();

        let answered = now.answered - then.answered;
        let within = now
            .within
            .iter()
            .zip(&then.within)
            .map(|(now, then)| now - then);
        let within: Vec<_> = within.collect();
        let percentile = |share| (answered > 0).then(|| self.estimate(&within, answered, share));

        let pairs = steps.iter().zip(steps.iter().skip(1));
        let trend =
            pairs.map(|((_, a), (_, b))| (b.answered - a.answered) as f64 / STEP.as_secs_f64());
        Recent {
            rate: answered as f64 / seconds,
            failure_rate: (now.failed - then.failed) as f64 / seconds,
            p50: percentile(0.5),
            p99: percentile(0.99),
            trend: trend.collect(),
        }
    }

    /// As Prometheus does: evenly within a bucket, and never past the last bound.
    fn estimate(&self, within: &[u64], count: u64, share: f64) -> f64 {
        let rank = count as f64 * share;
        let (mut floor, mut below) = (0.0, 0.0);
        for (&bound, &within) in self.bounds.iter().zip(within) {
            let within = within as f64;
            if within >= rank {
                return floor + (bound - floor) * (rank - below) / (within - below);
            }
            (floor, below) = (bound, within);
        }
        floor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn figures_cover_the_last_minute_and_the_trend_five() {
        let history = History::new(&[1.0, 2.0]);
        // Ten slow answers a second for nine minutes, and then twenty quicker ones.
        let totals = |step: u64| {
            let (slow, quick) = (step.min(108) * 50, step.saturating_sub(108) * 100);
            Totals {
                answered: slow + quick,
                failed: step * 5,
                within: vec![quick / 4, quick],
            }
        };
        for step in 1..=120 {
            tokio::time::advance(STEP).await;
            history.push(totals(step));
        }

        let recent = history.since(|| totals(120));
        assert_eq!((recent.rate, recent.failure_rate), (20.0, 1.0));
        assert!((recent.p50.unwrap() - 4.0 / 3.0).abs() < 1e-9, "{recent:?}");
        assert_eq!(recent.trend, [&[10.0; 48][..], &[20.0; 12]].concat());
    }
}
