//! The fake engine as a language model, which writes small letters that depend on its whole cache.
//!
//! | Setting | Effect |
//! |---|---|
//! | `context=N` | It is a language model, with this limit. |
//! | `chunk=N` | The most tokens in a turn. The default is the context. |
//! | `cache_each=N`, `arena_each=N` | Bytes for each token of a cache, and of a step. |
//! | `stops_at=N` | It chooses its stop token after this many. |
//! | `recurrent=1` | A cache that is cut short is lost whole. |
//! | `scale=N` | It writes other letters. |

use std::any::Any;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use pteron_devices::{Account, ByteCount, Lease, MemoryKind};
use pteron_graph::{Error, ErrorKind, Result};
use pteron_runtime::{Conversation, Decoder, DecoderLimits, Turn};

use super::{Settings, exhausted};

pub(crate) const TOKENIZER: &str = include_str!("../../../../tests/text_models/f32/tokenizer.json");
pub(crate) const CONFIG: &str =
    include_str!("../../../../tests/text_models/f32/tokenizer_config.json");

/// In a turn, it fails the whole step.
pub(crate) const POISON: u32 = 255;

const STOP: u32 = 2;
const SMALL_A: u32 = 67;

/// What it goes on to write after `tokens`, at `scale=0` and with no seed.
pub(crate) fn letters(tokens: &[u32], count: usize) -> String {
    let mut tokens = tokens.to_vec();
    let letter = |_| {
        tokens.push(choose(&tokens, 0));
        char::from(b'a' + (tokens[tokens.len() - 1] - SMALL_A) as u8)
    };
    (0..count).map(letter).collect()
}

fn choose(tokens: &[u32], seed: u64) -> u32 {
    let mix =
        |hash: u64, &token: &u32| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    SMALL_A + ((tokens.iter().fold(seed, mix) >> 32) % 26) as u32
}

/// Sees the steps of generation, and can hold the lane before each.
#[derive(Default)]
pub(crate) struct Steps {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// None if they run freely.
    allowed: Option<usize>,
    is_held: bool,
    panics: bool,
    /// The tokens of each turn of each step.
    seen: Vec<Vec<usize>>,
}

impl Steps {
    pub(crate) fn seen(&self) -> Vec<Vec<usize>> {
        self.state.lock().unwrap().seen.clone()
    }

    pub(crate) fn hold(&self) {
        self.allow(Some(0));
    }

    pub(crate) fn release(&self) {
        self.allow(None);
    }

    /// Lets this many run, and returns when the next is held.
    pub(crate) async fn run(&self, count: usize) {
        self.allow(Some(count));
        let is_held = || {
            let state = self.state.lock().unwrap();
            state.is_held && state.allowed == Some(0)
        };
        let began = std::time::Instant::now();
        while !is_held() {
            assert!(began.elapsed().as_secs() < 60, "no further step came");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub(crate) fn allow(&self, count: Option<usize>) {
        self.state.lock().unwrap().allowed = count;
        self.changed.notify_all();
    }

    pub(crate) fn panic_next(&self) {
        self.state.lock().unwrap().panics = true;
    }

    fn enter(&self, turns: &[Turn<'_>]) {
        let mut state = self.state.lock().unwrap();
        state.is_held = true;
        state = (self
            .changed
            .wait_while(state, |state| state.allowed == Some(0)))
        .unwrap();
        (state.is_held, state.allowed) = (false, state.allowed.map(|count| count - 1));
        state
            .seen
            .push(turns.iter().map(|turn| turn.tokens.len()).collect());
        let panics = std::mem::take(&mut state.panics);
        drop(state);
        assert!(!panics, "the kernel's own fault");
    }
}

pub(super) struct FakeDecoder {
    settings: Settings,
    account: Account,
    limits: DecoderLimits,
}

impl FakeDecoder {
    pub(super) fn new(settings: &Settings, account: &Account) -> Self {
        let context = settings.get("context");
        Self {
            limits: DecoderLimits {
                context,
                chunk: settings.0.get("chunk").copied().unwrap_or(context),
                vocabulary: 320,
                start_token: Some(1),
                stop_tokens: vec![STOP],
            },
            settings: settings.clone(),
            account: account.clone(),
        }
    }
}

impl Decoder for FakeDecoder {
    fn limits(&self) -> &DecoderLimits {
        &self.limits
    }

    fn open(&self) -> Box<dyn Conversation> {
        Box::new(FakeConversation {
            tokens: Vec::new(),
            lease: self.account.reserve(MemoryKind::State, 0.into()).unwrap(),
            settings: self.settings.clone(),
        })
    }

    fn cache_size(&self, tokens: usize) -> ByteCount {
        (tokens * self.settings.get("cache_each")).into()
    }
}

struct FakeConversation {
    tokens: Vec<u32>,
    lease: Lease,
    settings: Settings,
}

impl FakeConversation {
    fn size_for(&self, tokens: usize) -> ByteCount {
        (tokens * self.settings.get("cache_each")).into()
    }
}

impl Conversation for FakeConversation {
    fn length(&self) -> usize {
        self.tokens.len()
    }

    fn reserve(&mut self, tokens: usize) -> Result<()> {
        assert!(tokens <= self.settings.get("context"));
        (self.lease.resize(self.size().max(self.size_for(tokens)))).map_err(exhausted)
    }

    fn truncate(&mut self, tokens: usize) {
        let is_lost = self.settings.get("recurrent") == 1 && tokens < self.length();
        self.tokens.truncate(if is_lost { 0 } else { tokens });
        self.lease.resize(self.size_for(self.length())).unwrap();
    }

    fn size(&self) -> ByteCount {
        self.lease.bytes()
    }
}

fn fake<'a>(turn: &'a mut Turn<'_>) -> &'a mut FakeConversation {
    (turn.conversation as &mut dyn Any).downcast_mut().unwrap()
}

pub(super) fn step(arena: &mut Lease, turns: &mut [Turn<'_>]) -> Result<Vec<Option<u32>>> {
    let settings = fake(&mut turns[0]).settings.clone();
    let tokens: usize = turns.iter().map(|turn| turn.tokens.len()).sum();
    let size = arena
        .bytes()
        .max((tokens * settings.get("arena_each")).into());
    arena.resize(size).map_err(exhausted)?;

    let is_warm_up = turns[0].tokens == [0];
    if !is_warm_up {
        settings.probe().steps.enter(turns);
        if settings.probe().fails_device.swap(false, SeqCst) {
            return Err(Error::new(ErrorKind::DeviceLost, "the bus fell off"));
        }
    }

    if turns.iter().any(|turn| turn.tokens.contains(&POISON)) {
        return Err(Error::invalid("an index is out of range"));
    }

    let take = |turn: &mut Turn<'_>| {
        let (tokens, sampling, conversation) = (turn.tokens, turn.sampling, fake(turn));
        assert!(!tokens.is_empty());
        conversation.tokens.extend(tokens);
        assert!(conversation.size() >= conversation.size_for(conversation.length()));

        let seed = sampling.map(|it| if it.temperature > 0.0 { it.seed } else { 0 })?;
        Some(match conversation.length() == settings.get("stops_at") {
            true => STOP,
            false => choose(&conversation.tokens, seed ^ settings.get("scale") as u64),
        })
    };
    Ok(turns.iter_mut().map(take).collect())
}
