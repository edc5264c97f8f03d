use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

/// How often something happened, and how long it took in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub count: u64,
    pub time: Duration,
}

impl Tally {
    pub(crate) fn add(&mut self, time: Duration) {
        self.count += 1;
        self.time += time;
    }
}

/// What one version of a model has done since the server started. Warming up is not counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Requests that were answered, from arrival to reply.
    pub success: Tally,
    /// Requests that were refused, failed or were cancelled.
    pub fail: Tally,
    /// The part of `success` before a lane took the call.
    pub queue: Tally,
    /// The part of `success` on the lane.
    pub compute: Tally,
    /// Runs on a lane that answered a request, and steps of generation, by how many shared them.
    pub batches: BTreeMap<usize, Tally>,
    pub last_request: Option<SystemTime>,
    pub loads: Tally,
    pub failed_loads: Tally,
    pub evictions: u64,
    pub plans_compiled: u64,
    pub guard_misses: u64,
    pub sessions_opened: u64,
    /// Sessions that were ended for being idle.
    pub sessions_expired: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    /// Generations that lost their cache to an earlier one, and read their context again.
    pub preemptions: u64,
}

impl Statistics {
    /// Runs on a lane that answered a request. A batch is one.
    pub fn runs(&self) -> u64 {
        self.batches.values().map(|tally| tally.count).sum()
    }
}
