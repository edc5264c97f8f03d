//! What is counted of one model's calls. Recording one allocates nothing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use prometheus::core::Metric;
use prometheus::{Histogram, HistogramOpts, proto};
use tonic::Code;

use super::history::{History, KEPT, Recent, Totals};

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
    versions: RwLock<Versions>,
    history: History,
}

struct Versions {
    /// None is for calls that ended before a version was chosen.
    present: BTreeMap<Option<u64>, Series>,
    /// Of those that have been forgotten, so that the history's totals never fall.
    gone: Totals,
}

/// The calls to one version.
pub(super) struct Series {
    counts: [[AtomicU64; CODES.len()]; Api::ALL.len()],
    pub(super) duration: Times,
    pub(super) queue: Times,
    pub(super) compute: Times,
    pub(super) first_token: Times,
    /// Steps of the history since its last call.
    quiet: AtomicUsize,
}

impl Calls {
    pub(super) fn new(model: &str) -> Self {
        Self {
            model: model.into(),
            versions: RwLock::new(Versions {
                present: BTreeMap::new(),
                gone: Totals::none(FINE_BUCKETS.len()),
            }),
            history: History::new(&FINE_BUCKETS),
        }
    }

    pub(super) fn update(&self, version: Option<u64>, update: impl FnOnce(&Series)) {
        if let Some(series) = self.read().present.get(&version) {
            return update(series);
        }
        update(
            self.write()
                .present
                .entry(version)
                .or_insert_with(Series::new),
        );
    }

    pub(super) fn for_each_version(&self, mut visit: impl FnMut(Option<u64>, &Series)) {
        let versions = self.read();
        (versions.present.iter()).for_each(|(&version, series)| visit(version, series));
    }

    /// Takes a step of the history. A version that is not among the `served` is forgotten only after
    /// some minutes with no call, since sessions outlast it and its last calls must be scraped.
    pub(super) fn remember(&self, served: &[u64]) {
        self.history.push(self.totals());
        let Versions { present, gone } = &mut *self.write();
        present.retain(|version, series| {
            let is_kept = version.is_none_or(|version| served.contains(&version))
                || series.quiet.fetch_add(1, Relaxed) < KEPT;
            if !is_kept {
                series.add_to(gone);
            }
            is_kept
        });
    }

    pub(super) fn recent(&self) -> Recent {
        self.history.since(|| self.totals())
    }

    fn totals(&self) -> Totals {
        let versions = self.read();
        let mut totals = versions.gone.clone();
        (versions.present.values()).for_each(|series| series.add_to(&mut totals));
        totals
    }

    fn read(&self) -> RwLockReadGuard<'_, Versions> {
        self.versions.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Versions> {
        self.versions
            .write()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl Series {
    fn new() -> Self {
        Self {
            counts: Default::default(),
            duration: Times::new(&FINE_BUCKETS),
            queue: Times::new(&COARSE_BUCKETS),
            compute: Times::new(&COARSE_BUCKETS),
            first_token: Times::new(&FINE_BUCKETS),
            quiet: AtomicUsize::new(0),
        }
    }

    /// `times` are those of an answered call: in all, in the queue and on the lane.
    pub(super) fn record(&self, api: Api, code: Code, times: Option<[Duration; 3]>) {
        let histograms = [&self.duration, &self.queue, &self.compute];
        for (time, histogram) in times.into_iter().flatten().zip(histograms) {
            histogram.0.observe(time.as_secs_f64());
        }
        self.counts[api as usize][code as usize].fetch_add(1, Relaxed);
        self.quiet.store(0, Relaxed);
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

    fn add_to(&self, totals: &mut Totals) {
        let durations = self.duration.read();
        let failures = self
            .counts()
            .filter(|&(_, code, _)| code != code_name(Code::Ok));
        totals.answered += durations.get_sample_count();
        totals.failed += failures.map(|(.., count)| count).sum::<u64>();
        for (within, bucket) in totals.within.iter_mut().zip(durations.get_bucket()) {
            *within += bucket.cumulative_count();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_version_that_has_gone_loses_its_series_in_time_but_stays_in_the_totals() {
        let calls = Calls::new("m");
        for version in [None, Some(1), Some(2)] {
            calls.update(version, |it| it.record(Api::Native, Code::Aborted, None));
        }
        let after_steps = |steps| {
            (0..steps).for_each(|_| calls.remember(&[2]));
            let mut versions = Vec::new();
            calls.for_each_version(|version, _| versions.push(version));
            (versions, calls.totals().failed)
        };
        assert_eq!(after_steps(KEPT), (vec![None, Some(1), Some(2)], 3));
        assert_eq!(after_steps(1), (vec![None, Some(2)], 3));
    }
}
