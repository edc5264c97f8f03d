//! Between text and a language model's tokens: tokenizers, chat templates and stop strings.
//!
//! Private to Pteron. Depends on no other Pteron crate.

#![forbid(unsafe_code)]

mod answer;
mod config;
mod context;
mod controls;
mod template;
mod tokenizer;

pub use answer::Answer;
pub use context::{Context, Message, Prompt};
pub use tokenizer::{Files, Tokenizer, Vocabulary};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The model's files are at fault.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    InvalidPrompt(String),
    #[error("{0}")]
    PromptTooLong(String),
}

/// A file's text. Editors on Windows begin it with a byte order mark.
fn read_text<'a>(file: &str, bytes: &'a [u8]) -> Result<&'a str> {
    let text = str::from_utf8(bytes).map_err(|error| {
        let at = error.valid_up_to();
        Error::Damaged(format!(
            "byte {at} of {file} is not UTF-8; save it as UTF-8"
        ))
    })?;
    Ok(text.trim_start_matches('\u{feff}'))
}
