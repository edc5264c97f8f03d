//! The HTTP API: the Open Inference Protocol as JSON and binary tensors, OpenAI's routes for text,
//! and the status page.

mod body;
mod documents;
pub(crate) mod openai;
mod page;
mod reply;
mod request;

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use pteron_pool::Error;
use pteron_proto::inference as pb;
use serde_json::{Value, json};

pub(crate) use reply::JSON_LENGTH;

use crate::Shared;
use crate::access::Caller;
use crate::status::to_http;
use crate::telemetry::Api;
use crate::v2::{self, metadata, repository, statistics};
use crate::wire::off_thread;

type Answer<T = Json<Value>> = Result<T, Refusal>;

pub(crate) fn routes() -> Router<Arc<Shared>> {
    let mut routes = Router::new()
        .route("/", get(page::page))
        .route("/status", get(page::status))
        .route("/v2", get(server_metadata))
        .route("/v2/models/stats", get(all_statistics))
        .route("/v2/repository/index", post(index))
        .route("/v2/repository/models/{name}/load", post(load))
        .route("/v2/repository/models/{name}/unload", post(unload));
    for model in ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"] {
        routes = routes
            .route(model, get(model_metadata))
            .route(&format!("{model}/ready"), get(model_ready))
            .route(&format!("{model}/config"), get(model_config))
            .route(&format!("{model}/stats"), get(model_statistics))
            .route(&format!("{model}/infer"), post(infer));
    }
    (routes.method_not_allowed_fallback(wrong_method)).merge(openai::routes())
}

struct Refusal(Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        to_http(self.0)
    }
}

/// The model in a route's path.
#[derive(Default, serde::Deserialize)]
struct Model {
    name: String,
    /// Empty for the default.
    #[serde(default)]
    version: String,
}

impl<S: Send + Sync> FromRequestParts<S> for Model {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Answer<Self> {
        let path = Path::from_request_parts(head, state).await;
        let Path(model) = path.map_err(|_| Error::invalid("the path is not UTF-8"))?;
        Ok(model)
    }
}

async fn wrong_method(method: axum::http::Method) -> impl IntoResponse {
    let error = method_refusal(&method).to_string();
    (
        StatusCode::METHOD_NOT_ALLOWED,
        Json(json!({"error": error})),
    )
}

fn method_refusal(method: &axum::http::Method) -> Error {
    Error::invalid(format!(
        "this route doesn't take {method}; the Allow header says what it takes"
    ))
}

async fn infer(
    State(shared): State<Arc<Shared>>,
    caller: Caller,
    Model { name, version }: Model,
    headers: HeaderMap,
    body: Bytes,
) -> Answer<Response> {
    let parent = shared.telemetry.parent(&headers);
    let mut observation = shared.telemetry.observe(Api::V2Http, &name, &parent);
    let reply = async {
        let parts = request::split(&headers, body.clone());
        let json = (parts.as_ref()).map_or(Some(body), |(json, _)| json.clone());
        let json = json.unwrap_or_default();
        let read = off_thread(json.len(), move || {
            let read = parts.and_then(|(json, binary)| request::read(json, binary));
            Ok(read.map_err(|error| (error, request::salvage(&json))))
        });
        let (mut call, forms) = read.await?.map_err(|(error, parameters)| {
            v2::abandon_start(&caller, &name, &parameters);
            error
        })?;
        call.message.model_version = version;

        let encode = |response| reply::write(&caller, response, forms, shared.message_limit);
        v2::infer(&shared, &caller, &mut observation, &name, call, encode).await
    };
    let reply = reply.await;
    Ok(observation.end(reply)?)
}

async fn server_metadata() -> Json<Value> {
    Json(documents::server(metadata::server()))
}

async fn model_metadata(caller: Caller, model: Model) -> Answer {
    let metadata = metadata::model(&caller, model.name, &model.version).await?;
    Ok(Json(documents::model(metadata)))
}

/// The protocol's clients go by the status alone, and take any 4xx for false.
async fn model_ready(caller: Caller, Model { name, version }: Model) -> impl IntoResponse {
    let ready = metadata::is_ready(&caller, &name, &version);
    let status = match ready {
        true => StatusCode::OK,
        false => StatusCode::BAD_REQUEST,
    };
    (status, Json(json!({"name": name, "ready": ready})))
}

async fn model_config(State(shared): State<Arc<Shared>>, caller: Caller, model: Model) -> Answer {
    let config = metadata::config(&shared, &caller, model.name, &model.version).await?;
    Ok(Json(documents::config(config)))
}

async fn model_statistics(caller: Caller, Model { name, version }: Model) -> Answer {
    let report = statistics::report(&caller, &pb::ModelStatisticsRequest { name, version })?;
    Ok(Json(documents::statistics(report)))
}

async fn all_statistics(caller: Caller) -> Answer {
    model_statistics(caller, Model::default()).await
}

async fn index(caller: Caller, body: Bytes) -> Answer {
    let index = repository::index(&caller, &request::read_index(&body)?)?;
    Ok(Json(documents::index(index)))
}

async fn load(caller: Caller, model: Model, body: Bytes) -> Answer<()> {
    let request = pb::RepositoryModelLoadRequest {
        model_name: model.name,
        parameters: request::read_repository_parameters(&body)?,
        ..Default::default()
    };
    Ok(repository::load(&caller, &request).await?)
}

async fn unload(caller: Caller, model: Model, body: Bytes) -> Answer<()> {
    let request = pb::RepositoryModelUnloadRequest {
        model_name: model.name,
        parameters: request::read_repository_parameters(&body)?,
        ..Default::default()
    };
    Ok(repository::unload(&caller, &request).await?)
}
