use std::time::Duration;

use super::fake::{BLOCK, MISS, PANIC, Probe, SHORT};
use super::*;

/// Models `a` and `b`, loaded, with the only lane held by a call to `a`.
pub(crate) async fn busy_pool(max_queue: usize) -> (Arc<Pool>, Arc<Probe>) {
    let probe = Probe::new();
    let program = format!("fake scale=2 probe={}", probe.id);
    let folder = Folder::with(&[("a.pte", &program), ("b.pte", &program)]);
    let pool = folder
        .pool_with(PoolOptions {
            max_queue,
            warm_up: false,
            ..PoolOptions::default()
        })
        .await;
    pool.load_all().await;

    drop(start(&pool, "a", &[BLOCK]).await);
    probe.until_blocked().await;
    (pool, probe)
}

#[tokio::test]
async fn a_full_queue_refuses_at_once_and_only_for_its_model() {
    let (pool, probe) = busy_pool(2).await;
    let waiting = [
        start(&pool, "a", &[1.0]).await,
        start(&pool, "a", &[1.0]).await,
        start(&pool, "b", &[1.0]).await,
    ];

    assert_eq!(pool.models()[0].waiting, 2);
    assert_refused(
        call(&pool, "a", 9.0).await,
        Reason::QueueFull,
        "a: its queue is full at 2; retry later, or raise --max-queue",
    );

    probe.release();
    for call in waiting {
        assert_eq!(call.await.unwrap(), Ok(2.0));
    }
    assert_eq!(call(&pool, "a", 9.0).await, Ok(18.0));
}

#[tokio::test]
async fn a_model_that_has_had_the_device_for_long_waits_for_the_others() {
    let (pool, probe) = busy_pool(10).await;
    let mut calls = Vec::new();
    for (name, x) in [("a", 1.0), ("a", 2.0), ("a", 3.0), ("b", 10.0), ("b", 20.0)] {
        calls.push(start(&pool, name, &[x]).await);
    }

    pass_seconds(100).await;
    probe.release();
    for call in calls {
        call.await.unwrap().unwrap();
    }
    assert_eq!(probe.runs(), [BLOCK, 10.0, 20.0, 1.0, 2.0, 3.0]);
}

#[tokio::test]
async fn cancelled_and_expired_requests_leave_the_queue_and_never_run() {
    let (pool, probe) = busy_pool(10).await;

    let cancelled = start(&pool, "a", &[1.0]).await;
    assert_eq!(pool.models()[0].waiting, 1);
    cancelled.abort();
    assert!(cancelled.await.unwrap_err().is_cancelled());

    tokio::time::pause();
    let hurried = Terms {
        timeout: Some(Duration::from_secs(3600)),
        ..Terms::default()
    };
    assert_refused(
        finish(pool.begin(model("a"), hurried).await.unwrap(), vec![2.0]).await,
        Reason::DeadlineExceeded,
        "a.forward: ",
    );
    assert_eq!(pool.models()[0].waiting, 0);

    probe.release();
    assert_eq!(call(&pool, "a", 3.0).await, Ok(6.0));
    assert_eq!(probe.runs(), [BLOCK, 3.0]);
    assert_eq!(pool.models()[0].statistics.fail.count, 2);
}

#[tokio::test]
async fn a_panic_fails_its_call_and_no_other() {
    let folder = Folder::with(&[("m.pte", "fake scale=2")]);
    let pool = folder.pool().await;

    assert_refused(
        call(&pool, "m", PANIC).await,
        Reason::Internal,
        "m.forward: a bug in Pteron: the kernel's own fault",
    );
    assert_eq!(call(&pool, "m", 1.0).await, Ok(2.0));

    let statistics = pool.models().remove(0).statistics;
    assert_eq!(
        (
            statistics.success.count,
            statistics.fail.count,
            statistics.compute.count
        ),
        (1, 1, 1)
    );
    assert!(statistics.queue.time + statistics.compute.time <= statistics.success.time);
}

#[tokio::test]
async fn a_new_plan_is_compiled_once_while_other_shapes_are_served() {
    let probe = Probe::new();
    let folder = Folder::with(&[(
        "m.pte",
        &format!("fake scale=2 block_plan=1 probe={}", probe.id),
    )]);
    let pool = folder.pool().await;
    pool.load_all().await;

    let long = [1.0; SHORT + 1];
    let calls = [
        start(&pool, "m", &long).await,
        start(&pool, "m", &long).await,
    ];
    probe.until_blocked().await;
    assert_eq!(call(&pool, "m", 4.0).await, Ok(8.0));

    probe.release();
    for call in calls {
        assert_eq!(call.await.unwrap(), Ok(2.0));
    }
    let replica = &pool.models()[0].replicas[0];
    assert_eq!((replica.plans_compiled, replica.guard_misses), (2, 1));
}

#[tokio::test]
async fn a_plan_that_a_call_needs_midway_is_compiled_off_the_lane_and_keeps_its_sessions_order() {
    let probe = Probe::new();
    let program = format!("fake scale=2 state=4 probe={}", probe.id);
    let folder = Folder::with(&[("m.pte", &program), ("other.pte", "fake scale=3")]);
    let pool = folder.pool().await;
    let session = pool.open_session(model("m"), &Default::default()).await;
    let session = Arc::new(session.unwrap());
    let calls = [MISS, 1.0].map(|x| {
        let (pool, session) = (pool.clone(), session.clone());
        tokio::spawn(async move {
            let request = pool.begin_in_session(&session, Terms::default()).await;
            finish(request?, vec![x]).await
        })
    });

    probe.until_blocked().await;
    assert_eq!(call(&pool, "other", 1.0).await, Ok(3.0));
    probe.release();
    for (call, answer) in calls.into_iter().zip([2.0 * MISS, 2.0 + MISS]) {
        assert_eq!(call.await.unwrap(), Ok(answer));
    }
}
