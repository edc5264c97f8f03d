//! The bidirectional stream under a session or a conversation.

use std::future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use prost::Message;
use pteron_proto::v1 as pb;
use tokio::sync::mpsc;
use tokio_stream::Stream;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::retry::{Terms, within};
use crate::{Client, Error, Module};

/// The server enforces a call's timeout, which keeps the session alive. The client gives up only on
/// a server that stays quiet for this much longer.
const GRACE: Duration = Duration::from_secs(5);

/// Dropping it makes the server let go of the state.
#[derive(Debug)]
pub(crate) struct Duplex<Q, R> {
    client: Client,
    /// Its owners wait for one answer before they ask for another, so it stays short.
    requests: mpsc::UnboundedSender<Q>,
    replies: Streaming<R>,
}

impl<Q: Message + Clone, R> Duplex<Q, R> {
    /// Sends `first` on a stream that `start` makes, and gives its answer. Until then there is no
    /// state to lose, so this is retried like any call.
    pub(crate) async fn open<F>(
        module: &Module,
        first: Q,
        start: impl Fn(Request<UnboundedReceiverStream<Q>>) -> F,
    ) -> Result<(Self, R), Error>
    where
        F: Future<Output = Result<Response<Streaming<R>>, Status>>,
    {
        let send = |request: Request<Q>| async {
            let (requests, outgoing) = mpsc::unbounded_channel();
            let request = request.map(|first| {
                let _ = requests.send(first);
                UnboundedReceiverStream::new(outgoing)
            });
            let mut replies = start(request).await?.into_inner();
            let closed = || Status::unavailable("the server closed the session's stream");
            let answer = replies.message().await?.ok_or_else(closed)?;
            let duplex = Self {
                client: module.client.clone(),
                requests,
                replies,
            };
            Ok(Response::new((duplex, answer)))
        };

        // A gRPC deadline would limit the whole session.
        let opening = module.client.call(first, Terms::repeatable(None), send);
        within(module.timeout, opening).await
    }

    /// If the server has ended the stream, the next reply says why.
    pub(crate) fn send(&self, request: Q) {
        let _ = self.requests.send(request);
    }

    pub(crate) fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<R, Error>> {
        Poll::Ready(match ready!(Pin::new(&mut self.replies).poll_next(cx)) {
            Some(reply) => reply.map_err(|status| self.client.error(&status)),
            None => Err(Error::session_lost("the server closed its stream")),
        })
    }

    pub(crate) async fn exchange(
        &mut self,
        request: Q,
        timeout: Option<Duration>,
    ) -> Result<R, Error> {
        self.send(request);
        within(patience(timeout), future::poll_fn(|cx| self.poll_reply(cx))).await
    }

    /// Waits a few seconds at most until the server has let go of the state.
    pub(crate) async fn close(mut self) {
        drop(self.requests);
        let _ = tokio::time::timeout(GRACE, self.replies.message()).await;
    }
}

/// How long to wait for the end of a call that the server is to give up after `timeout`.
pub(crate) fn patience(timeout: Option<Duration>) -> Option<Duration> {
    timeout.map(|timeout| timeout.saturating_add(GRACE))
}

pub(crate) fn timeout_nanos(timeout: Option<Duration>) -> u64 {
    timeout.map_or(0, |x| x.as_nanos().clamp(1, i64::MAX as u128) as u64)
}

pub(crate) fn opening(module: &Module) -> pb::OpenSession {
    pb::OpenSession {
        model: Some(module.model.clone()),
        placement: Some(module.placement.clone()),
    }
}
