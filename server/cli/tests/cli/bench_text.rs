//! `pteron bench --generate`

use pteron_proto::v1 as pb;

use crate::bench::{bench, number};
use crate::client_text::text_server;
use crate::process::{assert_has, pteron};
use crate::text_mock::Mock;
use crate::text_mock::Step::{Pause, Say};

/// The first answer is for the tester's trial, which asks for one token.
fn paced(first: u64, between: u64) -> (Mock, String) {
    let answer = [
        Pause(first),
        Say("a"),
        Pause(between),
        Say("b"),
        Pause(between),
        Say("c"),
    ];
    let mock = Mock::start(&[&[Say("a")], &answer]);
    let flags = format!(
        "m --generate --prompt-tokens 9 --output-tokens 3 --server {}",
        mock.url
    );
    (mock, flags)
}

#[test]
fn real_models_generate_the_lengths_that_were_set() {
    let (server, folder) = (text_server(), tempfile::tempdir().unwrap());
    let flags = format!(
        "f32 8da4w:1 --generate --prompt-tokens 16 --server {}",
        server.url
    );
    let results = bench(&format!("{flags} --output-tokens 8 -c 1,4 -d 1s")).unwrap();
    assert_eq!(results["generate"]["output_tokens"], 8);
    for run in results["runs"].as_array().unwrap() {
        assert!(
            run["failed"] == 0 && number(&run["answered"]) > 0.0,
            "{run}"
        );
        assert!(number(&run["tokens_per_second"]) >= 8.0 * number(&run["throughput"]));
        assert!(number(&run["first_token_ms"]["max"]) <= number(&run["latency_ms"]["max"]));
    }

    let plot = folder.path().join("plot.svg");
    let command = format!(
        "bench {flags} --output-tokens 2 -r 20 -d 1s --warm-up 0s --plot {}",
        plot.display()
    );
    let table = pteron(&command.split(' ').collect::<Vec<_>>()).unwrap();
    assert_has(&table, "TOKENS/S");
    assert_has(
        &std::fs::read_to_string(plot).unwrap(),
        "Time between tokens in ms",
    );

    let error = bench(&format!("{flags} --output-tokens 305")).unwrap_err();
    assert_has(
        &error,
        "f32 holds 320 tokens, fewer than --prompt-tokens 16 and --output-tokens 305",
    );
}

#[test]
fn the_first_token_and_the_gaps_are_timed_apart_and_each_prompt_is_new() {
    let (mock, flags) = paced(300, 20);
    let results = bench(&format!("{flags} -c 2 -d 2s --parameter temperature=0.5")).unwrap();
    let median = |key: &str| number(&results["runs"][0][key]["p50"]);
    assert!(median("first_token_ms") >= 300.0, "{results}");
    assert!(
        (10.0..300.0).contains(&median("between_tokens_ms")),
        "{results}"
    );

    let asked = &mock.asked()[1..];
    assert_ne!(asked[0].0, asked[1].0);
    for (prompt, options) in asked {
        let Some(pb::prompt::Prompt::Tokens(tokens)) = &prompt.prompt else {
            panic!("{prompt:?}");
        };
        assert!(tokens.ids.len() == 9 && tokens.ids.iter().all(|&id| id < 50));
        assert_eq!(
            (
                options.max_new_tokens,
                options.ignore_stop_tokens,
                options.temperature()
            ),
            (Some(3), true, 0.5)
        );
    }
}

#[test]
fn a_search_holds_each_target_to_its_own_time_and_a_short_answer_is_a_failure() {
    for (first, between, target) in [(100, 0, "first-token"), (0, 100, "between-tokens")] {
        let (_mock, flags) = paced(first, between);
        let error = bench(&format!("{flags} -d 300ms --p99-{target} 50ms")).unwrap_err();
        assert_has(&error, "no rate that was tried met the target");
    }

    let (_mock, flags) = paced(0, 0);
    let flags = flags.replace("--output-tokens 3", "--output-tokens 4");
    assert_has(
        &bench(&format!("{flags} --parameter n=2")).unwrap_err(),
        "top_p and device, not",
    );
    assert_has(
        &bench(&format!("{flags} -c 1 -d 100ms")).unwrap_err(),
        "no call was answered",
    );
}
