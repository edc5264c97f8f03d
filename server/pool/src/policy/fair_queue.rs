//! The order in which a device's waiting calls run.

use std::collections::VecDeque;
use std::time::Duration;

/// How far behind a model may be. One that keeps to a lane while another has many would otherwise
/// save up time without end.
const MAX_CREDIT: Duration = Duration::from_secs(1);

/// A request's rank among those that wait for the same model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    High,
    #[default]
    Normal,
    Low,
}

/// Shares a device's time equally between the models that have calls waiting. Within a model,
/// calls go by priority and then by ticket.
pub(crate) struct FairQueue<M, T> {
    lines: Vec<Line<M, T>>,
    /// What the model that was served last had spent by then. A model that returns starts from
    /// here, so that it can't save time up.
    clock: Duration,
}

/// How one model stands on a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    /// Its runs that have begun, and have not been charged yet.
    pub(crate) running: usize,
    pub(crate) waiting: usize,
}

struct Line<M, T> {
    model: M,
    spent: Duration,
    running: usize,
    /// One for each priority.
    ranks: [Rank<T>; 3],
}

struct Rank<T> {
    /// In the order of their tickets.
    calls: VecDeque<Entry<T>>,
    /// The sum of theirs.
    cost: Duration,
}

struct Entry<T> {
    ticket: u64,
    cost: Duration,
    call: T,
}

impl<M, T> Line<M, T> {
    fn first(&self) -> Option<&Entry<T>> {
        self.ranks.iter().find_map(|rank| rank.calls.front())
    }

    fn load(&self) -> Load {
        Load {
            running: self.running,
            waiting: self.ranks.iter().map(|rank| rank.calls.len()).sum(),
        }
    }

    fn is_idle(&self) -> bool {
        self.running == 0 && self.first().is_none()
    }
}

impl<T> Rank<T> {
    fn remove(&mut self, position: usize) -> Option<T> {
        let entry = self.calls.remove(position)?;
        self.cost -= entry.cost;
        Some(entry.call)
    }
}

impl<M, T> Default for FairQueue<M, T> {
    fn default() -> Self {
        let (lines, clock) = Default::default();
        Self { lines, clock }
    }
}

impl<M: Copy + Eq, T> FairQueue<M, T> {
    /// Tickets must ascend. `cost` is the time that the call should take.
    pub(crate) fn push(
        &mut self,
        model: M,
        priority: Priority,
        ticket: u64,
        cost: Duration,
        call: T,
    ) {
        if self.find(model).is_none() {
            let rank = |()| Rank {
                calls: VecDeque::new(),
                cost: Duration::ZERO,
            };
            self.lines.push(Line {
                model,
                spent: self.clock,
                running: 0,
                ranks: [(); 3].map(rank),
            });
        }
        if let Some(line) = self.find_mut(model) {
            let rank = &mut line.ranks[priority as usize];
            rank.cost += cost;
            rank.calls.push_back(Entry { ticket, cost, call });
        }
    }

    pub(crate) fn remove(&mut self, model: M, priority: Priority, ticket: u64) -> Option<T> {
        let rank = &mut self.find_mut(model)?.ranks[priority as usize];
        let position = rank
            .calls
            .binary_search_by_key(&ticket, |entry| entry.ticket);
        rank.remove(position.ok()?)
    }

    /// The cost of the model's calls that would go before a new one, if there are any.
    pub(crate) fn ahead(&self, model: M, priority: Priority) -> Option<Duration> {
        let ranks = &self.find(model)?.ranks[..=priority as usize];
        let any = ranks.iter().any(|rank| !rank.calls.is_empty());
        any.then(|| ranks.iter().map(|rank| rank.cost).sum())
    }

    pub(crate) fn models_waiting(&self) -> usize {
        self.lines.iter().filter_map(Line::first).count()
    }

    /// Whether [`Self::pop`] would give a call.
    pub(crate) fn can_pop(&self, may_start: impl Fn(&T, Load) -> bool) -> bool {
        self.choose(may_start).is_some()
    }

    /// The next call, among the models whose first call `may_start`. Its run must be charged.
    pub(crate) fn pop(&mut self, may_start: impl Fn(&T, Load) -> bool) -> Option<(M, T)> {
        let Some(chosen) = self.choose(may_start) else {
            // Nobody had to wait for another model, so those that have left owe nothing.
            self.lines.retain(|line| !line.is_idle());
            return None;
        };

        let line = &mut self.lines[chosen];
        let call = line.ranks.iter_mut().find_map(|rank| rank.remove(0))?;
        let model = line.model;
        line.running += 1;
        self.clock = self.clock.max(line.spent);
        (self.lines).retain(|line| line.spent > self.clock || !line.is_idle());
        Some((model, call))
    }

    /// Takes up to `most` of the model's calls that `fit`, in their order.
    pub(crate) fn take(&mut self, model: M, most: usize, fit: impl Fn(&T) -> bool) -> Vec<T> {
        let mut taken = Vec::new();
        for rank in self
            .find_mut(model)
            .into_iter()
            .flat_map(|line| &mut line.ranks)
        {
            let mut position = 0;
            while taken.len() < most && position < rank.calls.len() {
                match fit(&rank.calls[position].call) {
                    true => taken.extend(rank.remove(position)),
                    false => position += 1,
                }
            }
        }
        taken
    }

