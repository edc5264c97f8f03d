use pteron_client::ErrorKind;
use pteron_proto::inference::{ServerLiveRequest, ServerReadyRequest};
use tonic::codegen::tokio_stream;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::fake::{BLOCK, Probe};
use super::*;

async fn is_ready(server: &mut Running) -> bool {
    server
        .v2
        .server_ready(ServerReadyRequest {})
        .await
        .unwrap()
        .get_ref()
        .ready
}

async fn watch_health(server: &Running) -> impl AsyncFnMut() -> Option<ServingStatus> + use<> {
    let mut health = HealthClient::new(server.channel.clone());
    let mut stream = health
        .watch(HealthCheckRequest::default())
        .await
        .unwrap()
        .into_inner();
    async move || stream.message().await.unwrap().map(|reply| reply.status())
}

#[tokio::test]
async fn an_eager_server_is_live_at_once_and_ready_when_its_models_are() {
    let probe = Probe::new();
    let mut server = Running::of(&format!("fake block_load=1 probe={}", probe.id)).await;
    probe.until_blocked().await;

    let mut health = watch_health(&server).await;
    assert_eq!(health().await, Some(ServingStatus::NotServing));
    assert!(
        server
            .v2
            .server_live(ServerLiveRequest {})
            .await
            .unwrap()
            .get_ref()
            .live
    );
    assert!(!is_ready(&mut server).await);

    probe.release();
    assert_eq!(health().await, Some(ServingStatus::Serving));
    assert!(is_ready(&mut server).await);
}

#[tokio::test]
async fn a_lazy_server_is_ready_with_nothing_loaded() {
    let mut server = Running::start(&[("model.pte", "fake")], &[("load", "lazy")]).await;
    (&mut server.ready).await.unwrap();
    assert!(
        server
            .metrics()
            .await
            .contains("pteron_model_loaded{model=\"m\",version=\"1\"} 0\n")
    );

    server
        .client
        .module("m")
        .forward([vector(&[1.0])])
        .await
        .unwrap();
    assert!(
        server
            .metrics()
            .await
            .contains("pteron_model_loaded{model=\"m\",version=\"1\"} 1\n")
    );
}

#[tokio::test]
async fn on_shutdown_readiness_drops_and_accepted_calls_finish() {
    let probe = Probe::new();
    let program = format!("fake scale=2 probe={}", probe.id);
    let mut server = Running::start(&[("model.pte", &program)], &[("drain_timeout", "1day")]).await;
    let module = server.client.module("m");
    let call = tokio::spawn(async move { module.forward([vector(&[BLOCK])]).await });
    probe.until_blocked().await;

    let mut health = watch_health(&server).await;
    assert_eq!(health().await, Some(ServingStatus::Serving));
    server.stop.take();
    assert_eq!(health().await, Some(ServingStatus::NotServing));
    assert_eq!(health().await, None);
    assert!(!server.task.is_finished());

    probe.release();
    assert_eq!(
        call.await.unwrap().unwrap().outputs,
        [vector(&[2.0 * BLOCK]).into()]
    );
    server.task.await.unwrap().unwrap();
    assert_eq!(
        server.client.runtime().await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
}

#[tokio::test]
async fn during_the_drain_delay_the_server_is_unready_but_answers() {
    let mut server =
        Running::start(&[("model.pte", "fake scale=2")], &[("drain_delay", "1day")]).await;
    (&mut server.ready).await.unwrap();
    let mut health = watch_health(&server).await;
    health().await;

    server.stop.take();
    assert_eq!(health().await, Some(ServingStatus::NotServing));
    assert!(!is_ready(&mut server).await);
    let reply = server.client.module("m").forward([vector(&[1.0])]).await;
    assert_eq!(reply.unwrap().outputs, [vector(&[2.0]).into()]);
}

#[tokio::test]
async fn a_stuck_call_holds_shutdown_up_only_until_the_drain_timeout() {
    let probe = Probe::new();
    let mut server = Running::of(&format!("fake probe={}", probe.id)).await;
    let module = server.client.module("m");
    let call = tokio::spawn(async move { module.forward([vector(&[BLOCK])]).await });
    probe.until_blocked().await;

    tokio::time::pause();
    let began = tokio::time::Instant::now();
    server.stop.take();
    server.task.await.unwrap().unwrap();
    assert_eq!((began.elapsed().as_secs(), call.is_finished()), (30, false));
    probe.release();
}

#[tokio::test]
async fn both_versions_of_reflection_list_both_apis() {
    let server = Running::of("fake").await;
    macro_rules! check {
        ($version:ident) => {{
            use tonic_reflection::pb::$version as pb;
            let request = pb::ServerReflectionRequest {
                host: String::new(),
                message_request: Some(pb::server_reflection_request::MessageRequest::ListServices(
                    "".into(),
                )),
            };
            let mut client =
                pb::server_reflection_client::ServerReflectionClient::new(server.channel.clone());
            let replies = client
                .server_reflection_info(tokio_stream::once(request))
                .await;
            let reply = format!(
                "{:?}",
                replies.unwrap().into_inner().message().await.unwrap()
            );
            for service in [
                "inference.GRPCInferenceService",
                "pteron.v1.ModelService",
                "grpc.health.v1.Health",
            ] {
                assert!(reply.contains(service), "{reply}");
            }
        }};
    }
    check!(v1);
    check!(v1alpha);
}

#[tokio::test]
async fn metrics_count_calls_and_memory_but_hold_no_name_that_a_client_made_up() {
    let server = Running::start(
        &[("model.pte", "fake weights=600 arena=50")],
        &[("device", "cpu,memory=1000")],
    )
    .await;
    server
        .client
        .module("m")
        .forward([vector(&[1.0])])
        .await
        .unwrap();
    server
        .client
        .module("made-up")
        .forward([1.0])
        .await
        .unwrap_err();

    let metrics = server.metrics().await;
    for line in [
        r#"pteron_requests_total{model="m",version="1",api="native",code="OK"} 1"#,
        r#"pteron_requests_total{model="",version="",api="native",code="NOT_FOUND"} 1"#,
        r#"pteron_request_duration_seconds_bucket{model="m",version="1",le="+Inf"} 1"#,
        r#"pteron_model_loads_total{model="m",version="1",result="ok"} 1"#,
        r#"pteron_device_memory_used_bytes{device="cpu",kind="weights"} 600"#,
        r#"pteron_device_memory_used_bytes{device="cpu",kind="arena"} 50"#,
        r#"pteron_device_memory_limit_bytes{device="cpu"} 1000"#,
    ] {
        assert!(
            metrics.lines().any(|found| found == line),
            "{line} in {metrics}"
        );
    }
    assert!(!metrics.contains("made-up"));
}

#[tokio::test]
async fn when_the_last_device_fails_so_do_the_probes_and_then_the_server() {
    let probe = Probe::new();
    let program = format!("fake probe={}", probe.id);
    let mut server = Running::start(&[("model.pte", &program)], &[("drain_delay", "60s")]).await;
    (&mut server.ready).await.unwrap();
    let mut health = watch_health(&server).await;
    assert_eq!(health().await, Some(ServingStatus::Serving));

    probe.fail_next_device();
    let reply = server.client.module("m").forward([vector(&[1.0])]).await;
    assert_eq!(reply.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(health().await, Some(ServingStatus::NotServing));
    let live = server.v2.server_live(ServerLiveRequest {}).await.unwrap();
    assert!(!live.get_ref().live);

    tokio::time::pause();
    assert!(matches!(
        server.task.await.unwrap(),
        Err(ServerError::NoDevice)
    ));
}
