//! Text generation on the models in tests/text_models.

mod programs;
mod sampling;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pteron_devices::{Account, MemoryKind};
use pteron_graph::{ErrorKind, Program, Result};
use pteron_runtime::{
    Conversation, Decoder, DecoderLimits, Device, Lane, LoadOptions, Model, Sampling, Turn,
};
use pteron_tensor::{EValue, Tensor};

use crate::harness::{is_cpu, open_device};

const FORMS: [&str; 5] = ["f32", "8da4w", "masked", "static", "int8-cache"];

/// Hot enough that a change in the last bits of the logits soon changes a token.
const HOT: Sampling = Sampling {
    temperature: 3.0,
    top_k: 0,
    top_p: 1.0,
    seed: 7,
};

/// `TEST_TEXT_MODELS` is for a machine that does not have the source.
fn folder() -> PathBuf {
    let in_source = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/text_models");
    std::env::var_os("TEST_TEXT_MODELS").map_or_else(in_source, PathBuf::from)
}

/// Each prompt with the tokens that Transformers chose after it.
fn recorded() -> Vec<[Vec<u32>; 2]> {
    let text = std::fs::read(folder().join("greedy.json")).unwrap();
    let cases: Vec<serde_json::Value> = serde_json::from_slice(&text).unwrap();
    let tokens = |value: &serde_json::Value| serde_json::from_value(value.clone()).unwrap();
    (cases
        .iter()
        .map(|case| ["prompt_tokens", "tokens"].map(|key| tokens(&case[key]))))
    .collect()
}

fn program(form: &str) -> Arc<dyn Program> {
    let file = std::fs::read(folder().join(form).join("model.pte")).unwrap();
    Arc::new(pteron_pte::Program::parse(file.into(), &[]).unwrap())
}

/// The stand-in for a GPU takes a good part of a second for a step.
fn effort(on_cpu: usize, elsewhere: usize) -> usize {
    if is_cpu() { on_cpu } else { elsewhere }
}

struct Writer {
    device: Arc<dyn Device>,
    model: Arc<dyn Model>,
    lane: Box<dyn Lane>,
    account: Account,
}

impl Writer {
    fn new(program: Arc<dyn Program>) -> Self {
        let (device, account) = (
            open_device().unwrap(),
            Account::standalone((1 << 26).into()),
        );
        let options = LoadOptions {
            text: true,
            ..LoadOptions::default()
        };
        Self {
            model: device.load(program, account.clone(), &options).unwrap(),
            lane: device.open_lane(account.clone()).unwrap(),
            device,
            account,
        }
    }

    fn decoder(&self) -> &dyn Decoder {
        self.model.decoder().unwrap()
    }

    fn turn(
        &mut self,
        conversation: &mut dyn Conversation,
        tokens: &[u32],
        sampling: Sampling,
    ) -> Result<u32> {
        let sampling = Some(sampling);
        let turn = Turn {
            conversation,
            tokens,
            sampling,
        };
        Ok(self.lane.step(&mut [turn], &|| false)?[0].unwrap())
    }

    /// Continues all prompts together. Prompt `i` joins at step `i`, and is fed `chunk` tokens at a time.
    fn continuations(
        &mut self,
        prompts: &[&[u32]],
        chunk: usize,
        count: usize,
        sampling: Sampling,
    ) -> Vec<Vec<u32>> {
        let mut texts: Vec<_> = prompts.iter().map(|prompt| prompt.to_vec()).collect();
        let mut conversations: Vec<_> = prompts.iter().map(|_| self.decoder().open()).collect();
        for step in 0.. {
            let (mut turns, mut owners) = (Vec::new(), Vec::new());
            for (index, conversation) in conversations.iter_mut().enumerate().take(step + 1) {
                let (text, fed) = (&texts[index], conversation.length());
                if text.len() < prompts[index].len() + count {
                    let end = text.len().min(fed + chunk);
                    let sampling = (end == text.len()).then_some(sampling);
                    turns.push(Turn {
                        conversation: &mut **conversation,
                        tokens: &text[fed..end],
                        sampling,
                    });
                    owners.push(index);
                }
            }
            if turns.is_empty() && step >= prompts.len() {
                break;
            }
            let drawn = self.lane.step(&mut turns, &|| false).unwrap();
            owners
                .into_iter()
                .zip(drawn)
                .for_each(|(index, token)| texts[index].extend(token));
        }
        let answers = texts.iter().zip(prompts);
        answers
            .map(|(text, prompt)| text[prompt.len()..].to_vec())
            .collect()
    }

    /// The likeliest token after each of `tokens`, by the program's own method in a session.
    fn by_forward(&mut self, tokens: &[u32]) -> Vec<u32> {
        let mut state = self.model.open_state().unwrap();
        let next = |(position, &token): (usize, &u32)| {
            let logits = self
                .forward(token, position as i64, Some(&mut *state))
                .unwrap();
            let logits = logits.elements::<f32>().unwrap();
            (0..logits.len())
                .rev()
                .max_by(|&a, &b| logits[a].total_cmp(&logits[b]))
                .unwrap() as u32
        };
        tokens.iter().enumerate().map(next).collect()
    }

