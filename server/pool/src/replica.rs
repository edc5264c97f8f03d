//! An open device, and the copy of a model that lives on it.

use std::sync::Arc;

use pteron_devices::{Account, ByteCount, DeviceId, DeviceMemoryManager, MemoryKind};
use pteron_runtime::{Call, Device, Model, Prepared};
use pteron_tensor::EValue;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::lanes::{Lanes, ModelId, Work, contain};
use crate::{Description, Engine, Reason, Result, Source};

pub(crate) struct OpenDevice {
    pub(crate) id: DeviceId,
    pub(crate) manager: DeviceMemoryManager,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) lanes: Lanes,
    /// Models load one at a time, lest two that would each fit crowd one another out.
    pub(crate) loading: Mutex<()>,
}

impl OpenDevice {
    pub(crate) fn name(&self) -> &str {
        &self.manager.descriptor(self.id).name
    }

    /// The memory that is free, or that [`Self::make_room`] would free.
    pub(crate) fn available(&self) -> ByteCount {
        let usage = self.manager.usage(self.id);
        let kept = usage.total().saturating_sub(usage.of(MemoryKind::Arena));
        self.manager.descriptor(self.id).limit.saturating_sub(kept)
    }

    /// Frees the memory that can be had again later, and says whether there was any.
    pub(crate) async fn make_room(&self) -> bool {
        let arenas = self.manager.usage(self.id).of(MemoryKind::Arena);
        if arenas > ByteCount::ZERO {
            self.lanes.shrink().await;
        }
        arenas > ByteCount::ZERO
    }

    fn account(&self) -> Account {
        self.manager.account(self.id)
    }
}

/// A model that is compiled for one device. A request's handle keeps it alive.
pub(crate) struct Replica {
    pub(crate) description: Arc<Description>,
    pub(crate) model: Arc<dyn Model>,
    /// Held while a plan compiles, so that requests that need the same plan share it.
    compiling: Arc<Mutex<()>>,
}

impl Replica {
    pub(crate) async fn load(
        source: &Source,
        engine: &Arc<Engine>,
        on: &OpenDevice,
    ) -> Result<Self> {
        let (source, engine) = (source.clone(), engine.clone());
        let (device, account) = (on.device.clone(), on.account());

        let load = move || {
            let (program, description) = source.read(&engine, &account)?;
            (engine.release_freed_memory)();
            Ok(Self {
                description: Arc::new(description),
                model: device.load(program, account, &Default::default())?,
                compiling: Arc::default(),
            })
        };
        spawn_blocking(load).await?
    }

    /// Runs each method once, so that the first real call is as quick as the rest.
    pub(crate) async fn warm_up(&self, id: ModelId, on: &OpenDevice) -> Result<()> {
        for method in 0..self.description.methods.len() {
            let model = self.model.clone();
            let Some(inputs) = spawn_blocking(move || model.warm_up_inputs(method)).await? else {
                continue;
            };

            let run = async {
                let work = Work {
                    model: id,
                    call: self.prepare(method, &inputs).await?,
                    deadline: None,
                    place: None,
                    turn: None,
                };
                on.lanes.run(work).await.0
            };
            // Zeros need not be inputs that the method accepts.
            if let Err(error) = run.await
                && error.reason != Reason::InvalidInput
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Checks the inputs and finds their plan, which is compiled off this thread if need be.
    pub(crate) async fn prepare(&self, method: usize, inputs: &[EValue]) -> Result<Call> {
        if let Prepared::Ready(call) = contain(|| Ok(self.model.prepare(method, inputs)?))? {
            return Ok(call);
        }

        let turn = self.compiling.clone().lock_owned().await;
        let (model, inputs) = (self.model.clone(), inputs.to_vec());
        let compile = move || {
            let _turn = turn;
            match model.prepare(method, &inputs)? {
                Prepared::Ready(call) => Ok(call),
                Prepared::NeedsPlan => model.specialize(method, &inputs),
            }
        };
        Ok(spawn_blocking(compile).await??)
    }
}
