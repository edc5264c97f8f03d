use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use pteron_proto::DEFAULT_MAX_MESSAGE_SIZE;
use pteron_transport::{Channel, Endpoint, Tls};

use crate::client::Shared;
use crate::token::{BoxError, Credentials, Token};
use crate::{Client, Error, blocking};

/// Settings for a [`Client`] or a [`blocking::Client`].
///
/// ```no_run
/// # use std::time::Duration;
/// # use pteron_client::Client;
/// # async fn connect() -> Result<(), Box<dyn std::error::Error>> {
/// let client = Client::builder("https://models.example.com:8001")
///     .root_certificates(std::fs::read("ca.pem")?)
///     .token(std::env::var("PTERON_API_KEY")?)
///     .timeout(Duration::from_secs(2))
///     .connect()
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct ClientBuilder {
    url: String,
    tls: Tls,
    token: Option<Token>,
    connect_timeout: Duration,
    timeout: Option<Duration>,
    max_attempts: u32,
    max_message_size: usize,
}

impl ClientBuilder {
    pub(crate) fn new(url: String) -> Self {
        Self {
            url,
            tls: Tls::default(),
            token: None,
            connect_timeout: Duration::from_secs(10),
            timeout: None,
            max_attempts: 5,
            max_message_size: DEFAULT_MAX_MESSAGE_SIZE,
        }
    }

    /// Trusts the CAs in this PEM text, in place of the system's.
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.tls.roots = Some(pem.into());
        self
    }

    /// Shows the server this certificate chain, for mutual TLS. It and its key are PEM text.
    pub fn client_certificate(
        mut self,
        chain: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        self.tls.identity = Some((chain.into(), key.into()));
        self
    }

    /// The name that the server's certificate must have. The default is the URL's host.
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.server_name = Some(name.into());
        self
    }

    /// Sends this API key or JWT with every call. Without TLS, the network can read it.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(Token::Fixed(token.into()));
        self
    }

    /// Gets tokens from `source`, for those that expire.
    ///
    /// It is asked before the first call, and again whenever the server refuses its last token. The
    /// refused calls share that one fetch, and are sent once more with the new token.
    ///
    /// ```no_run
    /// # async fn sign_in() -> std::io::Result<String> { Ok(String::new()) }
    /// let builder = pteron_client::Client::builder("https://models.example.com")
    ///     .token_source(|| async { sign_in().await });
    /// ```
    pub fn token_source<F, E>(mut self, source: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.token = Some(Token::From(Arc::new(move || {
            let fetch = source();
            Box::pin(async { fetch.await.map_err(Into::into) })
        })));
        self
    }

    /// As [`token_source`](Self::token_source), for a function that blocks. It runs on a thread of
    /// its own.
    ///
    /// ```no_run
    /// let builder = pteron_client::Client::builder("https://models.example.com")
    ///     .blocking_token_source(|| std::fs::read_to_string("/var/run/secrets/token"));
    /// ```
    pub fn blocking_token_source<E>(
        self,
        source: impl Fn() -> Result<String, E> + Send + Sync + 'static,
    ) -> Self
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let source = Arc::new(move || source().map_err(Into::<BoxError>::into));
        self.token_source(move || {
            let source = source.clone();
            async { tokio::task::spawn_blocking(move || source()).await? }
        })
    }

    /// How long a lookup or a connection may take. The default is 10 seconds.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How long a call may take, retries included, unless its
    /// [module says otherwise](crate::Module::with_timeout). There is no limit by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How often a call is tried while it fails as [`Unavailable`](crate::ErrorKind::Unavailable).
    /// The default is 5, and 1 turns retries off.
    ///
    /// The pauses begin at about 0.1 seconds and double, up to 2. A load or an unload is retried
    /// only if it can't have reached the server, and a generation only until its first chunk. A
    /// call in a session or a conversation never is. Nor is a call that the server shed, as with
    /// [`QueueFull`](crate::ErrorKind::QueueFull), since that would add to the overload.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// The largest request or reply, in bytes. The default is 128 MiB, as on the server.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.max_message_size = bytes;
        self
    }

    /// Connects to the server. It tries each address once, and ends when one has answered.
    pub async fn connect(self) -> Result<Client, Error> {
        if self.max_attempts == 0 {
            return Err(Error::invalid("max_attempts must be at least 1"));
        }
        let credentials = Credentials::new(self.token)?;
        let endpoint = Endpoint::new(&self.url, &self.tls, self.connect_timeout);
        let channel = Channel::connect(endpoint.map_err(Error::from_transport)?).await;

        let shared = Arc::new(Shared {
            channel: channel.map_err(Error::from_transport)?,
            credentials,
            timeout: self.timeout,
            max_attempts: self.max_attempts,
            max_message_size: self.max_message_size,
        });
        Ok(Client { shared })
    }

    /// Connects a client whose calls block.
    ///
    /// # Panics
    ///
    /// If it is called from async code.
    pub fn connect_blocking(self) -> Result<blocking::Client, Error> {
        blocking::Client::start(self)
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("url", &self.url)
            .field("connect_timeout", &self.connect_timeout)
            .field("timeout", &self.timeout)
            .field("max_attempts", &self.max_attempts)
            .field("max_message_size", &self.max_message_size)
            .finish_non_exhaustive()
    }
}
