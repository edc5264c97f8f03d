use std::time::Duration;

use fastrand::Rng;
use pteron_client::Error;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::Report;

/// When calls are sent.
#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    /// Each client sends its next call when its last one has ended.
    Closed { clients: usize },
    /// Calls come at random, at a mean rate a second, however the server is doing. Latency counts
    /// from when a call was due, so a generator that falls behind hides no delay.
    Open { rate: f64 },
}

#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub arrivals: Arrivals,
    /// Calls that end in this first stretch are not counted.
    pub warm_up: Duration,
    /// The stretch after that. Calls that are still running at its end are cancelled.
    pub duration: Duration,
    pub seed: u64,
}

impl Traffic {
    /// Sends the calls that `call` makes, which may draw its choices from the generator.
    pub async fn run<T, F>(self, mut call: impl FnMut(&mut Rng) -> F) -> Report
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let (mut rng, mut running) = (Rng::with_seed(self.seed), JoinSet::new());
        let mut send = |running: &mut JoinSet<_>, rng: &mut Rng, due: Instant| {
            let call = call(rng);
            running.spawn(async move { call.await.map(|_| due.elapsed()) });
        };

        let mut due = Instant::now();
        let (counted, end) = (due + self.warm_up, due + self.warm_up + self.duration);
        let (clients, rate) = match self.arrivals {
            Arrivals::Closed { clients } => (clients, None),
            Arrivals::Open { rate } => (0, Some(rate)),
        };
        (0..clients).for_each(|_| send(&mut running, &mut rng, due));

        let mut report = Report::new(self.duration);
        let mut finish = std::pin::pin!(sleep_until(end));
        loop {
            tokio::select! {
                biased;
                () = &mut finish => return report,
                Some(Ok(outcome)) = running.join_next() => {
                    let now = Instant::now();
                    if now >= counted {
                        report.record(outcome);
                    }
                    if rate.is_none() {
                        send(&mut running, &mut rng, now);
                    }
                }
                () = sleep_until(due), if rate.is_some() => {
                    send(&mut running, &mut rng, due);
                    let gap = -(1.0 - rng.f64()).ln() / rate.unwrap_or(1.0);
                    due += Duration::from_secs_f64(gap);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use pteron_client::{ErrorKind, Tensor};
    use tokio::time::sleep;

    use super::*;

    /// Every call takes 100 ms, and a share of them fails.
    async fn simulate(arrivals: Arrivals, failing: f64) -> Report {
        let traffic = Traffic {
            arrivals,
            warm_up: Duration::from_millis(1050),
            duration: Duration::from_secs(10),
            seed: 1,
        };
        let call = |rng: &mut Rng| {
            let length = usize::from(rng.f64() >= failing);
            async move {
                sleep(Duration::from_millis(100)).await;
                Tensor::new([1], vec![0f32; length])
            }
        };
        traffic.run(call).await
    }

    #[tokio::test(start_paused = true)]
    async fn closed_clients_wait_for_their_answers() {
        let report = simulate(Arrivals::Closed { clients: 4 }, 0.0).await;
        assert_eq!((report.throughput(), report.failed()), (40.0, 0));
        assert_eq!(report.latency(0.99).as_millis(), 100);
    }

    #[tokio::test(start_paused = true)]
    async fn open_arrivals_keep_their_rate_and_count_failures_apart() {
        let report = simulate(Arrivals::Open { rate: 400.0 }, 0.25).await;
        assert!((285.0..315.0).contains(&report.throughput()), "{report:?}");
        assert!((900..1100).contains(&report.failures[&ErrorKind::InvalidInput].0));
    }
}
