//! Reads a request for a completion. What it asks for is done, or it is refused by name.

use jiter::Peek;
use pteron_pool::{Error, Message, Prompt, Quoted, TextOptions};
use pteron_proto::inference::infer_parameter::ParameterChoice as Scalar;
use serde_json::Value;

use super::reply::Refusal;
use crate::http::body::{self, Fault, Read, Reader, refuse};

const MAX_KEYS: usize = 64;
/// Of messages, of a message's parts, and of stop strings.
const MAX_ITEMS: usize = 16_384;
const MAX_TOKENS: usize = 1 << 22;

/// OpenAI's default for a completion. A chat has no limit.
const DEFAULT_TEXT_TOKENS: usize = 16;

/// What is not supported, with the values at which it asks for nothing. Null is always one.
const NEUTRAL: [(&str, &[&str]); 21] = [
    ("n", &["1"]),
    ("best_of", &["1"]),
    ("frequency_penalty", &["0"]),
    ("presence_penalty", &["0"]),
    ("repetition_penalty", &["1"]),
    ("min_p", &["0"]),
    ("logit_bias", &["{}"]),
    ("logprobs", &["false"]),
    ("top_logprobs", &["0"]),
    ("suffix", &[r#""""#]),
    ("response_format", &[r#"{"type":"text"}"#]),
    ("modalities", &[r#"["text"]"#]),
    ("tools", &["[]"]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("parallel_tool_calls", &["false", "true"]),
    ("functions", &["[]"]),
    ("store", &["false"]),
    ("service_tier", &[r#""auto""#, r#""default""#]),
    ("include_obfuscation", &["false"]),
    ("tool_calls", &["[]"]),
    ("annotations", &["[]"]),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Chat,
    Text,
}

#[derive(Default)]
pub(super) struct Asked {
    pub(super) model: String,
    pub(super) prompt: Prompt,
    pub(super) options: TextOptions,
    pub(super) stream: bool,
    pub(super) include_usage: bool,
}

pub(super) fn read(kind: Kind, body: &[u8]) -> Result<Asked, Refusal> {
    let (mut asked, mut culprit) = (Asked::default(), None);
    asked.options.sampling.temperature = 1.0;
    asked.options.sampling.seed = fastrand::u64(..);

    let read = body::read(body, |reader| {
        reader.object_of(MAX_KEYS, |reader, key| {
            let read = field(reader, body, kind, key, &mut asked);
            read.inspect_err(|fault| culprit = Some(Culprit::new(key, fault)))
        })
    });
    read.map_err(|error| match culprit {
        Some(culprit) => culprit.refusal(error),
        None => error.into(),
    })?;

    let missing = match (kind, &asked.prompt) {
        _ if asked.model.is_empty() => "model",
        (Kind::Chat, Prompt::None) => "messages",
        (Kind::Text, Prompt::None) => "prompt",
        (Kind::Chat, _) => return Ok(asked),
        (Kind::Text, _) => {
            asked
                .options
                .max_new_tokens
                .get_or_insert(DEFAULT_TEXT_TOKENS);
            return Ok(asked);
        }
    };
    Err(Refusal {
        error: Error::invalid(format!("the request has no {missing}")).into(),
        param: Some(missing.into()),
    })
}

/// The key whose value could not be taken.
struct Culprit {
    key: String,
    /// None if it is the JSON that is wrong.
    problem: Option<String>,
}

impl Culprit {
    fn new(key: &str, fault: &Fault) -> Self {
        Self {
            key: key.chars().take(100).collect(),
            problem: match fault {
                Fault::Meaning(problem) => Some(problem.clone()),
                Fault::Syntax(_) => None,
            },
        }
    }

    fn refusal(self, error: Error) -> Refusal {
        let problem = self.problem.unwrap_or_else(|| error.to_string());
        let message = match problem.trim_start_matches('"').starts_with(&self.key) {
            true => problem,
            false => format!("{}: {problem}", self.key.escape_debug()),
        };
        Refusal {
            error: Error::invalid(message).into(),
            param: Some(self.key),
        }
    }
}

fn field(reader: &mut Reader, body: &[u8], kind: Kind, key: &str, asked: &mut Asked) -> Read<()> {
    let options = &mut asked.options;
    match (key, kind) {
        ("model", _) => asked.model = reader.string()?,
        ("messages", Kind::Chat) => {
            let messages = reader.list("messages", MAX_ITEMS, |it| message(it, body))?;
            asked.prompt = Prompt::Chat(messages);
        }
        ("prompt", Kind::Text) => asked.prompt = prompt(reader)?,
        ("echo", Kind::Text) => options.echo = reader.flag()?,
        ("max_tokens" | "max_completion_tokens", _) => {
            let count = count(reader, i64::from(kind == Kind::Chat))?;
            if options
                .max_new_tokens
                .replace(count)
                .is_some_and(|other| other != count)
            {
                return refuse("max_tokens and max_completion_tokens differ; give one");
            }
        }
        ("temperature", _) => options.sampling.temperature = number(reader)?,
        ("top_p", _) => options.sampling.top_p = number(reader)?,
        // vLLM's clients say -1 for all.
        ("top_k", _) => options.sampling.top_k = count(reader, -1)?.try_into().unwrap_or(0),
        ("seed", _) => options.sampling.seed = reader.integer()? as u64,
        ("stop", _) if reader.peek()? == Peek::String => options.stop = vec![reader.string()?],
        ("stop", _) => options.stop = reader.list("stop strings", MAX_ITEMS, Reader::string)?,
        ("ignore_eos", _) => options.ignore_stop_tokens = reader.flag()?,
        ("stream", _) => asked.stream = reader.flag()?,
        ("stream_options", _) => reader.object(|reader, key| match key {
            "include_usage" => reader.flag().map(|flag| asked.include_usage = flag),
            _ => unsupported(reader, body, key),
        })?,
        // These say who asks, and nothing of the answer.
        ("user" | "safety_identifier", _) => drop(reader.string()?),
        _ => unsupported(reader, body, key)?,
    }
    options.check().or_else(|error| refuse(error.to_string()))
}

fn unsupported(reader: &mut Reader, body: &[u8], key: &str) -> Read<()> {
    let name = Quoted(key);
    let Some((_, neutral)) = NEUTRAL.iter().find(|(known, _)| *known == key) else {
        return refuse(format!("{name} is not supported; leave it out"));
    };
    let given = Some(&body[reader.skip()?]).filter(|given| given.len() < 256);
    let given = given.and_then(|given| serde_json::from_slice::<Value>(given).ok());
    let given = given.map(|given| {
        given
            .as_f64()
            .map_or(given.to_string(), |it| (it + 0.0).to_string())
    });
    match given.is_some_and(|given| neutral.contains(&&*given)) {
        true => Ok(()),
        false => refuse(format!(
            "{name} is not supported, except as {}",
            neutral.join(" or ")
        )),
    }
}

fn message(reader: &mut Reader, body: &[u8]) -> Read<Message> {
    let (mut role, mut content) = (None, None);
    reader.object(|reader, key| {
        match key {
            "role" => role = Some(reader.string()?),
            "content" if reader.peek()? == Peek::Array => {
                content = Some(
                    reader
                        .list("parts", MAX_ITEMS, |it| part(it, body))?
                        .join("\n"),
                );
            }
            "content" => content = Some(reader.string()?),
            _ => unsupported(reader, body, key)?,
        }
        Ok(())
    })?;

    let (Some(role), Some(content)) = (role, content) else {
        return refuse("a message needs a role and content");
    };
    let role = match &*role {
        "developer" => "system".into(),
        "system" | "user" | "assistant" => role,
        _ => {
            let known = "system, developer, user or assistant";
            return refuse(format!(
                "the role {} is not supported; use {known}",
                Quoted(&role)
            ));
        }
    };
    Ok(Message { role, content })
}

fn part(reader: &mut Reader, body: &[u8]) -> Read<String> {
    let mut text = None;
    reader.object(|reader, key| match key {
        "text" => reader.string().map(|given| text = Some(given)),
        "type" => match &*reader.string()? {
            "text" => Ok(()),
            other => refuse(format!(
                "content of the type {} is not supported",
                Quoted(other)
            )),
        },
        _ => unsupported(reader, body, key),
    })?;
    text.map_or_else(|| refuse("a part of a message has no text"), Ok)
}

/// Text or a list of tokens, by itself or as the only one in a list.
fn prompt(reader: &mut Reader) -> Read<Prompt> {
    let text = |reader: &mut Reader| {
        let text = reader.string()?;
        Ok(Prompt::Text {
            text,
            starts: None,
            stops: 0,
        })
    };
    let token = |reader: &mut Reader| {
        u32::try_from(reader.integer()?).or_else(|_| refuse("expected the id of a token"))
    };
    if reader.peek()? != Peek::Array {
        return text(reader);
    }

    let (mut tokens, mut only) = (Vec::new(), None);
    reader.list("tokens", MAX_TOKENS, |reader| {
        match reader.peek()? {
            next if only.is_some() || !(tokens.is_empty() || next.is_num()) => {
                return refuse("several prompts are not supported; send a request for each");
            }
            Peek::String => only = Some(text(reader)?),
            Peek::Array => only = Some(Prompt::Tokens(reader.list("tokens", MAX_TOKENS, token)?)),
            _ => tokens.push(token(reader)?),
        }
        Ok(())
    })?;
    Ok(only.unwrap_or(Prompt::Tokens(tokens)))
}

/// A whole number from `least` up, where any below 0 is 0.
fn count(reader: &mut Reader, least: i64) -> Read<usize> {
    match reader.integer()? {
        count if count >= least => Ok(count.try_into().unwrap_or(0)),
        count => refuse(format!("it is {count}, but must be at least {least}")),
    }
}

fn number(reader: &mut Reader) -> Read<f32> {
    match reader.scalar()? {
        Scalar::DoubleParam(number) => Ok(number as f32),
        Scalar::Int64Param(number) => Ok(number as f32),
        _ => refuse("expected a number"),
    }
}
