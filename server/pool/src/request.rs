use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pteron_tensor::EValue;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use crate::lanes::{Finished, Work, timed_out};
use crate::replica::Replica;
use crate::session::{Turn, lost};
use crate::slot::{Slot, Version};
use crate::{Error, Method, Reason, Result};

/// What a request asks of its model. Whatever it leaves out takes its default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms<'a> {
    pub method: Option<&'a str>,
    pub timeout: Option<Duration>,
}

/// An admitted request whose model is loaded. It waits for its inputs.
pub struct Request {
    pub(crate) slot: Arc<Slot>,
    pub(crate) replica: Arc<Replica>,
    pub(crate) method: usize,
    pub(crate) deadline: Option<Instant>,
    pub(crate) place: Option<OwnedSemaphorePermit>,
    pub(crate) record: Record,
    pub(crate) turn: Option<Turn>,
    /// Whether its session ends once it is answered.
    pub(crate) is_last: bool,
}

/// What a call gave.
#[derive(Debug)]
pub struct Reply {
    pub outputs: Vec<EValue>,
    /// From the request's arrival until a lane took it.
    pub queue: Duration,
    pub compute: Duration,
}

impl Request {
    pub fn model(&self) -> &str {
        &self.slot.version.name
    }

    pub fn version(&self) -> u64 {
        self.slot.version.number
    }

    pub fn device(&self) -> &str {
        self.slot.device.name()
    }

    pub fn method(&self) -> &Method {
        &self.replica.description.methods[self.method]
    }

    /// Adds the model's and the method's name to an error.
    pub fn locate(&self, error: Error) -> Error {
        error.in_method(&self.slot.version.name, &self.method().name)
    }

    /// Runs the method on every one of its inputs, in order.
    pub async fn execute(&mut self, inputs: Vec<EValue>) -> Result<Reply> {
        let finished = within(self.deadline, self.run(&inputs)).await;
        let finished = finished.map_err(|error| self.locate(error))?;

        let queue = finished.started - self.record.arrived;
        self.record.ran = Some((queue, finished.compute));
        Ok(Reply {
            outputs: finished.outputs,
            queue,
            compute: finished.compute,
        })
    }

    /// Ends the request as answered. Dropped without this, it counts as failed.
    pub fn succeed(mut self) {
        self.record.answered = true;
        if let Some(turn) = &mut self.turn {
            turn.ends_with = self.is_last.then_some("its last call was answered");
        }
    }

    async fn run(&mut self, inputs: &[EValue]) -> Result<Finished> {
        match self.attempt(inputs).await {
            Err(error)
                if error.reason == Reason::DeviceLimit && self.slot.device.make_room().await =>
            {
                self.attempt(inputs).await
            }
            result => result,
        }
    }

    async fn attempt(&mut self, inputs: &[EValue]) -> Result<Finished> {
        let work = Work {
            model: self.slot.version.id,
            call: self.replica.prepare(self.method, inputs).await?,
            deadline: self.deadline,
            place: self.place.take(),
            turn: self.turn.take(),
        };
        let in_session = work.turn.is_some();
        let (result, mut turn) = self.slot.device.lanes.run(work).await;
        let is_lost = in_session && turn.as_mut().is_none_or(Turn::is_torn);
        self.turn = turn;
        result.map_err(|error| match is_lost {
            true => lost(&format!("a call failed midway: {error}")),
            false => error,
        })
    }
}

pub(crate) async fn within<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await.map_err(|_| timed_out())?,
        None => work.await,
    }
}

/// Enters a request in its model's statistics, however it ends.
pub(crate) struct Record {
    version: Arc<Version>,
    pub(crate) arrived: Instant,
    /// Its times in the queue and on the lane.
    ran: Option<(Duration, Duration)>,
    answered: bool,
}

impl Record {
    pub(crate) fn new(version: Arc<Version>) -> Self {
        Self {
            version,
            arrived: Instant::now(),
            ran: None,
            answered: false,
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let mut statistics = self.version.statistics();
        statistics.last_request = Some(SystemTime::now());
        match self.ran.filter(|_| self.answered) {
            Some((queue, compute)) => {
                statistics.success.add(self.arrived.elapsed());
                statistics.queue.add(queue);
                statistics.compute.add(compute);
            }
            None => statistics.fail.add(self.arrived.elapsed()),
        }
    }
}
