//! Which lane a call runs on, and when.

use futures_util::FutureExt;

use super::fake::{BLOCK, Probe};
use super::*;

/// Models `a` and `b`, with one lane held by a call to `a`.
async fn half_busy(settings: &str, options: PoolOptions) -> (Arc<Pool>, Arc<Probe>) {
    one_busy::<2>(settings, options).await
}

async fn one_busy<const LANES: usize>(
    settings: &str,
    options: PoolOptions,
) -> (Arc<Pool>, Arc<Probe>) {
    let probe = Probe::new();
    let program = format!("fake scale=2 {settings} probe={}", probe.id);
    let folder = Folder::with(&[("a.pte", &program), ("b.pte", &program)]);
    let options = PoolOptions {
        warm_up: false,
        ..options
    };
    let repository = Repository::open(folder.0.path()).unwrap();
    let pool = Pool::open(repository, fake::engine_with_lanes::<LANES>(), options).await;
    let pool = Arc::new(pool.unwrap());
    pool.load_all().await;

    drop(start(&pool, "a", &[BLOCK]).await);
    probe.until_blocked().await;
    (pool, probe)
}

#[tokio::test]
async fn another_model_starts_at_once_but_the_same_one_only_with_a_backlog() {
    let (pool, probe) = half_busy("", PoolOptions::default()).await;
    let first = start(&pool, "a", &[1.0]).await;
    assert_eq!(call(&pool, "b", 10.0).await, Ok(20.0));
    assert_eq!(probe.runs(), [BLOCK, 10.0]);

    let second = start(&pool, "a", &[2.0]).await;
    assert_eq!(first.await.unwrap(), Ok(2.0));
    probe.release();
    assert_eq!(second.await.unwrap(), Ok(4.0));
}

#[tokio::test]
async fn a_backlog_leaves_the_last_lane_to_another_model() {
    let (pool, probe) = one_busy::<3>("", PoolOptions::default()).await;
    for _ in 0..8 {
        drop(start(&pool, "a", &[BLOCK]).await);
    }
    probe.until_blocked().await;
    assert_eq!(call(&pool, "b", 10.0).await, Ok(20.0));
    assert_eq!(probe.runs(), [BLOCK, BLOCK, 10.0]);
    probe.release();
}

#[tokio::test]
async fn a_second_lane_waits_for_a_full_batch() {
    let options = PoolOptions {
        max_batch: 3,
        ..PoolOptions::default()
    };
    let (pool, probe) = half_busy("batches=1", options).await;
    let mut calls = Vec::new();
    for x in [1.0, 2.0, 3.0, 4.0] {
        call(&pool, "b", 0.0).await.unwrap();
        assert_eq!(pool.models()[0].waiting, calls.len());
        calls.push(start(&pool, "a", &[x]).await);
    }

    assert_eq!(calls.remove(0).await.unwrap(), Ok(2.0));
    assert_eq!(probe.batches(), [3]);
    probe.release();
}

#[tokio::test]
async fn with_room_for_one_arena_calls_take_turns_and_nothing_is_evicted() {
    let (pool, probe) = half_busy("weights=100 arena=500", devices(&["cpu,memory=1000"])).await;
    let mut calls = Vec::new();
    for _ in 0..40 {
        calls.push(start(&pool, "a", &[1.0]).await);
    }
    // The second lane has taken a call, and found no room for it.
    while pool.models()[0].waiting == calls.len() {
        tokio::task::yield_now().await;
    }

    probe.release();
    for call in calls {
        assert_eq!(call.await.unwrap(), Ok(2.0));
    }
    assert_eq!(
        (placed(&pool), used(&pool)),
        ("a/1@cpu b/1@cpu".into(), 700)
    );
}

#[tokio::test]
async fn the_device_is_wholly_busy_while_any_lane_is() {
    let (pool, probe) = half_busy("", PoolOptions::default()).await;
    pass_seconds(1000).await;
    let other = start(&pool, "b", &[BLOCK]).await;
    probe.until_blocked().await;
    pass_seconds(1000).await;
    probe.release();
    other.await.unwrap().unwrap();

    for _ in 0..3 {
        call(&pool, "b", 0.0).await.unwrap();
    }
    assert_eq!(pool.devices()[0].busy.as_secs() / 100, 20);
}

#[tokio::test(start_paused = true)]
async fn a_tiny_call_runs_where_it_is_once_it_has_proved_quick() {
    for (micros, expected) in [(10, Some(Ok(8.0))), (1000, None)] {
        let probe = Probe::new();
        let program = |tiny| format!("fake scale=2 tiny={tiny} probe={}", probe.id);
        let folder = Folder::with(&[("tiny.pte", &program(1)), ("other.pte", &program(0))]);
        let pool = folder.pool().await;

        let first = start(&pool, "tiny", &[BLOCK]).await;
        probe.until_blocked().await;
        tokio::time::advance(std::time::Duration::from_micros(micros)).await;
        probe.release();
        first.await.unwrap().unwrap();

        // While the only lane is held, a call that queues can't be answered.
        probe.close();
        drop(start(&pool, "other", &[BLOCK]).await);
        probe.until_blocked().await;
        assert_eq!(call(&pool, "tiny", 4.0).now_or_never(), expected);
        probe.release();
    }
}
