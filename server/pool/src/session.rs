//! State that outlives a call, and the order in which calls reach it.
//!
//! A call either takes effect and is answered, or has no effect, or ends its session. So a client
//! never goes on from a state that it doesn't know about.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use pteron_devices::{Account, ByteCount, Coherence, HybridBuffer, MemoryKind};
use pteron_runtime::State;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::device::OpenDevice;
use crate::replica::Handle;
use crate::session_table::{Anchor, Key, Place, SessionTable};
use crate::text::Cache;
use crate::version::Version;
use crate::{Error, Reason, Result, lock};

pub(crate) const DEVICE_FAILED: &str = "its device has failed";

/// What an open session holds.
pub(crate) struct Contents {
    /// None for a model that has no state. It is leased from the replica, so it is dropped first.
    pub(crate) state: Option<HybridBuffer<Box<dyn State>>>,
    /// What a conversation has in its place.
    pub(crate) cache: Option<Cache>,
    pub(crate) replica: Handle,
}

/// A session as its last turn left it, for those who must not wait for a turn of their own.
#[derive(Clone)]
pub(crate) struct Summary {
    pub(crate) device: Option<Arc<OpenDevice>>,
    pub(crate) state_size: ByteCount,
    pub(crate) coherence: Option<Coherence>,
    /// Whether its state is a cache, which can be dropped and made again.
    pub(crate) is_cache: bool,
    last_used: Instant,
}

pub(crate) struct Live {
    pub(crate) key: Key,
    pub(crate) version: Arc<Version>,
    /// None until the first turn fills it, and again after the end. The lock is fair, which is
    /// what keeps calls in order.
    contents: Arc<tokio::sync::Mutex<Option<Contents>>>,
    ended: watch::Sender<Option<Error>>,
    summary: Mutex<Summary>,
    pub(crate) anchor: Mutex<Option<Anchor>>,
    table: Weak<SessionTable>,
    _place: Place,
}

impl Live {
    /// Makes a session, and gives the turn that has to fill it.
    pub(crate) fn first_turn(
        key: Key,
        version: Arc<Version>,
        table: Weak<SessionTable>,
        place: Place,
    ) -> Turn {
        let session = Arc::new(Self {
            key,
            version,
            contents: Arc::default(),
            ended: watch::Sender::new(None),
            summary: Mutex::new(Summary {
                device: None,
                state_size: ByteCount::ZERO,
                coherence: None,
                is_cache: false,
                last_used: Instant::now(),
            }),
            anchor: Mutex::default(),
            table,
            _place: place,
        });
        let contents = session.contents.clone().try_lock_owned();
        Turn::new(session, contents.expect("nobody else has the session yet"))
    }

    /// Waits until every earlier call is over, and gives the replica for this one.
    pub(crate) async fn turn(self: Arc<Self>) -> Result<(Handle, Turn)> {
        let contents = self.contents.clone().lock_owned().await;
        let turn = Turn::new(self, contents);
        let ended = turn.session.ended.borrow().clone();
        match (ended, &*turn.contents) {
            (None, Some(contents)) => Ok((contents.replica.handle(), turn)),
            (ended, _) => Err(ended.unwrap_or_else(|| lost("it could not be opened"))),
        }
    }

    /// Moves an idle session's state to the host, leased from `host`, and says whether it did. A
    /// cache is dropped instead.
    pub(crate) async fn park(self: Arc<Self>, host: Account) -> bool {
        let Ok(contents) = self.contents.clone().try_lock_owned() else {
            return false;
        };
        let mut turn = Turn::new(self, contents);
        turn.is_use = false;
        let park = move || {
            let Contents {
                state,
                cache,
                replica,
            } = turn.contents.as_mut()?;
            if let Some(cache) = cache {
                cache.read.truncate(0);
                return Some(());
            }
            let save = |state: &dyn State| {
                let lease = host.reserve(MemoryKind::State, state.size())?;
                replica.watching(|_| Ok((state.save()?, lease)))
            };
            state.as_mut()?.move_to_host(|state| save(&**state)).ok()
        };
        matches!(spawn_blocking(park).await, Ok(Some(())))
    }

