//! What the pool should do, as pure functions of plain values. Nothing here locks, waits or
//! reads a clock.

mod fair_queue;
mod placement;
mod routing;
mod splitting;
mod timings;
mod versions;

pub use fair_queue::Priority;
pub(crate) use fair_queue::{FairQueue, Load};
pub(crate) use placement::{
    Candidate, Effort, LONG_IDLE, Occupant, Occupation, Rank, Step, choose, explain,
};
pub(crate) use routing::{
    Presence, Route, Spread, expected_wait, is_too_late, route, spread, surplus,
};
pub(crate) use splitting::{is_kept_for_another, is_worth_a_lane};
pub(crate) use timings::{Size, Timing, Timings};
pub(crate) use versions::VersionPolicy;
