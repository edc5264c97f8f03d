//! The status page. The page itself holds no data and is open to all; its script asks `/status`, which
//! needs a credential like any other route.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use axum::response::{Html, IntoResponse};
use base64::prelude::{BASE64_STANDARD, Engine};
use pteron_pool::{DeviceStatus, ModelState, ModelStatus, ReplicaStatus};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::{Shared, VERSION};

const STYLE: &str = include_str!("status.css");
const SCRIPT: &str = include_str!("status.js");

static PAGE: LazyLock<String> = LazyLock::new(|| {
    let assets = format!("<style>{STYLE}</style><script type=\"module\">{SCRIPT}</script></head>");
    include_str!("status.html").replacen("</head>", &assets, 1)
});

/// Nothing runs or loads but the page's own script and style, and the script can't set markup.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    // A browser hashes the text with its line ends made plain, whatever a checkout made them.
    let hash = |text: &str| digest(&SHA256, text.replace("\r\n", "\n").as_bytes());
    let [style, script] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(hash(text)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
});

pub(super) async fn page() -> impl IntoResponse {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, Html(PAGE.as_str()))
}

pub(super) async fn status(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    let (pool, models) = (&shared.pool, shared.pool.models());
    let models = models.chunk_by(|a, b| a.name == b.name).map(|versions| {
        let name = &versions[0].name;
        json!({
            "name": name,
            "recent": shared.telemetry.recent(name),
            "versions": versions.iter().map(version).collect::<Value>(),
        })
    });
    let status = json!({
        "version": VERSION,
        "ready": shared.health.is_ready(),
        "uptime": shared.telemetry.uptime().as_secs_f64(),
        "sessions": pool.sessions().len(),
        "devices": pool.devices().into_iter().map(device).collect::<Value>(),
        "models": models.collect::<Value>(),
    });
    ([(CACHE_CONTROL, "no-store")], Json(status))
}

fn device(device: DeviceStatus) -> Value {
    json!({
        "name": device.descriptor.name,
        "description": device.description,
        "simulated": device.descriptor.is_simulated(),
        "runs_models": device.runs_models,
        "used": device.usage.total().get(),
        "limit": device.descriptor.limit.get(),
        "under_pressure": device.is_under_pressure,
        "busy": device.busy.as_secs_f64(),
        "fault": device.fault,
    })
}

fn version(model: &ModelStatus) -> Value {
    let replica = |replica: &ReplicaStatus| {
        let used = replica.usage.total().get();
        json!({"device": replica.device, "used": used, "retired": replica.is_retired})
    };
    json!({
        // As text, since a script can't hold every 64-bit integer.
        "number": model.version.to_string(),
        "default": model.is_default,
        "state": match model.state {
            ModelState::Ready => "ready",
            ModelState::Loading => "loading",
            ModelState::Unloaded => "unloaded",
            ModelState::Failed => "failed",
        },
        "problem": model.problem.as_ref().or(model.text_problem.as_ref()),
        "waiting": model.waiting,
        "text": model.text.as_ref().map(|text| json!({
            "context": text.vocabulary.context,
            "generating": model.generating,
            "tokens": model.statistics.generated_tokens,
        })),
        "replicas": model.replicas.iter().map(replica).collect::<Value>(),
    })
}
