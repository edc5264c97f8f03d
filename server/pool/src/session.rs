//! State that outlives a call, and the order in which calls reach it.
//!
//! A call either takes effect and is answered, or has no effect, or ends its session. So a client
//! never goes on from a state that it doesn't know about.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use pteron_runtime::State;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, watch};
use tokio::time::Instant;

use crate::replica::Replica;
use crate::session_table::{Key, SessionTable};
use crate::slot::{Slot, Version};
use crate::{Error, Reason, lock};

/// What an open session holds.
pub(crate) struct Contents {
    pub(crate) slot: Arc<Slot>,
    pub(crate) replica: Arc<Replica>,
    /// None for a model that has no state.
    pub(crate) state: Option<Box<dyn State>>,
}

pub(crate) struct Live {
    pub(crate) key: Key,
    pub(crate) version: Arc<Version>,
    /// None until the first turn fills it, and again after the end. The lock is fair, which is
    /// what keeps calls in order.
    contents: Arc<tokio::sync::Mutex<Option<Contents>>>,
    ended: watch::Sender<Option<Error>>,
    last_used: Mutex<Instant>,
    table: Weak<SessionTable>,
    _place: OwnedSemaphorePermit,
}

impl Live {
    pub(crate) fn new(
        key: Key,
        version: Arc<Version>,
        table: Weak<SessionTable>,
        place: OwnedSemaphorePermit,
    ) -> Self {
        Self {
            key,
            version,
            contents: Arc::default(),
            ended: watch::Sender::new(None),
            last_used: Mutex::new(Instant::now()),
            table,
            _place: place,
        }
    }

    /// Waits until every earlier call is over.
    pub(crate) async fn turn(self: Arc<Self>) -> Result<Turn, Error> {
        let turn = Turn {
            contents: self.contents.clone().lock_owned().await,
            session: self,
            ends_with: None,
        };
        let ended = turn.session.ended.borrow().clone();
        ended.map_or(Ok(turn), Err)
    }

    /// For how long no call has run or waited.
    pub(crate) fn idle_time(&self) -> Option<Duration> {
        let _idle = self.contents.try_lock().ok()?;
        Some(lock(&self.last_used).elapsed())
    }

    /// Refuses every later call with `why`. The state is freed once no call is using it.
    pub(crate) fn end(&self, why: &str) {
        let error = lost(why).in_model(&self.version.name);
        self.ended.send_modify(|ended| {
            ended.get_or_insert(error);
        });
        if let Ok(mut contents) = self.contents.try_lock() {
            *contents = None;
        }
        if let Some(table) = self.table.upgrade() {
            table.remove(self);
        }
    }

    /// Waits for the end, and says why it came.
    pub(crate) async fn until_ended(&self) -> Error {
        let mut ended = self.ended.subscribe();
        let why = ended.wait_for(Option::is_some).await;
        (why.ok().and_then(|why| why.clone())).unwrap_or_else(|| lost("it was closed"))
    }
}

pub(crate) fn lost(why: &str) -> Error {
    let message = format!("the session has ended and its state is gone: {why}");
    Error::new(Reason::SessionLost, message)
}

/// One call's hold on its session. It goes to the lane with the call, so the next call waits even
/// if this one's caller has left.
pub(crate) struct Turn {
    pub(crate) contents: OwnedMutexGuard<Option<Contents>>,
    pub(crate) session: Arc<Live>,
    /// Why the session ends, if the turn is dropped as things stand.
    pub(crate) ends_with: Option<&'static str>,
}

impl Turn {
    pub(crate) fn state(&mut self) -> Option<&mut dyn State> {
        self.contents.as_mut()?.state.as_deref_mut()
    }

    pub(crate) fn is_torn(&mut self) -> bool {
        self.state().is_some_and(|state| !state.is_intact())
    }

    /// Notes that a call has changed the state, which only its reply can tell the client.
    pub(crate) fn owe_reply(&mut self) {
        if self.state().is_some() {
            self.ends_with = Some("a call ran, but its reply was not sent");
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let why = match self.is_torn() {
            true => Some("a call failed after it began to write the state"),
            false if self.contents.is_none() => Some("it could not be opened"),
            false => self.ends_with,
        };
        if let Some(why) = why {
            self.session.end(why);
        }
        if self.session.ended.borrow().is_some() {
            *self.contents = None;
        }
        *lock(&self.session.last_used) = Instant::now();
    }
}

/// A session that lasts until this is dropped, unless it ends earlier.
pub struct Session {
    pub(crate) live: Arc<Live>,
    pub(crate) device: String,
}

impl Session {
    pub fn model(&self) -> &str {
        &self.live.version.name
    }

    pub fn version(&self) -> u64 {
        self.live.version.number
    }

    pub fn device(&self) -> &str {
        &self.device
    }

    /// Waits until the server ends the session, and says why it did.
    pub async fn until_ended(&self) -> Error {
        self.live.until_ended().await
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.live.end("it was closed");
    }
}
