use std::time::Duration;

use pteron_proto::v1 as pb;
use pteron_proto::v1::session_request::Request;
use pteron_proto::v1::session_response::Response;

use crate::duplex::{Duplex, opening, timeout_nanos};
use crate::{Client, EValue, Error, Module, Reply};

type Stream = Duplex<pb::SessionRequest, pb::SessionResponse>;

/// Calls that share a model's mutable state, such as a KV cache. See [`Module::session`].
///
/// A session stays on one version and one device, and ends when it is dropped. After an error of
/// kind [`SessionLost`](crate::ErrorKind::SessionLost), its state is gone and every later call fails
/// in the same way. It never goes on from fresh state, or from a state that a failed call has
/// changed, so its calls are never retried.
///
/// Each holds one of its connection's HTTP/2 streams. While they are all taken (1,024 on a Pteron
/// server by default, and often about 100 on a proxy), the client's other calls wait.
///
/// ```no_run
/// # use pteron_client::{Error, Module, Tensor};
/// # async fn decode(llama: Module, tokens: Vec<i64>) -> Result<(), Error> {
/// let mut session = llama.session().await?;
/// for (position, token) in (0i64..).zip(tokens) {
///     let inputs = [Tensor::new([1, 1], vec![token])?, Tensor::new([1], vec![position])?];
///     let logits = session.forward(inputs).await?.outputs;
/// }
/// session.close().await;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Session {
    client: Client,
    /// The stream, or why there is none any more.
    stream: Result<Stream, Error>,
    options: pb::CallOptions,
    timeout: Option<Duration>,
    version: u64,
    device: String,
}

impl Session {
    pub(crate) async fn open(module: &Module) -> Result<Self, Error> {
        let client = &module.client;
        let start = |request| async { client.model_stub().run_session(request).await };
        let open = message(Request::Open(opening(module)));
        let (stream, first): (Stream, _) = Duplex::open(module, open, start).await?;
        let Some(Response::Opened(opened)) = first.response else {
            return Err(Error::unreadable_reply());
        };
        let version = opened.model.and_then(|model| model.version);
        Ok(Self {
            client: client.clone(),
            stream: Ok(stream),
            options: module.options,
            timeout: module.timeout,
            version: version.ok_or_else(Error::unreadable_reply)?,
            device: opened.device,
        })
    }

    /// The version of the model that answers its calls.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Where its calls run.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Runs the default method: `forward`, or else the only one.
    pub async fn forward(
        &mut self,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        self.execute("", inputs).await
    }

    /// Runs a method, as [`Module::execute`] does. Dropping the future ends the session, since
    /// nobody could tell whether the call had changed the state.
    pub async fn execute(
        &mut self,
        method: &str,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        let call = pb::SessionCall {
            method: method.into(),
            inputs: inputs.into_iter().map(|x| x.into().into_wire()).collect(),
            timeout_nanos: timeout_nanos(self.timeout),
            options: Some(self.options),
        };
        self.client.check_size(&call)?;

        let abandoned = Error::session_lost("a call was abandoned before its reply came");
        let exchange = async {
            let mut stream = std::mem::replace(&mut self.stream, Err(abandoned))?;
            let reply = stream.exchange(message(Request::Call(call)), self.timeout);
            let outcome = match reply.await?.response.ok_or_else(Error::unreadable_reply)? {
                Response::Result(reply) => {
                    Ok(Reply::from_wire(reply).ok_or_else(Error::unreadable_reply)?)
                }
                Response::Error(error) => Err(Error::from_call(error)),
                Response::Opened(_) => return Err(Error::unreadable_reply()),
            };
            Ok::<_, Error>((stream, outcome))
        };

        match exchange.await {
            Ok((stream, outcome)) => {
                self.stream = Ok(stream);
                outcome
            }
            Err(error) => {
                let lost = error.into_loss();
                self.stream = Err(lost.clone());
                Err(lost)
            }
        }
    }

    /// Ends the session, and waits a few seconds at most until the server has let go of it.
    pub async fn close(self) {
        if let Ok(stream) = self.stream {
            stream.close().await;
        }
    }
}

fn message(request: Request) -> pb::SessionRequest {
    let request = Some(request);
    pb::SessionRequest { request }
}