    pub(crate) fn summary(&self) -> Summary {
        lock(&self.summary).clone()
    }

    /// For how long no call has run or waited.
    pub(crate) fn idle_time(&self) -> Option<Duration> {
        let _idle = self.contents.try_lock().ok()?;
        Some(lock(&self.summary).last_used.elapsed())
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
    contents: OwnedMutexGuard<Option<Contents>>,
    pub(crate) session: Arc<Live>,
    /// Why the session ends, if the turn is dropped as things stand.
    pub(crate) ends_with: Option<&'static str>,
    /// Whether it counts against the idle timeout.
    is_use: bool,
}

impl Turn {
    fn new(session: Arc<Live>, contents: OwnedMutexGuard<Option<Contents>>) -> Self {
        Self {
            contents,
            session,
            ends_with: None,
            is_use: true,
        }
    }

    pub(crate) fn fill(&mut self, contents: Contents) {
        *self.contents = Some(contents);
    }

    pub(crate) fn is_parked(&self) -> bool {
        self.buffer()
            .is_some_and(|state| state.coherence() == Coherence::HostOnly)
    }

    /// Brings the state back to its device. If that fails, it is still on the host.
    pub(crate) async fn restore(mut self) -> Result<(Self, Result<()>)> {
        let restore = move || {
            let mut restored = Ok(());
            if let Some(Contents {
                state: Some(state),
                replica,
                ..
            }) = &mut *self.contents
            {
                restored = state.copy_to_device(|saved| {
                    replica.watching(|model| Ok(model.restore_state(saved)?))
                });
            }
            (self, restored)
        };
        Ok(spawn_blocking(restore).await?)
    }

    /// The state for a call to run on. It must not be parked.
    pub(crate) fn state_mut(&mut self) -> Option<&mut dyn State> {
        let state = self.contents.as_mut()?.state.as_mut()?;
        Some(
            &mut **state
                .device_mut()
                .expect("the state was restored before its call was queued"),
        )
    }

    pub(crate) fn cache_mut(&mut self) -> Option<&mut Cache> {
        self.contents.as_mut()?.cache.as_mut()
    }

    /// Why no call can run on the session any more, if that is so.
    pub(crate) fn damage(&self) -> Option<&'static str> {
        let is_torn = self
            .buffer()
            .and_then(HybridBuffer::device)
            .is_some_and(|state| !state.is_intact());
        match &*self.contents {
            None => Some("it could not be opened"),
            Some(contents) if contents.replica.device.is_lost() => Some(DEVICE_FAILED),
            Some(_) => is_torn.then_some("a call failed after it began to write the state"),
        }
    }

    /// Notes that a call has changed the state, which only its reply can tell the client.
    pub(crate) fn owe_reply(&mut self) {
        if self.buffer().is_some() {
            self.ends_with = Some("a call ran, but its reply was not sent");
        }
    }

    fn buffer(&self) -> Option<&HybridBuffer<Box<dyn State>>> {
        self.contents.as_ref()?.state.as_ref()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(why) = self.damage().or(self.ends_with) {
            self.session.end(why);
        }
        if self.session.ended.borrow().is_some() {
            *self.contents = None;
        }

        let cache = self.cache_mut().map(|cache| cache.read.size());
        let mut summary = lock(&self.session.summary);
        let replica = self.contents.as_ref().map(|contents| &contents.replica);
        summary.device = replica.map(|replica| replica.device.clone());
        summary.state_size =
            (cache.or(replica.map(|replica| replica.state_size))).unwrap_or_default();
        summary.coherence = match cache {
            Some(size) => (size > ByteCount::ZERO).then_some(Coherence::DeviceOnly),
            None => self.buffer().map(HybridBuffer::coherence),
        };
        summary.is_cache = cache.is_some();
        if self.is_use {
            summary.last_used = Instant::now();
        }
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
