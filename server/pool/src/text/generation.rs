//! One answer, as its caller reads it.

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use pteron_text::{Answer, Context, Prompt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

use super::conversation::Transcript;
use super::row::{Cache, Event, Goal, Row, Seat};
use super::{Conversation, Prepared, TextOptions};
use crate::error::contain;
use crate::loader::Loader;
use crate::replica::Handle;
use crate::repository::Source;
use crate::request::{Record, within};
use crate::session::{DEVICE_FAILED, lost};
use crate::version::Place;
use crate::{Error, Reason, Result, lock, session_table};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Chunk(Chunk),
    /// Nothing follows it.
    Finish(Finish),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// It may lag behind the tokens.
    pub text: String,
    pub tokens: Vec<u32>,
    /// Whether it is the echo.
    pub is_prompt: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    StopToken,
    StopString(String),
    TokenLimit,
    ContextFull,
    /// By [`Generation::stop`].
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finish {
    pub reason: FinishReason,
    pub prompt_tokens: usize,
    /// With any stop token.
    pub generated_tokens: usize,
    pub context_tokens: usize,
    /// From the request's arrival to its first step, from then to its first token, and on to its last.
    pub queue: Duration,
    pub prefill: Duration,
    pub decode: Duration,
}

/// What a generation has been granted.
pub(crate) struct Admitted {
    pub(crate) seat: Seat,
    pub(crate) replica: Handle,
    pub(crate) place: Place,
    /// None in a conversation, which has one.
    pub(crate) quota: Option<session_table::Place>,
    pub(crate) record: Record,
    /// Whether it may go to another device if its own fails.
    pub(crate) may_move: bool,
}

#[derive(Default)]
struct Times {
    first_step: Option<Instant>,
    /// Or the end of a prefill.
    first_token: Option<Instant>,
    last_token: Option<Instant>,
}

enum Stage {
    Running(UnboundedReceiver<Event>),
    Ending(FinishReason),
}

/// Dropping it before its [`Output::Finish`] cancels it, and leaves its conversation as it was.
pub struct Generation {
    stage: Stage,
    echo: Option<Chunk>,
    /// With the prompt, and without the answer.
    context: Context,
    transcript: Option<Transcript>,
    answer: Answer,
    tokens: Vec<u32>,
    text: String,
    prompt_tokens: usize,
    max_new_tokens: Option<usize>,
    goal: Goal,
    times: Times,
    _quota: Option<session_table::Place>,
    record: Record,
    device: String,
    /// What it takes to go on elsewhere, if it may.
    mover: Option<(Arc<Loader>, Arc<Source>)>,
}

impl Generation {
    pub(crate) async fn start(
        loader: &Arc<Loader>,
        mut admitted: Admitted,
        conversation: Option<&Conversation>,
        prompt: Prompt,
        options: TextOptions,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let (replica, transcript) = (
            admitted.replica,
            conversation.map(|it| it.transcript.clone()),
        );
        let (text, _) = replica.text()?;
        let earlier = transcript.as_ref().map(|it| lock(it).clone());
        let prepared = text.prepare(earlier.unwrap_or_default(), prompt, &options);
        let Prepared {
            context,
            prompt_tokens,
            echo,
            answer,
        } = prepared.await?;

        let vocabulary = text.tokenizer.vocabulary();
        let wanted = (options.max_new_tokens)
            .map_or(usize::MAX, |new| new.saturating_add(context.tokens().len()));
        let goal = Goal {
            sampling: options.generates().then_some(options.sampling),
            stop_tokens: match options.ignore_stop_tokens {
                true => Vec::new(),
                false => vocabulary.stop_tokens.clone(),
            },
            length: options.context_limit(vocabulary).min(wanted),
            priority: options.priority,
            deadline,
        };

        (admitted.seat.cache()).turn_to(context.tokens().into(), goal.sampling.is_some());
        let (row, events) = Row::new(
            admitted.seat,
            goal.clone(),
            replica.clone(),
            Some(admitted.place),
        );
        text.batch.add(row, &replica, loader);
        Ok(Self {
            stage: Stage::Running(events),
            prompt_tokens,
            echo,
            context,
            transcript,
            answer,
            tokens: Vec::new(),
            text: String::new(),
            max_new_tokens: options.max_new_tokens,
            goal,
            times: Times::default(),
            _quota: admitted.quota,
            record: admitted.record,
            device: replica.device.name().into(),
            mover: (admitted.may_move).then(|| (loader.clone(), replica.source.clone())),
        })
    }

    pub fn model(&self) -> &str {
        &self.record.version.name
    }

    pub fn version(&self) -> u64 {
        self.record.version.number
    }

    /// Where it runs, or last did.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The moment from which [`Finish::queue`] counts.
    pub fn arrived(&self) -> std::time::Instant {
        self.record.arrived.into_std()
    }

    /// Ends it with the tokens that have been read.
    pub fn stop(&mut self) {
        if let Stage::Running(_) = self.stage {
            self.stage = Stage::Ending(FinishReason::Stopped);
        }
    }

    /// In a conversation, the future may be dropped and nothing is lost.
    pub async fn next(&mut self) -> Result<Output> {
        let output = self.read().await;
        output.map_err(|error| error.in_model(self.model()))
    }

    async fn read(&mut self) -> Result<Output> {
        loop {
            // The echo waits for the first step, so that a refusal comes before any output.
            let has_begun =
                self.times.first_step.is_some() || matches!(self.stage, Stage::Ending(_));
            if let Some(echo) = self.echo.take_if(|_| has_begun) {
                return Ok(Output::Chunk(echo));
            }
            let events = match &mut self.stage {
                Stage::Running(events) => events,
                Stage::Ending(reason) => {
                    let (reason, held) = (reason.clone(), self.answer.finish());
                    return Ok(match held.is_empty() {
                        true => Output::Finish(self.finish(reason)),
                        false => self.chunk(held, Vec::new()),
                    });
                }
            };

            let dropped = || Error::new(Reason::Internal, "the lane dropped the generation");
            let event = async { events.recv().await.ok_or_else(dropped) };
            let event = within(self.goal.deadline, pin!(event)).await?;
            match event {
                Event::Began(at) => self.began(at),
                Event::Drew { token, at, is_last } => {
                    if let Some(text) = self.drew(token, at, is_last)? {
                        return Ok(self.chunk(text, vec![token]));
                    }
                }
                Event::Read(at) => {
                    self.times.first_token = Some(at);
                    self.stage = Stage::Ending(FinishReason::TokenLimit);
                }
                Event::Failed(error) if error.reason == Reason::DeviceLost => {
                    within(self.goal.deadline, pin!(self.move_on(error))).await?;
                }
                Event::Failed(error) => return Err(error),
            }
        }
    }

    fn began(&mut self, at: Instant) {
        if self.times.first_step.is_none() {
            self.times.first_step = Some(at);
            lock(&self.record.version.statistics).prompt_tokens += self.prompt_tokens as u64;
        }
    }

    /// The token's text, unless it is a stop token.
    fn drew(&mut self, token: u32, at: Instant, is_last: bool) -> Result<Option<String>> {
        self.times.first_token.get_or_insert(at);
        self.times.last_token = Some(at);
        self.tokens.push(token);
        lock(&self.record.version.statistics).generated_tokens += 1;
        if self.goal.stop_tokens.contains(&token) {
            self.stage = Stage::Ending(FinishReason::StopToken);
            return Ok(None);
        }

        let text = contain(|| Ok(self.answer.push(token)?))?;
        self.stage = Stage::Ending(match self.answer.stopped_by() {
            Some(stop) => FinishReason::StopString(stop.into()),
            None if !is_last => return Ok(Some(text)),
            None if self.max_new_tokens == Some(self.tokens.len()) => FinishReason::TokenLimit,
            None => FinishReason::ContextFull,
        });
        Ok(Some(text))
    }

    fn chunk(&mut self, text: String, tokens: Vec<u32>) -> Output {
        self.text += &text;
        Output::Chunk(Chunk {
            text,
            tokens,
            is_prompt: false,
        })
    }

    /// Has another device read all the tokens so far, and go on from them.
    async fn move_on(&mut self, error: Error) -> Result<()> {
        let (loader, source) = match &self.mover {
            Some(mover) => mover,
            None if self.transcript.is_some() => return Err(lost(DEVICE_FAILED)),
            None => return Err(error),
        };
        let replica = loader.acquire(&self.record.version, None).await?;
        let Some((text, decoder)) = replica.text().ok().filter(|_| replica.source == *source)
        else {
            return Err(error);
        };

        let mut cache = Cache::open(decoder);
        cache.turn_to([self.context.tokens(), &self.tokens].concat(), false);
        let (row, events) = Row::new(Seat::Own(cache), self.goal.clone(), replica.clone(), None);
        text.batch.add(row, &replica, loader);
        (self.stage, self.device) = (Stage::Running(events), replica.device.name().into());
        Ok(())
    }

    fn finish(&mut self, reason: FinishReason) -> Finish {
        let began = self.times.first_step.unwrap_or_else(Instant::now);
        let first = self.times.first_token.unwrap_or_else(Instant::now);
        let (queue, last) = (
            began - self.record.arrived,
            self.times.last_token.unwrap_or(first),
        );
        self.record.answer(queue, last - began);

        let mut context = mem::take(&mut self.context);
        let is_complete = matches!(
            reason,
            FinishReason::StopToken | FinishReason::StopString(_)
        );
        context.add_answer(&self.tokens, &self.text, is_complete);
        let context_tokens = context.tokens().len();
        if let Some(transcript) = self.transcript.take() {
            *lock(&transcript) = Arc::new(context);
        }
        Finish {
            reason,
            prompt_tokens: self.prompt_tokens,
            generated_tokens: self.tokens.len(),
            context_tokens,
            queue,
            prefill: first - began,
            decode: last - first,
        }
    }
}
