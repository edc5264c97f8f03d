use pteron_pool::Message;

use super::*;

#[tokio::test]
async fn a_context_carries_over_and_only_what_is_new_is_read() {
    let (folder, probe) = folder("cache_each=10");
    let pool = folder.pool().await;
    let conversation = open(&pool).await;
    assert_eq!(cached(&pool), 0);

    let (_, prefill) = turn(&pool, &conversation, &tokens(0, 30), up_to(0))
        .await
        .unwrap();
    let (first, _) = turn(&pool, &conversation, &[], up_to(2)).await.unwrap();
    let (second, finish) = turn(&pool, &conversation, &[5, 6], up_to(1)).await.unwrap();
    assert_eq!(first, letters(&tokens(0, 30), 2));
    assert_eq!(
        second,
        letters(&[tokens(0, 30), spelt(&first), vec![5, 6]].concat(), 1)
    );
    assert_eq!(
        (
            prefill.context_tokens,
            finish.prompt_tokens,
            finish.context_tokens
        ),
        (30, 2, 35)
    );
    assert_eq!(probe.steps.seen(), [[30], [1], [1], [3]]);

    conversation.reset().await.unwrap();
    assert_eq!(cached(&pool), 0);
    let (_, nothing) = turn(&pool, &conversation, &[], up_to(0)).await.unwrap();
    assert_eq!(nothing.context_tokens, 0);
    assert_eq!(
        turn(&pool, &conversation, &[5], up_to(4)).await.unwrap().0,
        letters(&[5], 4)
    );
}

#[tokio::test]
async fn a_chat_turn_by_turn_is_answered_as_the_whole_chat_would_be() {
    let (folder, _) = folder("");
    let pool = folder.pool().await;
    let (conversation, mut whole) = (open(&pool).await, Vec::new());
    let message = |role: &str, content: &str| Message {
        role: role.into(),
        content: content.into(),
    };
    for question in ["Who?", "Where?", "Why?"] {
        whole.push(message("user", question));
        let new = Prompt::Chat(vec![message("user", question)]);
        let in_turns = pool.generate_in(&conversation, new, up_to(100)).await;
        let at_once = pool
            .generate(model("m"), Prompt::Chat(whole.clone()), up_to(100))
            .await;
        let answer = text(in_turns.unwrap()).await;
        assert_eq!(answer, text(at_once.unwrap()).await);
        whole.push(message("assistant", &answer));
    }
}

#[tokio::test]
async fn a_stopped_turn_keeps_what_was_read_of_it_and_a_failed_one_nothing() {
    let (folder, _) = folder("");
    let pool = folder.pool().await;
    let conversation = open(&pool).await;
    let ask = |prompt| pool.generate_in(&conversation, Prompt::Tokens(prompt), up_to(500));

    let mut stopped = ask(vec![5]).await.unwrap();
    stopped.next().await.unwrap();
    stopped.next().await.unwrap();
    stopped.stop();
    let (_, finish) = read(stopped).await.unwrap();
    assert_eq!(
        (finish.reason, finish.context_tokens),
        (FinishReason::Stopped, 3)
    );

    assert_refused(
        ask(tokens(0, 997)).await.map(drop),
        Reason::PromptTooLong,
        "on top of the 3",
    );
    let mut dropped = ask(vec![6]).await.unwrap();
    dropped.next().await.unwrap();
    drop(dropped);
    assert_eq!(
        turn(&pool, &conversation, &[], up_to(8)).await.unwrap().0,
        letters(&[5], 10)[2..]
    );
}

#[tokio::test]
async fn a_conversation_is_a_session_with_its_cap_and_its_timeout() {
    let (folder, _) = folder("cache_each=10 state=1000000");
    let pool = folder
        .pool_with(PoolOptions {
            max_sessions: 1,
            ..PoolOptions::default()
        })
        .await;
    let (conversation, holder) = (open(&pool).await, Holder::default());
    turn(&pool, &conversation, &[5, 6], up_to(0)).await.unwrap();
    assert_eq!(cached(&pool), 20);
    let second = pool.open_conversation(model("m"), &holder).await;
    assert_refused(second.map(drop), Reason::TooManySessions, "--max-sessions");

    pass_seconds(601).await;
    pool.tidy().await;
    assert_eq!(cached(&pool), 0);
    assert_refused(
        turn(&pool, &conversation, &[5], up_to(1)).await,
        Reason::SessionLost,
        "idle",
    );
}

#[tokio::test]
async fn a_cache_that_cannot_be_wound_back_is_read_again_in_chunks() {
    let (folder, probe) = folder("recurrent=1");
    let (pool, prompt) = (folder.pool().await, tokens(0, 300));
    let conversation = open(&pool).await;
    turn(&pool, &conversation, &prompt, up_to(0)).await.unwrap();
    let (text, _) = turn(&pool, &conversation, &[], up_to(2)).await.unwrap();
    assert_eq!(text, letters(&prompt, 2));
    assert_eq!(probe.steps.seen(), [[256], [44], [256], [44], [1]]);
}

#[tokio::test]
async fn a_generation_counts_against_its_callers_sessions_but_a_turn_does_not_again() {
    let (folder, _) = folder("");
    let pool = folder.pool().await;
    let holder = Holder {
        name: "app".into(),
        max_sessions: Some(2),
    };
    let options = TextOptions {
        holder: holder.clone(),
        ..up_to(1)
    };
    let ask = || pool.generate(model("m"), Prompt::Tokens(vec![5]), options.clone());
    let conversation = pool.open_conversation(model("m"), &holder).await.unwrap();
    let first = ask().await.unwrap();
    assert_refused(
        ask().await.map(drop),
        Reason::SessionQuota,
        "--caller-sessions",
    );
    turn(&pool, &conversation, &[5], options.clone())
        .await
        .unwrap();
    read(begin(&pool, &[5], 1).await).await.unwrap();

    read(first).await.unwrap();
    read(ask().await.unwrap()).await.unwrap();
}
