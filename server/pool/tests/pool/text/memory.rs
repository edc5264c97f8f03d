use super::*;

const EACH: usize = 1000;
/// What the fake's tokenizer is counted as.
const TOKENIZER_SIZE: usize = 192 * 320;

/// A pool with room for the caches of `tokens` tokens beside the model.
async fn pool_for(folder: &Folder, tokens: usize, wait: u64) -> Arc<Pool> {
    let device = format!("cpu,memory={}", TOKENIZER_SIZE + tokens * EACH);
    let options = PoolOptions {
        memory_wait: Duration::from_secs(wait),
        ..devices(&[&device])
    };
    folder.pool_with(options).await
}

fn preemptions(pool: &Pool) -> u64 {
    pool.models()[0].statistics.preemptions
}

#[tokio::test]
async fn a_cache_grows_with_its_context() {
    let (folder, probe) = folder("cache_each=1000");
    let pool = pool_for(&folder, 200, 10).await;
    probe.steps.hold();
    let _generation = begin(&pool, &tokens(0, 10), 900).await;
    probe.steps.run(5).await;
    assert_eq!(cached(&pool), 15_000);
    probe.steps.release();
}

#[tokio::test]
async fn a_new_one_waits_for_memory_while_the_running_one_finishes() {
    let (folder, probe) = folder("cache_each=1000");
    let pool = pool_for(&folder, 200, 1000).await;
    probe.steps.hold();
    let running = begin(&pool, &tokens(0, 150), 30).await;
    probe.steps.run(0).await;
    // The second would fit, but must not keep the first out.
    let waiting = [
        begin(&pool, &tokens(1, 100), 5).await,
        begin(&pool, &[5], 5).await,
    ];
    probe.steps.run(10).await;
    assert_eq!(pool.models()[0].waiting, 2);
    probe.steps.release();

    assert_eq!(text(running).await, letters(&tokens(0, 150), 30));
    for (generation, prompt) in waiting.into_iter().zip([tokens(1, 100), vec![5]]) {
        assert_eq!(text(generation).await, letters(&prompt, 5));
    }
    assert_eq!(preemptions(&pool), 0);
}

#[tokio::test]
async fn a_new_one_is_refused_after_its_wait_and_the_running_one_finishes() {
    let (folder, probe) = folder("cache_each=1000");
    let pool = pool_for(&folder, 1000, 0).await;
    probe.steps.hold();
    let running = begin(&pool, &tokens(0, 250), 700).await;
    probe.steps.run(0).await;
    let refused = tokio::spawn(read(begin(&pool, &tokens(1, 800), 5).await));
    while !refused.is_finished() {
        probe.steps.run(1).await;
    }
    probe.steps.release();

    let problem = "no memory for a context of 800 tokens: cpu is out of memory";
    assert_refused(refused.await.unwrap(), Reason::DeviceLimit, problem);
    assert_eq!(text(running).await, letters(&tokens(0, 250), 700));
}

#[tokio::test]
async fn running_ones_that_outgrow_the_memory_together_all_finish_with_the_right_answers() {
    let (folder, probe) = folder("cache_each=1000");
    let pool = pool_for(&folder, 200, 0).await;
    probe.steps.hold();
    let mut all = Vec::new();
    for which in 0..6 {
        all.push(begin(&pool, &tokens(which, 5), 150).await);
    }
    probe.steps.release();

    for (which, generation) in (0..).zip(all) {
        assert_eq!(text(generation).await, letters(&tokens(which, 5), 150));
    }
    assert!(preemptions(&pool) > 0);
    assert_eq!(cached(&pool), 0);
}

#[tokio::test]
async fn a_context_that_could_never_fit_fails_at_once() {
    let (folder, _) = folder("cache_each=1000");
    let pool = pool_for(&folder, 200, 1000).await;
    for (prompt, problem) in [
        (300, "a context of 300 tokens"),
        (5, "a context of 201 tokens"),
    ] {
        let refused = read(begin(&pool, &tokens(0, prompt), 900).await).await;
        assert_refused(refused, Reason::DeviceLimit, problem);
    }
}

#[tokio::test]
async fn idle_conversations_and_unused_models_make_way_and_lose_nothing() {
    let (folder, _) = folder("cache_each=1000");
    folder.write("other.pte", "fake scale=2 weights=80000");
    let pool = pool_for(&folder, 200, 0).await;
    let conversation = open(&pool).await;
    turn(&pool, &conversation, &tokens(0, 100), up_to(0))
        .await
        .unwrap();
    assert_eq!(call(&pool, "other", 1.0).await, Ok(2.0));
    assert_eq!(pool.sessions()[0].state_size.get(), 100_000);

    assert_eq!(
        text(begin(&pool, &[5], 190).await).await,
        letters(&[5], 190)
    );
    assert_eq!((placed(&pool), cached(&pool)), ("m/1@cpu".into(), 0));
    let (text, _) = turn(&pool, &conversation, &[], up_to(9)).await.unwrap();
    assert_eq!(text, letters(&tokens(0, 100), 9));
}

#[tokio::test]
async fn a_step_with_no_room_for_its_activations_is_made_smaller() {
    let (folder, probe) = folder("cache_each=1000 arena_each=1000");
    let pool = pool_for(&folder, 200, 0).await;
    assert_eq!(
        text(begin(&pool, &tokens(0, 160), 1).await).await,
        letters(&tokens(0, 160), 1)
    );
    assert_eq!(probe.steps.seen(), [[40]; 4]);

    let refused = read(begin(&pool, &tokens(0, 200), 1).await).await;
    assert_refused(refused, Reason::DeviceLimit, "cpu is out of memory");
}

#[tokio::test]
async fn a_model_that_is_evicted_as_it_generates_finishes_first() {
    let (folder, probe) = folder("weights=100000");
    folder.write("other.pte", "fake scale=2 weights=300000");
    let pool = pool_for(&folder, 300, 1000).await;
    probe.steps.hold();
    let generation = begin(&pool, &[5], 20).await;
    probe.steps.run(5).await;

    let call = start(&pool, "other", &[4.0]).await;
    until(|| pool.models()[0].statistics.evictions == 1).await;
    probe.steps.release();
    assert_eq!(text(generation).await, letters(&[5], 20));
    assert_eq!(call.await.unwrap(), Ok(8.0));
}
