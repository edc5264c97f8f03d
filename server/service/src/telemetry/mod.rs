//! Metrics and traces. Calls are counted as they end, and the rest is read at each scrape.

mod calls;
mod exposition;
mod families;
mod history;
mod traces;

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, Uri};
use pteron_pool::{Error, Finish, Generation, Pool, Reason, Reply, Request, Result};
use tonic::Code;

pub(crate) use calls::Api;
pub(crate) use families::scrape;
pub(crate) use history::Recent;
pub(crate) use traces::Parent;

use crate::status::classify;
use calls::Calls;
use traces::{CallSpan, Traces};

pub(crate) struct Telemetry {
    pool: Arc<Pool>,
    /// Those of the repository's models that have been called.
    models: RwLock<HashMap<String, Arc<Calls>>>,
    /// Calls to any other name, which must not become a label.
    strays: Arc<Calls>,
    traces: Option<Traces>,
    started: Instant,
}

impl Telemetry {
    pub(crate) fn new(pool: Arc<Pool>, otlp_endpoint: Option<&Uri>) -> Result<Self, String> {
        Ok(Self {
            pool,
            models: RwLock::default(),
            strays: Arc::new(Calls::new("")),
            traces: otlp_endpoint.map(Traces::start).transpose()?,
            started: Instant::now(),
        })
    }

    /// The trace that a request's headers name.
    pub(crate) fn parent(&self, headers: &HeaderMap) -> Parent {
        (self.traces.as_ref()).map_or_else(Parent::default, |_| Parent::of(headers))
    }

    /// Begins to watch one call.
    pub(crate) fn observe(&self, api: Api, model: &str, parent: &Parent) -> Observation<'_> {
        let calls = self.calls(model);
        let span =
            (self.traces.as_ref()).and_then(|traces| traces.begin(api, &calls.model, parent));
        Observation {
            calls,
            api,
            version: None,
            started: Instant::now(),
            times: None,
            code: Code::Cancelled,
            is_past_quota: false,
            span,
        }
    }

    /// What a model has done lately, if it was ever called.
    pub(crate) fn recent(&self, model: &str) -> Option<Recent> {
        self.find(model).map(|calls| calls.recent())
    }

    pub(crate) fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// Keeps each model's history.
    pub(crate) async fn maintain(&self) {
        loop {
            tokio::time::sleep(history::STEP).await;
            for calls in self.all_calls() {
                calls.remember(&self.pool.versions(&calls.model).unwrap_or_default());
            }
        }
    }

    /// Sends the spans that are still waiting.
    pub(crate) async fn finish(&self) {
        if let Some(traces) = &self.traces {
            traces.finish().await;
        }
    }

    fn find(&self, model: &str) -> Option<Arc<Calls>> {
        let models = self.models.read().unwrap_or_else(PoisonError::into_inner);
        models.get(model).cloned()
    }

    fn calls(&self, model: &str) -> Arc<Calls> {
        self.find(model).unwrap_or_else(|| {
            if !self.pool.has_model(model) {
                return self.strays.clone();
            }
            let mut models = self.models.write().unwrap_or_else(PoisonError::into_inner);
            let calls = models.entry(model.into());
            calls.or_insert_with(|| Arc::new(Calls::new(model))).clone()
        })
    }

    /// In order of name. Models that have left the repository are forgotten.
    fn all_calls(&self) -> Vec<Arc<Calls>> {
        let mut models = self.models.write().unwrap_or_else(PoisonError::into_inner);
        models.retain(|model, _| self.pool.has_model(model));
        let mut all: Vec<_> = models.values().chain([&self.strays]).cloned().collect();
        drop(models);
        all.sort_by(|a, b| a.model.cmp(&b.model));
        all
    }
}

/// One call. It is recorded when this is dropped, which is all that a cancelled call gets.
pub(crate) struct Observation<'a> {
    calls: Arc<Calls>,
    api: Api,
    version: Option<u64>,
    started: Instant,
    /// In the queue, and on the lane.
    times: Option<(Duration, Duration)>,
    code: Code,
    /// A caller's own limits say nothing of the model, and count among the refusals.
    is_past_quota: bool,
    span: Option<Box<CallSpan<'a>>>,
}

impl Observation<'_> {
    pub(crate) fn admitted(&mut self, version: u64) {
        self.version = Some(version);
    }

    pub(crate) fn ran(&mut self, request: &Request, reply: &Reply) {
        self.times = Some((reply.queue, reply.compute));
        if let Some(span) = &mut self.span {
            span.ran(request, reply);
        }
    }

    pub(crate) fn drew_first_token(&self) {
        (self.calls).update(self.version, |it| {
            it.time_first_token(self.started.elapsed())
        });
    }

    pub(crate) fn generated(&mut self, generation: &Generation, finish: &Finish) {
        self.times = Some((finish.queue, finish.prefill + finish.decode));
        if let Some(span) = &mut self.span {
            span.generated(generation, finish);
        }
    }

    pub(crate) fn end<T>(mut self, result: Result<T>) -> Result<T> {
        let is_quota =
            |error: &Error| matches!(error.reason, Reason::RateLimited | Reason::SessionQuota);
        self.is_past_quota = result.as_ref().is_err_and(is_quota);
        let refuser = result.as_ref().err().and_then(|error| error.version);
        self.version = self.version.or(refuser);
        self.code = match &result {
            Ok(_) => Code::Ok,
            Err(error) => classify(error.reason).0,
        };
        result
    }
}

impl Drop for Observation<'_> {
    fn drop(&mut self) {
        let times = self.times.filter(|_| self.code == Code::Ok);
        if !self.is_past_quota {
            let times = times.map(|(queue, compute)| [self.started.elapsed(), queue, compute]);
            (self.calls).update(self.version, |it| it.record(self.api, self.code, times));
        }
        if let Some(span) = self.span.take() {
            span.end(calls::code_name(self.code));
        }
    }
}
