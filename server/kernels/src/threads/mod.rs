//! The threads of one lane, which share the tasks of one operator at a time.

mod crew;
mod hand;

use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use crew::Crew;

use crate::memory::{LINE, SharedMut, volume};
use crew::Share;

/// Elements that a memory-bound task should touch, to be worth handing to another thread.
const GRAIN: usize = 8192;

/// The calling thread and its workers. An idle group uses no processor time.
pub struct ThreadGroup {
    share: Share,
    threads: usize,
    busy: Busy,
}

/// In cache lines of its own: it is written for each operator, and tasks read the group.
#[derive(Default)]
#[repr(align(128))]
struct Busy(AtomicBool);

impl ThreadGroup {
    /// A group of `threads` threads of its own, the caller included. Zero counts as one.
    ///
    /// # Panics
    /// If the system refuses to start a thread.
    pub fn new(threads: usize) -> Self {
        let mut group = Self::sharing(Crew::new(threads));
        group.threads = group.take_share();
        group
    }

    /// A group of the caller alone, until it takes its share of `crew`.
    pub fn sharing(crew: Arc<Crew>) -> Self {
        Self {
            share: Share::new(crew),
            threads: 1,
            busy: Busy::default(),
        }
    }

    /// Counts as at work until [`rest`](Self::rest), and says how many threads it has now. Workers
    /// change groups only here, so a group should call it before each operator.
    pub fn take_share(&mut self) -> usize {
        self.share.settle();
        self.share.hands().len() + 1
    }

    /// Leaves its workers to the other groups.
    pub fn rest(&mut self) {
        self.share.give_up();
    }

