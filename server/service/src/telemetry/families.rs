//! Every metric: its name, labels and source.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use pteron_devices::{ByteCount, MemoryKind};
use pteron_pool::{DeviceStatus, MAX_BATCH, ModelState, ModelStatus};

use super::calls::Series;
use super::exposition::{Exposition, histogram_of};
use crate::{Shared, VERSION};

/// The server as it is now, in Prometheus's text format.
pub(crate) fn scrape(shared: &Shared) -> String {
    let mut out = Exposition::default();
    server(&mut out, shared);
    for calls in shared.telemetry.all_calls() {
        calls.for_each_version(|version, series| requests(&mut out, &calls.model, version, series));
    }
    for status in shared.pool.models() {
        model(&mut out, &status);
    }
    for status in shared.pool.devices() {
        device(&mut out, &status);
    }
    out.into_text()
}

fn bytes(count: ByteCount) -> f64 {
    count.get() as f64
}

#[rustfmt::skip]
fn server(out: &mut Exposition, shared: &Shared) {
    let (pool, traffic) = (&shared.pool, &shared.traffic);
    let leaked = pool.leaks().into_iter().map(|leak| leak.usage.total()).sum();
    for (name, value, help) in [
        ("pteron_ready", shared.health.is_ready().into(),
            "1 if the server wants traffic."),
        ("pteron_queue_limit", pool.options().max_queue as f64,
            "Requests that may wait for one version of a model."),
        ("pteron_sessions_open", pool.sessions().len() as f64,
            "Sessions and sequences that are open."),
        ("pteron_sessions_limit", pool.options().max_sessions as f64,
            "Sessions and sequences that may be open."),
        ("pteron_memory_leaked_bytes", bytes(leaked),
            "Leased memory that has outlived its owner."),
        ("pteron_connections_open", traffic.connections.load(Relaxed) as f64,
            "Connections to all ports."),
        ("pteron_in_flight_bytes", traffic.in_flight.used() as f64,
            "Memory counted for requests and unsent replies."),
        ("pteron_in_flight_limit_bytes", traffic.in_flight.limit() as f64,
            "Memory allowed for requests and unsent replies."),
    ] {
        out.add(name, &[], value, help);
    }
    out.add("pteron_build_info", &[("version", VERSION)], 1.0, "Always 1.");
    let failed = &shared.failed_reloads;
    for (what, flag) in [("api_keys", &failed.api_keys), ("jwks", &failed.jwks), ("tls", &failed.tls)] {
        out.add("pteron_reload_failed", &[("what", what)], flag.load(Relaxed).into(),
            "1 if the latest copy could not be used, so that an older one is in force.");
    }
    for (cause, count) in traffic.refusals() {
        out.add("pteron_refusals_total", &[("cause", cause)], count as f64,
            "Connections and requests refused on arrival.");
    }
}

#[rustfmt::skip]
fn requests(out: &mut Exposition, model: &str, number: Option<u64>, calls: &Series) {
    let version = number.map(|number| number.to_string()).unwrap_or_default();
    let (model, version) = (("model", model), ("version", &*version));
    for (api, code, count) in calls.counts() {
        let labels = [model, version, ("api", api), ("code", code)];
        out.add("pteron_requests_total", &labels, count as f64,
            "Calls to a model that have ended, by gRPC status.");
    }
    if number.is_none() {
        return;
    }
    for (name, times, help) in [
        ("pteron_request_duration_seconds", &calls.duration,
            "Time from an answered call's arrival to its reply."),
        ("pteron_request_queue_seconds", &calls.queue,
            "The part of that time before a lane took the call."),
        ("pteron_request_compute_seconds", &calls.compute,
            "The part of that time on the lane."),
    ] {
        out.add_histogram(name, &[model, version], times.read(), help);
    }
    let first_token = calls.first_token.read();
    if first_token.get_sample_count() > 0 {
        out.add_histogram("pteron_time_to_first_token_seconds", &[model, version], first_token,
            "Time from a generation's arrival to its first token.");
    }
}

