//! Accepts connections, and serves each until it closes or is sent away.

mod connection;
mod reply;
mod roster;
mod socket;
mod tls;
mod warden;

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

pub(crate) use connection::Connection;
pub(crate) use reply::{Content, Reply};
pub(crate) use tls::Tls;

use crate::budget::Budget;
use crate::guard::guard;
use crate::intake::BASE_COST;
use crate::traffic::Cause;
use crate::{Config, Shared};
use roster::Roster;
use socket::{Socket, gathering_replies};
use warden::{Verdict, Warden};

// HTTP/2's defaults would cost a large tensor many round trips.
const STREAM_WINDOW: u32 = 16 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
const FRAME_SIZE: u32 = 256 << 10;

const MAX_HEADER_SIZE: u32 = 16 << 10;

/// A burst of cancelled calls is ordinary, but past this many the connection is closed.
const PENDING_RESETS: usize = 4096;

const BACKLOG: u32 = 4096;

/// A phone that lost its network says nothing, and would hold its sessions and its place.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(120))
    .with_interval(Duration::from_secs(20));

/// Becomes true when the server takes no more connections.
type Closing = watch::Receiver<bool>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Grpc,
    Http,
    Monitor,
}

/// What the connections to one listener have in common.
pub(crate) struct Port {
    pub(crate) role: Role,
    pub(crate) shared: Arc<Shared>,
    pub(crate) config: Arc<Config>,
    /// For health Watch streams: as many as there may be connections.
    pub(crate) watches: Budget,
    pub(crate) routes: Router,
    tls: Option<Arc<Tls>>,
    protocols: Builder<TokioExecutor>,
}

pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    // On Windows it would let another program take the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Port {
    pub(crate) fn new(
        role: Role,
        routes: Router,
        shared: Arc<Shared>,
        config: Arc<Config>,
        tls: Option<Arc<Tls>>,
    ) -> Arc<Self> {
        let mut protocols = Builder::new(TokioExecutor::new());
        protocols.http1().max_buf_size(FRAME_SIZE as usize);
        protocols
            .http2()
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_SIZE)
            .max_header_list_size(MAX_HEADER_SIZE)
            .max_concurrent_streams(config.max_streams as u32)
            .max_pending_accept_reset_streams(PENDING_RESETS)
            // Data that is still on its way to a refused call counts as such an error, so a limit
            // would close the connection of a client that is merely over its rate.
            .max_local_error_reset_streams(None)
            .auto_date_header(role != Role::Grpc);

        Arc::new(Self {
            role,
            shared,
            watches: Budget::new(
                config.max_connections.saturating_mul(BASE_COST),
                "too many health watches are open",
            ),
            config,
            routes,
            tls,
            protocols: match role {
                Role::Grpc => protocols.http2_only(),
                Role::Http | Role::Monitor => protocols,
            },
        })
    }

    /// Ends once `closing` is true and every connection has ended. Dropping it cuts them.
    pub(crate) async fn serve(self: Arc<Self>, listener: TcpListener, closing: Closing) {
        let mut roster = Roster::new(self.config.max_connections);
        let mut admit = |stream| {
            let connection = Arc::new(Connection::new(self.clone()));
            let task = self
                .clone()
                .attend(stream, connection.clone(), closing.clone());
            if !roster.add(&connection, task) {
                self.shared.traffic.count_refusal(Cause::Connections);
            }
        };

        let mut closed = pin!(until_true(closing.clone()));
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = &mut closed => break,
            };
            match accepted {
                Ok((stream, _)) => admit(stream),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }

        // To their clients, those in the kernel's queue are accepted already.
        if let Ok(listener) = listener.into_std() {
            let adopt = |stream: io::Result<std::net::TcpStream>| {
                let stream = stream.ok()?;
                stream.set_nonblocking(true).ok()?;
                TcpStream::from_std(stream).ok()
            };
            let queued = listener.incoming().take(BACKLOG as usize);
            queued.map_while(adopt).for_each(admit);
        }
        roster.until_empty().await;
    }

    async fn attend(
        self: Arc<Self>,
        stream: TcpStream,
        connection: Arc<Connection>,
        closing: Closing,
    ) {
        let _ = stream.set_nodelay(true);
        let _ = SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE);

        let stream = match &self.tls {
            None => Either::Left(stream),
            Some(tls) => {
                let Some(stream) = self.shake_hands(tls, stream, closing.clone()).await else {
                    return self.shared.traffic.count_refusal(Cause::Handshake);
                };
                if let Some([leaf, ..]) = stream.get_ref().1.peer_certificates() {
                    (connection.certified).get_or_init(|| self.shared.access.for_certificate(leaf));
                }
                Either::Right(stream)
            }
        };

        let stream = Socket::new(stream, connection.clone());
        let service = guard(connection.clone());
        let mut serving = pin!((self.protocols).serve_connection(TokioIo::new(stream), service));
        let mut closed = pin!(until_true(closing));
        let mut go_away = pin!(connection.go_away.notified());
        let mut warden = Warden::new(&connection);
        let mut timer = pin!(sleep(warden.pause()));
        loop {
            // In this order, a GOAWAY is written before the reply that asked for it.
            tokio::select! {
                biased;
                () = &mut timer => {}
                () = &mut go_away, if !warden.is_sent_away() => {
                    warden.note_sent_away();
                    serving.as_mut().graceful_shutdown();
                }
                () = &mut closed, if !warden.is_draining() => warden.drain(),
                _ = gathering_replies(&connection, serving.as_mut()) => return,
            }
            match warden.look() {
                Verdict::Keep => {}
                Verdict::SendAway => serving.as_mut().graceful_shutdown(),
                Verdict::Cut => return,
            }
            timer.as_mut().reset(Instant::now() + warden.pause());
        }
    }

    async fn shake_hands(
        &self,
        tls: &Tls,
        stream: TcpStream,
        closing: Closing,
    ) -> Option<TlsStream<TcpStream>> {
        let handshake = timeout(self.config.client_timeout, tls.acceptor().accept(stream));
        let too_late = async {
            until_true(closing).await;
            sleep(warden::DRAIN_LINGER).await;
        };
        tokio::select! {
            result = handshake => result.ok()?.ok(),
            () = too_late => None,
        }
    }
}

async fn until_true(mut closing: Closing) {
    let _ = closing.wait_for(|&is_closing| is_closing).await;
}
