use std::panic::resume_unwind;
use std::pin::pin;
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use crate::pacer::{Poisson, pace, pace_roughly};
use crate::{Answer, Failure, Measurement, Report, Second};

/// Past this, an open loop's calls fail unsent, so that a stuck server can't use up our memory.
const MOST_IN_FLIGHT: usize = 100_000;

/// What a closed loop's client waits when there is no server, in place of spinning.
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// When calls are sent.
#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    /// Each client sends its next call when its last one has ended.
    Closed { clients: usize },
    /// Calls come at random, at a mean rate a second, however the server is doing. Latency counts
    /// from when a call was due, so a generator that falls behind hides no delay.
    Open { rate: f64 },
}

#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub arrivals: Arrivals,
    /// Calls in this first stretch are not counted, but for a closed loop's that outlast it.
    pub warm_up: Duration,
    /// The stretch after that.
    pub duration: Duration,
    pub seed: u64,
}

impl Traffic {
    /// Sends the calls that `call` makes, each with the index of one of `models` models, and waits
    /// for every one: to leave out those that outlast the end would be to leave out the slowest.
    ///
    /// `stop` brings the end forward. `progress` is given the time since the start.
    pub async fn measure<T: Into<Answer>, E: Into<Failure>, F>(
        self,
        models: usize,
        call: impl FnMut(&mut Rng) -> (usize, F),
        stop: impl Future<Output = ()>,
        progress: impl FnMut(Duration, &Report),
    ) -> Measurement
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
    {
        let mut run = Run::new(self, models, call);
        let schedule = run.schedule().map(pace);
        run.drive(schedule, stop, progress, true).await;
        run.measurement
    }

    /// For throughput under overload: calls that outlast the end are cancelled, and not counted.
    /// An open loop sends its calls up to 2 ms late.
    pub async fn run<T: Into<Answer>, E: Into<Failure>, F>(
        self,
        mut call: impl FnMut(&mut Rng) -> F,
    ) -> Report
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
    {
        let mut run = Run::new(self, 1, |rng: &mut Rng| (0, call(rng)));
        let (schedule, never) = (run.schedule().map(pace_roughly), std::future::pending());
        run.drive(schedule, never, |_, _| {}, false).await;
        run.measurement.total
    }
}

struct Run<C> {
    arrivals: Arrivals,
    call: C,
    rng: Rng,
    running: JoinSet<Outcome>,
    start: Instant,
    /// The measurement is from here until `end`.
    counted: Instant,
    end: Instant,
    measurement: Measurement,
}

struct Outcome {
    model: usize,
    due: Instant,
    ended: Instant,
    result: Result<Answer, Failure>,
}

