//! A device's queue, and the threads that take calls from it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use std::{mem, thread};

use pteron_devices::Account;
use pteron_runtime::{Call, Device, Lane};
use pteron_tensor::EValue;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use crate::session::Turn;
use crate::{Error, Reason, Result};

const STACK_SIZE: usize = 16 << 20;

/// Tells the models apart, so that they can take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ModelId(pub(crate) usize);

/// A call, and the terms on which it waits.
pub(crate) struct Work {
    pub(crate) model: ModelId,
    pub(crate) call: Call,
    pub(crate) deadline: Option<Instant>,
    /// Its place in its model's queue, given up when it starts to run.
    pub(crate) place: Option<OwnedSemaphorePermit>,
    pub(crate) turn: Option<Turn>,
}

/// How a call ended, and its hold on its session.
pub(crate) type Outcome = (Result<Finished>, Option<Turn>);

pub(crate) struct Finished {
    pub(crate) outputs: Vec<EValue>,
    pub(crate) started: Instant,
    pub(crate) compute: Duration,
}

struct Job {
    ticket: u64,
    work: Work,
    reply: oneshot::Sender<Outcome>,
}

enum Task {
    Run(Job),
    /// Answered by dropping the senders.
    Shrink(Vec<oneshot::Sender<()>>),
}

#[derive(Default)]
struct State {
    /// The models with waiting calls, in the order of their turns. No queue is empty.
    turns: VecDeque<(ModelId, VecDeque<Job>)>,
    /// For each lane, who waits for it to give its arena back.
    shrink: Vec<Vec<oneshot::Sender<()>>>,
    tickets: u64,
    closed: bool,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    wake: Condvar,
}

/// The lanes of one device. Their threads end when this is dropped.
pub(crate) struct Lanes(Arc<Queue>);

impl Lanes {
    pub(crate) fn start(device: &Arc<dyn Device>, account: impl Fn() -> Account) -> Result<Self> {
        let lanes = Self(Arc::default());
        let (report, reports) = mpsc::channel();

        let count = device.lane_count();
        lanes.0.lock().shrink.resize_with(count, Vec::new);
        for index in 0..count {
            let (device, account) = (device.clone(), account());
            let (queue, report) = (lanes.0.clone(), report.clone());
            let serve = move || {
                let lane = contain(|| Ok(device.open_lane(account)?));
                let _ = report.send(lane.as_ref().err().cloned());
                if let Ok(mut lane) = lane {
                    queue.serve(index, &mut *lane);
                }
            };

            let builder = thread::Builder::new().name(format!("lane-{index}"));
            let spawned = builder.stack_size(STACK_SIZE).spawn(serve);
            spawned.map_err(|error| {
                Error::new(Reason::DeviceLimit, format!("cannot start a lane: {error}"))
            })?;
        }

        match reports.iter().take(count).flatten().next() {
            Some(error) => Err(error),
            None => Ok(lanes),
        }
    }

    /// Waits for a lane to run the call. Dropping the future takes it off the queue, or stops it.
    pub(crate) async fn run(&self, work: Work) -> Outcome {
        let (reply, answer) = oneshot::channel();
        let _ticket = self.0.push(work, reply);
        let lost = |_| {
            (
                Err(Error::new(Reason::Internal, "the lane dropped the call")),
                None,
            )
        };
        answer.await.unwrap_or_else(lost)
    }

    /// Has every lane give its arena back, once its present call is over.
    pub(crate) async fn shrink(&self) {
        let ask = |waiters: &mut Vec<_>| {
            let (sender, receiver) = oneshot::channel();
            waiters.push(sender);
            receiver
        };
        let asked: Vec<_> = self.0.lock().shrink.iter_mut().map(ask).collect();
        self.0.wake.notify_all();
        for done in asked {
            let _ = done.await;
        }
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        self.0.lock().closed = true;
        self.0.wake.notify_all();
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, work: Work, reply: oneshot::Sender<Outcome>) -> Ticket<'_> {
        let mut state = self.lock();
        state.tickets += 1;
        let (model, ticket) = (work.model, state.tickets);

        let job = Job {
            ticket,
            work,
            reply,
        };
        match state.turns.iter_mut().find(|turn| turn.0 == model) {
            Some((_, jobs)) => jobs.push_back(job),
            None => state.turns.push_back((model, [job].into())),
        }
        drop(state);

        self.wake.notify_one();
        Ticket(self, model, ticket)
    }

    fn next(&self, lane: usize) -> Option<Task> {
        let mut state = self.lock();
        while !state.closed {
            if !state.shrink[lane].is_empty() {
                return Some(Task::Shrink(mem::take(&mut state.shrink[lane])));
            }
            if let Some((model, mut jobs)) = state.turns.pop_front() {
                let job = jobs.pop_front();
                if !jobs.is_empty() {
                    state.turns.push_back((model, jobs));
                }
                return job.map(Task::Run);
            }
            state = self
                .wake
                .wait(state)
                .unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    fn serve(&self, index: usize, lane: &mut dyn Lane) {
        while let Some(task) = self.next(index) {
            match task {
                Task::Run(job) => job.run(lane),
                Task::Shrink(_waiters) => {
                    let _ = catch_unwind(AssertUnwindSafe(|| lane.shrink()));
                }
            }
        }
    }
}

/// Takes its job off the queue when dropped, if no lane has taken it.
struct Ticket<'a>(&'a Queue, ModelId, u64);

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let Self(queue, model, ticket) = *self;
        let turns = &mut queue.lock().turns;
        if let Some(turn) = turns.iter().position(|turn| turn.0 == model) {
            let jobs = &mut turns[turn].1;
            if let Ok(position) = jobs.binary_search_by_key(&ticket, |job| job.ticket) {
                jobs.remove(position);
            }
            if jobs.is_empty() {
                turns.remove(turn);
            }
        }
    }
}

impl Job {
    fn run(self, lane: &mut dyn Lane) {
        let Self { work, reply, .. } = self;
        drop(work.place);
        let mut turn = work.turn;

        let expired = || work.deadline.is_some_and(|end| Instant::now() >= end);
        let cancelled = || reply.is_closed() || expired();
        let result = contain(|| {
            if cancelled() {
                return Err(timed_out());
            }
            let started = Instant::now();
            let outputs = lane.run(work.call, turn.as_mut().and_then(Turn::state), &cancelled)?;
            turn.iter_mut().for_each(Turn::owe_reply);
            Ok(Finished {
                outputs,
                started,
                compute: started.elapsed(),
            })
        });
        let _ = reply.send((result, turn));
    }
}

pub(crate) fn timed_out() -> Error {
    Error::new(Reason::DeadlineExceeded, "the request's timeout has passed")
}

/// Turns a panic into the failure of one call.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::panicked(panic)))
}
