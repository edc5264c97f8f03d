//! One run after another, with their progress.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use pteron_load::{Arrivals, Report, Search, Traffic, text, v2};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::args::{Args, HIGHEST_RATE, Span};
use super::results::{Run, describe, millis};

/// A search begins at the throughput that this many clients get.
const SCOUTS: usize = 32;
/// It tries no rate that gives a run fewer calls than this.
const FEWEST_CALLS: f64 = 10.0;

pub(super) enum Workload {
    Inference(Arc<v2::Workload>),
    Text(Arc<text::Workload>),
}

pub(super) struct Runner<'a> {
    args: &'a Args,
    workload: Workload,
    interrupted: watch::Receiver<bool>,
    runs: Vec<Run>,
}

impl<'a> Runner<'a> {
    pub(super) fn new(args: &'a Args, workload: Workload) -> Self {
        let (interrupt, interrupted) = watch::channel(false);
        tokio::spawn(async move {
            if tokio::signal::ctrl_c().await.is_ok() {
                interrupt.send_replace(true);
                eprintln!("\nwaiting for the calls in flight; interrupt again to quit");
                let _ = tokio::signal::ctrl_c().await;
                std::process::exit(130);
            }
            std::future::pending::<()>().await;
        });
        Self {
            args,
            workload,
            interrupted,
            runs: Vec::new(),
        }
    }

    pub(super) async fn run_all(mut self) -> Vec<Run> {
        // The handler must be there before anyone is told that a run has begun.
        tokio::task::yield_now().await;

        let args = self.args;
        if args.is_search() {
            self.search().await;
        } else if args.rate.is_empty() {
            for clients in args.concurrency.iter().map(|&clients| clients.into()) {
                self.run(Arrivals::Closed { clients }).await;
            }
        } else {
            for &rate in &args.rate {
                self.run(Arrivals::Open { rate }).await;
            }
        }
        self.runs
    }

    async fn search(&mut self) -> Option<()> {
        let args = self.args;
        let scouted = self.run(Arrivals::Closed { clients: SCOUTS }).await?;
        let guess = scouted.measurement.total.throughput();
        let mut search = Search::new(guess, FEWEST_CALLS / args.duration.as_secs_f64());

        while let Some(rate) = search.next_rate().filter(|&rate| rate <= HIGHEST_RATE) {
            let run = self.run(Arrivals::Open { rate }).await?;
            let met = meets(&run.measurement.total, args);
            run.met_target = Some(met);
            search.record(rate, met);
        }
        Some(())
    }

    /// Gives None once it has been interrupted.
    async fn run(&mut self, arrivals: Arrivals) -> Option<&mut Run> {
        if *self.interrupted.borrow() {
            return None;
        }
        let args = self.args;
        // Until the first calls have had time to end, no server would seem to keep up.
        let warm_up = args.warm_up.max(longest_allowed(args));
        let traffic = Traffic {
            arrivals,
            warm_up,
            duration: args.duration,
            seed: args.seed.wrapping_add(self.runs.len() as u64),
        };
        let (bar, length) = (progress_bar(traffic), warm_up + args.duration);
        let show = |elapsed: Duration, report: &Report| {
            bar.set_position(elapsed.as_millis() as u64);
            bar.set_message(match elapsed {
                _ if elapsed < warm_up => "warming up".into(),
                _ if elapsed > length => "waiting for the last calls".into(),
                _ => figures(report),
            });
        };

        let mut interrupted = self.interrupted.clone();
        let stop = async { drop(interrupted.wait_for(|&yes| yes).await) };
        let (began, busy, models) = (Instant::now(), busy_time(), args.models.len());
        let (measurement, held_back) = match &self.workload {
            Workload::Inference(calls) => {
                calls.take_held_back();
                let measuring = traffic.measure(models, |rng| calls.call(rng), stop, show);
                (measuring.await, calls.take_held_back())
            }
            Workload::Text(calls) => {
                let measuring = traffic.measure(models, |rng| calls.call(rng), stop, show);
                (measuring.await, 0)
            }
        };
        // A thread adds to its busy time when it next sleeps.
        tokio::time::sleep(Duration::from_millis(2)).await;
        let busy = (busy_time() - busy)
            .div_duration_f64(began.elapsed())
            .min(1.0);
        if let Workload::Inference(calls) = &self.workload {
            calls.end_sequences().await;
        }
        bar.finish_and_clear();

        if measurement.total.duration().is_zero() {
            return None;
        }
        eprintln!("{}: {}", describe(arrivals), figures(&measurement.total));
        self.runs.push(Run {
            arrivals,
            measurement,
            busy,
            held_back,
            met_target: None,
        });
        self.runs.last_mut().filter(|_| !*self.interrupted.borrow())
    }
}

/// How long an answer may take that meets a search's targets, as far as they say.
fn longest_allowed(args: &Args) -> Duration {
    let gaps = args.p99_between_tokens.unwrap_or_default() * (args.output_tokens - 1);
    let tokens = args.p99_first_token.unwrap_or_default() + gaps;
    args.p99.unwrap_or(tokens.min(args.timeout))
}

/// A server that answers fewer calls than it is sent would miss any target in a longer run.
fn meets(report: &Report, args: &Args) -> bool {
    let delivered = report.throughput() * report.duration().as_secs_f64();
    let keeps_up = delivered + FEWEST_CALLS >= 0.97 * report.answered() as f64;
    let is_within = |(span, target): (Span, _)| span.of(report).quantile(0.99) <= target;
    report.answered() > 0 && report.failed() == 0 && args.targets().all(is_within) && keeps_up
}

/// The mean over the generator's threads.
fn busy_time() -> Duration {
    let metrics = Handle::current().metrics();
    let each = (0..metrics.num_workers()).map(|worker| metrics.worker_total_busy_duration(worker));
    each.sum::<Duration>() / metrics.num_workers() as u32
}

fn figures(report: &Report) -> String {
    let (rate, failed) = (report.throughput(), report.failed());
    match report.answered() {
        0 => format!("no answers, {failed} failed"),
        _ if !report.first_token.is_empty() => {
            let (rate, p99) = (report.token_throughput(), report.first_token.quantile(0.99));
            format!(
                "{rate:.1} tokens/s, first token p99 {} ms, {failed} failed",
                millis(p99)
            )
        }
        _ => {
            let p99 = millis(report.latency(0.99));
            format!("{rate:.1} answers/s, p99 {p99} ms, {failed} failed")
        }
    }
}

fn progress_bar(traffic: Traffic) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} [{bar:20}] {wide_msg}");
    let style = style.expect("the template is fixed").progress_chars("=> ");
    let (name, length) = (
        describe(traffic.arrivals),
        traffic.warm_up + traffic.duration,
    );
    let bar = ProgressBar::new(length.as_millis() as u64).with_style(style);
    if bar.is_hidden() {
        eprintln!("measuring {name}");
    }
    bar.with_prefix(name)
}
