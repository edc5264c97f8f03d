use super::*;
use crate::fake::text::POISON;

#[tokio::test]
async fn a_prompt_past_the_context_is_refused_with_both_numbers_and_never_runs() {
    let (folder, probe) = folder("");
    let pool = folder.pool().await;
    let refused = pool.generate(model("m"), Prompt::Tokens(tokens(0, 1234)), up_to(1));
    let problem = "m: the prompt has 1234 tokens, but the context is limited to 1000";
    assert_refused(refused.await.map(drop), Reason::PromptTooLong, problem);
    assert_eq!((probe.steps.seen().len(), pool.models()[0].waiting), (0, 0));
}

#[tokio::test]
async fn settings_that_make_no_sense_are_refused_by_name() {
    let (folder, _) = folder("");
    let pool = folder.pool().await;
    type Change = fn(&mut TextOptions);
    for (change, problem) in [
        (
            (|it| it.sampling.temperature = -1.0) as Change,
            "temperature is -1",
        ),
        (
            |it| it.sampling.temperature = f32::NAN,
            "temperature is NaN",
        ),
        (
            |it| it.sampling.temperature = f32::INFINITY,
            "temperature is inf",
        ),
        (|it| it.sampling.top_p = 1.5, "top_p is 1.5"),
        (
            |it| it.stop = vec![String::new()],
            "stop has an empty string",
        ),
        (
            |it| it.stop = vec!["a".into(); 33],
            "33 strings, but the limit is 32",
        ),
        (
            |it| it.stop = vec!["a".repeat(257)],
            "257 bytes, but the limit is 256",
        ),
    ] {
        let mut options = up_to(1);
        change(&mut options);
        let refused = pool.generate(model("m"), Prompt::Tokens(vec![5]), options);
        assert_refused(refused.await.map(drop), Reason::InvalidInput, problem);
    }
}

#[tokio::test]
async fn a_caller_that_leaves_frees_its_cache_before_the_next_step() {
    let (folder, probe) = folder("cache_each=10");
    let pool = folder.pool().await;
    probe.steps.hold();
    let stays = begin(&pool, &[5], 20).await;
    probe.steps.run(0).await;
    let leaves = begin(&pool, &tokens(0, 50), 20).await;
    probe.steps.run(2).await;
    assert_eq!(cached(&pool), 30 + 510);

    drop(leaves);
    probe.steps.run(1).await;
    assert_eq!(cached(&pool), 40);
    probe.steps.release();
    assert_eq!(text(stays).await, letters(&[5], 20));
    assert_eq!((&*probe.steps.seen()[3], cached(&pool)), (&[1][..], 0));
}

#[tokio::test]
async fn a_caller_that_does_not_read_holds_neither_the_lane_nor_a_cache() {
    let (folder, _) = folder("cache_each=10");
    let pool = folder.pool().await;
    let slow = begin(&pool, &[5], 500).await;
    assert_eq!(
        text(begin(&pool, &[6], 600).await).await,
        letters(&[6], 600)
    );
    assert_eq!(cached(&pool), 0);
    assert_eq!(text(slow).await, letters(&[5], 500));
}

#[tokio::test]
async fn a_deadline_ends_a_generation_whether_or_not_it_is_being_read() {
    let (folder, probe) = folder("cache_each=10");
    let pool = folder.pool().await;
    let options = TextOptions {
        timeout: Some(Duration::from_secs(100)),
        ..up_to(50)
    };
    let ask = || pool.generate(model("m"), Prompt::Tokens(vec![5]), options.clone());
    probe.steps.hold();
    let (watched, unread) = (ask().await.unwrap(), ask().await.unwrap());
    probe.steps.run(3).await;

    pass_seconds(101).await;
    assert_refused(read(watched).await, Reason::DeadlineExceeded, "timeout");
    probe.steps.release();
    until(|| cached(&pool) == 0).await;
    assert_eq!(probe.steps.seen().len(), 4);
    assert_refused(read(unread).await, Reason::DeadlineExceeded, "timeout");
}

