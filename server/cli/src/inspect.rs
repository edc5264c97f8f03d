//! `pteron inspect`

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pteron_devices::{Account, DeviceSpec, host_memory, host_threads};
use pteron_graph::{MethodMeta, ValueMeta};
use pteron_pool::{Description, Method, Parsed, Port, Repository};
use pteron_runtime::{DeviceOptions, LoadOptions, MethodReport, Model};
use tracing::level_filters::LevelFilter;

use crate::engine::engine;
use crate::table::printable;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A .pte or .onnx file. Its weights, tokenizer and model.toml beside it are read too. With no
    /// file, lists the backends, delegates and operators of this build
    file: Option<PathBuf>,

    /// Also print each method's compiled plan
    #[arg(long, requires = "file")]
    plan: bool,
}

pub(crate) fn main(args: Args) -> Result<()> {
    crate::logging::start(LevelFilter::WARN);
    match &args.file {
        Some(path) => describe_file(path, args.plan),
        None => Ok(describe_build(&mut io::stdout().lock())?),
    }
}

fn describe_build(out: &mut impl Write) -> io::Result<()> {
    let engine = engine();
    let backends = engine.registry.backends().iter();
    let backends = backends.map(|backend| format!("{} ({})", backend.name, (backend.describe)()));
    for (title, lines) in [
        ("backends", backends.collect()),
        ("delegates", engine.delegates),
        ("operators", engine.operators),
    ] {
        writeln!(out, "{title}:")?;
        lines
            .iter()
            .try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    Ok(())
}

fn describe_file(path: &Path, plan: bool) -> Result<()> {
    let (engine, file) = (engine(), || path.display().to_string());
    let cpu = DeviceSpec::cpu().describe(host_memory());
    let account = Account::standalone(cpu.limit);

    ensure!(
        !path.is_dir(),
        "{path:?} is a folder; give a .pte or .onnx file"
    );
    let repository = Repository::open(path).with_context(|| format!("cannot read {path:?}"))?;
    let read = crate::async_runtime(1)?.block_on(repository.read_first(&engine, &account));
    let parsed = read.with_context(file)?;
    let Parsed {
        program,
        description,
        ..
    } = &parsed;
    let device = (pteron_cpu::BACKEND.open)(DeviceOptions::with_threads(host_threads()))?;

    // A program that can't be loaded is the one that most needs describing.
    let options = LoadOptions {
        text: parsed.wants_decoder(),
        ..LoadOptions::default()
    };
    let model = device.load(program.clone(), account.clone(), &options);
    let mut out = io::stdout().lock();
    for (index, method) in description.methods.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        write_method(&mut out, method, &program.methods()[index])?;
        if let Ok(model) = &model {
            write_report(
                &mut out,
                &model.methods()[index],
                &model.report(index),
                plan,
            )?;
        }
    }
    let model = model.with_context(file)?;
    let description = parsed
        .describe_loaded(&*model, &account)
        .with_context(file)?;
    Ok(write_text(&mut out, &description, &*model)?)
}

fn write_text(
    out: &mut impl Write,
    description: &Description,
    model: &dyn Model,
) -> io::Result<()> {
    if let Some(problem) = &description.text_problem {
        writeln!(out, "\nno text generation: {}", printable(problem))?;
    }
    let (Some(text), Ok(decoder)) = (&description.text, model.decoder()) else {
        return Ok(());
    };
    let (vocabulary, context) = (&text.vocabulary, text.vocabulary.context);
    writeln!(out, "\ntext generation")?;
    writeln!(
        out,
        "  context: {context} tokens, whose cache grows to {}",
        decoder.cache_size(context)
    )?;
    if let Some(reason) = decoder.runs_apart() {
        writeln!(
            out,
            "  generations run one at a time: {}",
            printable(&reason.to_string())
        )?;
    }
    writeln!(out, "  vocabulary: {} tokens", vocabulary.size)?;
    writeln!(out, "  stop tokens: {:?}", vocabulary.stop_tokens)?;
    writeln!(
        out,
        "  chat template: {}",
        if text.has_chat_template { "yes" } else { "no" }
    )
}

fn write_method(out: &mut impl Write, method: &Method, meta: &MethodMeta) -> io::Result<()> {
    writeln!(out, "method {}", method.name.escape_debug())?;
    for port in method.inputs.iter().chain(&method.outputs) {
        writeln!(out, "  {}", signature(port))?;
    }

    let count = |(name, uses): &(String, usize)| format!("{uses:>5}  {name}");
    let operators: Vec<_> = meta.operators.iter().map(count).collect();
    for (title, lines) in [
        ("delegates", &meta.delegates),
        ("operators", &operators),
        ("unsupported", &meta.unsupported),
    ] {
        if !lines.is_empty() {
            writeln!(out, "  {title}:")?;
        }
        for line in lines {
            writeln!(out, "    {}", printable(line))?;
        }
    }
    Ok(())
}

fn signature(port: &Port) -> String {
    let mut line = match &port.alias {
        Some(alias) => format!("{} ({alias}): ", port.name),
        None => format!("{}: ", port.name),
    };
    line += &match &port.meta {
        ValueMeta::Tensor(tensor) if tensor.dim_order.is_sorted() => tensor.to_string(),
        ValueMeta::Tensor(tensor) => format!("{tensor}, dim order {:?}", tensor.dim_order),
        ValueMeta::Fixed(value) => format!("{value}, baked in"),
        ValueMeta::Scalar(dtype) => format!("a scalar {dtype}"),
    };
    if !port.labels.is_empty() {
        line += &format!(", {} labels", port.labels.len());
    }
    line
}

fn write_report(
    out: &mut impl Write,
    meta: &MethodMeta,
    report: &MethodReport,
    plan: bool,
) -> io::Result<()> {
    let MethodReport { weights, arena, .. } = report;
    let call = match meta.is_bounded() {
        true => format!("{arena} for a call at the largest shapes"),
        false => "what the shapes of each call need".into(),
    };
    writeln!(out, "  memory: {weights} of weights, and {call}")?;
    if let Some(reason) = &report.unbatched {
        writeln!(out, "  calls run one at a time: {reason}")?;
    }
    if report.state.get() > 0 {
        writeln!(out, "  state: {} for each session", report.state)?;
    }
    if plan {
        writeln!(out, "  plan:")?;
        for line in report.plan.lines() {
            writeln!(out, "    {line}")?;
        }
    }
    Ok(())
}
