//! Tokenizers of both common kinds: by bytes, and by pieces that fall back on bytes.

mod answers;
mod files;
mod prompts;
mod templates;

use std::sync::Arc;

use pteron_text::{Context, Error, Files, Message, Prompt, Result, Tokenizer, Vocabulary};
use serde_json::{Value, json};

const BYTES: &str = include_str!("../../../../tests/text_models/f32/tokenizer.json");
const CONFIG: &str = include_str!("../../../../tests/text_models/f32/tokenizer_config.json");
const GREEDY: &str = include_str!("../../../../tests/text_models/greedy.json");

/// In both tokenizers.
const START: u32 = 1;
const STOP: u32 = 2;

fn vocabulary() -> Vocabulary {
    Vocabulary {
        size: 320,
        context: 320,
        start_token: Some(START),
        stop_tokens: vec![STOP],
    }
}

fn open(tokenizer: &str, config: Option<&str>, template: Option<&str>) -> Result<Arc<Tokenizer>> {
    let files = Files {
        tokenizer: tokenizer.as_bytes(),
        config: config.map(str::as_bytes),
        template: template.map(str::as_bytes),
    };
    Tokenizer::new(files, vocabulary()).map(Arc::new)
}

fn by_bytes() -> Arc<Tokenizer> {
    open(BYTES, Some(CONFIG), None).unwrap()
}

/// Like Llama 2's: byte `b` is token `3 + b`, and a text gets a start token and a leading space.
fn by_pieces() -> Arc<Tokenizer> {
    let specials = ["<unk>", "<s>", "</s>"];
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = ["▁", "a", "b", "▁a", "▁b"].map(String::from);
    let all = specials
        .map(String::from)
        .into_iter()
        .chain(bytes)
        .chain(pieces);
    let special = |(id, content)| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    };
    let file = json!({
        "added_tokens": specials.into_iter().enumerate().map(special).collect::<Value>(),
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {
            "type": "BPE",
            "byte_fallback": true,
            "vocab": all.zip(0..).collect::<Value>(),
            "merges": ["▁ a", "▁ b"],
        },
    });
    let template =
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}";
    open(&file.to_string(), None, Some(template)).unwrap()
}

/// Tokens of [`by_pieces`].
const A: u32 = 260;
const SPACE_A: u32 = 262;
const SPACE_B: u32 = 263;

fn text(text: &str) -> Prompt {
    Prompt::Text {
        text: text.into(),
        starts: None,
        stops: 0,
    }
}

fn chat(messages: &[(&str, &str)]) -> Prompt {
    let message = |&(role, content): &(&str, &str)| Message {
        role: role.into(),
        content: content.into(),
    };
    Prompt::Chat(messages.iter().map(message).collect())
}

fn first(tokenizer: &Tokenizer, prompt: Prompt) -> Result<Context> {
    Context::default().with(prompt, tokenizer, true, 320)
}

fn shown(tokenizer: &Tokenizer, prompt: Prompt) -> Result<String> {
    first(tokenizer, prompt)?.text_since(&[], tokenizer)
}

fn recorded() -> Vec<Value> {
    serde_json::from_str(GREEDY).unwrap()
}

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, kind: fn(String) -> Error, part: &str) {
    let error = result.err().expect("it was accepted");
    assert_eq!(error, kind(error.to_string()));
    assert!(error.to_string().contains(part), "{error}");
}
