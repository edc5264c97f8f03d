//! gRPC calls whose requests are already bytes.

use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::header::{CONTENT_TYPE, TE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Response, StatusCode, Uri};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use prost::Message;
use pteron_transport::{Channel, Endpoint, Fault, RESENDS};

use crate::Failure;
use crate::wire::{Body, MOST_KEPT, Payload, drain, post, unreadable};

/// A flag for compression and a length come before each message.
const PREFIX: usize = 5;

/// Calls take turns over them.
pub(crate) struct Channels {
    channels: Vec<Channel<Body>>,
    turn: AtomicUsize,
    headers: HeaderMap,
}

impl Channels {
    pub(crate) async fn connect(
        endpoint: Endpoint,
        connections: usize,
        mut headers: HeaderMap,
    ) -> Result<Self, Failure> {
        let mut channels = Vec::new();
        for _ in 0..connections.max(1) {
            channels.push(Channel::connect(endpoint.clone()).await?);
        }
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(TE, HeaderValue::from_static("trailers"));
        Ok(Self {
            channels,
            turn: AtomicUsize::new(0),
            headers,
        })
    }

    pub(crate) fn uri(&self, path: &'static str) -> Uri {
        let mut parts = self.endpoint().origin().clone().into_parts();
        parts.path_and_query = Some(PathAndQuery::from_static(path));
        Uri::from_parts(parts).expect("an origin has a scheme and an authority")
    }

    /// Reads the reply without decoding it. Calls with one affinity keep to one connection.
    pub(crate) async fn call(
        &self,
        uri: &Uri,
        payload: Payload,
        affinity: Option<usize>,
    ) -> Result<(), Failure> {
        let (head, body) = self.send(uri, payload, affinity).await?.into_parts();
        let trailers = drain(self.endpoint(), body, None).await?;
        verdict(head.status, trailers.as_ref().unwrap_or(&head.headers))
    }

    /// Makes a call with one reply, which `what` names.
    pub(crate) async fn ask<R: Message + Default>(
        &self,
        path: &'static str,
        request: &impl Message,
        what: &str,
    ) -> Result<R, Failure> {
        let mut reply = None;
        let keep = |message| reply = Some(message);
        self.stream(&self.uri(path), request, what, keep).await?;
        reply.ok_or_else(|| unreadable(what))
    }

    /// Hands over each reply as soon as it has come.
    pub(crate) async fn stream<R: Message + Default>(
        &self,
        uri: &Uri,
        request: &impl Message,
        what: &str,
        mut take: impl FnMut(R),
    ) -> Result<(), Failure> {
        let payload = frame(&[], request.encode_to_vec().into());
        let (head, mut body) = self.send(uri, payload, None).await?.into_parts();
        let (mut unread, mut trailers) = (BytesMut::new(), None);
        while let Some(frame) = body.frame().await {
            match frame.map_err(|e| self.endpoint().broke(&e))?.into_data() {
                Ok(data) if unread.len() < MOST_KEPT => unread.put(data),
                Ok(_) => {}
                Err(frame) => trailers = frame.into_trailers().ok(),
            }
            while let Some(message) = split_message(&mut unread) {
                take(R::decode(message).map_err(|_| unreadable(what))?);
            }
        }
        verdict(head.status, trailers.as_ref().unwrap_or(&head.headers))
    }

    async fn send(
        &self,
        uri: &Uri,
        payload: Payload,
        affinity: Option<usize>,
    ) -> Result<Response<Incoming>, Failure> {
        let turn = affinity.unwrap_or_else(|| self.turn.fetch_add(1, Ordering::Relaxed));
        let count = self.channels.len();
        let (channel, affinity) = (&self.channels[turn % count], affinity.map(|x| x / count));

        let mut resends = 0;
        loop {
            let request = post(uri, &self.headers, payload.clone());
            match channel.send(request, affinity).await {
                Err(error) if error.fault == Fault::Refused && resends < RESENDS => resends += 1,
                reply => return Ok(reply?),
            }
        }
    }

    fn endpoint(&self) -> &Endpoint {
        self.channels[0].endpoint()
    }
}

/// Takes the first message, if all of it has come.
fn split_message(unread: &mut BytesMut) -> Option<Bytes> {
    let end = PREFIX + unread.get(1..PREFIX)?.get_u32() as usize;
    (end <= unread.len()).then(|| unread.split_to(end).freeze().slice(PREFIX..))
}

fn verdict(http_status: StatusCode, trailers: &HeaderMap) -> Result<(), Failure> {
    if trailers.get("grpc-status").is_some_and(|code| code == "0") {
        return Ok(());
    }
    Err(match tonic::Status::from_header_map(trailers) {
        Some(status) => Failure::new(name(status.code()), status.message()),
        None if http_status.is_success() => unreadable("gRPC: it has no status"),
        None => Failure::new(
            format!("HTTP {}", http_status.as_u16()),
            "the reply is not gRPC, so it came from a proxy or from the HTTP port",
        ),
    })
}

/// `DEADLINE_EXCEEDED` for `DeadlineExceeded`.
fn name(code: tonic::Code) -> String {
    let mut name = String::new();
    for letter in format!("{code:?}").chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_uppercase());
    }
    name
}

/// A message of `first` and then `shared`.
pub(crate) fn frame(first: &[u8], shared: Bytes) -> Payload {
    let mut bytes = Vec::with_capacity(PREFIX + first.len());
    bytes.put_u8(0);
    bytes.put_u32((first.len() + shared.len()) as u32);
    bytes.put_slice(first);
    let own = bytes.into();
    Payload { own, shared }
}
