//! How many tokens one step reads.

use super::row::Row;
use crate::replica::Replica;

/// The most tokens of prompts in one step, while others wait for their next token and while none do.
const PROMPT_TOKENS: (usize, usize) = (64, 256);
/// The same for a GPU, which takes little longer over many.
const PROMPT_TOKENS_ON_GPU: (usize, usize) = (512, 2048);

/// What is left to share out.
pub(super) struct Budget {
    in_all: usize,
    for_prompts: usize,
}

impl Budget {
    pub(super) fn new(rows: &mut [Row], in_all: Option<usize>, replica: &Replica) -> Self {
        let (beside_others, alone) = match replica.device.descriptor.is_discrete() {
            true => PROMPT_TOKENS_ON_GPU,
            false => PROMPT_TOKENS,
        };
        let others_wait = rows.iter_mut().any(is_decoding);
        Self {
            in_all: in_all.unwrap_or(usize::MAX),
            for_prompts: if others_wait { beside_others } else { alone },
        }
    }

    pub(super) fn most_for(&self, row: &mut Row) -> usize {
        match is_decoding(row) {
            true => self.in_all,
            false => self.in_all.min(self.for_prompts),
        }
    }

    pub(super) fn spend(&mut self, row: &mut Row, tokens: usize) {
        self.in_all -= tokens;
        if !is_decoding(row) {
            self.for_prompts -= tokens;
        }
    }
}

fn is_decoding(row: &mut Row) -> bool {
    row.has_begun && row.seat.cache().unread() == 1
}
