use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pteron_runtime::StepTime;
use pteron_tensor::EValue;
use tokio::time::{Instant, timeout_at};

use crate::job::{self, Finished, Mode, Work};
use crate::loader::Loader;
use crate::replica::Handle;
use crate::room::Retries;
use crate::session::{Turn, lost};
use crate::version::{Place, Version};
use crate::{Error, Method, Priority, Reason, Result, lock};

/// What a request asks of its model. Whatever it leaves out takes its default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms<'a> {
    pub method: Option<&'a str>,
    pub timeout: Option<Duration>,
    pub priority: Priority,
    /// Whether to time each step. Such a call shares no batch.
    pub profile: bool,
}

/// What a request has been granted.
pub(crate) struct Admitted {
    pub(crate) replica: Handle,
    pub(crate) turn: Option<Turn>,
    pub(crate) method: usize,
    pub(crate) place: Place,
    pub(crate) deadline: Option<Instant>,
}

/// An admitted request whose model is loaded. It waits for its inputs.
pub struct Request {
    turn: Option<Turn>,
    replica: Handle,
    loader: Arc<Loader>,
    method: usize,
    mode: Mode,
    priority: Priority,
    deadline: Option<Instant>,
    place: Option<Place>,
    record: Record,
    /// Whether it may go to another device if its own fails.
    pub(crate) may_move: bool,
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
    /// How many calls shared its run.
    pub batch_size: usize,
    /// Empty unless [`Terms::profile`] asked for it.
    pub profile: Vec<StepTime>,
}

impl Request {
    pub(crate) fn new(
        loader: Arc<Loader>,
        record: Record,
        terms: Terms<'_>,
        admitted: Admitted,
    ) -> Self {
        Self {
            turn: admitted.turn,
            replica: admitted.replica,
            loader,
            method: admitted.method,
            mode: if terms.profile {
                Mode::Profile
            } else {
                Mode::Plain
            },
            priority: terms.priority,
            deadline: admitted.deadline,
            place: Some(admitted.place),
            record,
            may_move: false,
            is_last: false,
        }
    }

    pub fn model(&self) -> &str {
        &self.record.version.name
    }

    pub fn version(&self) -> u64 {
        self.record.version.number
    }

    /// The moment from which [`Reply::queue`] counts.
    pub fn arrived(&self) -> std::time::Instant {
        self.record.arrived.into_std()
    }

    /// Where it is to run, or did.
    pub fn device(&self) -> &str {
        self.replica.device.name()
    }

    /// That of the model's description.
    pub fn fingerprint(&self) -> u64 {
        self.replica.description.fingerprint
    }

    pub fn is_stateful(&self) -> bool {
        self.replica.description.stateful
    }

    pub fn method(&self) -> &Method {
        &self.replica.description.methods[self.method]
    }

    /// Adds the model's and the method's name to an error.
    pub fn locate(&self, error: Error) -> Error {
        error.in_method(self.model(), &self.method().name)
    }

    /// Runs the method on every one of its inputs, in order.
    pub async fn execute(&mut self, inputs: Vec<EValue>) -> Result<Reply> {
        let finished = within(self.deadline, pin!(self.run(&inputs))).await;
        let finished = finished.map_err(|error| self.locate(error))?;

        let queue = finished.started - self.record.arrived;
        self.record.ran = Some((queue, finished.compute));
        Ok(Reply {
            outputs: finished.outputs,
            queue,
            compute: finished.compute,
            batch_size: finished.batch_size,
            profile: finished.profile,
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
        let (in_session, mut retries) = (self.turn.is_some(), Retries::default());
        loop {
            let error = match self.attempt(inputs).await {
                Ok(finished) => return Ok(finished),
                Err(error) => error,
            };
            if in_session
                && self
                    .turn
                    .as_ref()
                    .is_none_or(|turn| turn.damage().is_some())
            {
                return Err(lost(&format!("a call failed midway: {error}")));
            }
            // Boxed, so that every other request's future is the smaller.
            Box::pin(self.recover(error, &mut retries)).await?;
        }
    }

    /// Ok if the call that failed with `error` should be tried again.
    async fn recover(&mut self, error: Error, retries: &mut Retries) -> Result<()> {
        if error.reason != Reason::DeviceLost || !self.may_move {
            return retries.after(error, &self.replica, &self.loader.room).await;
        }

        // A load elsewhere needs the exclusive right that the retries may hold.
        *retries = Retries::default();
        let replica = self.loader.acquire(&self.record.version, None).await?;
        if replica.description != self.replica.description {
            return Err(error);
        }
        self.replica = replica;
        Ok(())
    }

    async fn attempt(&mut self, inputs: &[EValue]) -> Result<Finished> {
        let call = self.replica.prepare(self.method, inputs).await?;
        if let Some(turn) = self.turn.take_if(|turn| turn.is_parked()) {
            let (turn, restored) = Box::pin(turn.restore()).await?;
            self.turn = Some(turn);
            restored?;
        }

        let work = Work {
            call,
            size: job::size_of_call(self.method, inputs),
            turn: self.turn.take(),
            replica: self.replica.clone(),
            mode: self.mode,
            priority: self.priority,
            deadline: self.deadline,
            place: self.place.take(),
        };
        let (result, turn) = work.run().await;
        self.turn = turn;
        result
    }
}

/// `work` is pinned by the caller, or this future would hold several copies of it.
pub(crate) async fn within<T>(
    deadline: Option<Instant>,
    work: Pin<&mut impl Future<Output = Result<T>>>,
) -> Result<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work)
            .await
            .map_err(|_| Error::timed_out())?,
        None => work.await,
    }
}

/// Enters a request in its model's statistics, however it ends.
pub(crate) struct Record {
    pub(crate) version: Arc<Version>,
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

    pub(crate) fn answer(&mut self, queue: Duration, compute: Duration) {
        (self.ran, self.answered) = (Some((queue, compute)), true);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let mut statistics = lock(&self.version.statistics);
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
