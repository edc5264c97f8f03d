use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use pteron_client::{EValue, Module, Tensor};
use pteron_load::{Arrivals, Report, Traffic, Zipf};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::Table;
use crate::server::Server;

const MIB: f64 = (1 << 20) as f64;
const ROUNDS: usize = 5;

/// A round answers only some hundred calls, so its ratio is noisy.
const OVERLOAD_ROUNDS: usize = 7;

/// 100 models with room for 10, under Zipf traffic from 32 clients.
pub(crate) async fn eviction(models: &Path, table: &mut Table) -> Result<()> {
    let image: EValue = Tensor::new([1, 3, 224, 224], vec![0.5f32; 3 * 224 * 224])?.into();
    let repository = copies(&models.join("mobilenet_v2"), 100)?;
    let module = |server: &Server, index: usize| server.client.module(format!("m{index}"));

    let roomy = Server::start(repository.path(), &["--load", "lazy"]).await?;
    for index in 0..10 {
        module(&roomy, index).forward([image.clone()]).await?;
    }
    let cap = roomy.client.runtime().await?.devices[0].memory_used;
    drop(roomy);

    let device = format!("cpu,memory={cap}");
    let server = Server::start(repository.path(), &["--device", &device]).await?;
    let zipf = Zipf::new(100, 1.0);
    let traffic = Traffic {
        warm_up: Duration::ZERO,
        ..traffic(Arrivals::Closed { clients: 32 }, 30.0)
    };
    let report = traffic.run(|rng| forward(module(&server, zipf.pick(rng)), vec![image.clone()]));
    let report = report.await;

    let (cap, peak) = (cap as f64 / MIB, server.peak_resident_mib()?);
    table.note("100 models, room for 10", summary(&report));
    let errors = format!("{}{}", report.failed(), reasons(&report));
    let clean = report.failed() == 0 && report.answered() > 0;
    table.check("Errors", errors, "0", clean);
    let target = format!("under the cap of {cap:.0} MiB + 100");
    let within = peak < cap + 100.0;
    table.check("Peak resident", format!("{peak:.0} MiB"), &target, within);
    Ok(())
}

/// 1,000 models that nobody calls.
pub(crate) async fn repository(models: &Path, table: &mut Table) -> Result<()> {
    let repository = copies(&models.join("mobilenet_v2"), 1000)?;
    let server = Server::start(repository.path(), &["--load", "lazy"]).await?;
    let time = server.start_up;
    let quick = time < Duration::from_secs(1);
    let figure = "Start-up with 1,000 models";
    table.check(figure, format!("{time:.0?}"), "under 1 s", quick);

    let (before, idle) = (server.processor_time()?, Duration::from_secs(30));
    sleep(idle).await;
    let share = 100.0 * (server.processor_time()? - before).div_duration_f64(idle);
    let value = format!("{share:.2}% of a core");
    table.check("Polling them", value, "under 1%", share < 1.0);
    Ok(())
}

/// Two servers take turns, of which one has batching off.
pub(crate) async fn batching(models: &Path, table: &mut Table) -> Result<()> {
    let on = Server::start(models, &["--load", "lazy"]).await?;
    let off = Server::start(models, &["--load", "lazy", "--max-batch", "1"]).await?;
    let compare = async |model: &str, inputs: &[EValue], clients| {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let traffic = traffic(Arrivals::Closed { clients }, 0.7);
            let run = async |server: &Server| {
                let module = server.client.module(model);
                module.forward(inputs.to_vec()).await?;
                let report = traffic
                    .run(|_| forward(module.clone(), inputs.to_vec()))
                    .await;
                anyhow::ensure!(report.failed() == 0, "calls failed{}", reasons(&report));
                Ok(report)
            };
            rounds.push([run(&on).await?, run(&off).await?]);
        }
        anyhow::Ok(rounds)
    };
    let throughputs = |rounds: &[[Report; 2]]| {
        let ([on, off], gain) = medians(rounds, Report::throughput);
        (format!("{on:.0} and {off:.0} calls/s: {gain:.2}x"), gain)
    };

    let row = [Tensor::new([1, 2048], vec![0.5f32; 2048])?.into()];
    let (value, gain) = throughputs(&compare("mlp", &row, 32).await?);
    let figure = "MLP, 32 clients, with batching and without";
    table.check(figure, value, "4x or more", gain >= 4.0);

    let median_ms = |report: &Report| report.latency(0.5).as_secs_f64() * 1e3;
    let ([with, without], ratio) = medians(&compare("mlp", &row, 1).await?, median_ms);
    let value = format!("{with:.2} and {without:.2} ms: {ratio:.2}x");
    let target = "no more, within 5% for noise";
    table.check("MLP, latency at 1 client", value, target, ratio <= 1.05);

    for length in [8, 32, 128] {
        let (value, _) = throughputs(&compare("minilm", &tokens(length)?, 32).await?);
        table.note(&format!("MiniLM, {length} tokens, 32 clients"), value);
    }
    Ok(())
}

