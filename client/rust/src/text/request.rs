//! What a language model is asked.

use pteron_proto::v1::{self as pb, prompt::Prompt as Kind};

use crate::Module;

/// What a language model is to go on from. Strings and [`ChatMessage`]s convert into it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt(Content);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Content {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Vec<ChatMessage>),
}

impl Prompt {
    /// Text that is taken as it is, with no chat template. A special token's text, such as
    /// `<|im_end|>`, is that token.
    pub fn text(text: impl Into<String>) -> Self {
        Self(Content::Text(text.into()))
    }

    /// Messages, which the server puts through the model's chat template.
    pub fn chat(messages: impl IntoIterator<Item = ChatMessage>) -> Self {
        Self(Content::Chat(messages.into_iter().collect()))
    }

    /// Token ids, to which nothing is added.
    pub fn tokens(ids: impl IntoIterator<Item = u32>) -> Self {
        Self(Content::Tokens(ids.into_iter().collect()))
    }

    pub(super) fn into_wire(self) -> pb::Prompt {
        let message = |ChatMessage { role, content }| pb::ChatMessage { role, content };
        let prompt = Some(match self.0 {
            Content::Text(text) => Kind::Text(text),
            Content::Tokens(ids) => Kind::Tokens(pb::TokenIds { ids }),
            Content::Chat(messages) => Kind::Chat(pb::Chat {
                messages: messages.into_iter().map(message).collect(),
            }),
        });
        pb::Prompt {
            prompt,
            ..pb::Prompt::default()
        }
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::text(text)
    }
}

impl From<ChatMessage> for Prompt {
    fn from(message: ChatMessage) -> Self {
        Self::chat([message])
    }
}

impl From<Vec<ChatMessage>> for Prompt {
    fn from(messages: Vec<ChatMessage>) -> Self {
        Self::chat(messages)
    }
}

impl<const N: usize> From<[ChatMessage; N]> for Prompt {
    fn from(messages: [ChatMessage; N]) -> Self {
        Self::chat(messages)
    }
}

/// One message of a chat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChatMessage {
    role: String,
    content: String,
}

impl ChatMessage {
    /// A message in any role that the model's chat template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        let (role, content) = (role.into(), content.into());
        Self { role, content }
    }

    /// Instructions for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the model is to answer.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// An earlier answer.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// Who said it, such as `user`.
    pub fn role(&self) -> &str {
        &self.role
    }

    /// What was said.
    pub fn content(&self) -> &str {
        &self.content
    }
}

/// How to choose tokens, and when to stop. By default the likeliest token is taken each time, until
/// the model stops or its context is full. The server refuses a value that is out of range.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct GenerateOptions(pb::GenerateOptions);

impl GenerateOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Generates this many tokens at most.
    pub fn with_max_new_tokens(mut self, tokens: u32) -> Self {
        self.0.max_new_tokens = Some(tokens);
        self
    }

    /// Draws tokens at random, and the more freely the higher it is. 0 takes the likeliest.
    pub fn with_temperature(mut self, temperature: f32) -> Self {
        self.0.temperature = Some(temperature);
        self
    }

    /// Draws from only this many of the likeliest tokens. 0 means all.
    pub fn with_top_k(mut self, tokens: u32) -> Self {
        self.0.top_k = tokens;
        self
    }

    /// Draws from only the likeliest tokens that together have this probability.
    pub fn with_top_p(mut self, probability: f32) -> Self {
        self.0.top_p = Some(probability);
        self
    }

    /// Fixes the random draws.
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.0.seed = Some(seed);
        self
    }

    /// Ends the text before this string, which is left out. Each call adds one.
    pub fn with_stop_string(mut self, text: impl Into<String>) -> Self {
        self.0.stop_strings.push(text.into());
        self
    }

    /// Goes on past the model's stop tokens, as a benchmark would.
    pub fn with_stop_tokens_ignored(mut self) -> Self {
        self.0.ignore_stop_tokens = true;
        self
    }

    pub(super) fn to_wire(&self, module: &Module) -> pb::GenerateOptions {
        pb::GenerateOptions {
            priority: module.options.priority,
            ..self.0.clone()
        }
    }
}
