//! What `--generate` asks of the server.

use anyhow::{Context, Result, bail, ensure};
use pteron_load::text::{Share, Task};
use pteron_load::v2::Parameter;
use pteron_pool::Quoted;

use super::args::{Args, Weighted};

pub(super) fn task(args: &Args) -> Result<Task> {
    ensure!(
        args.output_tokens > 1 || args.p99_between_tokens.is_none(),
        "--p99-between-tokens needs --output-tokens of 2 or more"
    );
    let mut task = Task {
        prompt_tokens: args.prompt_tokens,
        output_tokens: args.output_tokens,
        ..Task::default()
    };
    for (key, value) in &args.parameter {
        let value = match value {
            Parameter::Bool(x) => x.to_string(),
            Parameter::Int(x) => x.to_string(),
            Parameter::Text(x) => x.clone(),
        };
        let bad = || format!("{key} can't be {}", Quoted(&value));
        match key.as_str() {
            "temperature" => task.temperature = value.parse().with_context(bad)?,
            "top_k" => task.top_k = value.parse().with_context(bad)?,
            "top_p" => task.top_p = Some(value.parse().with_context(bad)?),
            "device" => task.device = value,
            _ => bail!(
                "--generate takes the parameters temperature, top_k, top_p and device, not {}",
                Quoted(key)
            ),
        }
    }
    Ok(task)
}

pub(super) fn share(given: &Weighted) -> Result<Share> {
    let version = Some(&given.model.version).filter(|version| !version.is_empty());
    let version = version.map(|version| version.parse()).transpose();
    Ok(Share {
        name: given.model.name.clone(),
        version: version.with_context(|| format!("the version of {given} is not a number"))?,
        weight: given.weight,
    })
}
