use pteron_client::{EValue, ErrorKind};
use pteron_proto::inference::ModelInferRequest;
use tonic::Code;

use crate::fixture::{calls, filled};
use crate::process::{Server, assert_has, v2_request};

const BERT: &str = "bert-xnnpack";

#[tokio::test]
async fn inputs_that_the_model_cannot_take_are_refused_through_both_apis() {
    let ones = |shape: &[usize]| filled(shape, 1i64);
    let floats = |shape: &[usize]| filled(shape, 1f32);
    let scalars = |int: i64| {
        vec![
            floats(&[2, 3]),
            int.into(),
            2.5.into(),
            true.into(),
            EValue::None,
        ]
    };

    let server = Server::of_fixtures();
    for (model, inputs, parts) in [
        (BERT, vec![ones(&[1, 4])], &["input"][..]),
        (BERT, vec![ones(&[1, 4]); 3], &["input"]),
        (
            BERT,
            vec![filled(&[1, 4], 1i32), ones(&[1, 4])],
            &["input_0", "int64"],
        ),
        (
            BERT,
            vec![ones(&[1, 4]), ones(&[4])],
            &["input_1", "rank 1", "rank 2"],
        ),
        (
            BERT,
            vec![ones(&[1, 33]); 2],
            &["input_0 has shape [1, 33]", "bound of 32"],
        ),
        (
            BERT,
            vec![filled(&[1, 4], 100i64), ones(&[1, 4])],
            &["input_0", "index 100"],
        ),
        (
            BERT,
            vec![filled(&[1, 4], -1i64), ones(&[1, 4])],
            &["input_0", "index -1"],
        ),
        (
            "resnet-portable",
            vec![floats(&[1, 3, 32, 31])],
            &["input_0", "[1, 3, 32, 31]"],
        ),
        (
            "add",
            vec![floats(&[2, 2]), floats(&[2, 3])],
            &["[2, 2]", "[2, 3]"],
        ),
        (
            "scalars",
            scalars(4),
            &["input_1", "the int 4", "the int 3"],
        ),
    ] {
        let status = server.v2(v2_request(model, &inputs)).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument, "{status}");
        let error = server
            .client()
            .await
            .module(model)
            .forward(inputs)
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");

        for message in [status.message(), error.message()] {
            assert!(
                message.starts_with(&format!("{model}.forward: ")),
                "{message}"
            );
            parts.iter().for_each(|part| assert_has(message, part));
        }
        server.replay(model, &calls(model)[0]).await;
    }
}

#[tokio::test]
async fn a_wrong_name_byte_length_or_size_is_refused() {
    type Spoil = fn(&mut ModelInferRequest);
    let cases: [(Spoil, &str); 5] = [
        (
            |r| r.inputs[0].name = "ids".into(),
            "no input \"ids\"; the inputs are [\"input_0\", \"input_1\"]",
        ),
        (
            |r| r.raw_input_contents[1].truncate(31),
            "input_1 has 31 bytes, but int64[1, 4] takes 32",
        ),
        (
            |r| r.inputs[0].shape = vec![-1, 4],
            "input_0 has shape [-1, 4], but a size can't be negative",
        ),
        (|r| r.inputs[0].shape = vec![1 << 62, 4], "overflows"),
        (|r| r.inputs[0].shape = vec![(1 << 61) + 1, 4], "overflows"),
    ];

    let server = Server::of_fixtures();
    for (spoil, part) in cases {
        let mut request = v2_request(BERT, &vec![filled(&[1, 4], 1i64); 2]);
        spoil(&mut request);
        let status = server.v2(request).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument, "{status}");
        assert_has(status.message(), part);
        server.replay(BERT, &calls(BERT)[0]).await;
    }
}
