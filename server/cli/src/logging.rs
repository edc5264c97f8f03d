//! The log, on standard error.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::table::printable_lines;

/// The target of what a text log would not hold, and so is written at any level.
const ALWAYS: &str = "always";

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Pteron's own events at `level`, and its libraries' only from warnings up.
fn filter(level: LevelFilter) -> Targets {
    Targets::new()
        .with_target("pteron", level)
        .with_target(ALWAYS, LevelFilter::ERROR)
        .with_default(level.min(LevelFilter::WARN))
}

pub(crate) fn start(level: LevelFilter) {
    let lines = fmt::layer().with_target(false).with_writer(io::stderr);
    tracing_subscriber::registry()
        .with(lines)
        .with(filter(level))
        .init();
}

/// From here on, nothing but JSON is written to standard error.
pub(crate) fn start_json(level: LevelFilter) {
    let lines = fmt::layer()
        .json()
        .flatten_event(true)
        .with_current_span(false)
        .with_span_list(false);
    let lines = lines.with_target(false).with_writer(io::stderr);
    tracing_subscriber::registry()
        .with(lines)
        .with(filter(level))
        .init();

    IS_JSON.store(true, Relaxed);
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = Backtrace::capture();
        let backtrace =
            (backtrace.status() == BacktraceStatus::Captured).then(|| backtrace.to_string());
        tracing::error!(target: ALWAYS, reason = %panic, backtrace, "panicked");
    }));
}

/// Reports the error that ends the process.
pub(crate) fn last_words(error: &anyhow::Error) {
    match IS_JSON.load(Relaxed) {
        true => tracing::error!(target: ALWAYS, reason = format!("{error:#}"), "stopped"),
        false => eprintln!("error: {}", printable_lines(&format!("{error:#}"))),
    }
}