/// Capacity and ten times that take turns, with and without a deadline on each call.
pub(crate) async fn overload(models: &Path, table: &mut Table) -> Result<()> {
    // Enough of a backlog for every lane to run all the time.
    let (inputs, clients) = (tokens(128)?, 4 * pteron_devices::host_threads());
    for deadline in [None, Some(Duration::from_secs(1))] {
        // Under the usual limit the flood would wait in its one connection, and never be refused.
        let server = Server::start(models, &["--load", "lazy", "--max-streams", "65536"]).await?;
        let module = server.client.module("minilm");
        module.forward(inputs.clone()).await?;
        let hurried = deadline.map_or(module.clone(), |time| module.clone().with_timeout(time));

        let (mut rounds, mut resident) = (Vec::new(), Vec::new());
        for _ in 0..OVERLOAD_ROUNDS {
            let steady = traffic(Arrivals::Closed { clients }, 2.0);
            let peak = steady
                .run(|_| forward(module.clone(), inputs.clone()))
                .await;

            // The queue is full before the count begins.
            let rate = 10.0 * peak.throughput();
            let flood = Traffic {
                warm_up: Duration::from_secs_f64(1.0 + 1200.0 / rate),
                ..traffic(Arrivals::Open { rate }, 3.0)
            };
            rounds.push([
                flood
                    .run(|_| forward(hurried.clone(), inputs.clone()))
                    .await,
                peak,
            ]);
            resident.push(server.resident_mib()?);
        }
        let was_shed = |[flood, _]: &[Report; 2]| flood.failed() > flood.answered();
        anyhow::ensure!(rounds.iter().all(was_shed), "a flood was not refused");

        let kind = deadline.map_or("no deadline".into(), |time| {
            format!("deadlines of {time:?}")
        });
        let ([good, peak], share) = medians(&rounds, Report::throughput);
        let value = format!("{good:.1} of {peak:.1} calls/s: {:.0}%", 100.0 * share);
        let figure = format!("Answered at ten times capacity, {kind}");
        table.check(&figure, value, "90% or more", share >= 0.9);

        let (first, last) = (resident[0], resident[resident.len() - 1]);
        let value = format!("{first:.0} and {last:.0} MiB");
        let figure = "Resident after the first and the last flood";
        table.check(figure, value, "within 5%", last < 1.05 * first);
    }
    Ok(())
}

fn traffic(arrivals: Arrivals, seconds: f64) -> Traffic {
    Traffic {
        arrivals,
        warm_up: Duration::from_millis(300),
        duration: Duration::from_secs_f64(seconds),
        seed: 1,
    }
}

async fn forward(module: Module, inputs: Vec<EValue>) -> Result<(), pteron_client::Error> {
    module.forward(inputs).await.map(drop)
}

fn tokens(length: usize) -> Result<Vec<EValue>> {
    let ids = (1000..).take(length).collect::<Vec<i64>>();
    let tensors = [ids, vec![1; length]].map(|values| Tensor::new([1, length], values));
    tensors.into_iter().map(|x| Ok(x?.into())).collect()
}

/// A repository of `m0`, `m1` and so on, each a folder with a link to one program.
fn copies(model: &Path, count: usize) -> Result<TempDir> {
    let (repository, program) = (TempDir::new()?, model.join("model.pte").canonicalize()?);
    for index in 0..count {
        let folder = repository.path().join(format!("m{index}"));
        std::fs::create_dir(&folder)?;
        symlink(&program, folder.join("model.pte"))?;
    }
    Ok(repository)
}

/// Each side's median, and the median of the first over the second within a round.
fn medians(rounds: &[[Report; 2]], figure: impl Fn(&Report) -> f64) -> ([f64; 2], f64) {
    let median = |of: &dyn Fn(&[Report; 2]) -> f64| {
        let mut values: Vec<_> = rounds.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    let sides = [0, 1].map(|side| median(&|round| figure(&round[side])));
    (sides, median(&|[a, b]| figure(a) / figure(b)))
}

fn summary(report: &Report) -> String {
    let [median, tail] = [0.5, 0.99].map(|quantile| report.latency(quantile));
    let rate = report.throughput();
    format!("{rate:.1} calls/s, median {median:.0?}, 99% within {tail:.1?}")
}

fn reasons(report: &Report) -> String {
    let reasons = report.failures.values();
    (reasons.map(|(count, error)| format!("; {count} like \"{error}\""))).collect()
}
