use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::Bytes;
use pteron_devices::{Account, ByteCount};
use pteron_graph::{Program, Result};
use pteron_tensor::Tensor;

use crate::lane::BackendLane;
use crate::model::{CompiledModel, SharedModel};
use crate::transfers::Meter;
use crate::{Backend, Device, Hardware, Lane, LoadOptions, Model, Transfers};

/// Makes a [`Device`] of a [`Backend`].
pub struct Executor<B>(Arc<Metered<B>>, Option<OpenPortable<B>>);

type OpenPortable<B> = fn(Arc<Metered<B>>, Account) -> Result<Box<dyn Lane + Send>>;

impl<B: Backend> Executor<B> {
    pub fn new(backend: B) -> Self {
        let metered = Metered {
            backend,
            to_device: Meter::default(),
            to_host: Meter::default(),
        };
        Self(Arc::new(metered), None)
    }

    /// For a backend that computes on the thread that calls it.
    pub fn with_portable_lanes(self) -> Self
    where
        B::Stream: Send,
    {
        let open: OpenPortable<B> =
            |backend, account| Ok(Box::new(BackendLane::open(backend, account)?));
        Self(self.0, Some(open))
    }
}

impl<B: Backend> Device for Executor<B> {
    fn hardware(&self) -> Hardware {
        self.0.hardware()
    }

    fn estimate(&self, program: &dyn Program) -> ByteCount {
        program.size_in_bytes().into()
    }

    fn load(
        &self,
        program: Arc<dyn Program>,
        account: Account,
        options: &LoadOptions,
    ) -> Result<Arc<dyn Model>> {
        let model = CompiledModel::load(self.0.clone(), program, account, options);
        self.0.release_freed_memory();
        Ok(Arc::new(SharedModel(Arc::new(model?))))
    }

    fn lane_count(&self) -> usize {
        self.0.lane_count()
    }

    fn shared_threads(&self) -> Option<usize> {
        self.0.shared_threads()
    }

    fn open_lane(&self, account: Account) -> Result<Box<dyn Lane>> {
        Ok(Box::new(BackendLane::open(self.0.clone(), account)?))
    }

    fn open_portable_lane(&self, account: Account) -> Result<Option<Box<dyn Lane + Send>>> {
        self.1.map(|open| open(self.0.clone(), account)).transpose()
    }

    fn transfers(&self) -> Transfers {
        Transfers {
            to_device: self.0.to_device.read(),
            to_host: self.0.to_host.read(),
        }
    }
}

/// A backend, with its copies to and from the host counted.
pub(crate) struct Metered<B> {
    backend: B,
    to_device: Meter,
    to_host: Meter,
}

impl<B: Backend> Metered<B> {
    pub(crate) fn send(
        &self,
        stream: &mut B::Stream,
        inputs: &[Tensor],
        memory: &mut B::Memory,
    ) -> Result<B::Inputs> {
        (inputs.iter()).for_each(|input| self.to_device.add(input.bytes().len()));
        self.backend.copy_in(stream, inputs, memory)
    }

    pub(crate) fn receive(
        &self,
        stream: &mut B::Stream,
        memory: &B::Memory,
        bytes: Range<usize>,
    ) -> Result<Bytes> {
        self.to_host.add(bytes.len());
        self.backend.copy_out(stream, memory, bytes)
    }

    pub(crate) fn upload(&self, memory: &mut B::Memory, offset: usize, bytes: &[u8]) -> Result<()> {
        self.to_device.add(bytes.len());
        self.backend.write(memory, offset, bytes)
    }

    pub(crate) fn download(&self, memory: &B::Memory, bytes: Range<usize>) -> Result<Bytes> {
        self.to_host.add(bytes.len());
        self.backend.read(memory, bytes)
    }
}

impl<B> Deref for Metered<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.backend
    }
}
