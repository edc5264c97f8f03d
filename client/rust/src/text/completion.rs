//! What a language model answers.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pteron_proto::v1 as pb;
use tokio::time::{Sleep, sleep};

use crate::Error;
use crate::meta::unless_empty;

/// The next piece of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TextChunk {
    /// Whole characters. It lags behind `tokens`, and so may be empty, while a character is
    /// incomplete or a stop string may be beginning.
    pub text: String,
    /// The ids of the tokens that were chosen since the last chunk.
    pub tokens: Vec<u32>,
}

/// A whole answer, and what it took.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The text of all its chunks.
    pub text: String,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The one that was met, with [`FinishReason::StopString`].
    pub stop_string: Option<String>,
    /// The version of the model that answered.
    pub version: u64,
    /// Where it ran.
    pub device: String,
    /// The tokens that the prompt added to the context.
    pub prompt_tokens: u32,
    /// A stop token counts as one.
    pub generated_tokens: u32,
    /// All that the context held at the end.
    pub context_tokens: u32,
    /// How long it waited on the server, including any load.
    pub queue_time: Duration,
    /// From then until the first token was chosen.
    pub prefill_time: Duration,
    /// From then until the last token was chosen.
    pub decode_time: Duration,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model chose one of its stop tokens.
    StopToken,
    /// The text reached a [stop string](crate::GenerateOptions::with_stop_string).
    StopString,
    /// It has as many tokens as [were asked for](crate::GenerateOptions::with_max_new_tokens).
    TokenLimit,
    /// The model's context holds no more.
    ContextFull,
    /// The caller [stopped](crate::Turn::stop) it.
    Stopped,
    /// Anything else. A later release may give it a reason of its own, so match it with `_`.
    #[non_exhaustive]
    Other,
}

/// An answer so far.
#[derive(Debug)]
pub(super) struct Progress {
    text: String,
    /// With the time that it stands for.
    deadline: Option<(Pin<Box<Sleep>>, Duration)>,
    pub(super) outcome: Option<Result<Completion, Error>>,
}

impl Progress {
    /// The time limit counts from now.
    pub(super) fn new(limit: Option<Duration>) -> Self {
        Self {
            text: String::new(),
            deadline: limit.map(|limit| (Box::pin(sleep(limit)), limit)),
            outcome: None,
        }
    }

    pub(super) fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        match &mut self.deadline {
            Some((sleep, limit)) => sleep.as_mut().poll(cx).map(|()| Error::timed_out(*limit)),
            None => Poll::Pending,
        }
    }

    pub(super) fn add(&mut self, chunk: pb::TextChunk) -> TextChunk {
        self.text.push_str(&chunk.text);
        TextChunk {
            text: chunk.text,
            tokens: chunk.tokens,
        }
    }

    pub(super) fn complete(&mut self, finished: pb::Finished) -> Result<(), Error> {
        let finish_reason = match finished.reason() {
            pb::FinishReason::StopToken => FinishReason::StopToken,
            pb::FinishReason::StopString => FinishReason::StopString,
            pb::FinishReason::TokenLimit => FinishReason::TokenLimit,
            pb::FinishReason::ContextFull => FinishReason::ContextFull,
            pb::FinishReason::Stopped => FinishReason::Stopped,
            pb::FinishReason::Unspecified => FinishReason::Other,
        };
        let version = finished.model.and_then(|model| model.version);
        self.outcome = Some(Ok(Completion {
            text: std::mem::take(&mut self.text),
            finish_reason,
            stop_string: unless_empty(finished.stop_string),
            version: version.ok_or_else(Error::unreadable_reply)?,
            device: finished.device,
            prompt_tokens: finished.prompt_tokens,
            generated_tokens: finished.generated_tokens,
            context_tokens: finished.context_tokens,
            queue_time: Duration::from_nanos(finished.queue_nanos),
            prefill_time: Duration::from_nanos(finished.prefill_nanos),
            decode_time: Duration::from_nanos(finished.decode_nanos),
        }));
        Ok(())
    }

    /// Gives the stream's last item.
    pub(super) fn fail(&mut self, error: Error) -> Option<Result<TextChunk, Error>> {
        self.outcome = Some(Err(error.clone()));
        Some(Err(error))
    }
}
