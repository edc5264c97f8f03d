//! Generation, on a fake language model whose every letter depends on its whole cache.

mod conversations;
mod faults;
mod loading;
mod memory;
mod steps;

use std::time::Duration;

use pteron_devices::MemoryKind;
use pteron_pool::{
    Conversation, Finish, FinishReason, Generation, Holder, Output, Prompt, TextOptions,
};

use super::fake::Probe;
use super::fake::text::{CONFIG, TOKENIZER, letters};
use super::*;

/// The text model `m`, with these settings on top of a context of 1,000.
fn folder(settings: &str) -> (Folder, Arc<Probe>) {
    let probe = Probe::new();
    let program = format!("fake context=1000 probe={} {settings}", probe.id);
    let folder = Folder::with(&[
        ("m/model.pte", &program),
        ("m/tokenizer.json", TOKENIZER),
        ("m/tokenizer_config.json", CONFIG),
    ]);
    (folder, probe)
}

/// A prompt of `count` tokens that differs with `which`.
fn tokens(which: u32, count: usize) -> Vec<u32> {
    (0..count as u32)
        .map(|at| 3 + (which * 7 + at) % 90)
        .collect()
}

fn up_to(count: usize) -> TextOptions {
    TextOptions {
        max_new_tokens: Some(count),
        ..TextOptions::default()
    }
}

async fn begin(pool: &Pool, prompt: &[u32], count: usize) -> Generation {
    let generation = pool.generate(model("m"), Prompt::Tokens(prompt.into()), up_to(count));
    generation.await.unwrap()
}

async fn read(mut generation: Generation) -> Result<(String, Finish)> {
    let mut text = String::new();
    loop {
        match generation.next().await? {
            Output::Chunk(chunk) => text += &chunk.text,
            Output::Finish(finish) => return Ok((text, finish)),
        }
    }
}

async fn text(generation: Generation) -> String {
    read(generation).await.unwrap().0
}

async fn open(pool: &Pool) -> Conversation {
    let holder = Holder::default();
    pool.open_conversation(model("m"), &holder).await.unwrap()
}

async fn turn(
    pool: &Pool,
    conversation: &Conversation,
    prompt: &[u32],
    options: TextOptions,
) -> Result<(String, Finish)> {
    read(
        pool.generate_in(conversation, Prompt::Tokens(prompt.into()), options)
            .await?,
    )
    .await
}

/// The tokens of small letters.
fn spelt(letters: &str) -> Vec<u32> {
    letters
        .bytes()
        .map(|letter| u32::from(letter) - 30)
        .collect()
}

fn cached(pool: &Pool) -> u64 {
    pool.devices()[0].usage.of(MemoryKind::State).get()
}

async fn until(is_so: impl Fn() -> bool) {
    let began = std::time::Instant::now();
    while !is_so() {
        assert!(began.elapsed().as_secs() < 60, "it never happened");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