    fn forward(
        &mut self,
        token: u32,
        position: i64,
        state: Option<&mut dyn pteron_runtime::State>,
    ) -> Result<Tensor> {
        let inputs = [
            Tensor::from_vec(vec![1, 1], vec![i64::from(token)]),
            Tensor::from_vec(vec![1], vec![position]),
        ];
        let call = self.model.specialize(0, &inputs.map(EValue::from))?;
        match self.lane.run(call, state, &|| false)?.remove(0) {
            EValue::Tensor(logits) => Ok(logits),
            other => panic!("{other} is no tensor"),
        }
    }

    /// The number at which the token that is drawn after `prompt` changes, bisected over temperatures.
    /// It moves with the last bits of the logits.
    fn tipping_point(&mut self, mut draw: impl FnMut(&mut Self, Sampling) -> u32) -> f32 {
        let (mut cold, mut hot) = (0.01f32.to_bits(), 100f32.to_bits());
        let mut at = |bits| {
            draw(
                self,
                Sampling {
                    temperature: f32::from_bits(bits),
                    ..HOT
                },
            )
        };
        let first = at(cold);
        assert_ne!(first, at(hot));
        while hot - cold > 1 {
            let middle = cold.midpoint(hot);
            *(if at(middle) == first {
                &mut cold
            } else {
                &mut hot
            }) = middle;
        }
        f32::from_bits(cold)
    }
}

#[test]
fn greedy_text_is_that_of_transformers() {
    let (cases, count) = (&recorded()[..effort(9, 3)], effort(64, 6));
    let prompts: Vec<_> = cases.iter().map(|[prompt, _]| &prompt[..]).collect();
    let expected: Vec<_> = cases.iter().map(|[_, tokens]| &tokens[..count]).collect();
    for form in ["f32", "masked", "static"] {
        let mut writer = Writer::new(program(form));
        assert_eq!(
            writer.continuations(&prompts, 40, count, Sampling::GREEDY),
            expected,
            "{form}"
        );
    }
}

#[test]
fn every_form_shares_its_steps_and_caches_only_distinct_heads() {
    let limits = DecoderLimits {
        context: 320,
        chunk: 320,
        vocabulary: 320,
        start_token: Some(1),
        stop_tokens: vec![2],
    };
    for form in FORMS {
        let program = program(form);
        let writer = Writer::new(program.clone());
        let decoder = writer.decoder();
        assert_eq!(
            (decoder.runs_apart(), decoder.limits()),
            (None, &limits),
            "{form}"
        );
        assert_eq!(
            decoder.cache_size(97).get(),
            128 * (2 * 2 * 2 * 16 * 4),
            "{form}"
        );
        assert_eq!(Arc::strong_count(&program), 1, "{form} keeps its program");
    }
}

#[test]
fn a_decoder_shares_the_weights_of_forward_and_agrees_with_it() {
    let story = &recorded()[6][0][..effort(59, 5)];
    for form in ["8da4w", "int8-cache"] {
        let mut writer = Writer::new(program(form));
        let plain = Account::standalone((1 << 26).into());
        let plain = writer
            .device
            .load(program(form), plain, &LoadOptions::default());
        assert!(writer.model.report(0).weights <= plain.unwrap().report(0).weights);

        let mut conversation = writer.decoder().open();
        let next = |token| {
            writer
                .turn(&mut *conversation, &[token], Sampling::GREEDY)
                .unwrap()
        };
        let decoded: Vec<_> = story.iter().copied().map(next).collect();
        // The two attentions round differently, which can tip an activation's quantization.
        let differing = decoded
            .iter()
            .zip(writer.by_forward(story))
            .filter(|(a, b)| *a != b);
        assert!(differing.count() <= story.len() / 20, "{form}");

        for position in [-1, 320] {
            let error = writer.forward(5, position, None).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(
                error.to_string().contains("within the context of 320"),
                "{error}"
            );
        }
    }
}

#[test]
fn a_ring_buffer_takes_turns_and_gives_the_text_of_forward_past_its_window() {
    let mut writer = Writer::new(program("window"));
    assert!(writer.decoder().runs_apart().is_some());
    let (cases, chunk) = (recorded(), writer.decoder().limits().chunk);
    let [story, answer] = &cases[6];
    let long = story.repeat(3);
    let prompts = [&story[..effort(59, 3)], &long[..effort(177, 4)]];

    let answers = writer.continuations(&prompts, chunk, effort(20, 2), Sampling::GREEDY);
    for (prompt, answer) in prompts.iter().zip(&answers) {
        let expected = writer.by_forward(&[prompt, &answer[..]].concat());
        assert_eq!(answer, &expected[prompt.len() - 1..][..answer.len()]);
    }
    // Within its window, it is the model that Transformers ran.
    assert!(!is_cpu() || answers[0][..6] == answer[..6]);
}

