//! Under any interleaving, no cap is exceeded and nothing leaks.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use proptest::collection::vec;
use proptest::prelude::*;
use pteron_devices::{
    ByteCount, DeviceId, DeviceMemoryManager, DeviceSpec, Lease, MemoryKind, Owner, Usage,
};

const CAPS: [u64; 2] = [1000, 400];

fn manager() -> DeviceMemoryManager {
    let describe = |(index, cap)| {
        let spec: DeviceSpec = format!("sim:{index},memory={cap}").parse().unwrap();
        spec.describe(ByteCount::ZERO)
    };
    DeviceMemoryManager::new(CAPS.iter().enumerate().map(describe).collect())
}

fn roomiest(free: &[ByteCount]) -> usize {
    usize::from(free[1] > free[0])
}

/// An owner, beside the test's own idea of what it has.
struct Client {
    owner: Option<Owner>,
    device: usize,
    reserved: u64,
    leases: Vec<Lease>,
}

impl Client {
    fn leased(&self) -> u64 {
        self.leases.iter().map(|lease| lease.bytes().get()).sum()
    }
}

fn used(clients: &[Client], device: usize) -> u64 {
    let here = clients.iter().filter(|client| client.device == device);
    here.map(|client| client.leased().max(client.reserved))
        .sum()
}

fn act(
    manager: &DeviceMemoryManager,
    clients: &mut Vec<Client>,
    (action, pick, size): (u8, usize, u64),
) {
    let bytes = ByteCount::new(size);
    if action == 0 || clients.is_empty() {
        let mut device = 0;
        let owner = manager.select_and_reserve("client", |free| {
            device = roomiest(free);
            Some((DeviceId(device), bytes))
        });
        assert_eq!(
            owner.is_some(),
            used(clients, device) + size <= CAPS[device]
        );
        if owner.is_some() {
            let (reserved, leases) = (size, Vec::new());
            clients.push(Client {
                owner,
                device,
                reserved,
                leases,
            });
        }
        return;
    }

    let at = pick % clients.len();
    let free = CAPS[clients[at].device] - used(clients, clients[at].device);
    let client = &mut clients[at];
    let room = free + client.reserved.saturating_sub(client.leased());
    match (action, &client.owner, client.leases.last_mut()) {
        (1 | 2, Some(owner), _) => {
            let lease = owner.account().reserve(MemoryKind::ALL[pick % 6], bytes);
            assert_eq!(lease.is_ok(), size <= room);
            client.leases.extend(lease);
        }
        (3, _, Some(lease)) => {
            let fits = size <= room + lease.bytes().get();
            assert_eq!(lease.resize(bytes).is_ok(), fits);
        }
        (4, Some(owner), _) => {
            owner.end_reservation();
            client.reserved = 0;
        }
        (5, ..) => (client.owner, client.reserved) = (None, 0),
        _ => drop(client.leases.pop()),
    }
}

proptest! {
    #[test]
    fn the_books_match_the_leases_after_every_step(steps in vec((0..8u8, 0..60usize, 0..500u64), 0..120)) {
        let (manager, mut clients) = (manager(), Vec::new());
        for step in steps {
            act(&manager, &mut clients, step);
            for (device, cap) in CAPS.into_iter().enumerate() {
                let total = manager.usage(DeviceId(device)).total().get();
                prop_assert!(total <= cap);
                prop_assert_eq!(total, used(&clients, device));
            }
            let orphaned = clients.iter().filter(|client| client.owner.is_none());
            let leaked = manager.leaks().into_iter().map(|leak| leak.usage.total().get());
            prop_assert_eq!(leaked.sum::<u64>(), orphaned.map(Client::leased).sum::<u64>());
        }

        drop(clients);
        prop_assert!(manager.leaks().is_empty());
        prop_assert!(manager.devices().all(|(id, _)| manager.usage(id) == Usage::default()));
    }
}

#[test]
fn threads_that_race_for_memory_get_what_they_reserved_and_never_pass_a_cap() {
    let (manager, held) = (manager(), CAPS.map(|_| AtomicU64::new(0)));
    let race = |seed: u64| {
        for round in 0..200 {
            let (mut device, size) = (0, (seed * 131 + round * 37) % 400);
            let choose = |free: &[ByteCount]| {
                device = roomiest(free);
                Some((DeviceId(device), ByteCount::new(size)))
            };
            let Some(owner) = manager.select_and_reserve("racer", choose) else {
                continue;
            };
            thread::yield_now();
            let _lease = owner
                .account()
                .reserve(MemoryKind::Weights, ByteCount::new(size))
                .unwrap();
            assert!(held[device].fetch_add(size, SeqCst) + size <= CAPS[device]);
            thread::yield_now();
            held[device].fetch_sub(size, SeqCst);
        }
    };
    thread::scope(|scope| (0..8).for_each(|seed| drop(scope.spawn(move || race(seed)))));
    assert_eq!(CAPS, [0, 1].map(|id| manager.free(DeviceId(id)).get()));
}
