use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::fake::{BLOCK, Probe};
use super::*;

const INFER: &str = "POST /v2/models/m/infer";
const JSON_LENGTH: &str = "inference-header-content-length";

pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) json: Value,
    binary: Vec<u8>,
}

impl Reply {
    #[track_caller]
    fn assert_refused(&self, status: u16, part: &str) {
        assert_eq!(self.status, status, "{}", self.json);
        assert!(
            self.json["error"].as_str().unwrap().contains(part),
            "{}",
            self.json
        );
    }
}

pub(crate) async fn open(server: &Running, route: &str, headers: &str, body: &[u8]) -> TcpStream {
    let length = body.len();
    let head = format!(
        "{route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\
         content-length: {length}\r\n{headers}\r\n"
    );
    let mut stream = TcpStream::connect(server.http).await.unwrap();
    stream
        .write_all(&[head.as_bytes(), body].concat())
        .await
        .unwrap();
    stream
}

/// A reply's JSON must be strict.
async fn exchange(server: &Running, route: &str, headers: &str, body: &[u8]) -> Reply {
    let (mut stream, mut bytes) = (open(server, route, headers, body).await, Vec::new());
    stream.read_to_end(&mut bytes).await.unwrap();
    let end = bytes
        .windows(4)
        .position(|part| part == b"\r\n\r\n")
        .unwrap();
    let (head, body) = (str::from_utf8(&bytes[..end]).unwrap(), &bytes[end + 4..]);

    let length = head.lines().find_map(|line| line.strip_prefix(JSON_LENGTH));
    let (json, binary) =
        body.split_at(length.map_or(body.len(), |text| text[2..].parse().unwrap()));
    Reply {
        status: head[9..12].parse().unwrap(),
        json: serde_json::from_slice(json).unwrap(),
        binary: binary.into(),
    }
}

pub(crate) async fn send(server: &Running, route: &str, body: impl AsRef<[u8]>) -> Reply {
    exchange(server, route, "", body.as_ref()).await
}

async fn send_binary(server: &Running, json: &str, binary: &[u8]) -> Reply {
    let header = format!("{JSON_LENGTH}: {}\r\n", json.len());
    exchange(server, INFER, &header, &[json.as_bytes(), binary].concat()).await
}

/// A call to `forward`, with `rest` among the request's keys.
pub(crate) fn forward(shape: &str, data: &str, rest: &str) -> String {
    format!(
        r#"{{"inputs":[{{"data":{data},"name":"input_0","datatype":"FP32","shape":{shape}}}]{rest}}}"#
    )
}

fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|x| x.to_le_bytes()).collect()
}

