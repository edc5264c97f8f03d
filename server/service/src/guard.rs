//! The tower middleware that every request passes, on every port: rule, credential, rate, body.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::http::header::EXPECT;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Request, Response, StatusCode, Version};
use axum::response::IntoResponse;
use hyper::body::Incoming;
use pteron_pool::{Error, Quoted, Reason, Result};
use tower::{Service, service_fn};

use crate::access::{Caller, rules};
use crate::http::openai;
use crate::intake::grpc::Messages;
use crate::intake::{self, Allowance, Rpc, Schema, Sender};
use crate::listen::{Connection, Reply, Role};
use crate::status::{to_http, to_status};

/// An error resets the request's HTTP/2 stream.
type Outcome = Result<Response<Reply>, h2::Error>;

pub(crate) fn guard(
    connection: Arc<Connection>,
    routes: Router,
) -> impl Service<Request<Incoming>, Response = Response<Reply>, Error = h2::Error, Future: Send> + Clone
{
    service_fn(move |request| pass(connection.clone(), routes.clone(), request))
}

async fn pass(
    connection: Arc<Connection>,
    mut routes: Router,
    request: Request<Incoming>,
) -> Outcome {
    let (mut head, body) = request.into_parts();
    let (port, version) = (&connection.port, head.version);
    connection.note_request(version);

    let rpc = (port.role != Role::Http).then(|| Schema::rpc(head.uri.path()));
    let rpc = rpc.flatten();
    let sender = Sender::new(body, port.config.client_timeout);
    let (mut response, caller) = match let_in(&connection, &mut head, rpc, sender).await {
        Ok((caller, body)) => {
            head.extensions.insert(caller.clone());
            let Ok(response) = routes.call(Request::from_parts(head, body)).await;
            if caller.is_turned_away() && version == Version::HTTP_2 {
                // The one answer that tells any client or proxy that it is safe to send again.
                return Err(h2::Reason::REFUSED_STREAM.into());
            }
            (response, Some(caller))
        }
        Err(error) => {
            port.shared.traffic.count_refusal(error.reason);
            match port.role == Role::Grpc || rpc.is_some() {
                true => (refuse_grpc(error), None),
                false => (refuse_http(head.uri.path(), error), None),
            }
        }
    };

    connection.before_reply(response.headers_mut());
    Ok(response.map(|body| Reply::new(body, caller)))
}

async fn let_in(
    connection: &Arc<Connection>,
    head: &mut Parts,
    rpc: Option<Rpc>,
    mut sender: Sender,
) -> Result<(Caller, Body)> {
    // Such a client has sent no body, and won't unless it is read.
    let mut is_waiting = head.headers.contains_key(EXPECT);
    let error = match (identify(connection, head, rpc).await, rpc) {
        (Ok((caller, allowance)), Some(rpc)) => {
            let messages = Messages::new(&mut head.headers, rpc, allowance)?;
            return Ok((caller, messages.into_body(sender)));
        }
        (Ok((caller, allowance)), None) => {
            match intake::http::read(&mut head.headers, &mut sender, allowance).await {
                Ok(body) => return Ok((caller, body)),
                Err(error) => {
                    is_waiting &= !sender.has_begun();
                    error
                }
            }
        }
        (Err(error), _) => error,
    };
    if head.version < Version::HTTP_2 && !is_waiting && error.reason != Reason::DeadlineExceeded {
        sender.discard_rest();
    }
    Err(error)
}

/// Decides from the request's head alone.
async fn identify(
    connection: &Arc<Connection>,
    head: &Parts,
    rpc: Option<Rpc>,
) -> Result<(Caller, Allowance)> {
    let (port, path) = (&connection.port, head.uri.path());
    let need = match port.role {
        Role::Grpc => rpc.and(rules::for_grpc(path)),
        Role::Http => rules::for_http(path),
        Role::Monitor => rules::for_monitor(path),
    };
    let need = need.ok_or_else(|| match port.role {
        Role::Grpc => Error::new(
            Reason::Unsupported,
            format!("there is no RPC {}", Quoted(path)),
        ),
        _ => Error::new(
            Reason::MethodNotFound,
            format!("there is no route {}", Quoted(path)),
        ),
    })?;

    let certified = connection.certified.get();
    let grant = port.shared.access.admit(head, need, certified).await?;
    let is_stream = rpc.is_some_and(|rpc| rpc.is_stream);
    let caller = Caller::new(connection.clone(), grant, need, is_stream);
    let allowance = Allowance::new(caller.clone(), need, port.shared.message_limit)?;
    Ok((caller, allowance))
}

fn refuse_grpc(error: Error) -> Response<Body> {
    let is_unsupported = error.reason == Reason::Unsupported;
    let mut response = to_status(error).into_http();
    if is_unsupported {
        let encodings = HeaderValue::from_static("identity,gzip,deflate");
        (response.headers_mut()).insert("grpc-accept-encoding", encodings);
    }
    response
}

/// Before a handler, these two reasons concern the body: its encoding, or how slowly it comes.
fn refuse_http(path: &str, error: Error) -> Response<Body> {
    let to_http = match path.starts_with(openai::PREFIX) {
        true => openai::to_http,
        false => to_http,
    };
    let status = match error.reason {
        Reason::DeadlineExceeded => StatusCode::REQUEST_TIMEOUT,
        Reason::Unsupported => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        _ => return to_http(error),
    };
    (status, to_http(error)).into_response()
}
