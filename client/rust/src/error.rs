use std::error::Error as _;
use std::time::Duration;

use prost::Message;
use pteron_proto::{ERROR_DETAIL_KEY, v1 as pb};
use pteron_transport::{self as transport, Endpoint, Fault};
use tonic::{Code, Status};

/// What went wrong, and so what the caller can do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A wrong count, type, shape, value or setting. The client finds some of these before it sends.
    InvalidInput,
    /// The prompt doesn't fit in what is left of the model's context.
    PromptTooLong,
    /// The model is not a language model, or its tokenizer is missing.
    NotATextModel,
    /// The model keeps state between calls, and was called outside a [`Session`](crate::Session).
    SessionNeeded,
    /// There is no such model, or no such version of it.
    ModelNotFound,
    /// The model has no such method.
    MethodNotFound,
    /// The server has no such device.
    DeviceNotFound,
    /// The model's file is damaged, or its weights are missing.
    DamagedModel,
    /// The server lacks an operator, a delegate or a feature.
    Unsupported,
    /// The model's queue is full, or too long for the call's timeout. The call did not run, and
    /// may succeed later.
    QueueFull,
    /// A device's memory cap, or another limit on what it compiles and runs, is in the way.
    DeviceLimit,
    /// The request or its reply is past the client's or the server's limit.
    MessageTooLarge,
    /// The session has ended, and its state is gone. Open another and start again.
    SessionLost,
    /// The server has as many sessions as it allows.
    TooManySessions,
    /// The call's timeout passed.
    DeadlineExceeded,
    /// The server can't be reached, the connection broke, or a device or the repository is down.
    Unavailable,
    /// The token is missing, wrong or expired, or its source failed.
    Unauthenticated,
    /// The caller has no right to this call or this model.
    PermissionDenied,
    /// The caller is past its own rate limit. The call did not run, and may succeed later.
    RateLimited,
    /// The server has too many bytes in flight, and the call may succeed later. It has had no
    /// effect, or else its session has ended.
    ServerBusy,
    /// The client and the server could not agree on TLS, or one did not trust the other.
    Tls,
    /// A bug in the server.
    Internal,
    /// Anything else. A later release may give it a kind of its own, so match it with `_`.
    #[non_exhaustive]
    Other,
}

/// A failed call. It displays as the server's own reason, where there is one.
///
/// ```no_run
/// # use pteron_client::{ErrorKind, Module, Tensor};
/// # async fn classify(module: Module, image: Tensor) {
/// match module.forward([image]).await {
///     Ok(reply) => println!("{:?}", reply.outputs),
///     Err(error) if error.kind() == ErrorKind::QueueFull => println!("busy; try later"),
///     Err(error) => eprintln!("{error}"),
/// }
/// # }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The reason, for people. Its wording may change between releases.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn timed_out(timeout: Duration) -> Self {
        let message = format!("no reply came within {timeout:?}");
        Self::new(ErrorKind::DeadlineExceeded, message)
    }

    pub(crate) fn session_lost(why: &str) -> Self {
        let message = format!("the session has ended and its state is gone: {why}");
        Self::new(ErrorKind::SessionLost, message)
    }

    /// As the reason why a session is over.
    pub(crate) fn into_loss(self) -> Self {
        match self.kind {
            ErrorKind::SessionLost => self,
            _ => Self::session_lost(&self.message),
        }
    }

    pub(crate) fn from_call(error: pb::CallError) -> Self {
        let kind = error.detail.and_then(kind_from_detail);
        Self::new(kind.unwrap_or(ErrorKind::Other), error.message)
    }

    pub(crate) fn unreadable_reply() -> Self {
        let message = "the reply holds a value that this client can't read; it may need an upgrade";
        Self::new(ErrorKind::Other, message)
    }

    pub(crate) fn from_transport(error: transport::Error) -> Self {
        let kind = match error.fault {
            Fault::Settings => ErrorKind::InvalidInput,
            Fault::Tls => ErrorKind::Tls,
            Fault::Unreachable | Fault::Refused | Fault::Broken => ErrorKind::Unavailable,
        };
        Self::new(kind, error.message)
    }

    pub(crate) fn from_status(server: &Endpoint, status: &Status) -> Self {
        if let Some(error) = transport_error(status) {
            return Self::from_transport(error.clone());
        }
        // Only a status that was made on this side, from a reply that broke off, has another source.
        if let Some(cause) = status.source() {
            return Self::from_transport(server.broke(cause));
        }

        let kind = detail(status)
            .and_then(kind_from_detail)
            .unwrap_or(match status.code() {
                Code::InvalidArgument => ErrorKind::InvalidInput,
                Code::Unimplemented => ErrorKind::Unsupported,
                // How tonic reports a reply that is past this client's limit.
                Code::OutOfRange => ErrorKind::MessageTooLarge,
                Code::DeadlineExceeded => ErrorKind::DeadlineExceeded,
                Code::Unavailable => ErrorKind::Unavailable,
                Code::Unauthenticated => ErrorKind::Unauthenticated,
                Code::PermissionDenied => ErrorKind::PermissionDenied,
                _ => ErrorKind::Other,
            });
        match status.message() {
            "" => Self::new(kind, status.code().description()),
            message => Self::new(kind, message),
        }
    }
}

pub(crate) fn transport_error(status: &Status) -> Option<&transport::Error> {
    status.source()?.downcast_ref()
}

fn detail(status: &Status) -> Option<pb::ErrorDetail> {
    let detail = status.metadata().get_bin(ERROR_DETAIL_KEY)?;
    pb::ErrorDetail::decode(detail.to_bytes().ok()?).ok()
}

fn kind_from_detail(detail: pb::ErrorDetail) -> Option<ErrorKind> {
    use pb::ErrorReason as Reason;

    Some(match detail.reason() {
        Reason::Unspecified => return None,
        Reason::InvalidInput => ErrorKind::InvalidInput,
        Reason::PromptTooLong => ErrorKind::PromptTooLong,
        Reason::NotATextModel => ErrorKind::NotATextModel,
        Reason::ModelNotFound => ErrorKind::ModelNotFound,
        Reason::MethodNotFound => ErrorKind::MethodNotFound,
        Reason::DeviceNotFound => ErrorKind::DeviceNotFound,
        Reason::DamagedModel => ErrorKind::DamagedModel,
        Reason::Unsupported => ErrorKind::Unsupported,
        Reason::QueueFull => ErrorKind::QueueFull,
        Reason::DeviceLimit => ErrorKind::DeviceLimit,
        Reason::MessageTooLarge => ErrorKind::MessageTooLarge,
        Reason::DeadlineExceeded => ErrorKind::DeadlineExceeded,
        Reason::SessionLost => ErrorKind::SessionLost,
        Reason::TooManySessions => ErrorKind::TooManySessions,
        Reason::Unauthenticated => ErrorKind::Unauthenticated,
        Reason::PermissionDenied => ErrorKind::PermissionDenied,
        Reason::RateLimited => ErrorKind::RateLimited,
        Reason::ServerBusy => ErrorKind::ServerBusy,
        Reason::DeviceLost | Reason::RepositoryUnavailable | Reason::Draining => {
            ErrorKind::Unavailable
        }
        Reason::Internal => ErrorKind::Internal,
    })
}