impl<C, T, E, F> Run<C>
where
    C: FnMut(&mut Rng) -> (usize, F),
    T: Into<Answer>,
    E: Into<Failure>,
    F: Future<Output = Result<T, E>> + Send + 'static,
{
    fn new(traffic: Traffic, models: usize, call: C) -> Self {
        let start = Instant::now();
        Self {
            arrivals: traffic.arrivals,
            call,
            rng: Rng::with_seed(traffic.seed),
            running: JoinSet::new(),
            start,
            counted: start + traffic.warm_up,
            end: start + traffic.warm_up + traffic.duration,
            measurement: Measurement::new(models),
        }
    }

    fn schedule(&mut self) -> Option<Poisson> {
        match self.arrivals {
            Arrivals::Open { rate } => {
                Some(Poisson::new(rate, self.start..self.end, self.rng.fork()))
            }
            Arrivals::Closed { .. } => None,
        }
    }

    async fn drive(
        &mut self,
        mut schedule: Option<mpsc::Receiver<Instant>>,
        stop: impl Future<Output = ()>,
        mut progress: impl FnMut(Duration, &Report),
        wait_for_all: bool,
    ) {
        if let Arrivals::Closed { clients } = self.arrivals {
            (0..clients).for_each(|_| self.send(self.start));
        }

        let (mut stop, mut finish) = (pin!(stop), pin!(sleep_until(self.end)));
        let (mut over, mut tick) = (false, interval(PROGRESS_INTERVAL));
        tick.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while !over || (wait_for_all && (schedule.is_some() || !self.running.is_empty())) {
            let open = schedule.is_some();
            let next_due = async { schedule.as_mut()?.recv().await };
            tokio::select! {
                biased;
                () = &mut finish, if !over => over = true,
                () = &mut stop, if !over => {
                    (self.end, over) = (self.end.min(Instant::now()), true);
                    schedule.iter_mut().for_each(mpsc::Receiver::close);
                }
                _ = tick.tick() => {
                    self.set_duration();
                    progress(self.start.elapsed(), &self.measurement.total);
                }
                Some(outcome) = self.running.join_next() => {
                    self.record(outcome.unwrap_or_else(|e| resume_unwind(e.into_panic())));
                    let now = Instant::now();
                    if matches!(self.arrivals, Arrivals::Closed { .. }) && now < self.end {
                        self.send(now);
                    }
                }
                due = next_due, if open => match due.filter(|&due| due < self.end) {
                    Some(due) => self.send(due),
                    None => schedule = None,
                },
            }
        }
        self.set_duration();
    }

    fn send(&mut self, due: Instant) {
        let (model, call) = (self.call)(&mut self.rng);
        if self.running.len() >= MOST_IN_FLIGHT {
            let message = format!("{MOST_IN_FLIGHT} calls were in flight already");
            return self.record(Outcome {
                model,
                due,
                ended: due,
                result: Err(Failure::new("UNSENT", message)),
            });
        }

        if due >= self.counted {
            self.measurement.lags.record(due.elapsed());
        }
        let closed = matches!(self.arrivals, Arrivals::Closed { .. });
        self.running.spawn(async move {
            let result = call.await.map(T::into).map_err(E::into);
            let ended = Instant::now();
            if closed && (result.as_ref()).is_err_and(|x| x.status == Failure::CONNECTION) {
                sleep(RECONNECT_PAUSE).await;
            }
            Outcome {
                model,
                due,
                ended,
                result,
            }
        });
    }

    fn record(&mut self, outcome: Outcome) {
        let Outcome {
            due, ended, result, ..
        } = outcome;
        let measured = self.counted..self.end;
        let delivered = result.is_ok() && measured.contains(&ended);
        let tokens = result.iter().flat_map(|answer| &answer.tokens);
        let tokens = tokens.filter(|came| measured.contains(came)).count();

        // A closed loop's client that is stuck since the warm-up sends nothing else to count.
        let counts = match self.arrivals {
            Arrivals::Closed { .. } => ended >= self.counted,
            Arrivals::Open { .. } => due >= self.counted,
        };

        let Measurement {
            total,
            by_model,
            timeline,
            ..
        } = &mut self.measurement;
        for report in [total, &mut by_model[outcome.model]] {
            report.delivered += u64::from(delivered);
            report.delivered_tokens += tokens as u64;
            if counts {
                report.record(due, ended, &result);
            }
        }

        if counts {
            let second = due.duration_since(self.counted).as_secs() as usize;
            timeline.resize(timeline.len().max(second + 1), Second::default());
            timeline[second].answered += u64::from(result.is_ok());
            timeline[second].failed += u64::from(result.is_err());
        }
    }

    fn set_duration(&mut self) {
        let duration = Instant::now().min(self.end).duration_since(self.counted);
        let reports = self.measurement.by_model.iter_mut();
        for report in reports.chain([&mut self.measurement.total]) {
            report.duration = duration;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Measures 10 seconds on the paused clock. `serve` is given the time since the start, and
    /// says how many milliseconds a call takes, if it succeeds.
    async fn simulate(
        arrivals: Arrivals,
        stop: Duration,
        serve: impl Fn(u64, &mut Rng) -> Option<u64>,
    ) -> Measurement {
        let traffic = Traffic {
            arrivals,
            warm_up: Duration::from_millis(1050),
            duration: Duration::from_secs(10),
            seed: 1,
        };
        let start = Instant::now();
        let mut run = Run::new(traffic, 1, |rng: &mut Rng| {
            let millis = serve(start.elapsed().as_millis() as u64, rng);
            (0, async move {
                sleep(Duration::from_millis(millis.unwrap_or(1))).await;
                millis
                    .map(drop)
                    .ok_or_else(|| Failure::new("FULL", "as simulated"))
            })
        });

        let schedule = run.schedule().map(pace_roughly);
        run.drive(schedule, sleep(stop), |_, _| {}, true).await;
        run.measurement
    }

    const NEVER: Duration = Duration::from_secs(3600);

    #[tokio::test(start_paused = true)]
    async fn closed_clients_wait_for_their_answers() {
        let all = simulate(Arrivals::Closed { clients: 4 }, NEVER, |_, _| Some(100)).await;
        assert_eq!((all.total.throughput(), all.total.failed()), (40.0, 0));
        assert_eq!(all.total.latency(0.99).as_millis(), 100);
        let seconds: Vec<_> = all.timeline.iter().map(|second| second.answered).collect();
        assert_eq!((seconds[0], &seconds[1..]), (44, &[40; 9][..]));
    }

    #[tokio::test(start_paused = true)]
    async fn tokens_count_when_they_come_and_their_gaps_leave_out_the_first_wait() {
        let traffic = Traffic {
            arrivals: Arrivals::Closed { clients: 2 },
            warm_up: Duration::from_millis(1005),
            duration: Duration::from_secs(2),
            seed: 1,
        };
        // One answer outlasts the whole run: a token after half a second, and then one each 10 ms.
        let generate = || async {
            let mut tokens = Vec::new();
            for millis in [500].into_iter().chain([10; 400]) {
                sleep(Duration::from_millis(millis)).await;
                tokens.push(Instant::now());
            }
            Ok::<_, Failure>(Answer { tokens })
        };
        let all = traffic.measure(1, |_| (0, generate()), sleep(NEVER), |_, _| {});
        let report = all.await.total;
        assert_eq!((report.answered(), report.throughput()), (2, 0.0));
        assert_eq!(report.token_throughput(), 200.0);
        assert_eq!(report.first_token.mean().as_millis(), 500);
        assert_eq!(report.between_tokens.quantile(1.0).as_millis(), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn open_arrivals_keep_their_rate_and_count_failures_apart() {
        let serve = |_, rng: &mut Rng| (rng.f64() >= 0.25).then_some(100);
        let report = simulate(Arrivals::Open { rate: 400.0 }, NEVER, serve)
            .await
            .total;
        assert!((285.0..315.0).contains(&report.throughput()), "{report:?}");
        assert!((900..1100).contains(&report.failures["FULL"].0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_stall_that_outlasts_the_end_shows_in_an_open_loop_but_not_in_a_closed_one() {
        // For the last fifth of the measurement, and a second more, nothing is answered.
        let serve = |now, _: &mut Rng| Some(if now < 9050 { 1 } else { 12_050 - now });
        let open = simulate(Arrivals::Open { rate: 400.0 }, NEVER, serve)
            .await
            .total;
        assert!((3800..4200).contains(&open.answered()));
        assert!((300.0..340.0).contains(&open.throughput()), "{open:?}");
        assert!((1800..2200).contains(&open.latency(0.9).as_millis()));

        let closed = simulate(Arrivals::Closed { clients: 1 }, NEVER, serve)
            .await
            .total;
        assert_eq!(closed.latency(0.999).as_millis(), 1);
        assert_eq!(closed.latency(1.0).as_secs(), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_closed_loop_counts_calls_that_are_stuck_since_its_warm_up() {
        let serve = |now, _: &mut Rng| Some(if now < 500 { 100 } else { 20_000 });
        let all = simulate(Arrivals::Closed { clients: 4 }, NEVER, serve).await;
        assert_eq!((all.total.answered(), all.timeline[0].answered), (4, 4));
        assert_eq!(
            (all.total.latency(0.5).as_secs(), all.total.throughput()),
            (20, 0.0)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_that_is_stopped_counts_its_calls_in_flight_and_its_real_length() {
        let (arrivals, stop) = (Arrivals::Closed { clients: 4 }, Duration::from_millis(3050));
        let report = simulate(arrivals, stop, |_, _| Some(100)).await.total;
        assert_eq!(
            (report.duration().as_millis(), report.answered()),
            (2000, 84)
        );
        assert_eq!(report.throughput(), 40.0);
    }
}
