//! What the soak does to a server, and what it expects of each.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use pteron_client::{Client, EValue, ErrorKind, Module, Reply};
use pteron_load::Failure;
use pteron_load::v2::{self, Model, Protocol, Share, Value, Workload};
use pteron_transport::{Endpoint, Tls};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use crate::fixture::{Call, Case, as_tensor, in_project, program, to_engine};
use crate::server::Server;

/// The first is the one whose file is replaced, and the last has state.
const MODELS: [&str; 8] = [
    "fixtures/resnet-xnnpack",
    "fixtures/mobilenet-xnnpack",
    "fixtures/vit-portable",
    "fixtures/bert-xnnpack",
    "fixtures/add",
    "fixtures/dtypes",
    "fixtures/methods",
    "effects/decoder",
];
/// They give the same answers.
const REPLACEMENTS: [&str; 2] = ["resnet-xnnpack", "resnet-portable"];

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Call,
    V2Grpc,
    V2Http,
    Cancel,
    ShortDeadline,
    BadInput,
    Session,
    AbandonedSession,
    NewConnection,
    Reload,
    Unload,
    ReplaceFile,
}

/// Each with its share in a thousand.
pub(crate) const ACTIONS: [(Action, u32); 12] = [
    (Action::Call, 450),
    (Action::V2Grpc, 150),
    (Action::V2Http, 150),
    (Action::Cancel, 80),
    (Action::ShortDeadline, 60),
    (Action::BadInput, 20),
    (Action::Session, 40),
    (Action::AbandonedSession, 20),
    (Action::NewConnection, 19),
    (Action::Reload, 5),
    (Action::Unload, 5),
    (Action::ReplaceFile, 1),
];

fn name(model: &str) -> &str {
    model.rsplit('/').next().unwrap_or(model)
}

fn folder(model: &str) -> PathBuf {
    in_project(&format!("tests/{model}")).into()
}

pub(crate) fn repository() -> Result<TempDir> {
    let repository = TempDir::new()?;
    for model in MODELS {
        let copy = repository.path().join(format!("{}.pte", name(model)));
        fs::copy(folder(model).join("model.pte"), copy)?;
    }
    Ok(repository)
}

pub(crate) struct Site {
    client: Client,
    address: String,
    repository: PathBuf,
    cases: Vec<Case>,
    grpc: Arc<Workload>,
    http: Arc<Workload>,
}

impl Site {
    pub(crate) async fn new(server: &Server, repository: &Path) -> Result<Arc<Self>> {
        let cases = Vec::from(MODELS.map(|model| Case::open(&folder(model))));
        let address = server.address("grpc=")?;
        Ok(Arc::new(Self {
            client: connect(address).await?,
            address: address.into(),
            repository: repository.into(),
            grpc: workload(address, Protocol::Grpc, &cases).await?,
            http: workload(server.address("http=")?, Protocol::Http, &cases).await?,
            cases,
        }))
    }

    /// Gives an action's index in [`ACTIONS`], and the action.
    pub(crate) fn act(
        self: &Arc<Self>,
        rng: &mut Rng,
    ) -> (usize, impl Future<Output = Result<(), Failure>> + use<>) {
        let (mut index, mut point) = (0, rng.u32(..1000));
        while let Some(rest) = point.checked_sub(ACTIONS[index].1) {
            (index, point) = (index + 1, rest);
        }
        let (site, mut rng) = (self.clone(), rng.fork());
        (index, async move {
            site.perform(ACTIONS[index].0, &mut rng).await
        })
    }

    async fn perform(&self, action: Action, rng: &mut Rng) -> Result<(), Failure> {
        let model = rng.usize(..MODELS.len());
        let (module, case) = (self.client.module(name(MODELS[model])), &self.cases[model]);
        let call = &case.calls[if case.stateful {
            0
        } else {
            rng.usize(..case.calls.len())
        }];
        let send = |module: Module| async move {
            module
                .with_fresh_state()
                .execute(&call.method, call.inputs.clone())
                .await
        };
        let brief = Duration::from_micros(rng.u64(..2000));

        match action {
            Action::Call => check(call, send(module).await?),
            Action::V2Grpc => self.grpc.call(rng).1.await,
            Action::V2Http => self.http.call(rng).1.await,
            Action::Cancel => match cut_short(rng, send(module)).await {
                Some(reply) => check(call, reply?),
                None => Ok(()),
            },
            Action::ShortDeadline => match send(module.with_timeout(brief)).await {
                Err(e)
                    if matches!(e.kind(), ErrorKind::DeadlineExceeded | ErrorKind::QueueFull) =>
                {
                    Ok(())
                }
                reply => check(call, reply?),
            },
            Action::BadInput => match module.forward([EValue::None]).await {
                Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
                Err(error) => Err(error.into()),
                Ok(_) => Err(Failure::new("WrongAnswer", "a bad input was answered")),
            },
            Action::Session => self.converse().await,
            Action::AbandonedSession => {
                (timeout(2 * brief, self.converse()).await).unwrap_or(Ok(()))
            }
            Action::NewConnection => {
                let client = connect(&self.address).await?;
                check(call, send(client.module(name(MODELS[model]))).await?)
            }
            Action::Reload => Ok(module.load().await.map(drop)?),
            Action::Unload => Ok(module.unload().await?),
            Action::ReplaceFile => (self.replace(REPLACEMENTS[rng.usize(..2)]))
                .map_err(|error| Failure::new("Repository", error.to_string())),
        }
    }

