//! A model's tokenizer and chat template, checked against its program.

use tokenizers::Model;

use crate::config::Config;
use crate::controls::{self, Controls};
use crate::template::Template;
use crate::{Error, Message, Result, read_text};

/// A prompt may have this many bytes for each token of the context, or [`MIN_PROMPT_BYTES`] if
/// that is more. Tokenizing takes far more time and memory than the text, so this is checked first.
const BYTES_PER_TOKEN: usize = 16;
const MIN_PROMPT_BYTES: usize = 256 << 10;

/// The files that lie beside a program.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub tokenizer: &'a [u8],
    pub config: Option<&'a [u8]>,
    pub template: Option<&'a [u8]>,
}

impl Files<'_> {
    pub const TOKENIZER: &'static str = "tokenizer.json";
    pub const CONFIG: &'static str = "tokenizer_config.json";
    pub const TEMPLATE: &'static str = "chat_template.jinja";
}

/// What a program says of its tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vocabulary {
    /// Every token is below it.
    pub size: usize,
    /// The most tokens in a context.
    pub context: usize,
    pub start_token: Option<u32>,
    pub stop_tokens: Vec<u32>,
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    chat: Option<(Template, Controls)>,
}

impl Tokenizer {
    /// About the most memory that [`Self::new`] takes for a `tokenizer.json` of this size.
    pub fn memory_to_parse(file_size: usize) -> usize {
        16 * file_size
    }

    pub fn new(files: Files<'_>, mut vocabulary: Vocabulary) -> Result<Self> {
        let inner = parse(files.tokenizer)?;
        check(&inner, &vocabulary)?;

        let mut config = files
            .config
            .map(Config::parse)
            .transpose()?
            .unwrap_or_default();
        config.reconcile(&mut vocabulary, &inner);

        let source = match files.template {
            Some(bytes) => Some((Files::TEMPLATE, read_text(Files::TEMPLATE, bytes)?)),
            None => (config.template.as_deref()).map(|source| (Files::CONFIG, source)),
        };
        let chat = source.map(|(file, source)| {
            let controls = Controls::new(&inner, source, config.control_tokens.as_deref());
            Ok((
                Template::new(file, source, &config.special_tokens)?,
                controls.map_err(damaged)?,
            ))
        });
        Ok(Self {
            chat: chat.transpose()?,
            inner,
            vocabulary,
        })
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub fn has_template(&self) -> bool {
        self.chat.is_some()
    }

    /// About what it holds: each token twice, and a merge for each.
    pub fn memory(&self) -> usize {
        192 * self.inner.get_model().get_vocab_size()
    }

    /// With `opens_context`, the tokenizer adds what it puts around a whole text.
    pub(crate) fn encode(&self, text: &str, opens_context: bool) -> Result<Vec<u32>> {
        self.check_size(text.len())?;
        let encoding = self.inner.encode_fast(text, opens_context);
        Ok(encoding.map_err(unencodable)?.get_ids().into())
    }

    pub(crate) fn encode_chat(
        &self,
        messages: &[Message],
        invites_answer: bool,
    ) -> Result<Vec<u32>> {
        let (template, controls) = self.chat.as_ref().ok_or_else(|| {
            let (config, template) = (Files::CONFIG, Files::TEMPLATE);
            Error::InvalidPrompt(format!(
                "it has no chat template; send plain text, or put its {config} or {template} \
                 beside the program"
            ))
        })?;
        let size = |message: &Message| message.role.len() + message.content.len() + BYTES_PER_TOKEN;
        self.check_size(messages.iter().map(size).sum())?;

        let messages: Vec<_> = messages.iter().map(|it| controls.spoil(it)).collect();
        let text = template.render(&messages, invites_answer)?;
        self.check_size(text.len())?;
        controls::encode(&self.inner, &text).map_err(unencodable)
    }

    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<String> {
        match tokens {
            // A decoder that strips the end of a text panics on an empty one.
            [] => Ok(String::new()),
            _ => self.inner.decode(tokens, false).map_err(damaged),
        }
    }

    /// False for a special token, and for an id that only pads the program's vocabulary.
    pub(crate) fn has_text(&self, token: u32) -> bool {
        let added = self.inner.get_added_vocabulary();
        (self.inner.id_to_token(token)).is_some_and(|text| !added.is_special_token(&text))
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        let context = self.vocabulary.context;
        let limit = MIN_PROMPT_BYTES.max(context.saturating_mul(BYTES_PER_TOKEN));
        match bytes <= limit {
            true => Ok(()),
            false => Err(Error::PromptTooLong(format!(
                "the prompt has {bytes} bytes, but the limit is {limit} for a context of \
                 {context} tokens"
            ))),
        }
    }
}

fn parse(bytes: &[u8]) -> Result<tokenizers::Tokenizer> {
    let text = read_text(Files::TOKENIZER, bytes)?;
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(text).map_err(damaged)?;
    // A file may hold the settings that it was trained with, which would cut a prompt short.
    tokenizer
        .with_padding(None)
        .with_truncation(None)
        .map_err(damaged)?;

    // Its cache of words is kept for each thread, and outlives the tokenizer.
    let mut model = tokenizer.get_model().clone();
    model.resize_cache(0);
    tokenizer.with_model(model);
    Ok(tokenizer)
}

/// A program may pad its vocabulary, and a tokenizer may add tokens that the program never had.
fn check(tokenizer: &tokenizers::Tokenizer, vocabulary: &Vocabulary) -> Result<()> {
    let mismatch = |problem| {
        let file = Files::TOKENIZER;
        Err(Error::Damaged(format!(
            "{file} is not this program's: {problem}"
        )))
    };
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let (learnt, size) = (tokenizer.get_model().get_vocab_size(), vocabulary.size);
    let all = added
        .keys()
        .map(|&token| token as usize + 1)
        .fold(learnt, usize::max);
    if learnt > size || size > all + (all / 16).max(256) {
        return mismatch(format!("it has {all} tokens, and the program has {size}"));
    }

    let stops = &vocabulary.stop_tokens;
    match stops.first() {
        Some(&first) if !added.is_empty() && !stops.iter().any(|stop| added.contains_key(stop)) => {
            let text = tokenizer.id_to_token(first).unwrap_or_default();
            mismatch(format!(
                "the program stops at token {first}, which here is the ordinary text {text:?}; \
                 use the model's own tokenizer, or export it with the right get_eos_ids"
            ))
        }
        _ => Ok(()),
    }
}

fn damaged(error: impl std::fmt::Display) -> Error {
    let problem: String = error.to_string().chars().take(500).collect();
    Error::Damaged(format!(
        "{}: {}",
        Files::TOKENIZER,
        problem.replace(char::is_control, " ")
    ))
}

fn unencodable(error: tokenizers::Error) -> Error {
    Error::InvalidPrompt(format!("its tokenizer can't encode the prompt: {error}"))
}
