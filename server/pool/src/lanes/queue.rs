//! What waits for a device, and which lane takes it when.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Chore;
use crate::job::{Company, Job};
use crate::lock;
use crate::policy::{self, FairQueue, LONG_IDLE, Load, Priority};
use crate::version::VersionId;

/// How long a lane may look out for the next call before it parks.
const SPIN: Duration = Duration::from_micros(100);

/// What a call is taken to cost at least, so that a device with any is not idle.
const LEAST_COST: Duration = Duration::from_micros(1);

pub(super) enum Task {
    /// A call, and those that batch with it.
    Run(VersionId, Box<Job>, Batch, Company),
    Step(VersionId, Box<dyn Chore>),
    /// Answered by dropping the senders.
    Shrink(Vec<oneshot::Sender<()>>),
    Wait,
    Stop,
}

/// A lane's last run.
pub(super) struct Ended {
    pub(super) version: VersionId,
    pub(super) time: Duration,
    /// If it has more to do.
    pub(super) chore: Option<Box<dyn Chore>>,
}

pub(super) struct Batch(std::vec::IntoIter<Waiting>);

impl Iterator for Batch {
    type Item = Box<Job>;

    fn next(&mut self) -> Option<Box<Job>> {
        self.0.find_map(|waiting| match waiting {
            Waiting::Call(job) => Some(job),
            Waiting::Chore(_) => None,
        })
    }
}

enum Waiting {
    Call(Box<Job>),
    Chore(Box<dyn Chore>),
}

pub(super) struct Queue {
    state: Mutex<State>,
    bells: Vec<Bell>,
    /// See [`Device::shared_threads`](pteron_runtime::Device::shared_threads).
    shared_threads: Option<usize>,
    /// The expected nanoseconds of the calls that wait or run.
    backlog: AtomicU64,
}

#[derive(Default)]
#[repr(align(128))]
struct Bell {
    is_rung: AtomicBool,
    thread: OnceLock<Thread>,
}

struct State {
    waiting: FairQueue<VersionId, Waiting>,
    lanes: Vec<LaneState>,
    running: usize,
    tickets: u64,
    /// The time at work, up to when `running` last changed.
    busy: (Duration, Instant),
    /// Whether a lane other than the first may have an arena.
    has_spread: bool,
    one_lane_until: Option<Instant>,
    closed: bool,
}

#[derive(Default)]
struct LaneState {
    doing: Doing,
    /// Who waits for it to give its arena back.
    shrink: Vec<oneshot::Sender<()>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Doing {
    /// It is about to look at the queue.
    #[default]
    Coming,
    Working,
    Waiting,
}

impl Queue {
    pub(super) fn new(lanes: usize, shared_threads: Option<usize>) -> Self {
        Self {
            state: Mutex::new(State {
                waiting: FairQueue::default(),
                lanes: (0..lanes).map(|_| LaneState::default()).collect(),
                running: 0,
                tickets: 0,
                busy: (Duration::ZERO, Instant::now()),
                has_spread: false,
                one_lane_until: None,
                closed: false,
            }),
            bells: (0..lanes).map(|_| Bell::default()).collect(),
            shared_threads,
            backlog: AtomicU64::new(0),
        }
    }

    /// Makes this thread the lane's.
    pub(super) fn enrol(&self, lane: usize) {
        self.bells[lane].thread.get_or_init(thread::current);
    }

    /// None if the call was refused, since it would be late after its model's others.
    pub(super) fn push(&self, job: Box<Job>) -> Option<Ticket<'_>> {
        let (version, priority) = (job.replica().version_id, job.priority());
        let mut state = lock(&self.state);
        let wait = || {
            let own = state.waiting.ahead(version, priority)? / self.independent_lanes();
            let models = state.waiting.models_waiting();
            Some(policy::expected_wait(own, self.backlog(), models))
        };
        if let Err(error) = job.check_wait(wait) {
            drop(state);
            job.refuse(error);
            return None;
        }

        let cost = job.expected.cost.max(LEAST_COST);
        self.backlog.fetch_add(cost.as_nanos() as u64, Relaxed);
        let number = state.push(version, priority, cost, Waiting::Call(job));
        self.call_a_lane(state);
        Some(Ticket {
            queue: self,
            place: Some((version, priority, number)),
            cost,
        })
    }

    pub(super) fn submit(&self, version: VersionId, chore: Box<dyn Chore>) {
        let mut state = lock(&self.state);
        state.push_chore(version, chore);
        self.call_a_lane(state);
    }

    pub(super) fn next(&self, lane: usize, ended: Option<Ended>) -> Task {
        let mut state = lock(&self.state);
        if let Some(run) = ended {
            self.count_busy_time(&mut state);
            state.running -= 1;
            state.waiting.charge(run.version, run.time);
            if let Some(chore) = run.chore {
                state.push_chore(run.version, chore);
            }
        }

        let task = match mem::take(&mut state.lanes[lane].shrink) {
            _ if state.closed => Task::Stop,
            waiters if !waiters.is_empty() => Task::Shrink(waiters),
            _ => self.begin(&mut state, lane).unwrap_or(Task::Wait),
        };
        state.lanes[lane].doing = match task {
            Task::Wait => Doing::Waiting,
            _ => Doing::Working,
        };
        self.call_a_lane(state);
        task
    }

    /// Until the lane is called, after [`Task::Wait`].
    pub(super) fn wait(&self, lane: usize, spin: bool) {
        let (is_rung, began) = (&self.bells[lane].is_rung, std::time::Instant::now());
        while spin && !is_rung.load(Relaxed) && began.elapsed() < SPIN {
            thread::yield_now();
        }
        while !is_rung.swap(false, Relaxed) {
            thread::park();
        }
    }

