//! The pool, on a fake engine.

mod batching;
mod calls;
mod fake;
mod lanes;
mod loading;
mod placement;
mod reloading;
mod repository;
mod sessions;
mod text;

use std::path::PathBuf;
use std::sync::Arc;

use pteron_pool::{Error, Pool, PoolOptions, Reason, Repository, Request, Result, Target, Terms};
use pteron_tensor::{EValue, Tensor};
use tempfile::TempDir;
use tokio::task::JoinHandle;

/// A repository on disk.
struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        files
            .iter()
            .for_each(|(name, text)| folder.write(name, text));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), text).unwrap();
    }

    async fn pool(&self) -> Arc<Pool> {
        self.pool_with(PoolOptions::default()).await
    }

    async fn pool_with(&self, options: PoolOptions) -> Arc<Pool> {
        let repository = Repository::open(self.0.path()).unwrap();
        Arc::new(
            Pool::open(repository, fake::engine(), options)
                .await
                .unwrap(),
        )
    }
}

fn devices(specs: &[&str]) -> PoolOptions {
    PoolOptions {
        devices: specs.iter().map(|spec| spec.parse().unwrap()).collect(),
        ..PoolOptions::default()
    }
}

fn model(model: &str) -> Target<'_> {
    Target {
        model,
        ..Target::default()
    }
}

async fn call_with(pool: &Pool, target: Target<'_>, input: Vec<f32>) -> Result<f32> {
    finish(pool.begin(target, Terms::default()).await?, input).await
}

async fn finish(mut request: Request, input: Vec<f32>) -> Result<f32> {
    let input = Tensor::from_vec(vec![input.len()], input);
    let reply = request.execute(vec![input.into()]).await?;
    request.succeed();
    match &reply.outputs[..] {
        [EValue::Tensor(output)] => Ok(output.elements().unwrap()[0]),
        other => panic!("{other:?}"),
    }
}

async fn call(pool: &Pool, name: &str, x: f32) -> Result<f32> {
    call_with(pool, model(name), vec![x]).await
}

/// Starts a call, and returns once it has gone as far as it can without another thread.
async fn start(pool: &Arc<Pool>, name: &'static str, input: &[f32]) -> JoinHandle<Result<f32>> {
    let (pool, input) = (pool.clone(), input.to_vec());
    let call = tokio::spawn(async move { call_with(&pool, model(name), input).await });
    tokio::task::yield_now().await;
    call
}

/// Moves the clock on. It runs otherwise, or it would leap ahead whenever a test waits for a lane.
async fn pass_seconds(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(std::time::Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

/// Each replica, as `name/version@device`.
fn placed(pool: &Pool) -> String {
    let mut found = Vec::new();
    for model in pool.models() {
        let name = format!("{}/{}", model.name, model.version);
        found.extend(
            model
                .replicas
                .iter()
                .map(|replica| format!("{name}@{}", replica.device)),
        );
    }
    found.join(" ")
}

fn used(pool: &Pool) -> u64 {
    pool.devices()[0].usage.total().get()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, reason: Reason, part: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.reason, reason, "{error}");
    assert!(error.to_string().contains(part), "{error}");
}
