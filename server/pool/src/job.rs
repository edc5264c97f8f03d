//! What happens on a lane's thread to one call, or to a batch of them.

use std::sync::Arc;
use std::time::Duration;

use pteron_devices::{Account, ByteCount};
use pteron_runtime::{Call, Lane, Progress, Replan, StepTime};
use pteron_tensor::EValue;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::error::contain;
use crate::policy::{self, Priority, Size, Timing};
use crate::replica::{Handle, Replica};
use crate::session::Turn;
use crate::version::Place;
use crate::{Error, Result, lock};

/// A call, and the terms on which it waits.
pub(crate) struct Work {
    pub(crate) call: Call,
    pub(crate) size: Size,
    pub(crate) turn: Option<Turn>,
    pub(crate) replica: Handle,
    pub(crate) mode: Mode,
    pub(crate) priority: Priority,
    pub(crate) deadline: Option<Instant>,
    pub(crate) place: Option<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Plain,
    /// Runs alone, and times each step.
    Profile,
    /// Is left out of the model's timings.
    WarmUp,
}

pub(crate) struct Finished {
    pub(crate) outputs: Vec<EValue>,
    pub(crate) profile: Vec<StepTime>,
    pub(crate) started: Instant,
    pub(crate) compute: Duration,
    /// How many calls shared its run.
    pub(crate) batch_size: usize,
}

/// How a call left its lane.
pub(crate) enum Left {
    Finished(Finished),
    ForPlan(Replan),
}

/// That, and its hold on its session.
pub(crate) type Outcome = (Result<Left>, Option<Turn>);

pub(crate) fn size_of_call(method: usize, inputs: &[EValue]) -> Size {
    let elements = inputs.iter().map(|input| match input {
        EValue::Tensor(tensor) => tensor.len(),
        _ => 0,
    });
    Size::new(method, elements.sum())
}

impl Work {
    /// Waits for a lane to run the call. If it needs another plan midway, that is compiled off the
    /// lanes, and it queues again. Dropping the future takes it off the queue, or stops it.
    pub(crate) async fn run(mut self) -> (Result<Finished>, Option<Turn>) {
        let replica = Arc::clone(&self.replica);
        let (size, mode, priority, deadline) = (self.size, self.mode, self.priority, self.deadline);
        loop {
            let (replan, turn) = match replica.device.lanes.run(self).await {
                (Ok(Left::ForPlan(replan)), turn) => (replan, turn),
                (Ok(Left::Finished(finished)), turn) => return (Ok(finished), turn),
                (Err(error), turn) => return (Err(error), turn),
            };
            let call = match Box::pin(replica.compile(|_| replan())).await {
                Ok(call) => call,
                Err(error) => return (Err(error), turn),
            };
            self = Self {
                call,
                size,
                turn,
                replica: replica.handle(),
                mode,
                priority,
                deadline,
                place: None,
            };
        }
    }
}

/// A call that has lately taken longer than this is not tiny, whatever its plan says.
const TINY_AT_MOST: Duration = Duration::from_micros(100);

pub(crate) struct Job {
    work: Work,
    pub(crate) expected: Timing,
    reply: oneshot::Sender<Outcome>,
}

/// What else goes on as a run begins.
#[derive(Clone, Copy)]
pub(crate) struct Company {
    /// Whether more of the model's calls are waiting.
    pub(crate) others_wait: bool,
    /// The runs that divide the device's threads between them, with this one.
    pub(crate) sharers: usize,
}

impl Job {
    pub(crate) fn new(work: Work) -> (Box<Self>, oneshot::Receiver<Outcome>) {
        let (reply, answer) = oneshot::channel();
        let expected = lock(&work.replica.timings).of(work.size);
        let job = Self {
            work,
            expected,
            reply,
        };
        (Box::new(job), answer)
    }

    /// The error for a call that would be late after waiting this long.
    pub(crate) fn check_wait(&self, wait: impl FnOnce() -> Option<Duration>) -> Result<()> {
        let late = self.work.deadline.and_then(|end| {
            let (expected, left) = (wait()? + self.expected.latency, end - Instant::now());
            policy::is_too_late(expected, left).then(|| Error::too_late(expected, left))
        });
        late.map_or(Ok(()), Err)
    }

    pub(crate) fn refuse(self, error: Error) {
        let Self {
            mut work, reply, ..
        } = self;
        let turn = work.turn.take();
        drop(work);
        let _ = reply.send((Err(error), turn));
    }

    pub(crate) fn replica(&self) -> &Arc<Replica> {
        &self.work.replica
    }

    pub(crate) fn priority(&self) -> Priority {
        self.work.priority
    }

    /// Whether running it should take less than handing it to another thread.
    pub(crate) fn is_tiny(&self) -> bool {
        let cost = self.expected.cost;
        self.work.call.is_tiny() && !cost.is_zero() && cost < TINY_AT_MOST
    }

