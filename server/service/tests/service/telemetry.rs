use super::fake::SHORT;
use super::http::{forward, send};
use super::*;

#[track_caller]
fn assert_has(metrics: &str, lines: &[&str]) {
    for line in lines {
        assert!(
            metrics.lines().any(|found| found == *line),
            "no {line} in\n{metrics}"
        );
    }
}

#[tokio::test]
async fn each_way_in_is_counted_and_a_made_up_name_is_no_label() {
    let mut server = Running::of("fake").await;
    server
        .client
        .module("m")
        .forward([vector(&[1.0])])
        .await
        .unwrap();
    server
        .v2
        .model_infer(super::v2::forward(1.0))
        .await
        .unwrap();
    send(
        &server,
        "POST /v2/models/m/infer",
        forward("[1]", "[1]", ""),
    )
    .await;
    send(&server, "POST /v2/models/m/infer", "made-up").await;
    send(&server, "POST /v2/models/made-up/infer", "{}").await;
    send(&server, "POST /v2/models/m/versions/made-up/infer", "{}").await;

    let metrics = server.metrics().await;
    assert!(!metrics.contains("made-up"));
    assert_has(
        &metrics,
        &[
            r#"pteron_requests_total{model="m",version="1",api="native",code="OK"} 1"#,
            r#"pteron_requests_total{model="m",version="1",api="v2_grpc",code="OK"} 1"#,
            r#"pteron_requests_total{model="m",version="1",api="v2_http",code="OK"} 1"#,
            r#"pteron_requests_total{model="m",version="",api="v2_http",code="INVALID_ARGUMENT"} 1"#,
            r#"pteron_requests_total{model="m",version="",api="v2_http",code="NOT_FOUND"} 1"#,
            r#"pteron_requests_total{model="",version="",api="v2_http",code="NOT_FOUND"} 1"#,
            r#"pteron_request_duration_seconds_count{model="m",version="1"} 3"#,
            r#"pteron_request_queue_seconds_count{model="m",version="1"} 3"#,
            r#"pteron_request_compute_seconds_count{model="m",version="1"} 3"#,
            r#"pteron_batch_size_bucket{model="m",version="1",le="1"} 3"#,
            r#"pteron_batch_size_sum{model="m",version="1"} 3"#,
        ],
    );
}

#[tokio::test]
async fn plans_stay_counted_when_their_replica_goes() {
    let server = Running::of("fake").await;
    let module = server.client.module("m");
    for round in 1..=2 {
        module.forward([vector(&[1.0; SHORT + 1])]).await.unwrap();
        // The second round's replica goes without ever having been scraped.
        if round == 1 {
            server.metrics().await;
        }
        module.unload().await.unwrap();
        let plans = format!(
            r#"pteron_plans_compiled_total{{model="m",version="1"}} {}"#,
            2 * round
        );
        let misses = format!(r#"pteron_plan_misses_total{{model="m",version="1"}} {round}"#);
        server.until_metric(&plans).await;
        assert_has(&server.metrics().await, &[&misses]);
    }
}

#[tokio::test]
async fn an_abandoned_sequence_is_counted_as_opened_and_expired() {
    let flags = [("session_timeout", "10ms")];
    let server = Running::start(&[("model.pte", "fake state=8")], &flags).await;
    let start = r#","parameters":{"sequence_id":1,"sequence_start":true}"#;
    send(
        &server,
        "POST /v2/models/m/infer",
        forward("[1]", "[1]", start),
    )
    .await;

    server.until_metric("pteron_sessions_open 0").await;
    assert_has(
        &server.metrics().await,
        &[
            r#"pteron_sessions_opened_total{model="m",version="1"} 1"#,
            r#"pteron_sessions_expired_total{model="m",version="1"} 1"#,
        ],
    );
}

#[tokio::test]
async fn a_model_that_has_gone_leaves_no_series() {
    let server = Running::start(&[("model.pte", "fake")], &[("poll", "10ms")]).await;
    let module = server.client.module("m");
    module.forward([vector(&[1.0])]).await.unwrap();
    module.unload().await.unwrap();
    assert!(
        server
            .metrics()
            .await
            .contains(r#"pteron_requests_total{model="m""#)
    );

    std::fs::remove_dir_all(server.folder.path().join("m")).unwrap();
    let began = std::time::Instant::now();
    while server.metrics().await.contains(r#"model="m""#) {
        assert!(began.elapsed().as_secs() < 30, "its series stayed");
    }
}

#[tokio::test]
async fn a_version_that_fails_is_told_from_one_that_answers() {
    let mut server = Running::start(&[], &[("poll", "0s")]).await;
    for (version, program) in [("1", "fake"), ("2", "damaged")] {
        let folder = server.folder.path().join("m").join(version);
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join("model.pte"), program).unwrap();
    }
    let _ = server.client.module("m").load().await;
    for version in ["1", "2", "3"] {
        let mut request = super::v2::forward(1.0);
        request.model_version = version.into();
        let _ = server.v2.model_infer(request).await;
    }

    assert_has(
        &server.metrics().await,
        &[
            r#"pteron_requests_total{model="m",version="1",api="v2_grpc",code="OK"} 1"#,
            r#"pteron_requests_total{model="m",version="2",api="v2_grpc",code="FAILED_PRECONDITION"} 1"#,
            r#"pteron_requests_total{model="m",version="",api="v2_grpc",code="NOT_FOUND"} 1"#,
        ],
    );
}
