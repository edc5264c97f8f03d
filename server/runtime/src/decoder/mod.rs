//! A model as a generator of text.
//!
//! Where the compiler has made a decoder's plan, conversations keep pages and share each step. Any
//! other program with the right signature runs them in turn, each on the state of a session.

mod paged;
mod serial;
mod signature;

use std::collections::BTreeSet;
use std::sync::Arc;

use pteron_devices::ByteCount;
use pteron_graph::{Error, Result};

pub(crate) use self::paged::Paged;
pub(crate) use self::serial::Serial;
pub(crate) use self::signature::Text;
use crate::model::{CompiledModel, SharedModel};
use crate::{Backend, Conversation, Decoder, DecoderLimits, Sampling, Turn};

/// The [`Decoder`] of a model whose `text` is there.
impl<B: Backend> Decoder for SharedModel<B> {
    fn limits(&self) -> &DecoderLimits {
        &self.0.text().limits
    }

    fn runs_apart(&self) -> Option<&Error> {
        self.0.text().cached.as_ref().err()
    }

    fn kernels(&self) -> Vec<&'static str> {
        let backend = &**self.0.backend;
        let bound = (self.0.decoder_plan()).and_then(|plan| plan.bind(backend, 0, &[1, 1], &[]));
        let launches = bound.iter().flat_map(|bound| &bound.launches);
        let names: BTreeSet<_> = launches.flat_map(|it| backend.kernel_names(it)).collect();
        names.into_iter().collect()
    }

    fn open(&self) -> Box<dyn Conversation> {
        match self.runs_apart() {
            None => Box::new(Paged::new(self.0.clone())),
            Some(_) => Box::new(Serial::new(self.0.clone())),
        }
    }

    fn cache_size(&self, tokens: usize) -> ByteCount {
        match self.runs_apart() {
            None => self.0.paged_size(tokens),
            Some(_) => (self.0.state.size() * tokens.min(1)).into(),
        }
    }
}

impl<B: Backend> CompiledModel<B> {
    pub(crate) fn text(&self) -> &Text {
        (self.text.as_ref()).expect("only a text model is shown as a decoder")
    }
}

/// The conversations of a step as their own type, or `None` if one has another.
pub(crate) fn parts<'a, C: Conversation>(turns: &'a mut [Turn<'_>]) -> Option<Vec<Part<'a, C>>> {
    let part = |turn: &'a mut Turn<'_>| {
        Some(Part {
            conversation: (turn.conversation as &mut dyn std::any::Any).downcast_mut()?,
            tokens: turn.tokens,
            sampling: turn.sampling,
        })
    };
    turns.iter_mut().map(part).collect()
}

/// A [`Turn`] whose conversation's type is known.
pub(crate) struct Part<'a, C> {
    pub(crate) conversation: &'a mut C,
    pub(crate) tokens: &'a [u32],
    pub(crate) sampling: Option<Sampling>,
}

impl<C: Conversation> Part<'_, C> {
    /// The conversation's length after the step.
    pub(crate) fn end(&self) -> usize {
        self.conversation.length() + self.tokens.len()
    }

    /// Checks the turn, and leases its room.
    pub(crate) fn admit(&mut self, limits: &DecoderLimits) -> Result<()> {
        let DecoderLimits {
            chunk, vocabulary, ..
        } = *limits;
        if !(1..=chunk).contains(&self.tokens.len()) {
            let count = self.tokens.len();
            return Err(Error::invalid(format!(
                "a turn takes 1 to {chunk} tokens, but has {count}"
            )));
        }
        if let Some(token) = self
            .tokens
            .iter()
            .find(|&&token| token as usize >= vocabulary)
        {
            return Err(Error::invalid(format!(
                "token {token} is not among the model's {vocabulary}"
            )));
        }
        if let Some(Sampling {
            temperature, top_p, ..
        }) = self.sampling
            && !((0.0..f32::INFINITY).contains(&temperature) && (0.0..=1.0).contains(&top_p))
        {
            return Err(Error::invalid(format!(
                "the temperature must be 0 or more and top_p from 0 to 1, but they are {temperature} and {top_p}"
            )));
        }
        let end = self.end();
        self.conversation.reserve(end)
    }

    /// The row that [`Op::Sample`](pteron_graph::Op::Sample) takes for this turn.
    pub(crate) fn settings(&self) -> Option<[f64; 4]> {
        let Sampling {
            temperature,
            top_k,
            top_p,
            seed,
        } = self.sampling?;
        let bits = scramble(scramble(seed).wrapping_add(self.end() as u64));
        let chance = (bits >> 11) as f64 / (1u64 << 53) as f64;
        Some([temperature.into(), top_k.into(), top_p.into(), chance])
    }
}

/// SplitMix64's output function. It is spelled out since a seed must give the same text in each release.
fn scramble(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// What [`Op::Sample`](pteron_graph::Op::Sample) gave, as a token.
pub(crate) fn token(drawn: i64) -> Result<u32> {
    (drawn.try_into()).map_err(|_| Error::malformed("the model gave logits that are not finite"))
}

fn check_room<B: Backend>(model: &Arc<CompiledModel<B>>, tokens: usize) -> Result<()> {
    match model.text().limits.context {
        context if tokens > context => Err(Error::invalid(format!(
            "the conversation needs {tokens} tokens, but the model's context holds {context}"
        ))),
        _ => Ok(()),
    }
}
