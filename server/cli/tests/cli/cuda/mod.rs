//! The CUDA backend on the stand-in GPU. `tests/run cuda` builds that, and runs what is ignored here.

mod calls;
mod faults;
mod memory;
mod setup;
mod text;

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use pteron_client::{Error, Module, Reply};
use tempfile::TempDir;

use crate::fixture::{Call, fixtures};
use crate::process::{BINARY, Server};

const BERT: &str = "bert-xnnpack";
const RESNET: &str = "resnet-xnnpack";

/// A machine with the stand-in, whose counters, faults and kernel cache are one test's own.
struct Machine {
    folder: TempDir,
    variables: Vec<(String, String)>,
}

impl Machine {
    fn new() -> Self {
        let mut machine = Self {
            folder: TempDir::new().unwrap(),
            variables: Vec::new(),
        };
        let faults = [
            "INIT", "ALLOC", "COMPILE", "CAPTURE", "LAUNCH", "FATAL", "PLAN",
        ];
        let faults = faults.map(|kind| format!("FAIL_{kind}"));
        for name in faults
            .iter()
            .map(String::as_str)
            .chain(["COUNTERS", "TAKEN"])
        {
            let file = machine.path(name).display().to_string();
            machine = machine.with(&format!("STANDIN_{name}"), &file);
        }
        let cache = machine.path("cache").display().to_string();
        machine.with("PTERON_CACHE_DIR", &cache)
    }

    fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Hides the libraries whose names begin so.
    fn without(self, libraries: &[&str]) -> Self {
        let (all, some) = (env::var("LD_LIBRARY_PATH").unwrap(), self.path("lib"));
        let mut folders = env::split_paths(&all);
        let standin = folders.find(|folder| folder.join("libcuda.so").exists());
        fs::create_dir(&some).unwrap();
        for file in fs::read_dir(standin.unwrap()).unwrap().flatten() {
            let name = file.file_name().into_string().unwrap();
            if !libraries.iter().any(|hidden| name.starts_with(hidden)) {
                std::os::unix::fs::symlink(file.path(), some.join(name)).unwrap();
            }
        }
        self.with("LD_LIBRARY_PATH", some.to_str().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command.args(args).envs(self.variables.iter().cloned());
        command
    }

    /// Whether it succeeded, and all that it printed, with each run of spaces as one.
    fn run(&self, args: &[&str]) -> (bool, String) {
        let output = self.command(args).output().unwrap();
        assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        let words: Vec<_> = text.split(' ').filter(|word| !word.is_empty()).collect();
        (output.status.success(), words.join(" "))
    }

    fn serve(&self, args: &[&str]) -> Server {
        self.serve_from(&fixtures(), args)
    }

    fn serve_from(&self, repository: &str, args: &[&str]) -> Server {
        Server::spawn(
            self.command(&["serve", repository, "--load", "lazy"])
                .args(args),
        )
    }

    /// Every call of this kind fails until the result is dropped.
    fn fail(&self, kind: &str) -> tempfile::TempPath {
        let trigger = self.path(&format!("FAIL_{kind}"));
        fs::write(&trigger, "").unwrap();
        tempfile::TempPath::try_from_path(trigger).unwrap()
    }

    /// Has another process hold this much of each GPU.
    fn take(&self, mib: usize) {
        fs::write(self.path("TAKEN"), mib.to_string()).unwrap();
    }

    fn count(&self, counter: &str) -> i64 {
        let counters = fs::read(self.path("COUNTERS")).unwrap();
        let counters: serde_json::Value = serde_json::from_slice(&counters).unwrap();
        assert_eq!(counters["misuses"], 0);
        counters[counter].as_i64().expect(counter)
    }

    /// How much each counter rises while `work` is done.
    async fn cost<const N: usize>(&self, counters: [&str; N], work: impl Future) -> [i64; N] {
        let before = counters.map(|counter| self.count(counter));
        work.await;
        std::array::from_fn(|at| self.count(counters[at]) - before[at])
    }
}

/// Makes a recorded call, and checks the answer if there is one.
async fn replay(module: &Module, call: &Call) -> Result<Reply, Error> {
    let reply = module.execute(&call.method, call.inputs.clone()).await?;
    call.check_values(&reply.outputs);
    Ok(reply)
}

/// The device that gave a model's first recorded answer.
async fn ask(server: &Server, model: &str) -> Result<String, Error> {
    let (module, calls) = (
        server.client().await.module(model),
        crate::fixture::calls(model),
    );
    Ok(replay(&module, &calls[0]).await?.device)
}
