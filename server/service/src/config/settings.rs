//! Every setting, declared once: its key, flag, variable, help, default and reader.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use axum::http::Uri;
use pteron_devices::{ByteCount, DeviceSpec};
use pteron_pool::{CacheOptions, MAX_BATCH, PoolOptions};
use pteron_proto::DEFAULT_MAX_MESSAGE_SIZE;
use tracing::level_filters::LevelFilter;

use super::read::{self, or_off, some};
use super::{Load, LogFormat, Rate, Secret};

/// A setting as the command line shows it.
pub struct Setting {
    pub key: &'static str,
    /// What stands for its value, such as `TIME`.
    pub value: &'static str,
    pub heading: &'static str,
    pub help: &'static str,
    pub(super) set: fn(&mut Config, &str) -> Result<(), String>,
}

macro_rules! settings {
    ($($heading:literal {$(
        $(#[doc = $help:literal])+
        $key:ident $value:literal: $type:ty = $default:expr, $read:expr;
    )*})*) => {
        /// Each value is read from text, so that it means the same in the file, a variable and a
        /// flag.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Config {
            $($($(#[doc = $help])+ pub $key: $type,)*)*
            /// From `PTERON_API_KEY` alone, since flags show in `ps` and files get committed.
            pub api_key: Option<Secret>,
            /// `PTERON_*` variables that are no setting. The environment is shared with other
            /// programs, so they earn a warning and not an error.
            pub unknown_variables: Vec<String>,
        }

        impl Default for Config {
            fn default() -> Self {
                Self {
                    $($($key: $default,)*)*
                    api_key: None,
                    unknown_variables: Vec::new(),
                }
            }
        }

        pub const SETTINGS: &[Setting] = &[$($(Setting {
            key: stringify!($key),
            value: $value,
            heading: $heading,
            help: concat!($($help),+).trim_ascii(),
            set: |config, text| $read(text).map(|value| config.$key = value),
        },)*)*];
    };
}

fn pool() -> PoolOptions {
    PoolOptions::default()
}

fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

settings! {
    "Models" {
        /// A folder of models, one .pte or .onnx file, or an s3://, gs:// or az:// URL
        repository "PATH": Option<PathBuf> = None, some(read::path);
        /// Load models before becoming ready, or on first use [default: eager]
        load "eager|lazy": Load = Load::Eager, read::load;
        /// The time between looks at the repository, or 0 for never [default: 2s]
        poll "TIME": Duration = pool().poll, read::duration;
    }

    "Devices" {
        /// A device to use, such as cuda:0 or cpu,memory=2GiB. Repeatable [default: every GPU, then
        /// the CPU]
        device "SPEC": Vec<DeviceSpec> = pool().devices, read::devices;
        /// Whether the CPU takes the models that fit on no other device [default: on]
        cpu_fallback "on|off": bool = pool().cpu_fallback, read::switch;
        /// The share of a device's cap above which idle models and sessions leave it [default: 90%]
        memory_pressure "PERCENT": f64 = pool().memory_pressure, read::percentage;
        /// How long a request waits for memory that is in use [default: 10s]
        memory_wait "TIME": Duration = pool().memory_wait, read::duration;
        /// The most calls or generations in one batch; 1 turns batching off [default: 64]
        max_batch "N": usize = pool().max_batch, read::count::<MAX_BATCH>;
        /// Compute threads [default: the CPU quota]
        threads "N": usize = pool().threads, read::count::<1024>;
        /// Where compiled GPU kernels are kept [default: pteron, among the user's caches]
        cache_dir "DIR": Option<PathBuf> = None, some(read::path);
        /// The most that they may take there, or 0 to keep none [default: 512MiB]
        cache_size "SIZE": ByteCount = CacheOptions::DEFAULT_SIZE, read::any_size;
    }

    "Listening" {
        /// Address of both gRPC APIs, health and reflection [default: 127.0.0.1:8001]
        grpc "ADDR": SocketAddr = loopback(8001), read::address;
        /// Address of the HTTP API, /metrics and the status page [default: 127.0.0.1:8000]
        http "ADDR|off": Option<SocketAddr> = Some(loopback(8000)), or_off(read::address);
        /// Address of the probes and /metrics alone, without TLS or credentials [default: off]
        monitor "ADDR|off": Option<SocketAddr> = None, or_off(read::address);
        /// When a client is asked to connect again, or 0 for never [default: 0]
        max_connection_age "TIME": Duration = Duration::ZERO, read::duration;
    }

    "Security" {
        /// The server's certificate chain, as PEM. Turns TLS on for gRPC and HTTP
        tls_cert "FILE": Option<PathBuf> = None, some(read::path);
        /// Its private key, as PEM
        tls_key "FILE": Option<PathBuf> = None, some(read::path);
        /// Require a client certificate from one of these authorities, as PEM
        tls_client_ca "FILE": Option<PathBuf> = None, some(read::path);
        /// A TOML file of API keys and their rights
        api_keys "FILE": Option<PathBuf> = None, some(read::path);
        /// Accept JWTs that are signed by one of these keys
        jwks "FILE|URL": Option<String> = None, some(read::text);
        /// The iss that a JWT must have
        jwt_issuer "TEXT": Option<String> = None, some(read::text);
        /// The aud that a JWT must have
        jwt_audience "TEXT": Option<String> = None, some(read::text);
        /// Whether the administration calls are served [default: on with keys, JWTs or on loopback]
        admin "on|off": Option<bool> = None, some(read::switch);
    }

    "Limits" {
        /// Requests that may wait for one model [default: 1024]
        max_queue "N": usize = pool().max_queue, read::count::<1_000_000>;
        /// Sessions and sequences that may be open at once [default: 1024]
        max_sessions "N": usize = pool().max_sessions, read::count::<1_000_000>;
        /// How long a session may go without a call, or 0 for no limit [default: 10min]
        session_timeout "TIME": Duration = pool().session_timeout, read::time_limit;
        /// Requests that one caller may make, such as 100/s or 600/min [default: off]
        caller_rate "RATE|off": Option<Rate> = None, or_off(read::rate);
        /// Sessions, sequences and generations that one caller may have open [default: off]
        caller_sessions "N|off": Option<usize> = None, or_off(read::count::<1_000_000>);
        /// The largest request or reply, once decompressed [default: 128MiB]
        max_message_size "SIZE": ByteCount = DEFAULT_MAX_MESSAGE_SIZE.into(), read::message_size;
        /// Memory for all requests and unsent replies [default: 1GiB, or 4 messages if more]
        max_in_flight "SIZE": Option<ByteCount> = None, some(read::size);
        /// Connections to each port [default: 4096]
        max_connections "N": usize = 4096, read::count::<1_000_000>;
        /// Calls at once on one HTTP/2 connection [default: 1024]
        max_streams "N": usize = 1024, read::count::<1_000_000>;
        /// How long a client may stall in a handshake, a request or a reply [default: 30s]
        client_timeout "TIME": Duration = Duration::from_secs(30), read::positive_duration;
        /// How long a connection may go without a call [default: 15min]
        idle_timeout "TIME": Duration = Duration::from_secs(900), read::positive_duration;
    }

    "The process" {
        /// On shutdown, how long to take new calls after readiness drops [default: 0s]
        drain_delay "TIME": Duration = Duration::ZERO, read::duration;
        /// How long accepted calls then have to finish [default: 30s]
        drain_timeout "TIME": Duration = Duration::from_secs(30), read::duration;
        /// Shut down when standard input closes [default: off]
        exit_with_stdin "on|off": bool = false, read::switch;
        /// Print the bound addresses to standard output, as one line of JSON [default: off]
        print_addresses "on|off": bool = false, read::switch;
    }

    "Monitoring" {
        /// off, error, warn or info [default: info]
        log "LEVEL": LevelFilter = LevelFilter::INFO, read::level;
        /// Whether each line of the log is text or a JSON object [default: text]
        log_format "text|json": LogFormat = LogFormat::Text, read::log_format;
        /// A collector to send traces to, as OTLP over HTTP [default: off]
        otlp_endpoint "URL|off": Option<Uri> = None, or_off(read::collector);
    }
}
