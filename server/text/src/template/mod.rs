//! A chat template, in the dialect of Jinja that Transformers gives it.

mod json;

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use regex::Regex;

use crate::{Error, Message, Result};

/// For one rendering. A unit is an instruction, or 64 bytes that the template makes.
const FUEL: u64 = 1_000_000;
const MAX_RECURSION: usize = 100;
/// How much of a template's own complaint is passed on.
const MAX_MESSAGE: usize = 500;

pub(crate) struct Template {
    environment: Environment<'static>,
    file: &'static str,
}

impl Template {
    pub(crate) fn new(
        file: &'static str,
        source: &str,
        special_tokens: &BTreeMap<String, Option<String>>,
    ) -> Result<Self> {
        let damaged =
            |error| Error::Damaged(format!("the chat template in {file}: {}", show(error)));
        if source.trim().is_empty() {
            return Err(Error::Damaged(format!(
                "the chat template in {file} is empty"
            )));
        }

        let mut environment = Environment::new();
        let mut syntax = SyntaxConfig::builder();
        let syntax = syntax.trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(damaged)?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.set_recursion_limit(MAX_RECURSION);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", json::tojson);
        environment.add_test("iterable", is_iterable);
        for (role, token) in special_tokens {
            if let Some(token) = token {
                environment.add_global(role.clone(), token);
            }
        }
        (environment.add_template_owned(file, plain_source(source))).map_err(damaged)?;
        Ok(Self { environment, file })
    }

    /// With `invites_answer`, the text ends where the assistant's next message begins.
    pub(crate) fn render(&self, messages: &[Message], invites_answer: bool) -> Result<String> {
        let message = |Message { role, content }: &Message| {
            Value::from_pairs([("role", role), ("content", content)])
        };
        let variables = Value::from_pairs([
            ("messages", messages.iter().map(message).collect::<Value>()),
            ("add_generation_prompt", invites_answer.into()),
            ("tools", ().into()),
            ("documents", ().into()),
        ]);
        let template = self.environment.get_template(self.file);
        let text = template.and_then(|template| template.render(variables));
        text.map_err(|error| {
            let problem = show(error);
            Error::InvalidPrompt(format!(
                "its chat template fails on these messages: {problem}"
            ))
        })
    }
}

/// Jinja reads any line end as `\n`. The `generation` blocks only mark text for training.
fn plain_source(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tag = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("it is valid");
    tag.replace_all(&source, |parts: &regex::Captures| {
        let keyword = parts.get(2).map_or("if true", |_| "endif");
        format!("{}{keyword}{}", &parts[1], &parts[3])
    })
    .into()
}

fn show(error: minijinja::Error) -> String {
    let problem = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => format!("it passes the limit of {FUEL} steps"),
        (ErrorKind::InvalidOperation | ErrorKind::SyntaxError, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    let problem = problem.chars().take(MAX_MESSAGE);
    let problem: String = problem
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect();
    format!("{problem} (line {})", error.line().unwrap_or(1))
}

fn refuse(problem: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, problem.into())
}

fn raise_exception(message: &Value) -> Result<Value, minijinja::Error> {
    Err(refuse(message.as_str().unwrap_or("it raised an exception")))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| refuse("strftime_now was given an unknown format"))?;
    Ok(text)
}

/// Python's None is not, and templates ask this of `tools`.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}
