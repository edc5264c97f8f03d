use std::sync::atomic::Ordering::SeqCst;

use super::fake::Probe;
use super::*;

#[tokio::test]
async fn first_requests_share_one_load_that_holds_no_neighbour_up() {
    let probe = Probe::new();
    let slow = format!("fake scale=2 block_load=1 probe={}", probe.id);
    let folder = Folder::with(&[("slow.pte", &slow), ("quick.pte", "fake scale=3")]);
    let pool = folder.pool().await;
    pool.describe("quick", None).await.unwrap();

    let first = start(&pool, "slow", &[1.0]).await;
    probe.until_blocked().await;
    let others = [
        start(&pool, "slow", &[5.0]).await,
        start(&pool, "slow", &[5.0]).await,
    ];
    first.abort();
    assert_eq!(call(&pool, "quick", 1.0).await, Ok(3.0));

    probe.release();
    for other in others {
        assert_eq!(other.await.unwrap(), Ok(10.0));
    }
    assert_eq!(probe.loads.load(SeqCst), 1);
}

#[tokio::test]
async fn a_loaded_model_is_warm_even_if_it_refuses_zeros() {
    let probe = Probe::new();
    let folder = Folder::with(&[(
        "m.pte",
        &format!("fake scale=2 no_zeros=1 probe={}", probe.id),
    )]);
    let pool = folder.pool().await;
    pool.load_all().await;

    let status = &pool.models()[0];
    assert_eq!(status.state, pteron_pool::ModelState::Ready);
    assert_eq!(probe.runs(), [0.0]);
    assert_eq!(
        status.statistics.compute.count + status.statistics.fail.count,
        0
    );
}

#[tokio::test]
async fn a_damaged_model_fails_alone_and_is_tried_again_once_it_changes() {
    let folder = Folder::with(&[
        ("bad.pte", "junk"),
        ("good.pte", "fake scale=2"),
        ("worse.pte", "panic"),
    ]);
    let pool = folder.pool().await;
    pool.load_all().await;

    assert_refused(
        call(&pool, "bad", 1.0).await,
        Reason::DamagedModel,
        "bad: this is not a program",
    );
    assert_refused(
        call(&pool, "worse", 1.0).await,
        Reason::Internal,
        "the parser's own fault",
    );
    assert_eq!(call(&pool, "good", 1.0).await, Ok(2.0));
    assert_eq!(
        pool.model_status("bad", 1)
            .unwrap()
            .statistics
            .failed_loads
            .count,
        1
    );
    assert_eq!(used(&pool), 0);

    pool.load(model("bad")).await.unwrap_err();
    assert_eq!(pool.models()[0].statistics.failed_loads.count, 2);

    folder.write("bad.pte", "fake scale=7");
    assert_eq!(call(&pool, "bad", 1.0).await, Ok(7.0));
}

#[tokio::test]
async fn reading_a_file_is_leased_at_twice_its_size() {
    let folder = Folder::with(&[("m.pte", &format!("{:100}", "fake scale=2"))]);

    let pool = folder.pool_with(devices(&["cpu,memory=199"])).await;
    assert_refused(
        call(&pool, "m", 1.0).await,
        Reason::DeviceLimit,
        "200 B is needed",
    );

    let pool = folder.pool_with(devices(&["cpu,memory=200"])).await;
    assert_eq!(call(&pool, "m", 1.0).await, Ok(2.0));
    assert_eq!(used(&pool), 0);
}

#[tokio::test]
async fn an_idle_arena_makes_way_for_a_model() {
    let folder = Folder::with(&[
        ("a.pte", "fake arena=700"),
        ("b.pte", "fake scale=2 weights=600"),
    ]);
    let pool = folder.pool_with(devices(&["cpu,memory=1000"])).await;

    call(&pool, "a", 1.0).await.unwrap();
    assert_eq!(used(&pool), 700);
    assert_eq!(call(&pool, "b", 1.0).await, Ok(2.0));
    assert_eq!(used(&pool), 600);
    call(&pool, "a", 1.0).await.unwrap();
    assert_eq!((&*placed(&pool), used(&pool)), ("a/1@cpu", 700));
}

#[tokio::test]
async fn a_model_that_can_never_fit_is_refused_at_once_and_evicts_nothing() {
    let probe = Probe::new();
    let program = format!("fake unforeseen=2000 probe={}", probe.id);
    let folder = Folder::with(&[("m.pte", &program), ("small.pte", "fake weights=100")]);
    let pool = folder.pool_with(devices(&["cpu,memory=1000"])).await;
    call(&pool, "small", 1.0).await.unwrap();

    for _ in 0..3 {
        assert_refused(
            call(&pool, "m", 1.0).await,
            Reason::DeviceLimit,
            "--device cpu,memory=",
        );
        assert_eq!((probe.loads.load(SeqCst), used(&pool)), (1, 100));
    }
}

#[tokio::test]
async fn a_device_that_the_build_lacks_or_that_is_named_twice_is_refused() {
    for (specs, reason, part) in [
        (
            &["cuda:0"][..],
            Reason::DeviceNotFound,
            "no \"cuda\" backend",
        ),
        (
            &["cpu", "cpu,memory=1GB"],
            Reason::InvalidInput,
            "cpu is named twice",
        ),
    ] {
        let pool = Pool::open(
            Repository::embedded("m", b"fake", ""),
            fake::engine(),
            devices(specs),
        )
        .await;
        assert_refused(pool.map(drop), reason, part);
    }
}

#[tokio::test]
async fn a_load_whose_callers_all_left_before_its_turn_is_dropped() {
    let (first, second) = (Probe::new(), Probe::new());
    let slow = format!("fake block_load=1 probe={}", first.id);
    let late = format!("fake scale=2 probe={}", second.id);
    let folder = Folder::with(&[
        ("slow.pte", &slow),
        ("late.pte", &late),
        ("last.pte", "fake"),
    ]);
    let pool = folder.pool().await;

    let blocked = start(&pool, "slow", &[1.0]).await;
    first.until_blocked().await;
    let left = start(&pool, "late", &[1.0]).await;
    left.abort();
    assert!(left.await.is_err());
    first.release();
    blocked.await.unwrap().unwrap();
    call(&pool, "last", 1.0).await.unwrap();

    assert_eq!(second.loads.load(SeqCst), 0);
    assert_eq!(call(&pool, "late", 1.0).await, Ok(2.0));
}

#[tokio::test]
async fn asking_whether_a_model_is_ready_loads_nothing() {
    let folder = Folder::with(&[("m.pte", "fake")]);
    let pool = folder.pool().await;
    assert!(pool.is_ready("m", None) && placed(&pool).is_empty());

    pool.unload("m", None).await.unwrap();
    assert!(!pool.is_ready("m", None));
    call(&pool, "m", 1.0).await.unwrap();
    assert!(pool.is_ready("m", None));
}

#[tokio::test]
async fn a_pin_to_a_small_device_is_no_fault_of_the_model() {
    let folder = Folder::with(&[("m.pte", "fake weights=5000")]);
    let pool = folder
        .pool_with(devices(&["sim:0,memory=1000", "cpu"]))
        .await;
    call(&pool, "m", 1.0).await.unwrap();

    let pinned = Target {
        device: Some("sim:0"),
        ..model("m")
    };
    let refused = call_with(&pool, pinned, vec![1.0]).await;
    assert_refused(refused, Reason::DeviceLimit, "sim:0 is out of memory");
    assert_eq!(pool.models()[0].statistics.failed_loads.count, 0);
}
