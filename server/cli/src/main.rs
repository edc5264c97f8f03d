//! The `pteron` command: it joins the engine to the server, and adds tools for the terminal.
//!
//! Private to Pteron, but for its commands and flags. May depend on any other Pteron crate.

#![forbid(unsafe_code)]

mod bench;
mod cache;
mod demo;
mod doctor;
mod engine;
mod generate;
mod inspect;
mod logging;
mod remote;
mod run;
mod serve;
mod status;
mod table;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tokio::runtime::{Builder, Runtime};

/// Serves ExecuTorch .pte programs and ONNX models over gRPC.
#[derive(Parser)]
#[command(name = "pteron", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a repository or one file, or with no path the built-in demo
    Serve(Box<serve::Args>),
    /// Show a program's methods, operators and memory, or with no file what this build runs
    Inspect(inspect::Args),
    /// Make one call, on a file or on a server
    Run(run::Args),
    /// Stream text from a language model, in a folder or on a server
    Generate(generate::Args),
    /// Show a server's devices, models, placement and sessions
    Status(status::Args),
    /// Put load on this or any other server of the Open Inference Protocol
    Bench(Box<bench::Args>),
    /// Show which devices and libraries were found, and check their kernels
    Doctor(doctor::Args),
    /// List or clear the compiled GPU kernels on disk
    Cache(cache::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Serve(args) => serve::main(*args),
        Command::Inspect(args) => inspect::main(args),
        Command::Run(args) => run::main(args),
        Command::Generate(args) => generate::main(args),
        Command::Status(args) => status::main(args),
        Command::Bench(args) => bench::main(*args),
        Command::Doctor(args) => doctor::main(args),
        Command::Cache(args) => cache::main(args),
    };

    match result.map_err(remote::advise) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            logging::last_words(&error);
            ExitCode::FAILURE
        }
    }
}

/// As when the output goes to `head`.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Threads for I/O, and others on demand for loading and compiling.
fn async_runtime(io_threads: usize) -> io::Result<Runtime> {
    build_runtime(Builder::new_multi_thread().worker_threads(io_threads))
}

/// The same, but one I/O thread is the caller's own, which is quicker. So the caller must never block.
fn busy_runtime(io_threads: usize) -> io::Result<Runtime> {
    match io_threads {
        1 => build_runtime(&mut Builder::new_current_thread()),
        _ => async_runtime(io_threads),
    }
}

fn build_runtime(builder: &mut Builder) -> io::Result<Runtime> {
    (builder.thread_name("io").thread_stack_size(16 << 20))
        .enable_all()
        .build()
}
