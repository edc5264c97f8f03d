use std::future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pteron_proto::v1 as pb;
use pteron_proto::v1::conversation_request::Request;
use pteron_proto::v1::conversation_response::Response;
use tokio_stream::Stream;

use super::completion::Progress;
use crate::duplex::{Duplex, opening, patience, timeout_nanos};
use crate::{Completion, Error, GenerateOptions, Module, Prompt, TextChunk};

type Wire = Duplex<pb::ConversationRequest, pb::ConversationResponse>;

/// A session with a language model, whose context carries over from turn to turn. See
/// [`Module::conversation`].
///
/// Send each turn only what is new: the server keeps the earlier prompts and the model's answers.
/// Chat messages can't share a context with text or tokens.
///
/// As a [`Session`](crate::Session) does, it stays on one version and one device, ends when it is
/// dropped, and never retries. After an error of kind
/// [`SessionLost`](crate::ErrorKind::SessionLost), every later call fails in the same way. Any other
/// error leaves the context as it was before the call.
///
/// ```no_run
/// # use pteron_client::{ChatMessage, Error, GenerateOptions, Module};
/// # async fn chat(llama: Module) -> Result<(), Error> {
/// let (mut conversation, options) = (llama.conversation().await?, GenerateOptions::new());
/// for question in ["Who wrote Emma?", "When?"] {
///     let turn = conversation.generate(ChatMessage::user(question), &options).await?;
///     println!("{}", turn.finish().await?.text);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Conversation {
    module: Module,
    /// The stream, or why there is none. A turn takes it for as long as it lasts.
    stream: Result<Wire, Error>,
    version: u64,
    device: String,
    context_tokens: u32,
}

impl Conversation {
    pub(crate) async fn open(module: &Module) -> Result<Self, Error> {
        let start = |request| async { module.client.text_stub().run_conversation(request).await };
        let open = message(Request::Open(opening(module)));
        let (stream, first): (Wire, _) = Duplex::open(module, open, start).await?;
        let Some(Response::Opened(opened)) = first.response else {
            return Err(Error::unreadable_reply());
        };
        let version = opened.model.and_then(|model| model.version);
        Ok(Self {
            module: module.clone(),
            stream: Ok(stream),
            version: version.ok_or_else(Error::unreadable_reply)?,
            device: opened.device,
            context_tokens: 0,
        })
    }

    /// The version of the model that answers.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Where it runs.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// How many tokens the context holds.
    pub fn context_tokens(&self) -> u32 {
        self.context_tokens
    }

    /// Adds a prompt to the context, and then what the model generates.
    ///
    /// So that the turn can be stopped while its prompt is read, this does not wait for an answer.
    /// A refusal comes as the turn's first item.
    pub async fn generate(
        &mut self,
        prompt: impl Into<Prompt>,
        options: &GenerateOptions,
    ) -> Result<Turn<'_>, Error> {
        self.answer(Some(prompt.into()), options)
    }

    /// As [`generate`](Self::generate), with no prompt: the model goes on from a prefill, or from an
    /// answer that was cut short.
    pub async fn resume(&mut self, options: &GenerateOptions) -> Result<Turn<'_>, Error> {
        self.answer(None, options)
    }

    /// Adds a prompt to the context and has the model read it now, so that the next turn starts
    /// sooner. Dropping the future ends the conversation.
    pub async fn prefill(&mut self, prompt: impl Into<Prompt>) -> Result<(), Error> {
        let turn = self.begin(Request::Prefill(pb::PrefillTurn {
            prompt: Some(prompt.into().into_wire()),
            timeout_nanos: timeout_nanos(self.module.timeout),
            priority: self.module.options.priority,
        }))?;
        turn.finish().await.map(drop)
    }

    /// Empties the context. Dropping the future ends the conversation.
    pub async fn reset(&mut self) -> Result<(), Error> {
        let mut stream = self.take_stream()?;
        let request = message(Request::Reset(pb::ResetContext {}));
        let reply = stream.exchange(request, self.module.timeout).await;
        match reply.map(|reply| reply.response) {
            Ok(Some(Response::WasReset(_))) => {
                (self.stream, self.context_tokens) = (Ok(stream), 0);
                Ok(())
            }
            Ok(_) => Err(self.lose(Error::unreadable_reply())),
            Err(error) => Err(self.lose(error)),
        }
    }

    /// Ends the conversation, and waits a few seconds at most until the server has let go of it.
    pub async fn close(self) {
        if let Ok(stream) = self.stream {
            stream.close().await;
        }
    }

    fn answer(
        &mut self,
        prompt: Option<Prompt>,
        options: &GenerateOptions,
    ) -> Result<Turn<'_>, Error> {
        self.begin(Request::Generate(pb::GenerateTurn {
            prompt: prompt.map(Prompt::into_wire),
            options: Some(options.to_wire(&self.module)),
            timeout_nanos: timeout_nanos(self.module.timeout),
        }))
    }

    fn begin(&mut self, request: Request) -> Result<Turn<'_>, Error> {
        let request = message(request);
        self.module.client.check_size(&request)?;
        let stream = self.take_stream()?;
        stream.send(request);
        Ok(Turn {
            progress: Progress::new(patience(self.module.timeout)),
            conversation: self,
            stream: Some(stream),
            is_stopping: false,
        })
    }

    /// Unless the stream is put back, the conversation is over.
    fn take_stream(&mut self) -> Result<Wire, Error> {
        if let Err(lost) = &self.stream {
            return Err(lost.clone());
        }
        let abandoned = Error::session_lost("a turn was dropped before its end");
        std::mem::replace(&mut self.stream, Err(abandoned))
    }

    fn lose(&mut self, why: Error) -> Error {
        let lost = why.into_loss();
        self.stream = Err(lost.clone());
        lost
    }
}

