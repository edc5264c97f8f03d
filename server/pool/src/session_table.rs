//! Every open session, under a cap and an idle timeout.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pteron_devices::{Account, ByteCount, Coherence, DeviceId};
use tokio::sync::Semaphore;

use crate::session::{DEVICE_FAILED, Live, Turn};
use crate::version::Version;
use crate::{Error, Quoted, Reason, Result, lock};

const MAX_ID_LENGTH: usize = 256;

/// The name that a client gives its sequence. It counts within one model.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SequenceId {
    Number(u64),
    Text(String),
}

/// A request's place in a sequence: a session that clients name, in place of holding a stream open.
#[derive(Clone, Debug)]
pub struct Sequence {
    pub id: SequenceId,
    /// Begins from fresh state, in place of any sequence with the same id.
    pub start: bool,
    /// Ends the sequence once this request is answered.
    pub end: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Stream(u64),
    Sequence { model: String, id: SequenceId },
}

pub(crate) struct SessionTable {
    open: Mutex<HashMap<Key, Arc<Live>>>,
    places: Arc<Semaphore>,
    streams: AtomicU64,
    limit: usize,
    timeout: Duration,
}

impl SessionTable {
    pub(crate) fn new(limit: usize, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            open: Mutex::default(),
            places: Arc::new(Semaphore::new(limit)),
            streams: AtomicU64::new(0),
            limit,
            timeout,
        })
    }

    /// Enters a session that has no contents yet: a sequence, or with no `id` a stream.
    pub(crate) fn open(
        self: &Arc<Self>,
        version: Arc<Version>,
        id: Option<&SequenceId>,
    ) -> Result<Turn> {
        let key = match id {
            Some(id) => sequence_key(&version.name, id)?,
            None => Key::Stream(self.streams.fetch_add(1, Ordering::Relaxed)),
        };

        let place = self.places.clone().try_acquire_owned().map_err(|_| {
            let limit = self.limit;
            let message = format!("{limit} sessions are open; end one, or raise --max-sessions");
            Error::new(Reason::TooManySessions, message)
        })?;
        let turn = Live::first_turn(key.clone(), version, Arc::downgrade(self), place);
        let _replaced = lock(&self.open).insert(key, turn.session.clone());
        Ok(turn)
    }

    pub(crate) fn forget(&self, model: &str, id: &SequenceId) {
        // Bound, so that it is dropped after the lock.
        let _ended = sequence_key(model, id).map(|key| lock(&self.open).remove(&key));
    }

    pub(crate) fn find(&self, model: &str, id: &SequenceId) -> Result<Arc<Live>> {
        let found = lock(&self.open).get(&sequence_key(model, id)?).cloned();
        found.ok_or_else(|| {
            let message = format!(
                "there is no sequence {id}: it was never started, has ended, was idle past \
                 --session-timeout, or was lost with a call that failed midway; begin one with \
                 sequence_start"
            );
            Error::new(Reason::SessionLost, message)
        })
    }

    /// Leaves alone a later sequence with the same id.
    pub(crate) fn remove(&self, live: &Live) {
        let mut open = lock(&self.open);
        if (open.get(&live.key)).is_some_and(|found| std::ptr::eq(&**found, live)) {
            open.remove(&live.key);
        }
    }

    pub(crate) fn all(&self) -> Vec<Arc<Live>> {
        lock(&self.open).values().cloned().collect()
    }

    /// How much state could move from `device` to the host.
    pub(crate) fn idle_state(&self, device: DeviceId) -> ByteCount {
        self.movable(device)
            .map(|(_, live)| live.summary().state_size)
            .sum()
    }

    /// Moves the longest-idle session's state from `device` to the host, and says whether it did.
    pub(crate) async fn park_one(&self, device: DeviceId, host: &Account) -> bool {
        match self.movable(device).max_by_key(|(idle, _)| *idle) {
            Some((_, live)) => live.park(host.clone()).await,
            None => false,
        }
    }

    fn movable(&self, device: DeviceId) -> impl Iterator<Item = (Duration, Arc<Live>)> {
        self.all().into_iter().filter_map(move |live| {
            let summary = live.summary();
            let is_there =
                summary.device?.id == device && summary.coherence? != Coherence::HostOnly;
            Some((live.idle_time().filter(|_| is_there)?, live))
        })
    }

    /// Ends the sessions that have been idle for too long, and those whose device has failed.
    pub(crate) fn end_stale(&self) {
        for live in self.all() {
            if live.summary().device.is_some_and(|device| device.is_lost()) {
                live.end(DEVICE_FAILED);
            } else if live.idle_time().is_some_and(|idle| idle >= self.timeout) {
                let timeout = self.timeout;
                live.end(&format!("it was idle for {timeout:?} (--session-timeout)"));
            }
        }
    }
}

fn sequence_key(model: &str, id: &SequenceId) -> Result<Key> {
    if matches!(id, SequenceId::Text(text) if text.len() > MAX_ID_LENGTH) {
        let message = format!("sequence_id is longer than the limit of {MAX_ID_LENGTH} bytes");
        return Err(Error::invalid(message));
    }
    let (model, id) = (model.into(), id.clone());
    Ok(Key::Sequence { model, id })
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => Quoted(text).fmt(f),
        }
    }
}
