use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Incoming;
use prost::Message;
use pteron_proto::v1::{
    self as pb, admin_service_client::AdminServiceClient, model_service_client::ModelServiceClient,
    text_service_client::TextServiceClient,
};
use pteron_transport::{self as transport, Channel};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::retry::Terms;
use crate::token::Credentials;
use crate::{ClientBuilder, Error, ErrorKind, Module, RuntimeInfo};

/// The connections to a server. Clones share them, and they carry any number of calls at once.
///
/// If the server's name has several addresses, as a headless Kubernetes Service does, calls take
/// turns over those that answer. The name is looked up again every 30 seconds while there are calls,
/// and soon after a connection closes. A broken connection is opened again when it is next needed.
///
/// Its connections run on the Tokio runtime that opened them, so keep a client to one runtime.
#[derive(Clone)]
pub struct Client {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) channel: Channel<Body>,
    pub(crate) credentials: Credentials,
    pub(crate) timeout: Option<Duration>,
    pub(crate) max_attempts: u32,
    pub(crate) max_message_size: usize,
}

impl Client {
    /// Connects with the default settings. `url` is `http://HOST:PORT` or `https://HOST:PORT`.
    pub async fn connect(url: impl Into<String>) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Begins a client with other settings. A `url` with no scheme has TLS if it is given a TLS
    /// setting.
    pub fn builder(url: impl Into<String>) -> ClientBuilder {
        ClientBuilder::new(url.into())
    }

    /// A handle on the model with this name. Nothing is sent until it is called.
    pub fn module(&self, name: impl Into<String>) -> Module {
        Module {
            client: self.clone(),
            model: pb::ModelRef {
                name: name.into(),
                version: None,
            },
            placement: pb::Placement::default(),
            options: pb::CallOptions::default(),
            timeout: self.shared.timeout,
            wants_fresh_state: false,
        }
    }

    /// The server's version, operators and devices.
    pub async fn runtime(&self) -> Result<RuntimeInfo, Error> {
        let send = |request| async { self.model_stub().describe_runtime(request).await };
        let reply = self.call(pb::DescribeRuntimeRequest {}, self.terms(), send);
        RuntimeInfo::from_wire(reply.await?).ok_or_else(Error::unreadable_reply)
    }

    /// Whether the server wants traffic: it has started, and is not shutting down.
    pub async fn is_ready(&self) -> Result<bool, Error> {
        let send = |request| async { self.stub(HealthClient::with_origin).check(request).await };
        let reply = self.call(HealthCheckRequest::default(), self.terms(), send);
        Ok(reply.await?.status() == ServingStatus::Serving)
    }

    pub(crate) fn model_stub(&self) -> ModelServiceClient<Sender> {
        (self.stub(ModelServiceClient::with_origin))
            .max_decoding_message_size(self.shared.max_message_size)
    }

    pub(crate) fn text_stub(&self) -> TextServiceClient<Sender> {
        (self.stub(TextServiceClient::with_origin))
            .max_decoding_message_size(self.shared.max_message_size)
    }

    pub(crate) fn admin_stub(&self) -> AdminServiceClient<Sender> {
        (self.stub(AdminServiceClient::with_origin))
            .max_decoding_message_size(self.shared.max_message_size)
    }

    fn stub<T>(&self, new: fn(Sender, http::Uri) -> T) -> T {
        let channel = &self.shared.channel;
        new(Sender(channel.clone()), channel.endpoint().origin().clone())
    }

    pub(crate) fn terms(&self) -> Terms {
        Terms::repeatable(self.shared.timeout)
    }

    pub(crate) fn check_size(&self, message: &impl Message) -> Result<(), Error> {
        let (size, limit) = (message.encoded_len(), self.shared.max_message_size);
        if size > limit {
            let message = format!(
                "the request has {size} bytes, but the client's max_message_size is {limit}"
            );
            return Err(Error::new(ErrorKind::MessageTooLarge, message));
        }
        Ok(())
    }

    pub(crate) fn error(&self, status: &Status) -> Error {
        Error::from_status(self.shared.channel.endpoint(), status)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.shared.channel).finish()
    }
}

/// The channel, as tonic's stubs take it.
pub(crate) struct Sender(Channel<Body>);

impl Service<http::Request<Body>> for Sender {
    type Response = http::Response<Incoming>;
    type Error = transport::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Self::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let channel = self.0.clone();
        Box::pin(async move { channel.send(request, None).await })
    }
}
