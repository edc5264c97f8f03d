//! The middleware that every request passes, on every port: rule, credential, rate, body.

use std::sync::Arc;

use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, EXPECT};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Request, Response, StatusCode, Version};
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use pteron_pool::{Error, Quoted, Reason, Result};
use tonic::Code;
use tonic::metadata::GRPC_CONTENT_TYPE;
use tower::Service as _;

use crate::access::{Caller, rules};
use crate::http::openai;
use crate::intake::grpc::Messages;
use crate::intake::{self, Allowance, Rpc, Schema, Sender};
use crate::listen::{Connection, Content, Reply, Role};
use crate::status::{to_http, to_status};
use crate::tensor_rpc::TensorRpc;

/// An error resets the request's HTTP/2 stream.
type Outcome = Result<Response<Reply>, h2::Error>;

pub(crate) fn guard(
    connection: Arc<Connection>,
) -> impl Service<Request<Incoming>, Response = Response<Reply>, Error = h2::Error, Future: Send> {
    // Boxed, since hyper and tokio move the future several times before it runs.
    service_fn(move |request| Box::pin(pass(connection.clone(), request)))
}

async fn pass(connection: Arc<Connection>, request: Request<Incoming>) -> Outcome {
    let (head, body) = request.into_parts();
    let (port, version) = (&connection.port, head.version);
    connection.note_request(version);

    let rpc = (port.role != Role::Http).then(|| Schema::rpc(head.uri.path()));
    let rpc = rpc.flatten();
    let is_openai = head.uri.path().starts_with(openai::PREFIX);
    let sender = Sender::new(body, port.config.client_timeout);
    let served = match (identify(&connection, &head, rpc).await, rpc) {
        (Ok((caller, allowance)), Some(rpc)) => {
            serve_grpc(caller, head, rpc, sender, allowance).await
        }
        (Ok((caller, allowance)), None) => {
            Box::pin(serve_http(caller, head, sender, allowance)).await
        }
        (Err(error), _) => Err(turn_down(&head, sender, error)),
    };

    let (mut response, caller) = match served {
        // The one answer that tells any client or proxy that it is safe to send again.
        Ok((_, caller)) if caller.is_turned_away() && version == Version::HTTP_2 => {
            return Err(h2::Reason::REFUSED_STREAM.into());
        }
        Ok((response, caller)) => (response, Some(caller)),
        Err(error) => {
            port.shared.traffic.count_refusal(error.reason);
            match port.role == Role::Grpc || rpc.is_some() {
                true => (refuse_grpc(error).map(Content::Body), None),
                false => (refuse_http(is_openai, error).map(Content::Body), None),
            }
        }
    };
    connection.before_reply(response.headers_mut());
    Ok(response.map(|content| Reply::new(content, caller)))
}

async fn serve_grpc(
    caller: Caller,
    mut head: Parts,
    rpc: Rpc,
    mut sender: Sender,
    allowance: Allowance,
) -> Result<(Response<Content>, Caller)> {
    let mut messages = Messages::new(&mut head.headers, rpc, allowance)?;
    let Some(direct) = TensorRpc::at(head.uri.path()) else {
        return Ok(Box::pin(route(caller, head, messages.into_body(sender))).await);
    };

    head.extensions.insert(caller.clone());
    let shared = caller.connection().port.shared.clone();
    let reply = match messages.only_message(&mut sender).await {
        Ok(message) => direct.serve(shared, head, message).await,
        Err(status) => Err(status),
    };
    let response = match reply {
        Ok(message) => {
            let mut response = Response::new(Content::Message(Some(message)));
            (response.headers_mut()).insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
            response
        }
        Err(status) => {
            if status.code() == Code::ResourceExhausted {
                caller.connection().note_exhaustion();
            }
            status.into_http().map(Content::Body)
        }
    };
    Ok((response, caller))
}

async fn serve_http(
    caller: Caller,
    mut head: Parts,
    mut sender: Sender,
    allowance: Allowance,
) -> Result<(Response<Content>, Caller)> {
    match intake::http::read(&mut head.headers, &mut sender, allowance).await {
        Ok(body) => Ok(route(caller, head, body).await),
        Err(error) => Err(turn_down(&head, sender, error)),
    }
}

async fn route(caller: Caller, mut head: Parts, body: Body) -> (Response<Content>, Caller) {
    head.extensions.insert(caller.clone());
    let mut routes = caller.connection().port.routes.clone();
    let Ok(response) = routes.call(Request::from_parts(head, body)).await;
    (response.map(Content::Body), caller)
}

/// Sees to the rest of a refused request's body.
fn turn_down(head: &Parts, sender: Sender, error: Error) -> Error {
    // Such a client has sent no body, and won't unless it is read.
    let is_waiting = head.headers.contains_key(EXPECT) && !sender.has_begun();
    if head.version < Version::HTTP_2 && !is_waiting && error.reason != Reason::DeadlineExceeded {
        sender.discard_rest();
    }
    error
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
fn refuse_http(is_openai: bool, error: Error) -> Response<Body> {
    let to_http = match is_openai {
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
