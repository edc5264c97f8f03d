use std::any::Any;
use std::fmt;

use pteron_graph::ErrorKind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    InvalidInput,
    ModelNotFound,
    MethodNotFound,
    DeviceNotFound,
    /// The session or sequence has ended, or never began.
    SessionLost,
    TooManySessions,
    DamagedModel,
    Unsupported,
    QueueFull,
    /// A memory cap, or another limit of the engine.
    DeviceLimit,
    MessageTooLarge,
    DeadlineExceeded,
    Internal,
}

/// A refusal, with a message written for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    pub reason: Reason,
    /// Only ever a name from the repository.
    pub model: Option<String>,
    /// Only ever a name from the program.
    pub method: Option<String>,
    message: String,
}

impl Error {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            model: None,
            method: None,
            message: message.into(),
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidInput, message)
    }

    pub(crate) fn damaged(message: impl Into<String>) -> Self {
        Self::new(Reason::DamagedModel, message)
    }

    pub(crate) fn panicked(payload: Box<dyn Any + Send>) -> Self {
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
            ErrorKind::DeviceLost | ErrorKind::Internal => Reason::Internal,
        };
        Self::new(reason, error.to_string())
    }
}

impl From<pteron_devices::Exhausted> for Error {
    fn from(error: pteron_devices::Exhausted) -> Self {
        Self::new(Reason::DeviceLimit, error.to_string())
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
