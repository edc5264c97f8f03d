//! Turns generated tokens into text, piece by piece.

use std::char::REPLACEMENT_CHARACTER;
use std::mem;
use std::sync::Arc;

use crate::{Context, Result, Tokenizer};

/// Stands for the text before an answer, whose first token may lose its space if there is none. The
/// real text won't do, since its last tokens can begin within a character.
const EARLIER_TEXT: &str = "a";
/// A run of this many broken characters is taken for what it is, and not waited on.
const MAX_BROKEN: usize = 16;

/// The text of one answer, which ends before its first stop string.
pub struct Answer {
    characters: Characters,
    stops: Vec<String>,
    /// What may be the beginning of a stop string.
    held: String,
    stopped_by: Option<usize>,
}

impl Answer {
    /// For the tokens that follow `context`. No stop string may be empty.
    pub fn new(tokenizer: Arc<Tokenizer>, context: &Context, stops: Vec<String>) -> Result<Self> {
        let (settled, open) = context.lead_in();
        let window = match settled.iter().any(|&token| tokenizer.has_text(token)) {
            true => tokenizer.encode(EARLIER_TEXT, false)?,
            false => Vec::new(),
        };
        let mut characters = Characters {
            tokenizer,
            settled: window.len(),
            window,
            given: 0,
        };
        for &token in open {
            characters.push(token)?;
        }
        Ok(Self {
            characters,
            stops,
            held: String::new(),
            stopped_by: None,
        })
    }

    /// The text that is now sure to be part of the answer.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.held += &self.characters.push(token)?;

        // The one that is complete first, so that it doesn't matter where tokens end.
        let find = |(which, stop): (usize, &String)| {
            let start = self.held.find(stop)?;
            Some((start + stop.len(), start, which))
        };
        if let Some((_, start, which)) = self.stops.iter().enumerate().filter_map(find).min() {
            self.stopped_by = Some(which);
            self.held.truncate(start);
            return Ok(mem::take(&mut self.held));
        }

        let may_stop = |&at: &usize| {
            self.stops
                .iter()
                .any(|stop| stop.starts_with(&self.held[at..]))
        };
        let unsure = self.held.char_indices().map(|(at, _)| at).find(may_stop);
        Ok(self
            .held
            .drain(..unsure.unwrap_or(self.held.len()))
            .collect())
    }

    /// The stop string that ended it.
    pub fn stopped_by(&self) -> Option<&str> {
        self.stopped_by.map(|which| &*self.stops[which])
    }

    /// What was held back in vain, now that no more tokens follow. Half a character is left out.
    pub fn finish(&mut self) -> String {
        mem::take(&mut self.held)
    }
}

/// Decodes a sliding window of tokens. Bytes that are not yet a character decode as U+FFFD.
///
/// The library's own stream fails for good on a stray byte, where a tokenizer falls back on bytes.
struct Characters {
    tokenizer: Arc<Tokenizer>,
    window: Vec<u32>,
    /// How many of those have had all their text given.
    settled: usize,
    /// The bytes given of the others' text.
    given: usize,
}

impl Characters {
    fn push(&mut self, token: u32) -> Result<String> {
        if !self.tokenizer.has_text(token) {
            return Ok(String::new());
        }
        self.window.push(token);

        let (settled, open) = self.window.split_at(self.settled);
        let before = self.tokenizer.decode(settled)?;
        let text = match self.tokenizer.decode(&self.window)?.strip_prefix(&before) {
            Some(text) => text.to_owned(),
            None => self.tokenizer.decode(open)?,
        };

        let whole = text.trim_end_matches(REPLACEMENT_CHARACTER);
        let broken = (text.len() - whole.len()) / REPLACEMENT_CHARACTER.len_utf8();
        if (1..MAX_BROKEN).contains(&broken) {
            let new = whole.get(self.given..).unwrap_or_default();
            self.given += new.len();
            return Ok(new.into());
        }
        self.window.drain(..self.settled);
        self.settled = self.window.len();
        Ok(text
            .get(mem::take(&mut self.given)..)
            .unwrap_or_default()
            .into())
    }
}
