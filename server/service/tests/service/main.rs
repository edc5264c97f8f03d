//! The server on loopback, over a fake engine.

mod admin;
mod config;
#[path = "../../../pool/tests/pool/fake.rs"]
mod fake;
mod guard;
mod http;
mod life_cycle;
mod native;
mod openai;
mod sessions;
mod streams;
mod telemetry;
mod text;
mod v2;

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use pteron_client::Client;
use pteron_pool::{Pool, Repository};
use pteron_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use pteron_service::{Config, Server, ServerError};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tonic::transport::Channel;

struct Running {
    channel: Channel,
    v2: GrpcInferenceServiceClient<Channel>,
    client: Client,
    url: String,
    http: SocketAddr,
    ready: oneshot::Receiver<()>,
    stop: Option<oneshot::Sender<()>>,
    task: JoinHandle<Result<(), ServerError>>,
    folder: tempfile::TempDir,
}

impl Running {
    /// Serves `files` as the model `m`. It is listening, but perhaps not ready.
    async fn start(files: &[(&str, &str)], flags: &[(&'static str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("m")).unwrap();
        for (name, text) in files {
            std::fs::write(folder.path().join("m").join(name), text).unwrap();
        }

        let ports = [("grpc", "127.0.0.1:0"), ("http", "127.0.0.1:0")];
        let flags = ports
            .iter()
            .chain(flags)
            .map(|&(key, value)| (key, value.to_owned()));
        let config = Config::load(None, [], flags).unwrap();
        let repository = Repository::open(folder.path()).unwrap();
        let pool = Pool::open(repository, fake::engine(), config.pool_options())
            .await
            .unwrap();
        let server = Server::bind(config, Arc::new(pool)).await.unwrap();
        let (url, http) = (
            format!("http://{}", server.config().grpc),
            server.config().http.unwrap(),
        );

        let ((announce, ready), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let on_ready = move || announce.send(()).unwrap_or_default();
        let task = tokio::spawn(server.run(on_ready, async { drop(stopped.await) }));

        let channel = Channel::from_shared(url.clone())
            .unwrap()
            .connect()
            .await
            .unwrap();
        Self {
            v2: GrpcInferenceServiceClient::new(channel.clone()),
            client: Client::connect(&url).await.unwrap(),
            channel,
            url,
            http,
            ready,
            stop: Some(stop),
            task,
            folder,
        }
    }

    async fn of(program: &str) -> Self {
        Self::start(&[("model.pte", program)], &[]).await
    }

    /// For what the server does after a client has stopped waiting for it.
    async fn until_metric(&self, line: &str) {
        let began = std::time::Instant::now();
        while !self.metrics().await.lines().any(|found| found == line) {
            assert!(began.elapsed().as_secs() < 30, "never saw {line}");
        }
    }

    async fn metrics(&self) -> String {
        let address = self.http;
        let scrape = move || {
            let (mut stream, mut text) = (
                std::net::TcpStream::connect(address).unwrap(),
                String::new(),
            );
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
            stream.read_to_string(&mut text).unwrap();
            text
        };
        tokio::task::spawn_blocking(scrape).await.unwrap()
    }
}

fn vector(elements: &[f32]) -> pteron_client::Tensor {
    pteron_client::Tensor::new([elements.len()], elements.to_vec()).unwrap()
}
