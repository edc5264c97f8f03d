use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{ByteCount, DeviceDescriptor, DeviceSpec, MemoryCap};

/// What leased memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryKind {
    Weights,
    /// A lane's activations.
    Arena,
    /// A session's mutable buffers.
    State,
    Cache,
    /// Held only while a model is read and compiled.
    Loading,
    /// Results on their way to the caller.
    Outputs,
}

impl MemoryKind {
    pub const ALL: [Self; 6] = [
        Self::Weights,
        Self::Arena,
        Self::State,
        Self::Cache,
        Self::Loading,
        Self::Outputs,
    ];

    /// The `kind` label of the metrics.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::Arena => "arena",
            Self::State => "state",
            Self::Cache => "cache",
            Self::Loading => "loading",
            Self::Outputs => "outputs",
        }
    }
}

/// The memory that is leased on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage([ByteCount; MemoryKind::ALL.len()]);

impl Usage {
    pub fn of(&self, kind: MemoryKind) -> ByteCount {
        self.0[kind as usize]
    }

    pub fn total(&self) -> ByteCount {
        self.0.into_iter().sum()
    }
}

/// A reservation that would have passed a device's cap.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{device} is out of memory: {needed} more is needed ({}), but {free} of {limit} is free; \
     raise the cap with --device {device},memory=SIZE",
    kind.name()
)]
pub struct Exhausted {
    pub device: String,
    pub kind: MemoryKind,
    pub needed: ByteCount,
    pub free: ByteCount,
    pub limit: ByteCount,
}

/// A device's position in its [`DeviceMemoryManager`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId(usize);

/// The ledger of every device. Clones share it.
#[derive(Clone, Debug)]
pub struct DeviceMemoryManager(Arc<Ledger>);

#[derive(Debug)]
struct Ledger {
    devices: Vec<DeviceDescriptor>,
    /// One lock for all devices, so that a view across them is consistent.
    usage: Mutex<Vec<Usage>>,
}

impl DeviceMemoryManager {
    pub fn new(devices: Vec<DeviceDescriptor>) -> Self {
        let usage = Mutex::new(vec![Usage::default(); devices.len()]);
        Self(Arc::new(Ledger { devices, usage }))
    }

    /// The devices, in the order that [`Self::new`] was given them.
    pub fn devices(&self) -> impl Iterator<Item = (DeviceId, &DeviceDescriptor)> {
        (0..).map(DeviceId).zip(&self.0.devices)
    }

    pub fn descriptor(&self, device: DeviceId) -> &DeviceDescriptor {
        &self.0.devices[device.0]
    }

    pub fn usage(&self, device: DeviceId) -> Usage {
        self.lock()[device.0]
    }

    pub fn free(&self, device: DeviceId) -> ByteCount {
        let used = self.usage(device).total();
        self.descriptor(device).limit.saturating_sub(used)
    }

