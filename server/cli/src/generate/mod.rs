//! `pteron generate`

mod chat;
mod local;
mod output;
mod prompt;

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use clap::value_parser;
use pteron_client::{ChatMessage, GenerateOptions, Module, Prompt};
use tracing::level_filters::LevelFilter;

use self::output::Output;
use crate::remote::Security;

#[derive(clap::Args)]
#[command(mut_group("Security", |group| group.requires("server")))]
pub(crate) struct Args {
    /// A folder with a .pte and its tokenizer.json, that .pte, or with --server a model's name
    model: String,

    /// What to answer. Without it, standard input is read, and a terminal gets a chat
    prompt: Option<String>,

    /// Call this server, such as http://127.0.0.1:8001
    #[arg(long, value_name = "URL")]
    server: Option<String>,

    /// The version to call [default: the model's default]
    #[arg(long, value_name = "N")]
    model_version: Option<u64>,

    /// The device to use: as for serve, or with --server its name
    #[arg(long, value_name = "SPEC")]
    device: Option<String>,

    /// Compute threads [default: the CPU quota]
    #[arg(long, value_name = "N", conflicts_with = "server")]
    #[arg(value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    /// A system message, to go before the prompt
    #[arg(
        long,
        value_name = "TEXT",
        conflicts_with = "raw",
        allow_hyphen_values = true
    )]
    system: Option<String>,

    /// Have the model continue the prompt as it is, without its chat template
    #[arg(long)]
    raw: bool,

    /// Print the whole answer with its figures as one line of JSON, in place of a stream
    #[arg(long)]
    json: bool,

    /// Leave out the figures on standard error
    #[arg(long, short)]
    quiet: bool,

    #[command(flatten)]
    sampling: Sampling,

    #[command(flatten)]
    security: Security,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
struct Sampling {
    /// The most tokens in an answer [default: until the model stops, or its context is full]
    #[arg(long, short = 'n', value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_new_tokens: Option<u32>,

    /// Draw tokens at random, more freely the higher it is [default: 0, the likeliest each time]
    #[arg(long, short, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,

    /// Draw from only this many of the likeliest tokens
    #[arg(long, value_name = "N", requires = "temperature")]
    top_k: Option<u32>,

    /// Draw from only the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", requires = "temperature")]
    top_p: Option<f32>,

    /// Fixes the random draws
    #[arg(long, value_name = "N", requires = "temperature")]
    seed: Option<u64>,

    /// End the answer before this text. It may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl Sampling {
    fn options(&self) -> GenerateOptions {
        let mut options = GenerateOptions::new()
            .with_temperature(self.temperature.unwrap_or(0.0))
            .with_top_k(self.top_k.unwrap_or(0));
        if let Some(tokens) = self.max_new_tokens {
            options = options.with_max_new_tokens(tokens);
        }
        if let Some(probability) = self.top_p {
            options = options.with_top_p(probability);
        }
        if let Some(seed) = self.seed {
            options = options.with_seed(seed);
        }
        (self.stop.iter()).fold(options, GenerateOptions::with_stop_string)
    }
}

/// A model that is ready, and how it is to be asked.
struct Model {
    module: Module,
    options: GenerateOptions,
    /// What a chat begins with. It is None if prompts go as they are.
    opening: Option<Vec<ChatMessage>>,
}

pub(crate) fn main(args: Args) -> Result<()> {
    // A failed load is this command's own error, so its warning would say it twice.
    crate::logging::start(LevelFilter::ERROR);
    let prompt = match args.prompt.as_deref() {
        None if io::stdin().is_terminal() => None,
        None | Some("-") => Some(prompt::read(io::stdin())?),
        Some(prompt) => Some(prompt.into()),
    };
    ensure!(prompt.as_deref() != Some(""), "the prompt is empty");

    let runtime = crate::async_runtime(1)?;
    let result = runtime.block_on(async {
        let (model, output) = (open(&args).await?, Output::new(args.json, args.quiet));
        match prompt {
            Some(prompt) => answer(&model, prompt, output).await,
            None => chat::hold(&model, output).await,
        }
    });
    // A read of the terminal may still be waiting.
    runtime.shutdown_background();
    result
}

async fn open(args: &Args) -> Result<Model> {
    let mut module = match &args.server {
        Some(url) => remote(url, args).await?,
        None => local::serve(args).await?,
    };
    if let Some(version) = args.model_version {
        module = module.with_version(version);
    }
    let described = module.describe().await?;
    let module = module.with_version(described.version);

    // If it is no language model, the server will say why when it is asked.
    let has_template = described.text.is_none_or(|text| text.has_chat_template);
    ensure!(
        has_template || args.system.is_none(),
        "--system needs a chat template, and {} has none",
        args.model
    );
    let system = args.system.iter().map(ChatMessage::system);
    Ok(Model {
        module,
        options: args.sampling.options(),
        opening: (has_template && !args.raw).then(|| system.collect()),
    })
}

async fn remote(url: &str, args: &Args) -> Result<Module> {
    let client = args.security.client(url)?.connect().await?;
    let mut module = client.module(&args.model);
    if let Some(device) = &args.device {
        module = module.with_device(device);
    }
    Ok(module)
}

/// An interrupt is left to end the process: all that came has been written, and a server frees
/// what a closed connection held.
async fn answer(model: &Model, prompt: String, mut output: Output) -> Result<()> {
    let prompt = match model.opening.clone() {
        Some(opening) => Prompt::chat(opening.into_iter().chain([ChatMessage::user(prompt)])),
        None => Prompt::text(prompt),
    };
    let mut generation = model.module.generate(prompt, &model.options).await?;
    while let Some(Ok(chunk)) = generation.next().await {
        output.chunk(&chunk)?;
    }
    output.end_line()?;
    Ok(output.figures(&generation.finish().await?)?)
}
