//! A conversation on the program's own state, for programs whose state is more than a cache.
//!
//! Such state can't be wound back. The conversation keeps its tokens, and feeds them again if it must.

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
    pub(crate) tokens: Vec<u32>,
    state: Option<BackendState<B>>,
    /// How many tokens the state has seen. It is of no use if that is more than are kept.
    fed: usize,
}

impl<B: Backend> Serial<B> {
    pub(super) fn new(model: Arc<CompiledModel<B>>) -> Self {
        Self {
            model,
            tokens: Vec::new(),
            state: None,
            fed: 0,
        }
    }

    fn forget_state(&mut self) {
        (self.state, self.fed) = (None, 0);
    }
}

impl<B: Backend> Part<'_, Serial<B>> {
    /// Runs the turn, but leaves it to the caller to keep its tokens.
    pub(crate) fn run(
        &mut self,
        lane: &mut dyn Lane,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Option<u32>> {
        let (settings, own) = (self.settings(), &mut *self.conversation);
        let (model, text) = (SharedModel(own.model.clone()), own.model.text());
        let tokens = [&own.tokens[own.fed..], self.tokens].concat();

        let mut outputs = Vec::new();
        for chunk in tokens.chunks(text.limits.chunk) {
            let call = model.specialize(text.method, &text.inputs(chunk, own.fed))?;
            own.fed += chunk.len();
            let state = own.state.as_mut().map(|state| state as _);
            outputs = (lane.run(call, state, cancelled)).inspect_err(|_| own.fed = usize::MAX)?;
        }

        let (Some(settings), Some(EValue::Tensor(logits))) = (settings, outputs.first()) else {
            return Ok(None);
        };
        let width = text.limits.vocabulary;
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
        self.tokens.len()
    }

    fn reserve(&mut self, tokens: usize) -> Result<()> {
        check_room(&self.model, tokens)?;
        if self.fed > self.tokens.len() {
            self.forget_state();
        }
        if self.state.is_none() && tokens > 0 {
            self.state = Some(self.model.new_state()?);
        }
        Ok(())
    }

    fn truncate(&mut self, tokens: usize) {
        self.tokens.truncate(tokens);
        if self.fed > self.tokens.len() || self.tokens.is_empty() {
            self.forget_state();
        }
    }

    fn size(&self) -> ByteCount {
        self.state
            .as_ref()
            .map_or(0, |state| state.layout.size())
            .into()
    }
}
