//! A conversation as one bidirectional stream.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use pteron_pool::{Conversation, Error, Output, Result, TextOptions};
use pteron_proto::v1 as pb;
use pteron_proto::v1::conversation_request::Request as Asked;
use pteron_proto::v1::conversation_response::Response as Answer;
use tonic::{Status, Streaming};

use super::session::{ends_stream, receive};
use super::text::{read_options, read_prompt, write_chunk, write_finish};
use super::{model_ref, read_priority, read_timeout, target};
use crate::Shared;
use crate::access::Caller;
use crate::generation::{Observed, Outlet, stream_of};
use crate::status::{to_call_error, to_status};
use crate::telemetry::{Api, Parent};

type Reply = Result<pb::ConversationResponse, Status>;
type Received = Result<Option<pb::ConversationRequest>, Status>;

pub(super) fn serve(
    shared: Arc<Shared>,
    caller: Caller,
    parent: Parent,
    requests: Streaming<pb::ConversationRequest>,
) -> BoxStream<'static, Reply> {
    stream_of(|out| async move {
        let mut inbox = Inbox {
            requests,
            ahead: None,
        };
        let exchange = Exchange {
            shared,
            caller,
            parent,
            out,
        };
        if let Err(status) = exchange.run(&mut inbox).await {
            exchange.out.send(Err(status)).await;
        }
    })
}

struct Inbox {
    requests: Streaming<pb::ConversationRequest>,
    /// What came while a turn was looking out for a stop.
    ahead: Option<Received>,
}

impl Inbox {
    async fn next(&mut self, conversation: Option<&Conversation>) -> Received {
        match self.ahead.take() {
            Some(received) => received,
            None => {
                receive(
                    &mut self.requests,
                    conversation.map(|it| &**it),
                    out_of_order,
                )
                .await
            }
        }
    }

    /// Never ends if the next request is anything else.
    async fn until_stop(&mut self) {
        if self.ahead.is_none() {
            match self.requests.message().await {
                Ok(Some(pb::ConversationRequest {
                    request: Some(Asked::Stop(_)),
                })) => return,
                other => self.ahead = Some(other),
            }
        }
        std::future::pending().await
    }
}

struct Exchange {
    shared: Arc<Shared>,
    caller: Caller,
    parent: Parent,
    out: Outlet<Reply>,
}

impl Exchange {
    async fn run(&self, inbox: &mut Inbox) -> Result<(), Status> {
        let conversation = match inbox.next(None).await?.map(|first| first.request) {
            Some(Some(Asked::Open(open))) => self.open(open).await.map_err(to_status)?,
            Some(_) => return Err(to_status(out_of_order())),
            None => return Ok(()),
        };

        while let Some(request) = inbox.next(Some(&conversation)).await? {
            let answer = match request.request {
                Some(Asked::Generate(turn)) => {
                    let options = read_options(turn.options, read_timeout(turn.timeout_nanos));
                    self.turn(&conversation, turn.prompt, options, inbox).await
                }
                Some(Asked::Prefill(turn)) => {
                    let options = TextOptions {
                        max_new_tokens: Some(0),
                        priority: read_priority(turn.priority()),
                        timeout: read_timeout(turn.timeout_nanos),
                        ..TextOptions::default()
                    };
                    self.turn(&conversation, turn.prompt, options, inbox).await
                }
                Some(Asked::Reset(_)) => {
                    let reset = conversation.reset().await;
                    reset.map(|()| Answer::WasReset(pb::ContextWasReset {}))
                }
                Some(Asked::Stop(_)) => continue,
                Some(Asked::Open(_)) | None => return Err(to_status(out_of_order())),
            };
            match answer {
                Ok(answer) => self.send(answer).await,
                Err(error) if ends_stream(&error) => return Err(to_status(error)),
                Err(error) => self.send(Answer::Error(to_call_error(error))).await,
            }
        }
        Ok(())
    }

    async fn open(&self, open: pb::OpenSession) -> Result<Conversation> {
        let (model, placement) = (
            open.model.unwrap_or_default(),
            open.placement.unwrap_or_default(),
        );
        let conversation = self
            .caller
            .open_conversation(target(&model, &placement))
            .await?;
        let opened = pb::SessionOpened {
            model: model_ref(model.name, conversation.version()),
            device: conversation.device().into(),
        };
        self.send(Answer::Opened(opened)).await;
        Ok(conversation)
    }

    /// Sends a turn's chunks, and gives what ends it.
    async fn turn(
        &self,
        conversation: &Conversation,
        prompt: Option<pb::Prompt>,
        options: TextOptions,
        inbox: &mut Inbox,
    ) -> Result<Answer> {
        let telemetry = &self.shared.telemetry;
        let mut observation = telemetry.observe(Api::Native, conversation.model(), &self.parent);
        let run = async {
            let start = self
                .caller
                .generate_in(conversation, read_prompt(prompt)?, options);
            let mut observed = Observed::new(start.await?, &mut observation);
            loop {
                let output = tokio::select! {
                    biased;
                    () = inbox.until_stop() => None,
                    output = observed.next() => Some(output?),
                };
                match output {
                    None => observed.generation.stop(),
                    Some(Output::Chunk(chunk)) => {
                        self.send(Answer::Chunk(write_chunk(chunk))).await
                    }
                    Some(Output::Finish(finish)) => {
                        return Ok(write_finish(finish, &observed.generation));
                    }
                }
            }
        };
        let finished = run.await;
        observation.end(finished).map(Answer::Finished)
    }

    async fn send(&self, answer: Answer) {
        let response = Some(answer);
        self.out
            .send(Ok(pb::ConversationResponse { response }))
            .await;
    }
}

fn out_of_order() -> Error {
    Error::invalid("a conversation's stream must begin with `open`, and have only one")
}
