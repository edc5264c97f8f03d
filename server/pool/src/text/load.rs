//! Makes a text model of a loaded program and the files beside it.

use std::sync::Arc;

use bytes::Bytes;
use pteron_devices::{Account, MemoryKind};
use pteron_graph::{MethodMeta, Program, ValueMeta};
use pteron_runtime::{Lane, Model, Sampling, Turn};
use pteron_tensor::DType;
use pteron_text::{Files, Tokenizer, Vocabulary};
use tokio::sync::{Semaphore, oneshot};

use super::batch::Batch;
use super::{TextDescription, TextModel};
use crate::error::contain;
use crate::lanes::Chore;
use crate::replica::Handle;
use crate::{Description, Error, Parsed, Reason, Result};

/// How many of a replica's prompts are tokenized at once.
const TOKENIZING: usize = 4;

pub(crate) struct TextFiles {
    pub(crate) tokenizer: Bytes,
    pub(crate) config: Option<Bytes>,
    pub(crate) template: Option<Bytes>,
}

/// Other models have tokenizers too, such as those for embeddings, and theirs are not read.
pub(crate) fn is_language_model(program: &dyn Program) -> bool {
    let gives_limit =
        |method: &MethodMeta| matches!(&*method.name, "get_max_seq_len" | "get_max_context_len");
    let takes_tokens = |method: &MethodMeta| match method.inputs.first() {
        Some(ValueMeta::Tensor(input)) => matches!(input.dtype, DType::I64 | DType::I32),
        _ => false,
    };
    program.methods().iter().any(gives_limit) && program.methods().iter().any(takes_tokens)
}

impl Parsed {
    /// What [`LoadOptions::text`](pteron_runtime::LoadOptions::text) should be.
    pub fn wants_decoder(&self) -> bool {
        self.text.is_some()
    }

    /// The description, with what only a loaded `model` can say.
    pub fn describe_loaded(&self, model: &dyn Model, account: &Account) -> Result<Description> {
        Ok(self.open_text(model, account, 1)?.0)
    }

    /// A tokenizer that is damaged or another model's is an error. Without one, or if the engine
    /// can't drive the program, its methods are still served. Blocks.
    pub(crate) fn open_text(
        &self,
        model: &dyn Model,
        account: &Account,
        max_batch: usize,
    ) -> Result<(Description, Option<TextModel>)> {
        let mut description = self.description.clone();
        let (files, limits) = match (&self.text, model.decoder()) {
            (Some(files), Ok(decoder)) => (files, decoder.limits()),
            (Some(_), Err(error)) => {
                description.text_problem = Some(format!("it can't generate text: {error}"));
                return Ok((description, None));
            }
            (None, _) => {
                description.text_problem = is_language_model(&*self.program).then(|| {
                    let file = Files::TOKENIZER;
                    format!("it has no tokenizer; put the model's {file} beside the program")
                });
                return Ok((description, None));
            }
        };

        let host = account.on_host();
        let memory = Tokenizer::memory_to_parse(files.tokenizer.len());
        let parsing = host.reserve(MemoryKind::Loading, memory.into())?;
        let files = Files {
            tokenizer: &files.tokenizer,
            config: files.config.as_deref(),
            template: files.template.as_deref(),
        };
        let vocabulary = Vocabulary {
            size: limits.vocabulary,
            context: limits.context,
            start_token: limits.start_token,
            stop_tokens: limits.stop_tokens.clone(),
        };
        // The library panics on some files that it can't use.
        let tokenizer = contain(|| Ok(Tokenizer::new(files, vocabulary))).map_err(|_| {
            Error::damaged(format!("{} is not a usable tokenizer", Files::TOKENIZER))
        })??;
        drop(parsing);

        description.text = Some(TextDescription {
            vocabulary: tokenizer.vocabulary().clone(),
            has_chat_template: tokenizer.has_template(),
        });
        let text = TextModel {
            _lease: host.reserve(MemoryKind::Weights, tokenizer.memory().into())?,
            tokenizer: Arc::new(tokenizer),
            tokenizing: Arc::new(Semaphore::new(TOKENIZING)),
            batch: Batch::new(max_batch),
        };
        Ok((description, Some(text)))
    }
}

/// Draws one token.
pub(crate) async fn warm_up(replica: &Handle) -> Result<()> {
    let (reply, outcome) = oneshot::channel();
    let chore = WarmUp(Some((replica.clone(), reply)));
    (replica.device.lanes).submit(replica.version_id, Box::new(chore));
    let dropped = |_| Error::new(Reason::Internal, "the lane dropped the call");
    outcome.await.map_err(dropped)?
}

struct WarmUp(Option<(Handle, oneshot::Sender<Result<()>>)>);

impl Chore for WarmUp {
    fn step(&mut self, lane: &mut dyn Lane, account: &Account) -> bool {
        let Some((replica, reply)) = self.0.take() else {
            return false;
        };
        let arena = account.watch();
        let outcome = replica.watching(|model| {
            let mut conversation = model.decoder()?.open();
            conversation.reserve(1)?;
            let turn = Turn {
                conversation: &mut *conversation,
                tokens: &[0],
                sampling: Some(Sampling::GREEDY),
            };
            Ok(lane.step(&mut [turn], &|| false).map(drop)?)
        });
        drop(replica);
        let _ = reply.send(outcome.map_err(|error| error.short_of(arena.shortage())));
        false
    }
}
