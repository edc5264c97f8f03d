//! Who is in each step, and who gives way when memory is short.
//!
//! Rows stand in one line: those that have begun, oldest first, and then the others by priority and
//! arrival. A row may take the cache of any that stands behind it, so the first always goes on.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pteron_devices::{Account, ByteCount, MemoryKind};
use pteron_runtime::{Decoder, Lane, Turn};
use tokio::time::Instant;

use super::budget::Budget;
use super::row::{Cache, Row};
use crate::error::contain;
use crate::replica::Replica;
use crate::room::Room;
use crate::{Error, Reason, Result, Statistics, lock};

/// How a try at making room ended.
#[derive(Clone, Copy)]
pub(super) struct Relief {
    pub(super) is_made: bool,
}

pub(super) struct Setting<'a> {
    pub(super) replica: &'a Replica,
    pub(super) room: &'a Room,
    pub(super) max_rows: usize,
    pub(super) running: &'a AtomicUsize,
    /// If there has just been a try. Only after one does a row lose its cache, or give up.
    pub(super) relief: Option<Relief>,
}

impl Setting<'_> {
    fn count(&self, count: impl FnOnce(&mut Statistics)) {
        if let Some(version) = self.replica.version.upgrade() {
            count(&mut lock(&version.statistics));
        }
    }
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) can_go_on: bool,
    /// The memory that should be freed.
    pub(super) need: Option<ByteCount>,
}

#[derive(Default)]
pub(super) struct Steps {
    rows: Vec<Row>,
    /// The most tokens in a step, since a larger one found no room for its activations.
    narrowed: Option<usize>,
}

impl Steps {
    pub(super) fn step(
        &mut self,
        arrivals: Vec<Row>,
        setting: &Setting<'_>,
        lane: &mut dyn Lane,
        account: &Account,
    ) -> Progress {
        if !arrivals.is_empty() {
            self.rows.extend(arrivals);
            (self.rows).sort_by_key(|row| (!row.has_begun).then_some(row.goal.priority));
        }
        self.dismiss(setting);

        let progress = contain(|| {
            setting.replica.device.check()?;
            let (shares, need) = self.share_out(setting, setting.replica.text()?.1);
            let mut progress = self.run(&shares, setting, lane, account);
            progress.need = progress.need.or(need);
            Ok(progress)
        });
        let mut progress = progress.unwrap_or_else(|error| {
            self.rows.iter_mut().for_each(|row| row.fail(error.clone()));
            Progress::default()
        });

        progress.can_go_on |= self.dismiss(setting);
        progress.can_go_on &= !self.rows.is_empty();
        progress
    }

    /// Ends the rows that are over or no longer wanted, and says whether there were any.
    fn dismiss(&mut self, setting: &Setting<'_>) -> bool {
        let now = Instant::now();
        let is_over = |row: &mut Row| {
            if row.goal.deadline.is_some_and(|end| now >= end) {
                row.fail(Error::timed_out());
            }
            row.last_event.is_some() || row.events.is_closed()
        };
        let over: Vec<_> = self.rows.extract_if(.., is_over).collect();
        let running = self.rows.partition_point(|row| row.has_begun);
        setting.running.store(running, Relaxed);

        self.narrowed.take_if(|_| !over.is_empty());
        over.into_iter().map(Row::end).count() > 0
    }

    /// How many tokens each of the first rows reads in this step, now that it has room for them,
    /// and the memory that the first one without room needs.
    fn share_out(
        &mut self,
        setting: &Setting<'_>,
        decoder: &dyn Decoder,
    ) -> (Vec<usize>, Option<ByteCount>) {
        let mut budget = Budget::new(&mut self.rows, self.narrowed, setting.replica);
        let mut shares = vec![0; self.rows.len().min(setting.max_rows)];
        let mut shortage: Option<Error> = None;
        for (at, share) in shares.iter_mut().enumerate() {
            let row = &mut self.rows[at];
            let most = budget.most_for(row).min(decoder.limits().chunk);
            // Nobody takes the room that another is waiting for.
            let gives_way = !row.has_begun || row.seat.cache().read.size() == ByteCount::ZERO;
            let reserved = match &shortage {
                Some(error) if gives_way => Err(error.clone()),
                _ if most == 0 && row.has_begun => continue,
                _ if most == 0 => break,
                _ => self.reserve(at, setting, decoder),
            };

            let row = &mut self.rows[at];
            match reserved {
                Ok(()) => {
                    *share = row.seat.cache().unread().min(most);
                    budget.spend(row, *share);
                    row.begin();
                }
                Err(error) if error.shortage().is_some() => {
                    self.wait_for_memory(at, &error, setting);
                    shortage.get_or_insert(error);
                }
                Err(error) => row.fail(error),
            }
        }

        // The arenas would be given back for it, only for the next step to need them.
        let arenas = || {
            let usage = (setting.room.devices.ledger).usage(setting.replica.device.id);
            usage.of(MemoryKind::Arena)
        };
        let runs = shares.iter().any(|&share| share > 0);
        let need = shortage.and_then(|error| error.shortage());
        (
            shares,
            need.map(|need| if runs { need + arenas() } else { need }),
        )
    }

