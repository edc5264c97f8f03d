//! A generation as a lane sees it: tokens, their cache, and whom to tell of the next.

use pteron_runtime::{Conversation, Decoder, Sampling};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::replica::Handle;
use crate::session::Turn;
use crate::version::Place;
use crate::{Error, Priority};

/// Tokens, of which a device has read the first. What it has read can be dropped and read again.
pub(crate) struct Cache {
    pub(crate) read: Box<dyn Conversation>,
    pub(super) tokens: Vec<u32>,
}

impl Cache {
    pub(crate) fn open(decoder: &dyn Decoder) -> Self {
        let (read, tokens) = (decoder.open(), Vec::new());
        Self { read, tokens }
    }

    /// Takes other tokens, and keeps what it has read of them. If one is to be drawn after them, the
    /// last stays unread, since only reading it gives the logits.
    pub(super) fn turn_to(&mut self, tokens: Vec<u32>, draws: bool) {
        let kept = &tokens[..tokens.len() - usize::from(draws)];
        let shared = self.tokens.iter().zip(kept).take_while(|(a, b)| a == b);
        self.read.truncate(shared.count().min(self.read.length()));
        self.tokens = tokens;
    }

    pub(super) fn unread(&self) -> usize {
        self.tokens.len() - self.read.length()
    }
}

/// Where a row's cache is kept.
pub(crate) enum Seat {
    Own(Cache),
    /// The session's next turn waits until the row has ended, even if its caller has left.
    Session(Turn),
}

impl Seat {
    pub(super) fn cache(&mut self) -> &mut Cache {
        match self {
            Self::Own(cache) => cache,
            Self::Session(turn) => turn.cache_mut().expect("a conversation has a cache"),
        }
    }
}

/// What to draw, and for how long.
#[derive(Clone)]
pub(super) struct Goal {
    /// None if the tokens are only to be read.
    pub(super) sampling: Option<Sampling>,
    pub(super) stop_tokens: Vec<u32>,
    /// The most tokens in all.
    pub(super) length: usize,
    pub(super) priority: Priority,
    pub(super) deadline: Option<Instant>,
}

pub(super) enum Event {
    Began(Instant),
    Drew {
        token: u32,
        at: Instant,
        is_last: bool,
    },
    /// The end of a row that draws nothing.
    Read(Instant),
    Failed(Error),
}

pub(super) struct Row {
    /// Before `_replica`, from which it is leased.
    pub(super) seat: Seat,
    pub(super) goal: Goal,
    /// The context's limit bounds what it can hold.
    pub(super) events: mpsc::UnboundedSender<Event>,
    place: Option<Place>,
    pub(super) has_begun: bool,
    /// Since when only memory has kept it from running.
    pub(super) short_since: Option<Instant>,
    /// Once this is set, the row leaves before the next step.
    pub(super) last_event: Option<Event>,
    _replica: Handle,
}

impl Row {
    pub(super) fn new(
        seat: Seat,
        goal: Goal,
        replica: Handle,
        place: Option<Place>,
    ) -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (events, receiver) = mpsc::unbounded_channel();
        let row = Self {
            seat,
            goal,
            events,
            place,
            has_begun: false,
            short_since: None,
            last_event: None,
            _replica: replica,
        };
        (row, receiver)
    }

    pub(super) fn begin(&mut self) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.place = None;
            let now = Instant::now();
            let _ = self.events.send(Event::Began(now));
            // A prefill may bring nothing that has not been read.
            self.advance(None, now);
        }
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.last_event.get_or_insert(Event::Failed(error));
    }

    /// After a step that it was in, or room for its first.
    pub(super) fn advance(&mut self, drawn: Option<u32>, at: Instant) {
        self.short_since = None;
        let cache = self.seat.cache();
        match drawn {
            Some(token) => {
                cache.tokens.push(token);
                let is_last = cache.tokens.len() >= self.goal.length
                    || self.goal.stop_tokens.contains(&token);
                let event = Event::Drew { token, at, is_last };
                match is_last {
                    true => self.last_event = Some(event),
                    false => drop(self.events.send(event)),
                }
            }
            None if cache.unread() == 0 => self.last_event = Some(Event::Read(at)),
            None => {}
        }
    }

    /// Gives up all that it holds, and only then says so.
    pub(super) fn end(mut self) {
        let read = &mut self.seat.cache().read;
        read.truncate(read.length());
        let (events, last) = (self.events.clone(), self.last_event.take());
        drop(self);
        if let Some(last) = last {
            let _ = events.send(last);
        }
    }
}
