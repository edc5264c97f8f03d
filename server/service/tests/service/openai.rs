//! OpenAI's routes, on the fake language model. tests/interop drives them with OpenAI's own client.

use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::fake::text::letters;
use super::http::{open, send};
use super::text::{A, assert_cancelled, serve};

const CHAT: &str = "POST /v1/chat/completions";
const TEXT: &str = "POST /v1/completions";

fn with(mut body: Value, more: Value) -> String {
    body.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    body.to_string()
}

fn chat(more: Value) -> String {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    with(
        json!({"model": "m", "messages": messages, "temperature": 0}),
        more,
    )
}

fn text(more: Value) -> String {
    with(json!({"model": "m", "prompt": "A", "temperature": 0}), more)
}

async fn events(mut stream: tokio::net::TcpStream) -> Vec<String> {
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    assert!(reply.contains("content-type: text/event-stream"), "{reply}");
    let events = reply.lines().filter_map(|line| line.strip_prefix("data: "));
    events.map(String::from).collect()
}

#[tokio::test]
async fn a_prompt_means_the_same_in_each_of_its_forms() {
    let (server, _) = serve("", &[]).await;
    for prompt in [json!("A"), json!(["A"]), json!(A), json!([A])] {
        let reply = send(&server, TEXT, text(json!({"prompt": prompt})))
            .await
            .json;
        assert_eq!(reply["choices"][0]["text"], letters(&A, 16), "{reply}");
    }

    let answer = async |messages: Value| {
        let reply = send(
            &server,
            CHAT,
            chat(json!({"messages": messages, "max_tokens": 9})),
        )
        .await
        .json;
        reply["choices"][0]["message"]["content"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    assert_eq!(
        answer(json!([{"role": "developer", "content": parts}])).await,
        answer(json!([{"role": "system", "content": "a\nb"}])).await
    );
}

#[tokio::test]
async fn what_is_not_supported_passes_only_at_its_neutral_value() {
    let (server, _) = serve("", &[]).await;
    let neutral = json!({
        "max_completion_tokens": 2, "n": 1, "frequency_penalty": 0, "presence_penalty": -0.0,
        "repetition_penalty": 1.0, "logit_bias": {}, "logprobs": false, "top_logprobs": null,
        "response_format": {"type": "text"}, "tools": [], "tool_choice": "auto", "store": false,
        "user": "me", "top_k": -1, "stop": null, "stream": false, "audio": null,
    });
    let reply = send(&server, CHAT, chat(neutral)).await;
    assert_eq!(
        reply.json["usage"]["completion_tokens"], 2,
        "{}",
        reply.json
    );

    let message = |message: Value| json!([message]);
    let image = json!([{"type": "image_url", "image_url": {"url": "x"}}]);
    for (route, key, value, problem) in [
        (CHAT, "n", json!(2), "\"n\" is not supported, except as 1"),
        (CHAT, "frequency_penalty", json!(0.5), "except as 0"),
        (CHAT, "logprobs", json!(true), "except as false"),
        (TEXT, "logprobs", json!(0), "except as false"),
        (
            CHAT,
            "response_format",
            json!({"type": "json_object"}),
            "not supported",
        ),
        (
            CHAT,
            "tools",
            json!([{"type": "function"}]),
            "not supported",
        ),
        (
            CHAT,
            "temprature",
            json!(1),
            "\"temprature\" is not supported",
        ),
        (CHAT, "echo", json!(true), "\"echo\" is not supported"),
        (
            CHAT,
            "stream_options",
            json!({"x": 1}),
            "\"x\" is not supported",
        ),
        (
            CHAT,
            "messages",
            message(json!({"role": "tool", "content": ""})),
            "the role \"tool\"",
        ),
        (
            CHAT,
            "messages",
            message(json!({"role": "user", "content": "", "name": "x"})),
            "\"name\"",
        ),
        (
            CHAT,
            "messages",
            message(json!({"role": "user", "content": image})),
            "\"image_url\"",
        ),
        (
            CHAT,
            "messages",
            message(json!({"role": "user"})),
            "needs a role and content",
        ),
        (CHAT, "messages", Value::Null, "has no messages"),
        (CHAT, "max_tokens", json!(0), "at least 1"),
        (TEXT, "max_tokens", json!(-1), "at least 0"),
        (TEXT, "temperature", json!(-1), "temperature is -1"),
        (TEXT, "temperature", json!("0"), "expected a number"),
        (TEXT, "prompt", json!(["a", "b"]), "several prompts"),
        (TEXT, "prompt", json!([1, -1]), "the id of a token"),
        (TEXT, "model", Value::Null, "has no model"),
    ] {
        let body = if route == CHAT { chat } else { text };
        let reply = send(&server, route, body(json!({key: value}))).await;
        let error = &reply.json["error"];
        assert_eq!(
            (reply.status, &error["param"]),
            (400, &json!(key)),
            "{error}"
        );
        assert!(
            error["message"].as_str().unwrap().contains(problem),
            "{error}"
        );
    }
}

#[tokio::test]
async fn every_refusal_has_openais_shape_even_for_a_stream() {
    let (server, _) = serve("context=100", &[("max_message_size", "1MiB")]).await;
    let long = text(json!({"prompt": "A".repeat(150), "stream": true, "echo": true}));
    for (route, body, status, code) in [
        (TEXT, long, 400, "context_length_exceeded"),
        (
            CHAT,
            chat(json!({"model": "x", "stream": true})),
            404,
            "model_not_found",
        ),
        (CHAT, chat(json!({"top_p": 2})), 400, "invalid_input"),
        (CHAT, "{".into(), 400, "invalid_input"),
        (TEXT, " ".repeat(2 << 20), 413, "message_too_large"),
        ("GET /v1/completions", String::new(), 405, "invalid_input"),
        (
            "POST /v1/embeddings",
            String::new(),
            404,
            "method_not_found",
        ),
        ("GET /v1/models/x", String::new(), 404, "model_not_found"),
    ] {
        let reply = send(&server, route, body).await;
        let error = &reply.json["error"];
        assert_eq!(
            (reply.status, &error["code"]),
            (status, &json!(code)),
            "{error}"
        );
        assert!(error["message"].is_string() && error["type"] == "invalid_request_error");
    }
}

#[tokio::test]
async fn a_stream_that_fails_midway_ends_with_the_error_and_is_not_done() {
    let (server, probe) = serve("", &[]).await;
    probe.steps.hold();
    let stream = open(&server, TEXT, "", text(json!({"stream": true})).as_bytes()).await;
    probe.steps.run(2).await;
    probe.steps.panic_next();
    probe.steps.release();

    let events: Vec<Value> = events(stream)
        .await
        .iter()
        .map(|it| it.parse().unwrap())
        .collect();
    assert_eq!(events.len(), 3);
    assert_eq!(events[1]["choices"][0]["text"], letters(&A, 2)[1..]);
    assert_eq!(events[2]["error"]["type"], "server_error");
}

#[tokio::test]
async fn no_text_can_break_an_event_in_two() {
    let (server, _) = serve("", &[]).await;
    let prompt = "\n\ndata: [DONE]\r\n\u{2028}\u{85}";
    let body = text(json!({"prompt": prompt, "stream": true, "echo": true, "max_tokens": 0}));
    let events = events(open(&server, TEXT, "", body.as_bytes()).await).await;
    assert!(events.len() == 3 && events[0].is_ascii() && events[2] == "[DONE]");
    assert_eq!(
        events[0].parse::<Value>().unwrap()["choices"][0]["text"],
        prompt
    );
}

#[tokio::test]
async fn a_client_that_disconnects_frees_its_cache_within_a_step() {
    for streams in [false, true] {
        let (server, probe) = serve("", &[]).await;
        probe.steps.hold();
        let stream = open(
            &server,
            CHAT,
            "",
            chat(json!({"stream": streams})).as_bytes(),
        )
        .await;
        probe.steps.run(3).await;
        drop(stream);
        assert_cancelled(&server, &probe, "openai").await;
    }
}

#[tokio::test]
async fn only_text_models_are_listed_and_none_is_loaded_for_that() {
    let (server, probe) = serve("", &[("load", "lazy")]).await;
    std::fs::write(server.folder.path().join("plain.pte"), "fake").unwrap();
    server.client.module("plain").load().await.unwrap();

    let listed = send(&server, "GET /v1/models", "").await.json;
    assert_eq!(
        listed["data"],
        json!([send(&server, "GET /v1/models/m", "").await.json])
    );
    assert_eq!(listed["data"][0]["id"], "m");
    assert_eq!(probe.loads.load(std::sync::atomic::Ordering::SeqCst), 0);
    let refused = send(&server, TEXT, text(json!({"model": "plain"}))).await;
    assert_eq!(refused.json["error"]["code"], "not_a_text_model");
}
