use std::time::Duration;

use pteron_runtime::Sampling;
use pteron_text::Vocabulary;

use crate::{Error, Holder, Priority, Result};

const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;

/// How a generation chooses tokens, and when it ends.
#[derive(Clone, Debug)]
pub struct TextOptions {
    /// With 0, the prompt is only read.
    pub max_new_tokens: Option<usize>,
    /// Counts only if it is below the model's own.
    pub max_context_tokens: Option<usize>,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub ignore_stop_tokens: bool,
    /// Whether the prompt comes back first.
    pub echo: bool,
    pub priority: Priority,
    pub timeout: Option<Duration>,
    /// Outside a conversation, a generation counts as one of this holder's sessions.
    pub holder: Holder,
}

impl Default for TextOptions {
    fn default() -> Self {
        Self {
            max_new_tokens: None,
            max_context_tokens: None,
            sampling: Sampling::GREEDY,
            stop: Vec::new(),
            ignore_stop_tokens: false,
            echo: false,
            priority: Priority::default(),
            timeout: None,
            holder: Holder::default(),
        }
    }
}

impl TextOptions {
    pub(super) fn generates(&self) -> bool {
        self.max_new_tokens != Some(0)
    }

    pub(super) fn context_limit(&self, vocabulary: &Vocabulary) -> usize {
        (self.max_context_tokens.unwrap_or(usize::MAX)).min(vocabulary.context)
    }

    pub fn check(&self) -> Result<()> {
        let Sampling {
            temperature, top_p, ..
        } = self.sampling;
        let longest = self.stop.iter().map(String::len).max().unwrap_or_default();
        let problem = if !(0.0..=f32::MAX).contains(&temperature) {
            format!("temperature is {temperature}, but it must be a number from 0 up")
        } else if !(0.0..=1.0).contains(&top_p) {
            format!("top_p is {top_p}, but it must be from 0 to 1")
        } else if self.stop.len() > MAX_STOPS {
            format!(
                "stop has {} strings, but the limit is {MAX_STOPS}",
                self.stop.len()
            )
        } else if longest > MAX_STOP_BYTES {
            format!("stop has a string of {longest} bytes, but the limit is {MAX_STOP_BYTES}")
        } else if self.stop.iter().any(String::is_empty) {
            "stop has an empty string".into()
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}