    /// Notes the time that a run from [`Self::pop`] took.
    pub(crate) fn charge(&mut self, model: M, time: Duration) {
        let least = self.clock.saturating_sub(MAX_CREDIT);
        if let Some(line) = self.find_mut(model) {
            line.spent = line.spent.max(least) + time;
            line.running -= 1;
        }
    }

    /// Runs count before time does, or a slow model would take every lane before it was charged.
    fn choose(&self, may_start: impl Fn(&T, Load) -> bool) -> Option<usize> {
        let turns = self
            .lines
            .iter()
            .enumerate()
            .filter_map(|(position, line)| {
                let first = line
                    .first()
                    .filter(|first| may_start(&first.call, line.load()))?;
                Some((line.running, line.spent, first.ticket, position))
            });
        turns.min().map(|(.., position)| position)
    }

    fn find(&self, model: M) -> Option<&Line<M, T>> {
        self.lines.iter().find(|line| line.model == model)
    }

    fn find_mut(&mut self, model: M) -> Option<&mut Line<M, T>> {
        self.lines.iter_mut().find(|line| line.model == model)
    }
}

#[cfg(test)]
mod tests {
    use super::Priority::*;
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_model_that_asked_for_little_saves_no_time_up() {
        let (mut queue, mut tickets) = (FairQueue::default(), 0..);
        let mut push = |queue: &mut FairQueue<char, ()>, model| {
            queue.push(model, Normal, tickets.next().unwrap(), SECOND, ());
        };
        push(&mut queue, 'a');
        queue.pop(|_, _| true);
        (0..200).for_each(|_| push(&mut queue, 'b'));
        for _ in 0..100 {
            queue.pop(|_, _| true);
            queue.charge('b', SECOND);
        }
        (0..100).for_each(|_| push(&mut queue, 'a'));
        queue.charge('a', SECOND);

        let turns = (0..10).map(|_| {
            let (model, ()) = queue.pop(|_, _| true).unwrap();
            queue.charge(model, SECOND);
            model
        });
        assert!(turns.filter(|&model| model == 'b').count() >= 4);
    }

    #[test]
    fn a_slow_model_gets_as_much_time_as_a_quick_one_and_no_more() {
        let mut queue = FairQueue::default();
        (0..20).for_each(|ticket| queue.push('q', Normal, ticket, SECOND, ()));
        queue.push('s', Normal, 20, SECOND, ());

        // The slow model's one client calls again as soon as it is answered.
        let mut order = String::new();
        for ticket in 21..34 {
            let (model, ()) = queue.pop(|_, _| true).unwrap();
            queue.charge(model, Duration::from_secs(if model == 's' { 4 } else { 1 }));
            if model == 's' {
                queue.push('s', Normal, ticket, SECOND, ());
            }
            order.push(model);
        }
        assert_eq!(order, "qsqqqqsqqqqsq");
    }

    #[test]
    fn a_model_that_was_away_saves_no_time_up() {
        let mut queue = FairQueue::default();
        let serve = |queue: &mut FairQueue<char, ()>| {
            let (model, ()) = queue.pop(|_, _| true).unwrap();
            queue.charge(model, Duration::from_secs(1));
            model
        };
        (0..20).for_each(|ticket| queue.push('a', Normal, ticket, SECOND, ()));
        (0..10).for_each(|_| assert_eq!(serve(&mut queue), 'a'));

        (20..30).for_each(|ticket| queue.push('b', Normal, ticket, SECOND, ()));
        assert_eq!(
            (0..6).map(|_| serve(&mut queue)).collect::<String>(),
            "bababa"
        );
    }

    #[test]
    fn within_a_model_calls_go_by_priority_and_then_by_arrival() {
        let mut queue = FairQueue::default();
        for (ticket, priority) in (0..).zip([Low, Normal, High, Normal, High, Low]) {
            queue.push((), priority, ticket, SECOND, ticket);
        }
        assert_eq!(
            [High, Normal, Low].map(|priority| queue.ahead((), priority)),
            [2, 4, 6].map(|calls| Some(SECOND * calls))
        );
        assert_eq!(queue.take((), 2, |call| call % 2 == 1), [1, 3]);
        let rest = std::iter::from_fn(|| queue.pop(|_, _| true)).map(|((), call)| call);
        assert_eq!(rest.collect::<Vec<_>>(), [2, 4, 0, 5]);
    }

    #[test]
    fn free_lanes_go_to_the_models_that_hold_the_fewest() {
        let mut queue = FairQueue::default();
        for (ticket, model) in (0..).zip("aaaabbc".chars()) {
            queue.push(model, Normal, ticket, SECOND, ());
        }
        let started = std::iter::from_fn(|| queue.pop(|_, load| load.running < 3));
        assert_eq!(String::from_iter(started.map(|call| call.0)), "abcaba");

        queue.charge('a', SECOND);
        assert!(queue.can_pop(|_, load| (load.running, load.waiting) == (2, 1)));
    }
}
