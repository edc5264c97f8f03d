//! A language model whose every reply is scripted, for what a real one can't be made to do on cue.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pteron_proto::v1::conversation_request::Request as Asked;
use pteron_proto::v1::conversation_response::Response as Said;
use pteron_proto::v1::model_service_server::{ModelService, ModelServiceServer};
use pteron_proto::v1::text_service_server::{TextService, TextServiceServer};
use pteron_proto::v1::{self as pb, generate_response};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tonic::codegen::BoxStream;
use tonic::codegen::tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

/// A part of one answer. After its last, the answer finishes.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Say(&'static str),
    Pause(u64),
    /// Says this for as long as anyone listens.
    Babble(&'static str),
    /// Says nothing until the client stops it or goes away.
    Hang,
    /// Ends the stream with this status, even `Ok`.
    End(Code),
}

#[derive(Default)]
struct Log {
    /// The last is given again and again.
    answers: VecDeque<Vec<Step>>,
    asked: Vec<(pb::Prompt, pb::GenerateOptions)>,
    cancelled: usize,
}

pub(crate) struct Mock {
    pub(crate) url: String,
    service: Service,
    runtime: Option<Runtime>,
}

impl Mock {
    pub(crate) fn start(answers: &[&[Step]]) -> Self {
        let service = Service(Arc::new(Mutex::new(Log {
            answers: answers.iter().map(|steps| steps.to_vec()).collect(),
            ..Log::default()
        })));
        let (text, model) = (
            TextServiceServer::new(service.clone()),
            ModelServiceServer::new(service.clone()),
        );
        let routes = axum::Router::new()
            .route_service("/pteron.v1.TextService/{call}", text)
            .route_service("/pteron.v1.ModelService/{call}", model);

        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let runtime = Runtime::new().unwrap();
        runtime.spawn(async {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            let listener =
                axum::serve::ListenerExt::tap_io(listener, |x| x.set_nodelay(true).unwrap());
            axum::serve(listener, routes).await
        });
        Self {
            url,
            service,
            runtime: Some(runtime),
        }
    }

    pub(crate) fn asked(&self) -> Vec<(pb::Prompt, pb::GenerateOptions)> {
        self.service.0.lock().unwrap().asked.clone()
    }

    /// Each chat that it was sent, such as `user: hi, assistant: ho`.
    pub(crate) fn chats(&self) -> Vec<String> {
        let show = |(prompt, _): (pb::Prompt, _)| {
            let Some(pb::prompt::Prompt::Chat(chat)) = prompt.prompt else {
                panic!("not a chat");
            };
            let each = (chat.messages.iter()).map(|x| format!("{}: {}", x.role, x.content));
            each.collect::<Vec<_>>().join(", ")
        };
        self.asked().into_iter().map(show).collect()
    }