#[tokio::test]
async fn nan_and_infinities_are_read_in_both_spellings_and_written_as_strict_json() {
    let server = Running::of("fake scale=2").await;
    let data = r#"[0.1, NaN, Infinity, -Infinity, "NaN", "Infinity", "-Infinity"]"#;
    let reply = send(&server, INFER, forward("[7]", data, r#","id":"\"né\"""#)).await;
    let data = json!([
        0.2,
        "NaN",
        "Infinity",
        "-Infinity",
        "NaN",
        "Infinity",
        "-Infinity"
    ]);
    let expected = json!({
        "model_name": "m",
        "model_version": "1",
        "id": "\"né\"",
        "parameters": {"device": "cpu"},
        "outputs": [{"name": "output_0", "datatype": "FP32", "shape": [7], "data": data}],
    });
    assert_eq!((reply.status, reply.json), (200, expected));
}

#[tokio::test]
async fn a_tensor_of_shape_0_passes_as_json_and_as_binary() {
    let server = Running::of("fake").await;
    let reply = send(&server, INFER, forward("[0]", "[]", "")).await;
    let output = &reply.json["outputs"][0];
    assert_eq!(
        (&output["shape"], &output["data"]),
        (&json!([0]), &json!([]))
    );

    let reply = send_binary(&server, "", &[]).await;
    let output = &reply.json["outputs"][0];
    assert_eq!(output["parameters"]["binary_data_size"], 0);
    assert_eq!((&output["shape"], reply.binary.len()), (&json!([0]), 0));

    let mut request = super::v2::forward(0.0);
    (request.inputs[0].shape, request.raw_input_contents) = (vec![0], vec![Default::default()]);
    let reply = server
        .v2
        .clone()
        .model_infer(request)
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        (
            &reply.outputs[0].shape[..],
            reply.raw_output_contents[0].len()
        ),
        (&[0][..], 0)
    );
}

#[tokio::test]
async fn json_as_editors_and_other_clients_write_it_means_the_same() {
    let server = Running::of("fake scale=2").await;
    let plain = forward("[2]", "[1,2]", "");
    let pretty = serde_json::to_string_pretty(&plain.parse::<Value>().unwrap()).unwrap();
    for body in [
        format!("\u{feff}{plain}"),
        format!("{}\r\n\r\n", pretty.replace('\n', "\r\n")),
        forward(
            "[2.0]",
            "[1.0,2e0]",
            r#","id":null,"outputs":null,"model_name":"m""#,
        ),
    ] {
        let reply = send(&server, INFER, &body).await;
        assert_eq!(
            reply.json["outputs"][0]["data"],
            json!([2.0, 4.0]),
            "{body}"
        );
    }

    let utf16 = format!("\u{feff}{plain}");
    let utf16: Vec<_> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    send(&server, INFER, utf16)
        .await
        .assert_refused(400, "send it as UTF-8");
}

#[tokio::test]
async fn each_tensor_chooses_between_json_and_binary() {
    let server = Running::of("fake").await;
    let numbers = json!({"name": "input_0", "datatype": "INT8", "shape": [2, 1, 1]});
    let text = json!({"name": "input_1", "datatype": "BYTES", "shape": []});
    let forms = [
        (numbers, json!([[[-1]], [[5]]]), &b"\xff\x05"[..]),
        (text, json!(["né"]), "\x03\0\0\0né".as_bytes()),
    ];

    for binary in [0, 1] {
        let mut inputs = forms.clone().map(|form| form.0);
        inputs[binary]["parameters"] = json!({"binary_data_size": forms[binary].2.len()});
        inputs[1 - binary]["data"] = forms[1 - binary].1.clone();
        let request = json!({
            "parameters": {"method": "echo", "binary_data_output": true},
            "inputs": inputs,
            "outputs": [
                {"name": format!("output_{binary}"), "parameters": {"binary_data": false}},
                {"name": format!("output_{}", 1 - binary)},
            ],
        });

        let reply = send_binary(&server, &request.to_string(), forms[binary].2).await;
        let flat = [json!([-1, 5]), json!(["né"])];
        assert_eq!(
            reply.json["outputs"][binary]["data"], flat[binary],
            "{}",
            reply.json
        );
        assert_eq!(reply.binary, forms[1 - binary].2);
    }
}

#[tokio::test]
async fn a_body_with_no_json_is_the_only_input() {
    let server = Running::of("fake scale=2").await;
    let reply = send_binary(&server, "", &floats(&[1.0, 2.5])).await;
    assert_eq!(reply.json["outputs"][0]["shape"], json!([2]));
    assert_eq!(reply.binary, floats(&[2.0, 5.0]));

    let reply = send_binary(&server, "", &[0; 7]).await;
    reply.assert_refused(400, "m.forward: input_0 has 7 bytes");
}

#[tokio::test]
async fn a_bad_body_gets_a_400_that_says_what_to_fix_and_the_next_call_works() {
    let server = Running::of("fake scale=2").await;
    let good = forward("[1]", "[1]", "");
    let with = |rest: &str| forward("[1]", "[1]", rest);
    let many = |item: &str, count| vec![item; count].join(",");
    let keys: Vec<_> = (0..17).map(|key| format!("\"{key}\":0")).collect();
    let deep = "[".repeat(100_000);

    for (body, part) in [
        (String::new(), "line 1 column 0: EOF"),
        ("[]".into(), "expected object but found array"),
        (deep.clone(), "expected object but found array"),
        (
            "{\n'inputs': []}".into(),
            "line 2 column 1: key must be a string",
        ),
        (format!("{good}x"), "trailing characters"),
        (forward("[1]", "[1,]", ""), "trailing comma"),
        (
            forward("[1]", &deep, ""),
            "nests deeper than the limit of 64",
        ),
        ("{}".into(), "m.forward: input_0 is missing"),
        (
            r#"{"inputs":[{"name":"input_0"}]}"#.into(),
            "needs a name, a datatype and a shape",
        ),
        (
            forward("[1]", "null", ""),
            "needs either data or binary_data_size",
        ),
        (forward("[1.5]", "[1]", ""), "expected an integer"),
        (forward("[-1]", "[1]", ""), "a size can't be negative"),
        (
            forward("[2]", "[1]", ""),
            "m.forward: input_0 has a list of 1",
        ),
        (forward("[1099511627776]", "[1]", ""), "takes 1099511627776"),
        (forward("[1]", "[\"one\"]", ""), "which is no float32"),
        (
            forward(&format!("[{}]", many("1", 65)), "[1]", ""),
            "axes than the limit of 64",
        ),
        (good.replace("FP32", "FLOAT"), "but it takes FP32"),
        (with(r#","inputs":[]"#), "\"inputs\" is given twice"),
        (with(r#","paramters":{}"#), "there is no key \"paramters\""),
        (
            with(r#","parameters":{"method":["echo"]}"#),
            "expected a string, a number",
        ),
        (
            with(r#","parameters":{"binary_data_output":1}"#),
            "must be a bool",
        ),
        (
            with(&format!(r#","parameters":{{{}}}"#, keys.join(","))),
            "keys than the limit of 16",
        ),
        (
            with(r#","outputs":[{"name":"y"}]"#),
            "there is no output \"y\"",
        ),
        (
            with(&format!(
                r#","outputs":[{}]"#,
                many(r#"{"name":"y"}"#, 4097)
            )),
            "outputs than the limit of 4096",
        ),
        (
            with(r#","outputs":[{"name":"output_0","parameters":{"classification":-1}}]"#),
            "classification of output_0 must be an integer",
        ),
    ] {
        let reply = send(&server, INFER, &body).await;
        reply.assert_refused(400, part);
        assert_eq!(reply.json["reason"], "INVALID_INPUT");
        let reply = send(&server, INFER, &good).await;
        assert_eq!(reply.json["outputs"][0]["data"], json!([2.0]));
    }

    for end in 0..good.len() {
        send(&server, INFER, &good[..end])
            .await
            .assert_refused(400, "the JSON is wrong at line 1");
    }
}

#[tokio::test]
async fn binary_sizes_must_add_up() {
    let server = Running::of("fake").await;
    let json = |size: i64| {
        let parameters = json!({"binary_data_size": size});
        let input =
            json!({"name": "input_0", "datatype": "FP32", "shape": [1], "parameters": parameters});
        json!({"inputs": [input]}).to_string()
    };
    for (size, sent, part) in [
        (4, 3, "3 are left"),
        (-1, 4, "must be a count of bytes"),
        (4, 5, "1 bytes that no input's binary_data_size covers"),
        (8, 8, "input_0 has 8 bytes, but float32[1] takes 4"),
    ] {
        send_binary(&server, &json(size), &vec![0; sent])
            .await
            .assert_refused(400, part);
    }
    for length in ["3", "-1", "two"] {
        let reply = exchange(
            &server,
            INFER,
            &format!("{JSON_LENGTH}: {length}\r\n"),
            b"{}",
        )
        .await;
        reply.assert_refused(400, "Inference-Header-Content-Length must be");
    }
}

#[tokio::test]
async fn the_message_limit_holds_for_what_json_becomes_and_for_the_reply() {
    let flags = [("max_message_size", "4KiB")];
    let server = Running::start(&[("model.pte", "fake scale=2")], &flags).await;
    let zeros = |count: usize, rest| {
        let data = format!("[{}]", vec!["0"; count].join(","));
        send(&server, INFER, forward(&format!("[{count}]"), &data, rest))
    };
    let classes = |count| match count {
        1 => r#","outputs":[{"name":"output_0","parameters":{"classification":1}}]"#,
        _ => r#","outputs":[{"name":"output_0","parameters":{"classification":1024}}]"#,
    };

    assert_eq!(
        zeros(1024, classes(1)).await.json["outputs"][0]["data"],
        json!(["0.0:0"])
    );
    zeros(1025, classes(1))
        .await
        .assert_refused(413, "the request, once decoded, is past");
    for rest in [
        "",
        classes(1024),
        r#","parameters":{"binary_data_output":true}"#,
    ] {
        zeros(1024, rest)
            .await
            .assert_refused(413, "m.forward: the reply is past the limit of 4");
    }
}

#[tokio::test]
async fn what_json_becomes_and_a_growing_reply_count_as_bytes_in_flight() {
    let flags = [("max_message_size", "4MiB"), ("max_in_flight", "8MiB")];
    let server = Running::start(&[("model.pte", "fake scale=2")], &flags).await;
    // 2 MB of text that becomes 4 MB, and would come back as 4 MB of text.
    let zeros = format!("[{}]", vec!["0"; 1_000_000].join(","));
    let call = |rest| send(&server, INFER, forward("[1000000]", &zeros, rest));

    call("")
        .await
        .assert_refused(503, "m.forward: the requests in flight would pass");
    let binary = call(r#","parameters":{"binary_data_output":true}"#).await;
    assert_eq!((binary.status, binary.binary.len()), (200, 4_000_000));
}

#[tokio::test]
async fn each_kind_of_refusal_has_its_status_and_a_json_body() {
    let server = Running::of("fake").await;
    let call = |rest| forward("[1]", "[1]", rest);
    let shared_memory =
        r#","outputs":[{"name":"output_0","parameters":{"shared_memory_region":"r"}}]"#;
    for (route, body, status, part) in [
        (
            "POST /v2/models/other/infer",
            call(""),
            404,
            "no model \"other\"",
        ),
        (
            "POST /v2/models/m/versions/2/infer",
            call(""),
            404,
            "version 2",
        ),
        (
            INFER,
            call(r#","parameters":{"sequence_id":18446744073709551615}"#),
            404,
            "no sequence",
        ),
        (INFER, call(shared_memory), 501, "shared_memory_region"),
        (
            "GET /v2/models/m/infer",
            String::new(),
            405,
            "doesn't take GET",
        ),
        ("GET /v2/models/%ff", String::new(), 400, "not UTF-8"),
        ("GET /v2/logging", String::new(), 404, "no route"),
        (
            "POST /v2/repository/index",
            r#"{"redy":true}"#.into(),
            400,
            "has only ready",
        ),
    ] {
        send(&server, route, body)
            .await
            .assert_refused(status, part);
    }

    let server = Running::of("junk").await;
    send(&server, INFER, call(""))
        .await
        .assert_refused(424, "not a program");
    let loaded = send(&server, "POST /v2/repository/index", r#"{"ready":true}"#).await;
    assert_eq!(loaded.json, json!([]));
}

#[tokio::test]
async fn a_call_whose_client_leaves_or_runs_out_of_time_never_runs() {
    let probe = Probe::new();
    let server = Running::of(&format!("fake probe={}", probe.id)).await;
    let call = |x: f32, rest| forward("[1]", &format!("[{x}]"), rest);
    let _slow = open(&server, INFER, "", call(BLOCK, "").as_bytes()).await;
    probe.until_blocked().await;

    let leaving = open(&server, INFER, "", call(7.0, "").as_bytes()).await;
    server
        .until_metric(r#"pteron_requests_waiting{model="m",version="1"} 1"#)
        .await;
    drop(leaving);
    server
        .until_metric(
            r#"pteron_requests_total{model="m",version="1",api="v2_http",code="CANCELLED"} 1"#,
        )
        .await;
    let hurried = send(
        &server,
        INFER,
        call(8.0, r#","parameters":{"timeout":1000}"#),
    )
    .await;
    hurried.assert_refused(504, "timeout has passed");

    probe.release();
    assert_eq!(send(&server, INFER, call(9.0, "")).await.status, 200);
    assert!(probe.runs().ends_with(&[BLOCK, 9.0]), "{:?}", probe.runs());
}
