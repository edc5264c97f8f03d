//! A conversation on the program's own state, for programs whose state is more than a cache.
//!
//! Such state can't be wound back, so a conversation that must lose a token loses them all.

use std::sync::Arc;

use pteron_devices::ByteCount;
use pteron_graph::{Error, Op, Result, reference};
use pteron_tensor::{DType, EValue, Tensor};

use super::{Part, check_room, token};
use crate::model::{CompiledModel, SharedModel};
use crate::state::BackendState;
use crate::{Backend, Conversation, Lane, Model};

pub(crate) struct Serial<B: Backend> {
    pub(crate) model: Arc<CompiledModel<B>>,
    state: Option<BackendState<B>>,
    length: usize,
}

impl<B: Backend> Serial<B> {
    pub(super) fn new(model: Arc<CompiledModel<B>>) -> Self {
        Self {
            model,
            state: None,
            length: 0,
        }
    }
}

impl<B: Backend> Part<'_, Serial<B>> {
    pub(crate) fn run(
        &mut self,
        lane: &mut dyn Lane,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Option<u32>> {
        let (settings, own) = (self.settings(), &mut *self.conversation);
        let (model, text) = (SharedModel(own.model.clone()), own.model.text());
        let (method, width) = (text.method, text.limits.vocabulary);

        let call = model.specialize(method, &text.inputs(self.tokens, own.length))?;
        let state = own.state.as_mut().map(|state| state as _);
        let outputs = lane.run(call, state, cancelled);
        if outputs.is_ok() {
            own.length += self.tokens.len();
        } else if own.state.as_ref().is_some_and(|state| state.torn) {
            own.truncate(0);
        }

        let (Some(settings), Some(EValue::Tensor(logits))) =
            (settings, outputs?.into_iter().next())
        else {
            return Ok(None);
        };
        let last = (logits.len().checked_sub(width))
            .ok_or_else(|| Error::malformed("the model gave no logits"))?;
        let inputs = [
            logits.strided(last, &[1, width], &[0, 1]),
            Tensor::from_vec(vec![1, 4], settings.to_vec()),
        ];
        let drawn = reference::apply(&Op::Sample, &inputs, DType::I64, &[1], &[])?;
        token(drawn.get(0).to_i64()).map(Some)
    }
}

impl<B: Backend> Conversation for Serial<B> {
    fn length(&self) -> usize {
        self.length
    }

    fn reserve(&mut self, tokens: usize) -> Result<()> {
        check_room(&self.model, tokens)?;
        if self.state.is_none() && tokens > 0 {
            self.state = Some(self.model.new_state()?);
        }
        Ok(())
    }

    fn truncate(&mut self, tokens: usize) {
        if tokens < self.length.max(1) {
            (self.state, self.length) = (None, 0);
        }
    }

    fn size(&self) -> ByteCount {
        self.state
            .as_ref()
            .map_or(0, |state| state.layout.size())
            .into()
    }
}
