use serde::Deserialize;

use crate::{Error, Result};

pub(crate) const FILE_NAME: &str = "model.toml";

/// A model's optional settings. All of them concern its default method.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ModelToml {
    /// Aliases, by position.
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<String>,
    /// What each position on the last axis of the first output stands for.
    pub(crate) labels: Vec<String>,
}

impl ModelToml {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).map_err(|_| refuse("save it as UTF-8"))?;
        toml::from_str(text).map_err(|error| {
            let before = &bytes[..error.span().map_or(0, |span| span.start)];
            let line = before.split(|&byte| byte == b'\n').count();
            refuse(&format!("line {line}: {}", error.message()))
        })
    }
}

pub(crate) fn refuse(problem: &str) -> Error {
    Error::damaged(format!("{FILE_NAME}: {problem}"))
}
