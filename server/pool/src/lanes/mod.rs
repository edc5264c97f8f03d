//! The threads that run a device's calls.

mod queue;

use std::iter::once;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use pteron_devices::{Account, Owner};
use pteron_runtime::{Device, Lane};
use tokio::runtime;
use tokio::time::Instant;

use crate::error::contain;
use crate::job::{self, Company, Job, Outcome, Work};
use crate::version::VersionId;
use crate::{Error, Reason, Result, lock};
use queue::{Ended, Queue, Task};

const STACK_SIZE: usize = 16 << 20;

/// After a run shorter than this, waking the lane would be a good part of the next one.
const BRIEF: Duration = Duration::from_micros(500);

/// Work in many steps, each of which waits for its model's turn on a lane as a call does.
pub(crate) trait Chore: Send {
    /// Whether there is more to do.
    fn step(&mut self, lane: &mut dyn Lane, account: &Account) -> bool;
}

/// The lanes of one device. Their threads end when this is dropped.
pub(crate) struct Lanes {
    queue: Arc<Queue>,
    /// Has no thread. A tiny call runs on it where it is, if no other call is doing so.
    portable: Option<(Mutex<Box<dyn Lane + Send>>, Owner)>,
}

impl Lanes {
    pub(crate) fn start(device: &Arc<dyn Device>, owner: impl Fn(usize) -> Owner) -> Result<Self> {
        let count = device.lane_count();
        let last = owner(count);
        let portable = device.open_portable_lane(last.account().clone())?;
        let lanes = Self {
            queue: Arc::new(Queue::new(count, device.shared_threads())),
            portable: portable.map(|lane| (Mutex::new(lane), last)),
        };
        let (report, reports) = mpsc::channel();

        for index in 0..count {
            let (device, owner, runtime) =
                (device.clone(), owner(index), runtime::Handle::current());
            let (queue, report) = (lanes.queue.clone(), report.clone());
            let serve = move || {
                // So that deadlines are read from the clock that set them.
                let _clock = runtime.enter();
                let lane = contain(|| Ok(device.open_lane(owner.account().clone())?));
                queue.enrol(index);
                let _ = report.send(lane.as_ref().err().cloned());
                if let Ok(mut lane) = lane {
                    serve(&queue, index, &mut *lane, owner.account());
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

    /// Dropping the future takes the call off the queue, or stops it.
    pub(crate) async fn run(&self, work: Work) -> Outcome {
        let (job, answer) = Job::new(work);
        let ticket = self.run_here(job).and_then(|job| self.queue.push(job));
        let outcome = answer.await;
        if let Some(ticket) = ticket {
            ticket.redeem();
        }
        let dropped = || Error::new(Reason::Internal, "the lane dropped the call");
        outcome.unwrap_or_else(|_| (Err(dropped()), None))
    }

    /// Gives the job back unless it has run. It takes no lane from any other, so it needs no turn.
    fn run_here(&self, job: Box<Job>) -> Option<Box<Job>> {
        let portable = self.portable.as_ref().filter(|_| job.is_tiny());
        let free = portable.and_then(|(lane, owner)| Some((lane.try_lock().ok()?, owner)));
        let Some((mut lane, owner)) = free else {
            return Some(job);
        };
        let alone = Company {
            others_wait: false,
            sharers: 1,
        };
        let time = job::run([job], alone, &mut **lane, owner.account());
        lane.rest();
        self.queue.count_time_elsewhere(time);
        None
    }

    /// Runs a chore's steps, on any lanes, until it has no more or panics.
    pub(crate) fn submit(&self, version: VersionId, chore: Box<dyn Chore>) {
        self.queue.submit(version, chore);
    }

    /// The time that the device has been at work. Lanes that share no threads each count in part.
    pub(crate) fn busy(&self) -> Duration {
        self.queue.busy()
    }

    /// How long the device needs for the calls that wait or run.
    pub(crate) fn backlog(&self) -> Duration {
        self.queue.backlog()
    }

    /// Has every lane give its arena back, once its present call is over.
    pub(crate) async fn shrink(&self) {
        if let Some((lane, _)) = &self.portable {
            lock(lane).shrink();
        }
        self.shrink_from(0).await;
    }

    /// For when memory is short. Lanes that share threads lose little by being one, so for a while
    /// only the first runs. Says whether any other had an arena to give back.
    pub(crate) async fn keep_to_one(&self) -> bool {
        let had_spread = self.queue.keep_to_one();
        if had_spread {
            self.shrink_from(1).await;
        }
        had_spread
    }

    async fn shrink_from(&self, first: usize) {
        for done in self.queue.ask_to_shrink(first) {
            let _ = done.await;
        }
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        self.queue.close();
    }
}

fn serve(queue: &Queue, index: usize, lane: &mut dyn Lane, account: &Account) {
    let mut ended: Option<Ended> = None;
    loop {
        let was_brief = ended.as_ref().is_some_and(|run| run.time < BRIEF);
        match queue.next(index, ended.take()) {
            Task::Run(version, first, others, company) => {
                let time = job::run(once(first).chain(others), company, lane, account);
                let chore = None;
                ended = Some(Ended {
                    version,
                    time,
                    chore,
                });
            }
            Task::Step(version, mut chore) => {
                let started = Instant::now();
                let has_more = contain(|| Ok(chore.step(lane, account))) == Ok(true);
                let (time, chore) = (started.elapsed(), has_more.then_some(chore));
                ended = Some(Ended {
                    version,
                    time,
                    chore,
                });
            }
            Task::Shrink(_waiters) => {
                let _ = catch_unwind(AssertUnwindSafe(|| lane.shrink()));
            }
            Task::Wait => {
                lane.rest();
                queue.wait(index, was_brief);
            }
            Task::Stop => return,
        }
    }
}
