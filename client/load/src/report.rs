use std::collections::HashMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use pteron_client::{Error, ErrorKind};

/// What the calls that ended during a measurement came to.
#[derive(Clone, Debug)]
pub struct Report {
    /// Of answered calls, in microseconds.
    latencies: Histogram<u64>,
    /// How many calls failed in each way, with the first one's error.
    pub failures: HashMap<ErrorKind, (u64, Error)>,
    duration: Duration,
}

impl Report {
    pub(crate) fn new(duration: Duration) -> Self {
        Self {
            latencies: Histogram::new(3).expect("three digits are within the library's range"),
            failures: HashMap::new(),
            duration,
        }
    }

    pub(crate) fn record(&mut self, outcome: Result<Duration, Error>) {
        match outcome {
            Ok(latency) => self.latencies += latency.as_micros() as u64,
            Err(error) => self.failures.entry(error.kind()).or_insert((0, error)).0 += 1,
        }
    }

    pub fn answered(&self) -> u64 {
        self.latencies.len()
    }

    pub fn failed(&self) -> u64 {
        self.failures.values().map(|(count, _)| count).sum()
    }

    /// Answered calls a second.
    pub fn throughput(&self) -> f64 {
        self.answered() as f64 / self.duration.as_secs_f64()
    }

    /// The latency that this share of answered calls stayed within, such as 0.99.
    pub fn latency(&self, quantile: f64) -> Duration {
        Duration::from_micros(self.latencies.value_at_quantile(quantile))
    }
}
