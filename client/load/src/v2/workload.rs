//! Which call is sent next.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fastrand::Rng;
use tokio::task::JoinSet;

use super::{Encoded, Inputs, Model, Parameters, Server, Step, Wire};
use crate::Failure;
use crate::popularity::Weights;
use crate::wire::within;

/// One model's part of a workload.
pub struct Share {
    pub model: Model,
    /// Against the other shares'.
    pub weight: f64,
    /// Calls take these in turn. A sequence begins with the first. There must be one at least.
    pub samples: Vec<Inputs>,
    /// If its calls come in sequences, how many each has.
    pub sequence_length: Option<NonZeroUsize>,
}

pub struct Workload {
    server: Server,
    parts: Vec<Part>,
    weights: Weights,
    timeout: Duration,
    next_id: AtomicU32,
}

struct Part {
    requests: Vec<Encoded>,
    turn: AtomicUsize,
    sequence_length: Option<NonZeroUsize>,
    /// Sequences that have no call in flight. A call takes one or else begins one, so those of a
    /// sequence are in order, and yet none waits for another.
    resting: Mutex<Vec<Sequence>>,
}

/// One that the server may hold. At position 0, its last call failed and it is to begin again.
#[derive(Clone, Copy)]
struct Sequence {
    id: u32,
    position: usize,
}

impl Workload {
    /// A call fails if it takes longer than `timeout`.
    pub fn new(
        server: Server,
        shares: &[Share],
        parameters: &Parameters,
        timeout: Duration,
    ) -> Result<Arc<Self>, Failure> {
        let mut parts = Vec::new();
        for share in shares {
            let encode = |inputs| server.encode(&share.model, inputs, parameters);
            parts.push(Part {
                requests: share.samples.iter().map(encode).collect::<Result<_, _>>()?,
                turn: AtomicUsize::new(0),
                sequence_length: share.sequence_length,
                resting: Mutex::default(),
            });
        }
        Ok(Arc::new(Self {
            server,
            parts,
            weights: shares.iter().map(|share| share.weight).collect(),
            timeout,
            // Not from the seed, so that two generators on one server keep apart.
            next_id: fastrand::u32(1..1 << 31).into(),
        }))
    }

    /// Makes the first call of a share, with no time limit, to see that it works.
    pub async fn try_out(&self, share: usize) -> Result<(), Failure> {
        let part = &self.parts[share];
        let step = part.sequence_length.map(|_| Step {
            id: self.next_id.fetch_add(1, Ordering::Relaxed),
            start: true,
            end: true,
        });
        self.server.infer(&part.requests[0], step).await
    }

    /// Picks a share by its weight, and gives its index and a call.
    pub fn call(
        self: &Arc<Self>,
        rng: &mut Rng,
    ) -> (usize, impl Future<Output = Result<(), Failure>> + use<>) {
        let (share, this) = (self.weights.pick(rng), self.clone());
        (share, async move { this.send(&this.parts[share]).await })
    }

    async fn send(&self, part: &Part) -> Result<(), Failure> {
        let Some(length) = part.sequence_length else {
            let turn = part.turn.fetch_add(1, Ordering::Relaxed);
            return self.infer(part, turn, None).await;
        };

        let Sequence { id, position } = part.resting().pop().unwrap_or_else(|| Sequence {
            id: self.next_id.fetch_add(1, Ordering::Relaxed),
            position: 0,
        });
        let (start, end) = (position == 0, position + 1 == length.get());
        let result = (self.infer(part, position, Some(Step { id, start, end }))).await;

        if !(end && result.is_ok()) {
            let position = if result.is_ok() { position + 1 } else { 0 };
            part.resting().push(Sequence { id, position });
        }
        result
    }

    async fn infer(&self, part: &Part, sample: usize, step: Option<Step>) -> Result<(), Failure> {
        let request = &part.requests[sample % part.requests.len()];
        within(self.timeout, self.server.infer(request, step)).await
    }

    /// How many calls had to wait for an HTTP connection since it was last asked.
    pub fn take_held_back(&self) -> usize {
        match &self.server.0 {
            Wire::Grpc(_) => 0,
            Wire::Rest(rest) => rest.take_held_back(),
        }
    }

    /// Ends the sequences that a run left open, so that the server frees their state.
    pub async fn end_sequences(self: &Arc<Self>) {
        let mut calls = JoinSet::new();
        for (share, part) in self.parts.iter().enumerate() {
            for Sequence { id, position } in part.resting().drain(..) {
                let (this, start) = (self.clone(), position == 0);
                let step = Some(Step {
                    id,
                    start,
                    end: true,
                });
                calls.spawn(async move { this.infer(&this.parts[share], position, step).await });
            }
        }
        calls.join_all().await;
    }
}

impl Part {
    fn resting(&self) -> MutexGuard<'_, Vec<Sequence>> {
        self.resting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