fn message(request: Request) -> pb::ConversationRequest {
    let request = Some(request);
    pb::ConversationRequest { request }
}

/// One answer of a [`Conversation`] as it is generated: a [`Stream`] of its chunks, of which an
/// error is the last.
///
/// Dropping it before its end cancels the work and **ends the conversation**, since the context
/// would hold text that nobody saw. To cut an answer short and go on, [`stop`](Self::stop) it and
/// read the rest.
#[derive(Debug)]
#[must_use = "dropping it ends the conversation"]
pub struct Turn<'a> {
    conversation: &'a mut Conversation,
    stream: Option<Wire>,
    progress: Progress,
    is_stopping: bool,
}

impl Turn<'_> {
    /// The next chunk, or None after the last. Dropping this future loses nothing.
    pub async fn next(&mut self) -> Option<Result<TextChunk, Error>> {
        future::poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// Asks the server to end the answer. The chunks that are on their way still come, and the
    /// context keeps them.
    pub fn stop(&mut self) {
        if let Some(stream) = self.stream.as_ref().filter(|_| !self.is_stopping) {
            stream.send(message(Request::Stop(pb::StopTurn {})));
        }
        self.is_stopping = true;
    }

    /// Waits for the rest, and gives the whole text with its figures.
    pub async fn finish(mut self) -> Result<Completion, Error> {
        while self.next().await.is_some() {}
        self.progress.outcome.expect("a stream ends with one")
    }

    /// The outer error loses the conversation.
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Item>, Error>> {
        while let Some(stream) = &mut self.stream {
            let Poll::Ready(reply) = stream.poll_reply(cx) else {
                return self.progress.poll_deadline(cx).map(Err);
            };
            let last = match reply?.response {
                Some(Response::Chunk(x)) => return Poll::Ready(Ok(Some(Ok(self.progress.add(x))))),
                Some(Response::Finished(finished)) => {
                    self.conversation.context_tokens = finished.context_tokens;
                    self.progress.complete(finished)?;
                    None
                }
                Some(Response::Error(error)) => self.progress.fail(Error::from_call(error)),
                Some(_) => Err(Error::unreadable_reply())?,
                // A later server may send other news.
                None => continue,
            };
            if let Some(stream) = self.stream.take() {
                self.conversation.stream = Ok(stream);
            }
            return Poll::Ready(Ok(last));
        }
        Poll::Ready(Ok(None))
    }
}

type Item = Result<TextChunk, Error>;

impl Stream for Turn<'_> {
    type Item = Result<TextChunk, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        Poll::Ready(ready!(self.poll_item(cx)).unwrap_or_else(|error| {
            self.stream = None;
            let lost = self.conversation.lose(error);
            self.progress.fail(lost)
        }))
    }
}
