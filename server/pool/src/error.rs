use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use pteron_devices::ByteCount;
use pteron_graph::ErrorKind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    InvalidInput,
    PromptTooLong,
    NotATextModel,
    ModelNotFound,
    MethodNotFound,
    DeviceNotFound,
    /// The session or sequence has ended, or never began.
    SessionLost,
    TooManySessions,
    /// The caller has as many sessions as it may.
    SessionQuota,
    DamagedModel,
    Unsupported,
    QueueFull,
    /// A memory cap, or another limit of the engine.
    DeviceLimit,
    MessageTooLarge,
    DeadlineExceeded,
    /// A device has failed for good.
    DeviceLost,
    /// The repository can't be read just now.
    Unavailable,
    Unauthenticated,
    PermissionDenied,
    RateLimited,
    /// Too many bytes are in flight.
    Busy,
    /// The connection is closing, and the request belongs on another.
    Draining,
    Internal,
}

/// What the pool could do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// Nothing: its reason says it all.
    Plain,
    /// Nothing now, but the same files may do better later.
    Passing,
    /// Look the files up again.
    Changed,
    /// Free this much memory.
    Shortage(ByteCount),
    /// Wait for memory that can't be freed.
    Crowded,
    /// Ask again: the load was dropped, since nobody was waiting for it.
    Unwanted,
}

/// A refusal, with a message written for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    pub reason: Reason,
    /// Only ever a name from the repository.
    pub model: Option<String>,
    /// The version that refused to admit a request.
    pub version: Option<u64>,
    /// Only ever a name from the program.
    pub method: Option<String>,
    pub(crate) cause: Cause,
    message: String,
}

impl Error {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            model: None,
            version: None,
            method: None,
            cause: Cause::Plain,
            message: message.into(),
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidInput, message)
    }

    /// For a `name` that is none of `known`.
    pub fn no_model<'a>(name: &str, known: impl ExactSizeIterator<Item = &'a String>) -> Self {
        const LISTED: usize = 20;
        let count = known.len();
        let mut names: Vec<_> = known.take(LISTED).cloned().collect();
        match count {
            0 => names.push("none".into()),
            1..=LISTED => {}
            _ => names.push(format!("and {} more", count - LISTED)),
        }
        let (name, names) = (Quoted(name), names.join(", "));
        let message = format!("there is no model {name}; the server has: {names}");
        Self::new(Reason::ModelNotFound, message)
    }

    pub(crate) fn damaged(message: impl Into<String>) -> Self {
        Self::new(Reason::DamagedModel, message)
    }

    pub(crate) fn timed_out() -> Self {
        Self::new(Reason::DeadlineExceeded, "the request's timeout has passed")
    }

    pub(crate) fn too_late(expected: Duration, left: Duration) -> Self {
        let message = format!(
            "it is overloaded: an answer would take about {expected:.1?}, and the request's \
             deadline is in {left:.1?}; retry later, or allow more time"
        );
        Self::new(Reason::QueueFull, message)
    }

    pub(crate) fn caused_by(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    /// Attaches what the ledger saw, if this is the engine running into a limit.
    pub(crate) fn short_of(self, shortage: Option<ByteCount>) -> Self {
        match shortage {
            Some(need) if self.reason == Reason::DeviceLimit => {
                self.caused_by(Cause::Shortage(need))
            }
            _ => self,
        }
    }

    pub(crate) fn shortage(&self) -> Option<ByteCount> {
        match self.cause {
            Cause::Shortage(need) => Some(need),
            _ => None,
        }
    }

    /// Whether loading the same files would fail in the same way.
    pub(crate) fn is_lasting(&self) -> bool {
        use Reason::{DamagedModel, DeviceLimit, DeviceNotFound, Internal, Unsupported};
        self.cause == Cause::Plain
            && matches!(
                self.reason,
                DamagedModel | DeviceLimit | DeviceNotFound | Internal | Unsupported
            )
    }

    fn panicked(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied());
        let message = format!("a bug in Pteron: {}", text.unwrap_or("a panic"));
        Self::new(Reason::Internal, message)
    }

    pub(crate) fn in_model(mut self, model: &str) -> Self {
        self.model = Some(model.into());
        self
    }

    pub(crate) fn in_method(mut self, model: &str, method: &str) -> Self {
        self.method = Some(method.into());
        self.in_model(model)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.model, &self.method) {
            (Some(model), Some(method)) => write!(f, "{model}.{}: ", method.escape_debug())?,
            (Some(model), None) => write!(f, "{model}: ")?,
            _ => {}
        }
        f.write_str(&self.message)
    }
}

impl From<pteron_graph::Error> for Error {
    fn from(error: pteron_graph::Error) -> Self {
        let reason = match error.kind() {
            ErrorKind::InvalidInput => Reason::InvalidInput,
            ErrorKind::NotFound => Reason::DeviceNotFound,
            ErrorKind::Malformed => Reason::DamagedModel,
            ErrorKind::Unsupported => Reason::Unsupported,
            ErrorKind::Exhausted => Reason::DeviceLimit,
            // A caller that went away hears nothing, which leaves only the one whose time ran out.
            ErrorKind::Cancelled => Reason::DeadlineExceeded,
            ErrorKind::DeviceLost => Reason::DeviceLost,
            ErrorKind::Internal => Reason::Internal,
        };
        Self::new(reason, error.to_string())
    }
}

impl From<pteron_devices::Exhausted> for Error {
    fn from(error: pteron_devices::Exhausted) -> Self {
        Self::new(Reason::DeviceLimit, error.to_string()).caused_by(Cause::Passing)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        error.try_into_panic().map_or_else(
            |error| Self::new(Reason::Internal, error.to_string()),
            Self::panicked,
        )
    }
}

/// Turns a panic into the failure of one piece of work.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::panicked(panic)))
}

/// A client's text as a message shows it: quoted, escaped and cut short.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 100;
        match self.0.char_indices().nth(SHOWN) {
            Some((end, _)) => write!(f, "{:?}...", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}