    /// Leases room for all of a row's tokens, so that a prompt that has begun can be read to its end.
    fn reserve(&mut self, at: usize, setting: &Setting<'_>, decoder: &dyn Decoder) -> Result<()> {
        let replica = setting.replica;
        loop {
            let Cache { read, tokens } = self.rows[at].seat.cache();
            let Err(error) = read.reserve(tokens.len()).map_err(Error::from) else {
                return Ok(());
            };
            replica.device.note(&error);
            if error.reason != Reason::DeviceLimit {
                return Err(error);
            }

            let (count, size) = (tokens.len(), decoder.cache_size(tokens.len()));
            let need = size.saturating_sub(read.size());
            let message = format!("there is no memory for a context of {count} tokens: {error}");
            let error = Error::new(Reason::DeviceLimit, message);
            let weights = replica.owner.account().usage().of(MemoryKind::Weights);
            if size + weights > replica.device.descriptor.limit {
                return Err(error);
            }
            if !self.preempt(at, setting) {
                return Err(error.short_of(Some(need)));
            }
        }
    }

    /// Drops the last cache behind a row, if nothing else will make way. It is read again later.
    fn preempt(&mut self, at: usize, setting: &Setting<'_>) -> bool {
        let caches = self.rows[at + 1..]
            .iter_mut()
            .map(|row| &mut row.seat.cache().read);
        let last = caches.rev().find(|read| read.size() > ByteCount::ZERO);
        let Some(read) = last.filter(|_| setting.relief.is_some()) else {
            return false;
        };
        read.truncate(0);
        setting.count(|statistics| statistics.preemptions += 1);
        true
    }

    /// A row that has begun waits for as long as those before it run, since they will make room.
    fn wait_for_memory(&mut self, at: usize, error: &Error, setting: &Setting<'_>) {
        let row = &mut self.rows[at];
        if row.has_begun && at > 0 {
            return;
        }
        let waited = row.short_since.get_or_insert_with(Instant::now).elapsed();
        if setting.relief.is_some() && waited >= setting.room.memory_wait {
            row.fail(error.clone());
        }
    }

    fn run(
        &mut self,
        shares: &[usize],
        setting: &Setting<'_>,
        lane: &mut dyn Lane,
        account: &Account,
    ) -> Progress {
        let Some(first) = shares.iter().position(|&share| share > 0) else {
            return Progress::default();
        };
        let (arena, started) = (account.watch(), Instant::now());
        let drawn = contain(|| launch(members(&mut self.rows, shares), lane));
        let mut progress = Progress {
            can_go_on: true,
            need: None,
        };

        match drawn.map_err(|error| error.short_of(arena.shortage())) {
            Ok(drawn) => {
                if setting.relief.is_some_and(|relief| relief.is_made) {
                    self.narrowed = None;
                }
                let now = Instant::now();
                setting.count(|it| {
                    it.batches
                        .entry(drawn.len())
                        .or_default()
                        .add(now - started)
                });
                let rows = members(&mut self.rows, shares).zip(drawn);
                rows.for_each(|((row, _), token)| row.advance(token, now));
            }
            Err(error) if error.shortage().is_some() => {
                let tokens: usize = shares.iter().sum();
                self.narrowed = Some(tokens.div_ceil(2));
                progress.need = error.shortage();
                if tokens == 1 && !self.preempt(first, setting) {
                    self.wait_for_memory(first, &error, setting);
                    progress.can_go_on = false;
                }
            }
            // One row may be at fault, as when its logits are not numbers.
            Err(error)
                if !matches!(
                    error.reason,
                    Reason::DeviceLost | Reason::DeadlineExceeded | Reason::Internal
                ) && shares[first + 1..].iter().any(|&share| share > 0) =>
            {
                for (at, &share) in shares.iter().enumerate() {
                    let mut alone = vec![0; at];
                    alone.push(share);
                    self.run(&alone, setting, lane, account);
                }
            }
            Err(error) => {
                setting.replica.device.note(&error);
                for (row, _) in members(&mut self.rows, shares) {
                    if error.reason == Reason::Internal {
                        row.seat.cache().read.truncate(0);
                    }
                    row.fail(error.clone());
                }
            }
        }
        progress
    }
}

fn members<'a>(
    rows: &'a mut [Row],
    shares: &'a [usize],
) -> impl Iterator<Item = (&'a mut Row, usize)> {
    let all = rows.iter_mut().zip(shares.iter().copied());
    all.filter(|&(_, share)| share > 0)
}

fn launch<'a>(
    members: impl Iterator<Item = (&'a mut Row, usize)>,
    lane: &mut dyn Lane,
) -> Result<Vec<Option<u32>>> {
    let (mut turns, mut readers) = (Vec::new(), Vec::new());
    for (row, share) in members {
        let Cache { read, tokens } = row.seat.cache();
        let unread = &tokens[read.length()..];
        turns.push(Turn {
            conversation: &mut **read,
            tokens: &unread[..share],
            sampling: row.goal.sampling.filter(|_| share == unread.len()),
        });
        readers.push(&row.events);
    }
    let cancelled = || readers.iter().all(|reader| reader.is_closed());
    Ok(lane.step(&mut turns, &cancelled)?)
}
