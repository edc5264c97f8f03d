use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::time::Instant;

/// Why a call got no answer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{status}: {message}")]
pub struct Failure {
    /// What failures are counted by, such as `UNAVAILABLE` or `HTTP 503`.
    pub status: String,
    pub message: String,
}

impl Failure {
    pub(crate) const CONNECTION: &str = "CONNECTION";

    pub fn new(status: impl Into<String>, message: impl Into<String>) -> Self {
        let (status, message) = (status.into(), message.into());
        Self { status, message }
    }
}

impl From<pteron_client::Error> for Failure {
    fn from(error: pteron_client::Error) -> Self {
        Self::new(format!("{:?}", error.kind()), error.message())
    }
}

impl From<pteron_transport::Error> for Failure {
    fn from(error: pteron_transport::Error) -> Self {
        Self::new(Self::CONNECTION, error.message)
    }
}

/// What is known of an answer, besides when it ended.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    /// When each token came, if it is generated text.
    pub tokens: Vec<Instant>,
}

impl From<()> for Answer {
    fn from((): ()) -> Self {
        Self::default()
    }
}

/// A distribution of times, to three digits.
#[derive(Clone, Debug)]
pub struct Times {
    micros: Histogram<u64>,
}

impl Times {
    fn new() -> Self {
        let micros = Histogram::new(3).expect("three digits are within the library's range");
        Self { micros }
    }

    pub(crate) fn record(&mut self, time: Duration) {
        self.micros += time.as_micros() as u64;
    }

    pub fn is_empty(&self) -> bool {
        self.micros.is_empty()
    }

    /// The time that this share of them stayed within, such as 0.99.
    pub fn quantile(&self, share: f64) -> Duration {
        Duration::from_micros(self.micros.value_at_quantile(share))
    }

    pub fn mean(&self) -> Duration {
        Duration::from_micros(self.micros.mean().round() as u64)
    }
}

/// What the calls that were due during a measurement came to.
#[derive(Clone, Debug)]
pub struct Report {
    /// From when each answered call was due until its end.
    pub latencies: Times,
    /// From when each was due until its first token.
    pub first_token: Times,
    /// From each of its tokens until the next.
    pub between_tokens: Times,
    /// How many calls failed with each status, and the first of them.
    pub failures: BTreeMap<String, (u64, Failure)>,
    /// Answers that came during the measurement, whenever their calls were due.
    pub(crate) delivered: u64,
    /// Likewise the tokens of answered calls.
    pub(crate) delivered_tokens: u64,
    pub(crate) duration: Duration,
}

impl Report {
    pub(crate) fn new() -> Self {
        Self {
            latencies: Times::new(),
            first_token: Times::new(),
            between_tokens: Times::new(),
            failures: BTreeMap::new(),
            delivered: 0,
            delivered_tokens: 0,
            duration: Duration::ZERO,
        }
    }

    pub(crate) fn record(
        &mut self,
        due: Instant,
        ended: Instant,
        result: &Result<Answer, Failure>,
    ) {
        match result {
            Ok(Answer { tokens }) => {
                self.latencies.record(ended - due);
                if let Some(&first) = tokens.first() {
                    self.first_token.record(first - due);
                }
                for pair in tokens.windows(2) {
                    self.between_tokens.record(pair[1] - pair[0]);
                }
            }
            Err(failure) => {
                let entry = self.failures.entry(failure.status.clone());
                entry.or_insert_with(|| (0, failure.clone())).0 += 1;
            }
        }
    }

    pub fn answered(&self) -> u64 {
        self.latencies.micros.len()
    }

    pub fn failed(&self) -> u64 {
        self.failures.values().map(|(count, _)| count).sum()
    }

    /// How long the measurement lasted, or has so far.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// Answers a second. Those that came after the end don't count, so a backlog can't raise it.
    pub fn throughput(&self) -> f64 {
        self.rate(self.delivered)
    }

    /// Tokens a second, of all clients together, counted in the same way.
    pub fn token_throughput(&self) -> f64 {
        self.rate(self.delivered_tokens)
    }

    fn rate(&self, count: u64) -> f64 {
        match self.duration.is_zero() {
            true => 0.0,
            false => count as f64 / self.duration.as_secs_f64(),
        }
    }

    /// The latency that this share of answered calls stayed within, such as 0.99.
    pub fn latency(&self, quantile: f64) -> Duration {
        self.latencies.quantile(quantile)
    }
}

/// The calls that were due in one second.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Second {
    pub answered: u64,
    pub failed: u64,
}

/// A report, with its parts.
#[derive(Clone, Debug)]
pub struct Measurement {
    pub total: Report,
    pub by_model: Vec<Report>,
    pub timeline: Vec<Second>,
    /// How long after they were due calls were sent.
    pub lags: Times,
}

impl Measurement {
    pub(crate) fn new(models: usize) -> Self {
        Self {
            total: Report::new(),
            by_model: vec![Report::new(); models],
            timeline: Vec::new(),
            lags: Times::new(),
        }
    }
}
