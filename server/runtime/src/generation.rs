//! The face that the engine shows for text generation: a decoder, its conversations and their steps.

use std::any::Any;

use pteron_devices::ByteCount;
use pteron_graph::{Error, Result};

/// A model that can continue many conversations in one pass over its weights.
pub trait Decoder: Send + Sync {
    fn limits(&self) -> &DecoderLimits;

    /// Why the turns of a step run one after another, if they do. Each conversation then leases the
    /// program's whole state, and the last bits of its logits can depend on how a prompt was cut.
    fn runs_apart(&self) -> Option<&Error> {
        None
    }

    /// The kernels of a shared step, sorted, where the backend names them.
    fn kernels(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// An empty conversation. It leases nothing, and keeps the model alive.
    fn open(&self) -> Box<dyn Conversation>;

    /// What a conversation leases once it has room for this many tokens.
    fn cache_size(&self, tokens: usize) -> ByteCount;
}

/// What the program's constant methods and its shapes say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DecoderLimits {
    /// The most tokens that a conversation holds.
    pub context: usize,
    /// The most tokens in one [`Turn`]. A step may have any number of turns.
    pub chunk: usize,
    /// The width of the logits. Every token is below it.
    pub vocabulary: usize,
    pub start_token: Option<u32>,
    pub stop_tokens: Vec<u32>,
}

/// The cache of one conversation, for any lane of its model's device. Dropping it returns its lease.
pub trait Conversation: Any + Send {
    /// How many tokens it holds, which is the position of the next.
    fn length(&self) -> usize;

    /// Leases room for this many tokens in all. A refusal changes nothing.
    fn reserve(&mut self, tokens: usize) -> Result<()>;

    /// Forgets all but the first tokens, and returns the room that they don't need. One that
    /// [runs apart](Decoder::runs_apart) can't go back, and forgets those too.
    fn truncate(&mut self, tokens: usize);

    /// What it leases now.
    fn size(&self) -> ByteCount;
}

/// One conversation's part in a step.
pub struct Turn<'a> {
    pub conversation: &'a mut dyn Conversation,
    /// What it gains: the token that was last drawn, or a chunk of a prompt. Never empty.
    pub tokens: &'a [u32],
    /// How to draw the token that follows them. Without it, no logits are computed.
    pub sampling: Option<Sampling>,
}

/// How a token is drawn from the logits. Temperature comes first, then `top_k`, then `top_p`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the likeliest token, and the lowest of those that tie.
    pub temperature: f32,
    /// Only this many of the likeliest tokens are drawn from, and any that tie with the last. 0 keeps all.
    pub top_k: u32,
    /// Only the fewest likeliest tokens that have this share of the probability, and any that tie. 1 keeps all.
    pub top_p: f32,
    /// The draw depends on the seed and on the token's position, and on nothing else.
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        seed: 0,
    };
}
