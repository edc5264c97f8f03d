use std::sync::Arc;

use pteron_devices::Account;
use pteron_graph::{Program, Result};

use crate::lane::BackendLane;
use crate::model::{CompiledModel, SharedModel};
use crate::{Backend, Device, Lane, Model};

/// Makes a [`Device`] of a [`Backend`].
pub struct Executor<B>(Arc<B>);

impl<B: Backend> Executor<B> {
    pub fn new(backend: B) -> Self {
        Self(Arc::new(backend))
    }
}

impl<B: Backend> Device for Executor<B> {
    fn load(&self, program: Arc<dyn Program>, account: Account) -> Result<Arc<dyn Model>> {
        let model = CompiledModel::load(self.0.clone(), program, account);
        self.0.release_freed_memory();
        Ok(Arc::new(SharedModel(Arc::new(model?))))
    }

    fn lane_count(&self) -> usize {
        self.0.lane_count()
    }

    fn open_lane(&self, account: Account) -> Result<Box<dyn Lane>> {
        Ok(Box::new(BackendLane::open(self.0.clone(), account)?))
    }
}
