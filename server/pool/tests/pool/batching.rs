use std::time::Duration;

use pteron_pool::Priority::{self, High, Low, Normal};

use super::calls::busy_pool;
use super::fake::{BLOCK, PANIC, Probe, REFUSED};
use super::*;

async fn start_on(pool: &Arc<Pool>, terms: Terms<'static>, x: f32) -> JoinHandle<Result<f32>> {
    let pool = pool.clone();
    let call =
        tokio::spawn(async move { finish(pool.begin(model("a"), terms).await?, vec![x]).await });
    tokio::task::yield_now().await;
    call
}

fn ranked(priority: Priority) -> Terms<'static> {
    Terms {
        priority,
        ..Terms::default()
    }
}

fn within(seconds: u64) -> Terms<'static> {
    Terms {
        timeout: Some(Duration::from_secs(seconds)),
        ..Terms::default()
    }
}

/// Queues calls to a model that batches, lets them go, and gives their results and the batches' sizes.
async fn batch(model_toml: &str, inputs: &[&[f32]]) -> (Vec<Result<f32, Reason>>, Vec<usize>) {
    let probe = Probe::new();
    let program = format!("fake scale=2 batches=1 probe={}", probe.id);
    let folder = Folder::with(&[("a/model.pte", &program), ("a/model.toml", model_toml)]);
    let pool = folder
        .pool_with(PoolOptions {
            max_batch: 3,
            ..PoolOptions::default()
        })
        .await;
    drop(start(&pool, "a", &[BLOCK]).await);
    probe.until_blocked().await;

    let (mut calls, mut results) = (Vec::new(), Vec::new());
    for input in inputs {
        calls.push(start(&pool, "a", input).await);
    }
    probe.release();
    for call in calls {
        results.push(call.await.unwrap().map_err(|error| error.reason));
    }
    (results, probe.batches())
}

#[tokio::test]
async fn a_free_lane_takes_what_waits_with_the_same_shape_up_to_the_limit() {
    let inputs: [&[f32]; 7] = [
        &[1.0],
        &[2.0, 0.0],
        &[3.0],
        &[4.0],
        &[5.0],
        &[6.0, 0.0],
        &[7.0],
    ];
    let answers = inputs.map(|input| Ok(2.0 * input[0]));
    for (model_toml, sizes) in [
        ("", &[3, 2, 2][..]),
        ("max_batch = 8", &[5, 2]),
        ("max_batch = 1", &[]),
    ] {
        assert_eq!(
            batch(model_toml, &inputs).await,
            (answers.into(), sizes.into())
        );
    }
}

#[tokio::test]
async fn a_bad_input_fails_one_call_and_a_panic_one_batch() {
    let inputs: [&[f32]; 7] = [&[1.0], &[REFUSED], &[3.0], &[4.0], &[PANIC], &[6.0], &[7.0]];
    let (invalid, bug) = (Err(Reason::InvalidInput), Err(Reason::Internal));
    assert_eq!(
        batch("", &inputs).await.0,
        [Ok(2.0), invalid, Ok(6.0), bug, bug, bug, Ok(14.0)]
    );
}

#[tokio::test]
async fn calls_go_by_priority_and_low_ones_cannot_fill_the_queue() {
    let (pool, probe) = busy_pool(4).await;
    let mut calls = Vec::new();
    for (priority, x) in [
        (Low, 1.0),
        (Low, 2.0),
        (Low, 0.0),
        (Normal, 3.0),
        (High, 4.0),
    ] {
        calls.push(start_on(&pool, ranked(priority), x).await);
    }
    assert_refused(
        calls.remove(2).await.unwrap(),
        Reason::QueueFull,
        "full at 2 for low priority",
    );

    probe.release();
    for call in calls {
        call.await.unwrap().unwrap();
    }
    assert_eq!(probe.runs(), [BLOCK, 4.0, 3.0, 1.0, 2.0]);
}

