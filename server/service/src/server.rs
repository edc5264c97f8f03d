//! The listeners, and the order in which the server starts and stops.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use pteron_pool::Pool;
use pteron_proto::inference::grpc_inference_service_server::GrpcInferenceServiceServer;
use pteron_proto::v1::admin_service_server::AdminServiceServer;
use pteron_proto::v1::model_service_server::ModelServiceServer;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tonic::transport::server::TcpIncoming;
use tower::util::MapResponseLayer;

use crate::health::Health;
use crate::message_limit::MessageLimit;
use crate::metrics::Metrics;
use crate::native::{Admin, Native};
use crate::v2::V2;
use crate::{Config, Load, Shared};

// HTTP/2's defaults would cost a large tensor many round trips.
const STREAM_WINDOW: u32 = 16 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
const FRAME_SIZE: u32 = 1 << 20;

/// A burst of cancelled calls is ordinary, but past this many the connection is closed.
const PENDING_RESETS: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("cannot listen on {address}: {error}; choose another address with --{setting}")]
    Listen {
        setting: &'static str,
        address: SocketAddr,
        error: io::Error,
    },

    #[error("every device has failed")]
    NoDevice,

    #[error("the gRPC server failed")]
    Grpc(#[from] tonic::transport::Error),

    #[error("the HTTP server failed")]
    Http(#[from] io::Error),

    #[error("reflection could not be set up")]
    Reflection(#[from] tonic_reflection::server::Error),
}

/// A server whose ports are bound.
pub struct Server {
    config: Config,
    shared: Arc<Shared>,
    grpc: TcpListener,
    http: TcpListener,
}

impl Server {
    pub async fn bind(mut config: Config, pool: Arc<Pool>) -> Result<Self, ServerError> {
        let grpc = listen("grpc", &mut config.grpc).await?;
        let http = listen("http", &mut config.http).await?;
        let shared = Arc::new(Shared {
            pool,
            health: Health::new().await,
            metrics: Metrics::new(),
            message_limit: MessageLimit(config.max_message_size),
        });
        Ok(Self {
            config,
            shared,
            grpc,
            http,
        })
    }

    /// With the real port, if 0 was asked for.
    pub fn grpc_address(&self) -> SocketAddr {
        self.config.grpc
    }

    pub fn http_address(&self) -> SocketAddr {
        self.config.http
    }

    /// Serves until `stop` ends or no device is left, and then drains. `on_ready` is called when
    /// readiness is gained.
    pub async fn run(
        self,
        on_ready: impl FnOnce(),
        stop: impl Future<Output = ()>,
    ) -> Result<(), ServerError> {
        let (config, shared) = (&self.config, &self.shared);
        tracing::info!(grpc = %config.grpc, http = %config.http, "listening");

        let (close, closed) = oneshot::channel();
        let life = async {
            let start = async {
                if config.load == Load::Eager {
                    shared.pool.load_all().await;
                }
                shared.health.set_ready(true).await;
                tracing::info!("ready");
                on_ready();
            };
            let mut stop = pin!(async {
                tokio::select! {
                    () = stop => {}
                    () = shared.pool.until_out_of_service() => shared.health.fail(),
                }
            });
            tokio::select! {
                () = start => stop.await,
                () = &mut stop => {}
            }

            shared.health.set_ready(false).await;
            tracing::info!("draining");
            sleep(config.drain_delay).await;

            let _ = close.send(());
            shared.health.close().await;
            sleep(config.drain_timeout).await;
            tracing::warn!("closing the connections that outlasted --drain-timeout");
        };

        tokio::select! {
            result = serve_grpc(self.grpc, shared, closed) => result?,
            result = serve_http(self.http, shared) => result?,
            () = shared.pool.maintain() => {}
            () = life => {}
            () = shared.metrics.tidy_for_ever() => {}
        }
        match shared.health.is_live() {
            true => Ok(()),
            false => Err(ServerError::NoDevice),
        }
    }
}

/// Binds `address`, and updates it to the one that was bound.
async fn listen(
    setting: &'static str,
    address: &mut SocketAddr,
) -> Result<TcpListener, ServerError> {
    let wanted = *address;
    let refuse = |error| ServerError::Listen {
        setting,
        address: wanted,
        error,
    };
    let listener = TcpListener::bind(wanted).await.map_err(refuse)?;
    *address = listener.local_addr().map_err(refuse)?;
    Ok(listener)
}

/// Ends once `closed` has fired and every accepted call has finished.
async fn serve_grpc(
    listener: TcpListener,
    shared: &Arc<Shared>,
    closed: oneshot::Receiver<()>,
) -> Result<(), ServerError> {
    let limit = shared.message_limit;
    let v2 = GrpcInferenceServiceServer::new(V2(shared.clone()));
    let native = ModelServiceServer::new(Native(shared.clone()));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(pteron_proto::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };

    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    tonic::transport::Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_SIZE)
        .http2_max_pending_accept_reset_streams(Some(PENDING_RESETS))
        .layer(MapResponseLayer::new(move |reply| limit.reword(reply)))
        .add_service(v2.max_decoding_message_size(limit.bytes()))
        .add_service(native.max_decoding_message_size(limit.bytes()))
        .add_service(AdminServiceServer::new(Admin(shared.clone())))
        .add_service(shared.health.service())
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(incoming, async { drop(closed.await) })
        .await?;
    Ok(())
}

async fn serve_http(listener: TcpListener, shared: &Arc<Shared>) -> io::Result<()> {
    async fn metrics(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
        let format = [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
        (format, shared.metrics.render(&shared.pool))
    }

    let routes = axum::Router::new().route("/metrics", get(metrics));
    axum::serve(listener, routes.with_state(shared.clone())).await
}
