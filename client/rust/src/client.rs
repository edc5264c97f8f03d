use std::sync::Arc;
use std::time::{Duration, Instant};

use prost::Message;
use pteron_proto::DEFAULT_MAX_MESSAGE_SIZE;
use pteron_proto::v1::{
    self as pb, admin_service_client::AdminServiceClient, model_service_client::ModelServiceClient,
};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use crate::session::within;
use crate::{EValue, Error, ErrorKind, ModelMeta, Reply, RuntimeInfo, Session};

// HTTP/2's defaults would cost a large tensor many round trips.
const STREAM_WINDOW: u32 = 16 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
const FRAME_SIZE: u32 = 1 << 20;

/// tonic panics on a timeout that its header can't express.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Settings for a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    url: String,
    connect_timeout: Duration,
    max_message_size: usize,
}

impl ClientBuilder {
    /// How long connecting may take. The default is 10 seconds.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// The largest request or reply, in bytes. The default is 128 MiB, as on the server.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.max_message_size = bytes;
        self
    }

    /// Connects to the server.
    pub async fn connect(self) -> Result<Client, Error> {
        let url = match self.url.split_once("://") {
            None => format!("http://{}", self.url),
            Some(("http", _)) => self.url,
            Some((scheme, _)) => {
                let message = format!("{scheme:?} URLs are not supported; use http://HOST:PORT");
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        };

        let channel = Endpoint::from_shared(url.clone())
            .map_err(|_| Error::invalid(format!("{url:?} is not a URL like http://HOST:PORT")))?
            .connect_timeout(self.connect_timeout)
            .tcp_nodelay(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_SIZE)
            .connect()
            .await
            .map_err(|error| Error::unavailable(&url, &error))?;

        Ok(Client {
            admin: AdminServiceClient::new(channel.clone())
                .max_decoding_message_size(self.max_message_size),
            stub: ModelServiceClient::new(channel).max_decoding_message_size(self.max_message_size),
            url: url.into(),
            max_message_size: self.max_message_size,
        })
    }
}

/// A connection to a server. Clones share it, and it carries any number of calls at once.
///
/// If the connection breaks, its calls fail with [`ErrorKind::Unavailable`] and the next one
/// connects again.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) stub: ModelServiceClient<Channel>,
    pub(crate) admin: AdminServiceClient<Channel>,
    url: Arc<str>,
    max_message_size: usize,
}

impl Client {
    /// Connects with the default settings. `url` is `http://HOST:PORT`, or just `HOST:PORT`.
    pub async fn connect(url: impl Into<String>) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Begins a client with other settings.
    pub fn builder(url: impl Into<String>) -> ClientBuilder {
        ClientBuilder {
            url: url.into(),
            connect_timeout: Duration::from_secs(10),
            max_message_size: DEFAULT_MAX_MESSAGE_SIZE,
        }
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
            timeout: None,
        }
    }

    /// The server's version, operators and devices.
    pub async fn runtime(&self) -> Result<RuntimeInfo, Error> {
        let (mut stub, request) = (self.stub.clone(), pb::DescribeRuntimeRequest {});
        let reply = self.call(request, None, |request| stub.describe_runtime(request));
        RuntimeInfo::from_wire(reply.await?).ok_or_else(Error::unreadable_reply)
    }

    pub(crate) async fn call<M: Message, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        message: M,
        timeout: Option<Duration>,
        send: impl FnOnce(Request<M>) -> F,
    ) -> Result<R, Error> {
        self.check_size(&message)?;
        let mut request = Request::new(message);
        if let Some(timeout) = timeout {
            request.set_timeout(timeout.min(LONGEST_TIMEOUT));
        }

        let started = Instant::now();
        let reply = send(request).await.map(Response::into_inner);
        reply.map_err(|status| match timeout {
            // tonic reports an expired timeout as a cancellation, on either side.
            Some(timeout) if status.code() == Code::Cancelled && started.elapsed() >= timeout => {
                Error::timed_out(timeout)
            }
            _ => self.error(&status),
        })
    }

    pub(crate) fn check_size(&self, message: &impl Message) -> Result<(), Error> {
        let (size, limit) = (message.encoded_len(), self.max_message_size);
        if size > limit {
            let message = format!(
                "the request has {size} bytes, but the client's max_message_size is {limit}"
            );
            return Err(Error::new(ErrorKind::MessageTooLarge, message));
        }
        Ok(())
    }

    pub(crate) fn error(&self, status: &Status) -> Error {
        Error::from_status(&self.url, status)
    }
}

/// A model on a server, with the settings for calls to it. It is cheap to clone.
#[derive(Clone, Debug)]
#[must_use]
pub struct Module {
    pub(crate) client: Client,
    pub(crate) model: pb::ModelRef,
    pub(crate) placement: pb::Placement,
    pub(crate) options: pb::CallOptions,
    pub(crate) timeout: Option<Duration>,
}

/// A call's rank among those that wait for the same model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// It goes before all others.
    High,
    /// The default.
    #[default]
    Normal,
    /// It goes last, and is the first to be refused when the queue fills.
    Low,
}

impl Module {
    /// Calls this version and not the default.
    pub fn with_version(mut self, version: u64) -> Self {
        self.model.version = Some(version);
        self
    }

    /// Runs calls on this device, such as `cpu`, or has them refused.
    pub fn with_device(mut self, device: impl Into<String>) -> Self {
        self.placement.device = device.into();
        self
    }

    /// Ranks calls among those that wait for the same model.
    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.options.set_priority(match priority {
            Priority::High => pb::Priority::High,
            Priority::Normal => pb::Priority::Normal,
            Priority::Low => pb::Priority::Low,
        });
        self
    }

    /// Has each reply carry the time of each step. Such a call shares no batch.
    pub fn with_profile(mut self) -> Self {
        self.options.profile = true;
        self
    }

    /// Gives up on a call whose reply hasn't begun after this long. There is no limit by default.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The model's methods and their signatures. The server loads the model if need be.
    pub async fn describe(&self) -> Result<ModelMeta, Error> {
        let (client, mut stub) = (&self.client, self.client.stub.clone());
        let request = pb::DescribeModelRequest {
            model: Some(self.model.clone()),
        };
        let reply = client.call(request, self.timeout, |r| stub.describe_model(r));
        ModelMeta::from_wire(reply.await?).ok_or_else(Error::unreadable_reply)
    }

    /// Opens a session, whose calls share the model's mutable state. A call outside any session
    /// sees fresh state and leaves none behind.
    pub async fn session(&self) -> Result<Session, Error> {
        within(self.timeout, Session::open(self)).await
    }

    /// Runs the default method: `forward`, or else the only one.
    pub async fn forward(
        &self,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        self.execute("", inputs).await
    }

    /// Runs a method on all of its inputs in order, including `None` and baked-in scalars.
    ///
    /// For a method that takes nothing, pass `Vec::<EValue>::new()`.
    pub async fn execute(
        &self,
        method: &str,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        let (client, mut stub) = (&self.client, self.client.stub.clone());
        let request = pb::ExecuteRequest {
            model: Some(self.model.clone()),
            method: method.into(),
            inputs: inputs.into_iter().map(|x| x.into().into_wire()).collect(),
            placement: Some(self.placement.clone()),
            options: Some(self.options),
        };
        let reply = client.call(request, self.timeout, |r| stub.execute(r));
        Reply::from_wire(reply.await?).ok_or_else(Error::unreadable_reply)
    }
}
