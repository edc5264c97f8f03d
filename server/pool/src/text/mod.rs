//! Language models, which generate text for many conversations at once.
//!
//! A [`Generation`] turns its prompt into tokens, and hands them to its replica's `batch` as a
//! `row`. A lane draws the tokens, and the generation turns them into text as it is read. So the
//! lanes never see text, and never wait for a reader.

mod batch;
mod conversation;
mod generation;
mod load;
mod options;
mod row;
mod steps;

use std::sync::Arc;

use pteron_devices::Lease;
use pteron_runtime::Decoder;
use pteron_text::{Context, Prompt, Tokenizer, Vocabulary};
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

impl TextModel {
    /// Adds a prompt to a context, off the I/O threads.
    async fn extend(
        &self,
        context: Arc<Context>,
        prompt: Prompt,
        options: &TextOptions,
    ) -> Result<Context> {
        let (tokenizer, generates) = (self.tokenizer.clone(), options.generates());
        let limit = options.context_limit(tokenizer.vocabulary());
        let permit = self.tokenizing.clone().acquire_owned().await;
        let extend = move || {
            let _permit = permit;
            context.with(prompt, &tokenizer, generates, limit)
        };
        Ok(spawn_blocking(extend).await??)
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
