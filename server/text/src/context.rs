//! What a model has been told and has said, and how a prompt adds to that.

use std::iter::repeat_n;

use crate::{Error, Result, Tokenizer};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub role: String,
    pub content: String,
}

#[derive(Clone, Debug, Default)]
pub enum Prompt {
    /// The context goes on as it is.
    #[default]
    None,
    Text {
        text: String,
        /// Start tokens to put before it. Without a count, the tokenizer decides.
        starts: Option<usize>,
        /// Stop tokens to put after it.
        stops: usize,
    },
    Tokens(Vec<u32>),
    /// Those that follow the context's own.
    Chat(Vec<Message>),
}

#[derive(Clone, Debug, Default)]
pub struct Context {
    tokens: Vec<u32>,
    /// Empty unless it is a chat.
    messages: Vec<Message>,
    /// Whether its tokens end within the last message, which the model is writing.
    is_answering: bool,
    /// How many of the tokens lie before the end of the last prompt that came as text.
    settled: usize,
}

impl Context {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The context with `prompt` in it, and with room within `limit` for a token if it `generates`.
    ///
    /// A chat is rendered whole each time, since a template may rewrite earlier turns, and a model
    /// may spell its answer in other tokens than the tokenizer would.
    pub fn with(
        &self,
        prompt: Prompt,
        tokenizer: &Tokenizer,
        generates: bool,
        limit: usize,
    ) -> Result<Self> {
        let mut next = self.clone();
        let is_chat = !self.messages.is_empty();
        let is_text = matches!(prompt, Prompt::Text { .. });
        match prompt {
            Prompt::Chat(messages) if messages.is_empty() && !is_chat => {
                return Err(Error::InvalidPrompt("the chat has no messages".into()));
            }
            Prompt::Chat(messages) if is_chat || self.tokens.is_empty() => {
                next.add_chat(messages, tokenizer, generates)?;
            }
            Prompt::Chat(_) => return Err(mixed()),
            prompt => match (self.encode(prompt, tokenizer)?, is_chat) {
                (tokens, false) => {
                    next.tokens.extend(&tokens);
                    if is_text && !tokens.is_empty() {
                        next.settled = next.tokens.len();
                    }
                }
                (tokens, true) if !tokens.is_empty() => return Err(mixed()),
                _ if self.is_answering => {}
                _ => next.add_chat(Vec::new(), tokenizer, generates)?,
            },
        }

        next.check(self, tokenizer, generates, limit)?;
        Ok(next)
    }

    /// The tokens that follow those that it shares with `earlier`.
    pub fn since(&self, earlier: &[u32]) -> &[u32] {
        let shared = self.tokens.iter().zip(earlier).take_while(|(a, b)| a == b);
        &self.tokens[shared.count()..]
    }

    /// The text of [`Self::since`], with its special tokens.
    pub fn text_since(&self, earlier: &[u32], tokenizer: &Tokenizer) -> Result<String> {
        tokenizer.decode(self.since(earlier))
    }

    /// Adds what the model generated. `text` is as the client got it.
    pub fn add_answer(&mut self, tokens: &[u32], text: &str, is_complete: bool) {
        self.tokens.extend(tokens);
        if let Some(last) = self.messages.last_mut().filter(|_| self.is_answering) {
            last.content.push_str(text);
            self.is_answering = !is_complete;
        }
    }

    /// The tokens that an answer's text runs on from: those that end on a whole character, and those
    /// that may not. In a chat, it runs on only from its own message.
    pub(crate) fn lead_in(&self) -> (&[u32], &[u32]) {
        let (settled, open) = self.tokens.split_at(self.settled);
        (
            if self.messages.is_empty() {
                settled
            } else {
                &[]
            },
            open,
        )
    }

    fn encode(&self, prompt: Prompt, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let vocabulary = tokenizer.vocabulary();
        let run = |name, token: Option<u32>, count| match token {
            None if count > 0 => Err(Error::InvalidPrompt(format!("it has no {name} token"))),
            _ if count > vocabulary.context => Err(too_long(count, 0, vocabulary.context)),
            _ => Ok(repeat_n(token.unwrap_or_default(), count)),
        };
        Ok(match prompt {
            Prompt::None | Prompt::Chat(_) => Vec::new(),
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text {
                text,
                starts,
                stops,
            } => {
                let before = run(
                    "beginning-of-sequence",
                    vocabulary.start_token,
                    starts.unwrap_or(0),
                )?;
                let after = run(
                    "end-of-sequence",
                    vocabulary.stop_tokens.first().copied(),
                    stops,
                )?;
                let tokens = tokenizer.encode(&text, starts.is_none() && self.tokens.is_empty())?;
                before.chain(tokens).chain(after).collect()
            }
        })
    }

    fn add_chat(
        &mut self,
        new: Vec<Message>,
        tokenizer: &Tokenizer,
        generates: bool,
    ) -> Result<()> {
        if new.iter().any(|message| message.role.is_empty()) {
            return Err(Error::InvalidPrompt("a message has no role".into()));
        }
        self.messages.extend(new);
        self.tokens = tokenizer.encode_chat(&self.messages, generates)?;
        (self.is_answering, self.settled) = (generates, self.tokens.len());
        self.messages.extend(generates.then(|| Message {
            role: "assistant".into(),
            content: String::new(),
        }));
        Ok(())
    }

    fn check(
        &self,
        earlier: &Self,
        tokenizer: &Tokenizer,
        generates: bool,
        limit: usize,
    ) -> Result<()> {
        let (total, new) = (self.tokens.len(), self.since(&earlier.tokens));
        if total + usize::from(generates) > limit {
            return Err(too_long(new.len(), total - new.len(), limit));
        }
        let size = tokenizer.vocabulary().size;
        match new.iter().find(|&&token| token as usize >= size) {
            Some(token) => Err(Error::InvalidPrompt(format!(
                "the prompt has the token {token}, but the model's tokens are below {size}"
            ))),
            None if total == 0 && generates => {
                Err(Error::InvalidPrompt("the prompt is empty".into()))
            }
            None => Ok(()),
        }
    }
}

fn too_long(new: usize, earlier: usize, limit: usize) -> Error {
    let held = match earlier {
        0 => String::new(),
        _ => format!(" on top of the {earlier} of earlier turns"),
    };
    Error::PromptTooLong(format!(
        "the prompt has {new} tokens{held}, but the context is limited to {limit}, the answer included"
    ))
}

fn mixed() -> Error {
    let problem = "chat messages and plain prompts can't share a context; reset it first";
    Error::InvalidPrompt(problem.into())
}
