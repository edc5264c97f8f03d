use std::time::Duration;

use pteron_client::{DType, EValue, ErrorKind, Tensor, ValueKind};
use pteron_proto::v1::{self as pb, model_service_client::ModelServiceClient};

use super::fake::{BLOCK, PANIC, Probe};
use super::*;

#[tokio::test]
async fn a_model_is_described_with_its_bounds_and_aliases() {
    let server = Running::start(
        &[("model.pte", "fake"), ("model.toml", "inputs = ['x']")],
        &[],
    )
    .await;
    let model = server.client.module("m").describe().await.unwrap();
    assert_eq!(
        (model.version, model.default_method.as_deref()),
        (1, Some("forward"))
    );
    assert_eq!(
        model.method("forward").unwrap().inputs[0].alias.as_deref(),
        Some("x")
    );

    let inputs = &model.method("echo").unwrap().inputs;
    let ValueKind::Tensor(tensor) = &inputs[0].kind else {
        panic!("{inputs:?}")
    };
    let axes: Vec<_> = tensor
        .axes
        .iter()
        .map(|axis| (axis.size, axis.dynamic))
        .collect();
    assert_eq!(
        (tensor.dtype, axes),
        (DType::I8, vec![(2, false), (9, true), (9, true)])
    );
    assert_eq!(inputs[1].kind, ValueKind::Fixed("né".into()));

    let runtime = server.client.runtime().await.unwrap();
    assert_eq!(
        (&*runtime.operators[0], &*runtime.devices[0].name),
        ("fake::scale", "cpu")
    );
    assert_eq!(runtime.max_message_size, 128 << 20);
}

#[tokio::test]
async fn a_tensor_in_any_dim_order_reaches_the_model_row_major() {
    let server = Running::of("fake").await;
    let last = Tensor::new([2, 2, 3], vec![0i8, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11]).unwrap();
    let inputs = [
        last.with_dim_order([1, 2, 0]).unwrap().into(),
        "né".into(),
        EValue::None,
    ];

    let reply = server
        .client
        .module("m")
        .execute("echo", inputs)
        .await
        .unwrap();
    let row_major = Tensor::new([2, 2, 3], (0..12i8).collect()).unwrap();
    assert_eq!(reply.outputs, [row_major.into(), "né".into(), EValue::None]);
    assert_eq!((reply.version, &*reply.device), (1, "cpu"));
}

#[tokio::test]
async fn a_malformed_tensor_is_an_invalid_argument() {
    let server = Running::of("fake").await;
    let mut stub = ModelServiceClient::new(server.channel.clone());
    let tensor = |dtype, shape: &[i64], dim_order: &[i32]| {
        let (shape, dim_order, data) = (shape.into(), dim_order.into(), vec![0; 8].into());
        Some(pb::e_value::Value::TensorValue(pb::Tensor {
            dtype,
            shape,
            dim_order,
            data,
        }))
    };
    let float = pb::DType::Float32.into();

    for (value, fault) in [
        (None, "holds no value"),
        (tensor(99, &[2], &[]), "has dtype 99"),
        (
            tensor(float, &[3], &[]),
            "has 8 bytes, but float32[3] takes 12",
        ),
        (
            tensor(float, &[-2], &[]),
            "has shape [-2], but a size can't be negative",
        ),
        (
            tensor(float, &[i64::MAX, 4], &[]),
            "has shape [9223372036854775807, 4], whose size overflows",
        ),
        (
            tensor(float, &[1; 100_000], &[]),
            "has 100000 axes, but the limit is 64",
        ),
        (tensor(float, &[1, 2], &[1, 1]), "has a dim order"),
        (tensor(float, &[1, 2], &[1, 0, -5]), "has a dim order"),
    ] {
        let request = pb::ExecuteRequest {
            model: Some(pb::ModelRef {
                name: "m".into(),
                version: None,
            }),
            inputs: vec![pb::EValue { value }],
            ..Default::default()
        };
        let status = stub.execute(request).await.unwrap_err();
        assert_eq!(status.code(), tonic::Code::InvalidArgument);
        assert!(
            status
                .message()
                .starts_with(&format!("m.forward: input_0 {fault}")),
            "{status}"
        );
    }
}

