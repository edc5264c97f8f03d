//! `pteron serve`

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use pteron_pool::{Pool, Repository};
use pteron_service::{Config, Server};
use tokio::sync::watch;

use crate::demo;
use crate::engine::engine;

/// A few threads can move more bytes than any device computes on.
const MAX_IO_THREADS: usize = 4;

// The values stay text here, since the configuration reads them for flags, variables and files alike.
#[derive(clap::Args)]
#[command(
    after_help = "Each setting is also a key of the --config file (max_queue) and a \
    variable (PTERON_MAX_QUEUE). Flags override variables, which override the file."
)]
pub(crate) struct Args {
    /// A folder of models, one .pte file, or an s3://, gs:// or az:// URL
    path: Option<String>,

    /// Address of both gRPC APIs, health and reflection [default: 127.0.0.1:8001]
    #[arg(long, value_name = "ADDR")]
    grpc: Option<String>,

    /// Address of /metrics [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,

    /// Load models before becoming ready, or on first use [default: eager]
    #[arg(long, value_name = "eager|lazy")]
    load: Option<String>,

    /// The time between looks at the repository, or 0 for never [default: 2s]
    #[arg(long, value_name = "TIME")]
    poll: Option<String>,

    /// A device to use, such as cpu,memory=2GiB or sim:0,memory=1GiB. Repeatable [default: cpu]
    #[arg(long, value_name = "SPEC")]
    device: Vec<String>,

    /// Whether the CPU takes the models that fit on no other device [default: on]
    #[arg(long, value_name = "on|off")]
    cpu_fallback: Option<String>,

    /// The share of a device's cap above which idle models and sessions leave it [default: 90%]
    #[arg(long, value_name = "PERCENT")]
    memory_pressure: Option<String>,

    /// How long a request waits for memory that is in use [default: 10s]
    #[arg(long, value_name = "TIME")]
    memory_wait: Option<String>,

    /// The most calls in one batch; 1 turns batching off [default: 64]
    #[arg(long, value_name = "N")]
    max_batch: Option<String>,

    /// Compute threads [default: the CPU quota]
    #[arg(long, value_name = "N")]
    threads: Option<String>,

    /// Requests that may wait for one model [default: 1024]
    #[arg(long, value_name = "N")]
    max_queue: Option<String>,

    /// Sessions and sequences that may be open at once [default: 1024]
    #[arg(long, value_name = "N")]
    max_sessions: Option<String>,

    /// How long a session may go without a call [default: 10min]
    #[arg(long, value_name = "TIME")]
    session_timeout: Option<String>,

    /// The largest request or reply [default: 128MiB]
    #[arg(long, value_name = "SIZE")]
    max_message_size: Option<String>,

    /// On shutdown, how long to take new calls after readiness drops [default: 0s]
    #[arg(long, value_name = "TIME")]
    drain_delay: Option<String>,

    /// How long accepted calls then have to finish [default: 30s]
    #[arg(long, value_name = "TIME")]
    drain_timeout: Option<String>,

    /// off, error, warn or info [default: info]
    #[arg(long, value_name = "LEVEL")]
    log: Option<String>,

    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Args {
    fn into_config(self) -> Result<Config> {
        let devices = (!self.device.is_empty()).then(|| self.device.join(";"));
        let flags = [
            ("repository", self.path),
            ("grpc", self.grpc),
            ("http", self.http),
            ("load", self.load),
            ("poll", self.poll),
            ("device", devices),
            ("cpu_fallback", self.cpu_fallback),
            ("memory_pressure", self.memory_pressure),
            ("memory_wait", self.memory_wait),
            ("max_batch", self.max_batch),
            ("threads", self.threads),
            ("max_queue", self.max_queue),
            ("max_sessions", self.max_sessions),
            ("session_timeout", self.session_timeout),
            ("max_message_size", self.max_message_size),
            ("drain_delay", self.drain_delay),
            ("drain_timeout", self.drain_timeout),
            ("log", self.log),
        ];
        let flags = flags
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)));

        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Ok(Config::load(self.config.as_deref(), variables, flags)?)
    }
}

pub(crate) fn main(args: Args) -> Result<()> {
    let config = args.into_config()?;
    pteron_cpu::limit_freed_memory();
    crate::start_logging(config.log);
    for variable in &config.unknown_variables {
        tracing::warn!(variable, "ignored a variable that is no setting");
    }

    // I/O threads wake one another, and each one that wakes stalls a compute thread.
    let io_threads = (pteron_devices::host_threads() / 2).clamp(1, MAX_IO_THREADS);
    let runtime = crate::async_runtime(io_threads)?;
    let result = runtime.block_on(serve(config));

    // A load that nobody waits for any more must not hold the exit up.
    runtime.shutdown_background();
    result
}

async fn open_pool(config: &Config) -> Result<Pool> {
    let Some(path) = &config.repository else {
        return Ok(Pool::open(demo::repository(), engine(), config.pool_options()).await?);
    };
    let repository = match path.to_str().filter(|text| text.contains("://")) {
        // It is not quoted, since a mistaken URL may hold a secret.
        Some(url) => Repository::open_url(url).context("cannot serve the URL")?,
        None => Repository::open(path).with_context(|| format!("cannot serve {path:?}"))?,
    };
    let pool = Pool::open(repository, engine(), config.pool_options()).await?;

    let names = pool.model_names();
    match names.len() {
        0 => tracing::warn!(
            ?path,
            "found no NAME.pte, NAME/model.pte or NAME/VERSION/model.pte"
        ),
        count => tracing::info!(count, first = ?&names[..count.min(10)], "found models"),
    }
    Ok(pool)
}

async fn serve(config: Config) -> Result<()> {
    let pool = Arc::new(open_pool(&config).await?);
    let signals = count_signals()?;
    let signal = |nth| {
        let mut signals = signals.clone();
        async move { drop(signals.wait_for(|&count| count >= nth).await) }
    };

    let is_demo = config.repository.is_none();
    let server = Server::bind(config, pool).await?;
    let invitation = is_demo.then(|| demo::invitation(server.grpc_address()));
    let invitation = invitation.transpose()?;
    let on_ready = || {
        if let Some(text) = invitation {
            let _ = writeln!(io::stdout(), "{text}");
        }
    };

    tokio::select! {
        result = server.run(on_ready, signal(1)) => Ok(result?),
        () = signal(2) => bail!("stopped by a second signal before every call had finished"),
    }
}

/// How many times the process has been asked to stop.
fn count_signals() -> io::Result<watch::Receiver<u32>> {
    #[cfg(unix)]
    let (mut interrupt, mut terminate) = {
        use tokio::signal::unix::{SignalKind, signal};
        (
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        )
    };
    #[cfg(windows)]
    let (mut interrupt, mut terminate) = {
        use tokio::signal::windows::{ctrl_break, ctrl_c};
        (ctrl_c()?, ctrl_break()?)
    };

    let (counter, count) = watch::channel(0);
    tokio::spawn(async move {
        loop {
            tokio::select! {
                Some(()) = interrupt.recv() => {}
                Some(()) = terminate.recv() => {}
                else => break,
            }
            counter.send_modify(|count| *count += 1);
        }
    });
    Ok(count)
}
