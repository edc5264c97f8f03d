use pteron_text::Answer;

use super::*;

/// The text that each token gives, and then what the end does.
fn pieces(
    tokenizer: &Arc<Tokenizer>,
    context: &Context,
    tokens: &[u32],
    stops: &[&str],
) -> Vec<String> {
    let stops = stops.iter().map(|&stop| stop.into()).collect();
    let mut answer = Answer::new(tokenizer.clone(), context, stops).unwrap();
    let mut pieces = Vec::new();
    for &token in tokens {
        pieces.push(answer.push(token).unwrap());
        if answer.stopped_by().is_some() {
            break;
        }
    }
    pieces.push(answer.finish());
    pieces
}

fn bytes(bytes: &[u8]) -> Vec<u32> {
    bytes.iter().map(|&byte| 3 + u32::from(byte)).collect()
}

#[test]
fn the_pieces_add_up_to_what_transformers_decodes() {
    for case in recorded() {
        let tokens = ids(&case["tokens"]);
        let tokens = tokens.split(|&token| token == STOP).next().unwrap();
        let text = pieces(&by_bytes(), &Context::default(), tokens, &[]).concat();
        assert_eq!(
            text,
            case["text"].as_str().unwrap().trim_end_matches('\u{fffd}')
        );
    }
}

#[test]
fn a_character_comes_whole_with_its_last_byte_and_half_of_one_never() {
    let (tokenizer, empty) = (by_bytes(), Context::default());
    let tokens = first(&tokenizer, text("é🪶川")).unwrap().tokens().to_vec();
    let expected = ["", "é", "", "", "", "🪶", "", "", ""];
    assert_eq!(pieces(&tokenizer, &empty, &tokens[..8], &[]), expected);
    assert_eq!(
        pieces(&by_pieces(), &empty, &bytes(&"é🪶川".as_bytes()[..8]), &[]),
        expected
    );
}

#[test]
fn a_stray_byte_spoils_nothing_that_came_before_or_comes_after() {
    let tokens = [
        bytes(b"\xc3\xa9\xff"),
        vec![SPACE_A],
        bytes("川".as_bytes()),
    ]
    .concat();
    let text = pieces(&by_pieces(), &Context::default(), &tokens, &[]).concat();
    assert_eq!(text, "é\u{fffd} a川");

    let noise = pieces(&by_pieces(), &Context::default(), &bytes(&[0xff; 40]), &[]);
    assert_eq!(noise.concat(), "\u{fffd}".repeat(32));
}

#[test]
fn text_runs_on_from_its_prompt_but_a_new_message_has_no_leading_space() {
    let (tokenizer, tokens) = (by_pieces(), [SPACE_A, START, 300, SPACE_B]);
    let after = |prompt| {
        pieces(
            &tokenizer,
            &first(&tokenizer, prompt).unwrap(),
            &tokens,
            &[],
        )
    };
    assert_eq!(after(text("b")), [" a", "", "", " b", ""]);
    assert_eq!(after(chat(&[("user", "b")])), ["a", "", "", " b", ""]);
}

#[test]
fn a_character_that_one_turn_began_comes_whole_in_the_next() {
    let (tokenizer, tokens) = (by_pieces(), bytes("川".as_bytes()));
    for prompt in [text("a"), chat(&[("user", "a")])] {
        let mut context = first(&tokenizer, prompt).unwrap();
        context.add_answer(&tokens[..2], "", false);
        assert_eq!(pieces(&tokenizer, &context, &tokens[2..], &[]), ["川", ""]);
    }
}

#[test]
fn no_part_of_a_stop_string_is_given_and_a_false_start_is() {
    let give = |text: &str, stops: &[&str]| {
        pieces(
            &by_pieces(),
            &Context::default(),
            &bytes(text.as_bytes()),
            stops,
        )
        .join("|")
    };
    assert_eq!(give("xENDy", &["END"]), "x||||");
    assert_eq!(give("ENxEEND", &["END"]), "||ENx||E|||");
    assert_eq!(give("xEN", &["END"]), "x|||EN");
    assert_eq!(give("aé!", &["é!"]), "a||||");
    assert_eq!(give("abcd", &["abcd", "bc"]), "||a|");
}

#[test]
fn a_stop_string_may_lie_within_one_token() {
    let tokenizer = by_bytes();
    let tokens = first(&tokenizer, text(" heron")).unwrap().tokens().to_vec();
    let given = pieces(&tokenizer, &Context::default(), &tokens, &["hero", "er"]);
    assert_eq!(given, [" h", ""]);
}

#[test]
fn nothing_of_a_prompt_comes_out_in_its_answer_wherever_it_ends() {
    let whole = "a 川を渡る🪶\n\u{fffd}";
    for (tokenizer, c) in [(by_pieces(), 3 + 99), (by_bytes(), 69)] {
        for (at, last) in whole.char_indices() {
            let prompt = &whole[..at + last.len_utf8()];
            let as_text = first(&tokenizer, text(prompt)).unwrap();
            assert_eq!(
                pieces(&tokenizer, &as_text, &[c], &[]),
                ["c", ""],
                "{prompt}"
            );

            // As tokens, a real U+FFFD can't be told from half a character.
            if last != '\u{fffd}' {
                let as_tokens = first(&tokenizer, Prompt::Tokens(as_text.tokens().into())).unwrap();
                assert_eq!(
                    pieces(&tokenizer, &as_tokens, &[c], &[]),
                    ["c", ""],
                    "{prompt}"
                );
            }
        }
    }
}
