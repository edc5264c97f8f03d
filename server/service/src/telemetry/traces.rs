//! OpenTelemetry spans for calls, sent as OTLP over HTTP.
//!
//! Spans are made from the times that the pool reports anyway, so nothing below the adapters knows of
//! traces, and without an endpoint none of this runs.

use std::time::{Duration, Instant, SystemTime};

use axum::http::{HeaderMap, Request as HttpRequest, Response, Uri};
use bytes::Bytes;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Span as _, SpanBuilder, SpanKind, Status, TraceContextExt, TracerProvider,
};
use opentelemetry::{Context, Key, KeyValue};
use opentelemetry_http::{HeaderExtractor, HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span};
use pteron_pool::{Finish, Generation, Reply, Request};
use tokio::runtime;

use super::Api;
use crate::VERSION;

const NAME: &str = "pteron";
const PATH: &str = "/v1/traces";
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a collector may hold the server's exit up.
const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// The caller's span, from `traceparent` and `tracestate`.
#[derive(Clone, Default)]
pub(crate) struct Parent(Option<Box<Context>>);

impl Parent {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let context = TraceContextPropagator::new().extract(&HeaderExtractor(headers));
        Self(Some(context.into()))
    }
}

pub(super) struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Traces {
    pub(super) fn start(endpoint: &Uri) -> Result<Self, String> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::Client::builder().timeout(EXPORT_TIMEOUT).build();
        let courier = Courier {
            client: client.map_err(|error| error.to_string())?,
            runtime: runtime::Handle::current(),
        };

        let endpoint = endpoint.to_string();
        let base = endpoint.trim_end_matches('/').trim_end_matches(PATH);
        let exporter = SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_http_client(courier)
            .with_endpoint(format!("{base}{PATH}"))
            .build();
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter.map_err(|error| error.to_string())?)
            .with_resource(resource())
            .build();
        let tracer = provider.tracer(NAME);
        Ok(Self { provider, tracer })
    }

    /// None if the call is not sampled.
    pub(super) fn begin(
        &self,
        api: Api,
        model: &str,
        parent: &Parent,
    ) -> Option<Box<CallSpan<'_>>> {
        let mut span = SpanBuilder::from_name("infer")
            .with_kind(SpanKind::Server)
            .start_with_context(&self.tracer, parent.0.as_ref()?);
        span.is_recording().then(|| {
            if !model.is_empty() {
                span.update_name(format!("infer {model}"));
                span.set_attribute(KeyValue::new("pteron.model", model.to_owned()));
            }
            span.set_attribute(KeyValue::new("pteron.api", api.name()));
            Box::new(CallSpan {
                tracer: &self.tracer,
                span,
                began: (SystemTime::now(), Instant::now()),
            })
        })
    }

    pub(super) async fn finish(&self) {
        let provider = self.provider.clone();
        let flush = move || provider.shutdown_with_timeout(LAST_EXPORT_TIMEOUT);
        if !matches!(tokio::task::spawn_blocking(flush).await, Ok(Ok(()))) {
            tracing::warn!("the last spans did not reach --otlp-endpoint");
        }
    }
}

/// What the `OTEL_` variables say, and otherwise our own name.
fn resource() -> Resource {
    let given = Resource::builder().build().get(&Key::new("service.name"));
    let resource = Resource::builder().with_attribute(KeyValue::new("service.version", VERSION));
    match given.filter(|name| !name.as_str().starts_with("unknown_service")) {
        Some(_) => resource.build(),
        None => resource.with_service_name(NAME).build(),
    }
}

/// The span of one call. It holds nothing that a client wrote.
pub(super) struct CallSpan<'a> {
    tracer: &'a SdkTracer,
    span: Span,
    /// One moment, on both clocks.
    began: (SystemTime, Instant),
}

impl CallSpan<'_> {
    pub(super) fn ran(&mut self, request: &Request, reply: &Reply) {
        self.span.set_attributes([
            KeyValue::new("pteron.version", request.version().to_string()),
            KeyValue::new("pteron.method", request.method().name.clone()),
            KeyValue::new("pteron.device", request.device().to_owned()),
            KeyValue::new("pteron.batch_size", reply.batch_size as i64),
        ]);
        self.add_parts(
            request.arrived(),
            &[("queue", reply.queue), ("compute", reply.compute)],
        );
    }

    pub(super) fn generated(&mut self, generation: &Generation, finish: &Finish) {
        self.span.set_attributes([
            KeyValue::new("pteron.version", generation.version().to_string()),
            KeyValue::new("pteron.device", generation.device().to_owned()),
            KeyValue::new("pteron.prompt_tokens", finish.prompt_tokens as i64),
            KeyValue::new("pteron.generated_tokens", finish.generated_tokens as i64),
        ]);
        let parts = [
            ("queue", finish.queue),
            ("prefill", finish.prefill),
            ("decode", finish.decode),
        ];
        self.add_parts(generation.arrived(), &parts);
    }

    /// Spans within it, which follow one another from `start`.
    fn add_parts(&self, start: Instant, parts: &[(&'static str, Duration)]) {
        let parent = Context::new().with_remote_span_context(self.span.span_context().clone());
        let mut time = self.began.0 + start.saturating_duration_since(self.began.1);
        for &(name, length) in parts {
            let part = SpanBuilder::from_name(name).with_start_time(time);
            time += length;
            part.start_with_context(self.tracer, &parent)
                .end_with_timestamp(time);
        }
    }

    pub(super) fn end(mut self, code: &'static str) {
        self.span.set_attribute(KeyValue::new("pteron.code", code));
        if code != "OK" {
            self.span.set_status(Status::error(code));
        }
        self.span.end();
    }
}

/// The SDK exports from a thread of its own, where there is no runtime for a request to use.
#[derive(Debug)]
struct Courier {
    client: reqwest::Client,
    runtime: runtime::Handle,
}

#[tonic::async_trait]
impl HttpClient for Courier {
    async fn send_bytes(&self, request: HttpRequest<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let client = self.client.clone();
        let send = async move { client.send_bytes(request).await };
        self.runtime.spawn(send).await?
    }
}
