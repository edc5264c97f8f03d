//! What the APIs for text share: reading a generation under observation, and sending as it goes.

use std::future::ready;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use pteron_pool::{Generation, Output, Result};
use tokio::sync::mpsc;

use crate::telemetry::Observation;

/// A generation that is counted and timed as it is read.
pub(crate) struct Observed<'a, 'b> {
    pub(crate) generation: Generation,
    observation: &'a mut Observation<'b>,
    has_token: bool,
}

impl<'a, 'b> Observed<'a, 'b> {
    pub(crate) fn new(generation: Generation, observation: &'a mut Observation<'b>) -> Self {
        observation.admitted(generation.version());
        Self {
            generation,
            observation,
            has_token: false,
        }
    }

    pub(crate) async fn next(&mut self) -> Result<Output> {
        let output = self.generation.next().await?;
        let has_token = match &output {
            Output::Chunk(chunk) => !chunk.is_prompt,
            Output::Finish(finish) => {
                self.observation.generated(&self.generation, finish);
                finish.generated_tokens > 0
            }
        };
        if has_token && !std::mem::replace(&mut self.has_token, true) {
            self.observation.drew_first_token();
        }
        Ok(output)
    }
}

pub(crate) struct Outlet<T>(mpsc::Sender<T>);

impl<T> Outlet<T> {
    /// Waits until the item before this one has been taken.
    pub(crate) async fn send(&self, item: T) {
        let _ = self.0.send(item).await;
    }
}

/// The items that `work` sends. It runs only as they are polled, so a client that goes away cancels
/// it, and one that stops reading stalls nothing else.
pub(crate) fn stream_of<T: Send + 'static, F: Future<Output = ()> + Send + 'static>(
    work: impl FnOnce(Outlet<T>) -> F,
) -> BoxStream<'static, T> {
    let (sender, mut receiver) = mpsc::channel(1);
    let work = work(Outlet(sender)).into_stream();
    let items = stream::poll_fn(move |context| receiver.poll_recv(context));
    stream::select(work.filter_map(|()| ready(None)), items).boxed()
}
