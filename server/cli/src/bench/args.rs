use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, ValueEnum, value_parser};
use http::{HeaderName, HeaderValue};
use pteron_load::v2::{self, Model, Parameter};
use pteron_load::{Report, Times};
use serde::Serialize;

use crate::remote::Security;

pub(super) const HIGHEST_RATE: f64 = 1e6;
const LONGEST: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(clap::Args)]
#[command(group(ArgGroup::new("load").args(["concurrency", "rate"])))]
#[command(group(ArgGroup::new("search").multiple(true).conflicts_with("load")))]
pub(crate) struct Args {
    /// NAME[:VERSION][=WEIGHT]. Calls go to several models in proportion to their weights
    #[arg(value_name = "MODEL", required = true, value_parser = weighted)]
    pub(super) models: Vec<Weighted>,

    /// The server to load [default: http://127.0.0.1:8001, or port 8000 for HTTP]
    #[arg(long, value_name = "URL")]
    pub(super) server: Option<String>,

    #[arg(long, value_enum, default_value = "grpc")]
    pub(super) protocol: Protocol,

    /// Closed loop: clients that each wait for their last answer. A list is a sweep
    #[arg(
        long,
        short,
        value_name = "N",
        value_delimiter = ',',
        default_value = "1,4,16,64"
    )]
    #[arg(value_parser = value_parser!(u16).range(1..), help_heading = "Load")]
    pub(super) concurrency: Vec<u16>,

    /// Open loop: calls a second, at random times, whatever the server does. A list is a sweep
    #[arg(long, short, value_name = "N", value_delimiter = ',')]
    #[arg(value_parser = rate, help_heading = "Load")]
    pub(super) rate: Vec<f64>,

    /// Search for the highest rate at which no call fails and 99% take no longer than this
    #[arg(long, value_name = "TIME", value_parser = some_time, help_heading = "Load")]
    #[arg(group = "search")]
    pub(super) p99: Option<Duration>,

    /// How long each run is measured [default: 5s, or 20s with --generate]
    #[arg(
        long,
        short,
        value_name = "TIME",
        default_value = "5s",
        hide_default_value = true
    )]
    #[arg(default_value_if("generate", "true", "20s"))]
    #[arg(value_parser = some_time, help_heading = "Load")]
    pub(super) duration: Duration,

    /// How long each run goes unmeasured first
    #[arg(long, value_name = "TIME", default_value = "1s")]
    #[arg(value_parser = time, help_heading = "Load")]
    pub(super) warm_up: Duration,

    /// When a call is given up [default: 10s, or 5m with --generate]
    #[arg(
        long,
        value_name = "TIME",
        default_value = "10s",
        hide_default_value = true
    )]
    #[arg(default_value_if("generate", "true", "5m"))]
    #[arg(value_parser = some_time, help_heading = "Load")]
    pub(super) timeout: Duration,

    /// For gRPC, how many to each address [default: 1 for each 100 clients, or 8 in an open loop].
    /// For HTTP, the most in use [default: 1 for each client, or 2048]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    #[arg(help_heading = "Load")]
    pub(super) connections: Option<u16>,

    /// The generator's threads
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = value_parser!(u16).range(1..=1024), help_heading = "Load")]
    pub(super) threads: u16,

    /// Fixes the made-up inputs, the arrival times and the choice of models
    #[arg(long, value_name = "N", default_value = "1", help_heading = "Load")]
    pub(super) seed: u64,

    /// A .npy, .safetensors or .json file, or JSON itself. Calls take turns over an input's values
    #[arg(
        long,
        short,
        value_name = "[[MODEL/]NAME=]INPUT",
        help_heading = "Requests"
    )]
    pub(super) input: Vec<String>,

    /// The shape of an input that is made up, such as tokens=1x128 [default: 1 for a dynamic axis]
    #[arg(long, value_name = "[[MODEL/]NAME=]SHAPE", value_parser = shape)]
    #[arg(help_heading = "Requests")]
    pub(super) shape: Vec<(Option<String>, Vec<usize>)>,

    /// Send the calls in sequences of this many, for stateful models
    #[arg(long, value_name = "[MODEL=]N", value_parser = length, help_heading = "Requests")]
    pub(super) sequence_length: Vec<(Option<String>, NonZeroUsize)>,

    /// A request parameter, such as priority=1. Quotes make a number or a bool a string
    #[arg(long, value_name = "KEY=VALUE", value_parser = parameter, help_heading = "Requests")]
    pub(super) parameter: Vec<(String, Parameter)>,

    /// A header to send, such as "x-tenant: a"
    #[arg(long, short = 'H', value_name = "NAME: VALUE", value_parser = header)]
    #[arg(help_heading = "Requests")]
    pub(super) header: Vec<(HeaderName, HeaderValue)>,

    /// Have a language model generate text, and time its tokens. It needs a Pteron server
    #[arg(long, conflicts_with_all = ["protocol", "input", "shape", "sequence_length"])]
    #[arg(help_heading = "Text")]
    pub(super) generate: bool,

    /// The length of each prompt
    #[arg(long, value_name = "N", default_value = "128", requires = "generate")]
    #[arg(value_parser = value_parser!(u32).range(1..), help_heading = "Text")]
    pub(super) prompt_tokens: u32,

    /// The length of each answer
    #[arg(long, value_name = "N", default_value = "128", requires = "generate")]
    #[arg(value_parser = value_parser!(u32).range(1..), help_heading = "Text")]
    pub(super) output_tokens: u32,

    /// As --p99, for the time to the first token
    #[arg(long, value_name = "TIME", value_parser = some_time, help_heading = "Text")]
    #[arg(group = "search", requires = "generate")]
    pub(super) p99_first_token: Option<Duration>,

    /// As --p99, for the time between tokens
    #[arg(long, value_name = "TIME", value_parser = some_time, help_heading = "Text")]
    #[arg(group = "search", requires = "generate")]
    pub(super) p99_between_tokens: Option<Duration>,

    /// Also write the results as JSON. With -, they go to standard output in place of the table
    #[arg(long, value_name = "FILE", help_heading = "Results")]
    pub(super) json: Option<PathBuf>,

    /// Also draw latency against throughput, to a .svg file
    #[arg(long, value_name = "FILE", value_parser = svg, help_heading = "Results")]
    pub(super) plot: Option<PathBuf>,

    #[command(flatten)]
    pub(super) security: Security,
}

