//! Prometheus metrics. Requests are counted as they end, and the rest is read at each scrape.

use std::time::{Duration, Instant};

use metrics::{
    counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
    with_local_recorder,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use pteron_devices::MemoryKind;
use pteron_pool::{DeviceStatus, ModelStatus, Pool, Result};

use crate::status::classify;

const REQUESTS: &str = "pteron_requests_total";
const DURATION: &str = "pteron_request_duration_seconds";
const WAITING: &str = "pteron_requests_waiting";
const LOADED: &str = "pteron_model_loaded";
const LOADS: &str = "pteron_model_loads_total";
const PLANS: &str = "pteron_plans_compiled_total";
const MEMORY_USED: &str = "pteron_device_memory_used_bytes";
const MEMORY_LIMIT: &str = "pteron_device_memory_limit_bytes";

const BUCKETS: [f64; 17] = [
    0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
    30.0, 60.0,
];

/// One server's metrics.
pub(crate) struct Metrics(PrometheusRecorder);

impl Metrics {
    pub(crate) fn new() -> Self {
        let builder = PrometheusBuilder::new().set_buckets(&BUCKETS);
        let recorder = builder.expect("there are buckets").build_recorder();
        with_local_recorder(&recorder, || {
            describe_counter!(
                REQUESTS,
                "Calls to a model that have ended, by gRPC status."
            );
            describe_histogram!(
                DURATION,
                "Time from an answered call's arrival to its reply."
            );
            describe_gauge!(WAITING, "Requests that wait for a load, a plan or a lane.");
            describe_gauge!(LOADED, "1 if the model is loaded, and otherwise 0.");
            describe_counter!(LOADS, "Attempts to load the model, by result.");
            describe_counter!(PLANS, "Plans compiled for the model, at load and since.");
            describe_gauge!(MEMORY_USED, "Memory leased on the device, by kind.");
            describe_gauge!(MEMORY_LIMIT, "The device's memory cap.");
        });
        Self(recorder)
    }

    /// Counts and times one call. `model` becomes a label only if the pool has such a model.
    pub(crate) async fn observe<T>(
        &self,
        api: &'static str,
        pool: &Pool,
        model: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut observation = Observation {
            metrics: self,
            api,
            model: if pool.has_model(model) { model } else { "" },
            code: "CANCELLED",
            started: Instant::now(),
        };
        let result = call.await;
        observation.code = result
            .as_ref()
            .map_or_else(|e| classify(e.reason).2, |_| OK);
        result
    }

    pub(crate) fn render(&self, pool: &Pool) -> String {
        with_local_recorder(&self.0, || {
            pool.devices().into_iter().for_each(sample_device);
            pool.models().into_iter().for_each(sample_model);
        });
        self.0.handle().render()
    }

    /// Folds timings into their buckets, so that they don't pile up when nobody scrapes.
    pub(crate) async fn tidy_for_ever(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            self.0.handle().run_upkeep();
        }
    }
}

const OK: &str = "OK";

/// Records on drop, which is all that a cancelled call gets.
struct Observation<'a> {
    metrics: &'a Metrics,
    api: &'static str,
    model: &'a str,
    code: &'static str,
    started: Instant,
}

impl Drop for Observation<'_> {
    fn drop(&mut self) {
        let Self {
            api, model, code, ..
        } = *self;
        with_local_recorder(&self.metrics.0, || {
            counter!(REQUESTS, "model" => model.to_owned(), "api" => api, "code" => code)
                .increment(1);
            if code == OK {
                histogram!(DURATION, "model" => model.to_owned()).record(self.started.elapsed());
            }
        });
    }
}

fn sample_device(device: DeviceStatus) {
    let name = device.descriptor.name;
    for kind in MemoryKind::ALL {
        let used = device.usage.of(kind).get() as f64;
        gauge!(MEMORY_USED, "device" => name.clone(), "kind" => kind.name()).set(used);
    }
    gauge!(MEMORY_LIMIT, "device" => name).set(device.descriptor.limit.get() as f64);
}

fn sample_model(model: ModelStatus) {
    let labels = [
        ("model", model.name),
        ("version", model.version.to_string()),
    ];
    gauge!(WAITING, &labels).set(model.waiting as f64);
    gauge!(LOADED, &labels).set(u8::from(model.loaded));
    counter!(PLANS, &labels).absolute(model.plans_compiled);

    let statistics = model.statistics;
    for (result, loads) in [
        ("ok", statistics.loads),
        ("failed", statistics.failed_loads),
    ] {
        let labels = [&labels[..], &[("result", result.into())]].concat();
        counter!(LOADS, &labels).absolute(loads.count);
    }
}
