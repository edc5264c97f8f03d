use pteron_client::{DType, EValue, ErrorKind, Tensor};
use pteron_proto::inference::InferTensorContents;
use tonic::Code;

use crate::fixture::{as_tensor, calls, filled, fixtures, program};
use crate::process::{Server, assert_has, v2_request};

#[tokio::test]
async fn every_recorded_call_is_answered_through_both_apis() {
    let server = Server::of_fixtures();
    let mut replayed = 0;
    for entry in std::fs::read_dir(fixtures()).unwrap().map(Result::unwrap) {
        if entry.path().join("case.json").exists() {
            let name = entry.file_name().into_string().unwrap();
            for call in calls(&name) {
                server.replay(&name, &call).await;
                replayed += 1;
            }
        }
    }
    assert!(replayed >= 20, "{replayed}");
}

#[tokio::test]
async fn typed_contents_give_the_same_answer_as_raw_ones() {
    let server = Server::of_fixtures();
    let call = calls("bert-portable").remove(0);
    let mut request = v2_request("bert-portable", &call.inputs);

    request.raw_input_contents.clear();
    for (input, value) in request.inputs.iter_mut().zip(&call.inputs) {
        let int64_contents = value.to_tensor().unwrap().to_vec().unwrap();
        input.contents = Some(InferTensorContents {
            int64_contents,
            ..Default::default()
        });
    }
    call.check(&server.v2(request).await.unwrap());
}

#[tokio::test]
async fn a_channels_last_image_gives_the_same_answer() {
    let server = Server::of_fixtures();
    let mut call = calls("resnet-xnnpack").remove(0);
    let image = call.inputs.remove(0);
    let (shape, planes) = (
        image.to_tensor().unwrap().shape(),
        image.to_tensor().unwrap().to_vec::<f32>().unwrap(),
    );

    let area = shape[2] * shape[3];
    let pixels = (0..planes.len())
        .map(|at| planes[at % 3 * area + at / 3])
        .collect();
    let image = Tensor::new(shape, pixels)
        .unwrap()
        .with_dim_order([0, 2, 3, 1])
        .unwrap();
    let reply = server
        .client()
        .await
        .module("resnet-xnnpack")
        .forward([image])
        .await
        .unwrap();
    call.check(&[as_tensor(&reply.outputs[0]).unwrap()]);
}

#[tokio::test]
async fn large_empty_and_non_finite_tensors_pass_both_ways() {
    let server = Server::of_fixtures();
    let add = server.client().await.module("add");

    for (shape, x, sum) in [
        ([2048, 4096], 1.5, 3.0),
        ([2, 0], 0.0, 0.0),
        ([0, 3], 0.0, 0.0),
        ([1, 2], f32::INFINITY, f32::INFINITY),
        ([2, 2], f32::NAN, f32::NAN),
    ] {
        let (inputs, sum) = (vec![filled(&shape, x); 2], filled(&shape, sum));
        assert_eq!(
            server.v2(v2_request("add", &inputs)).await.unwrap(),
            [as_tensor(&sum).unwrap()]
        );
        assert_eq!(add.forward(inputs).await.unwrap().outputs, [sum]);
    }
}

#[tokio::test]
async fn a_request_past_128_mib_is_refused_by_server_and_client() {
    let server = Server::of_fixtures();
    let half = Tensor::from_bytes(DType::F32, [4096, 4096], vec![0; 64 << 20]).unwrap();
    let inputs = vec![EValue::from(half); 2];

    let status = server.v2(v2_request("add", &inputs)).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
    assert_has(status.message(), "128.0 MiB; raise --max-message-size");

    let error = server
        .client()
        .await
        .module("add")
        .forward(inputs)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::MessageTooLarge);
    server.replay("add", &calls("add")[0]).await;
}

