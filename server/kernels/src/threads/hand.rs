//! One worker thread, and the barrier between it and the group that it works for.
//!
//! A worker has one cache line, through which it gets a job, claims its tasks and says that it is
//! done. No word is written by all, so a barrier costs a few transfers of that line.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{lock, share};

/// How long a thread polls before it parks: longer than the gap between two operators.
pub(super) const PATIENCE: Duration = Duration::from_micros(100);

/// How long a worker polls before it offers its core to other threads.
const SPIN: Duration = Duration::from_micros(20);

/// How many others a worker helps. If all looked at all, that would be most of a wide barrier.
const NEIGHBOURS: usize = 7;

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const WORKING: u8 = 2;
/// Working, while the caller is parked.
const AWAITED: u8 = 3;
const DISMISSED: u8 = 4;

pub(super) type Task<'a> = &'a (dyn Fn(usize, usize) + Sync);

#[derive(Default)]
pub(super) struct Hand {
    mailbox: Line<Mailbox>,
    /// Apart from the mailbox, so that it stays in the caller's cache.
    is_parked: AtomicBool,
    thread: OnceLock<Thread>,
    caller: Mutex<Option<Thread>>,
}

/// Two cache lines, since processors fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

#[derive(Default)]
struct Mailbox {
    state: AtomicU8,
    job: AtomicPtr<Job<'static>>,
    seat: AtomicUsize,
    tasks: Tasks,
}

/// The unclaimed part of one thread's share: its start in the low half, and its end in the high.
#[derive(Default)]
struct Tasks(AtomicU64);

struct Job<'a> {
    task: Task<'a>,
    hands: &'a [Arc<Hand>],
    /// The caller's share.
    first: Line<Tasks>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Runs `tasks` tasks on this thread and on `hands`, which nobody else may use meanwhile.
pub(super) fn run(hands: &[Arc<Hand>], tasks: u32, task: Task) -> thread::Result<()> {
    let job = Job {
        task,
        hands,
        first: Line::default(),
        panic: Mutex::new(None),
    };
    let part = |seat| share(tasks as usize, hands.len() + 1, seat);
    job.first.0.set(part(0));
    for (seat, hand) in (1..).zip(hands) {
        let mailbox = &hand.mailbox.0;
        mailbox.tasks.set(part(seat));
        mailbox.seat.store(seat, Relaxed);
        (mailbox.job).store((&raw const job).cast_mut().cast(), Relaxed);
        mailbox.state.store(OFFERED, Release);
    }
    // With the fence in `Hand::sleep`, either a worker sees its offer or this sees it parked.
    fence(SeqCst);
    hands.iter().for_each(|hand| hand.wake());

    job.work(0, hands.len());
    hands.iter().for_each(|hand| hand.release());
    lock(&job.panic).take().map_or(Ok(()), Err)
}

impl Hand {
    /// The worker's whole life.
    pub(super) fn serve(&self) {
        self.thread.get_or_init(thread::current);
        let Mailbox {
            state, job, seat, ..
        } = &self.mailbox.0;
        loop {
            // A job never waits for a worker that has not entered it, so yielding costs it nothing.
            if !poll(|| state.load(Relaxed) != IDLE, thread::yield_now) {
                self.sleep();
            }
            match state.compare_exchange(OFFERED, WORKING, Acquire, Relaxed) {
                Ok(_) => {}
                Err(DISMISSED) => return,
                Err(_) => continue,
            }

            // SAFETY: the job was stored before it was offered, and its caller does not return from
            // `release` while this worker is working.
            unsafe { &*job.load(Relaxed) }.work(seat.load(Relaxed), NEIGHBOURS);

            if state.swap(IDLE, AcqRel) == AWAITED
                && let Some(caller) = &*lock(&self.caller)
            {
                caller.unpark();
            }
        }
    }

    /// Ends [`Self::serve`]. The worker must be idle.
    pub(super) fn dismiss(&self) {
        self.mailbox.0.state.store(DISMISSED, Release);
        fence(SeqCst);
        self.wake();
    }

    /// Returns at any wake-up. The offer may be gone by then, but the next is probably near.
    fn sleep(&self) {
        self.is_parked.store(true, Release);
        fence(SeqCst);
        if self.mailbox.0.state.load(Relaxed) == IDLE {
            thread::park();
        }
        self.is_parked.store(false, Relaxed);
    }

    fn wake(&self) {
        if self.is_parked.load(Acquire)
            && let Some(thread) = self.thread.get()
        {
            thread.unpark();
        }
    }

    /// Takes the offer back, or waits for the worker if it has accepted. So one that the system has
    /// not scheduled costs nothing.
    fn release(&self) {
        let state = &self.mailbox.0.state;
        let is_idle = || state.load(Acquire) == IDLE;
        let change = |from, to| state.compare_exchange(from, to, AcqRel, Acquire).is_ok();
        if (state.load(Relaxed) == OFFERED && change(OFFERED, IDLE))
            || poll(is_idle, std::hint::spin_loop)
        {
            return;
        }

        *lock(&self.caller) = Some(thread::current());
        change(WORKING, AWAITED);
        while !is_idle() {
            thread::park();
        }
    }
}

impl Job<'_> {
    /// Does the share of `seat`, and then what is left of the next `others`.
    fn work(&self, seat: usize, others: usize) {
        let seats = self.hands.len() + 1;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            while let Some(index) = self.tasks_of(seat).take_first() {
                (self.task)(index, seat);
            }
            for other in (seat + 1..seats).chain(0..seat).take(others) {
                while let Some(index) = self.tasks_of(other).take_last() {
                    (self.task)(index, seat);
                }
            }
        }));

        if let Err(panic) = outcome {
            // A share that is given out after this is still emptied, by the caller if by no other.
            (0..seats).for_each(|seat| self.tasks_of(seat).set(0..0));
            lock(&self.panic).get_or_insert(panic);
        }
    }

    /// Between jobs a worker's share is empty, so it is safe to look before it has been given out.
    fn tasks_of(&self, seat: usize) -> &Tasks {
        match seat.checked_sub(1) {
            None => &self.first.0,
            Some(hand) => &self.hands[hand].mailbox.0.tasks,
        }
    }
}

impl Tasks {
    fn set(&self, Range { start, end }: Range<usize>) {
        self.0.store(start as u64 | (end as u64) << 32, Relaxed);
    }

    fn take_first(&self) -> Option<usize> {
        self.take(|both| both + 1).map(|left| left.start)
    }

    /// Helpers work from the end, away from the data that the owner is about to touch.
    fn take_last(&self) -> Option<usize> {
        self.take(|both| both - (1 << 32)).map(|left| left.end - 1)
    }

    /// What was left before `shorten`, unless that was nothing.
    fn take(&self, shorten: impl Fn(u64) -> u64) -> Option<Range<usize>> {
        let range = |both: u64| both as u32 as usize..(both >> 32) as usize;
        let claim = |both| (!range(both).is_empty()).then(|| shorten(both));
        self.0.fetch_update(Relaxed, Relaxed, claim).ok().map(range)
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
