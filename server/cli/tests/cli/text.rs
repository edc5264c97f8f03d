//! Generation through the server, against what Transformers chose for the small Llama.

use pteron_proto::v1::generate_response::Response;
use pteron_proto::v1::text_service_client::TextServiceClient;
use pteron_proto::v1::{self as pb, prompt::Prompt};
use serde_json::Value;
use tonic::transport::Channel;

use crate::client_text::{Greedy, greedy, text_server};
use crate::fixture::in_project;
use crate::process::{Server, assert_has, pteron};

fn prompt(case: &Greedy) -> Prompt {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let message = |message: &Value| pb::ChatMessage {
        role: text(&message["role"]),
        content: text(&message["content"]),
    };
    match &case.messages {
        Some(messages) => Prompt::Chat(pb::Chat {
            messages: messages.iter().map(message).collect(),
        }),
        None => Prompt::Text(case.prompt.clone()),
    }
}

fn exactly(count: u32) -> pb::GenerateOptions {
    pb::GenerateOptions {
        max_new_tokens: Some(count),
        ignore_stop_tokens: true,
        ..Default::default()
    }
}

#[derive(Debug, PartialEq)]
struct Answer {
    tokens: Vec<u32>,
    text: String,
    reason: pb::FinishReason,
}

async fn generate(
    url: String,
    model: &str,
    prompt: Prompt,
    options: pb::GenerateOptions,
) -> Answer {
    let request = pb::GenerateRequest {
        model: Some(pb::ModelRef {
            name: model.into(),
            version: None,
        }),
        prompt: Some(pb::Prompt {
            prompt: Some(prompt),
            ..Default::default()
        }),
        options: Some(options),
        placement: None,
    };
    let channel = Channel::from_shared(url).unwrap().connect().await.unwrap();
    let replies = TextServiceClient::new(channel).generate(request).await;
    let (mut replies, mut tokens, mut text) =
        (replies.unwrap().into_inner(), Vec::new(), String::new());
    loop {
        match replies.message().await.unwrap().unwrap().response.unwrap() {
            Response::Chunk(chunk) => {
                tokens.extend(chunk.tokens);
                text += &chunk.text;
            }
            Response::Finished(end) => {
                return Answer {
                    tokens,
                    text,
                    reason: end.reason(),
                };
            }
        }
    }
}

#[tokio::test]
async fn greedy_tokens_and_text_are_those_of_transformers() {
    let server = text_server();
    let cases = greedy();
    let each_case = |model| cases.iter().map(move |case| (model, case));
    for (model, case) in ["f32", "masked", "static"].into_iter().flat_map(each_case) {
        let answer = generate(server.url.clone(), model, prompt(case), exactly(64)).await;
        assert_eq!(answer.tokens, case.tokens, "{model}");

        let options = pb::GenerateOptions {
            ignore_stop_tokens: false,
            ..exactly(64)
        };
        let answer = generate(server.url.clone(), model, prompt(case), options).await;
        assert_eq!(answer.text, case.text);
        assert_eq!(answer.reason == pb::FinishReason::StopToken, case.stops);
    }
}

#[tokio::test]
async fn eight_interleaved_conversations_equal_eight_separate_ones() {
    let (server, cases) = (text_server(), greedy());
    for model in ["f32", "8da4w"] {
        // Of many lengths, and half of them drawn at random.
        let asks = (0..8).zip(&cases).map(|(which, case)| {
            let options = pb::GenerateOptions {
                temperature: Some((which % 2) as f32),
                top_p: Some(0.9),
                seed: Some(which.into()),
                ..exactly(150 + 10 * which)
            };
            (prompt(case), options)
        });
        let ask = |(prompt, options)| generate(server.url.clone(), model, prompt, options);
        let mut separate = Vec::new();
        for asked in asks.clone() {
            separate.push(ask(asked).await);
        }
        let together: Vec<_> = asks.map(ask).map(tokio::spawn).collect();
        for (together, separate) in together.into_iter().zip(separate) {
            assert_eq!(together.await.unwrap(), separate, "{model}");
        }

        let steps_of_up_to = |size: u32| {
            let labels = format!(r#"model="{model}",version="1",le="{size}""#);
            server.metric(&format!("pteron_batch_size_bucket{{{labels}}}"))
        };
        assert!(
            steps_of_up_to(8) > steps_of_up_to(2),
            "they shared no steps"
        );
    }
}

#[tokio::test]
async fn inspect_and_status_tell_a_text_model_from_one_without_a_tokenizer() {
    let (program, bare) = (
        in_project("tests/text_models/f32/model.pte"),
        tempfile::tempdir().unwrap(),
    );
    let shown = pteron(&["inspect", &program]).unwrap();
    assert_has(&shown, "text generation\n  context: 320 tokens");
    assert_has(&shown, "stop tokens: [2]\n  chat template: yes");
    let server = Server::start(&[&program]);
    let status = pteron(&["status", "--server", &server.url]).unwrap();
    assert_has(
        &status.split_whitespace().collect::<Vec<_>>().join(" "),
        "GENERATING model 1 320 yes 0",
    );

    let copy = bare.path().join("bare.pte").display().to_string();
    std::fs::copy(&program, &copy).unwrap();
    let server = Server::start(&[&copy]);
    for command in [
        &["inspect", &copy][..],
        &["status", "--server", &server.url],
    ] {
        assert_has(&pteron(command).unwrap(), "it has no tokenizer");
    }
}
