//! Generation, as `pteron.v1.TextService`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use pteron_pool::{
    Chunk, Error, Finish, FinishReason, Generation, Message, Output, Prompt, Result, Sampling,
    TextDescription, TextOptions,
};
use pteron_proto::v1::generate_response::Response as Answer;
use pteron_proto::v1::{self as pb, text_service_server::TextService};
use tonic::{Request, Response, Status, Streaming};

use super::{conversation, model_ref, read_priority, target};
use crate::Shared;
use crate::access::Caller;
use crate::generation::{Observed, stream_of};
use crate::status::to_status;
use crate::telemetry::Api;
use crate::wire::grpc_timeout;

pub(crate) struct Text(pub(crate) Arc<Shared>);

#[tonic::async_trait]
impl TextService for Text {
    type GenerateStream = BoxStream<'static, Result<pb::GenerateResponse, Status>>;
    type RunConversationStream = BoxStream<'static, Result<pb::ConversationResponse, Status>>;

    async fn generate(
        &self,
        request: Request<pb::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>, Status> {
        let (shared, caller) = (self.0.clone(), Caller::of(request.extensions())?);
        let timeout = grpc_timeout(request.metadata());
        let parent = shared.telemetry.parent(request.metadata().as_ref());
        let request = request.into_inner();
        let (model, placement) = (
            request.model.unwrap_or_default(),
            request.placement.unwrap_or_default(),
        );

        Ok(Response::new(stream_of(|out| async move {
            let reply = |answer| pb::GenerateResponse {
                response: Some(answer),
            };
            let mut observation = shared.telemetry.observe(Api::Native, &model.name, &parent);
            let run = async {
                let (prompt, options) = (
                    read_prompt(request.prompt)?,
                    read_options(request.options, timeout),
                );
                let generation = caller
                    .generate(target(&model, &placement), prompt, options)
                    .await?;
                let mut observed = Observed::new(generation, &mut observation);
                loop {
                    match observed.next().await? {
                        Output::Chunk(chunk) => {
                            out.send(Ok(reply(Answer::Chunk(write_chunk(chunk))))).await
                        }
                        Output::Finish(finish) => {
                            return Ok(write_finish(finish, &observed.generation));
                        }
                    }
                }
            };
            let finished = run.await;
            let last = observation.end(finished).map(Answer::Finished);
            out.send(last.map(reply).map_err(to_status)).await;
        })))
    }

    async fn run_conversation(
        &self,
        request: Request<Streaming<pb::ConversationRequest>>,
    ) -> Result<Response<Self::RunConversationStream>, Status> {
        Ok(Response::new(conversation::serve(
            self.0.clone(),
            Caller::of(request.extensions())?,
            self.0.telemetry.parent(request.metadata().as_ref()),
            request.into_inner(),
        )))
    }
}

pub(super) fn read_prompt(prompt: Option<pb::Prompt>) -> Result<Prompt> {
    use pb::prompt::Prompt as Given;

    let pb::Prompt {
        prompt,
        bos_count,
        eos_count,
    } = prompt.unwrap_or_default();
    let message = |pb::ChatMessage { role, content }| Message { role, content };
    Ok(match prompt {
        Some(Given::Text(text)) => Prompt::Text {
            text,
            starts: bos_count.map(|count| count as usize),
            stops: eos_count as usize,
        },
        _ if bos_count.unwrap_or(0) > 0 || eos_count > 0 => {
            return Err(Error::invalid(
                "bos_count and eos_count are for a prompt of text",
            ));
        }
        Some(Given::Tokens(tokens)) => Prompt::Tokens(tokens.ids),
        Some(Given::Chat(chat)) => Prompt::Chat(chat.messages.into_iter().map(message).collect()),
        None => Prompt::None,
    })
}

pub(super) fn read_options(
    options: Option<pb::GenerateOptions>,
    timeout: Option<Duration>,
) -> TextOptions {
    let options = options.unwrap_or_default();
    TextOptions {
        max_new_tokens: options.max_new_tokens.map(|count| count as usize),
        max_context_tokens: options.max_context_tokens.map(|count| count as usize),
        sampling: Sampling {
            temperature: options.temperature.unwrap_or(0.0),
            top_k: options.top_k,
            top_p: options.top_p.unwrap_or(1.0),
            seed: options.seed.unwrap_or_else(|| fastrand::u64(..)),
        },
        ignore_stop_tokens: options.ignore_stop_tokens,
        echo: options.echo,
        priority: read_priority(options.priority()),
        stop: options.stop_strings,
        timeout,
        ..TextOptions::default()
    }
}

pub(super) fn write_chunk(
    Chunk {
        text,
        tokens,
        is_prompt,
    }: Chunk,
) -> pb::TextChunk {
    pb::TextChunk {
        text,
        tokens,
        is_prompt,
    }
}

pub(super) fn write_finish(finish: Finish, generation: &Generation) -> pb::Finished {
    let (reason, stop_string) = match finish.reason {
        FinishReason::StopToken => (pb::FinishReason::StopToken, None),
        FinishReason::StopString(stop) => (pb::FinishReason::StopString, Some(stop)),
        FinishReason::TokenLimit => (pb::FinishReason::TokenLimit, None),
        FinishReason::ContextFull => (pb::FinishReason::ContextFull, None),
        FinishReason::Stopped => (pb::FinishReason::Stopped, None),
    };
    pb::Finished {
        reason: reason.into(),
        stop_string: stop_string.unwrap_or_default(),
        model: model_ref(generation.model().into(), generation.version()),
        device: generation.device().into(),
        prompt_tokens: finish.prompt_tokens as u32,
        generated_tokens: finish.generated_tokens as u32,
        context_tokens: finish.context_tokens as u32,
        queue_nanos: finish.queue.as_nanos() as u64,
        prefill_nanos: finish.prefill.as_nanos() as u64,
        decode_nanos: finish.decode.as_nanos() as u64,
    }
}

pub(super) fn write_meta(text: &TextDescription) -> pb::TextMeta {
    let vocabulary = &text.vocabulary;
    pb::TextMeta {
        max_context_tokens: vocabulary.context as u32,
        vocabulary_size: vocabulary.size as u32,
        bos_token: vocabulary.start_token,
        stop_tokens: vocabulary.stop_tokens.clone(),
        has_chat_template: text.has_chat_template,
    }
}
