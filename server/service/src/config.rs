//! The server's settings: a TOML file, then `PTERON_*` variables, then flags.

use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use config::{Environment, File, FileFormat, Map};
use pteron_devices::{ByteCount, DeviceSpec, MemoryCap};
use pteron_pool::{MAX_BATCH, PoolOptions};
use pteron_proto::DEFAULT_MAX_MESSAGE_SIZE;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use tracing::level_filters::LevelFilter;

const PREFIX: &str = "PTERON_";

const KEYS: [&str; 18] = [
    "repository",
    "grpc",
    "http",
    "load",
    "poll",
    "device",
    "cpu_fallback",
    "memory_pressure",
    "memory_wait",
    "max_batch",
    "threads",
    "max_queue",
    "max_sessions",
    "session_timeout",
    "max_message_size",
    "drain_delay",
    "drain_timeout",
    "log",
];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// When models are loaded. Either way, a request for one that isn't loaded loads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Eager,
    Lazy,
}

/// Each value is read from text, so that it means the same in the file, a variable and a flag.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub repository: Option<PathBuf>,
    #[serde(deserialize_with = "address")]
    pub grpc: SocketAddr,
    #[serde(deserialize_with = "address")]
    pub http: SocketAddr,
    #[serde(deserialize_with = "load")]
    pub load: Load,
    #[serde(deserialize_with = "duration")]
    pub poll: Duration,
    #[serde(deserialize_with = "devices")]
    pub device: Vec<DeviceSpec>,
    #[serde(deserialize_with = "switch")]
    pub cpu_fallback: bool,
    #[serde(deserialize_with = "percentage")]
    pub memory_pressure: f64,
    #[serde(deserialize_with = "duration")]
    pub memory_wait: Duration,
    #[serde(deserialize_with = "count::<_, { MAX_BATCH }>")]
    pub max_batch: usize,
    #[serde(deserialize_with = "count::<_, 1024>")]
    pub threads: usize,
    #[serde(deserialize_with = "count::<_, 1_000_000>")]
    pub max_queue: usize,
    #[serde(deserialize_with = "count::<_, 1_000_000>")]
    pub max_sessions: usize,
    #[serde(deserialize_with = "positive_duration")]
    pub session_timeout: Duration,
    #[serde(deserialize_with = "message_size")]
    pub max_message_size: ByteCount,
    /// How long new calls are still taken after readiness has dropped.
    #[serde(deserialize_with = "duration")]
    pub drain_delay: Duration,
    /// How long accepted calls then have to finish.
    #[serde(deserialize_with = "duration")]
    pub drain_timeout: Duration,
    #[serde(deserialize_with = "level")]
    pub log: LevelFilter,
    /// `PTERON_*` variables that are no setting. The environment is shared with other programs, so
    /// they earn a warning and not an error.
    #[serde(skip)]
    pub unknown_variables: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        let pool = PoolOptions::default();
        Self {
            repository: None,
            grpc: ([127, 0, 0, 1], 8001).into(),
            http: ([127, 0, 0, 1], 8000).into(),
            load: Load::Eager,
            poll: pool.poll,
            device: pool.devices,
            cpu_fallback: pool.cpu_fallback,
            memory_pressure: pool.memory_pressure,
            memory_wait: pool.memory_wait,
            max_batch: pool.max_batch,
            threads: pool.threads,
            max_queue: pool.max_queue,
            max_sessions: pool.max_sessions,
            session_timeout: pool.session_timeout,
            max_message_size: DEFAULT_MAX_MESSAGE_SIZE.into(),
            drain_delay: Duration::ZERO,
            drain_timeout: Duration::from_secs(30),
            log: LevelFilter::INFO,
            unknown_variables: Vec::new(),
        }
    }
}