impl Args {
    /// What a search holds the p99s to. Without any, there is no search.
    pub(super) fn targets(&self) -> impl Iterator<Item = (Span, Duration)> {
        (Span::ALL.into_iter()).filter_map(|span| Some((span, self.target(span)?)))
    }

    pub(super) fn target(&self, span: Span) -> Option<Duration> {
        match span {
            Span::FirstToken => self.p99_first_token,
            Span::BetweenTokens => self.p99_between_tokens,
            Span::Answer => self.p99,
        }
    }

    pub(super) fn is_search(&self) -> bool {
        self.targets().next().is_some()
    }
}

/// What is timed.
#[derive(Clone, Copy)]
pub(super) enum Span {
    FirstToken,
    BetweenTokens,
    Answer,
}

impl Span {
    const ALL: [Self; 3] = [Self::FirstToken, Self::BetweenTokens, Self::Answer];

    pub(super) fn of(self, report: &Report) -> &Times {
        match self {
            Self::FirstToken => &report.first_token,
            Self::BetweenTokens => &report.between_tokens,
            Self::Answer => &report.latencies,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Protocol {
    Grpc,
    /// With binary tensors if the server has them
    Http,
    /// With tensors as JSON
    HttpJson,
}

impl From<Protocol> for v2::Protocol {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Grpc => Self::Grpc,
            Protocol::Http => Self::Http,
            Protocol::HttpJson => Self::HttpJson,
        }
    }
}

#[derive(Clone)]
pub(super) struct Weighted {
    pub(super) model: Model,
    pub(super) weight: f64,
}

impl Weighted {
    /// With its version, or without.
    pub(super) fn is_called(&self, name: &str) -> bool {
        self.model.name == name || self.to_string() == name
    }
}

impl fmt::Display for Weighted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.model {
            Model { name, version } if version.is_empty() => f.write_str(name),
            Model { name, version } => write!(f, "{name}:{version}"),
        }
    }
}

fn weighted(text: &str) -> Result<Weighted> {
    let (model, weight) = text.split_once('=').unwrap_or((text, "1"));
    let (name, version) = model.split_once(':').unwrap_or((model, ""));
    let weight = weight.parse().ok().filter(|x| (1e-9..=1e9).contains(x));
    ensure!(!name.is_empty(), "the model has no name");
    ensure!(!version.starts_with("//"), "a URL goes after --server");
    Ok(Weighted {
        model: Model {
            name: name.into(),
            version: version.into(),
        },
        weight: weight.context("a weight is a number above 0")?,
    })
}

fn rate(text: &str) -> Result<f64> {
    let rate = text.parse().ok().filter(|&x| x > 0.0 && x <= HIGHEST_RATE);
    rate.with_context(|| format!("a rate is a number above 0, up to {HIGHEST_RATE}"))
}

fn time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text)?;
    ensure!(time <= LONGEST, "the limit is 7 days");
    Ok(time)
}

fn some_time(text: &str) -> Result<Duration> {
    let time = time(text)?;
    ensure!(!time.is_zero(), "it must be more than 0");
    Ok(time)
}

fn maybe_named(text: &str) -> (Option<String>, &str) {
    match text.rsplit_once('=') {
        Some((name, value)) => (Some(name.into()), value),
        None => (None, text),
    }
}

fn shape(text: &str) -> Result<(Option<String>, Vec<usize>)> {
    let (name, sizes) = maybe_named(text);
    let sizes = sizes.trim_matches(['[', ']']).split_terminator(['x', ',']);
    let shape: Option<_> = sizes.map(|size| size.trim().parse().ok()).collect();
    Ok((name, shape.context("a shape is like 1x3x224x224")?))
}

fn length(text: &str) -> Result<(Option<String>, NonZeroUsize)> {
    let (model, length) = maybe_named(text);
    Ok((model, length.parse()?))
}

fn parameter(text: &str) -> Result<(String, Parameter)> {
    let (key, value) = text.split_once('=').context("it needs KEY=VALUE")?;
    ensure!(!key.starts_with("sequence_"), "use --sequence-length");
    let value = (value.parse().map(Parameter::Bool).ok())
        .or_else(|| value.parse().map(Parameter::Int).ok())
        .unwrap_or_else(|| Parameter::Text(value.trim_matches('"').into()));
    Ok((key.into(), value))
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("it needs NAME: VALUE")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

fn svg(text: &str) -> Result<PathBuf> {
    let is_svg = text.to_lowercase().ends_with(".svg");
    ensure!(is_svg, "the plot is SVG, so its name must end in .svg");
    Ok(text.into())
}
