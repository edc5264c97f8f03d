//! Requests and replies as HTTP carries them.

use std::time::Duration;

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use http::HeaderMap;
use http_body_util::Full;
use pteron_transport::Endpoint;

use crate::Failure;

pub(crate) type Body = Full<Chain<Bytes, Bytes>>;

/// A request's body: a few bytes that may be one call's own, and then those that all calls share.
#[derive(Clone, Default)]
pub(crate) struct Payload {
    pub(crate) own: Bytes,
    pub(crate) shared: Bytes,
}

/// The most that is kept of a reply that is read for its contents.
pub(crate) const MOST_KEPT: usize = 16 << 20;

/// Reads a reply to its end, and gives its trailers. It keeps the data only if it is asked to.
pub(crate) async fn drain(
    endpoint: &Endpoint,
    mut body: hyper::body::Incoming,
    mut kept: Option<&mut Vec<u8>>,
) -> Result<Option<HeaderMap>, Failure> {
    while let Some(frame) = http_body_util::BodyExt::frame(&mut body).await {
        match (
            frame.map_err(|e| endpoint.broke(&e))?.into_data(),
            &mut kept,
        ) {
            (Ok(data), Some(kept)) if kept.len() < MOST_KEPT => kept.extend_from_slice(&data),
            (Ok(_), _) => {}
            (Err(frame), _) => return Ok(frame.into_trailers().ok()),
        }
    }
    Ok(None)
}

pub(crate) fn post(uri: &http::Uri, headers: &HeaderMap, payload: Payload) -> http::Request<Body> {
    let mut request = http::Request::new(Full::new(payload.own.chain(payload.shared)));
    *request.method_mut() = http::Method::POST;
    *request.uri_mut() = uri.clone();
    *request.headers_mut() = headers.clone();
    request
}

pub(crate) fn unreadable(what: &str) -> Failure {
    Failure::new("PROTOCOL", format!("the reply is not {what}"))
}

pub(crate) async fn within<T>(
    timeout: Duration,
    call: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = || Failure::new("TIMEOUT", format!("no reply came within {timeout:?}"));
    (tokio::time::timeout(timeout, call).await).unwrap_or_else(|_| Err(late()))
}
