//! A model from this machine's disk.
//!
//! It gets a server inside this process, so that a folder and a server answer alike. That listens on
//! loopback, for a random key that never leaves the process.

use std::future;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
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
    let path = Path::new(&args.model);
    let repository = Repository::open_model(path).with_context(|| {
        format!("cannot open {path:?} (to call a model by name, add --server URL)")
    })?;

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
    ensure!(
        !name.is_empty(),
        "{path:?} holds no .pte file; give the folder of one model"
    );
    let server = Server::bind(config, pool).await?;
    let client = Client::builder(server.config().grpc.to_string()).token(key);
    tokio::spawn(server.run(|| {}, future::pending()));
    Ok(client.connect().await?.module(name))
}
