//! Keeps the tokens that mark a chat's turns out of its messages, where their text is only text.

use aho_corasick::{AhoCorasick, BuildError};
use tokenizers::{AddedToken, Model, OffsetType, PreTokenizer, Tokenizer};

use crate::Message;

/// Goes inside a token's text, so that the token is not found there, and is taken out again before
/// that text is encoded. Unicode sets it aside for such uses.
const SPOILER: char = '\u{fdd0}';

pub(crate) struct Controls {
    finder: AhoCorasick,
    /// For each of the finder's patterns.
    is_special: Vec<bool>,
}

impl Controls {
    /// The special tokens, and the other added ones that are `listed`, or else in the `template`.
    pub(crate) fn new(
        tokenizer: &Tokenizer,
        template: &str,
        listed: Option<&[String]>,
    ) -> Result<Self, BuildError> {
        let is_control = |token: &&AddedToken| match listed {
            _ if token.content.trim().is_empty() => false,
            Some(listed) => token.special || listed.contains(&token.content),
            None => token.special || template.contains(&token.content),
        };
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let controls: Vec<_> = added.values().filter(is_control).collect();
        Ok(Self {
            finder: AhoCorasick::new(controls.iter().map(|token| &token.content))?,
            is_special: controls.iter().map(|token| token.special).collect(),
        })
    }

    /// The assistant keeps those that aren't special, such as `</think>`: the model writes them, and
    /// templates look for them in its earlier answers.
    pub(crate) fn spoil(&self, Message { role, content }: &Message) -> Message {
        Message {
            role: self.spoil_text(role, false),
            content: self.spoil_text(content, role == "assistant"),
        }
    }

    fn spoil_text(&self, text: &str, only_special: bool) -> String {
        let found = self.finder.find_overlapping_iter(text);
        let found = found.filter(|found| !only_special || self.is_special[found.pattern()]);
        let mut starts: Vec<_> = found.map(|found| found.start()).collect();
        starts.sort_unstable();

        let mut spoiled = String::with_capacity(text.len());
        for (at, c) in text.char_indices() {
            spoiled.push(c);
            if starts.binary_search(&at).is_ok() {
                spoiled.push(SPOILER);
            }
        }
        spoiled
    }
}

/// Encodes what a template made of spoiled messages.
pub(crate) fn encode(tokenizer: &Tokenizer, text: &str) -> tokenizers::Result<Vec<u32>> {
    let added = tokenizer.get_added_vocabulary();
    let mut parts = added.extract_and_normalize(tokenizer.get_normalizer(), text);
    parts.normalize(|part| {
        if part.get().contains(SPOILER) {
            part.filter(|c| c != SPOILER);
        }
        Ok(())
    })?;
    if let Some(splitter) = tokenizer.get_pre_tokenizer() {
        splitter.pre_tokenize(&mut parts)?;
    }
    parts.tokenize(|part| tokenizer.get_model().tokenize(part.get()))?;
    let encoding = parts.into_encoding(None, 0, OffsetType::None)?;
    Ok(encoding.get_ids().into())
}