    pub(crate) fn max_batch(&self) -> usize {
        match self.work.mode {
            Mode::Plain => self.work.call.max_batch(),
            Mode::Profile | Mode::WarmUp => 1,
        }
    }

    pub(crate) fn batches_with(&self, other: &Self) -> bool {
        other.max_batch() > 1
            && other.work.call.batch_key() == self.work.call.batch_key()
            && Arc::ptr_eq(self.replica(), other.replica())
    }

    /// A call that probably can't finish in time gives way, if others wait for the lane.
    fn may_start(&self, company: Company) -> Result<()> {
        self.replica().device.check()?;
        if has_left(&self.reply, self.work.deadline) {
            return Err(Error::timed_out());
        }
        self.check_wait(|| company.others_wait.then_some(Duration::ZERO))
    }
}

/// Whoever waits for a call.
struct Caller {
    reply: oneshot::Sender<Outcome>,
    deadline: Option<Instant>,
    turn: Option<Turn>,
}

fn has_left(reply: &oneshot::Sender<Outcome>, deadline: Option<Instant>) -> bool {
    reply.is_closed() || deadline.is_some_and(|end| Instant::now() >= end)
}

/// Runs jobs that batch with one another, answers each, and says how long the lane was busy.
pub(crate) fn run(
    jobs: impl IntoIterator<Item = Box<Job>>,
    company: Company,
    lane: &mut dyn Lane,
    account: &Account,
) -> Duration {
    let (mut calls, mut callers, mut first) = (Vec::new(), Vec::new(), None);
    for job in jobs {
        if let Err(error) = job.may_start(company) {
            job.refuse(error);
            continue;
        }
        let Job { work, reply, .. } = *job;
        drop(work.place);
        calls.push(work.call);
        callers.push(Caller {
            reply,
            deadline: work.deadline,
            turn: work.turn,
        });
        first.get_or_insert((work.replica, work.mode, work.size));
    }
    let Some((replica, mode, size)) = first else {
        return Duration::ZERO;
    };

    // Outside a session, a call also leases a fresh state from its model.
    let mut turn = callers[0].turn.take();
    let fresh = match turn {
        None => replica.state_size,
        Some(_) => ByteCount::ZERO,
    };
    let watches = [account.watch(), replica.owner.account().watch()];
    let (started, batch_size) = (Instant::now(), calls.len());
    let cancelled = || callers.iter().all(|it| has_left(&it.reply, it.deadline));
    let results = contain(|| Ok(launch(lane, calls, &mut turn, mode, &cancelled)));
    let results =
        results.unwrap_or_else(|panic| callers.iter().map(|_| Err(panic.clone())).collect());
    let compute = started.elapsed();
    callers[0].turn = turn;

    if mode == Mode::Plain && (results.iter()).any(|it| matches!(it, Ok(Progress::Done(..)))) {
        let timing = Timing {
            latency: compute,
            cost: compute / (batch_size * company.sharers) as u32,
        };
        replica.record_run(size, timing, batch_size);
    }
    let mut shortage = None;
    for error in results.iter().filter_map(|result| result.as_ref().err()) {
        replica.device.note(error);
        let on_lane = watches[0].shortage().map(|lane| lane + fresh);
        shortage = on_lane.or_else(|| watches[1].shortage());
    }
    // Before the replies, so that a model is out of use by the time that its callers have heard.
    drop(replica);

    for (result, mut caller) in results.into_iter().zip(callers) {
        let left = match result {
            Ok(Progress::Done(outputs, profile)) => {
                caller.turn.iter_mut().for_each(Turn::owe_reply);
                Ok(Left::Finished(Finished {
                    outputs,
                    profile,
                    started,
                    compute,
                    batch_size,
                }))
            }
            Ok(Progress::NeedsPlan(replan)) => Ok(Left::ForPlan(replan)),
            Err(error) => Err(error.short_of(shortage)),
        };
        let _ = caller.reply.send((left, caller.turn));
    }
    compute
}

fn launch(
    lane: &mut dyn Lane,
    calls: Vec<Call>,
    turn: &mut Option<Turn>,
    mode: Mode,
    cancelled: &dyn Fn() -> bool,
) -> Vec<Result<Progress>> {
    match <[Call; 1]>::try_from(calls) {
        Ok([call]) => {
            let state = turn.as_mut().and_then(Turn::state_mut);
            let progress = lane.advance(call, state, mode == Mode::Profile, cancelled);
            vec![progress.map_err(Error::from)]
        }
        Err(calls) => {
            let results = lane.run_batch(calls, cancelled).into_iter();
            (results.map(|outputs| Ok(Progress::Done(outputs?, Vec::new())))).collect()
        }
    }
}
