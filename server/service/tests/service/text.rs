//! TextService, on the fake language model.

use std::time::Duration;

use futures_util::stream::poll_fn;
use pteron_proto::v1::conversation_request::Request as Asked;
use pteron_proto::v1::conversation_response::Response as Answer;
use pteron_proto::v1::text_service_client::TextServiceClient;
use pteron_proto::v1::{self as pb, generate_response, model_service_client::ModelServiceClient};
use tokio::sync::mpsc;
use tonic::{Code, Status, Streaming};

use super::fake::Probe;
use super::fake::text::{CONFIG, TOKENIZER, letters};
use super::*;

pub(crate) const NO_CACHE: &str = r#"pteron_device_memory_used_bytes{device="cpu",kind="state"} 0"#;
/// The text "A".
pub(crate) const A: [u32; 1] = [35];

/// The text model `m`, whose context is 20,000 unless `settings` say otherwise.
pub(crate) async fn serve(settings: &str, flags: &[(&'static str, &str)]) -> (Running, Arc<Probe>) {
    let probe = Probe::new();
    let program = format!(
        "fake context=20000 cache_each=1 probe={} {settings}",
        probe.id
    );
    let files = [
        ("model.pte", &*program),
        ("tokenizer.json", TOKENIZER),
        ("tokenizer_config.json", CONFIG),
    ];
    (Running::start(&files, flags).await, probe)
}

/// For a client that has left while a step was held: it takes the server a moment to hear of it.
pub(crate) async fn assert_cancelled(server: &Running, probe: &Probe, api: &str) {
    let cancelled =
        format!(r#"pteron_requests_total{{model="m",version="1",api="{api}",code="CANCELLED"}} 1"#);
    server.until_metric(&cancelled).await;
    let steps = probe.steps.seen().len();
    probe.steps.release();
    server.until_metric(NO_CACHE).await;
    assert_eq!(probe.steps.seen().len(), steps + 1);
}

fn model() -> Option<pb::ModelRef> {
    let name = "m".into();
    Some(pb::ModelRef {
        name,
        version: None,
    })
}

fn prompt(text: &str) -> Option<pb::Prompt> {
    Some(pb::Prompt {
        prompt: Some(pb::prompt::Prompt::Text(text.into())),
        ..Default::default()
    })
}

fn up_to(count: u32) -> Option<pb::GenerateOptions> {
    Some(pb::GenerateOptions {
        max_new_tokens: Some(count),
        ..Default::default()
    })
}

fn request(text: &str, count: u32) -> pb::GenerateRequest {
    pb::GenerateRequest {
        model: model(),
        prompt: prompt(text),
        options: up_to(count),
        placement: None,
    }
}

async fn begin(
    channel: &Channel,
    request: impl tonic::IntoRequest<pb::GenerateRequest>,
) -> Streaming<pb::GenerateResponse> {
    let replies = TextServiceClient::new(channel.clone())
        .generate(request)
        .await;
    replies.unwrap().into_inner()
}

async fn read(
    mut replies: Streaming<pb::GenerateResponse>,
) -> (Vec<pb::TextChunk>, Result<pb::Finished, Status>) {
    let mut chunks = Vec::new();
    loop {
        match replies
            .message()
            .await
            .map(|reply| reply.unwrap().response.unwrap())
        {
            Ok(generate_response::Response::Chunk(chunk)) => chunks.push(chunk),
            Ok(generate_response::Response::Finished(finished)) => {
                assert_eq!(replies.message().await.unwrap(), None);
                return (chunks, Ok(finished));
            }
            Err(status) => return (chunks, Err(status)),
        }
    }
}

fn joined(chunks: &[pb::TextChunk]) -> String {
    chunks.iter().map(|chunk| &*chunk.text).collect()
}

struct Talk(
    mpsc::UnboundedSender<Asked>,
    Streaming<pb::ConversationResponse>,
);

impl Talk {
    async fn connect(server: &Running) -> Self {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let requests = poll_fn(move |context| {
            let asked = receiver.poll_recv(context);
            asked.map(|request| request.map(|it| pb::ConversationRequest { request: Some(it) }))
        });
        let mut client = TextServiceClient::new(server.channel.clone());
        Self(
            sender,
            client
                .run_conversation(requests)
                .await
                .unwrap()
                .into_inner(),
        )
    }

    async fn open(server: &Running) -> Self {
        let mut talk = Self::connect(server).await;
        talk.send(Asked::Open(pb::OpenSession {
            model: model(),
            placement: None,
        }));
        assert!(matches!(talk.next().await, Ok(Answer::Opened(_))));
        talk
    }

    fn send(&self, asked: Asked) {
        self.0.send(asked).unwrap();
    }

    fn generate(&self, prompt: Option<pb::Prompt>, count: u32, timeout_nanos: u64) {
        let options = up_to(count);
        self.send(Asked::Generate(pb::GenerateTurn {
            prompt,
            options,
            timeout_nanos,
        }));
    }

    async fn next(&mut self) -> Result<Answer, Status> {
        Ok(self.1.message().await?.unwrap().response.unwrap())
    }

    /// A turn's text, and how it ended.
    async fn turn(&mut self) -> (String, Result<pb::Finished, pb::ErrorReason>) {
        let mut text = String::new();
        loop {
            match self.next().await.unwrap() {
                Answer::Chunk(chunk) => text += &chunk.text,
                Answer::Finished(finished) => return (text, Ok(finished)),
                Answer::Error(error) => return (text, Err(error.detail.unwrap().reason())),
                other => panic!("{other:?}"),
            }
        }
    }
}

#[tokio::test]
async fn a_generation_is_an_echo_a_chunk_for_each_token_and_its_figures() {
    let (server, _) = serve("", &[]).await;
    let mut asked = request("A", 3);
    asked.prompt.as_mut().unwrap().bos_count = Some(1);
    asked.options.as_mut().unwrap().echo = true;
    let (chunks, finished) = read(begin(&server.channel, asked).await).await;

    let shapes: Vec<_> = chunks
        .iter()
        .map(|chunk| (chunk.is_prompt, chunk.tokens.len()))
        .collect();
    assert_eq!(shapes, [(true, 2), (false, 1), (false, 1), (false, 1)]);
    assert_eq!(joined(&chunks), format!("A{}", letters(&[1, 35], 3)));
    let finished = finished.unwrap();
    assert_eq!(
        (finished.reason(), &*finished.device),
        (pb::FinishReason::TokenLimit, "cpu")
    );
    assert_eq!(
        (
            finished.prompt_tokens,
            finished.generated_tokens,
            finished.context_tokens
        ),
        (2, 3, 5)
    );
    assert!(finished.queue_nanos > 0 && finished.prefill_nanos > 0 && finished.decode_nanos > 0);

    for line in [
        r#"pteron_requests_total{model="m",version="1",api="native",code="OK"} 1"#,
        r#"pteron_time_to_first_token_seconds_count{model="m",version="1"} 1"#,
        r#"pteron_prompt_tokens_total{model="m",version="1"} 2"#,
        r#"pteron_generated_tokens_total{model="m",version="1"} 3"#,
        r#"pteron_generations_running{model="m",version="1"} 0"#,
    ] {
        server.until_metric(line).await;
    }
}

#[tokio::test]
async fn a_text_model_is_described_with_its_limits() {
    let (server, _) = serve("", &[]).await;
    let mut client = ModelServiceClient::new(server.channel.clone());
    let described = client.describe_model(pb::DescribeModelRequest { model: model() });
    let expected = pb::TextMeta {
        max_context_tokens: 20_000,
        vocabulary_size: 320,
        bos_token: Some(1),
        stop_tokens: vec![2],
        has_chat_template: true,
    };
    assert_eq!(described.await.unwrap().into_inner().text, Some(expected));
}

#[tokio::test]
async fn a_seed_fixes_the_answer_and_without_one_each_is_new() {
    let (server, _) = serve("", &[]).await;
    let answer = async |seed| {
        let mut asked = request("A", 20);
        let options = asked.options.as_mut().unwrap();
        (options.temperature, options.seed) = (Some(1.0), seed);
        joined(&read(begin(&server.channel, asked).await).await.0)
    };
    assert_eq!(answer(Some(7)).await, answer(Some(7)).await);
    assert_ne!(answer(Some(7)).await, answer(Some(8)).await);
    assert_ne!(answer(None).await, answer(None).await);
}

#[tokio::test]
async fn a_failure_comes_after_the_chunks_that_were_made_before_it() {
    let (server, probe) = serve("", &[]).await;
    probe.steps.hold();
    let replies = begin(&server.channel, request("A", 9)).await;
    probe.steps.run(3).await;
    probe.steps.panic_next();
    probe.steps.release();
    let (chunks, finished) = read(replies).await;
    assert_eq!(
        (joined(&chunks), finished.unwrap_err().code()),
        (letters(&A, 3), Code::Internal)
    );
}

#[tokio::test]
async fn a_client_that_cancels_frees_its_cache_within_a_step() {
    let (server, probe) = serve("", &[]).await;
    probe.steps.hold();
    let replies = begin(&server.channel, request("A", 900)).await;
    probe.steps.run(3).await;
    drop(replies);
    assert_cancelled(&server, &probe, "native").await;
}

#[tokio::test]
async fn a_conversation_whose_client_leaves_in_a_turn_is_freed_within_a_step() {
    let (server, probe) = serve("", &[]).await;
    let talk = Talk::open(&server).await;
    probe.steps.hold();
    talk.generate(prompt("A"), 900, 0);
    probe.steps.run(3).await;
    drop(talk);
    assert_cancelled(&server, &probe, "native").await;
    server.until_metric("pteron_sessions_open 0").await;
}

#[tokio::test]
async fn the_calls_deadline_ends_a_generation() {
    let (server, probe) = serve("", &[]).await;
    probe.steps.hold();
    let mut asked = tonic::Request::new(request("A", 900));
    asked.set_timeout(Duration::from_secs(5));
    let replies = begin(&server.channel, asked).await;
    probe.steps.run(3).await;

    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(6)).await;
    tokio::time::resume();
    assert_eq!(
        read(replies).await.1.unwrap_err().code(),
        Code::DeadlineExceeded
    );
    probe.steps.release();
    server.until_metric(NO_CACHE).await;
}

#[tokio::test]
async fn a_slow_reader_stalls_only_itself() {
    let (server, _) = serve("", &[]).await;
    let narrow = Channel::from_shared(server.url.clone())
        .unwrap()
        .initial_stream_window_size(64);
    let narrow = narrow.connect().await.unwrap();
    let mut asked = request(&"A ".repeat(100), 2000);
    asked.options.as_mut().unwrap().echo = true;
    let slow = begin(&narrow, asked).await;
    server
        .until_metric(r#"pteron_prompt_tokens_total{model="m",version="1"} 200"#)
        .await;

    let (chunks, _) = read(begin(&server.channel, request("A", 2001)).await).await;
    assert_eq!(joined(&chunks), letters(&A, 2001));
    server.until_metric(NO_CACHE).await;
    server
        .until_metric(r#"pteron_requests_total{model="m",version="1",api="native",code="OK"} 1"#)
        .await;
    assert_eq!(read(slow).await.1.unwrap().generated_tokens, 2000);
}

#[tokio::test]
async fn a_shutdown_lets_a_generation_finish() {
    let (mut server, probe) = serve("", &[]).await;
    probe.steps.hold();
    let replies = begin(&server.channel, request("A", 30)).await;
    probe.steps.run(3).await;

    server.stop.take().unwrap().send(()).unwrap();
    while tokio::net::TcpStream::connect(server.http).await.is_ok() {}
    probe.steps.release();
    let (chunks, finished) = read(replies).await;
    assert_eq!((joined(&chunks), finished.is_ok()), (letters(&A, 30), true));
    server.task.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_conversations_requests_are_served_in_order() {
    let (server, _) = serve("context=100", &[]).await;
    let mut talk = Talk::open(&server).await;
    talk.send(Asked::Stop(pb::StopTurn {}));
    talk.send(Asked::Prefill(pb::PrefillTurn {
        prompt: prompt("A"),
        ..Default::default()
    }));
    talk.generate(None, 2, 0);
    talk.generate(prompt(&"A".repeat(97)), 2, 0);
    talk.generate(None, 3, 0);
    talk.send(Asked::Reset(pb::ResetContext {}));
    talk.generate(prompt("A"), 1, 0);

    let answer = letters(&A, 5);
    assert_eq!(talk.turn().await.1.unwrap().context_tokens, 1);
    assert_eq!(talk.turn().await.0, answer[..2]);
    assert_eq!(talk.turn().await.1, Err(pb::ErrorReason::PromptTooLong));
    assert_eq!(talk.turn().await.0, answer[2..]);
    assert!(matches!(talk.next().await, Ok(Answer::WasReset(_))));
    assert_eq!(talk.turn().await.0, answer[..1]);

    drop(talk.0);
    assert_eq!(talk.1.message().await.unwrap(), None);
}

#[tokio::test]
async fn a_stop_keeps_what_was_sent_and_a_timeout_keeps_nothing() {
    let (server, probe) = serve("", &[]).await;
    let mut talk = Talk::open(&server).await;
    probe.steps.hold();
    talk.generate(prompt("A"), 900, 0);
    probe.steps.run(1).await;
    assert!(matches!(talk.next().await, Ok(Answer::Chunk(_))));
    talk.send(Asked::Stop(pb::StopTurn {}));
    let finished = talk.turn().await.1.unwrap();
    assert_eq!(
        (finished.reason(), finished.context_tokens),
        (pb::FinishReason::Stopped, 2)
    );

    talk.generate(prompt("lost"), 900, 1_000_000);
    assert_eq!(talk.turn().await.1, Err(pb::ErrorReason::DeadlineExceeded));
    probe.steps.release();
    talk.generate(None, 5, 0);
    assert_eq!(talk.turn().await.0, letters(&A, 6)[1..]);
}

#[tokio::test]
async fn a_conversation_must_be_opened_first_and_once() {
    let (server, _) = serve("", &[]).await;
    let (mut unopened, mut twice) = (Talk::connect(&server).await, Talk::open(&server).await);
    unopened.generate(prompt("A"), 1, 0);
    twice.send(Asked::Open(pb::OpenSession::default()));
    for talk in [&mut unopened, &mut twice] {
        assert_eq!(talk.next().await.unwrap_err().code(), Code::InvalidArgument);
    }
}
