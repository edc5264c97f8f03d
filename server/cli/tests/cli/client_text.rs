//! Text through the Rust client, from a real server and from a scripted one.

use std::time::Duration;

use pteron_client::{
    ChatMessage, Client, ErrorKind, FinishReason, GenerateOptions, Module, Prompt, TextChunk,
    blocking,
};
use serde::Deserialize;
use tonic::Code;
use tonic::codegen::tokio_stream::StreamExt;

use crate::fixture::in_project;
use crate::process::{Server, assert_has};
use crate::text_mock::Mock;
use crate::text_mock::Step::{Babble, End, Hang, Say};

/// What Transformers generated. The last two are chats.
#[derive(Deserialize)]
pub(crate) struct Greedy {
    pub(crate) prompt: String,
    pub(crate) prompt_tokens: Vec<u32>,
    pub(crate) tokens: Vec<u32>,
    pub(crate) text: String,
    /// Roles and contents, if it is a chat.
    pub(crate) messages: Option<Vec<serde_json::Value>>,
    pub(crate) stops: bool,
}

pub(crate) fn greedy() -> Vec<Greedy> {
    let json = std::fs::read(in_project("tests/text_models/greedy.json"));
    let mut cases: Vec<Greedy> = serde_json::from_slice(&json.unwrap()).unwrap();
    // The server leaves out the broken character at an answer's end.
    for case in &mut cases {
        case.text = case.text.trim_end_matches('\u{fffd}').into();
    }
    cases
}

pub(crate) fn text_server() -> Server {
    Server::start(&[&in_project("tests/text_models"), "--load", "lazy"])
}

fn at_most(tokens: u32) -> GenerateOptions {
    GenerateOptions::new().with_max_new_tokens(tokens)
}

fn tokens(chunks: impl Iterator<Item = Result<TextChunk, pteron_client::Error>>) -> Vec<u32> {
    chunks.flat_map(|chunk| chunk.unwrap().tokens).collect()
}

async fn scripted(mock: &Mock) -> Module {
    Client::connect(&mock.url).await.unwrap().module("m")
}

#[tokio::test]
async fn real_chunks_and_figures_add_up_to_what_transformers_generates() {
    let (server, cases) = (text_server(), greedy());
    let llama = server.client().await.module("f32");
    let meta = llama.describe().await.unwrap().text.unwrap();
    assert_eq!(
        (
            meta.max_context_tokens,
            meta.stop_tokens,
            meta.has_chat_template
        ),
        (320, vec![2], true)
    );

    let chat = [
        ChatMessage::system("Be brief."),
        ChatMessage::user("Is it raining?"),
    ];
    for (prompt, case) in [
        (Prompt::text(&cases[3].prompt), &cases[3]),
        (Prompt::tokens(cases[5].prompt_tokens.clone()), &cases[5]),
        (Prompt::chat(chat), &cases[8]),
    ] {
        let mut generation = llama.generate(prompt, &at_most(64)).await.unwrap();
        let pieces = (&mut generation).map(|chunk| chunk.unwrap().text);
        assert_eq!(pieces.collect::<String>().await, case.text);

        let answer = generation.finish().await.unwrap();
        let (reason, count) = match case.tokens.iter().position(|&token| token == 2) {
            Some(at) => (FinishReason::StopToken, at + 1),
            None => (FinishReason::TokenLimit, 64),
        };
        assert_eq!((&answer.text, answer.finish_reason), (&case.text, reason));
        assert_eq!(answer.prompt_tokens as usize, case.prompt_tokens.len());
        assert_eq!(answer.generated_tokens as usize, count);
        assert!(!answer.prefill_time.is_zero() && !answer.decode_time.is_zero());
    }
}

#[test]
fn real_options_each_have_their_effect() {
    let (server, case) = (text_server(), greedy().remove(5));
    let llama = blocking::Client::connect(&server.url)
        .unwrap()
        .module("f32");
    let generate = |options: &GenerateOptions| llama.generate(&*case.prompt, options).unwrap();
    let endless = || at_most(64).with_stop_tokens_ignored();
    let hot = |seed| endless().with_temperature(2.0).with_seed(seed);

    for greedy in [endless(), hot(1).with_top_k(1), hot(1).with_top_p(1e-6)] {
        assert_eq!(tokens(generate(&greedy)), case.tokens);
    }
    assert_eq!(tokens(generate(&hot(1))), tokens(generate(&hot(1))));
    assert_ne!(tokens(generate(&hot(1))), tokens(generate(&hot(2))));

    let stopped = generate(&endless().with_stop_string("never").with_stop_string("na"));
    let stopped = stopped.finish().unwrap();
    assert_eq!(stopped.text, case.text.split("na").next().unwrap());
    assert_eq!(
        (stopped.finish_reason, stopped.stop_string.unwrap()),
        (FinishReason::StopString, "na".into())
    );

    let error = llama
        .generate(Prompt::tokens([5; 400]), &endless())
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PromptTooLong);
    ["400", "320"]
        .iter()
        .for_each(|number| assert_has(error.message(), number));
}