    #[track_caller]
    pub(crate) fn wait_until_cancelled(&self, answers: usize) {
        let began = Instant::now();
        while self.service.0.lock().unwrap().cancelled < answers {
            assert!(began.elapsed().as_secs() < 120, "the answer goes on");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

#[derive(Clone)]
struct Service(Arc<Mutex<Log>>);

type Replies<T> = mpsc::Sender<Result<T, Status>>;

fn version_1() -> Option<pb::ModelRef> {
    let (name, version) = ("m".into(), Some(1));
    Some(pb::ModelRef { name, version })
}

fn finished(reason: pb::FinishReason) -> pb::Finished {
    pb::Finished {
        reason: reason.into(),
        model: version_1(),
        context_tokens: 1,
        ..Default::default()
    }
}

impl Service {
    /// Says whether the answer is to finish. Otherwise the stream is over.
    async fn play<T>(
        &self,
        prompt: Option<pb::Prompt>,
        options: Option<pb::GenerateOptions>,
        replies: &Replies<T>,
        wrap: fn(pb::TextChunk) -> T,
    ) -> bool {
        let steps = {
            let mut log = self.0.lock().unwrap();
            log.asked
                .push((prompt.unwrap_or_default(), options.unwrap()));
            match log.answers.len() {
                1 => log.answers[0].clone(),
                _ => log.answers.pop_front().unwrap(),
            }
        };
        let say = |text: &str| {
            let (text, tokens, is_prompt) = (text.into(), vec![7], false);
            replies.send(Ok(wrap(pb::TextChunk {
                text,
                tokens,
                is_prompt,
            })))
        };
        for step in steps {
            match step {
                Step::Say(text) => drop(say(text).await),
                Step::Pause(millis) => tokio::time::sleep(Duration::from_millis(millis)).await,
                Step::Babble(text) => while say(text).await.is_ok() {},
                Step::Hang => replies.closed().await,
                Step::End(Code::Ok) => return false,
                Step::End(code) => {
                    let _ = replies
                        .send(Err(Status::new(code, "as\u{1b}[2J scripted")))
                        .await;
                    return false;
                }
            }
        }
        !replies.is_closed()
    }

    fn spawn<T: Send + 'static, F: Future + Send + 'static>(
        &self,
        serve: impl FnOnce(Self, Replies<T>) -> F,
    ) -> Result<Response<BoxStream<T>>, Status> {
        let (replies, stream) = mpsc::channel(1);
        let (log, work) = (self.0.clone(), serve(self.clone(), replies.clone()));
        tokio::spawn(async move {
            work.await;
            log.lock().unwrap().cancelled += usize::from(replies.is_closed());
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(stream))))
    }
}

#[tonic::async_trait]
impl TextService for Service {
    type GenerateStream = BoxStream<pb::GenerateResponse>;
    type RunConversationStream = BoxStream<pb::ConversationResponse>;

    async fn generate(
        &self,
        request: Request<pb::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>, Status> {
        use generate_response::Response::{Chunk, Finished};
        fn reply(response: generate_response::Response) -> pb::GenerateResponse {
            pb::GenerateResponse {
                response: Some(response),
            }
        }

        let request = request.into_inner();
        self.spawn(|this, replies| async move {
            let wrap = |chunk| reply(Chunk(chunk));
            if this
                .play(request.prompt, request.options, &replies, wrap)
                .await
            {
                let last = Finished(finished(pb::FinishReason::StopToken));
                let _ = replies.send(Ok(reply(last))).await;
            }
        })
    }

    async fn run_conversation(
        &self,
        request: Request<Streaming<pb::ConversationRequest>>,
    ) -> Result<Response<Self::RunConversationStream>, Status> {
        fn reply(response: Said) -> pb::ConversationResponse {
            pb::ConversationResponse {
                response: Some(response),
            }
        }

        let mut requests = request.into_inner();
        self.spawn(|this, replies| async move {
            loop {
                let last = match requests.message().await.ok()??.request? {
                    Asked::Open(_) => Said::Opened(pb::SessionOpened {
                        model: version_1(),
                        device: "cpu".into(),
                    }),
                    Asked::Generate(turn) => {
                        let wrap = |chunk| reply(Said::Chunk(chunk));
                        let reason = tokio::select! {
                            goes_on = this.play(turn.prompt, turn.options, &replies, wrap) => {
                                goes_on.then_some(pb::FinishReason::StopToken)?
                            }
                            Ok(Some(_)) = requests.message() => pb::FinishReason::Stopped,
                        };
                        Said::Finished(finished(reason))
                    }
                    Asked::Stop(_) => continue,
                    other => panic!("{other:?}"),
                };
                if replies.send(Ok(reply(last))).await.is_err() {
                    return Some(());
                }
            }
        })
    }
}

#[tonic::async_trait]
impl ModelService for Service {
    type RunSessionStream = BoxStream<pb::SessionResponse>;

    async fn describe_model(
        &self,
        request: Request<pb::DescribeModelRequest>,
    ) -> Result<Response<pb::DescribeModelResponse>, Status> {
        let text = pb::TextMeta {
            max_context_tokens: 100,
            vocabulary_size: 50,
            has_chat_template: request.into_inner().model.unwrap().name != "base",
            ..Default::default()
        };
        Ok(Response::new(pb::DescribeModelResponse {
            model: version_1(),
            text: Some(text),
            ..Default::default()
        }))
    }

    async fn execute(
        &self,
        _: Request<pb::ExecuteRequest>,
    ) -> Result<Response<pb::ExecuteResponse>, Status> {
        Err(Status::unimplemented("not scripted"))
    }

    async fn run_session(
        &self,
        _: Request<Streaming<pb::SessionRequest>>,
    ) -> Result<Response<Self::RunSessionStream>, Status> {
        Err(Status::unimplemented("not scripted"))
    }

    async fn describe_runtime(
        &self,
        _: Request<pb::DescribeRuntimeRequest>,
    ) -> Result<Response<pb::DescribeRuntimeResponse>, Status> {
        Err(Status::unimplemented("not scripted"))
    }
}
