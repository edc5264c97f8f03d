//! Runs one step of many conversations.

use std::sync::Arc;

use pteron_graph::{Error, ErrorKind, Result};
use pteron_tensor::Tensor;

use super::BackendLane;
use crate::decoder::{Paged, Part, Serial, parts, token};
use crate::model::CompiledModel;
use crate::{Backend, Conversation, Memories, Turn};

/// How many launches pass between two looks for a cancellation, unless the device runs ahead.
const LAUNCHES_AT_ONCE: usize = 32;

impl<B: Backend> BackendLane<B> {
    pub(super) fn run_step(
        &mut self,
        turns: &mut [Turn<'_>],
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<Option<u32>>> {
        if turns.is_empty() {
            return Ok(Vec::new());
        }
        if let Some(mut parts) = parts::<Paged<B>>(turns) {
            let model = admit(&mut parts, |own| &own.model)?;
            let mut drawn = self.run_rows(&model, &mut parts, cancelled)?.into_iter();
            let advance = |part: Part<'_, Paged<B>>| {
                part.conversation.length = part.end();
                part.sampling.and_then(|_| drawn.next())
            };
            return Ok(parts.into_iter().map(advance).collect());
        }

        let mut parts = parts::<Serial<B>>(turns).ok_or_else(mixed)?;
        admit(&mut parts, |own| &own.model)?;
        let lengths: Vec<_> = parts
            .iter()
            .map(|part| part.conversation.length())
            .collect();
        let drawn: Result<_> = parts
            .iter_mut()
            .map(|part| part.run(self, cancelled))
            .collect();
        drawn.inspect_err(|_| {
            (parts.iter_mut().zip(lengths)).for_each(|(part, old)| part.conversation.truncate(old));
        })
    }

    /// The token of each turn that wants one.
    fn run_rows(
        &mut self,
        model: &CompiledModel<B>,
        parts: &mut [Part<'_, Paged<B>>],
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<u32>> {
        let decoder = model.decoder_plan()?;
        let (mut tensors, counts) = inputs(parts);
        let mut blocks = parts.iter().flat_map(|part| &part.conversation.blocks);
        tensors.extend(self.backend.page_table(&mut blocks, model.page_size()));
        let inputs = self.send(&tensors)?;

        let bound = decoder.bind(&self.backend, 0, &counts, &[])?;
        let mut leases = self.make_room(&bound, &bound.binding.outputs, 0)?;
        let mut state = self.backend.allocate(0)?;
        let at_once = if B::RUNS_AHEAD {
            usize::MAX
        } else {
            LAUNCHES_AT_ONCE
        };
        for (steps, launches) in
            (bound.binding.steps.chunks(at_once)).zip(bound.launches.chunks(at_once))
        {
            if cancelled() {
                return Err(Error::new(ErrorKind::Cancelled, "the step was cancelled"));
            }
            let memories = Memories {
                inputs: &inputs,
                arena: &mut self.arena.memory,
                state: &mut state,
                pages: parts
                    .iter_mut()
                    .flat_map(|part| &mut part.conversation.blocks)
                    .collect(),
            };
            let launched =
                (self.backend).launch(&mut self.stream, &decoder.kernels, launches, memories);
            launched.map_err(|failure| match failure.launch {
                Some(failed) => failure
                    .error
                    .at(&decoder.plan.steps()[steps[failed].step].origin),
                None => failure.error,
            })?;
        }

        let drawn = self.output(&bound.binding, &bound.binding.outputs[0], leases.remove(0))?;
        drawn.scalars().map(|x| token(x.to_i64())).collect()
    }
}

/// Checks each turn and leases its room. Gives the model that they are all of.
fn admit<B: Backend, C: Conversation>(
    parts: &mut [Part<'_, C>],
    model_of: fn(&C) -> &Arc<CompiledModel<B>>,
) -> Result<Arc<CompiledModel<B>>> {
    let model = model_of(parts[0].conversation).clone();
    for part in parts {
        if !Arc::ptr_eq(&model, model_of(part.conversation)) {
            return Err(mixed());
        }
        part.admit(&model.text().limits)?;
    }
    Ok(model)
}

/// Each [`DecoderInput`](pteron_compiler::DecoderInput), and the numbers of rows and of draws.
fn inputs<B: Backend>(parts: &[Part<'_, Paged<B>>]) -> (Vec<Tensor>, [i64; 2]) {
    let (mut tokens, mut places, mut drawn, mut settings) = (vec![], vec![], vec![], vec![]);
    let mut first_page = 0;
    for part in parts {
        tokens.extend(part.tokens.iter().map(|&token| i64::from(token)));
        let positions = part.conversation.length..part.end();
        places.extend(positions.flat_map(|position| [first_page, position as i64]));
        first_page += (part.conversation.blocks.len() * B::BLOCK_PAGES) as i64;
        if let Some(own) = part.settings() {
            drawn.push(tokens.len() as i64 - 1);
            settings.extend(own);
        }
    }

    let (rows, draws) = (tokens.len(), drawn.len());
    let tensors = vec![
        Tensor::from_vec(vec![rows], tokens),
        Tensor::from_vec(vec![rows, 1, 2], places),
        Tensor::from_vec(vec![draws], drawn),
        Tensor::from_vec(vec![draws, 4], settings),
    ];
    (tensors, [rows as i64, draws as i64])
}

fn mixed() -> Error {
    Error::internal("the conversations of a step are not of one model on the lane's device")
}