    async fn converse(&self) -> Result<(), Failure> {
        let last = MODELS.len() - 1;
        let mut session = self.client.module(name(MODELS[last])).session().await?;
        for call in &self.cases[last].calls {
            check(
                call,
                session.execute(&call.method, call.inputs.clone()).await?,
            )?;
        }
        session.close().await;
        Ok(())
    }

    fn replace(&self, fixture: &str) -> std::io::Result<()> {
        let hidden = self.repository.join(".next");
        fs::copy(program(fixture), &hidden)?;
        fs::rename(
            hidden,
            self.repository.join(format!("{}.pte", name(MODELS[0]))),
        )
    }

    /// Once the load is over, nothing may be waiting, open or leaked.
    pub(crate) async fn check_at_rest(&self) -> Result<()> {
        self.grpc.end_sequences().await;
        self.http.end_sequences().await;
        let began = Instant::now();
        loop {
            let status = self.client.status().await?;
            let waiting: u64 = status.models.iter().map(|model| model.waiting).sum();
            if waiting == 0 && status.sessions.is_empty() && status.leaks.is_empty() {
                println!("At rest, no request waits, no session is open and nothing has leaked.");
                return Ok(());
            }
            ensure!(
                began.elapsed() < PATIENCE,
                "the server is not at rest: {status:#?}"
            );
            sleep(Duration::from_millis(100)).await;
        }
    }
}

/// With no retries, which would hide errors.
async fn connect(address: &str) -> Result<Client, pteron_client::Error> {
    let builder = Client::builder(address).max_attempts(1);
    builder.timeout(PATIENCE).connect().await
}

/// Drops a call within a few turns of the runtime. Most would be over before a timer fired.
async fn cut_short<T>(rng: &mut Rng, call: impl Future<Output = T>) -> Option<T> {
    let turns = rng.u32(1..20);
    let wait = async {
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        result = call => Some(result),
        () = wait => None,
    }
}

fn check(call: &Call, reply: Reply) -> Result<(), Failure> {
    let outputs: Vec<_> = reply.outputs.iter().filter_map(as_tensor).collect();
    (call.compare(&outputs)).map_err(|difference| Failure::new("WrongAnswer", difference))
}

fn inputs(call: &Call) -> v2::Inputs {
    let named = (0..)
        .zip(&call.inputs)
        .filter_map(|(position, value)| match to_engine(value) {
            pteron_tensor::EValue::Tensor(x) => {
                Some((format!("input_{position}"), Value::Tensor(x)))
            }
            _ => None,
        });
    named.collect()
}

/// Every model's recorded calls to `forward`, as sequences where it has state.
async fn workload(address: &str, protocol: Protocol, cases: &[Case]) -> Result<Arc<Workload>> {
    let share = |(model, case): (&&str, &Case)| Share {
        model: Model {
            name: name(model).into(),
            version: String::new(),
        },
        weight: 1.0,
        samples: (case.calls.iter().filter(|call| call.method == "forward"))
            .map(inputs)
            .collect(),
        sequence_length: NonZeroUsize::new(case.calls.len()).filter(|_| case.stateful),
    };
    let shares: Vec<_> = MODELS.iter().zip(cases).map(share).collect();

    let endpoint = Endpoint::new(address, &Tls::default(), PATIENCE)?;
    let connections = if protocol == Protocol::Grpc { 1 } else { 512 };
    let server = v2::Server::connect(endpoint, protocol, connections, Default::default()).await?;
    Ok(Workload::new(
        server,
        &shares,
        &Default::default(),
        PATIENCE,
    )?)
}
