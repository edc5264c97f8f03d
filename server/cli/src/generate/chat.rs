//! A chat with the person at the terminal.

use std::io::{self, Write};
use std::pin::pin;

use anyhow::{Context, Result};
use pteron_client::{ChatMessage, Completion, Conversation, Error, ErrorKind, Prompt};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::signal::ctrl_c;

use super::Model;
use super::output::Output;
use crate::table::printable_lines;

pub(super) async fn hold(model: &Model, output: Output) -> Result<()> {
    let mut chat = Chat {
        model,
        output,
        conversation: Some(model.module.conversation().await?),
        history: model.opening.clone().unwrap_or_default(),
    };
    let greeting = match model.opening {
        Some(_) => "/reset starts a new chat.",
        None => "The model continues each line by itself.",
    };
    writeln!(
        io::stderr(),
        "{greeting} Ctrl-C stops an answer, and Ctrl-D or /exit leaves."
    )?;

    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    loop {
        // Its first poll installs the handler, which must be there once the prompt shows.
        let line = tokio::select! {
            biased;
            _ = ctrl_c() => None,
            line = async {
                write!(io::stderr(), "> ")?;
                lines.next_line().await
            } => line.context("cannot read the line")?,
        };
        match line.as_deref().map(str::trim) {
            None => return Ok(writeln!(io::stderr())?),
            Some("/exit") => return Ok(()),
            Some("/reset") => chat.reset(),
            Some("") => {}
            Some(line) => match chat.say(line).await {
                Ok(()) => {}
                Err(error) => report(error.downcast()?)?,
            },
        }
    }
}

/// The chat goes on after a turn that failed.
fn report(error: Error) -> io::Result<()> {
    let advice = match error.kind() {
        ErrorKind::PromptTooLong => " (/reset starts a new chat)",
        _ => "",
    };
    writeln!(
        io::stderr(),
        "error: {}{advice}",
        printable_lines(error.message())
    )
}

struct Chat<'a> {
    model: &'a Model,
    output: Output,
    /// Unless its context is empty, it holds the history.
    conversation: Option<Conversation>,
    history: Vec<ChatMessage>,
}

impl Chat<'_> {
    fn reset(&mut self) {
        self.conversation = None;
        self.history = self.model.opening.clone().unwrap_or_default();
    }

    /// A server ends an idle conversation, and people are slow. So one that turns out to be lost
    /// before any of the answer has shown is begun again from the history.
    async fn say(&mut self, line: &str) -> Result<()> {
        let (mut answer, has_shown) = self.turn(line).await?;
        if is_lost(&answer) && !has_shown {
            answer = self.turn(line).await?.0;
        }
        let answer = answer?;
        self.output.figures(&answer)?;

        match self.model.opening {
            Some(_) => (self.history)
                .extend([ChatMessage::user(line), ChatMessage::assistant(answer.text)]),
            None => self.reset(),
        }
        Ok(())
    }

    /// Also says whether the turn is past repeating: some of it has shown, or it was interrupted.
    async fn turn(&mut self, line: &str) -> Result<(Result<Completion, Error>, bool)> {
        let mut interrupt = pin!(ctrl_c());
        let mut conversation = match self.conversation.take() {
            Some(conversation) => conversation,
            None => tokio::select! {
                opened = self.model.module.conversation() => opened?,
                _ = &mut interrupt => leave(),
            },
        };
        let unsent = match conversation.context_tokens() {
            0 => &self.history[..],
            _ => &[],
        };
        let prompt = match self.model.opening {
            Some(_) => Prompt::chat([unsent, &[ChatMessage::user(line)]].concat()),
            None => Prompt::text(line),
        };

        let mut turn = conversation.generate(prompt, &self.model.options).await?;
        let (mut has_shown, mut is_stopping) = (false, false);
        loop {
            tokio::select! {
                biased;
                _ = &mut interrupt => {
                    // A second one is the way out if the server has stopped answering.
                    if std::mem::replace(&mut is_stopping, true) {
                        leave();
                    }
                    turn.stop();
                    interrupt.set(ctrl_c());
                }
                chunk = turn.next() => match chunk {
                    Some(Ok(chunk)) => {
                        has_shown = true;
                        self.output.chunk(&chunk)?;
                    }
                    _ => break,
                },
            }
        }
        self.output.end_line()?;

        let answer = turn.finish().await;
        self.conversation = Some(conversation).filter(|_| !is_lost(&answer));
        Ok((answer, has_shown || is_stopping))
    }
}

fn is_lost(answer: &Result<Completion, Error>) -> bool {
    (answer.as_ref()).is_err_and(|error| error.kind() == ErrorKind::SessionLost)
}

fn leave() -> ! {
    let _ = writeln!(io::stderr());
    std::process::exit(130)
}
