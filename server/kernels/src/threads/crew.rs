//! A device's worker threads, which are dealt out evenly to the groups that are at work.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::hand::Hand;
use super::{lock, share};

/// Enough workers for one group of `threads`. Each further group that is at work brings its own
/// calling thread, so one more worker is left to sleep.
pub struct Crew {
    roster: Mutex<Roster>,
    /// Counts the changes to the roster, so that a group can tell without its lock.
    changes: AtomicU64,
    workers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Roster {
    free: Vec<Arc<Hand>>,
    /// The numbers of the groups that are at work, oldest first.
    at_work: Vec<u64>,
}

/// What one group holds of a crew.
pub(super) struct Share {
    crew: Arc<Crew>,
    hands: Vec<Arc<Hand>>,
    /// While the group is at work, its number and the last change that it has seen.
    at_work: Option<(u64, u64)>,
}

impl Crew {
    /// Zero counts as one.
    ///
    /// # Panics
    /// If the system refuses to start a thread.
    pub fn new(threads: usize) -> Arc<Self> {
        let mut crew = Self {
            roster: Mutex::default(),
            changes: AtomicU64::new(0),
            workers: Vec::new(),
        };
        for worker in 1..threads {
            let hand = Arc::<Hand>::default();
            lock(&crew.roster).free.push(hand.clone());
            let builder = thread::Builder::new().name(format!("compute-{worker}"));
            let handle = builder.spawn(move || hand.serve());
            (crew.workers).push(handle.expect("the system refused a compute thread"));
        }
        Arc::new(crew)
    }

    fn note_change(&self) -> u64 {
        self.changes.fetch_add(1, Relaxed) + 1
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        (lock(&self.roster).free.iter()).for_each(|hand| hand.dismiss());
        for worker in self.workers.drain(..) {
            // Workers catch the panics of tasks, so there is no error to report.
            let _ = worker.join();
        }
    }
}

impl Share {
    pub(super) fn new(crew: Arc<Crew>) -> Self {
        Self {
            crew,
            hands: Vec::new(),
            at_work: None,
        }
    }

    pub(super) fn hands(&self) -> &[Arc<Hand>] {
        &self.hands
    }

    /// Gives up what is more than its due, or takes what it lacks as far as that is free.
    pub(super) fn settle(&mut self) {
        let crew = &*self.crew;
        if (self.at_work).is_some_and(|(_, seen)| seen == crew.changes.load(Relaxed)) {
            return;
        }

        let Roster { free, at_work } = &mut *lock(&crew.roster);
        let number = self.at_work.map_or_else(|| crew.note_change(), |own| own.0);
        let rank = at_work.binary_search(&number).unwrap_or_else(|rank| {
            at_work.insert(rank, number);
            rank
        });
        let threads = share(crew.workers.len() + 1, at_work.len(), rank).len();
        let due = threads.saturating_sub(1);
        if self.hands.len() > due {
            free.extend(self.hands.drain(due..).rev());
            crew.note_change();
        }
        let kept = free.len().saturating_sub(due - self.hands.len());
        self.hands.extend(free.drain(kept..).rev());
        self.at_work = Some((number, crew.changes.load(Relaxed)));
    }

    pub(super) fn give_up(&mut self) {
        if let Some((number, _)) = self.at_work.take() {
            let mut roster = lock(&self.crew.roster);
            roster.at_work.retain(|&other| other != number);
            roster.free.extend(self.hands.drain(..).rev());
            self.crew.note_change();
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.give_up();
    }
}
