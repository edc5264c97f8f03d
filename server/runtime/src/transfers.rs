//! Counts the copies between the host and one device.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Inputs, outputs and session state since the device was opened. Weights are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transfers {
    pub to_device: TransferCount,
    pub to_host: TransferCount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TransferCount {
    pub count: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Meter {
    count: AtomicU64,
    bytes: AtomicU64,
}

impl Meter {
    pub(crate) fn add(&self, bytes: usize) {
        self.count.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn read(&self) -> TransferCount {
        TransferCount {
            count: self.count.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
        }
    }
}