    pub(super) fn busy(&self) -> Duration {
        lock(&self.state).busy.0
    }

    /// For a run on no lane of this queue's.
    pub(super) fn count_time_elsewhere(&self, time: Duration) {
        let mut state = lock(&self.state);
        if state.running == 0 {
            state.busy.0 += time;
        }
    }

    pub(super) fn backlog(&self) -> Duration {
        Duration::from_nanos(self.backlog.load(Relaxed)) / self.independent_lanes()
    }

    /// Says whether a lane other than the first has run, and if so stops them for a while.
    pub(super) fn keep_to_one(&self) -> bool {
        let mut state = lock(&self.state);
        let had_spread = self.shared_threads.is_some() && mem::take(&mut state.has_spread);
        if had_spread {
            state.one_lane_until = Some(Instant::now() + LONG_IDLE);
        }
        had_spread
    }

    pub(super) fn ask_to_shrink(&self, first: usize) -> Vec<oneshot::Receiver<()>> {
        let mut state = lock(&self.state);
        let ask = |(lane, bell): (&mut LaneState, &Bell)| {
            let (sender, receiver) = oneshot::channel();
            lane.shrink.push(sender);
            bell.ring();
            receiver
        };
        let lanes = state.lanes.iter_mut().zip(&self.bells);
        lanes.skip(first).map(ask).collect()
    }

    pub(super) fn close(&self) {
        lock(&self.state).closed = true;
        self.bells.iter().for_each(Bell::ring);
    }

    fn begin(&self, state: &mut State, lane: usize) -> Option<Task> {
        if lane >= state.usable_lanes() {
            return None;
        }
        let (version, first) = state.waiting.pop(self.may_start(state.running))?;
        self.count_busy_time(state);
        state.running += 1;
        state.has_spread |= lane > 0;

        let first = match first {
            Waiting::Call(job) => job,
            Waiting::Chore(chore) => return Some(Task::Step(version, chore)),
        };
        let fits = |it: &Waiting| matches!(it, Waiting::Call(job) if first.batches_with(job));
        let others = state.waiting.take(version, first.max_batch() - 1, fits);
        let company = Company {
            others_wait: state.waiting.ahead(version, Priority::Low).is_some(),
            sharers: self.shared_threads.map_or(1, |_| state.running),
        };
        Some(Task::Run(
            version,
            first,
            Batch(others.into_iter()),
            company,
        ))
    }

    fn may_start(&self, running: usize) -> impl Fn(&Waiting, Load) -> bool {
        move |first, model| match (first, self.shared_threads) {
            (Waiting::Call(job), Some(threads)) => {
                let (batch, threads) = (job.max_batch(), threads / (running + 1));
                let is_urgent = job.priority() == Priority::High && batch == 1;
                (is_urgent || policy::is_worth_a_lane(model, batch, threads))
                    && !policy::is_kept_for_another(model, running, self.bells.len())
            }
            _ => true,
        }
    }

    /// Wakes one lane at most, which calls the next if there is work for that too. It is the first
    /// that is free, so that a quiet device uses one arena.
    fn call_a_lane(&self, mut state: MutexGuard<'_, State>) {
        let usable = &state.lanes[..state.usable_lanes()];
        let free = usable.iter().position(|lane| lane.doing == Doing::Waiting);
        if let Some(lane) = free
            && !usable.iter().any(|lane| lane.doing == Doing::Coming)
            && state.waiting.can_pop(self.may_start(state.running))
        {
            state.lanes[lane].doing = Doing::Coming;
            drop(state);
            self.bells[lane].ring();
        }
    }

    /// Comes before each change to `running`.
    fn count_busy_time(&self, state: &mut State) {
        let (now, lanes) = (Instant::now(), self.independent_lanes());
        let (total, since) = state.busy;
        let at_work = lanes.min(state.running as u32);
        state.busy = (total + (now - since) * at_work / lanes, now);
    }

    /// How many runs the device can do at once, each as quickly as if it were alone.
    fn independent_lanes(&self) -> u32 {
        self.shared_threads.map_or(self.bells.len() as u32, |_| 1)
    }
}

impl Bell {
    fn ring(&self) {
        self.is_rung.store(true, Relaxed);
        self.thread.get().map(Thread::unpark);
    }
}

impl State {
    fn push(&mut self, version: VersionId, priority: Priority, cost: Duration, it: Waiting) -> u64 {
        self.tickets += 1;
        self.waiting.push(version, priority, self.tickets, cost, it);
        self.tickets
    }

    fn push_chore(&mut self, version: VersionId, chore: Box<dyn Chore>) {
        self.push(
            version,
            Priority::Normal,
            Duration::ZERO,
            Waiting::Chore(chore),
        );
    }

    fn usable_lanes(&self) -> usize {
        match self.one_lane_until {
            Some(end) if Instant::now() < end => 1,
            _ => self.lanes.len(),
        }
    }
}

/// Takes its call off the queue when dropped, if no lane has taken it.
pub(super) struct Ticket<'a> {
    queue: &'a Queue,
    place: Option<(VersionId, Priority, u64)>,
    cost: Duration,
}

impl Ticket<'_> {
    /// For a call that has been answered.
    pub(super) fn redeem(mut self) {
        self.place = None;
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        (self.queue.backlog).fetch_sub(self.cost.as_nanos() as u64, Relaxed);
        if let Some((version, priority, number)) = self.place {
            let mut state = lock(&self.queue.state);
            // Bound, so that it is dropped after the lock: it may be the last to hold a model.
            let _call = state.waiting.remove(version, priority, number);
            self.queue.call_a_lane(state);
        }
    }
}
