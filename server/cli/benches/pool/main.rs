//! Holds the pool to its targets under load. `bench/README.md` has the method.

mod scenarios;
mod server;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Args {
    /// The absolute path of a repository with mobilenet_v2, mlp and minilm from models/export.py
    models: PathBuf,

    /// The default is all of them
    scenarios: Vec<Scenario>,

    /// Cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    Eviction,
    Repository,
    Batching,
    Overload,
}

/// The rows of the table, which are printed as they come.
#[derive(Default)]
struct Table {
    missed: bool,
}

impl Table {
    fn note(&mut self, figure: &str, value: String) {
        println!("| {figure} | {value} | |");
    }

    fn check(&mut self, figure: &str, value: String, target: &str, met: bool) {
        let verdict = if met { "" } else { ": MISSED" };
        println!("| {figure} | {value} | {target}{verdict} |");
        self.missed |= !met;
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let scenarios = match &args.scenarios[..] {
        [] => Scenario::value_variants(),
        named => named,
    };

    println!("| Figure | Measured | Target |\n|---|---|---|");
    let mut table = Table::default();
    for scenario in scenarios {
        match scenario {
            Scenario::Eviction => scenarios::eviction(&args.models, &mut table).await?,
            Scenario::Repository => scenarios::repository(&args.models, &mut table).await?,
            Scenario::Batching => scenarios::batching(&args.models, &mut table).await?,
            Scenario::Overload => scenarios::overload(&args.models, &mut table).await?,
        }
    }
    Ok(u8::from(table.missed).into())
}
