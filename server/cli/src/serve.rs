//! `pteron serve`

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use pteron_pool::{Pool, Repository};
use pteron_service::{Config, LogFormat, SETTINGS, Server, Setting};
use tokio::sync::watch;

use crate::demo;
use crate::engine::engine;

/// A few threads can move more bytes than any device computes on.
const MAX_IO_THREADS: usize = 4;

/// The values stay text here, since the configuration reads them for flags, variables and files alike.
pub(crate) struct Args {
    file: Option<PathBuf>,
    flags: Vec<(&'static str, String)>,
}

impl clap::Args for Args {
    fn augment_args(command: Command) -> Command {
        let flag = |setting: &Setting| {
            let flag = Arg::new(setting.key)
                .value_name(setting.value)
                .help(setting.help);
            let name = setting.key.replace('_', "-");
            match setting.key {
                "repository" => flag,
                "device" => flag
                    .long(name)
                    .help_heading(setting.heading)
                    .action(ArgAction::Append),
                _ => flag.long(name).help_heading(setting.heading),
            }
        };
        let file = Arg::new("config").long("config").value_name("FILE");
        command
            .arg((file.help("A TOML file of settings")).value_parser(value_parser!(PathBuf)))
            .args(SETTINGS.iter().map(flag))
            .after_help(
                "Each setting is also a key of the --config file (max_queue) and a variable \
                 (PTERON_MAX_QUEUE). Flags override variables, which override the file. The \
                 variable PTERON_API_KEY sets one API key with every right.",
            )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Args {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let flag = |setting: &Setting| {
            let values: Vec<String> = matches.get_many(setting.key)?.cloned().collect();
            Some((setting.key, values.join(";")))
        };
        Ok(Self {
            file: matches.get_one("config").cloned(),
            flags: SETTINGS.iter().filter_map(flag).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|args| *self = args)
    }
}

impl Args {
    fn into_config(self) -> Result<Config> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Ok(Config::load(self.file.as_deref(), variables, self.flags)?)
    }
}

pub(crate) fn main(args: Args) -> Result<()> {
    let config = args.into_config()?;
    pteron_cpu::limit_freed_memory();
    match config.log_format {
        LogFormat::Text => crate::logging::start(config.log),
        LogFormat::Json => crate::logging::start_json(config.log),
    }
    for variable in &config.unknown_variables {
        tracing::warn!(variable, "ignored a variable that is no setting");
    }

    // The usual soft limit of 1,024 is far below --max-connections.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }

    // I/O threads wake one another, and each one that wakes stalls a compute thread.
    let io_threads = (pteron_devices::host_threads() / 2).clamp(1, MAX_IO_THREADS);
    let runtime = crate::busy_runtime(io_threads)?;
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
            "found no NAME.pte, NAME/model.pte or NAME/VERSION/model.pte, nor the same as .onnx"
        ),
        count => tracing::info!(count, first = ?&names[..count.min(10)], "found models"),
    }
    Ok(pool)
}

async fn serve(config: Config) -> Result<()> {
    let pool = Arc::new(open_pool(&config).await?);
    let signals = count_signals(config.exit_with_stdin)?;
    let signal = |nth| {
        let mut signals = signals.clone();
        async move { drop(signals.wait_for(|&count| count >= nth).await) }
    };

    let is_demo = config.repository.is_none();
    let server = Server::bind(config, pool).await?;
    let Config {
        grpc,
        http,
        monitor,
        print_addresses,
        log_format,
        ..
    } = *server.config();
    if print_addresses {
        let addresses = serde_json::json!({ "grpc": grpc, "http": http, "monitor": monitor });
        writeln!(io::stdout(), "{addresses}")?;
    }
    let is_secure = server.config().tls_cert.is_some();
    let command = is_demo.then(|| demo::command(grpc, is_secure));
    let command = command.transpose()?;
    let on_ready = || (command.iter()).for_each(|command| demo::invite(command, log_format));

    tokio::select! {
        result = server.run(on_ready, signal(1)) => Ok(result?),
        () = signal(2) => bail!("stopped by a second signal before every call had finished"),
    }
}

/// How many times the process has been asked to stop.
fn count_signals(with_stdin: bool) -> io::Result<watch::Receiver<u32>> {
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
    if with_stdin {
        let counter = counter.clone();
        std::thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            counter.send_modify(|count| *count = 1.max(*count));
        });
    }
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
