use std::future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pteron_proto::v1::{self as pb, generate_response::Response};
use tokio_stream::Stream;
use tonic::{Code, Status, Streaming};

use super::completion::Progress;
use crate::retry::has_timed_out;
use crate::{Completion, Error, ErrorKind, GenerateOptions, Module, Prompt, TextChunk};

const CUT_SHORT: &str = "the server closed the stream before the text was complete";

/// An answer as it is generated: a [`Stream`] of its chunks. See [`Module::generate`].
///
/// Dropping it cancels the work on the server. An error is its last item, and nothing is retried.
#[derive(Debug)]
#[must_use = "dropping it cancels the generation"]
pub struct Generation {
    module: Module,
    began: tokio::time::Instant,
    /// The reply that showed that it had begun.
    first: Option<pb::GenerateResponse>,
    replies: Option<Streaming<pb::GenerateResponse>>,
    progress: Progress,
}

impl Generation {
    pub(crate) async fn begin(
        module: &Module,
        prompt: Prompt,
        options: &GenerateOptions,
    ) -> Result<Self, Error> {
        let request = pb::GenerateRequest {
            model: Some(module.model.clone()),
            prompt: Some(prompt.into_wire()),
            options: Some(options.to_wire(module)),
            placement: Some(module.placement.clone()),
        };
        let send = |request| async {
            let replies = module.client.text_stub().generate(request).await;
            let mut replies = replies?.into_inner();
            let first = replies.message().await?;
            let first = first.ok_or_else(|| Status::new(Code::Unavailable, CUT_SHORT))?;
            Ok(tonic::Response::new((first, replies)))
        };

        let (began, progress) = (tokio::time::Instant::now(), Progress::new(module.timeout));
        let (first, replies) = module.client.call(request, module.terms(), send).await?;
        Ok(Self {
            module: module.clone(),
            began,
            first: Some(first),
            replies: Some(replies),
            progress,
        })
    }

    /// The next chunk, or None after the last. Dropping this future loses nothing.
    pub async fn next(&mut self) -> Option<Result<TextChunk, Error>> {
        future::poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// Waits for the rest, and gives the whole text with its figures.
    pub async fn finish(mut self) -> Result<Completion, Error> {
        while self.next().await.is_some() {}
        self.progress.outcome.expect("a stream ends with one")
    }

    /// Reads on past the figures to the stream's end, or the server would see a cancellation.
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<TextChunk>, Error>> {
        while let Some(replies) = &mut self.replies {
            let reply = match self.first.take() {
                Some(first) => first,
                None => match Pin::new(replies).poll_next(cx) {
                    Poll::Ready(Some(reply)) => reply.map_err(|status| self.error(&status))?,
                    Poll::Ready(None) => Err(Error::new(ErrorKind::Unavailable, CUT_SHORT))?,
                    Poll::Pending => return self.progress.poll_deadline(cx).map(Err),
                },
            };
            match reply.response {
                Some(Response::Chunk(x)) => return Poll::Ready(Ok(Some(self.progress.add(x)))),
                Some(Response::Finished(finished)) => self.progress.complete(finished)?,
                // A later server may send other news.
                None => {}
            }
        }
        Poll::Ready(Ok(None))
    }

    fn error(&self, status: &Status) -> Error {
        match self.module.timeout {
            Some(limit) if has_timed_out(status, self.began, limit) => Error::timed_out(limit),
            _ => self.module.client.error(status),
        }
    }
}

impl Stream for Generation {
    type Item = Result<TextChunk, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Poll::Ready(match ready!(self.poll_chunk(cx)) {
            Ok(chunk) => chunk.map(Ok),
            Err(error) => {
                self.replies = None;
                match self.progress.outcome {
                    Some(_) => None,
                    None => self.progress.fail(error),
                }
            }
        })
    }
}
