use std::time::Duration;

use pteron_client::{ErrorKind, ModelState, Priority};
use pteron_proto::inference::infer_parameter::ParameterChoice::Uint64Param;
use pteron_proto::inference::*;
use tonic::Code;

use super::fake::{BLOCK, Probe};
use super::v2::{forward, set};
use super::*;

const BY_HAND: [(&str, &str); 2] = [("load", "lazy"), ("poll", "0")];

async fn index(server: &mut Running, ready: bool) -> Vec<String> {
    let request = RepositoryIndexRequest {
        ready,
        ..Default::default()
    };
    let models = server
        .v2
        .repository_index(request)
        .await
        .unwrap()
        .into_inner()
        .models;
    let line = |m: &repository_index_response::ModelIndex| {
        format!("{}/{} {} {}", m.name, m.version, m.state, m.reason)
    };
    models.iter().map(line).collect()
}

#[tokio::test]
async fn v2_lists_loads_and_unloads() {
    let mut server = Running::start(&[("model.pte", "fake")], &BY_HAND).await;
    std::fs::write(server.folder.path().join("bad.pte"), "junk").unwrap();
    assert_eq!(
        index(&mut server, false).await,
        ["m/1 UNAVAILABLE unloaded"]
    );

    for (name, parameter, expected) in [
        ("m", None, Ok(())),
        ("bad", None, Err(Code::FailedPrecondition)),
        ("../m", None, Err(Code::NotFound)),
        ("m", Some("config"), Err(Code::Unimplemented)),
    ] {
        let request = RepositoryModelLoadRequest {
            model_name: name.into(),
            parameters: parameter
                .map(|key| (key.into(), Default::default()))
                .into_iter()
                .collect(),
            ..Default::default()
        };
        let reply = server.v2.repository_model_load(request).await;
        assert_eq!(reply.map(drop).map_err(|status| status.code()), expected);
    }
    assert_eq!(
        index(&mut server, false).await,
        ["bad/1 UNAVAILABLE this is not a program", "m/1 READY "]
    );

    let request = RepositoryModelUnloadRequest {
        model_name: "m".into(),
        parameters: [("unload_dependents".into(), Default::default())].into(),
        ..Default::default()
    };
    server.v2.repository_model_unload(request).await.unwrap();
    assert!(index(&mut server, true).await.is_empty());
}

#[tokio::test]
async fn the_native_api_loads_on_a_device_and_tells_what_is_where() {
    let flags = [&BY_HAND[..], &[("device", "sim:0;sim:1,memory=1000")]].concat();
    let server = Running::start(&[("model.pte", "fake weights=600 state=50")], &flags).await;
    let module = server.client.module("m").with_device("sim:1");
    assert_eq!(module.load().await.unwrap().state, ModelState::Ready);
    let mut session = module.clone().with_profile().session().await.unwrap();

    let status = server.client.status().await.unwrap();
    let memory = [("state".into(), 50), ("weights".into(), 600)].into();
    let (device, replica) = (&status.devices[1], &status.models[0].replicas[0]);
    assert_eq!((&device.memory, &replica.memory), (&memory, &memory));
    assert_eq!(replica.placement["sim:0"], "the model is pinned elsewhere");
    assert!(device.info.simulated && !status.devices[2].runs_models);
    assert_eq!(
        (&*status.sessions[0].device, status.sessions[0].state_bytes),
        ("sim:1", 50)
    );
    assert_eq!(server.client.runtime().await.unwrap().devices.len(), 2);
    assert_eq!(module.plans().await.unwrap()[0].text, "scale");

    module.unload().await.unwrap();
    let model = server.client.models().await.unwrap().remove(0);
    assert!(model.state == ModelState::Unloaded && model.replicas[0].retired);
    let step = session
        .forward([vector(&[1.0])])
        .await
        .unwrap()
        .profile
        .remove(0);
    assert_eq!(
        (&*step.origin, step.time),
        ("fake::scale", Duration::from_micros(5))
    );

    session.close().await;
    assert!(
        server.client.status().await.unwrap().devices[1]
            .memory
            .is_empty()
    );
}

#[tokio::test]
async fn both_apis_rank_their_calls_in_one_queue_and_share_batches() {
    let probe = Probe::new();
    let server = Running::of(&format!("fake batches=1 probe={}", probe.id)).await;
    let mut calls = tokio::task::JoinSet::new();
    for (waiting, (x, priority)) in [
        (BLOCK, Ok(Priority::Normal)),
        (1.0, Err(3)),
        (2.0, Ok(Priority::Low)),
        (3.0, Err(0)),
        (4.0, Ok(Priority::High)),
        (5.0, Err(1)),
    ]
    .into_iter()
    .enumerate()
    {
        let (module, mut v2, mut request) =
            (server.client.module("m"), server.v2.clone(), forward(x));
        calls.spawn(async move {
            match priority {
                Ok(priority) => {
                    let reply = module.with_priority(priority).forward([vector(&[x])]).await;
                    assert_eq!(reply.unwrap().batch_size, if x == BLOCK { 1 } else { 5 });
                }
                Err(level) => {
                    set(&mut request, "priority", Uint64Param(level));
                    v2.model_infer(request).await.unwrap();
                }
            }
        });
        match waiting {
            0 => probe.until_blocked().await,
            _ => {
                server
                    .until_metric(&format!(
                        r#"pteron_requests_waiting{{model="m",version="1"}} {waiting}"#
                    ))
                    .await
            }
        }
    }

    probe.release();
    calls.join_all().await;
    assert_eq!(probe.runs(), [0.0, BLOCK, 4.0, 5.0, 3.0, 1.0, 2.0]);
    let statistics = server
        .v2
        .clone()
        .model_statistics(ModelStatisticsRequest::default())
        .await;
    let statistics = &statistics.unwrap().into_inner().model_stats[0];
    assert_eq!(
        (statistics.inference_count, statistics.execution_count),
        (6, 2)
    );
}

#[tokio::test]
async fn a_grpc_deadline_that_the_backlog_would_pass_is_refused_at_once() {
    let probe = Probe::new();
    let server = Running::of(&format!("fake probe={}", probe.id)).await;
    let start = |x| {
        let module = server.client.module("m");
        tokio::spawn(async move { module.forward([vector(&[x])]).await })
    };
    let slow = start(BLOCK);
    probe.until_blocked().await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(100)).await;
    tokio::time::resume();
    probe.release();
    slow.await.unwrap().unwrap();

    probe.close();
    start(BLOCK);
    probe.until_blocked().await;
    start(1.0);
    server
        .until_metric(r#"pteron_requests_waiting{model="m",version="1"} 1"#)
        .await;
    let hurried = server
        .client
        .module("m")
        .with_timeout(Duration::from_secs(20));
    assert_eq!(
        hurried.forward([vector(&[1.0])]).await.unwrap_err().kind(),
        ErrorKind::QueueFull
    );
    probe.release();
}
