//! The tables, the JSON and the plot.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use pteron_load::{Arrivals, Measurement, Panel, Point, Report, Search, Times};
use serde_json::{Map, Value, json};

use super::args::{Args, Protocol, Span};
use crate::table::{printable, write_table};

const QUANTILES: [(&str, f64); 5] = [
    ("p50", 0.5),
    ("p90", 0.9),
    ("p99", 0.99),
    ("p999", 0.999),
    ("max", 1.0),
];

const TITLES: [&str; 10] = [
    "LOAD",
    "ANSWERS/S",
    "MEAN ms",
    "P50",
    "P90",
    "P99",
    "P99.9",
    "MAX",
    "ANSWERED",
    "FAILED",
];
const TEXT_TITLES: [&str; 11] = [
    "LOAD",
    "TOKENS/S",
    "ANSWERS/S",
    "FIRST TOKEN P50 ms",
    "P99",
    "BETWEEN P50 ms",
    "P99",
    "WHOLE P50 ms",
    "P99",
    "ANSWERED",
    "FAILED",
];

pub(super) struct Run {
    pub(super) arrivals: Arrivals,
    pub(super) measurement: Measurement,
    /// The share of its time that the generator worked.
    pub(super) busy: f64,
    /// Calls that waited for an HTTP connection.
    pub(super) held_back: usize,
    /// For a search's trial.
    pub(super) met_target: Option<bool>,
}

impl Run {
    fn rate(&self) -> Option<f64> {
        match self.arrivals {
            Arrivals::Open { rate } => Some(rate),
            Arrivals::Closed { .. } => None,
        }
    }

    fn clients(&self) -> Option<usize> {
        match self.arrivals {
            Arrivals::Closed { clients } => Some(clients),
            Arrivals::Open { .. } => None,
        }
    }

    fn load(&self) -> f64 {
        self.rate()
            .or(self.clients().map(|x| x as f64))
            .unwrap_or_default()
    }
}

pub(super) struct Results<'a> {
    pub(super) args: &'a Args,
    pub(super) server: String,
    pub(super) protocol: Protocol,
    pub(super) runs: Vec<Run>,
}