#[tokio::test]
async fn a_new_length_compiles_nothing() {
    let server = Server::of_fixtures();
    for name in ["bert-portable", "bert-xnnpack"] {
        let bert = server.client().await.module(name);
        bert.describe().await.unwrap();
        let plans = || server.metric(&format!("pteron_plans_compiled_total{{model=\"{name}\""));
        let at_load = plans();
        assert!(at_load >= 1.0);

        for shape in [[1, 7], [1, 19], [3, 2], [2, 31], [4, 32]] {
            let reply = bert.forward(vec![filled(&shape, 1i64); 2]).await.unwrap();
            assert_eq!(reply.outputs[0].to_tensor().unwrap().shape()[..2], shape);
        }
        assert_eq!(plans(), at_load, "{name}");
    }
}

#[tokio::test]
async fn a_damaged_or_unsupported_file_fails_alone_with_its_reason() {
    let folder = tempfile::tempdir().unwrap();
    let good = std::fs::read(program("resnet-xnnpack")).unwrap();
    let write = |name: &str, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
    write("good.pte", &good);
    write("cut.pte", &good[..good.len() / 2]);
    write("empty.pte", b"");
    write("page.pte", b"<!DOCTYPE html><title>404</title>");
    write("odd.pte", &std::fs::read(program("unsupported")).unwrap());

    let server = Server::start(&[folder.path().to_str().unwrap()]);
    let call = calls("resnet-xnnpack").remove(0);
    for name in ["cut", "empty", "page"] {
        assert_has(&server.log, &format!("failed to load model=\"{name}\""));
        let status = server.v2(v2_request(name, &call.inputs)).await.unwrap_err();
        assert_eq!(status.code(), Code::FailedPrecondition, "{status}");
        let error = server
            .client()
            .await
            .module(name)
            .describe()
            .await
            .unwrap_err();
        assert_eq!(
            (error.kind(), error.message()),
            (ErrorKind::DamagedModel, status.message())
        );
        server.replay("good", &call).await;
    }

    let status = server
        .v2(v2_request("odd", &call.inputs))
        .await
        .unwrap_err();
    assert_eq!(status.code(), Code::Unimplemented);
    assert_has(status.message(), "example::warp.out");
    assert_has(status.message(), "example::weave.out");

    write("cut.pte", &good);
    server.replay("cut", &call).await;
}

#[tokio::test]
async fn the_memory_cap_refuses_a_model_or_a_call_that_would_pass_it() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(program("add"), folder.path().join("add.pte")).unwrap();
    let mut padded = std::fs::read(program("add")).unwrap();
    padded.resize(3 << 20, 0);
    std::fs::write(folder.path().join("large.pte"), padded).unwrap();
    let server = Server::start(&[
        folder.path().to_str().unwrap(),
        "--device",
        "cpu,memory=2MiB",
    ]);

    for (model, shape) in [("large", [2, 2]), ("add", [1024, 1024])] {
        let status = server
            .v2(v2_request(model, &vec![filled(&shape, 1f32); 2]))
            .await
            .unwrap_err();
        assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
        assert_has(status.message(), "--device cpu,memory=");
        server.replay("add", &calls("add")[0]).await;
    }

    let limit = server.metric("pteron_device_memory_limit_bytes{device=\"cpu\"}");
    assert_eq!(limit, f64::from(2 << 20));
    assert!((1.0..=limit).contains(&server.metric("pteron_device_memory_used_bytes{")));
    assert_eq!(
        server.metric("pteron_device_memory_used_bytes{device=\"cpu\",kind=\"loading\"}"),
        0.0
    );
}

#[tokio::test]
async fn concurrent_callers_each_get_their_own_answer() {
    let server = Server::of_fixtures();
    let add = server.client().await.module("add");
    let mut tasks = tokio::task::JoinSet::new();
    for caller in 1..=64 {
        let (add, shape, x) = (add.clone(), [caller, 3], caller as f32);
        tasks.spawn(async move {
            let reply = add
                .forward([filled(&shape, x), filled(&shape, 0.5f32)])
                .await;
            assert_eq!(reply.unwrap().outputs, [filled(&shape, x + 0.5)]);
        });
    }
    tasks.join_all().await;
    assert_eq!(server.metric("pteron_model_loads_total{model=\"add\""), 1.0);
}
