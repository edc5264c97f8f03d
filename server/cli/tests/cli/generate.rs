//! `pteron generate`

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use pteron_proto::v1 as pb;
use serde_json::Value;
use tonic::Code;

use crate::client_text::{greedy, text_server};
use crate::fixture::{fixtures, in_project};
use crate::process::{BINARY, assert_has, pteron, signal};
use crate::text_mock::Mock;
use crate::text_mock::Step::{Babble, End, Hang, Say};

fn spawn(command: &mut Command) -> Child {
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command.stderr(Stdio::piped()).spawn().unwrap()
}

fn start(args: &[&str]) -> Child {
    spawn(Command::new(BINARY).arg("generate").args(args))
}

/// The exit status, standard output and standard error.
fn generate(args: &[&str], input: &[u8]) -> (i32, String, String) {
    let mut child = start(args);
    let _ = child.stdin.take().unwrap().write_all(input);
    let (output, text) = (child.wait_with_output().unwrap(), |x| {
        String::from_utf8(x).unwrap()
    });
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

fn json(args: &[&str]) -> Value {
    serde_json::from_str(&pteron(&[&["generate", "--json"], args].concat()).unwrap()).unwrap()
}

/// Reads up to the end of `marker`, and gives all that it read.
fn read_until(child: &mut Child, marker: &str) -> String {
    let mut seen = Vec::new();
    while !seen.ends_with(marker.as_bytes()) {
        let mut byte = [0];
        let read = child.stdout.as_mut().unwrap().read_exact(&mut byte);
        assert!(
            read.is_ok(),
            "no {marker:?} in {:?}",
            String::from_utf8(seen)
        );
        seen.extend(byte);
    }
    String::from_utf8(seen).unwrap()
}

#[test]
fn real_folders_files_and_servers_all_answer_as_transformers_does() {
    let (server, cases) = (text_server(), greedy());
    let folder = in_project("tests/text_models/f32");
    let file = format!("{folder}/model.pte");
    for model in [&[&*folder][..], &[&file], &["f32", "--server", &server.url]] {
        let chat = json(&[model, &["--system", "Be brief.", "Is it raining?"]].concat());
        assert_eq!(
            [&chat["text"], &chat["finish_reason"]],
            [&cases[8].text, "stop_token"]
        );
        assert_eq!(chat["prompt_tokens"], cases[8].prompt_tokens.len());

        let raw = json(&[model, &["--raw", "-n", "64", &cases[3].prompt]].concat());
        assert_eq!(
            [&raw["text"], &raw["finish_reason"]],
            [&cases[3].text, "token_limit"]
        );
    }

    let (status, text, figures) = generate(&[&folder, "--raw"], cases[5].prompt.as_bytes());
    assert_eq!((status, text), (0, format!("{}\n", cases[5].text)));
    assert_has(&figures, "[17 tokens read in ");
    assert_has(&figures, ", 7 generated at ");
}

#[test]
fn real_folders_may_have_any_name_and_versions_that_share_a_tokenizer() {
    let (scratch, case) = (tempfile::tempdir().unwrap(), greedy().remove(5));
    let folder = scratch.path().join("my llama (new)");
    for (from, to) in [
        ("f32/tokenizer.json", "tokenizer.json"),
        ("8da4w/model.pte", "1/model.pte"),
        ("f32/model.pte", "2/model.pte"),
    ] {
        let (from, to) = (
            in_project(&format!("tests/text_models/{from}")),
            folder.join(to),
        );
        std::fs::create_dir_all(to.parent().unwrap()).unwrap();
        std::fs::copy(from, to).unwrap();
    }

    let args = [folder.to_str().unwrap(), &case.prompt, "-n", "64"];
    let newest = json(&args);
    assert_eq!(
        (&newest["version"], &newest["text"]),
        (&2.into(), &case.text.clone().into())
    );
    assert_eq!(
        json(&[&args[..], &["--model-version", "1"]].concat())["version"],
        1
    );
}

#[test]
fn real_mistakes_are_named() {
    let scratch = tempfile::tempdir().unwrap();
    let (model, bare) = (
        in_project("tests/text_models/f32"),
        scratch.path().to_str().unwrap(),
    );
    let fail = |args: &[&str]| pteron(&[&["generate"], args].concat()).unwrap_err();
    let copy = |name| std::fs::copy(format!("{model}/model.pte"), scratch.path().join(name));

    assert_has(&fail(&["absent", "hi"]), "add --server URL");
    assert_has(&fail(&[bare, "hi"]), "holds no .pte file");
    copy("llama.PTE").unwrap();
    assert_has(&fail(&[bare, "hi"]), "tokenizer.json");
    copy("other.pte").unwrap();
    assert_has(&fail(&[bare, "hi"]), "holds both");
    assert_has(
        &fail(&[&format!("{}/add", fixtures()), "hi"]),
        "language model",
    );
    assert_has(&fail(&[&model, "--raw", &"~".repeat(400)]), "320");
    assert_has(&fail(&[&model, "hi", "-t", "-1"]), "temperature");
}

#[test]
fn a_prompt_as_editors_save_it_equals_a_clean_one_and_others_are_refused() {
    let mock = Mock::start(&[&[Say("ok")]]);
    let ask = |input: &[u8]| generate(&["m", "-q", "--server", &mock.url], input);
    for input in ["é\nb", "é\nb\n", "\u{feff}é\r\nb\r\n"] {
        assert_eq!(ask(input.as_bytes()), (0, "ok\n".into(), String::new()));
    }
    for (input, reason) in [
        (&b"\xff\xfeh\0i\0"[..], "not UTF-8"),
        (b"caf\xe9", "not UTF-8"),
        (b"\r\n", "empty"),
        (&vec![b'y'; 17 << 20], "limit of 16 MiB"),
    ] {
        let (status, _, error) = ask(input);
        assert_eq!(status, 1);
        assert_has(&error, reason);
    }
    assert_eq!(mock.chats(), ["user: é\nb"; 3]);
}

#[test]
fn the_flags_reach_the_server_and_a_model_with_no_template_gets_plain_text() {
    let mock = Mock::start(&[&[]]);
    let flags = "base hi -n 5 -t 0.5 --top-k 3 --top-p 0.25 --seed 9 --stop --- --stop x --server";
    json(&[flags.split(' ').collect(), vec![&*mock.url]].concat());
    let (prompt, options) = mock.asked().remove(0);
    assert_eq!(prompt.prompt, Some(pb::prompt::Prompt::Text("hi".into())));
    let expected = pb::GenerateOptions {
        max_new_tokens: Some(5),
        temperature: Some(0.5),
        top_k: 3,
        top_p: Some(0.25),
        seed: Some(9),
        stop_strings: vec!["---".into(), "x".into()],
        ..Default::default()
    };
    assert_eq!(options, expected);

    let error = pteron(&[
        "generate", "base", "hi", "--system", "x", "--server", &mock.url,
    ]);
    assert_has(&error.unwrap_err(), "--system needs a chat template");
}

#[test]
fn neither_text_nor_json_nor_an_error_can_control_a_terminal() {
    const HOSTILE: &str = "a\u{1b}]0;b\u{7}\u{9b}2J\u{8}\u{7f}\r\n\tc";
    let mock = Mock::start(&[&[Say(HOSTILE)], &[Say(HOSTILE), End(Code::Internal)]]);
    let line = generate(&["m", "hi", "--json", "--server", &mock.url], b"").1;
    assert!(!line.trim_end().contains(char::is_control), "{line:?}");
    assert_eq!(
        serde_json::from_str::<Value>(&line).unwrap()["text"],
        HOSTILE
    );

    assert_eq!(
        generate(&["m", "hi", "--server", &mock.url], b""),
        (
            1,
            "a?]0;b??2J??\n\tc\n".into(),
            "error: as?[2J scripted\n".into()
        )
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_closed_pipe_or_an_interrupt_ends_it_quietly_and_frees_the_server() {
    let mock = Mock::start(&[&[Babble("word ")], &[Say("word "), Hang]]);
    let mut child = start(&["m", "hi", "--server", &mock.url]);
    read_until(&mut child, "word ");
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
    mock.wait_until_cancelled(1);

    // If the tests are a shell's background job, what they start would ignore the signal.
    let command = [
        "--default-signal=INT",
        BINARY,
        "generate",
        "m",
        "hi",
        "--server",
        &mock.url,
    ];
    let mut child = spawn(Command::new("env").args(command));
    read_until(&mut child, "word ");
    signal(&child, "INT");
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.success(), output.stderr), (false, vec![]));
    mock.wait_until_cancelled(2);
}

/// util-linux's `script` lends it a terminal.
#[cfg(target_os = "linux")]
#[test]
fn a_terminal_gets_a_chat_that_outlives_an_interrupt_and_a_lost_session() {
    let mock = Mock::start(&[
        &[Say("one")],
        &[Say("two"), Hang],
        &[End(Code::Unavailable)],
        &[Say("three")],
        &[Say("cut"), End(Code::Unavailable)],
        &[Say("five")],
    ]);
    let command = r#"exec "$BINARY" generate m --system S --server "$URL""#;
    let mut script = Command::new("script");
    script
        .args(["-qec", command, "/dev/null"])
        .env("SHELL", "/bin/sh");
    let mut child = spawn(script.env("BINARY", BINARY).env("URL", &mock.url));

    for (keys, marker, shown) in [
        ("", "> ", "/reset"),
        ("a\n", "> ", "one\r\n"),
        ("b\n", "two", ""),
        ("\u{3}", "> ", "stopped]"),
        ("c\n", "> ", "three\r\n"),
        ("d\n", "> ", "cut\r\nerror: the session has ended"),
        ("/reset\n", "> ", ""),
        ("e\n", "> ", "five\r\n"),
        ("\u{4}", "\n", ""),
    ] {
        child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(keys.as_bytes())
            .unwrap();
        assert_has(&read_until(&mut child, marker), shown);
    }
    assert!(child.wait().unwrap().success());

    let replayed = "system: S, user: a, assistant: one, user: b, assistant: two, user: c";
    assert_eq!(
        mock.chats(),
        [
            "system: S, user: a",
            "user: b",
            "user: c",
            replayed,
            "user: d",
            "system: S, user: e"
        ]
    );
}
