//! A connection's socket, which is read in rounds while its tensor calls find the server full.
//!
//! Waking for one request takes a core from a running call, and costs several times what refusing
//! it does. Under a flood that would be a tenth of a small server.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::yield_now;
use tokio::time::{Sleep, sleep};

use super::Connection;

const ROUND: Duration = Duration::from_millis(10);

/// A client that sends more than this in a round is read at once, or its socket would fill.
const MOST_IN_A_ROUND: usize = 128 << 10;

pub(super) struct Socket<S> {
    stream: S,
    connection: Arc<Connection>,
    pause: Option<Pin<Box<Sleep>>>,
    /// Since it was last seen to be flooded.
    bytes_read: usize,
}

impl<S> Socket<S> {
    pub(super) fn new(stream: S, connection: Arc<Connection>) -> Self {
        Self {
            stream,
            connection,
            pause: None,
            bytes_read: 0,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Socket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(cx));
            self.pause = None;
        }

        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        self.bytes_read = (self.bytes_read).saturating_add(buffer.filled().len() - before);
        if read.is_pending()
            && self.connection.take_flooded()
            && mem::take(&mut self.bytes_read) <= MOST_IN_A_ROUND
        {
            // The next byte to come still wakes the task, which then waits for this.
            self.pause = Some(Box::pin(sleep(ROUND)));
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Socket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Drives a connection, but when a reply wakes it lets the tasks that are ready go first. Their
/// replies then leave in one write, and not in one each.
///
/// It does not yield for a request. That would reverse those that come together on several
/// connections, and some clients send the calls of one sequence so.
pub(super) fn gathering_replies<F: Future>(
    connection: &Connection,
    mut serving: Pin<&mut F>,
) -> impl Future<Output = F::Output> {
    let mut has_yielded = false;
    poll_fn(move |cx| {
        has_yielded = !has_yielded
            && connection.has_new_reply.load(Relaxed)
            && pin!(yield_now()).poll(cx).is_pending();
        if has_yielded {
            return Poll::Pending;
        }
        let driven = serving.as_mut().poll(cx);
        connection.has_new_reply.store(false, Relaxed);
        driven
    })
}
