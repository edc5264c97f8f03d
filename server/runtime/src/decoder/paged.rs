//! A conversation whose cache grows a page at a time.

use std::sync::Arc;

use pteron_devices::{ByteCount, Lease, MemoryKind};
use pteron_graph::{PAGE_TOKENS, Result};

use super::check_room;
use crate::model::CompiledModel;
use crate::{Backend, Conversation, allocated, exhausted};

pub(crate) struct Paged<B: Backend> {
    pub(crate) model: Arc<CompiledModel<B>>,
    pub(crate) length: usize,
    pub(crate) pages: Vec<B::Memory>,
    /// For the pages. There is none before the first.
    lease: Option<Lease>,
}

/// The bytes of the pages for this many tokens.
pub(super) fn size<B: Backend>(model: &CompiledModel<B>, tokens: usize) -> usize {
    let floats = model.text().cached.as_ref().map_or(0, |&floats| floats);
    (tokens.div_ceil(PAGE_TOKENS)).saturating_mul(PAGE_TOKENS * floats * size_of::<f32>())
}

impl<B: Backend> Paged<B> {
    pub(super) fn new(model: Arc<CompiledModel<B>>) -> Self {
        Self {
            model,
            length: 0,
            pages: Vec::new(),
            lease: None,
        }
    }
}

impl<B: Backend> Conversation for Paged<B> {
    fn length(&self) -> usize {
        self.length
    }

    fn reserve(&mut self, tokens: usize) -> Result<()> {
        check_room(&self.model, tokens)?;
        let (model, count) = (&self.model, tokens.div_ceil(PAGE_TOKENS));
        if count <= self.pages.len() {
            return Ok(());
        }

        let (held, wanted) = (self.size(), size(model, tokens).into());
        let lease = match &mut self.lease {
            Some(lease) => lease,
            none => {
                none.insert((model.account.reserve(MemoryKind::State, held)).map_err(exhausted)?)
            }
        };
        lease.resize(wanted).map_err(exhausted)?;
        let pages = (self.pages.len()..count).map(|_| model.backend.allocate(size(model, 1)));
        match allocated(lease, pages.collect::<Result<Vec<_>>>()) {
            Ok(pages) => self.pages.extend(pages),
            Err(error) => return lease.resize(held).map_err(exhausted).and(Err(error)),
        }
        Ok(())
    }

    fn truncate(&mut self, tokens: usize) {
        self.length = self.length.min(tokens);
        self.pages.truncate(self.length.div_ceil(PAGE_TOKENS));
        let held = self.size();
        if let Some(lease) = &mut self.lease {
            lease.resize(held).expect("shrinking never fails");
        }
    }

    fn size(&self) -> ByteCount {
        size(&self.model, self.pages.len() * PAGE_TOKENS).into()
    }
}
