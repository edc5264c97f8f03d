//! `pteron doctor`

mod checks;
mod generation;
mod trial;

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Result, ensure};
use pteron_devices::{Account, DeviceSpec, host_memory, host_threads};
use pteron_runtime::{Device, DeviceOptions, Precision, Registry};
use tracing::level_filters::LevelFilter;

use self::checks::{CHECKS, Check};
use self::trial::{Outcome, Trial};
use crate::engine::engine;
use crate::table::write_table;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A device to check, as for serve. Repeatable [default: every GPU, then the CPU]
    #[arg(long, value_name = "SPEC")]
    device: Vec<DeviceSpec>,
}

type Trials = [(&'static Check, Arc<Trial>)];

pub(crate) fn main(args: Args) -> Result<()> {
    crate::logging::start(LevelFilter::INFO);
    let out = &mut io::stdout().lock();
    let found = pteron_cuda::survey();
    let libraries = found.iter().map(|library| match &library.version {
        Ok(version) => [library.name.into(), version.clone(), String::new()],
        Err(problem) => [library.name.into(), problem.clone(), library.advice.clone()],
    });
    write_table(out, ["FOR A GPU", "FOUND", "TO GET IT"], libraries)?;

    // With no cache, so that the compiler is tried too.
    let (registry, options) = (
        engine().registry,
        DeviceOptions::with_threads(host_threads()),
    );
    let specs = match args.device.is_empty() {
        true => present(&registry),
        false => args.device,
    };
    let devices = registry.open(&specs, &options)?;
    let trials = CHECKS
        .iter()
        .map(|check| Ok((check, Trial::new(check.build)?)));
    let trials = trials.collect::<Result<Vec<_>>>()?;

    let mut failures = 0;
    for (spec, device) in devices {
        let hardware = device.hardware();
        let memory = hardware
            .memory
            .map(|memory| format!(", {} of {} free", memory.free, memory.total));
        writeln!(
            out,
            "{}: {}{}",
            spec.name(),
            hardware.description,
            memory.unwrap_or_default()
        )?;

        let precisions = match hardware.memory {
            Some(_) => &Precision::ALL[..],
            None => &[Precision::F32],
        };
        let usable = found
            .iter()
            .filter(|library| hardware.memory.is_some() && library.version.is_ok());
        let in_use = usable.filter_map(|library| library.switch);
        let in_use: Vec<_> = in_use
            .filter(|&name| spec.switches.get(name) != Some(&false))
            .collect();
        let mut rows = examine(&*device, &trials, precisions, &in_use)?;
        rows.push(examine_generation(&*device)?);
        if let Some(bare) = with_switches_off(&registry, &spec, &options)? {
            let heavy: Vec<_> = trials
                .iter()
                .filter(|(check, _)| check.is_heavy)
                .cloned()
                .collect();
            let again = examine(&*bare, &heavy, precisions, &[])?;
            let new: Vec<_> = again
                .into_iter()
                .filter(|row| !rows.iter().any(|old| row.repeats(old)))
                .collect();
            rows.extend(new);
        }
        failures += rows.iter().filter(|row| !row.passes()).count();
        let titles = ["CHECK", "PRECISION", "RAN ON", "ERROR", "RESULT"];
        write_table(out, titles, rows.iter().map(Row::cells))?;
    }

    ensure!(failures == 0, "{failures} checks failed");
    Ok(writeln!(out, "All checks passed.")?)
}

/// Every backend that has a device. Naming them makes one that won't open an error.
fn present(registry: &Registry) -> Vec<DeviceSpec> {
    let backends = registry.backends().iter();
    let present = backends.filter(|entry| entry.count.is_none_or(|count| count().is_ok()));
    present.map(|entry| DeviceSpec::every(entry.name)).collect()
}

/// The same device with nothing but its own kernels, if its backend has anything else.
fn with_switches_off(
    registry: &Registry,
    spec: &DeviceSpec,
    options: &DeviceOptions,
) -> Result<Option<Arc<dyn Device>>> {
    let backend = registry
        .backends()
        .iter()
        .find(|entry| entry.name == spec.driver());
    let switches = backend.iter().flat_map(|entry| entry.switches);
    let bare = DeviceSpec {
        switches: switches.map(|&name| (name.into(), false)).collect(),
        ..spec.clone()
    };
    match bare == *spec {
        true => Ok(None),
        false => Ok(registry
            .open(&[bare], options)?
            .pop()
            .map(|(_, device)| device)),
    }
}

fn examine(
    device: &dyn Device,
    trials: &Trials,
    precisions: &[Precision],
    libraries: &[&str],
) -> Result<Vec<Row>> {
    let account = Account::standalone(host_memory());
    let mut lane = device.open_lane(account.clone())?;
    let mut rows = Vec::new();
    for (check, trial) in trials {
        let count = if check.is_heavy { precisions.len() } else { 1 };
        rows.extend(precisions[..count].iter().map(|&precision| Row {
            check: check.name,
            precision,
            library: check.library.filter(|name| libraries.contains(name)),
            outcome: trial.run(device, &mut *lane, &account, precision),
        }));
    }
    Ok(rows)
}

fn examine_generation(device: &dyn Device) -> Result<Row> {
    let account = Account::standalone(host_memory());
    let mut lane = device.open_lane(account.clone())?;
    Ok(Row {
        check: "text generation",
        precision: Precision::F32,
        library: None,
        outcome: generation::Model::new()?.run(device, &mut *lane, &account),
    })
}

struct Row {
    check: &'static str,
    precision: Precision,
    /// The library that should have run it.
    library: Option<&'static str>,
    outcome: pteron_graph::Result<Outcome>,
}

impl Row {
    /// The limit for f32 is low enough to catch a library that slips into TF32.
    fn passes(&self) -> bool {
        let limit = match self.precision {
            Precision::F32 => 2e-5,
            Precision::Tf32 | Precision::F16 => 4e-3,
            Precision::Bf16 => 3e-2,
        };
        (self.outcome.as_ref()).is_ok_and(|outcome| outcome.error <= limit)
            && self.absent_library().is_none()
    }

    fn absent_library(&self) -> Option<&str> {
        let kernels = &self.outcome.as_ref().ok()?.kernels;
        self.library.filter(|library| !kernels.contains(library))
    }

    /// Whether it passed on the same kernels as another, and so tells nothing new.
    fn repeats(&self, other: &Self) -> bool {
        let identity = |row: &Self| {
            Some((
                row.check,
                row.precision,
                row.outcome.as_ref().ok()?.kernels.clone(),
            ))
        };
        self.passes() && identity(self) == identity(other)
    }

    fn cells(&self) -> [String; 5] {
        let (check, precision) = (self.check.into(), self.precision.to_string());
        match &self.outcome {
            Ok(Outcome { error, kernels }) => {
                let verdict = match self.absent_library() {
                    Some(library) => format!("FAILED: {library} would not run it"),
                    None if self.passes() => "ok".into(),
                    None => "FAILED".into(),
                };
                [
                    check,
                    precision,
                    kernels.join(" "),
                    format!("{error:.0e}"),
                    verdict,
                ]
            }
            Err(error) => [
                check,
                precision,
                String::new(),
                String::new(),
                format!("FAILED: {error}"),
            ],
        }
    }
}
