use std::sync::Arc;

use pteron_graph::{Error, ErrorKind, Result};

use crate::Device;

/// What a backend is told when one of its devices is opened.
#[derive(Clone, Copy, Debug)]
pub struct DeviceOptions {
    /// Host threads for compute.
    pub threads: usize,
}

/// A backend's entry in the [`Registry`].
#[derive(Clone, Copy)]
pub struct BackendEntry {
    /// The name that `--device` uses, such as `cpu`.
    pub name: &'static str,
    /// What the backend found on this machine, such as its instruction set.
    pub describe: fn() -> String,
    pub open: fn(DeviceOptions) -> Result<Arc<dyn Device>>,
}

/// The backends that were built into this binary.
#[derive(Clone)]
pub struct Registry(Vec<BackendEntry>);

impl Registry {
    pub fn new(backends: impl IntoIterator<Item = BackendEntry>) -> Self {
        Self(backends.into_iter().collect())
    }

    pub fn backends(&self) -> &[BackendEntry] {
        &self.0
    }

    pub fn open(&self, backend: &str, options: DeviceOptions) -> Result<Arc<dyn Device>> {
        let Some(entry) = self.0.iter().find(|entry| entry.name == backend) else {
            let names: Vec<_> = self.0.iter().map(|entry| entry.name).collect();
            let message = format!(
                "this build has no {backend:?} backend; it has: {}",
                names.join(", ")
            );
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        (entry.open)(options)
    }
}
