//! The part of `tokenizer_config.json` that matters here.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::{Error, Files, Result, Vocabulary, read_text};

#[derive(Default)]
pub(crate) struct Config {
    pub(crate) template: Option<String>,
    /// By role, such as `bos_token`. None where the file says that the model has no such token.
    pub(crate) special_tokens: BTreeMap<String, Option<String>>,
    /// The added tokens that mark a chat's turns, if the file lists them.
    pub(crate) control_tokens: Option<Vec<String>>,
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
            let text = value.as_str().or(value["content"].as_str());
            key.ends_with("_token")
                .then(|| (key.clone(), text.map(String::from)))
        };
        let control_tokens = keys.get("chat_control_tokens").cloned();
        Ok(Self {
            template,
            control_tokens: control_tokens.and_then(|list| serde_json::from_value(list).ok()),
            special_tokens: keys.iter().filter_map(special_token).collect(),
        })
    }

    /// Has it and the program each take from the other the start and stop tokens that they lack.
    ///
    /// A chat model's turns end with its `eos_token`, which an export often leaves out.
    pub(crate) fn reconcile(
        &mut self,
        vocabulary: &mut Vocabulary,
        tokenizer: &tokenizers::Tokenizer,
    ) {
        let configured = |role| {
            let token = tokenizer.token_to_id(self.special_tokens.get(role)?.as_ref()?);
            token.filter(|&token| (token as usize) < vocabulary.size)
        };
        let (start, stop) = (configured("bos_token"), configured("eos_token"));
        vocabulary.start_token = vocabulary.start_token.or(start);
        let stops = &mut vocabulary.stop_tokens;
        stops.extend(stop.filter(|stop| !stops.contains(stop)));

        for (role, token) in [
            ("bos_token", vocabulary.start_token),
            ("eos_token", stops.first().copied()),
        ] {
            let text = token.and_then(|token| tokenizer.id_to_token(token));
            self.special_tokens.entry(role.into()).or_insert(text);
        }
    }
}