    /// Opens an account for a new owner, such as a model or a lane.
    pub fn account(&self, device: DeviceId) -> Account {
        Account(Arc::new(Owner {
            manager: self.clone(),
            device,
            used: AtomicU64::new(0),
        }))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Usage>> {
        self.0.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One owner's handle on one device. Clones are the same owner.
#[derive(Clone, Debug)]
pub struct Account(Arc<Owner>);

#[derive(Debug)]
struct Owner {
    manager: DeviceMemoryManager,
    device: DeviceId,
    used: AtomicU64,
}

impl Account {
    /// The only account of a new ledger that has one CPU device.
    pub fn standalone(cap: ByteCount) -> Self {
        let spec = DeviceSpec {
            memory: Some(MemoryCap::Bytes(cap)),
            ..DeviceSpec::cpu()
        };
        DeviceMemoryManager::new(vec![spec.describe(cap)]).account(DeviceId(0))
    }

    pub fn reserve(&self, kind: MemoryKind, bytes: ByteCount) -> Result<Lease, Exhausted> {
        let mut lease = Lease {
            account: self.clone(),
            kind,
            bytes: ByteCount::ZERO,
        };
        lease.resize(bytes)?;
        Ok(lease)
    }

    /// What this owner's leases hold.
    pub fn used(&self) -> ByteCount {
        ByteCount::new(self.0.used.load(Ordering::Relaxed))
    }

    fn take(&self, kind: MemoryKind, needed: ByteCount) -> Result<(), Exhausted> {
        let device = self.0.manager.descriptor(self.0.device);
        let usage = &mut self.0.manager.lock()[self.0.device.0];

        let free = device.limit.saturating_sub(usage.total());
        if needed > free {
            return Err(Exhausted {
                device: device.name.clone(),
                kind,
                needed,
                free,
                limit: device.limit,
            });
        }

        usage.0[kind as usize] += needed;
        self.0.used.fetch_add(needed.get(), Ordering::Relaxed);
        Ok(())
    }

    fn give_back(&self, kind: MemoryKind, bytes: ByteCount) {
        let usage = &mut self.0.manager.lock()[self.0.device.0];
        usage.0[kind as usize] = usage.of(kind).saturating_sub(bytes);
        self.0.used.fetch_sub(bytes.get(), Ordering::Relaxed);
    }
}

/// The right to hold some memory on a device, until it is dropped.
#[must_use = "the memory is given back when the lease is dropped"]
pub struct Lease {
    account: Account,
    kind: MemoryKind,
    bytes: ByteCount,
}

impl Lease {
    pub fn bytes(&self) -> ByteCount {
        self.bytes
    }

    /// Grows or shrinks the lease. Shrinking never fails, and a failure changes nothing.
    pub fn resize(&mut self, bytes: ByteCount) -> Result<(), Exhausted> {
        let (account, held) = (&self.account, self.bytes);
        if bytes > held {
            account.take(self.kind, bytes.saturating_sub(held))?;
        } else {
            account.give_back(self.kind, held.saturating_sub(bytes));
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.account.give_back(self.kind, self.bytes);
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({} of {})", self.bytes, self.kind.name())
    }
}

#[cfg(test)]
mod tests {
    use super::MemoryKind::{Arena, Weights};
    use super::*;

    const MIB: u64 = 1 << 20;

    fn mib(count: u64) -> ByteCount {
        ByteCount::new(count * MIB)
    }

    #[test]
    fn owners_share_a_cap_and_are_counted_apart() {
        let specs = ["cpu,memory=10MiB", "sim:0,memory=1MiB"];
        let devices = specs.map(|spec| spec.parse::<DeviceSpec>().unwrap().describe(mib(0)));
        let manager = DeviceMemoryManager::new(devices.into());
        let (cpu, sim) = (DeviceId(0), DeviceId(1));
        let (model, lane) = (manager.account(cpu), manager.account(cpu));

        let weights = model.reserve(Weights, mib(6)).unwrap();
        let _arena = lane.reserve(Arena, mib(4)).unwrap();
        assert!(lane.reserve(Arena, ByteCount::new(1)).is_err());
        assert_eq!((model.used(), lane.used()), (mib(6), mib(4)));
        assert_eq!(manager.usage(cpu).of(Weights), mib(6));
        assert_eq!(manager.free(sim), mib(1));

        drop(weights);
        assert_eq!((model.used(), manager.free(cpu)), (mib(0), mib(6)));
    }

    #[test]
    fn a_refused_resize_keeps_the_lease_and_names_the_setting() {
        let account = Account::standalone(mib(10));
        let mut lease = account.reserve(Arena, mib(8)).unwrap();

        assert_eq!(
            lease.resize(mib(11)).unwrap_err().to_string(),
            "cpu is out of memory: 3.0 MiB more is needed (arena), but 2.0 MiB of 10.0 MiB is \
             free; raise the cap with --device cpu,memory=SIZE"
        );
        assert!(lease.resize(ByteCount::new(u64::MAX)).is_err());
        assert_eq!((lease.bytes(), account.used()), (mib(8), mib(8)));

        lease.resize(mib(1)).unwrap();
        assert_eq!(account.used(), mib(1));
    }
}
