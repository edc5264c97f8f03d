//! A prompt from standard input.

use std::io::Read;

use anyhow::{Context, Result, ensure};

/// Some four million tokens, which no context holds.
const LIMIT_MIB: u64 = 16;

/// Without what an editor or `echo` adds: a byte order mark, carriage returns and the last newline.
pub(super) fn read(input: impl Read) -> Result<String> {
    let (mut bytes, limit) = (Vec::new(), LIMIT_MIB << 20);
    let count = input.take(limit + 1).read_to_end(&mut bytes);
    let count = count.context("cannot read the prompt")?;
    ensure!(
        count as u64 <= limit,
        "the prompt is past the limit of {LIMIT_MIB} MiB"
    );

    let text = String::from_utf8(bytes).context("the prompt is not UTF-8")?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    Ok(text.strip_suffix('\n').unwrap_or(&text).into())
}
