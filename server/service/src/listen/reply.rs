//! A reply's body, which counts as in flight until the socket has taken it.

use std::io::IoSlice;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use axum::http::{HeaderMap, HeaderValue};
use bytes::Buf;
use hyper::body::{Body, Frame, SizeHint};
use tonic::Status;

use crate::access::{Caller, Held};
use crate::intake::BASE_COST;
use crate::rope::Rope;

pub(crate) struct Reply {
    content: Content,
    /// None for a refusal.
    caller: Option<Caller>,
}

pub(crate) enum Content {
    Body(axum::body::Body),
    /// A gRPC call's only message, if it is still to be sent, and then a status of OK.
    Message(Option<Rope>),
}

impl Reply {
    pub(crate) fn new(content: Content, caller: Option<Caller>) -> Self {
        Self { content, caller }
    }

    fn piece(&self, bytes: Rope) -> Piece {
        if let Some(caller) = &self.caller {
            caller.connection().has_new_reply.store(true, Relaxed);
        }
        // A small, lone reply is covered by its request's own cost.
        let size = bytes.remaining();
        let caller = (self.caller.as_ref()).filter(|it| it.is_stream() || size > BASE_COST);
        let held = caller.map(|caller| {
            caller.connection().unsent.fetch_add(1, Relaxed);
            caller.hold_regardless(size)
        });
        Piece { bytes, held }
    }
}

impl Body for Reply {
    type Data = Piece;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Piece>, axum::Error>>> {
        let frame = match &mut self.content {
            Content::Body(body) => {
                let frame = Pin::new(body).poll_frame(cx);
                return frame.map_ok(|frame| frame.map_data(|bytes| self.piece(bytes.into())));
            }
            Content::Message(message) => match message.take() {
                Some(message) => Frame::data(self.piece(message)),
                None => {
                    self.content = Content::Body(axum::body::Body::empty());
                    let ok = (Status::GRPC_STATUS, HeaderValue::from_static("0"));
                    Frame::trailers(HeaderMap::from_iter([ok]))
                }
            },
        };
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.content, Content::Body(body) if body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Body(body) => body.size_hint(),
            Content::Message(_) => SizeHint::default(),
        }
    }
}

/// hyper takes a piece whole and at once, so only its buffer can tell how the client is reading.
pub(crate) struct Piece {
    bytes: Rope,
    held: Option<Held>,
}

impl Buf for Piece {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.bytes.chunks_vectored(slices)
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        if let Some(held) = &self.held {
            held.caller.connection().sent.fetch_add(count, Relaxed);
        }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if let Some(held) = &self.held {
            let connection = held.caller.connection();
            connection.unsent.fetch_sub(1, Relaxed);
            connection.note_progress();
        }
    }
}