#[tokio::test]
async fn the_client_gives_each_failure_its_kind_and_the_servers_reason() {
    let files = [("model.pte", "fake scale=2 repeat=2")];
    let server = Running::start(&files, &[("max_message_size", "4KiB")]).await;
    let m = || server.client.module("m");

    for (module, method, input, kind, part) in [
        (
            server.client.module("é".repeat(999)),
            "",
            vec![1.0],
            ErrorKind::ModelNotFound,
            "éé\"...; the server has: m",
        ),
        (
            m().with_version(2),
            "",
            vec![1.0],
            ErrorKind::ModelNotFound,
            "no version 2",
        ),
        (
            m(),
            "decode",
            vec![1.0],
            ErrorKind::MethodNotFound,
            "choose from \"forward\", \"echo\"",
        ),
        (
            m().with_device("cuda:0"),
            "",
            vec![1.0],
            ErrorKind::DeviceNotFound,
            "no device \"cuda:0\"",
        ),
        (
            m(),
            "",
            vec![PANIC],
            ErrorKind::Internal,
            "the kernel's own fault",
        ),
        (
            m(),
            "",
            vec![1.0; 2000],
            ErrorKind::MessageTooLarge,
            "the request is past the limit of 4.0 KiB; raise --max-message-size",
        ),
        (
            m(),
            "",
            vec![1.0; 768],
            ErrorKind::MessageTooLarge,
            "the reply of 6.0 KiB is past the limit",
        ),
    ] {
        let error = module.execute(method, [vector(&input)]).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.message().contains(part), "{error}");

        let good = m()
            .with_device("cpu")
            .with_timeout(Duration::MAX)
            .forward([vector(&[1.0])])
            .await;
        assert_eq!(good.unwrap().outputs, [vector(&[2.0, 2.0]).into()]);
    }
}

#[tokio::test]
async fn a_call_that_times_out_in_the_queue_never_runs() {
    let probe = Probe::new();
    let server = Running::of(&format!("fake probe={}", probe.id)).await;
    let (module, blocker) = (server.client.module("m"), server.client.module("m"));
    tokio::spawn(async move { blocker.forward([vector(&[BLOCK])]).await });
    probe.until_blocked().await;

    let hurried = module.clone().with_timeout(Duration::from_millis(20));
    let error = hurried.forward([vector(&[7.0])]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeadlineExceeded, "{error}");
    server
        .until_metric(r#"pteron_requests_waiting{model="m",version="1"} 0"#)
        .await;

    probe.release();
    module.forward([vector(&[8.0])]).await.unwrap();
    assert_eq!(probe.runs(), [0.0, BLOCK, 8.0]);
}

#[tokio::test]
async fn a_flooded_connection_is_still_read_and_keeps_the_calls_that_were_let_in() {
    let probe = Probe::new();
    let program = format!("fake probe={}", probe.id);
    let server = Running::start(&[("model.pte", &program)], &[("max_queue", "20")]).await;
    let send = |x| {
        let module = server.client.module("m");
        tokio::spawn(async move { module.forward([vector(&[x])]).await })
    };
    let mut calls = vec![send(BLOCK)];
    probe.until_blocked().await;
    calls.extend((0..20).map(|_| send(1.0)));
    let full = r#"pteron_requests_waiting{model="m",version="1"} 20"#;
    server.until_metric(full).await;

    for _ in 0..10 {
        let error = send(2.0).await.unwrap().unwrap_err();
        assert!(error.to_string().contains("--max-queue"), "{error}");
    }
    probe.release();
    for call in calls {
        call.await.unwrap().unwrap();
    }
}