impl Config {
    /// Layers `flags`, as keys and text, over the process's `variables`, over `file`.
    pub fn load(
        file: Option<&Path>,
        variables: impl IntoIterator<Item = (String, String)>,
        flags: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Result<Self, ConfigError> {
        let refuse = |error| ConfigError(format!("configuration: {error}"));
        let mut layers = config::Config::builder();

        if let Some(file) = file {
            let in_file = |error: &dyn Display| ConfigError(format!("{}: {error}", file.display()));
            let text = std::fs::read_to_string(file).map_err(|error| in_file(&error))?;
            let source = File::from_str(&text, FileFormat::Toml);

            // By itself first, so that a fault in the file is reported as one.
            let alone = config::Config::builder().add_source(source.clone()).build();
            let alone = alone.and_then(config::Config::try_deserialize::<Self>);
            alone.map_err(|error| in_file(&error))?;
            layers = layers.add_source(source);
        }

        let (known, unknown_variables) = sort_variables(variables);
        layers = layers.add_source(Environment::default().source(Some(known)));
        for (key, value) in flags {
            layers = layers.set_override(key, value).map_err(refuse)?;
        }

        let merged = layers.build().and_then(config::Config::try_deserialize);
        Ok(Self {
            unknown_variables,
            ..merged.map_err(refuse)?
        })
    }

    pub fn pool_options(&self) -> PoolOptions {
        PoolOptions {
            devices: self.device.clone(),
            threads: self.threads,
            max_queue: self.max_queue,
            max_sessions: self.max_sessions,
            session_timeout: self.session_timeout,
            cpu_fallback: self.cpu_fallback,
            memory_pressure: self.memory_pressure,
            memory_wait: self.memory_wait,
            max_batch: self.max_batch,
            poll: self.poll,
            eager: self.load == Load::Eager,
            warm_up: true,
        }
    }
}

/// Splits our variables into settings by key, and the names of the rest.
fn sort_variables(
    variables: impl IntoIterator<Item = (String, String)>,
) -> (Map<String, String>, Vec<String>) {
    let (mut known, mut unknown) = (Map::new(), Vec::new());
    for (name, value) in variables {
        let Some(key) = name.strip_prefix(PREFIX).map(str::to_ascii_lowercase) else {
            continue;
        };
        if KEYS.contains(&key.as_str()) {
            known.extend((!value.is_empty()).then_some((key, value)));
        } else if !is_service_link(&name, &value) {
            unknown.push(name);
        }
    }
    (known, unknown)
}

/// Whether Kubernetes set this variable, as it does for each Service named `pteron` or `pteron-*`.
fn is_service_link(name: &str, value: &str) -> bool {
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || (name.contains("_PORT_") && name.contains("_TCP"))
        || (name.ends_with("_PORT") && value.starts_with("tcp://"))
}

fn from_text<'de, D: Deserializer<'de>, T, E: Display>(
    from: D,
    read: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    let text = String::deserialize(from)?;
    read(text.trim()).map_err(|error| D::Error::custom(format!("bad value {text:?} ({error})")))
}

fn load<'de, D: Deserializer<'de>>(from: D) -> Result<Load, D::Error> {
    from_text(from, |text| match text {
        "eager" => Ok(Load::Eager),
        "lazy" => Ok(Load::Lazy),
        _ => Err("expected eager or lazy"),
    })
}

fn switch<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    from_text(from, |text| match text.to_ascii_lowercase().as_str() {
        "on" | "true" => Ok(true),
        "off" | "false" => Ok(false),
        _ => Err("expected on or off"),
    })
}

fn percentage<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    from_text(from, |text| match text.parse() {
        Ok(MemoryCap::Percent(share)) => Ok(share),
        _ => Err("expected a share above 0% and up to 100%"),
    })
}

fn level<'de, D: Deserializer<'de>>(from: D) -> Result<LevelFilter, D::Error> {
    from_text(from, |text| match text.to_ascii_lowercase().as_str() {
        "off" => Ok(LevelFilter::OFF),
        "error" => Ok(LevelFilter::ERROR),
        "warn" => Ok(LevelFilter::WARN),
        "info" => Ok(LevelFilter::INFO),
        _ => Err("expected off, error, warn or info"),
    })
}

fn address<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    from_text(from, |text| {
        let found = text.to_socket_addrs().ok().and_then(Iterator::min);
        found.ok_or("expected HOST:PORT, such as 0.0.0.0:8001")
    })
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    from_text(from, humantime::parse_duration)
}

fn positive_duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    from_text(from, |text| {
        let time = humantime::parse_duration(text)
            .ok()
            .filter(|time| !time.is_zero());
        time.ok_or("expected a time above zero, such as 30s or 10min")
    })
}

fn count<'de, D: Deserializer<'de>, const MAX: usize>(from: D) -> Result<usize, D::Error> {
    from_text(from, |text| {
        let count = text.parse().ok().filter(|count| (1..=MAX).contains(count));
        count.ok_or(format!("expected a whole number from 1 to {MAX}"))
    })
}

fn message_size<'de, D: Deserializer<'de>>(from: D) -> Result<ByteCount, D::Error> {
    // Protocol buffers go no higher.
    let allowed = ByteCount::new(1 << 10)..=ByteCount::new(2 << 30);
    from_text(from, |text| {
        let size = text.parse().ok().filter(|size| allowed.contains(size));
        size.ok_or("expected a size from 1KiB to 2GiB")
    })
}

/// A list, or one text with semicolons between the devices.
fn devices<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<DeviceSpec>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a list such as [\"cpu,memory=2GiB\"]")]
    enum Specs {
        Joined(String),
        List(Vec<String>),
    }

    let joined = match Specs::deserialize(from)? {
        Specs::Joined(text) => text,
        Specs::List(list) => list.join(";"),
    };
    let specs = joined.split(';').map(str::parse);
    specs.collect::<Result<_, _>>().map_err(D::Error::custom)
}
