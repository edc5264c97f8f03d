//! Which device should take something that needs memory, and what must make way for it.

use std::cmp::Reverse;
use std::time::Duration;

use pteron_devices::ByteCount;

/// A model that has gone unused for this long makes way even when a lesser device has room.
pub(crate) const LONG_IDLE: Duration = Duration::from_secs(60);

/// How good a device is for a model. The higher one wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) preferred: bool,
    pub(crate) priority: i32,
}

impl Rank {
    pub(crate) fn of(priority: i32) -> Self {
        let preferred = false;
        Self {
            preferred,
            priority,
        }
    }
}

/// How much it takes to make room. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effort {
    /// Nothing but the lanes' arenas gives way.
    None,
    LongIdle,
    /// Idle sessions move to the host, and any model that is not in use goes.
    Unused,
    /// Calls in progress have to end.
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occupation {
    Unused,
    /// It has calls, and could go once they end.
    Busy,
    /// It takes no new calls, and goes when its last one ends.
    Leaving,
    /// It has to stay, as for a session.
    Held,
}

/// A replica that is on a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Occupant {
    pub(crate) size: ByteCount,
    pub(crate) occupation: Occupation,
    /// The time since it was last used.
    pub(crate) age: Duration,
}

/// A device that could be chosen.
#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub(crate) rank: Rank,
    pub(crate) need: ByteCount,
    pub(crate) free: ByteCount,
    pub(crate) arenas: ByteCount,
    /// The state of idle sessions that could move to the host.
    pub(crate) idle_state: ByteCount,
    /// Outputs and loads, which end by themselves.
    pub(crate) passing: ByteCount,
    pub(crate) occupants: Vec<Occupant>,
}

/// The next thing to do to make room. A number is a position among the occupants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    ShrinkArenas,
    ParkSession,
    Evict(usize),
    Wait,
}

impl Candidate {
    /// The memory that would be free after `effort`.
    pub(crate) fn room(&self, effort: Effort) -> ByteCount {
        let yields = |occupant: &&Occupant| match occupant.occupation {
            Occupation::Unused if occupant.age >= LONG_IDLE => effort >= Effort::LongIdle,
            Occupation::Unused => effort >= Effort::Unused,
            Occupation::Busy | Occupation::Leaving => effort >= Effort::Wait,
            Occupation::Held => false,
        };
        let models = self
            .occupants
            .iter()
            .filter(yields)
            .map(|occupant| occupant.size);
        let others = [
            (Effort::Unused, self.idle_state),
            (Effort::Wait, self.passing),
        ];
        let others = others
            .into_iter()
            .filter(|other| effort >= other.0)
            .map(|other| other.1);
        self.free + self.arenas + models.chain(others).sum()
    }

    fn effort(&self) -> Option<Effort> {
        let efforts = [Effort::None, Effort::LongIdle, Effort::Unused, Effort::Wait];
        efforts
            .into_iter()
            .find(|&effort| self.room(effort) >= self.need)
    }

    /// For a device that was chosen but is short of free memory. Once `impatient`, a busy model is
    /// evicted too, which turns new calls away from it; otherwise steady traffic could keep a
    /// newcomer out for ever.
    pub(crate) fn next_step(&self, impatient: bool) -> Step {
        if self.room(Effort::None) >= self.need {
            return Step::ShrinkArenas;
        }
        let leaving = self
            .occupants
            .iter()
            .filter(|o| o.occupation == Occupation::Leaving);
        let is_coming = self.room(Effort::None) + leaving.map(|o| o.size).sum() >= self.need;
        let busy = self
            .oldest(Occupation::Busy)
            .filter(|_| impatient && !is_coming);
        let any = self.oldest(Occupation::Unused).or(busy);
        self.gentle_step()
            .or(any.map(Step::Evict))
            .unwrap_or(Step::Wait)
    }

    /// What frees memory at the least cost to anyone. It is all that pressure alone calls for.
    pub(crate) fn gentle_step(&self) -> Option<Step> {
        let oldest = self.oldest(Occupation::Unused);
        let long_idle = oldest.filter(|&at| self.occupants[at].age >= LONG_IDLE);
        let park = (self.idle_state > ByteCount::ZERO).then_some(Step::ParkSession);
        long_idle.map(Step::Evict).or(park)
    }

    fn oldest(&self, occupation: Occupation) -> Option<usize> {
        let matching =
            (0..self.occupants.len()).filter(|&at| self.occupants[at].occupation == occupation);
        matching.max_by_key(|&at| self.occupants[at].age)
    }
}

