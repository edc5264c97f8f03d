//! How long a replica's calls take, by method and by the size of their inputs.

use std::collections::BTreeMap;
use std::time::Duration;

/// Calls that should take about as long as one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Size {
    method: usize,
    /// Four to each doubling, which also bounds their number.
    class: u8,
}

impl Size {
    pub(crate) fn new(method: usize, elements: usize) -> Self {
        let class = ((elements as f32).log2() * 4.0) as u8;
        Self { method, class }
    }
}

/// Moving averages, which are zero until there has been a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Timing {
    /// From the start of a run to its end.
    pub(crate) latency: Duration,
    /// A call's part of that, after sharing with its batch and with other lanes.
    pub(crate) cost: Duration,
}

impl Timing {
    fn add(&mut self, run: Self) {
        let blend = |mean: Duration, sample| match mean.is_zero() {
            true => sample,
            false => (mean * 7 + sample) / 8,
        };
        self.latency = blend(self.latency, run.latency);
        self.cost = blend(self.cost, run.cost);
    }
}

#[derive(Default)]
pub(crate) struct Timings {
    by_size: BTreeMap<Size, Timing>,
    overall: Timing,
}

impl Timings {
    pub(crate) fn add(&mut self, size: Size, run: Timing) {
        self.by_size.entry(size).or_default().add(run);
        self.overall.add(run);
    }

    /// For a call whose inputs are not known yet.
    pub(crate) fn overall(&self) -> Timing {
        self.overall
    }

    /// A size that has not run takes at least as long as the next smaller. To guess any higher
    /// could refuse a call that would have been in time.
    pub(crate) fn of(&self, size: Size) -> Timing {
        let mut up_to = self.by_size.range(Size { class: 0, ..size }..=size);
        up_to.next_back().map(|(_, &it)| it).unwrap_or_default()
    }
}
