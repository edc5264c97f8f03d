//! The digit classifier that is built into the binary.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Result;
use pteron_pool::Repository;
use pteron_service::LogFormat;

const NAME: &str = "digits";
const PROGRAM: &[u8] = include_bytes!("../../../models/digits/model.pte");
const MODEL_TOML: &str = include_str!("../../../models/digits/model.toml");
const SAMPLE: &str = include_str!("../../../models/digits/sample.json");

pub(crate) fn repository() -> Repository {
    Repository::embedded(NAME, PROGRAM, MODEL_TOML)
}

/// A shell command that has the server at `address` classify the sample.
pub(crate) fn command(mut address: SocketAddr, is_secure: bool) -> Result<String> {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }

    let binary = std::env::current_exe()?;
    let scheme = if is_secure { "https" } else { "http" };
    let (binary, url) = (binary.to_string_lossy(), format!("{scheme}://{address}"));
    let image: String = SAMPLE.split_whitespace().collect();
    Ok(shlex::try_join([
        &*binary, "run", NAME, "--server", &url, &image,
    ])?)
}

/// Tells the user to try `command`. Collectors of a JSON log read standard output too.
pub(crate) fn invite(command: &str, format: LogFormat) {
    match format {
        LogFormat::Json => tracing::info!(command, "serving the built-in demo"),
        LogFormat::Text => {
            let _ = writeln!(
                io::stdout(),
                "\nServing the built-in demo, which reads a handwritten digit from 8x8 pixels.\n\
                 Try it from another terminal:\n\n  {command}\n\n\
                 To serve your own models: pteron serve PATH"
            );
        }
    }
}