#[rustfmt::skip]
fn model(out: &mut Exposition, status: &ModelStatus) {
    let (statistics, version) = (&status.statistics, status.version.to_string());
    let (model, version) = (("model", &*status.name), ("version", &*version));
    for (name, value, help) in [
        ("pteron_requests_waiting", status.waiting as f64,
            "Requests that have not begun to run."),
        ("pteron_queue_seconds_total", status.waited.as_secs_f64(),
            "Time that requests have spent waiting. Its rate is the queue's mean length."),
        ("pteron_model_loaded", (status.state == ModelState::Ready).into(),
            "1 if the model is loaded."),
        ("pteron_model_failed", status.problem.is_some().into(),
            "1 if the model's files have failed to load, or have gone."),
        ("pteron_model_evictions_total", statistics.evictions as f64,
            "Replicas of the model that made way for others."),
        ("pteron_plans_compiled_total", statistics.plans_compiled as f64,
            "Plans compiled for the model, at load and since."),
        ("pteron_plan_misses_total", statistics.guard_misses as f64,
            "Calls whose shapes or values fitted no plan at hand."),
        ("pteron_sessions_opened_total", statistics.sessions_opened as f64,
            "Sessions and sequences that have begun."),
        ("pteron_sessions_expired_total", statistics.sessions_expired as f64,
            "Sessions and sequences that were ended for being idle."),
    ] {
        out.add(name, &[model, version], value, help);
    }

    if status.seems_to_generate || statistics.prompt_tokens > 0 {
        for (name, value, help) in [
            ("pteron_generations_running", status.generating as f64,
                "Generations that have begun and not ended."),
            ("pteron_prompt_tokens_total", statistics.prompt_tokens as f64,
                "Tokens that prompts have added to contexts."),
            ("pteron_generated_tokens_total", statistics.generated_tokens as f64,
                "Tokens that have been generated for clients."),
            ("pteron_generation_preemptions_total", statistics.preemptions as f64,
                "Times that a generation lost its cache for want of memory."),
        ] {
            out.add(name, &[model, version], value, help);
        }
    }

    for (result, loads) in [("ok", statistics.loads), ("failed", statistics.failed_loads)] {
        let labels = [model, version, ("result", result)];
        out.add("pteron_model_loads_total", &labels, loads.count as f64,
            "Attempts to load the model.");
        out.add("pteron_model_load_seconds_total", &labels, loads.time.as_secs_f64(),
            "Time spent on those attempts.");
    }

    // A replica and the one that it replaces may share a device.
    let mut memory = BTreeMap::<_, ByteCount>::new();
    for replica in &status.replicas {
        *memory.entry(&*replica.device).or_default() += replica.usage.total();
    }
    for (device, used) in memory {
        out.add("pteron_model_memory_bytes", &[model, version, ("device", device)], bytes(used),
            "Memory that the model has leased on the device.");
    }

    if !statistics.batches.is_empty() {
        let sizes = statistics.batches.iter().map(|(&size, runs)| (size as u64, runs.count));
        let bounds = (0..=MAX_BATCH.ilog2()).map(|power| 1 << power);
        out.add_histogram("pteron_batch_size", &[model, version], histogram_of(sizes, bounds),
            "Calls that shared each run.");
    }
}

#[rustfmt::skip]
fn device(out: &mut Exposition, status: &DeviceStatus) {
    let device = ("device", &*status.descriptor.name);
    for (name, value, help) in [
        ("pteron_device_up", status.fault.is_none().into(),
            "1 until the device fails."),
        ("pteron_device_busy_seconds_total", status.busy.as_secs_f64(),
            "Time spent running calls. A GPU's is a mean over its lanes."),
        ("pteron_device_memory_limit_bytes", bytes(status.descriptor.limit),
            "The device's memory cap."),
    ] {
        out.add(name, &[device], value, help);
    }
    for kind in MemoryKind::ALL {
        let (labels, used) = ([device, ("kind", kind.name())], bytes(status.usage.of(kind)));
        out.add("pteron_device_memory_used_bytes", &labels, used, "Memory leased on the device.");
    }

    let transfers = status.transfers;
    for (direction, copies) in [("in", transfers.to_device), ("out", transfers.to_host)] {
        let labels = [device, ("direction", direction)];
        out.add("pteron_device_transferred_bytes_total", &labels, copies.bytes as f64,
            "Inputs, outputs and session state copied between the host and the device.");
    }
}
