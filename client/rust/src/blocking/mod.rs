//! The same client, for programs without an async runtime.
//!
//! ```no_run
//! use pteron_client::Tensor;
//! use pteron_client::blocking::Client;
//!
//! let digits = Client::connect("http://127.0.0.1:8001")?.module("digits");
//! let reply = digits.forward([Tensor::new([1, 1, 8, 8], vec![0.0f32; 64])?])?;
//! # Ok::<(), pteron_client::Error>(())
//! ```
//!
//! A client has one thread for its connections, and any number of threads may call through it.
//! A call panics if it is made from async code, where it would stall other tasks.

mod text;

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::{
    ClientBuilder, EValue, Error, ErrorKind, ModelMeta, ModelStatus, Plan, Priority, Reply,
    RuntimeInfo, ServerStatus,
};

pub use text::{Conversation, Generation, Turn};

/// Runs the connections until the client and all that came from it are dropped.
#[derive(Debug)]
struct Driver {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Driver {
    fn wait<T>(&self, call: impl Future<Output = T>) -> T {
        self.handle.block_on(call)
    }
}

impl Drop for Driver {
    /// A runtime's own drop would wait for a stuck lookup, and panic in async code.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// A [`crate::Client`] whose calls block.
#[derive(Clone, Debug)]
pub struct Client {
    inner: crate::Client,
    driver: Arc<Driver>,
}

impl Client {
    /// Connects with the default settings. `url` is `http://HOST:PORT` or `https://HOST:PORT`.
    pub fn connect(url: impl Into<String>) -> Result<Self, Error> {
        Self::builder(url).connect_blocking()
    }

    /// Begins a client with other settings. End with [`ClientBuilder::connect_blocking`].
    pub fn builder(url: impl Into<String>) -> ClientBuilder {
        crate::Client::builder(url)
    }

    pub(crate) fn start(builder: ClientBuilder) -> Result<Self, Error> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("pteron-client")
            .enable_all()
            .build()
            .map_err(|error| Error::new(ErrorKind::Other, format!("cannot start: {error}")))?;
        let driver = Arc::new(Driver {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        });
        let inner = driver.wait(builder.connect())?;
        Ok(Self { inner, driver })
    }

    /// A handle on the model with this name. Nothing is sent until it is called.
    pub fn module(&self, name: impl Into<String>) -> Module {
        Module {
            inner: self.inner.module(name),
            driver: self.driver.clone(),
        }
    }

    /// See [`crate::Client::runtime`].
    pub fn runtime(&self) -> Result<RuntimeInfo, Error> {
        self.driver.wait(self.inner.runtime())
    }

    /// See [`crate::Client::is_ready`].
    pub fn is_ready(&self) -> Result<bool, Error> {
        self.driver.wait(self.inner.is_ready())
    }

    /// See [`crate::Client::models`].
    pub fn models(&self) -> Result<Vec<ModelStatus>, Error> {
        self.driver.wait(self.inner.models())
    }

    /// See [`crate::Client::status`].
    pub fn status(&self) -> Result<ServerStatus, Error> {
        self.driver.wait(self.inner.status())
    }
}

/// A [`crate::Module`] whose calls block.
#[derive(Clone, Debug)]
#[must_use]
pub struct Module {
    inner: crate::Module,
    driver: Arc<Driver>,
}

impl Module {
    /// See [`crate::Module::with_version`].
    pub fn with_version(mut self, version: u64) -> Self {
        self.inner = self.inner.with_version(version);
        self
    }

    /// See [`crate::Module::with_device`].
    pub fn with_device(mut self, device: impl Into<String>) -> Self {
        self.inner = self.inner.with_device(device);
        self
    }

    /// See [`crate::Module::with_priority`].
    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.inner = self.inner.with_priority(priority);
        self
    }

    /// See [`crate::Module::with_profile`].
    pub fn with_profile(mut self) -> Self {
        self.inner = self.inner.with_profile();
        self
    }

    /// See [`crate::Module::with_timeout`].
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.inner = self.inner.with_timeout(timeout);
        self
    }

    /// See [`crate::Module::with_fresh_state`].
    pub fn with_fresh_state(mut self) -> Self {
        self.inner = self.inner.with_fresh_state();
        self
    }

    /// See [`crate::Module::describe`].
    pub fn describe(&self) -> Result<ModelMeta, Error> {
        self.driver.wait(self.inner.describe())
    }

    /// See [`crate::Module::session`].
    pub fn session(&self) -> Result<Session, Error> {
        Ok(Session {
            inner: self.driver.wait(self.inner.session())?,
            driver: self.driver.clone(),
        })
    }

    /// See [`crate::Module::forward`].
    pub fn forward(
        &self,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        self.driver.wait(self.inner.forward(inputs))
    }

    /// See [`crate::Module::execute`].
    pub fn execute(
        &self,
        method: &str,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        self.driver.wait(self.inner.execute(method, inputs))
    }

    /// See [`crate::Module::load`].
    pub fn load(&self) -> Result<ModelStatus, Error> {
        self.driver.wait(self.inner.load())
    }

    /// See [`crate::Module::unload`].
    pub fn unload(&self) -> Result<(), Error> {
        self.driver.wait(self.inner.unload())
    }

    /// See [`crate::Module::plans`].
    pub fn plans(&self) -> Result<Vec<Plan>, Error> {
        self.driver.wait(self.inner.plans())
    }
}

/// A [`crate::Session`] whose calls block.
#[derive(Debug)]
pub struct Session {
    inner: crate::Session,
    driver: Arc<Driver>,
}

impl Session {
    /// See [`crate::Session::version`].
    pub fn version(&self) -> u64 {
        self.inner.version()
    }

    /// See [`crate::Session::device`].
    pub fn device(&self) -> &str {
        self.inner.device()
    }

    /// See [`crate::Session::forward`].
    pub fn forward(
        &mut self,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        self.driver.wait(self.inner.forward(inputs))
    }

    /// See [`crate::Session::execute`].
    pub fn execute(
        &mut self,
        method: &str,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        self.driver.wait(self.inner.execute(method, inputs))
    }

    /// See [`crate::Session::close`].
    pub fn close(self) {
        self.driver.wait(self.inner.close());
    }
}
