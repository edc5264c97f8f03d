use std::fmt;

/// Whose fault an error is, and so what the caller can do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The inputs are wrong: a count, type, shape, index or baked-in scalar.
    InvalidInput,
    /// There is no such method, device or backend.
    NotFound,
    /// The file is damaged, or its weights are missing.
    Malformed,
    /// The program is sound, but uses something that Pteron does not run.
    Unsupported,
    /// A memory cap or another limit is in the way.
    Exhausted,
    /// The caller no longer wants the answer.
    Cancelled,
    /// The device has failed for good.
    DeviceLost,
    /// A bug in Pteron.
    Internal,
}

/// An error of the engine, with a message written for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub fn malformed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Malformed, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts `place` and a colon before the message.
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}
