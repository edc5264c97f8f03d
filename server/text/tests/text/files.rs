use super::*;

const TEMPLATE: &str =
    "{% for m in messages %}\n{{ bos_token }}{{ m.content + '\n' }}\n{% endfor %}\n";

fn hello(config: Option<Value>, template: Option<&str>) -> Result<String> {
    let config = config.map(|config| config.to_string());
    shown(
        &*open(BYTES, config.as_deref(), template)?,
        chat(&[("user", "Hi")]),
    )
}

#[test]
fn a_template_is_found_in_each_of_its_places_and_the_file_wins() {
    let token = json!({"__type": "AddedToken", "content": "<|pad|>"});
    let named =
        json!([{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]);
    for (config, template) in [
        (
            json!({"bos_token": "<|pad|>", "chat_template": TEMPLATE}),
            None,
        ),
        (
            json!({"bos_token": token, "chat_template": named, "unk_token": null}),
            None,
        ),
        (
            json!({"bos_token": "<|pad|>", "chat_template": "no"}),
            Some(TEMPLATE),
        ),
    ] {
        assert_eq!(hello(Some(config), template).unwrap(), "<|pad|>Hi\n\n");
    }
    assert_eq!(hello(None, Some(TEMPLATE)).unwrap(), "<|open|>Hi\n\n");
}

#[test]
fn files_as_windows_saves_them_are_the_same_files() {
    let saved = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let tokenizer = open(&saved(BYTES), Some(&saved(CONFIG)), Some(&saved(TEMPLATE))).unwrap();
    assert_eq!(
        shown(&tokenizer, chat(&[("user", "Hi")])).unwrap(),
        "<|open|>Hi\n\n"
    );

    let files = Files {
        tokenizer: BYTES.as_bytes(),
        config: None,
        template: Some(b"\xff\xfeH\0i\0"),
    };
    assert_refused(
        Tokenizer::new(files, vocabulary()),
        Error::Damaged,
        "chat_template.jinja is not UTF-8",
    );
}

#[test]
fn a_damaged_file_is_named() {
    for (tokenizer, config, template, problem) in [
        (&BYTES[..900], None, None, "tokenizer.json: EOF"),
        (
            BYTES,
            Some("{\"a\": 1,}"),
            None,
            "tokenizer_config.json: trailing comma at line 1",
        ),
        (
            BYTES,
            Some("{\"chat_template\": []}"),
            None,
            "one named default",
        ),
        (
            BYTES,
            None,
            Some("\n{% if x %}"),
            "chat_template.jinja: unexpected end of input",
        ),
        (BYTES, None, Some(" \n"), "chat_template.jinja is empty"),
    ] {
        assert_refused(open(tokenizer, config, template), Error::Damaged, problem);
    }
}

#[test]
fn another_models_tokenizer_is_refused_but_padding_is_not() {
    let fit = |size, stop_tokens: &[u32]| {
        let files = Files {
            tokenizer: BYTES.as_bytes(),
            config: Some(CONFIG.as_bytes()),
            template: None,
        };
        let stop_tokens = stop_tokens.into();
        Tokenizer::new(
            files,
            Vocabulary {
                size,
                stop_tokens,
                ..vocabulary()
            },
        )
    };
    assert_refused(
        fit(319, &[STOP]),
        Error::Damaged,
        "it has 320 tokens, and the program has 319",
    );
    assert_refused(
        fit(32000, &[STOP]),
        Error::Damaged,
        "it has 320 tokens, and the program has 32000",
    );
    assert_refused(
        fit(320, &[274]),
        Error::Damaged,
        "token 274, which here is the ordinary text \"The\"",
    );
    assert_eq!(fit(384, &[]).unwrap().vocabulary().stop_tokens, [STOP]);
}

#[test]
fn the_program_and_the_configuration_each_supply_the_tokens_that_the_other_lacks() {
    assert_eq!(
        hello(Some(json!({})), Some(TEMPLATE)).unwrap(),
        "<|open|>Hi\n\n"
    );
    assert_eq!(
        hello(Some(json!({"bos_token": null})), Some(TEMPLATE)).unwrap(),
        "Hi\n\n"
    );
    let tokenizer = open(BYTES, Some(r#"{"eos_token": "<|pad|>"}"#), None).unwrap();
    assert_eq!(tokenizer.vocabulary().stop_tokens, [STOP, 0]);
}