impl Results<'_> {
    /// The search's highest rate that met its target.
    fn best(&self) -> Option<&Run> {
        let met = self.runs.iter().filter(|run| run.met_target == Some(true));
        met.max_by(|a, b| a.load().total_cmp(&b.load()))
    }

    /// Whether a rate just above the best has missed the target. The search may have been cut short.
    fn is_complete(&self) -> bool {
        let limit = self
            .best()
            .map_or(0.0, |best| Search::PRECISION * best.load());
        (self.runs.iter()).any(|run| run.met_target == Some(false) && run.load() <= limit)
    }

    /// From the lightest load up, and without a search's first look.
    fn sweep(&self) -> Vec<&Run> {
        let open = self.runs.iter().any(|run| run.rate().is_some());
        let mut runs: Vec<_> = self
            .runs
            .iter()
            .filter(|run| run.rate().is_some() == open)
            .collect();
        runs.sort_by(|a, b| a.load().total_cmp(&b.load()));
        runs
    }

    fn by_model<'r>(&self, run: &'r Run) -> impl Iterator<Item = (String, &'r Report)> {
        let names = self.args.models.iter().map(ToString::to_string);
        names.zip(&run.measurement.by_model)
    }

    pub(super) fn write_tables(&self, out: &mut impl Write) -> io::Result<()> {
        let mut rows = Vec::new();
        for run in self.sweep() {
            let missed = if run.met_target == Some(false) {
                " (missed)"
            } else {
                ""
            };
            rows.push((describe(run.arrivals) + missed, &run.measurement.total));
            if self.args.models.len() > 1 {
                rows.extend(self.by_model(run).map(|(name, x)| (format!("  {name}"), x)));
            }
        }
        writeln!(out)?;
        match self.args.generate {
            true => write_table(out, TEXT_TITLES, rows.into_iter().map(text_row))?,
            false => write_table(out, TITLES, rows.into_iter().map(row))?,
        }

        let errors = self.sweep().into_iter().flat_map(|run| {
            let failures = run.measurement.total.failures.values();
            failures.map(|(count, first)| {
                let (status, message) = (first.status.clone(), first.message.clone());
                [describe(run.arrivals), status, count.to_string(), message]
            })
        });
        write_table(out, ["LOAD", "STATUS", "COUNT", "FIRST MESSAGE"], errors)?;

        if let Some(best) = self.best() {
            let mut rate = describe(best.arrivals);
            if !self.is_complete() {
                rate = format!("at least {rate}; the search did not finish");
            }
            let targets = self.args.targets().map(|(span, target)| match span {
                Span::FirstToken => format!(" and p99 to the first token within {target:?}"),
                Span::BetweenTokens => format!(" and p99 between tokens within {target:?}"),
                Span::Answer => format!(" and p99 within {target:?}"),
            });
            let targets: String = targets.collect();
            writeln!(out, "The highest rate with no failure{targets} is {rate}.")?;
        }
        Ok(())
    }

    /// Where the figures may say more of the generator than of the server.
    pub(super) fn warnings(&self) -> Vec<String> {
        let warning = |run: &Run| {
            let (load, all) = (describe(run.arrivals), &run.measurement);
            let first_news = if self.args.generate {
                Span::FirstToken
            } else {
                Span::Answer
            };
            let lag = all.lags.quantile(0.99);
            if all.total.answered() + all.total.failed() == 0 {
                Some(format!("at {load} no call was due; raise --duration"))
            } else if run.held_back > 0 {
                Some(format!(
                    "at {load}, {} calls waited for a connection, which counts in their latency; \
                     raise --connections",
                    run.held_back
                ))
            } else if run.busy > 0.85 {
                let busy = 100.0 * run.busy;
                Some(format!(
                    "at {load} the generator was {busy:.0}% busy, so it may be the limit; \
                     give it more --threads or a machine of its own"
                ))
            } else if run.rate().is_some()
                && lag.as_millis() >= 1
                && lag > first_news.of(&all.total).quantile(0.99) / 2
            {
                Some(format!(
                    "at {load} the generator sent 1% of the calls over {} ms late, \
                     which counts in their latency",
                    millis(lag)
                ))
            } else {
                None
            }
        };
        self.sweep().into_iter().filter_map(warning).collect()
    }

    pub(super) fn verdict(&self) -> Result<()> {
        let answered = |run: &Run| run.measurement.total.answered() > 0;
        ensure!(self.runs.iter().any(answered), "no call was answered");
        let found = !self.args.is_search() || self.best().is_some();
        ensure!(found, "no rate that was tried met the target");
        Ok(())
    }

    pub(super) fn json(&self) -> Result<String> {
        let args = self.args;
        let counts = |report: &Report| counts(report, args.generate);
        let run = |run: &Run| {
            let (all, models) = (&run.measurement, self.by_model(run));
            let mut entry = counts(&all.total);
            entry["concurrency"] = json!(run.clients());
            entry["rate"] = json!(run.rate());
            entry["seconds"] = json!(all.total.duration().as_secs_f64());
            entry["met_target"] = json!(run.met_target);
            entry["models"] = models
                .map(|(name, report)| (name, counts(report)))
                .collect();
            entry["timeline"] = json!(all.timeline);
            entry["generator"] = json!({"busy": run.busy, "held_back": run.held_back, "lag_p99_ms": number(all.lags.quantile(0.99))});
            entry
        };
        let search = json!({
            "p99_ms": args.p99.map(number),
            "p99_first_token_ms": args.p99_first_token.map(number),
            "p99_between_tokens_ms": args.p99_between_tokens.map(number),
            "rate": self.best().map(Run::load),
            "complete": self.is_complete(),
        });
        let text =
            json!({"prompt_tokens": args.prompt_tokens, "output_tokens": args.output_tokens});
        let results = json!({
            "server": self.server,
            "protocol": self.protocol,
            "seed": self.args.seed,
            "runs": self.runs.iter().map(run).collect::<Value>(),
            "search": args.is_search().then_some(search),
            "generate": args.generate.then_some(text),
        });
        Ok(serde_json::to_string_pretty(&results)? + "\n")
    }

    pub(super) fn plot(&self) -> Result<String> {
        let panel = |counted, throughput: fn(&Report) -> f64, timed, span: Span| {
            let points = self.sweep().into_iter().map(|run| {
                let (load, report) = (describe(run.arrivals), &run.measurement.total);
                Point {
                    label: match report.failed() {
                        0 => load,
                        failed => format!("{load}, {failed} failed"),
                    },
                    throughput: throughput(report),
                    times: span.of(report),
                }
            });
            Panel {
                counted,
                timed,
                target: self.args.target(span),
                points: points.collect(),
            }
        };
        let tokens = |timed, span| panel("Tokens", Report::token_throughput, timed, span);
        let panels = match self.args.generate {
            true => vec![
                tokens("Time to the first token", Span::FirstToken),
                tokens("Time between tokens", Span::BetweenTokens),
            ],
            false => vec![panel(
                "Answers",
                Report::throughput,
                "Latency",
                Span::Answer,
            )],
        };

        let names: Vec<_> = self.args.models.iter().map(ToString::to_string).collect();
        let models = match names.len() {
            ..4 => names.join(", "),
            count => format!("{count} models"),
        };
        let title = printable(&format!("{models} on {}", self.server));
        pteron_load::plot(&title, &panels).map_err(|e| anyhow!(e))
    }
}

