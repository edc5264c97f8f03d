//! An answer on standard output, and its figures on standard error.

use std::io::{self, Write};
use std::time::Duration;

use pteron_client::{Completion, FinishReason, TextChunk};
use serde_json::json;

use crate::table::{printable, printable_lines};

pub(super) struct Output {
    is_json: bool,
    is_quiet: bool,
    is_mid_line: bool,
}

impl Output {
    pub(super) fn new(is_json: bool, is_quiet: bool) -> Self {
        Self {
            is_json,
            is_quiet,
            is_mid_line: false,
        }
    }

    /// A pipe too may end at a terminal, so only JSON has the text's control characters.
    pub(super) fn chunk(&mut self, chunk: &TextChunk) -> io::Result<()> {
        let text = printable_lines(&chunk.text);
        if self.is_json || text.is_empty() {
            return Ok(());
        }
        self.is_mid_line = !text.ends_with('\n');
        let mut out = io::stdout().lock();
        out.write_all(text.as_bytes())?;
        out.flush()
    }

    pub(super) fn end_line(&mut self) -> io::Result<()> {
        match std::mem::take(&mut self.is_mid_line) {
            true => writeln!(io::stdout()),
            false => Ok(()),
        }
    }

    pub(super) fn figures(&self, answer: &Completion) -> io::Result<()> {
        if self.is_json {
            writeln!(io::stdout(), "{}", as_json(answer))
        } else if self.is_quiet {
            Ok(())
        } else {
            writeln!(io::stderr(), "{}", summary(answer))
        }
    }
}

/// The first token comes of the prefill.
fn decode_rate(answer: &Completion) -> Option<f64> {
    let tokens = answer.generated_tokens.saturating_sub(1);
    (tokens > 0 && !answer.decode_time.is_zero())
        .then(|| f64::from(tokens) / answer.decode_time.as_secs_f64())
}

/// For JSON, and for people.
fn ending(reason: FinishReason) -> (&'static str, &'static str) {
    match reason {
        FinishReason::StopToken => ("stop_token", ""),
        FinishReason::StopString => ("stop_string", "; ended by --stop"),
        FinishReason::TokenLimit => ("token_limit", "; cut short by --max-new-tokens"),
        FinishReason::ContextFull => ("context_full", "; cut short, as the context is full"),
        FinishReason::Stopped => ("stopped", "; stopped"),
        _ => ("other", "; cut short by the server"),
    }
}

fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

fn summary(answer: &Completion) -> String {
    let rate = decode_rate(answer).map(|rate| format!(" at {rate:.1}/s"));
    format!(
        "[{} tokens read in {:.0} ms, {} generated{}, on {}{}]",
        answer.prompt_tokens,
        millis(answer.prefill_time),
        answer.generated_tokens,
        rate.unwrap_or_default(),
        printable(&answer.device),
        ending(answer.finish_reason).1
    )
}

fn as_json(answer: &Completion) -> String {
    let json = json!({
        "text": answer.text,
        "finish_reason": ending(answer.finish_reason).0,
        "stop_string": answer.stop_string,
        "version": answer.version,
        "device": answer.device,
        "prompt_tokens": answer.prompt_tokens,
        "generated_tokens": answer.generated_tokens,
        "context_tokens": answer.context_tokens,
        "queue_ms": millis(answer.queue_time),
        "prefill_ms": millis(answer.prefill_time),
        "decode_ms": millis(answer.decode_time),
        "tokens_per_second": decode_rate(answer),
    });
    // JSON itself escapes only the controls below the space, and terminals act on later ones too.
    let escape = |letter: char| match letter.is_control() {
        true => format!("\\u{:04x}", u32::from(letter)),
        false => letter.into(),
    };
    json.to_string().chars().map(escape).collect()
}
