//! Completions, their events and errors, in OpenAI's shapes.

use std::time::SystemTime;

use axum::Json;
use axum::response::{IntoResponse, Response};
use pteron_pool::{Error, Finish, FinishReason, Output, Reason, Result};
use serde_json::{Value, json};

use super::request::{Asked, Kind};
use crate::status::{classify, http_refusal, reason_name, to_call_error};

pub(super) struct Refusal {
    pub(super) error: Box<Error>,
    /// The key of the request that is at fault.
    pub(super) param: Option<String>,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self {
            error: error.into(),
            param: None,
        }
    }
}

impl Refusal {
    fn document(self) -> Value {
        let reason = self.error.reason;
        let kind = match classify(reason).2.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        // Clients act on these.
        let code = match reason {
            Reason::PromptTooLong => "context_length_exceeded".into(),
            Reason::RateLimited => "rate_limit_exceeded".into(),
            Reason::Unauthenticated => "invalid_api_key".into(),
            _ => reason_name(reason).to_lowercase(),
        };
        let message = to_call_error(*self.error).message;
        json!({"error": {"message": message, "type": kind, "param": self.param, "code": code}})
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        http_refusal(self.error.reason, Json(self.document()))
    }
}

/// Writes one completion, whole or as server-sent events.
pub(super) struct Writer {
    kind: Kind,
    id: String,
    created: u64,
    model: String,
    include_usage: bool,
}

impl Writer {
    pub(super) fn new(kind: Kind, asked: &Asked) -> Self {
        let prefix = if kind == Kind::Chat {
            "chatcmpl"
        } else {
            "cmpl"
        };
        Self {
            kind,
            id: format!("{prefix}-{:032x}", fastrand::u128(..)),
            created: unix_time(SystemTime::now()),
            model: asked.model.clone(),
            include_usage: asked.include_usage,
        }
    }

    pub(super) fn whole(&self, text: String, finish: &Finish) -> Value {
        let (object, key, content) = match self.kind {
            Kind::Chat => {
                let message = json!({"role": "assistant", "content": text, "refusal": null});
                ("chat.completion", "message", message)
            }
            Kind::Text => ("text_completion", "text", text.into()),
        };
        let mut document = self.document(object, [choice(key, content, Some(finish))].into());
        document["usage"] = usage(finish);
        document
    }

    /// The events that come before any text.
    pub(super) fn opening(&self) -> String {
        match self.kind {
            Kind::Chat => {
                let delta = json!({"role": "assistant", "content": ""});
                self.event(vec![choice("delta", delta, None)], Value::Null)
            }
            Kind::Text => String::new(),
        }
    }

    pub(super) fn events(&self, output: Result<Output>) -> String {
        let piece = |text: Option<String>, finish| match (self.kind, text) {
            (Kind::Chat, Some(text)) => choice("delta", json!({"content": text}), finish),
            (Kind::Chat, None) => choice("delta", json!({}), finish),
            (Kind::Text, text) => choice("text", text.unwrap_or_default().into(), finish),
        };
        match &output {
            Ok(Output::Chunk(chunk)) => {
                self.event(vec![piece(Some(chunk.text.clone()), None)], Value::Null)
            }
            Ok(Output::Finish(finish)) => {
                let mut events = self.event(vec![piece(None, Some(finish))], Value::Null);
                if self.include_usage {
                    events += &self.event(Vec::new(), usage(finish));
                }
                events + "data: [DONE]\n\n"
            }
            Err(error) => frame(&Refusal::from(error.clone()).document()),
        }
    }

    fn event(&self, choices: Vec<Value>, usage: Value) -> String {
        let object = match self.kind {
            Kind::Chat => "chat.completion.chunk",
            Kind::Text => "text_completion",
        };
        let mut document = self.document(object, choices);
        if self.include_usage {
            document["usage"] = usage;
        }
        frame(&document)
    }

    fn document(&self, object: &str, choices: Vec<Value>) -> Value {
        let Self {
            id, created, model, ..
        } = self;
        json!({"id": id, "object": object, "created": created, "model": model, "choices": choices})
    }
}

/// Some clients split lines wherever Unicode does, and JSON leaves those characters as they are.
fn frame(document: &Value) -> String {
    let escape = |json: String, c: char| json.replace(c, &format!("\\u{:04x}", c as u32));
    let json = ['\u{85}', '\u{2028}', '\u{2029}']
        .into_iter()
        .fold(document.to_string(), escape);
    format!("data: {json}\n\n")
}

fn choice(key: &str, content: Value, finish: Option<&Finish>) -> Value {
    let reason = finish.map(|finish| match finish.reason {
        FinishReason::TokenLimit | FinishReason::ContextFull => "length",
        FinishReason::StopToken | FinishReason::StopString(_) | FinishReason::Stopped => "stop",
    });
    json!({"index": 0, key: content, "logprobs": null, "finish_reason": reason})
}

fn usage(finish: &Finish) -> Value {
    json!({
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.generated_tokens,
        "total_tokens": finish.context_tokens,
    })
}

pub(super) fn unix_time(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap_or_default().as_secs()
}
