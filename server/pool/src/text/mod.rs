//! Language models, which generate text for many conversations at once.
//!
//! A [`Generation`] turns its prompt into tokens, and hands them to its replica's `batch` as a
//! `row`. A lane draws the tokens, and the generation turns them into text as it is read. So the
//! lanes never see text, and never wait for a reader.

mod batch;
mod budget;
mod conversation;
mod generation;
mod load;
mod options;
mod row;
mod steps;

use std::sync::Arc;

use pteron_devices::Lease;
use pteron_runtime::Decoder;
use pteron_text::{Answer, Context, Prompt, Tokenizer, Vocabulary};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

pub use conversation::Conversation;
pub(crate) use generation::Admitted;
pub use generation::{Chunk, Finish, FinishReason, Generation, Output};
pub(crate) use load::{TextFiles, is_language_model, warm_up};
pub use options::TextOptions;
pub(crate) use row::{Cache, Seat};

use crate::replica::Replica;
use crate::{Error, Reason, Result};

/// A text model as clients see it.
#[derive(Clone, Debug, PartialEq)]
pub struct TextDescription {
    pub vocabulary: Vocabulary,
    pub has_chat_template: bool,
}

/// What a replica has in order to generate.
pub(crate) struct TextModel {
    tokenizer: Arc<Tokenizer>,
    /// Tokenizing takes a thread, and a hundred times the text's memory.
    tokenizing: Arc<Semaphore>,
    batch: batch::Batch,
    _lease: Lease,
}

/// A prompt, as the tokenizer leaves it.
struct Prepared {
    context: Context,
    prompt_tokens: usize,
    echo: Option<Chunk>,
    answer: Answer,
}

impl TextModel {
    /// Adds a prompt to a context, off the I/O threads.
    async fn prepare(
        &self,
        earlier: Arc<Context>,
        prompt: Prompt,
        options: &TextOptions,
    ) -> Result<Prepared> {
        let (tokenizer, options) = (self.tokenizer.clone(), options.clone());
        let permit = self.tokenizing.clone().acquire_owned().await;
        let prepare = move || {
            let _permit = permit;
            let given = match &prompt {
                Prompt::Text { text, .. } if options.echo => Some(text.clone()),
                _ => None,
            };
            let limit = options.context_limit(tokenizer.vocabulary());
            let context = earlier.with(prompt, &tokenizer, options.generates(), limit)?;

            let added = context.since(earlier.tokens());
            let echo = match options.echo {
                true => Some(Chunk {
                    text: given
                        .map_or_else(|| context.text_since(earlier.tokens(), &tokenizer), Ok)?,
                    tokens: added.into(),
                    is_prompt: true,
                }),
                false => None,
            };
            Ok(Prepared {
                prompt_tokens: added.len(),
                answer: Answer::new(tokenizer, &context, options.stop)?,
                echo,
                context,
            })
        };
        spawn_blocking(prepare).await?
    }
}

impl Replica {
    /// Or why it generates no text.
    pub(crate) fn text(&self) -> Result<(&TextModel, &dyn Decoder)> {
        match &self.text {
            Some(text) => Ok((text, self.model.decoder()?)),
            None => {
                let problem = self.description.text_problem.as_deref();
                let problem = problem.unwrap_or("it is not a language model");
                Err(Error::new(Reason::NotATextModel, problem))
            }
        }
    }

    /// The generations that have begun here and not ended.
    pub(crate) fn generating(&self) -> usize {
        self.text.as_ref().map_or(0, |text| text.batch.running())
    }
}

impl From<pteron_text::Error> for Error {
    fn from(error: pteron_text::Error) -> Self {
        let reason = match error {
            pteron_text::Error::Damaged(_) => Reason::DamagedModel,
            pteron_text::Error::InvalidPrompt(_) => Reason::InvalidInput,
            pteron_text::Error::PromptTooLong(_) => Reason::PromptTooLong,
        };
        Self::new(reason, error.to_string())
    }
}
