//! A model from this machine's disk.
//!
//! It gets a server inside this process, so that a folder and a server answer alike. That listens on
//! loopback, for a random key that never leaves the process.

use std::future;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pteron_client::{Client, Module};
use pteron_pool::{Pool, PoolOptions, Repository};
use pteron_service::{Config, Server};

use super::Args;
use crate::engine::engine;

const SETTINGS: [(&str, &str); 5] = [
    ("grpc", "127.0.0.1:0"),
    ("http", "off"),
    ("load", "lazy"),
    ("poll", "0"),
    ("session_timeout", "0"),
];

pub(super) async fn serve(args: &Args) -> Result<Module> {
    let repository = Repository::open(&program(Path::new(&args.model))?)?;

    let key = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    let key = hex::encode(
        key.map_err(|_| anyhow!("the system has no random numbers"))?
            .expose(),
    );
    let flags = (SETTINGS
        .map(|(name, value)| (name, value.into()))
        .into_iter())
    .chain(args.device.clone().map(|spec| ("device", spec)))
    .chain(args.threads.map(|count| ("threads", count.to_string())));
    let config = Config::load(None, [("PTERON_API_KEY".into(), key.clone())], flags)?;

    pteron_cpu::limit_freed_memory();
    let options = PoolOptions {
        cache: crate::cache::options(None, None)?,
        // The first answer would only wait for it.
        warm_up: false,
        ..config.pool_options()
    };
    let pool = Arc::new(Pool::open(repository, engine(), options).await?);
    let name = pool.model_names().concat();
    let server = Server::bind(config, pool).await?;
    let client = Client::builder(server.config().grpc.to_string()).token(key);
    tokio::spawn(server.run(|| {}, future::pending()));
    Ok(client.connect().await?.module(name))
}

/// The file itself, or a folder's `model.pte`, or else its only program.
fn program(path: &Path) -> Result<PathBuf> {
    ensure!(
        path.exists(),
        "{path:?} does not exist; give a model's folder, or add --server URL to call one by name"
    );
    if let Some(file) = [path.into(), path.join("model.pte")]
        .into_iter()
        .find(|x: &PathBuf| x.is_file())
    {
        return Ok(file);
    }

    let mut programs = Vec::new();
    for entry in path
        .read_dir()
        .with_context(|| format!("cannot read {path:?}"))?
    {
        let name = entry?.file_name();
        let text = name.to_string_lossy().to_lowercase();
        if text.ends_with(".pte") && !text.starts_with('.') {
            programs.push(name);
        }
    }
    programs.sort();
    match &programs[..] {
        [name] => Ok(path.join(name)),
        [] => bail!("{path:?} holds no .pte file; give the folder of one model and one version"),
        names => bail!("{path:?} holds several programs, so name one of them: {names:?}"),
    }
}
