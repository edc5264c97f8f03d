//! The order in which a device's waiting calls run.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::time::Duration;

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
    lines: HashMap<M, Line<T>>,
    /// What the model that was served last had spent by then. A model that returns starts from
    /// here, so that it can't save time up.
    clock: Duration,
}

struct Line<T> {
    spent: Duration,
    /// One map for each priority.
    waiting: [BTreeMap<u64, T>; 3],
}

impl<T> Line<T> {
    fn first_ticket(&self) -> Option<u64> {
        self.waiting
            .iter()
            .find_map(|calls| calls.keys().next().copied())
    }
}

impl<M, T> Default for FairQueue<M, T> {
    fn default() -> Self {
        let (lines, clock) = Default::default();
        Self { lines, clock }
    }
}

impl<M: Copy + Eq + Hash, T> FairQueue<M, T> {
    pub(crate) fn push(&mut self, model: M, priority: Priority, ticket: u64, call: T) {
        self.line(model).waiting[priority as usize].insert(ticket, call);
    }

    pub(crate) fn remove(&mut self, model: M, priority: Priority, ticket: u64) -> Option<T> {
        self.lines.get_mut(&model)?.waiting[priority as usize].remove(&ticket)
    }

    /// How many of the model's calls would go before a new one.
    pub(crate) fn ahead(&self, model: M, priority: Priority) -> usize {
        let count = |line: &Line<T>| {
            line.waiting[..=priority as usize]
                .iter()
                .map(BTreeMap::len)
                .sum()
        };
        self.lines.get(&model).map_or(0, count)
    }

    pub(crate) fn models_waiting(&self) -> usize {
        self.lines.values().filter_map(Line::first_ticket).count()
    }

    pub(crate) fn pop(&mut self) -> Option<(M, T)> {
        let turns = self.lines.iter_mut();
        let turns = turns
            .filter_map(|(&model, line)| Some(((line.spent, line.first_ticket()?), model, line)));
        let Some((_, model, line)) = turns.min_by_key(|turn| turn.0) else {
            // Nobody waited, so nobody is owed anything.
            self.lines.clear();
            return None;
        };

        let (_, call) = line.waiting.iter_mut().find_map(BTreeMap::pop_first)?;
        self.clock = self.clock.max(line.spent);
        (self.lines).retain(|_, line| line.spent > self.clock || line.first_ticket().is_some());
        Some((model, call))
    }

    /// Takes up to `most` of the model's calls that `fit`, in their order.
    pub(crate) fn take(&mut self, model: M, most: usize, fit: impl Fn(&T) -> bool) -> Vec<T> {
        let mut taken = Vec::new();
        for calls in self
            .lines
            .get_mut(&model)
            .into_iter()
            .flat_map(|line| &mut line.waiting)
        {
            let fitting = calls
                .iter()
                .filter(|(_, call)| fit(call))
                .map(|(&ticket, _)| ticket);
            let tickets: Vec<_> = fitting.take(most - taken.len()).collect();
            taken.extend(tickets.iter().filter_map(|ticket| calls.remove(ticket)));
        }
        taken
    }

    /// Notes the time that a call from [`Self::pop`] took.
    pub(crate) fn charge(&mut self, model: M, time: Duration) {
        self.line(model).spent += time;
    }

    fn line(&mut self, model: M) -> &mut Line<T> {
        let (spent, waiting) = (self.clock, Default::default());
        self.lines.entry(model).or_insert(Line { spent, waiting })
    }
}

#[cfg(test)]
mod tests {
    use super::Priority::*;
    use super::*;

    #[test]
    fn a_slow_model_gets_as_much_time_as_a_quick_one_and_no_more() {
        let mut queue = FairQueue::default();
        (0..20).for_each(|ticket| queue.push('q', Normal, ticket, ()));
        queue.push('s', Normal, 20, ());

        // The slow model's one client calls again as soon as it is answered.
        let mut order = String::new();
        for ticket in 21..34 {
            let (model, ()) = queue.pop().unwrap();
            queue.charge(model, Duration::from_secs(if model == 's' { 4 } else { 1 }));
            if model == 's' {
                queue.push('s', Normal, ticket, ());
            }
            order.push(model);
        }
        assert_eq!(order, "qsqqqqsqqqqsq");
    }

    #[test]
    fn a_model_that_was_away_saves_no_time_up() {
        let mut queue = FairQueue::default();
        let serve = |queue: &mut FairQueue<char, ()>| {
            let (model, ()) = queue.pop().unwrap();
            queue.charge(model, Duration::from_secs(1));
            model
        };
        (0..20).for_each(|ticket| queue.push('a', Normal, ticket, ()));
        (0..10).for_each(|_| assert_eq!(serve(&mut queue), 'a'));

        (20..30).for_each(|ticket| queue.push('b', Normal, ticket, ()));
        assert_eq!(
            (0..6).map(|_| serve(&mut queue)).collect::<String>(),
            "bababa"
        );
    }

    #[test]
    fn within_a_model_calls_go_by_priority_and_then_by_arrival() {
        let mut queue = FairQueue::default();
        for (ticket, priority) in (0..).zip([Low, Normal, High, Normal, High, Low]) {
            queue.push((), priority, ticket, ticket);
        }
        assert_eq!(
            [High, Normal, Low].map(|priority| queue.ahead((), priority)),
            [2, 4, 6]
        );
        assert_eq!(queue.take((), 2, |call| call % 2 == 1), [1, 3]);
        let rest = std::iter::from_fn(|| queue.pop()).map(|((), call)| call);
        assert_eq!(rest.collect::<Vec<_>>(), [2, 4, 0, 5]);
    }
}
