use super::*;

const PROGRAM: &str = "fake context=100 scale=2";

async fn echo(pool: &Pool, name: &str, version: Option<u64>) -> Result<String> {
    let target = Target {
        version,
        ..model(name)
    };
    let message = pteron_pool::Message {
        role: "user".into(),
        content: "Hi".into(),
    };
    let options = TextOptions {
        echo: true,
        ..up_to(0)
    };
    Ok(read(
        pool.generate(target, Prompt::Chat(vec![message]), options)
            .await?,
    )
    .await?
    .0)
}

#[tokio::test]
async fn without_a_tokenizer_a_language_model_serves_tensors_and_says_why_it_writes_no_text() {
    let folder = Folder::with(&[("m/model.pte", PROGRAM), ("m/tokenizer.model", "")]);
    let pool = folder.pool().await;
    assert_eq!(call(&pool, "m", 4.0).await, Ok(8.0));

    let problem = "it has no tokenizer; put the model's tokenizer.json beside the program";
    assert_refused(echo(&pool, "m", None).await, Reason::NotATextModel, problem);
    let conversation = pool.open_conversation(model("m"), &Holder::default()).await;
    assert_refused(conversation.map(drop), Reason::NotATextModel, problem);
    assert_eq!(pool.models()[0].text_problem.as_deref(), Some(problem));
    assert!(pool.sessions().is_empty());
}

#[tokio::test]
async fn the_tokenizer_of_any_other_model_is_not_read() {
    let folder = Folder::with(&[("m/model.pte", "fake scale=2"), ("m/tokenizer.json", "{")]);
    let pool = folder.pool().await;
    assert_refused(
        echo(&pool, "m", None).await,
        Reason::NotATextModel,
        "not a language model",
    );
    assert_eq!(call(&pool, "m", 4.0).await, Ok(8.0));
    let status = &pool.models()[0];
    assert!(status.text_problem.is_none() && !status.seems_to_generate);
}

#[tokio::test]
async fn a_damaged_or_mismatched_tokenizer_fails_the_load() {
    let larger = TOKENIZER.replacen("\"vocab\":{", "\"vocab\":{\"extra\":320,", 1);
    for (tokenizer, problem) in [
        ("{", "tokenizer.json: EOF"),
        (
            &larger,
            "tokenizer.json is not this program's: it has 321 tokens, and the program has 320",
        ),
    ] {
        let folder = Folder::with(&[("m/model.pte", PROGRAM), ("m/tokenizer.json", tokenizer)]);
        let pool = folder.pool().await;
        assert_refused(pool.load(model("m")).await, Reason::DamagedModel, problem);
        assert!(pool.models()[0].problem.as_ref().unwrap().contains(problem));
        assert_eq!(used(&pool), 0);
    }
}

#[tokio::test]
async fn versions_share_the_files_above_them_and_loose_programs_those_beside_them() {
    let folder = Folder::with(&[
        ("m/tokenizer.json", TOKENIZER),
        ("m/chat_template.jinja", "shared"),
        ("m/1/model.pte", PROGRAM),
        ("m/2/model.pte", PROGRAM),
        ("m/2/chat_template.jinja", "own"),
        ("a.pte", PROGRAM),
        ("b.pte", PROGRAM),
        ("tokenizer.json", TOKENIZER),
        ("chat_template.jinja", "loose"),
        ("c/model.pte", PROGRAM),
    ]);
    let pool = folder.pool().await;
    for (name, version, expected) in [
        ("m", 1, "shared"),
        ("m", 2, "own"),
        ("a", 1, "loose"),
        ("b", 1, "loose"),
    ] {
        assert_eq!(echo(&pool, name, Some(version)).await.unwrap(), expected);
    }
    assert_refused(
        echo(&pool, "c", None).await,
        Reason::NotATextModel,
        "no tokenizer",
    );
}

#[tokio::test]
async fn a_changed_file_is_taken_up_and_a_damaged_one_leaves_the_old_serving() {
    let folder = Folder::with(&[("m/model.pte", PROGRAM), ("m/chat_template.jinja", "first")]);
    let pool = folder.pool().await;
    pool.load_all().await;
    for (file, text, expected) in [
        ("m/tokenizer.json", TOKENIZER, "first"),
        ("m/chat_template.jinja", "second", "second"),
        ("m/tokenizer.json", "{", "second"),
    ] {
        folder.write(file, text);
        pool.poll().await.unwrap();
        pool.poll().await.unwrap();
        assert_eq!(echo(&pool, "m", None).await.unwrap(), expected);
    }
    assert!(pool.models()[0].problem.is_some());
}