#[test]
fn interleaved_conversations_equal_separate_ones() {
    let (cases, count) = (recorded(), effort(64, 3));
    let prompts: Vec<_> = cases
        .iter()
        .map(|[prompt, _]| &prompt[..prompt.len().min(effort(99, 5))])
        .collect();
    for form in &FORMS[..effort(5, 2)] {
        let mut writer = Writer::new(program(form));
        let alone = |prompt: &&[u32]| writer.continuations(&[prompt], 320, count, HOT).remove(0);
        let separate: Vec<_> = prompts.iter().map(alone).collect();
        assert_eq!(
            writer.continuations(&prompts, effort(7, 3), count, HOT),
            separate,
            "{form}"
        );
    }
}

#[test]
fn the_last_bits_depend_neither_on_other_turns_nor_on_chunks() {
    let story = &recorded()[6][0][..effort(59, 9)];
    let (last, before) = story.split_last().unwrap();
    for form in &FORMS[..2] {
        let mut writer = Writer::new(program(form));
        let [mut own, mut other] = [(); 2].map(|()| writer.decoder().open());

        for &token in before {
            writer.turn(&mut *own, &[token], Sampling::GREEDY).unwrap();
        }
        let token_by_token = writer.tipping_point(|writer, sampling| {
            own.truncate(before.len());
            writer.turn(&mut *own, &[*last], sampling).unwrap()
        });

        let together = writer.tipping_point(|writer, sampling| {
            own.truncate(0);
            other.truncate(0);
            let mut turns =
                [(&mut other, &story[..effort(50, 1)]), (&mut own, story)].map(|(own, tokens)| {
                    Turn {
                        conversation: &mut **own,
                        tokens,
                        sampling: Some(sampling),
                    }
                });
            writer.lane.step(&mut turns, &|| false).unwrap()[1].unwrap()
        });
        assert_eq!(together, token_by_token, "{form}");
    }
}

#[test]
fn a_cache_is_leased_as_it_grows_and_a_refusal_changes_nothing() {
    let mut writer = Writer::new(program("f32"));
    let (account, page) = (writer.account.clone(), writer.decoder().cache_size(1).get());
    let pages = || account.usage().of(MemoryKind::State).get() / page;
    let ([prompt, expected], block) = (&recorded()[2], if is_cpu() { 32 } else { 128 });

    let mut conversation = writer.decoder().open();
    assert_eq!(pages(), 0);
    assert_eq!(
        writer.turn(&mut *conversation, prompt, Sampling::GREEDY),
        Ok(expected[0])
    );
    conversation.reserve(block + 1).unwrap();
    assert_eq!((pages(), conversation.size().get()), (2, 2 * page));

    let rest = account.reserve(
        MemoryKind::Outputs,
        pteron_devices::ByteCount::new((1 << 26) - account.used().get() - page + 1),
    );
    assert_eq!(
        conversation.reserve(2 * block + 1).unwrap_err().kind(),
        ErrorKind::Exhausted
    );
    assert_eq!(pages(), 2);
    drop(rest.unwrap());
    assert_eq!(
        writer.turn(&mut *conversation, &expected[..1], Sampling::GREEDY),
        Ok(expected[1])
    );

    conversation.truncate(prompt.len());
    assert_eq!(pages(), 1);
    assert_eq!(
        writer.turn(&mut *conversation, &expected[..3], Sampling::GREEDY),
        Ok(expected[3])
    );
    drop(conversation);
    assert_eq!(pages(), 0);
}

#[test]
fn a_refused_or_cancelled_step_leaves_the_conversation_as_it_was() {
    let mut writer = Writer::new(program("f32"));
    let ([prompt, expected], mut conversation) = (&recorded()[1], writer.decoder().open());
    writer
        .turn(&mut *conversation, prompt, Sampling::GREEDY)
        .unwrap();

    let cold = Sampling {
        temperature: -1.0,
        ..HOT
    };
    for (tokens, sampling, message) in [
        (&[][..], HOT, "a turn takes 1 to 320 tokens, but has 0"),
        (&[320], HOT, "token 320 is not among the model's 320"),
        (
            &[5; 319],
            HOT,
            "the conversation needs 321 tokens, but the model's context holds 320",
        ),
        (&[5], cold, "the temperature must be 0 or more"),
    ] {
        let error = writer
            .turn(&mut *conversation, tokens, sampling)
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().starts_with(message),
            "{error}"
        );
    }

    // On the CPU, this stops after the first layer has written its keys.
    let looks = std::cell::Cell::new(0);
    let turn = Turn {
        conversation: &mut *conversation,
        tokens: &[9, 9],
        sampling: None,
    };
    let cancelled = writer.lane.step(&mut [turn], &|| {
        looks.replace(looks.get() + 1) >= effort(1, 0)
    });
    assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(
        writer.turn(&mut *conversation, &expected[..1], Sampling::GREEDY),
        Ok(expected[1])
    );
}

#[test]
fn only_tokens_come_back_from_the_device() {
    let mut writer = Writer::new(program("8da4w"));
    writer.continuations(&[&[4, 5, 6]], 2, 3, HOT);
    assert_eq!(
        writer.device.transfers().to_host.bytes,
        3 * size_of::<i64>() as u64
    );
}
