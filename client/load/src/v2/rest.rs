//! The protocol over HTTP/1.1.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use pteron_tensor::{DType, Scalar};
use pteron_transport::Endpoint;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::{Inputs, Model, Parameter, Parameters, Port, Step, Value};
use crate::Failure;
use crate::wire::{Body, Payload, drain, post, unreadable};

const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub(super) struct Rest {
    endpoint: Endpoint,
    replicas: Vec<Replica>,
    turn: AtomicUsize,
    /// One for each connection that is in use.
    permits: Semaphore,
    /// Calls that found none free.
    held_back: AtomicUsize,
    headers: HeaderMap,
    binary: bool,
}

struct Replica {
    address: SocketAddr,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    free: Vec<SendRequest<Body>>,
    /// Each sequence keeps its connection, since a balancer may send another elsewhere.
    reserved: HashMap<u32, SendRequest<Body>>,
}

impl Idle {
    fn take(&mut self, step: Option<Step>) -> Option<SendRequest<Body>> {
        let reserved = step.and_then(|step| self.reserved.remove(&step.id));
        reserved.or_else(|| self.free.pop())
    }

    fn put(&mut self, sender: SendRequest<Body>, step: Option<Step>) {
        match step.filter(|step| !step.end) {
            Some(step) => drop(self.reserved.insert(step.id, sender)),
            None => self.free.push(sender),
        }
    }
}

pub(super) struct Encoded {
    uri: Uri,
    parameters: Parameters,
    /// The JSON begins with its parameters, which a sequence's call replaces.
    payload: Payload,
    /// How many of the shared bytes are JSON.
    shared_json: usize,
}

impl Rest {
    pub(super) async fn connect(
        endpoint: Endpoint,
        connections: usize,
        mut headers: HeaderMap,
        binary: bool,
    ) -> Result<Self, Failure> {
        let host = endpoint.origin().authority().map(|host| host.as_str());
        if let Some(Ok(host)) = host.map(HeaderValue::from_str) {
            headers.entry(HOST).or_insert(host);
        }
        let mut rest = Self {
            replicas: reachable(&endpoint).await?,
            endpoint,
            turn: AtomicUsize::new(0),
            permits: Semaphore::new(connections),
            held_back: AtomicUsize::new(0),
            headers,
            binary,
        };

        if binary {
            #[derive(Deserialize)]
            struct Metadata {
                extensions: Option<Vec<String>>,
            }
            let extensions = rest.get::<Metadata>("/v2").await?.extensions;
            rest.binary = (extensions.iter().flatten()).any(|name| name == "binary_tensor_data");
        }
        let kind = HeaderValue::from_static(match rest.binary {
            true => "application/octet-stream",
            false => "application/json",
        });
        rest.headers.entry(CONTENT_TYPE).or_insert(kind);
        Ok(rest)
    }

    pub(super) fn is_binary(&self) -> bool {
        self.binary
    }

    pub(super) fn take_held_back(&self) -> usize {
        self.held_back.swap(0, Ordering::Relaxed)
    }

    pub(super) async fn inputs(&self, model: &Model) -> Result<Vec<Port>, Failure> {
        #[derive(Deserialize)]
        struct Metadata {
            inputs: Option<Vec<Port>>,
        }
        let metadata: Metadata = self.get(&path(model)).await?;
        Ok(metadata.inputs.unwrap_or_default())
    }

