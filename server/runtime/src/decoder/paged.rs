//! A conversation whose cache grows a block of pages at a time.

use std::sync::Arc;

use pteron_devices::{ByteCount, Lease, MemoryKind};
use pteron_graph::{PAGE_TOKENS, Result};

use super::check_room;
use crate::model::CompiledModel;
use crate::{Backend, Conversation, allocated, exhausted};

pub(crate) struct Paged<B: Backend> {
    pub(crate) model: Arc<CompiledModel<B>>,
    pub(crate) length: usize,
    /// Each has [`Backend::BLOCK_PAGES`].
    pub(crate) blocks: Vec<B::Memory>,
    /// There is none before the first block.
    lease: Option<Lease>,
}

impl<B: Backend> CompiledModel<B> {
    pub(crate) fn page_size(&self) -> usize {
        let floats = self.text().cached.as_ref().map_or(0, |&floats| floats);
        PAGE_TOKENS * floats * size_of::<f32>()
    }

    /// What the blocks for this many tokens take.
    pub(super) fn paged_size(&self, tokens: usize) -> ByteCount {
        let block = self.backend.block_size(self.page_size());
        Paged::<B>::blocks_for(tokens).saturating_mul(block).into()
    }
}

impl<B: Backend> Paged<B> {
    const BLOCK_TOKENS: usize = B::BLOCK_PAGES * PAGE_TOKENS;

    pub(super) fn new(model: Arc<CompiledModel<B>>) -> Self {
        Self {
            model,
            length: 0,
            blocks: Vec::new(),
            lease: None,
        }
    }

    fn blocks_for(tokens: usize) -> usize {
        tokens.div_ceil(Self::BLOCK_TOKENS)
    }
}

impl<B: Backend> Conversation for Paged<B> {
    fn length(&self) -> usize {
        self.length
    }

    fn reserve(&mut self, tokens: usize) -> Result<()> {
        check_room(&self.model, tokens)?;
        let (model, missing) = (&self.model, self.blocks.len()..Self::blocks_for(tokens));
        if missing.is_empty() {
            return Ok(());
        }

        let held = self.size();
        let lease = match &mut self.lease {
            Some(lease) => lease,
            none => {
                none.insert((model.account.reserve(MemoryKind::State, held)).map_err(exhausted)?)
            }
        };
        lease.resize(model.paged_size(tokens)).map_err(exhausted)?;
        let blocks = missing.map(|_| model.backend.allocate_block(model.page_size()));
        match allocated(lease, blocks.collect::<Result<Vec<_>>>()) {
            Ok(blocks) => self.blocks.extend(blocks),
            Err(error) => return lease.resize(held).map_err(exhausted).and(Err(error)),
        }
        Ok(())
    }

    fn truncate(&mut self, tokens: usize) {
        self.length = self.length.min(tokens);
        self.blocks.truncate(Self::blocks_for(self.length));
        let held = self.size();
        if let Some(lease) = &mut self.lease {
            lease.resize(held).expect("shrinking never fails");
        }
    }

    fn size(&self) -> ByteCount {
        self.model
            .paged_size(self.blocks.len() * Self::BLOCK_TOKENS)
    }
}
