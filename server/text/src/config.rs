//! The part of `tokenizer_config.json` that matters here.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::{Error, Files, Result, read_text};

#[derive(Default)]
pub(crate) struct Config {
    pub(crate) template: Option<String>,
    /// By role, such as `bos_token`.
    pub(crate) special_tokens: BTreeMap<String, String>,
}

impl Config {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let refuse = |problem: String| Error::Damaged(format!("{}: {problem}", Files::CONFIG));
        let keys: Map<_, _> = serde_json::from_str(read_text(Files::CONFIG, bytes)?)
            .map_err(|error| refuse(error.to_string()))?;

        let template = match keys.get("chat_template") {
            None | Some(Value::Null) => None,
            Some(Value::String(template)) => Some(template.clone()),
            Some(named) => {
                let mut named = named.as_array().into_iter().flatten();
                let default = named.find(|entry| entry["name"] == "default");
                let template = default.and_then(|entry| entry["template"].as_str());
                Some(template.map(String::from).ok_or_else(|| {
                    refuse("chat_template must be text, or a list with one named default".into())
                })?)
            }
        };

        let special_token = |(key, value): (&String, &Value)| {
            let text = value.as_str().or(value["content"].as_str())?;
            key.ends_with("_token").then(|| (key.clone(), text.into()))
        };
        Ok(Self {
            template,
            special_tokens: keys.iter().filter_map(special_token).collect(),
        })
    }
}