    pub(super) fn encode(
        &self,
        model: &Model,
        inputs: &Inputs,
        parameters: &Parameters,
    ) -> Result<Encoded, Failure> {
        let (mut described, mut raw) = (Vec::new(), Vec::new());
        for (name, value) in inputs {
            let mut input =
                json!({"name": name, "datatype": value.datatype(), "shape": value.shape()});
            if self.binary {
                let bytes = value.raw();
                input["parameters"] = json!({"binary_data_size": bytes.len()});
                raw.push(bytes);
            } else {
                input["data"] = elements(value).ok_or_else(|| {
                    Failure::new(
                        "UNSENT",
                        format!("JSON can't hold the NaN or infinity in {name:?}"),
                    )
                })?;
            }
            described.push(input);
        }

        let mut shared = format!(r#""inputs":{}}}"#, json!(described)).into_bytes();
        let shared_json = shared.len();
        raw.iter().for_each(|bytes| shared.extend_from_slice(bytes));
        let mut parameters = parameters.clone();
        if self.binary {
            (parameters.entry("binary_data_output".into())).or_insert(Parameter::Bool(true));
        }
        Ok(Encoded {
            uri: uri(&(path(model) + "/infer"))?,
            payload: Payload {
                own: opening(&parameters),
                shared: shared.into(),
            },
            parameters,
            shared_json,
        })
    }

    pub(super) async fn infer(&self, encoded: &Encoded, step: Option<Step>) -> Result<(), Failure> {
        let mut payload = encoded.payload.clone();
        if let Some(step) = step {
            let mut parameters = encoded.parameters.clone();
            parameters.extend(step.parameters());
            payload.own = opening(&parameters);
        }

        let json_length = payload.own.len() + encoded.shared_json;
        let mut request = post(&encoded.uri, &self.headers, payload);
        if self.binary {
            (request.headers_mut()).insert(JSON_LENGTH, json_length.into());
        }
        self.call(request, step, None).await
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        let mut request = post(&uri(path)?, &self.headers, Payload::default());
        *request.method_mut() = Method::GET;
        let mut reply = Vec::new();
        self.call(request, None, Some(&mut reply)).await?;
        serde_json::from_slice(&reply).map_err(|_| unreadable("v2 metadata"))
    }

    async fn call(
        &self,
        mut request: Request<Body>,
        step: Option<Step>,
        kept: Option<&mut Vec<u8>>,
    ) -> Result<(), Failure> {
        if self.permits.available_permits() == 0 {
            self.held_back.fetch_add(1, Ordering::Relaxed);
        }
        let _permit = self.permits.acquire().await;
        let affinity = step.map(|step| step.id as usize);
        let turn = affinity.unwrap_or_else(|| self.turn.fetch_add(1, Ordering::Relaxed));
        let replica = &self.replicas[turn % self.replicas.len()];

        // The server may have closed an idle connection. Then the request comes back unsent.
        let (sender, reply) = loop {
            let idle = replica.idle().take(step);
            let reused = idle.is_some();
            let mut sender = match idle {
                Some(sender) => sender,
                None => open(&self.endpoint, replica.address).await?,
            };
            let _ = sender.ready().await;
            match sender.try_send_request(request).await {
                Ok(reply) => break (sender, reply),
                Err(mut error) => match error.take_message() {
                    Some(unsent) if reused => request = unsent,
                    _ => return Err(self.endpoint.broke(error.error()).into()),
                },
            }
        };

        let (status, mut refusal) = (reply.status(), Vec::new());
        let kept = if status.is_success() {
            kept
        } else {
            Some(&mut refusal)
        };
        drain(&self.endpoint, reply.into_body(), kept).await?;
        replica.idle().put(sender, step);
        match status.is_success() {
            true => Ok(()),
            false => Err(Failure::new(
                format!("HTTP {}", status.as_u16()),
                reason(&refusal),
            )),
        }
    }
}

impl Replica {
    fn idle(&self) -> MutexGuard<'_, Idle> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The addresses that take a connection. `localhost` often has one that doesn't.
async fn reachable(endpoint: &Endpoint) -> Result<Vec<Replica>, Failure> {
    let mut attempts = JoinSet::new();
    for address in endpoint.resolve().await? {
        let endpoint = endpoint.clone();
        attempts.spawn(async move {
            let mut idle = Idle::default();
            idle.put(open(&endpoint, address).await?, None);
            let idle = Mutex::new(idle);
            Ok(Replica { address, idle })
        });
    }

    let mut results = attempts.join_all().await;
    if results.iter().any(Result::is_ok) {
        results.retain(Result::is_ok);
    }
    results.into_iter().collect()
}

async fn open(endpoint: &Endpoint, address: SocketAddr) -> Result<SendRequest<Body>, Failure> {
    let socket = TokioIo::new(endpoint.open_http1(address).await?);
    let (sender, connection) = (http1::handshake(socket).await).map_err(|e| endpoint.broke(&e))?;
    tokio::spawn(connection);
    Ok(sender)
}

fn opening(parameters: &Parameters) -> Bytes {
    format!(r#"{{"parameters":{},"#, json!(parameters)).into()
}

fn elements(value: &Value) -> Option<serde_json::Value> {
    let tensor = match value {
        Value::Tensor(tensor) => tensor,
        Value::Text { shape, text } => return Some(json!(vec![text; shape.iter().product()])),
    };
    let element = |scalar| match (scalar, tensor.dtype()) {
        (Scalar::Bool(x), _) => Some(json!(x)),
        (Scalar::Int(x), DType::U64) => Some(json!(x as u64)),
        (Scalar::Int(x), _) => Some(json!(x)),
        (Scalar::Float(x), _) => x.is_finite().then(|| json!(x)),
    };
    tensor.scalars().map(element).collect()
}

fn path(model: &Model) -> String {
    let [name, version] = [&model.name, &model.version].map(|x| utf8_percent_encode(x, ESCAPED));
    match model.version.is_empty() {
        true => format!("/v2/models/{name}"),
        false => format!("/v2/models/{name}/versions/{version}"),
    }
}

fn uri(path: &str) -> Result<Uri, Failure> {
    (path.parse()).map_err(|error| Failure::new("UNSENT", format!("the model's URL: {error}")))
}

/// The protocol's `{"error": ...}`, or the start of whatever a proxy sent.
fn reason(reply: &[u8]) -> String {
    #[derive(Deserialize)]
    struct Refusal {
        error: String,
    }
    match serde_json::from_slice::<Refusal>(reply) {
        Ok(refusal) => refusal.error,
        Err(_) => (String::from_utf8_lossy(&reply[..reply.len().min(300)]).trim()).into(),
    }
}
