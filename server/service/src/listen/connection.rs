//! What a connection and its requests tell each other.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use axum::http::header::CONNECTION;
use axum::http::{HeaderMap, HeaderValue, Version};
use pteron_pool::Anchor;
use tokio::sync::Notify;

use super::{Port, Role};
use crate::access::Grant;
use crate::budget::Budget;
use crate::intake::{BASE_COST, MIN_PROGRESS};

/// How many probes may be open on one connection. A limit for the whole port would let anyone use
/// it up, and so fail the kubelet's.
const MAX_PROBES: usize = 32;

/// A connection with this many calls open is flooded when one more is refused for want of room.
const CROWD: usize = 8;

pub(crate) struct Connection {
    pub(crate) port: Arc<Port>,
    /// The holder of its client certificate.
    pub(crate) certified: OnceLock<Arc<Grant>>,
    pub(crate) probes: Budget,
    /// Shared with each sequence whose last call came on it. None once the client has been sent away.
    anchor: Mutex<Option<Anchor>>,

    // Written by the requests.
    pub(super) is_http2: AtomicBool,
    /// Whether a request other than a probe has been let in.
    pub(super) is_known: AtomicBool,
    /// Whether a request has come or gone since the warden last looked.
    pub(super) was_used: AtomicBool,
    /// Those in progress, probes aside.
    pub(super) calls: AtomicUsize,
    first_caller: OnceLock<Arc<str>>,
    /// Whether it has carried several callers, as a proxy's does.
    pub(super) is_shared: AtomicBool,
    /// How many pieces of replies wait to be written.
    pub(super) unsent: AtomicUsize,
    /// How many of their bytes have been written lately.
    pub(super) sent: AtomicUsize,
    /// Whether a reply has been handed over since it was last driven.
    pub(super) has_new_reply: AtomicBool,
    is_flooded: AtomicBool,
    pub(super) go_away: Notify,

    // Written by the warden.
    /// Whether the client should leave as soon as it has no sequence here.
    pub(super) is_due: AtomicBool,
    pub(super) is_draining: AtomicBool,
    pub(super) quiet_millis: AtomicU64,
}

impl Connection {
    pub(super) fn new(port: Arc<Port>) -> Self {
        port.shared.traffic.connections.fetch_add(1, Relaxed);
        Self {
            is_http2: AtomicBool::new(port.role == Role::Grpc),
            port,
            certified: OnceLock::new(),
            probes: Budget::new(MAX_PROBES * BASE_COST, "too many probes are open"),
            anchor: Mutex::new(Some(Anchor::default())),
            is_known: AtomicBool::new(false),
            was_used: AtomicBool::new(false),
            calls: AtomicUsize::new(0),
            first_caller: OnceLock::new(),
            is_shared: AtomicBool::new(false),
            unsent: AtomicUsize::new(0),
            sent: AtomicUsize::new(0),
            has_new_reply: AtomicBool::new(false),
            is_flooded: AtomicBool::new(false),
            go_away: Notify::new(),
            is_due: AtomicBool::new(false),
            is_draining: AtomicBool::new(false),
            quiet_millis: AtomicU64::new(0),
        }
    }

    /// Probes and refusals keep only a stranger's connection from counting as idle.
    pub(crate) fn note_request(&self, version: Version) {
        self.is_http2.store(version == Version::HTTP_2, Relaxed);
        if !self.is_known.load(Relaxed) {
            self.was_used.store(true, Relaxed);
        }
    }

    /// For any request but a probe.
    pub(crate) fn begin_call(&self, grant: &Grant) {
        self.calls.fetch_add(1, Relaxed);
        self.is_known.store(true, Relaxed);
        let name = &grant.account.name;
        if self.first_caller.get_or_init(|| name.clone()) != name {
            self.is_shared.store(true, Relaxed);
        }
    }

    pub(crate) fn end_call(&self) {
        self.was_used.store(true, Relaxed);
        self.note_progress();
        self.calls.fetch_sub(1, Relaxed);
    }

    pub(crate) fn note_exhaustion(&self) {
        (self.is_flooded).store(self.calls.load(Relaxed) > CROWD, Relaxed);
    }

    /// Whether it has been flooded since this was last asked.
    pub(super) fn take_flooded(&self) -> bool {
        self.is_flooded.swap(false, Relaxed)
    }

    /// A client that has taken a whole reply is not stalled, however small it was.
    pub(super) fn note_progress(&self) {
        self.sent.store(MIN_PROGRESS, Relaxed);
    }

    /// In milliseconds, if it has had no call for `--client-timeout` and has no sequence.
    pub(super) fn idle_time(&self) -> Option<u64> {
        let quiet = self.quiet_millis.load(Relaxed);
        let is_idle = u128::from(quiet) >= self.port.config.client_timeout.as_millis()
            && self.calls.load(Relaxed) == 0
            && !self.was_used.load(Relaxed)
            && !self.lock_anchor().as_ref().is_some_and(Anchor::is_shared);
        is_idle.then_some(quiet)
    }

    /// What keeps the client here while its sequence lasts, unless it is too late for that.
    pub(crate) fn anchor(&self, is_start: bool) -> Option<Anchor> {
        let is_too_late = is_start && self.is_draining.load(Relaxed);
        self.lock_anchor().clone().filter(|_| !is_too_late)
    }

    /// Sends the client away with this reply, if it is due to go. At any other time the news could
    /// cross its next request, all the more since some clients don't read an idle socket.
    pub(crate) fn before_reply(&self, headers: &mut HeaderMap) {
        if self.is_due.load(Relaxed) && self.release() {
            match self.is_http2.load(Relaxed) {
                true => self.go_away.notify_one(),
                false => drop(headers.insert(CONNECTION, HeaderValue::from_static("close"))),
            }
        }
    }

    /// Takes no more sequences if it has none, and says whether that is so.
    pub(super) fn release(&self) -> bool {
        let mut anchor = self.lock_anchor();
        anchor.take_if(|anchor| !anchor.is_shared());
        anchor.is_none()
    }

    fn lock_anchor(&self) -> MutexGuard<'_, Option<Anchor>> {
        self.anchor.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.port.shared.traffic.connections.fetch_sub(1, Relaxed);
    }
}
