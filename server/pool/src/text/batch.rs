//! Keeps one replica's steps on its device's lanes for as long as any row can go on.

use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pteron_devices::{Account, ByteCount};
use pteron_runtime::Lane;
use tokio::time::{Instant, sleep_until};

use super::row::Row;
use super::steps::{Relief, Setting, Steps};
use crate::lanes::Chore;
use crate::loader::Loader;
use crate::lock;
use crate::policy::Effort;
use crate::replica::Replica;
use crate::room::Means;

/// The least time between two tries at making room.
const RECHECK: Duration = Duration::from_millis(10);

pub(super) struct Batch {
    shared: Arc<Shared>,
}

struct Shared {
    inbox: Mutex<Inbox>,
    max_rows: usize,
    running: AtomicUsize,
}

/// What has happened since the last step.
struct Inbox {
    arrivals: Vec<Row>,
    relief: Option<Relief>,
    /// The rows, while none can go on. Otherwise a lane has them, or will.
    resting: Option<Steps>,
    is_making_room: bool,
    next_try: Instant,
}

impl Batch {
    pub(super) fn new(max_rows: usize) -> Self {
        let inbox = Inbox {
            arrivals: Vec::new(),
            relief: None,
            resting: Some(Steps::default()),
            is_making_room: false,
            next_try: Instant::now(),
        };
        let shared = Arc::new(Shared {
            inbox: Mutex::new(inbox),
            max_rows,
            running: AtomicUsize::new(0),
        });
        Self { shared }
    }

    pub(super) fn running(&self) -> usize {
        self.shared.running.load(Relaxed)
    }

    pub(super) fn add(&self, row: Row, replica: &Arc<Replica>, loader: &Arc<Loader>) {
        let driver = Driver {
            shared: self.shared.clone(),
            replica: replica.clone(),
            loader: loader.clone(),
        };
        driver.tell(|inbox| inbox.arrivals.push(row));
    }
}

#[derive(Clone)]
struct Driver {
    shared: Arc<Shared>,
    replica: Arc<Replica>,
    loader: Arc<Loader>,
}

impl Driver {
    /// Leaves news for the next step, and sees to it that there is one.
    fn tell(self, news: impl FnOnce(&mut Inbox)) {
        let resting = {
            let mut inbox = lock(&self.shared.inbox);
            news(&mut inbox);
            inbox.resting.take()
        };
        if let Some(steps) = resting {
            let (device, version) = (self.replica.device.clone(), self.replica.version_id);
            device
                .lanes
                .submit(version, Box::new(Stepping(steps, self)));
        }
    }

    /// Has idle sessions and unused models make way, while the rows that can do so go on.
    fn ask_for_room(&self, need: ByteCount) {
        let mut inbox = lock(&self.shared.inbox);
        if inbox.relief.is_some() || mem::replace(&mut inbox.is_making_room, true) {
            return;
        }
        let (driver, start) = (self.clone(), inbox.next_try);
        drop(inbox);

        tokio::spawn(async move {
            sleep_until(start).await;
            let (device, means) = (&driver.replica.device, Means::up_to(Effort::Unused));
            let is_made = device.lanes.keep_to_one().await
                || (driver.loader.room.clear(device.id, need, means).await).is_ok();
            driver.tell(|inbox| {
                inbox.relief = Some(Relief { is_made });
                inbox.is_making_room = false;
                inbox.next_try = Instant::now() + RECHECK;
            });
        });
    }
}

struct Stepping(Steps, Driver);

impl Chore for Stepping {
    fn step(&mut self, lane: &mut dyn Lane, account: &Account) -> bool {
        let Self(steps, driver) = self;
        let shared = &*driver.shared;
        let (arrivals, relief) = {
            let mut inbox = lock(&shared.inbox);
            (mem::take(&mut inbox.arrivals), inbox.relief.take())
        };

        let setting = Setting {
            replica: &driver.replica,
            room: &driver.loader.room,
            max_rows: shared.max_rows,
            running: &shared.running,
            relief,
        };
        let progress = steps.step(arrivals, &setting, lane, account);
        if let Some(need) = progress.need {
            driver.ask_for_room(need);
        }

        let mut inbox = lock(&shared.inbox);
        let has_more = progress.can_go_on || !inbox.arrivals.is_empty() || inbox.relief.is_some();
        if !has_more {
            inbox.resting = Some(mem::take(steps));
        }
        has_more
    }
}
