//! Every open session, under a cap and an idle timeout.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pteron_devices::{Account, ByteCount, Coherence, DeviceId};

use crate::session::{DEVICE_FAILED, Live, Turn};
use crate::version::Version;
use crate::{Error, Quoted, Reason, Result, lock};

const MAX_ID_LENGTH: usize = 256;

/// The name that a client gives its sequence. It counts within one holder and one model.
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

/// Whose a session is. A sequence can be reached only under the name that began it.
#[derive(Clone, Debug, Default)]
pub struct Holder {
    pub name: Arc<str>,
    pub max_sessions: Option<usize>,
}

/// A sequence keeps a clone of the one that came with its latest call, until it ends.
#[derive(Clone, Debug, Default)]
pub struct Anchor(Arc<()>);

impl Anchor {
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// A request that has entered its sequence. It comes from [`Pool::enter_sequence`].
///
/// [`Pool::enter_sequence`]: crate::Pool::enter_sequence
pub struct Step {
    pub(crate) sequence: Sequence,
    pub(crate) key: Key,
    pub(crate) holder: Holder,
    pub(crate) anchor: Option<Anchor>,
}

impl Step {
    pub fn is_start(&self) -> bool {
        self.sequence.start
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Stream(u64),
    Sequence {
        holder: Arc<str>,
        model: String,
        id: SequenceId,
    },
}

/// How many sessions are open: in all, and for each holder that has any.
type Counts = (usize, HashMap<Arc<str>, usize>);

/// A session's place under the caps, or a generation's under its holder's.
pub(crate) struct Place {
    counts: Arc<Mutex<Counts>>,
    holder: Arc<str>,
    is_session: bool,
}

impl Drop for Place {
    fn drop(&mut self) {
        let (total, each) = &mut *lock(&self.counts);
        *total -= usize::from(self.is_session);
        match each.get_mut(&self.holder) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(each.remove(&self.holder)),
        }
    }
}

pub(crate) struct SessionTable {
    open: Mutex<HashMap<Key, Arc<Live>>>,
    counts: Arc<Mutex<Counts>>,
    streams: AtomicU64,
    limit: usize,
    timeout: Duration,
}

impl SessionTable {
    pub(crate) fn new(limit: usize, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            open: Mutex::default(),
            counts: Arc::default(),
            streams: AtomicU64::new(0),
            limit,
            timeout,
        })
    }

    /// Enters a session that has no contents yet: a sequence, or with no `key` a stream.
    pub(crate) fn open(
        self: &Arc<Self>,
        version: Arc<Version>,
        holder: &Holder,
        key: Option<&Key>,
    ) -> Result<Turn> {
        let stream = || Key::Stream(self.streams.fetch_add(1, Ordering::Relaxed));
        let key = key.cloned().unwrap_or_else(stream);

        let place = self.take_place(holder, true)?;
        lock(&version.statistics).sessions_opened += 1;
        let turn = Live::first_turn(key.clone(), version, Arc::downgrade(self), place);
        let _replaced = lock(&self.open).insert(key, turn.session.clone());
        Ok(turn)
    }

    /// A generation holds a row of its model's batch for long, so one caller must not have them all.
    pub(crate) fn count_generation(&self, holder: &Holder) -> Result<Place> {
        self.take_place(holder, false)
    }

    fn take_place(&self, holder: &Holder, is_session: bool) -> Result<Place> {
        let (total, each) = &mut *lock(&self.counts);
        let own = each.get(&holder.name).copied().unwrap_or_default();
        let is_past_quota = holder.max_sessions.is_some_and(|limit| own >= limit);
        let message = if is_past_quota {
            format!(
                "the caller has {own} sessions open, generations among them; end one, or raise \
                 --caller-sessions or its key's max_sessions"
            )
        } else if is_session && *total >= self.limit {
            format!("{total} sessions are open; end one, or raise --max-sessions")
        } else {
            *total += usize::from(is_session);
            each.insert(holder.name.clone(), own + 1);
            let (counts, holder) = (self.counts.clone(), holder.name.clone());
            return Ok(Place {
                counts,
                holder,
                is_session,
            });
        };
        let reason = match is_past_quota {
            true => Reason::SessionQuota,
            false => Reason::TooManySessions,
        };
        Err(Error::new(reason, message))
    }

    pub(crate) fn forget(&self, key: &Key) {
        // Bound, so that it is dropped after the lock.
        let _ended = lock(&self.open).remove(key);
    }

    pub(crate) fn find(&self, step: &Step) -> Result<Arc<Live>> {
        let (found, id) = (lock(&self.open).get(&step.key).cloned(), &step.sequence.id);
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

    /// How much state could leave `device`: to the host, or for good if it is a cache.
    pub(crate) fn idle_state(&self, device: DeviceId) -> ByteCount {
        self.movable(device)
            .map(|(_, live)| live.summary().state_size)
            .sum()
    }

    /// Moves the longest-idle session's state off `device`, and says whether it did.
    pub(crate) async fn park_one(&self, device: DeviceId, host: &Account) -> bool {
        match self.movable(device).max_by_key(|(idle, _)| *idle) {
            Some((_, live)) => live.park(host.clone()).await,
            None => false,
        }
    }

    fn movable(&self, device: DeviceId) -> impl Iterator<Item = (Duration, Arc<Live>)> {
        self.all().into_iter().filter_map(move |live| {
            let summary = live.summary();
            let on = summary.device?;
            let is_there = on.id == device && summary.coherence? != Coherence::HostOnly;
            let can_leave = summary.is_cache || !on.descriptor.is_cpu();
            Some((live.idle_time().filter(|_| is_there && can_leave)?, live))
        })
    }

    /// Ends the sessions that have been idle for too long, and those whose device has failed.
    pub(crate) fn end_stale(&self) {
        for live in self.all() {
            if live.summary().device.is_some_and(|device| device.is_lost()) {
                live.end(DEVICE_FAILED);
            } else if live.idle_time().is_some_and(|idle| idle >= self.timeout) {
                let timeout = self.timeout;
                lock(&live.version.statistics).sessions_expired += 1;
                live.end(&format!("it was idle for {timeout:?} (--session-timeout)"));
            }
        }
    }
}

pub(crate) fn sequence_key(holder: &Holder, model: &str, id: &SequenceId) -> Result<Key> {
    if matches!(id, SequenceId::Text(text) if text.len() > MAX_ID_LENGTH) {
        let message = format!("sequence_id is longer than the limit of {MAX_ID_LENGTH} bytes");
        return Err(Error::invalid(message));
    }
    let (holder, model, id) = (holder.name.clone(), model.into(), id.clone());
    Ok(Key::Sequence { holder, model, id })
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => Quoted(text).fmt(f),
        }
    }
}
