//! What each port serves. A request reaches a route only if `access::rules` lists it.

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use pteron_proto::inference::grpc_inference_service_server::GrpcInferenceServiceServer;
use pteron_proto::v1::admin_service_server::AdminServiceServer;
use pteron_proto::v1::model_service_server::ModelServiceServer;
use pteron_proto::v1::text_service_server::TextServiceServer;
use tonic::service::Routes;
use tonic_reflection::server::{Builder, Error};

use crate::Shared;
use crate::intake::DESCRIPTORS;
use crate::native::{Admin, Native, Text};
use crate::v2::V2;

pub(crate) fn grpc(shared: &Arc<Shared>) -> Result<Router, Error> {
    let limit = shared.message_limit.bytes();
    let v2 = GrpcInferenceServiceServer::new(V2(shared.clone()));
    let native = ModelServiceServer::new(Native(shared.clone()));
    let text = TextServiceServer::new(Text(shared.clone()));
    let reflection = || {
        let builder = Builder::configure().include_reflection_service(false);
        (DESCRIPTORS.into_iter()).fold(builder, Builder::register_encoded_file_descriptor_set)
    };

    let routes = Routes::new(v2.max_decoding_message_size(limit))
        .add_service(native.max_decoding_message_size(limit))
        .add_service(text.max_decoding_message_size(limit))
        .add_service(AdminServiceServer::new(Admin(shared.clone())))
        .add_service(shared.health.service())
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok(routes.prepare().into_axum_router())
}

pub(crate) fn http(shared: &Arc<Shared>) -> Router {
    let routes = probes_and_metrics().merge(crate::http::routes());
    (routes.layer(DefaultBodyLimit::disable())).with_state(shared.clone())
}

pub(crate) fn monitor(shared: &Arc<Shared>) -> Router {
    let routes = probes_and_metrics().with_state(shared.clone());
    (Routes::from(routes).add_service(shared.health.service())).into_axum_router()
}

fn probes_and_metrics() -> Router<Arc<Shared>> {
    type Server = State<Arc<Shared>>;

    fn answer(is_well: bool) -> StatusCode {
        match is_well {
            true => StatusCode::OK,
            false => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    async fn metrics(State(shared): Server) -> impl IntoResponse {
        let format = [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
        (format, crate::telemetry::scrape(&shared))
    }

    let live = |State(shared): Server| async move { answer(shared.health.is_live()) };
    let ready = |State(shared): Server| async move { answer(shared.health.is_ready()) };
    Router::new()
        .route("/v2/health/live", get(live))
        .route("/v2/health/ready", get(ready))
        .route("/metrics", get(metrics))
}
