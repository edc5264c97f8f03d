//! The threads of one lane, which share the tasks of one operator at a time.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::memory::{LINE, SharedMut, volume};

/// How long a thread polls before it parks: longer than the gap between two operators.
const PATIENCE: Duration = Duration::from_micros(100);

/// How long a worker polls before it offers its core to other threads.
const SPIN: Duration = Duration::from_micros(20);

/// Elements that a memory-bound task should touch, to be worth handing to another thread.
const GRAIN: usize = 8192;

// The state word: how many workers are inside the job, two flags, and the job's serial number.
const INSIDE: u64 = (1 << 24) - 1;
const OPEN: u64 = 1 << 24;
const CALLER_PARKS: u64 = 1 << 25;
const SERIAL: u64 = 1 << 26;

type Task<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// The calling thread and its workers. An idle group uses no processor time.
pub struct ThreadGroup {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
}

struct Shared {
    state: AtomicU64,
    job: AtomicPtr<Job<'static>>,
    /// The next task of each thread's share.
    cursors: Box<[Cursor]>,
    stop: AtomicBool,
    caller: Mutex<Option<Thread>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

struct Job<'a> {
    tasks: usize,
    task: Task<'a>,
}

impl ThreadGroup {
    /// A group of `threads` threads, the caller included. Zero counts as one.
    ///
    /// # Panics
    /// If the system refuses to start a thread.
    pub fn new(threads: usize) -> Self {
        let mut group = Self {
            shared: Arc::new(Shared {
                state: AtomicU64::new(0),
                job: AtomicPtr::default(),
                cursors: (0..threads.max(1)).map(|_| Cursor::default()).collect(),
                stop: AtomicBool::new(false),
                caller: Mutex::new(None),
                panic: Mutex::new(None),
            }),
            workers: Vec::new(),
            busy: AtomicBool::new(false),
        };

        for worker in 1..threads {
            let shared = Arc::clone(&group.shared);
            let handle = thread::Builder::new()
                .name(format!("compute-{worker}"))
                .spawn(move || shared.serve(worker));
            let handle = handle.expect("the system refused a compute thread");
            group.workers.push(handle);
        }
        group
    }

    pub fn threads(&self) -> usize {
        self.shared.cursors.len()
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
        if tasks <= 1 || self.workers.is_empty() || self.busy.swap(true, Acquire) {
            return (0..tasks).for_each(|index| task(index, 0));
        }

        let shared = &*self.shared;
        let job = Job { tasks, task };
        for (owner, cursor) in shared.cursors.iter().enumerate() {
            let first = share(tasks, self.threads(), owner).start;
            cursor.0.store(first, Relaxed);
        }
        shared
            .job
            .store((&raw const job).cast_mut().cast(), Relaxed);
        shared.state.fetch_add(SERIAL + OPEN, Release);
        for worker in self.workers.iter().take(tasks - 1) {
            worker.thread().unpark();
        }

        shared.work(&job, 0);
        shared.close();

        let panic = lock(&shared.panic).take();
        self.busy.store(false, Release);
        if let Some(panic) = panic {
            resume_unwind(panic);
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

impl Drop for ThreadGroup {
    fn drop(&mut self) {
        self.shared.stop.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch the panics of tasks, so there is no error to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, worker: usize) {
        let mut seen = 0;
        loop {
            // A job never waits for a worker that has not entered it, so yielding costs it nothing.
            let called = || self.state.load(Relaxed) / SERIAL != seen || self.stop.load(Acquire);
            if !poll(called, thread::yield_now) {
                while !called() {
                    thread::park();
                }
            }
            if self.stop.load(Acquire) {
                return;
            }

            let enter = |state| (state & OPEN != 0).then_some(state + 1);
            let entered = self.state.fetch_update(Acquire, Relaxed, enter);
            let (Ok(state) | Err(state)) = entered;
            seen = state / SERIAL;
            if entered.is_err() {
                continue;
            }

            // SAFETY: the job was stored before it was opened, and its caller does not return from
            // `close` while this worker is counted as inside.
            self.work(unsafe { &*self.job.load(Relaxed) }, worker);

            if self.state.fetch_sub(1, Release) & CALLER_PARKS != 0
                && let Some(caller) = &*lock(&self.caller)
            {
                caller.unpark();
            }
        }
    }

    fn work(&self, job: &Job, worker: usize) {
        let threads = self.cursors.len();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (worker..threads).chain(0..worker) {
                let end = share(job.tasks, threads, owner).end;
                let cursor = &self.cursors[owner].0;
                let claim = |next| (next < end).then(|| next + 1);
                while let Ok(index) = cursor.fetch_update(Relaxed, Relaxed, claim) {
                    (job.task)(index, worker);
                }
            }
        }));

        if let Err(panic) = outcome {
            for cursor in &self.cursors {
                cursor.0.store(job.tasks, Relaxed);
            }
            lock(&self.panic).get_or_insert(panic);
        }
    }

    /// Shuts the job, and waits only for workers already inside: one that the system has not
    /// scheduled yet costs nothing.
    fn close(&self) {
        let empty = || self.state.load(Acquire) & INSIDE == 0;
        self.state.fetch_and(!OPEN, AcqRel);
        if poll(empty, std::hint::spin_loop) {
            return;
        }

        *lock(&self.caller) = Some(thread::current());
        self.state.fetch_or(CALLER_PARKS, AcqRel);
        while !empty() {
            thread::park();
        }
        self.state.fetch_and(!CALLER_PARKS, Relaxed);
    }
}

/// Whether `ready` came true within [`PATIENCE`]. After [`SPIN`], `pause` runs between polls.
fn poll(ready: impl Fn() -> bool, pause: fn()) -> bool {
    let mut since = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        match since.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > PATIENCE => return false,
            waited if waited > SPIN => pause(),
            _ => {}
        }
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
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn each_task_runs_once_and_workers_are_exclusive() {
        for threads in [1, 2, 3, 9] {
            let group = ThreadGroup::new(threads);
            let occupied: Vec<_> = (0..threads).map(|_| AtomicBool::new(false)).collect();
            for tasks in (0..3000).map(|round| round % 37) {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                group.for_each(tasks, &|index, worker| {
                    assert!(!occupied[worker].swap(true, Acquire));
                    runs[index].fetch_add(1, Relaxed);
                    occupied[worker].store(false, Release);
                });
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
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