#[test]
fn real_conversations_carry_their_context_past_a_refusal_and_a_stop_until_a_reset() {
    let (server, case) = (text_server(), greedy().remove(1));
    let llama = blocking::Client::connect(&server.url)
        .unwrap()
        .module("f32");
    let mut conversation = llama.conversation().unwrap();
    let prompt = case.prompt_tokens.len() as u32;

    conversation.prefill(&*case.prompt).unwrap();
    assert_eq!(conversation.context_tokens(), prompt);
    let mut seen = tokens(conversation.resume(&at_most(10)).unwrap());

    let refused = conversation
        .generate(Prompt::tokens([5; 315]), &at_most(1))
        .unwrap();
    assert_eq!(
        refused.finish().unwrap_err().kind(),
        ErrorKind::PromptTooLong
    );

    // Wherever the stop lands, the next turn goes on from the last chunk.
    let mut turn = conversation.resume(&at_most(40)).unwrap();
    seen.extend(turn.next().unwrap().unwrap().tokens);
    turn.stop();
    seen.extend(tokens(turn));
    seen.extend(tokens(
        conversation
            .resume(&at_most(64 - seen.len() as u32))
            .unwrap(),
    ));
    assert_eq!(
        (&seen, conversation.context_tokens()),
        (&case.tokens, prompt + 64)
    );

    conversation.reset().unwrap();
    assert_eq!(conversation.context_tokens(), 0);
    assert_eq!(
        tokens(conversation.generate(&*case.prompt, &at_most(64)).unwrap()),
        case.tokens
    );
    conversation.close();
}

#[tokio::test]
async fn real_models_that_generate_no_text_say_so() {
    let server = Server::of_fixtures();
    let add = server.client().await.module("add");
    assert_eq!(add.describe().await.unwrap().text, None);
    let errors = [
        add.generate("hi", &at_most(1)).await.unwrap_err(),
        add.conversation().await.unwrap_err(),
    ];
    assert_eq!(errors.map(|x| x.kind()), [ErrorKind::NotATextModel; 2]);
}

#[tokio::test]
async fn a_generation_is_retried_until_it_begins_and_never_passes_for_whole_if_it_breaks_off() {
    for ending in [Code::Unavailable, Code::Ok] {
        let mock = Mock::start(&[
            &[End(Code::Unavailable)],
            &[Say("a"), End(ending)],
            &[Say("b")],
        ]);
        let module = scripted(&mock).await;
        let mut generation = module.generate("hi", &at_most(9)).await.unwrap();
        assert_eq!(generation.next().await.unwrap().unwrap().text, "a");
        assert_eq!(
            generation.next().await.unwrap().unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        assert!(generation.next().await.is_none());
        assert_eq!(
            generation.finish().await.unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        assert_eq!(mock.asked().len(), 2);
    }
}

#[test]
fn a_drop_or_a_timeout_cancels_a_generation_on_the_server() {
    let mock = Mock::start(&[&[Babble("a")], &[Say("a"), Hang]]);
    let module = blocking::Client::connect(&mock.url).unwrap().module("m");
    assert_eq!(
        module.generate("hi", &at_most(9)).unwrap().take(3).count(),
        3
    );
    mock.wait_until_cancelled(1);

    let hurried = module.with_timeout(Duration::from_secs(2));
    let mut generation = hurried.generate("hi", &at_most(9)).unwrap();
    let error = generation.nth(1).unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeadlineExceeded);
    mock.wait_until_cancelled(2);
}

#[test]
fn a_stop_keeps_a_conversation_but_a_dropped_or_broken_turn_loses_it_for_good() {
    let mock = Mock::start(&[
        &[Say("a"), Hang],
        &[Say("b"), Hang],
        &[End(Code::Unavailable)],
        &[],
    ]);
    let (module, options) = (
        blocking::Client::connect(&mock.url).unwrap().module("m"),
        at_most(9),
    );
    let mut dropped = module.conversation().unwrap();
    let mut turn = dropped.generate("hi", &options).unwrap();
    turn.next();
    turn.stop();
    let answer = turn.finish().unwrap();
    assert_eq!(
        (&*answer.text, answer.finish_reason),
        ("a", FinishReason::Stopped)
    );

    let chunk = dropped.generate("hi", &options).unwrap().next();
    assert_eq!(chunk.unwrap().unwrap().text, "b");
    mock.wait_until_cancelled(1);

    let mut broken = module.conversation().unwrap();
    let error = broken
        .generate("hi", &options)
        .unwrap()
        .finish()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SessionLost);

    for mut lost in [dropped, broken] {
        let errors = [
            lost.generate("hi", &options).unwrap_err(),
            lost.prefill("hi").unwrap_err(),
            lost.reset().unwrap_err(),
        ];
        assert_eq!(errors.map(|x| x.kind()), [ErrorKind::SessionLost; 3]);
    }
    assert_eq!(mock.asked().len(), 3);
}