/// The best-ranked device that has room, if need be after long-idle models go. Failing that, the
/// same after unused models go, and then after waiting. Ties go to the most free memory.
pub(crate) fn choose(candidates: &[Candidate], most: Effort) -> Option<usize> {
    let order = |(at, candidate): (usize, &Candidate)| {
        let effort = candidate.effort().filter(|&effort| effort <= most)?;
        Some((
            effort.max(Effort::LongIdle),
            Reverse(candidate.rank),
            effort,
            Reverse(candidate.free),
            at,
        ))
    };
    candidates
        .iter()
        .enumerate()
        .filter_map(order)
        .min()
        .map(|order| order.4)
}

/// Why `candidate` was or wasn't chosen.
pub(crate) fn explain(candidate: &Candidate, chosen: &Candidate) -> String {
    let Candidate {
        need, free, rank, ..
    } = candidate;
    let fit = match candidate.effort() {
        Some(Effort::None) => "it had room",
        Some(Effort::LongIdle) => "long-idle models had to go",
        Some(Effort::Unused) => "recently used models or sessions had to go",
        Some(Effort::Wait) => "calls in progress had to end",
        None => "no room could be made",
    };
    let tier = |candidate: &Candidate| {
        candidate
            .effort()
            .map(|effort| effort.max(Effort::LongIdle))
    };
    let verdict = match () {
        () if std::ptr::eq(candidate, chosen) => "chosen",
        () if tier(candidate) != tier(chosen) => "too full",
        () if chosen.rank.preferred => "not the preferred device",
        () if *rank < chosen.rank => "lower priority",
        () => "no more free memory than the chosen device",
    };
    format!(
        "{verdict}: {fit} (priority {}, {need} needed, {free} free)",
        rank.priority
    )
}

#[cfg(test)]
mod tests {
    use super::Occupation::*;
    use super::*;

    /// A device on which 100 bytes are needed. Each occupant has 100, and an age in seconds.
    fn device(priority: i32, free: usize, occupants: &[(Occupation, u64)]) -> Candidate {
        let occupant = |&(occupation, age): &(Occupation, u64)| Occupant {
            size: 100.into(),
            occupation,
            age: Duration::from_secs(age),
        };
        Candidate {
            rank: Rank::of(priority),
            need: 100.into(),
            free: free.into(),
            arenas: ByteCount::ZERO,
            idle_state: ByteCount::ZERO,
            passing: ByteCount::ZERO,
            occupants: occupants.iter().map(occupant).collect(),
        }
    }

    #[test]
    fn the_highest_priority_with_room_wins_and_recent_models_go_only_as_a_last_resort() {
        for (first, second, expected, why_not_the_other) in [
            (
                device(100, 100, &[]),
                device(10, 900, &[]),
                0,
                "lower priority: it had room",
            ),
            (
                device(100, 100, &[]),
                device(100, 101, &[]),
                1,
                "no more free memory",
            ),
            (
                device(100, 0, &[(Unused, 60)]),
                device(10, 900, &[]),
                0,
                "lower priority",
            ),
            (
                device(100, 0, &[(Unused, 59)]),
                device(10, 900, &[]),
                1,
                "too full: recently used",
            ),
            (
                device(100, 0, &[(Unused, 1)]),
                device(10, 0, &[(Unused, 9)]),
                0,
                "lower priority",
            ),
            (
                device(100, 0, &[(Busy, 0)]),
                device(10, 0, &[(Unused, 1)]),
                1,
                "too full: calls in",
            ),
            (
                device(100, 99, &[(Held, 99)]),
                device(10, 0, &[(Busy, 0)]),
                1,
                "too full: no room",
            ),
        ] {
            let both = [first, second];
            assert_eq!(choose(&both, Effort::Wait), Some(expected), "{both:?}");
            let reason = explain(&both[1 - expected], &both[expected]);
            assert!(reason.starts_with(why_not_the_other), "{reason}");
        }
        assert_eq!(
            choose(&[device(100, 0, &[(Unused, 1)])], Effort::LongIdle),
            None
        );
    }

    #[test]
    fn room_is_made_from_the_least_recently_used_and_from_busy_models_only_after_a_wait() {
        for (occupants, idle_state, impatient, expected) in [
            (
                &[(Unused, 1), (Unused, 5), (Busy, 9)][..],
                0,
                true,
                Step::Evict(1),
            ),
            (&[(Unused, 5)], 100, false, Step::ParkSession),
            (&[(Unused, 60)], 100, false, Step::Evict(0)),
            (&[(Busy, 0), (Busy, 2)], 0, false, Step::Wait),
            (&[(Busy, 0), (Busy, 2), (Held, 9)], 0, true, Step::Evict(1)),
            (&[(Busy, 0), (Leaving, 0)], 0, true, Step::Wait),
        ] {
            let mut device = device(10, 0, occupants);
            device.idle_state = idle_state.into();
            assert_eq!(device.next_step(impatient), expected, "{occupants:?}");
        }
    }
}