#[tokio::test]
async fn a_panic_fails_those_in_its_step_and_a_conversation_goes_on_as_it_was() {
    let (folder, probe) = folder("cache_each=10");
    let pool = folder.pool().await;
    let conversation = open(&pool).await;
    turn(&pool, &conversation, &[5, 6], up_to(0)).await.unwrap();

    probe.steps.hold();
    let failing = pool
        .generate_in(&conversation, Prompt::Tokens(vec![9]), up_to(9))
        .await;
    probe.steps.run(2).await;
    let later = begin(&pool, &[7], 3).await;
    probe.steps.panic_next();
    probe.steps.release();

    assert_refused(
        read(failing.unwrap()).await,
        Reason::Internal,
        "the kernel's own fault",
    );
    assert_eq!(text(later).await, letters(&[7], 3));
    let (text, _) = turn(&pool, &conversation, &[8], up_to(3)).await.unwrap();
    assert_eq!(text, letters(&[5, 6, 8], 3));
}

#[tokio::test]
async fn a_prompt_that_breaks_the_model_fails_alone() {
    let (folder, probe) = folder("");
    let pool = folder.pool().await;
    probe.steps.hold();
    let before = begin(&pool, &[5], 9).await;
    probe.steps.run(0).await;
    let (poisoned, after) = (
        begin(&pool, &[POISON], 9).await,
        begin(&pool, &[6], 9).await,
    );
    probe.steps.release();

    assert_refused(read(poisoned).await, Reason::InvalidInput, "out of range");
    assert_eq!(
        (text(before).await, text(after).await),
        (letters(&[5], 9), letters(&[6], 9))
    );
}

#[tokio::test]
async fn when_its_device_fails_a_generation_goes_on_elsewhere_unless_it_is_tied_there() {
    let (folder, probe) = folder("");
    let pool = folder.pool_with(devices(&["sim:0", "cpu"])).await;
    let (conversation, prompt) = (open(&pool).await, || Prompt::Tokens(vec![5]));
    let pinned = Target {
        device: Some("sim:0"),
        ..model("m")
    };
    probe.steps.hold();
    let mut free = begin(&pool, &[5], 20).await;
    let pinned = pool.generate(pinned, prompt(), up_to(20)).await.unwrap();
    let in_session = pool
        .generate_in(&conversation, prompt(), up_to(20))
        .await
        .unwrap();
    probe.steps.run(5).await;
    probe.fail_next_device();
    probe.steps.release();

    let mut text = String::new();
    while let Output::Chunk(chunk) = free.next().await.unwrap() {
        text += &chunk.text;
    }
    assert_eq!((text, free.device()), (letters(&[5], 20), "cpu"));
    assert_refused(read(pinned).await, Reason::DeviceLost, "the bus fell off");
    assert_refused(
        read(in_session).await,
        Reason::SessionLost,
        "its device has failed",
    );
}

#[tokio::test]
async fn what_has_begun_finishes_on_its_files_when_they_are_replaced_or_unloaded() {
    let (folder, probe) = folder("weights=1000 cache_each=10");
    let pool = folder
        .pool_with(PoolOptions {
            warm_up: false,
            ..PoolOptions::default()
        })
        .await;
    let conversation = open(&pool).await;
    probe.steps.hold();
    let generation = begin(&pool, &[5], 20).await;
    probe.steps.run(5).await;

    folder.write("m/model.pte", "fake context=1000 scale=1");
    pool.load(model("m")).await.unwrap();
    let newer = begin(&pool, &[5], 20).await;
    pool.unload("m", None).await.unwrap();
    probe.steps.release();

    let old = letters(&[5], 20);
    assert_eq!(text(generation).await, old);
    assert_ne!(text(newer).await, old);
    assert_eq!(
        turn(&pool, &conversation, &[5], up_to(20)).await.unwrap().0,
        old
    );
    drop(conversation);
    until(|| used(&pool) == 0).await;
    assert!(pool.leaks().is_empty());
}
