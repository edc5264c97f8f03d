//! What is counted of one model's calls. Recording one takes no lock and allocates nothing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prometheus::core::Metric;
use prometheus::{Histogram, HistogramOpts, proto};
use tonic::Code;

use super::history::{History, Recent, Totals};

/// In seconds. These are close, since percentiles are read from them.
const FINE_BUCKETS: [f64; 30] = [
    0.0001, 0.0002, 0.0003, 0.0005, 0.00075, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.0075, 0.01,
    0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0, 2.0, 3.0, 5.0, 10.0, 30.0,
    60.0,
];
const COARSE_BUCKETS: [f64; 13] = [
    0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 60.0,
];

/// gRPC's names, by number.
const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

pub(super) fn code_name(code: Code) -> &'static str {
    CODES[code as usize]
}

/// The way that a call came in.
#[derive(Clone, Copy)]
pub(crate) enum Api {
    Native,
    V2Grpc,
    V2Http,
    OpenAi,
}

impl Api {
    const ALL: [Self; 4] = [Self::Native, Self::V2Grpc, Self::V2Http, Self::OpenAi];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::V2Grpc => "v2_grpc",
            Self::V2Http => "v2_http",
            Self::OpenAi => "openai",
        }
    }
}

pub(super) struct Calls {
    pub(super) model: String,
    counts: [[AtomicU64; CODES.len()]; Api::ALL.len()],
    pub(super) duration: Times,
    pub(super) queue: Times,
    pub(super) compute: Times,
    pub(super) first_token: Times,
    history: History,
}

impl Calls {
    pub(super) fn new(model: &str) -> Self {
        Self {
            model: model.into(),
            counts: Default::default(),
            duration: Times::new(&FINE_BUCKETS),
            queue: Times::new(&COARSE_BUCKETS),
            compute: Times::new(&COARSE_BUCKETS),
            first_token: Times::new(&FINE_BUCKETS),
            history: History::new(&FINE_BUCKETS),
        }
    }

    pub(super) fn count(&self, api: Api, code: Code) {
        self.counts[api as usize][code as usize].fetch_add(1, Relaxed);
    }

    pub(super) fn time(&self, duration: Duration, queue: Duration, compute: Duration) {
        self.duration.0.observe(duration.as_secs_f64());
        self.queue.0.observe(queue.as_secs_f64());
        self.compute.0.observe(compute.as_secs_f64());
    }

    pub(super) fn time_first_token(&self, time: Duration) {
        self.first_token.0.observe(time.as_secs_f64());
    }

    /// Each API and code that has occurred, and how often.
    pub(super) fn counts(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
        let of_api = |(api, counts): (Api, &[AtomicU64; CODES.len()])| {
            let counts = counts.each_ref().map(|count| count.load(Relaxed));
            CODES
                .into_iter()
                .zip(counts)
                .map(move |(code, count)| (api.name(), code, count))
        };
        let all = Api::ALL.into_iter().zip(&self.counts).flat_map(of_api);
        all.filter(|&(.., count)| count > 0)
    }

    pub(super) fn remember(&self) {
        self.history.push(self.totals());
    }

    pub(super) fn recent(&self) -> Recent {
        self.history.since(|| self.totals())
    }

    fn totals(&self) -> Totals {
        let durations = self.duration.read();
        let failures = self
            .counts()
            .filter(|&(_, code, _)| code != code_name(Code::Ok));
        Totals {
            answered: durations.get_sample_count(),
            failed: failures.map(|(.., count)| count).sum(),
            within: durations
                .get_bucket()
                .iter()
                .map(proto::Bucket::cumulative_count)
                .collect(),
        }
    }
}

pub(super) struct Times(Histogram);

impl Times {
    fn new(buckets: &[f64]) -> Self {
        // Its name and labels are given at each scrape.
        let options = HistogramOpts::new("times", "times").buckets(buckets.into());
        Self(Histogram::with_opts(options).expect("the buckets ascend"))
    }

    pub(super) fn read(&self) -> proto::Histogram {
        self.0.metric().get_histogram().clone()
    }
}
