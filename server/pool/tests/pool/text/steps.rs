use pteron_pool::Priority;

use super::*;

#[tokio::test]
async fn generations_share_steps_and_each_gets_its_own_answer() {
    let (folder, probe) = folder("");
    let pool = folder.pool().await;
    probe.steps.hold();
    let mut all = vec![begin(&pool, &tokens(0, 2), 5).await];
    probe.steps.run(0).await;
    for which in 1..3 {
        all.push(begin(&pool, &tokens(which, 2 + which as usize), 3).await);
    }
    probe.steps.run(2).await;
    assert_eq!(pool.models()[0].generating, 3);
    probe.steps.release();

    for (which, (generation, count)) in all.into_iter().zip([5, 3, 3]).enumerate() {
        assert_eq!(
            text(generation).await,
            letters(&tokens(which as u32, 2 + which), count)
        );
    }
    assert_eq!(
        probe.steps.seen(),
        [&[2][..], &[1, 3, 4], &[1, 1, 1], &[1, 1, 1], &[1]]
    );
    let status = &pool.models()[0];
    let statistics = &status.statistics;
    assert_eq!(
        (statistics.prompt_tokens, statistics.generated_tokens),
        (9, 11)
    );
    assert_eq!(
        (
            status.generating,
            statistics.success.count,
            statistics.runs()
        ),
        (0, 3, 5)
    );
}

#[tokio::test]
async fn a_long_prompt_is_read_in_chunks_that_are_smaller_while_others_decode() {
    let (folder, probe) = folder("chunk=200");
    let (pool, long) = (folder.pool().await, tokens(1, 450));
    assert_eq!(text(begin(&pool, &long, 1).await).await, letters(&long, 1));

    probe.steps.hold();
    let short = begin(&pool, &[5], 4).await;
    probe.steps.run(0).await;
    let later = begin(&pool, &long, 1).await;
    probe.steps.release();
    assert_eq!(text(short).await, letters(&[5], 4));
    assert_eq!(text(later).await, letters(&long, 1));

    let (alone, beside) = (
        [&[200][..], &[200], &[50]],
        [&[1][..], &[1, 64], &[1, 64], &[1, 64], &[200], &[58]],
    );
    assert_eq!(probe.steps.seen(), [&alone[..], &beside].concat());
}

#[tokio::test]
async fn those_past_the_batchs_limit_wait_by_priority_in_a_bounded_queue() {
    let (folder, probe) = folder("");
    let options = PoolOptions {
        max_batch: 1,
        max_queue: 2,
        ..PoolOptions::default()
    };
    let pool = folder.pool_with(options).await;
    let ask = |count, priority| {
        let options = TextOptions {
            priority,
            ..up_to(2)
        };
        pool.generate(model("m"), Prompt::Tokens(tokens(0, count)), options)
    };
    probe.steps.hold();
    let first = ask(2, Priority::Normal).await;
    probe.steps.run(0).await;
    let all = [
        first,
        ask(3, Priority::Normal).await,
        ask(4, Priority::High).await,
    ];
    assert_refused(
        ask(5, Priority::High).await.map(drop),
        Reason::QueueFull,
        "--max-queue",
    );

    probe.steps.release();
    for generation in all {
        read(generation.unwrap()).await.unwrap();
    }
    assert_eq!(probe.steps.seen(), [[2], [1], [4], [1], [3], [1]]);
}

#[tokio::test]
async fn another_models_call_runs_between_two_steps() {
    let (folder, probe) = folder("");
    folder.write("other.pte", "fake scale=2");
    let pool = folder.pool().await;
    pool.load_all().await;
    probe.steps.hold();
    let generation = begin(&pool, &[5], 900).await;
    probe.steps.run(3).await;

    let call = start(&pool, "other", &[4.0]).await;
    probe.steps.run(1).await;
    assert_eq!(call.await.unwrap(), Ok(8.0));
    probe.steps.release();
    assert_eq!(text(generation).await, letters(&[5], 900));
}

#[tokio::test]
async fn each_way_to_end_has_its_reason_and_counts() {
    let (folder, _) = folder("stops_at=10");
    let (pool, prompt) = (folder.pool().await, tokens(0, 4));
    let answer = letters(&prompt, 6);
    let with = |change: &dyn Fn(&mut TextOptions)| {
        let mut options = TextOptions::default();
        change(&mut options);
        options
    };
    let stop = answer[3..5].to_owned();
    for (options, reason, length, generated) in [
        (TextOptions::default(), FinishReason::StopToken, 6, 7),
        (up_to(3), FinishReason::TokenLimit, 3, 3),
        (up_to(0), FinishReason::TokenLimit, 0, 0),
        (
            with(&|it| it.max_context_tokens = Some(6)),
            FinishReason::ContextFull,
            2,
            2,
        ),
        (
            with(&|it| it.stop = vec![stop.clone()]),
            FinishReason::StopString(stop.clone()),
            3,
            5,
        ),
        (
            with(&|it| it.stop = vec![format!("{answer}!")]),
            FinishReason::StopToken,
            6,
            7,
        ),
    ] {
        let generation = pool.generate(model("m"), Prompt::Tokens(prompt.clone()), options);
        let (text, finish) = read(generation.await.unwrap()).await.unwrap();
        assert_eq!((&*text, finish.reason), (&answer[..length], reason));
        let counts = (
            finish.prompt_tokens,
            finish.generated_tokens,
            finish.context_tokens,
        );
        assert_eq!(counts, (4, generated, 4 + generated));
    }

    let options = with(&|it| it.ignore_stop_tokens = true);
    let generation = pool.generate(model("m"), Prompt::Tokens(prompt), options);
    let (_, finish) = read(generation.await.unwrap()).await.unwrap();
    assert_eq!(
        (finish.reason, finish.context_tokens),
        (FinishReason::ContextFull, 1000)
    );
}
