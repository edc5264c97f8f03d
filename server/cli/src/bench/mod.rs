//! `pteron bench`

mod args;
mod inputs;
mod results;
mod runner;
mod text;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http::HeaderMap;
use http::header::{AUTHORIZATION, HeaderValue};
use pteron_load::Failure;
use pteron_load::v2::{self, Server};
use pteron_transport::Endpoint;

pub(crate) use self::args::Args;
use self::args::Protocol;
use self::results::Results;
use self::runner::{Runner, Workload};
use crate::table::printable;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For the calls before the first run, which may have to load a model.
const SET_UP_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) fn main(args: Args) -> Result<()> {
    for (index, model) in args.models.iter().enumerate() {
        let is_new = args.models[..index].iter().all(|x| x.model != model.model);
        ensure!(is_new, "{model} is given twice");
    }
    let json_file = args.json.as_deref().filter(|&path| path != Path::new("-"));
    for path in json_file.into_iter().chain(args.plot.as_deref()) {
        check_writable(path).with_context(|| format!("cannot write {path:?}"))?;
    }

    // Each HTTP call in flight takes a socket. If this fails, so do those calls, with the reason.
    let _ = rlimit::increase_nofile_limit(u64::MAX);

    // With one thread, no call is handed between threads.
    let runtime = crate::busy_runtime(args.threads.into())?;
    let results = runtime.block_on(measure(&args))?;
    runtime.shutdown_background();

    let save =
        |path, text| std::fs::write(path, text).with_context(|| format!("cannot write {path:?}"));
    if let Some(path) = json_file {
        save(path, results.json()?)?;
    }
    if let Some(path) = args.plot.as_deref() {
        save(path, results.plot()?)?;
    }
    let mut out = io::stdout().lock();
    match args.json.is_some() && json_file.is_none() {
        true => out.write_all(results.json()?.as_bytes())?,
        false => results.write_tables(&mut out)?,
    }
    results
        .warnings()
        .iter()
        .for_each(|text| eprintln!("warning: {text}"));
    results.verdict()
}

/// Finds a wrong path before a long run, and spoils no earlier results.
fn check_writable(path: &Path) -> io::Result<()> {
    match File::create_new(path) {
        Ok(_) => std::fs::remove_file(path),
        Err(_) => File::options().append(true).open(path).map(drop),
    }
}

async fn measure(args: &Args) -> Result<Results<'_>> {
    let url = args.server.as_deref().unwrap_or(match args.protocol {
        Protocol::Grpc => "http://127.0.0.1:8001",
        _ => "http://127.0.0.1:8000",
    });
    let endpoint = Endpoint::new(url, &args.security.tls()?, CONNECT_TIMEOUT)?;
    let server = endpoint.to_string();
    // A server's words may hold anything.
    let (workload, protocol) = (prepare(args, endpoint).await)
        .map_err(|error| anyhow!("{}", printable(&format!("{error:#}"))))?;

    let runs = Runner::new(args, workload).run_all().await;
    Ok(Results {
        args,
        server,
        protocol,
        runs,
    })
}

async fn prepare(args: &Args, endpoint: Endpoint) -> Result<(Workload, Protocol)> {
    let mut headers = HeaderMap::from_iter(args.header.iter().cloned());
    if let Some(key) = crate::remote::key()? {
        let header = HeaderValue::try_from(format!("Bearer {key}"));
        let header = header.context("PTERON_API_KEY must be printable ASCII")?;
        headers.entry(AUTHORIZATION).or_insert(header);
    }
    match args.generate {
        true => Ok((prepare_text(args, endpoint, headers).await?, Protocol::Grpc)),
        false => prepare_inference(args, endpoint, headers).await,
    }
}

async fn prepare_text(args: &Args, endpoint: Endpoint, headers: HeaderMap) -> Result<Workload> {
    let (task, connections) = (text::task(args)?, connections(args));
    let shares: Vec<_> = args.models.iter().map(text::share).collect::<Result<_>>()?;
    let workload = pteron_load::text::Workload::connect(
        endpoint,
        connections,
        headers,
        &shares,
        task,
        args.timeout,
    );
    let workload = set_up(args, workload).await?;

    let (prompt, output) = (args.prompt_tokens, args.output_tokens);
    eprintln!("prompts of {prompt} tokens, answers of {output}");
    Ok(Workload::Text(workload))
}

async fn prepare_inference(
    args: &Args,
    endpoint: Endpoint,
    headers: HeaderMap,
) -> Result<(Workload, Protocol)> {
    let given = inputs::read(&args.input)?;
    let server = Server::connect(endpoint, args.protocol.into(), connections(args), headers);
    let server = set_up(args, server).await?;
    let protocol = match server.protocol() {
        v2::Protocol::HttpJson => Protocol::HttpJson,
        _ => args.protocol,
    };
    if protocol != args.protocol {
        eprintln!("the server has no binary tensors, so they are sent as JSON");
    }

    let mut ports = Vec::new();
    for model in &args.models {
        let inputs = set_up(args, server.inputs(&model.model)).await;
        ports.push(inputs.with_context(|| format!("cannot get the metadata of {model}"))?);
    }
    let shares = inputs::shares(args, &ports, &given)?;
    let parameters = args.parameter.iter().cloned().collect();
    let workload = v2::Workload::new(server, &shares, &parameters, args.timeout)?;

    for (index, (model, share)) in args.models.iter().zip(&shares).enumerate() {
        let inputs = inputs::describe(&share.samples[0]);
        eprintln!("{}", printable(&format!("{model}: {inputs}")));
        set_up(args, workload.try_out(index))
            .await
            .with_context(|| {
                format!("a first call to {model} failed (--shape and --input change its inputs)")
            })?;
    }
    Ok((Workload::Inference(workload), protocol))
}

async fn set_up<T>(args: &Args, call: impl Future<Output = Result<T, Failure>>) -> Result<T> {
    let limit = SET_UP_TIMEOUT.max(args.timeout);
    let result = tokio::time::timeout(limit, call).await.ok();
    let result = result.with_context(|| format!("no reply came within {limit:?}"))?;
    result.map_err(|failure| match failure.status.as_str() {
        "UNAUTHENTICATED" | "HTTP 401" => anyhow!("{failure} (the key goes in PTERON_API_KEY)"),
        "CONNECTION" if args.protocol != Protocol::Grpc => {
            anyhow!("{} (is that the server's HTTP port?)", failure.message)
        }
        "CONNECTION" | "UNSENT" => anyhow!(failure.message),
        _ => failure.into(),
    })
}

/// Servers and proxies often allow a gRPC connection no more than 100 calls at once.
fn connections(args: &Args) -> usize {
    let closed = args.rate.is_empty() && !args.is_search();
    let clients = args.concurrency.iter().copied().max().filter(|_| closed);
    let default = match args.protocol {
        Protocol::Grpc => clients.map_or(8, |clients| clients.div_ceil(100)),
        _ => clients.unwrap_or(2048),
    };
    args.connections.unwrap_or(default).into()
}