    /// Has kernels divide their work for this many threads, which is also the most that take part.
    pub fn divide_for(&mut self, threads: usize) {
        self.threads = threads.max(1);
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `task(index, worker)` once for each index below `tasks`. `worker` is below
    /// [`threads`](Self::threads), and no two tasks of a call run at once with the same one.
    ///
    /// Each thread starts on its own run of consecutive tasks, so that it tends to meet the data it
    /// wrote in the previous operator, and then helps the others. A single task runs inline, as
    /// does a call made while the group is busy.
    ///
    /// # Panics
    /// With a task's panic, once every thread has left `task`. The group stays usable.
    pub fn for_each(&self, tasks: usize, task: &(dyn Fn(usize, usize) + Sync)) {
        let hands = self.share.hands();
        let helpers = hands.len().min(tasks.min(self.threads).saturating_sub(1));
        match u32::try_from(tasks) {
            Ok(tasks) if helpers > 0 && !self.busy.0.swap(true, Acquire) => {
                let outcome = hand::run(&hands[..helpers], tasks, task);
                self.busy.0.store(false, Release);
                outcome.unwrap_or_else(|panic| resume_unwind(panic));
            }
            _ => (0..tasks).for_each(|index| task(index, 0)),
        }
    }

    /// Calls `task(index, chunk)` for each chunk of `out`; the last may be shorter.
    pub fn for_each_chunk<T: Send>(
        &self,
        out: &mut [T],
        chunk_len: usize,
        task: &(dyn Fn(usize, &mut [T]) + Sync),
    ) {
        self.for_each_chunk_with_scratch::<T, u8>(
            out,
            chunk_len,
            &mut [],
            0,
            &|index, chunk, _| {
                task(index, chunk);
            },
        );
    }

    /// Calls `task(index, chunk, scratch)` for each chunk of `out`, with `per_worker` elements of
    /// scratch that are the task's own while it runs. `scratch` holds that many for each thread.
    #[allow(clippy::type_complexity)]
    pub fn for_each_chunk_with_scratch<T: Send, U: Send>(
        &self,
        out: &mut [T],
        chunk_len: usize,
        scratch: &mut [U],
        per_worker: usize,
        task: &(dyn Fn(usize, &mut [T], &mut [U]) + Sync),
    ) {
        let len = out.len();
        if len == 0 {
            return;
        }
        assert!(chunk_len > 0, "chunks must not be empty");

        let out = SharedMut::new(out);
        let tasks = len.div_ceil(chunk_len);
        self.for_each_with_scratch(tasks, scratch, per_worker, &|index, scratch| {
            let start = index * chunk_len;
            // SAFETY: chunks lie in `out` and are disjoint, and each index is run once.
            let chunk = unsafe { out.slice(start, chunk_len.min(len - start)) };
            task(index, chunk, scratch);
        });
    }

    /// Calls `task(index, scratch)` for each index below `tasks`, with `per_worker` elements of
    /// scratch that are the task's own while it runs. `scratch` holds that many for each thread.
    pub fn for_each_with_scratch<U: Send>(
        &self,
        tasks: usize,
        scratch: &mut [U],
        per_worker: usize,
        task: &(dyn Fn(usize, &mut [U]) + Sync),
    ) {
        assert!(
            scratch.len() / self.threads() >= per_worker,
            "scratch has {} elements, but {} threads need {per_worker} each",
            scratch.len(),
            self.threads()
        );

        let scratch = SharedMut::new(scratch);
        self.for_each(tasks, &|index, worker| {
            // SAFETY: the part lies in `scratch`, and a worker runs one task at a time.
            task(index, unsafe {
                scratch.slice(worker * per_worker, per_worker)
            });
        });
    }

    /// How many of `items` one task should take, if each touches `cost` elements.
    pub(crate) fn items_per_task(&self, items: usize, cost: usize) -> usize {
        let even = items.div_ceil(self.threads() * 8);
        even.max(GRAIN.div_ceil(cost.max(1)))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Part `index` of `0..len`, cut into `parts` whose lengths differ by at most one.
#[inline]
pub(crate) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let (each, extra) = (len / parts, len % parts);
    let start = index * each + index.min(extra);
    start..start + each + usize::from(index < extra)
}

/// The scratch for `threads` workers that need `per_worker` elements each, in whole cache lines.
pub(crate) fn scratch_for(per_worker: usize, threads: usize) -> usize {
    volume(&[per_worker.div_ceil(LINE), LINE, threads.max(1)])
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;
    use std::thread;

    use super::hand::PATIENCE;
    use super::*;

    fn check_tasks(group: &ThreadGroup, tasks: usize) {
        let occupied = Vec::from_iter((0..group.threads()).map(|_| AtomicBool::new(false)));
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        group.for_each(tasks, &|index, worker| {
            assert!(!occupied[worker].swap(true, Acquire));
            runs[index].fetch_add(1, Relaxed);
            occupied[worker].store(false, Release);
        });
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
    }

    #[test]
    fn each_task_runs_once_and_workers_are_exclusive() {
        for threads in [1, 2, 3, 12] {
            let group = ThreadGroup::new(threads);
            (0..3000).for_each(|round| check_tasks(&group, round % 37));
        }
    }

    #[test]
    fn that_holds_while_workers_change_groups() {
        let crew = Crew::new(5);
        let work = |period: usize| {
            let mut group = ThreadGroup::sharing(crew.clone());
            for round in 0..3000 {
                let threads = group.take_share();
                group.divide_for(threads + round % 3 - 1);
                check_tasks(&group, round % 37);
                if round % period == 0 {
                    group.rest();
                    thread::yield_now();
                }
            }
        };
        thread::scope(|scope| {
            [2, 7, 50]
                .map(|period| scope.spawn(move || work(period)))
                .len()
        });
    }

    #[test]
    fn groups_at_work_share_the_threads_evenly_and_the_last_gets_all() {
        let crew = Crew::new(8);
        let mut groups = [(); 3].map(|()| ThreadGroup::sharing(crew.clone()));
        let shares = |groups: &mut [ThreadGroup]| {
            Vec::from_iter(groups.iter_mut().map(ThreadGroup::take_share))
        };
        assert_eq!(shares(&mut groups), [8, 1, 1]);
        assert_eq!(shares(&mut groups), [3, 3, 2]);
        groups[0].rest();
        assert_eq!(shares(&mut groups[1..]), [4, 4]);
        groups[1].rest();
        assert_eq!(shares(&mut groups[2..]), [8]);

        let all_inside = Barrier::new(8);
        groups[2].divide_for(8);
        groups[2].for_each(8, &|_, _| _ = all_inside.wait());
    }

    #[test]
    fn a_panic_reaches_the_caller_after_the_others_leave() {
        let group = ThreadGroup::new(3);
        for culprit in 0..3 {
            let (all_inside, finished) = (Barrier::new(3), AtomicUsize::new(0));
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                group.for_each(3, &|_, worker| {
                    all_inside.wait();
                    if worker == culprit {
                        resume_unwind(Box::new(culprit));
                    }
                    // Outlasts the caller's polling, so that it has to park.
                    thread::sleep(PATIENCE * 20);
                    finished.fetch_add(1, Relaxed);
                });
            }));
            assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&culprit));
            assert_eq!(finished.load(Relaxed), 2);
        }
    }

    #[test]
    fn a_nested_call_runs_inline() {
        let (group, total) = (ThreadGroup::new(2), AtomicUsize::new(0));
        group.for_each(4, &|_, _| {
            group.for_each(5, &|index, _| _ = total.fetch_add(index, Relaxed));
        });
        assert_eq!(total.into_inner(), 40);
    }

    #[test]
    fn chunks_cover_the_output_with_private_scratch() {
        let mut out = [0; 11];
        let group = ThreadGroup::new(3);
        group.for_each_chunk_with_scratch(&mut out, 4, &mut [0; 6], 2, &|index, chunk, scratch| {
            scratch.fill(index + 1);
            thread::yield_now();
            chunk.fill(scratch.iter().sum());
        });
        assert_eq!(out, [2, 2, 2, 2, 4, 4, 4, 4, 6, 6, 6]);
    }
}
