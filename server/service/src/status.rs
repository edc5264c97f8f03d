//! The one place where an error becomes a gRPC or an HTTP status.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::WWW_AUTHENTICATE;
use axum::response::{IntoResponse, Response};
use prost::Message;
use pteron_pool::{Error, Reason};
use pteron_proto::ERROR_DETAIL_KEY;
use pteron_proto::v1::{CallError, ErrorDetail, ErrorReason};
use serde_json::json;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Code, Status};

/// Clients drop a call whose trailers pass 8 KiB, and show no message at all.
const MESSAGE_BUDGET: usize = 6000;
const NAME_BUDGET: usize = 400;

/// The gRPC code, the native reason, and the HTTP status.
#[rustfmt::skip]
pub(crate) fn classify(reason: Reason) -> (Code, ErrorReason, StatusCode) {
    use Code::*;
    use ErrorReason as Native;
    use StatusCode as Http;

    match reason {
        Reason::InvalidInput => (InvalidArgument, Native::InvalidInput, Http::BAD_REQUEST),
        Reason::PromptTooLong => (InvalidArgument, Native::PromptTooLong, Http::BAD_REQUEST),
        Reason::NotATextModel => (FailedPrecondition, Native::NotATextModel, Http::BAD_REQUEST),
        Reason::ModelNotFound => (NotFound, Native::ModelNotFound, Http::NOT_FOUND),
        Reason::MethodNotFound => (NotFound, Native::MethodNotFound, Http::NOT_FOUND),
        Reason::DeviceNotFound => (NotFound, Native::DeviceNotFound, Http::NOT_FOUND),
        Reason::SessionLost => (NotFound, Native::SessionLost, Http::NOT_FOUND),
        Reason::DamagedModel => (FailedPrecondition, Native::DamagedModel, Http::FAILED_DEPENDENCY),
        Reason::Unsupported => (Unimplemented, Native::Unsupported, Http::NOT_IMPLEMENTED),
        Reason::QueueFull => (ResourceExhausted, Native::QueueFull, Http::TOO_MANY_REQUESTS),
        Reason::TooManySessions | Reason::SessionQuota => (ResourceExhausted, Native::TooManySessions, Http::TOO_MANY_REQUESTS),
        Reason::RateLimited => (ResourceExhausted, Native::RateLimited, Http::TOO_MANY_REQUESTS),
        Reason::DeviceLimit => (ResourceExhausted, Native::DeviceLimit, Http::SERVICE_UNAVAILABLE),
        Reason::Busy => (ResourceExhausted, Native::ServerBusy, Http::SERVICE_UNAVAILABLE),
        Reason::MessageTooLarge => (ResourceExhausted, Native::MessageTooLarge, Http::PAYLOAD_TOO_LARGE),
        Reason::DeadlineExceeded => (DeadlineExceeded, Native::DeadlineExceeded, Http::GATEWAY_TIMEOUT),
        Reason::DeviceLost => (Unavailable, Native::DeviceLost, Http::SERVICE_UNAVAILABLE),
        Reason::Unavailable => (Unavailable, Native::RepositoryUnavailable, Http::SERVICE_UNAVAILABLE),
        Reason::Draining => (Unavailable, Native::Draining, Http::SERVICE_UNAVAILABLE),
        Reason::Unauthenticated => (Unauthenticated, Native::Unauthenticated, Http::UNAUTHORIZED),
        Reason::PermissionDenied => (PermissionDenied, Native::PermissionDenied, Http::FORBIDDEN),
        Reason::Internal => (Internal, Native::Internal, Http::INTERNAL_SERVER_ERROR),
    }
}

pub(crate) fn to_http(error: Error) -> Response {
    let reason = error.reason;
    let body = json!({"error": to_call_error(error).message, "reason": reason_name(reason)});
    http_refusal(reason, Json(body))
}

/// The native reason, without its prefix.
pub(crate) fn reason_name(reason: Reason) -> &'static str {
    (classify(reason).1.as_str_name()).trim_start_matches("ERROR_REASON_")
}

pub(crate) fn http_refusal(reason: Reason, body: impl IntoResponse) -> Response {
    let status = classify(reason).2;
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
    (status, challenge, body).into_response()
}

pub(crate) fn to_status(error: Error) -> Status {
    let error = to_call_error(error);
    let detail = error.detail.unwrap_or_default().encode_to_vec();
    let mut trailers = MetadataMap::new();
    trailers.insert_bin(ERROR_DETAIL_KEY, MetadataValue::from_bytes(&detail));
    Status::with_metadata(error.code.into(), error.message, trailers)
}

pub(crate) fn to_call_error(error: Error) -> CallError {
    let (code, reason, _) = classify(error.reason);
    let message = error.to_string();
    if code == Code::Internal {
        tracing::error!(reason = message, "a call failed");
    }

    let detail = ErrorDetail {
        reason: reason.into(),
        model: shorten(error.model.unwrap_or_default(), NAME_BUDGET),
        method: shorten(error.method.unwrap_or_default(), NAME_BUDGET),
    };
    CallError {
        code: code.into(),
        message: shorten(message, MESSAGE_BUDGET),
        detail: Some(detail),
    }
}

/// Cuts `text` so that it takes about `budget` bytes at most once it is percent-encoded.
fn shorten(mut text: String, budget: usize) -> String {
    let mut spent = 0;
    let end = text.find(|c: char| {
        let plain = c.is_ascii_alphanumeric() || "_-.:,".contains(c);
        spent += if plain { 1 } else { 3 * c.len_utf8() };
        spent > budget
    });
    if let Some(end) = end {
        text.replace_range(end.., "...");
    }
    text
}
