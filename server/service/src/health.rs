//! The flags behind ServerLive, ServerReady and the standard gRPC health service.

use std::sync::atomic::{AtomicBool, Ordering};

use pteron_proto::inference::grpc_inference_service_server as v2;
use pteron_proto::v1::model_service_server as native;
use pteron_proto::v1::text_service_server as text;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

/// The empty name stands for the whole server.
const SERVICES: [&str; 4] = [
    "",
    v2::SERVICE_NAME,
    native::SERVICE_NAME,
    text::SERVICE_NAME,
];

pub(crate) struct Health {
    live: AtomicBool,
    ready: AtomicBool,
    reporter: HealthReporter,
}

impl Health {
    /// Starts as not ready.
    pub(crate) async fn new() -> Self {
        let health = Self {
            live: AtomicBool::new(true),
            ready: AtomicBool::new(false),
            reporter: HealthReporter::new(),
        };
        health.set_ready(false).await;
        health
    }

    pub(crate) fn service(&self) -> HealthServer<HealthService> {
        HealthServer::new(HealthService::from_health_reporter(self.reporter.clone()))
    }

    pub(crate) fn is_live(&self) -> bool {
        self.live.load(Ordering::Relaxed)
    }

    /// For a server that only a restart can help.
    pub(crate) fn fail(&self) {
        self.live.store(false, Ordering::Relaxed);
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed)
    }

    pub(crate) async fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
        let status = match ready {
            true => ServingStatus::Serving,
            false => ServingStatus::NotServing,
        };
        for service in SERVICES {
            self.reporter.set_service_status(service, status).await;
        }
    }

    /// Ends every Watch stream, each of which would otherwise hold a shutdown up.
    pub(crate) async fn close(&self) {
        for service in SERVICES {
            self.reporter.clone().clear_service_status(service).await;
        }
    }
}