pub(super) fn describe(arrivals: Arrivals) -> String {
    match arrivals {
        Arrivals::Closed { clients: 1 } => "1 client".into(),
        Arrivals::Closed { clients } => format!("{clients} clients"),
        Arrivals::Open { rate } if rate >= 100.0 => format!("{rate:.0}/s"),
        Arrivals::Open { rate } => format!("{}/s", (rate * 100.0).round() / 100.0),
    }
}

/// With three digits at least.
pub(super) fn millis(time: Duration) -> String {
    let millis = number(time);
    let decimals = [1.0, 9.995, 99.95].iter().filter(|&&x| millis < x).count();
    format!("{millis:.decimals$}")
}

fn number(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

fn cell(times: &Times, figure: impl Fn(&Times) -> Duration) -> String {
    match times.is_empty() {
        true => String::new(),
        false => millis(figure(times)),
    }
}

fn row((name, report): (String, &Report)) -> [String; 10] {
    let times = &report.latencies;
    let [p50, p90, p99, p999, max] = QUANTILES.map(|(_, share)| cell(times, |x| x.quantile(share)));
    let (rate, mean) = (
        format!("{:.1}", report.throughput()),
        cell(times, Times::mean),
    );
    let [answered, failed] = [report.answered(), report.failed()].map(|count| count.to_string());
    [name, rate, mean, p50, p90, p99, p999, max, answered, failed]
}

fn text_row((name, report): (String, &Report)) -> [String; 11] {
    let median = |times| cell(times, |x| x.quantile(0.5));
    let tail = |times| cell(times, |x| x.quantile(0.99));
    [
        name,
        format!("{:.1}", report.token_throughput()),
        format!("{:.2}", report.throughput()),
        median(&report.first_token),
        tail(&report.first_token),
        median(&report.between_tokens),
        tail(&report.between_tokens),
        median(&report.latencies),
        tail(&report.latencies),
        report.answered().to_string(),
        report.failed().to_string(),
    ]
}

fn distribution(times: &Times) -> Option<Value> {
    let figures = QUANTILES.map(|(name, share)| (name, times.quantile(share)));
    let figures = figures.into_iter().chain([("mean", times.mean())]);
    (!times.is_empty()).then(|| figures.map(|(name, time)| (name, number(time))).collect())
}

fn counts(report: &Report, is_text: bool) -> Value {
    let errors = report.failures.iter().map(|(status, (count, first))| {
        (
            status.clone(),
            json!({"count": count, "example": first.message}),
        )
    });
    let mut counts = json!({
        "sent": report.answered() + report.failed(),
        "answered": report.answered(),
        "failed": report.failed(),
        "throughput": report.throughput(),
        "latency_ms": distribution(&report.latencies),
        "errors": errors.collect::<Map<_, _>>(),
    });
    if is_text {
        counts["tokens_per_second"] = json!(report.token_throughput());
        counts["first_token_ms"] = json!(distribution(&report.first_token));
        counts["between_tokens_ms"] = json!(distribution(&report.between_tokens));
    }
    counts
}