#[tokio::test]
async fn under_a_backlog_a_call_that_would_miss_its_deadline_is_refused_and_never_runs() {
    // The model's one call so far took 100 seconds.
    let (pool, probe) = busy_pool(10).await;
    pass_seconds(100).await;
    probe.release();
    call(&pool, "b", 0.0).await.unwrap();
    probe.close();
    drop(start(&pool, "b", &[BLOCK]).await);
    probe.until_blocked().await;

    let overtaken = start_on(&pool, within(150), 1.0).await;
    let refused = start_on(&pool, within(200), 2.0).await;
    assert_refused(
        refused.await.unwrap(),
        Reason::QueueFull,
        "it is overloaded: an answer would take about 200.",
    );
    let patient = start_on(&pool, within(400), 3.0).await;

    pass_seconds(100).await;
    probe.release();
    assert_refused(overtaken.await.unwrap(), Reason::QueueFull, "overloaded");
    assert_eq!(patient.await.unwrap(), Ok(6.0));
    assert_eq!(probe.runs(), [BLOCK, 0.0, BLOCK, 3.0]);

    // With no queue it gets its chance, or one slow call would shut it out for good.
    assert_eq!(
        start_on(&pool, within(20), 4.0).await.await.unwrap(),
        Ok(8.0)
    );
}

#[tokio::test]
async fn after_a_storm_of_deadlines_nothing_has_run_and_nothing_waits() {
    let (pool, probe) = busy_pool(1000).await;
    let mut calls = Vec::new();
    for n in 0..500 {
        calls.push(start_on(&pool, within(600 + n), 1.0).await);
    }
    calls.iter().step_by(2).for_each(JoinHandle::abort);
    pass_seconds(2000).await;
    probe.release();
    for call in calls.into_iter().skip(1).step_by(2) {
        assert_refused(
            call.await.unwrap(),
            Reason::DeadlineExceeded,
            "timeout has passed",
        );
    }

    assert_eq!(call(&pool, "a", 3.0).await, Ok(6.0));
    assert_eq!(probe.runs(), [BLOCK, 3.0]);
    assert_eq!(pool.models()[0].waiting, 0);
}

#[tokio::test]
async fn time_in_the_queue_counts_while_it_passes_and_however_a_request_ends() {
    let probe = Probe::new();
    let folder = Folder::with(&[("a/model.pte", &format!("fake probe={}", probe.id))]);
    let pool = folder.pool().await;
    drop(start(&pool, "a", &[BLOCK]).await);
    probe.until_blocked().await;
    let waited = || pool.models()[0].waited.as_secs() / 1000;

    let (leaves, stays) = (
        start(&pool, "a", &[1.0]).await,
        start(&pool, "a", &[2.0]).await,
    );
    pass_seconds(1000).await;
    assert_eq!(waited(), 2);

    leaves.abort();
    leaves.await.unwrap_err();
    pass_seconds(1000).await;
    probe.release();
    stays.await.unwrap().unwrap();
    pass_seconds(1000).await;
    assert_eq!(waited(), 3);
}

#[tokio::test]
async fn a_slow_call_with_large_inputs_gets_no_small_one_refused() {
    let probe = Probe::new();
    let folder = Folder::with(&[("a.pte", &format!("fake scale=2 probe={}", probe.id))]);
    let pool = folder.pool().await;
    let large = start(&pool, "a", &[BLOCK; 4]).await;
    probe.until_blocked().await;
    pass_seconds(1000).await;
    probe.release();
    large.await.unwrap().unwrap();
    probe.close();
    drop(start(&pool, "a", &[BLOCK]).await);
    probe.until_blocked().await;

    let small = [
        start_on(&pool, within(100), 1.0).await,
        start_on(&pool, within(100), 1.0).await,
    ];
    let large = pool.begin(model("a"), within(100)).await.unwrap();
    let large = finish(large, vec![1.0; 4]).await;
    assert_refused(large, Reason::QueueFull, "would take about 1000.");
    probe.release();
    for call in small {
        assert_eq!(call.await.unwrap(), Ok(2.0));
    }
}
