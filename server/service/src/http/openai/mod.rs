//! The part of OpenAI's API that its clients need for text: completions, chat and the list of models.

mod reply;
mod request;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use pteron_pool::{Error, Output, Reason, Result, Target};
use serde_json::{Value, json};

use crate::Shared;
use crate::access::Caller;
use crate::generation::{Observed, Outlet, stream_of};
use crate::telemetry::{Api, Parent};
use crate::wire::off_thread;
use reply::{Refusal, Writer};
use request::{Asked, Kind};

/// Every route here begins with it.
pub(crate) const PREFIX: &str = "/v1/";

type Answer<T = Response> = Result<T, Refusal>;

pub(super) fn routes() -> Router<Arc<Shared>> {
    let handler = |kind| {
        post(move |State(shared), caller, headers, body| {
            complete(kind, shared, caller, headers, body)
        })
    };
    Router::new()
        .route("/v1/chat/completions", handler(Kind::Chat))
        .route("/v1/completions", handler(Kind::Text))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{name}", get(one_model))
        .method_not_allowed_fallback(wrong_method)
}

pub(crate) fn to_http(error: Error) -> Response {
    Refusal::from(error).into_response()
}

async fn wrong_method(method: Method) -> impl IntoResponse {
    (
        StatusCode::METHOD_NOT_ALLOWED,
        to_http(super::method_refusal(&method)),
    )
}

async fn complete(
    kind: Kind,
    shared: Arc<Shared>,
    caller: Caller,
    headers: HeaderMap,
    body: Bytes,
) -> Answer {
    let parent = shared.telemetry.parent(&headers);
    let asked = off_thread(body.len(), move || Ok(request::read(kind, &body))).await?;
    let asked = asked.inspect_err(|refusal| {
        let _ = (shared.telemetry.observe(Api::OpenAi, "", &parent))
            .end::<()>(Err(Error::clone(&refusal.error)));
    })?;

    let (writer, streams) = (Writer::new(kind, &asked), asked.stream);
    let mut outputs = stream_of(|out| async move {
        let last = generate(&shared, &caller, &parent, asked, &out).await;
        out.send(last).await;
    });
    if !streams {
        let mut text = String::new();
        while let Some(output) = outputs.next().await {
            match output? {
                Output::Chunk(chunk) => text += &chunk.text,
                Output::Finish(finish) => {
                    return Ok(Json(writer.whole(text, &finish)).into_response());
                }
            }
        }
        return Err(Error::new(Reason::Internal, "a generation had no end").into());
    }

    // Until the first output, a refusal can still have its own status.
    let first = outputs.next().await.transpose()?;
    let opening = writer.opening();
    let events = stream::iter(first.map(Ok))
        .chain(outputs)
        .map(move |output| writer.events(output));
    let events = stream::iter([opening]).chain(events);
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        // Or nginx would hold the events back.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(events.map(Ok::<_, Infallible>))).into_response())
}

/// Sends the chunks that have text, and gives what ends them.
async fn generate(
    shared: &Shared,
    caller: &Caller,
    parent: &Parent,
    asked: Asked,
    out: &Outlet<Result<Output>>,
) -> Result<Output> {
    let mut observation = shared.telemetry.observe(Api::OpenAi, &asked.model, parent);
    let run = async {
        let target = Target {
            model: &asked.model,
            ..Target::default()
        };
        let generation = caller.generate(target, asked.prompt, asked.options).await?;
        let mut observed = Observed::new(generation, &mut observation);
        loop {
            match observed.next().await? {
                Output::Chunk(chunk) if chunk.text.is_empty() => {}
                chunk @ Output::Chunk(_) => out.send(Ok(chunk)).await,
                finish => return Ok(finish),
            }
        }
    };
    let finish = run.await;
    observation.end(finish)
}

async fn list_models(State(shared): State<Arc<Shared>>, caller: Caller) -> Json<Value> {
    let models = text_models(&caller).map(|name| model(&shared, name));
    Json(json!({"object": "list", "data": models.collect::<Value>()}))
}

async fn one_model(
    State(shared): State<Arc<Shared>>,
    caller: Caller,
    path: Result<Path<String>, PathRejection>,
) -> Answer<Json<Value>> {
    let Path(name) = path.map_err(|_| Error::invalid("the path is not UTF-8"))?;
    let names: Vec<_> = text_models(&caller).collect();
    match names.contains(&name) {
        true => Ok(Json(model(&shared, name))),
        false => Err(Error::no_model(&name, names.iter()).into()),
    }
}

/// Nothing is loaded to find out.
fn text_models(caller: &Caller) -> impl Iterator<Item = String> {
    let models = caller.models().into_iter();
    models.filter_map(|model| (model.is_default && model.seems_to_generate).then_some(model.name))
}

fn model(shared: &Shared, name: String) -> Value {
    let created = reply::unix_time(SystemTime::now() - shared.telemetry.uptime());
    json!({"id": name, "object": "model", "created": created, "owned_by": "pteron"})
}
