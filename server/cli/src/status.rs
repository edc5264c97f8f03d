//! `pteron status`

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pteron_client::{
    DeviceStatus, Leak, Memory, ModelState, ModelStatus, Replica, SessionStatus, Transfers,
};
use pteron_devices::ByteCount;

use crate::remote::Security;
use crate::table::{printable, write_table};

/// How long `--ready` waits.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Show this model alone, with why each replica is where it is
    model: Option<String>,

    /// The server to ask
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8001")]
    server: String,

    /// Also print the model's compiled plans, which loads it if need be
    #[arg(long, requires = "model")]
    plan: bool,

    /// Only ask whether the server is ready, and say so in the exit status
    #[arg(long, conflicts_with = "model")]
    ready: bool,

    #[command(flatten)]
    security: Security,
}

pub(crate) fn main(args: Args) -> Result<()> {
    let (runtime, out) = (crate::async_runtime(1)?, &mut io::stdout().lock());
    match args.ready {
        true => runtime.block_on(probe(&args, out)),
        false => runtime.block_on(report(&args, out)),
    }
}

async fn probe(args: &Args, out: &mut impl Write) -> Result<()> {
    let builder = args.security.client(&args.server)?.max_attempts(1);
    let ask = async { builder.connect().await?.is_ready().await };
    let ready = (tokio::time::timeout(PROBE_TIMEOUT, ask).await.ok())
        .with_context(|| format!("the server did not answer within {PROBE_TIMEOUT:?}"))??;
    ensure!(ready, "the server is not ready");
    Ok(writeln!(out, "ready")?)
}

async fn report(args: &Args, out: &mut impl Write) -> Result<()> {
    let client = args.security.client(&args.server)?.connect().await?;
    let plans = match &args.model {
        Some(model) if args.plan => client.module(model).plans().await?,
        _ => Vec::new(),
    };
    let mut status = client.status().await?;

    if let Some(name) = &args.model {
        status.models.retain(|model| model.name == *name);
        status.sessions.retain(|session| session.model == *name);
        ensure!(
            !status.models.is_empty(),
            "the server has no model {name:?}"
        );
    }
    write_table(
        out,
        [
            "DEVICE",
            "PRIORITY",
            "USED",
            "CAP",
            "MEMORY",
            "COPIES IN",
            "COPIES OUT",
            "NOTES",
        ],
        status.devices.iter().map(device),
    )?;
    write_table(
        out,
        [
            "MODEL",
            "VERSION",
            "STATE",
            "WAITING",
            "DEVICE",
            "MEMORY",
            "IDLE",
            "PLANS",
            "GUARD MISSES",
        ],
        status.models.iter().flat_map(model),
    )?;
    write_table(
        out,
        ["TEXT MODEL", "VERSION", "CONTEXT", "CHAT", "GENERATING"],
        status.models.iter().filter_map(text_model),
    )?;
    write_table(
        out,
        ["MODEL", "VERSION", "PROBLEM"],
        status.models.iter().filter_map(problem),
    )?;
    if args.model.is_some() {
        write_table(
            out,
            ["VERSION", "REPLICA ON", "DEVICE", "VERDICT"],
            status.models.iter().flat_map(placement),
        )?;
    }
    write_table(
        out,
        ["SESSION OF", "VERSION", "DEVICE", "STATE", "IDLE"],
        status.sessions.iter().map(session),
    )?;
    write_table(
        out,
        ["LEAKED BY", "DEVICE", "MEMORY", "AGE"],
        status.leaks.iter().map(leak),
    )?;

    for plan in plans {
        writeln!(out, "plan of {}:", printable(&plan.method))?;
        plan.text
            .lines()
            .try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
    }
    Ok(())
}

fn size(bytes: u64) -> String {
    ByteCount::new(bytes).to_string()
}

fn memory(memory: &Memory) -> String {
    let kinds = memory
        .iter()
        .map(|(kind, &bytes)| format!("{kind} {}", size(bytes)));
    kinds.collect::<Vec<_>>().join(", ")
}

fn seconds(time: Duration) -> String {
    format!("{}s", time.as_secs())
}

fn device(device: &DeviceStatus) -> [String; 8] {
    let copies = |copies: Transfers| format!("{} ({})", copies.count, size(copies.bytes));
    let notes = [
        Some(device.info.description.clone()),
        (!device.runs_models).then(|| "runs no models".into()),
        device.under_pressure.then(|| "under pressure".into()),
        device
            .fault
            .as_ref()
            .map(|fault| format!("out of service: {fault}")),
    ];
    [
        device.info.name.clone(),
        device.info.priority.to_string(),
        size(device.info.memory_used),
        size(device.info.memory_limit),
        memory(&device.memory),
        copies(device.to_device),
        copies(device.to_host),
        notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
    ]
}

/// A row for each replica, or one row if there is none.
fn model(model: &ModelStatus) -> Vec<[String; 9]> {
    let row = |replica: Option<&Replica>| {
        let state = match model.state {
            _ if replica.is_some_and(|replica| replica.retired) => "finishing",
            ModelState::Ready => "ready",
            ModelState::Loading => "loading",
            ModelState::Failed => "failed",
            _ => "unloaded",
        };
        let cell = |show: fn(&Replica) -> String| replica.map(show).unwrap_or_default();
        [
            model.name.clone(),
            format!(
                "{}{}",
                model.version,
                if model.is_default { " (default)" } else { "" }
            ),
            state.into(),
            model.waiting.to_string(),
            cell(|replica| replica.device.clone()),
            cell(|replica| memory(&replica.memory)),
            cell(|replica| seconds(replica.idle)),
            cell(|replica| replica.plans_compiled.to_string()),
            cell(|replica| replica.guard_misses.to_string()),
        ]
    };
    match &model.replicas[..] {
        [] => vec![row(None)],
        replicas => replicas.iter().map(Some).map(row).collect(),
    }
}

fn text_model(model: &ModelStatus) -> Option<[String; 5]> {
    let text = model.text.as_ref()?;
    Some([
        model.name.clone(),
        model.version.to_string(),
        text.max_context_tokens.to_string(),
        if text.has_chat_template { "yes" } else { "no" }.into(),
        model.generating.to_string(),
    ])
}

fn problem(model: &ModelStatus) -> Option<[String; 3]> {
    Some([
        model.name.clone(),
        model.version.to_string(),
        model.problem.clone().or(model.text_problem.clone())?,
    ])
}

fn placement(model: &ModelStatus) -> impl Iterator<Item = [String; 4]> {
    model.replicas.iter().flat_map(|replica| {
        let notes = replica.placement.clone().into_iter();
        notes.map(|(device, verdict)| {
            [
                model.version.to_string(),
                replica.device.clone(),
                device,
                verdict,
            ]
        })
    })
}

fn session(session: &SessionStatus) -> [String; 5] {
    [
        session.model.clone(),
        session.version.to_string(),
        session.device.clone(),
        size(session.state_bytes) + if session.on_host { " on the host" } else { "" },
        seconds(session.idle),
    ]
}

fn leak(leak: &Leak) -> [String; 4] {
    [
        leak.owner.clone(),
        leak.device.clone(),
        memory(&leak.memory),
        seconds(leak.age),
    ]
}
