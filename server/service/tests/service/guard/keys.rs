//! API keys: rights, lists of models, rates, sessions, and changes to the file.

use prost::Message;
use pteron_proto::inference as pb;

use super::link::Outcome::*;
use super::link::{V2, frame};
use super::*;

const ROOT: &str = "every-right-0123456789";
const APP: &str = "app-key-0123456789";
const ADMIN: &str = "admin-key-0123456789";
const WATCHER: &str = "watcher-key-0123456789";
const NARROW: &str = "narrow-key-0123456789";
const IDLE: &str = "idle-key-0123456789";
const EXPIRED: &str = "expired-key-0123456789";

/// The key of `admin` is given by its digest, as from `sha256sum`.
const FILE: &str = r#"
[app]
key = ["app-key-0123456789", "next-app-key-0123456789"]
expires = 2200-01-01

[admin]
sha256 = "6d843254d280913cb5f8e0b48efffb584cce7ff577178fe68e738ddf193af10c"
rights = ["admin"]

[watcher]
key = "watcher-key-0123456789"
rights = "monitor"

[narrow]
key = "narrow-key-0123456789"
rights = ["infer", "admin"]
models = ["m", "new-*"]

[idle]
key = "idle-key-0123456789"
rights = []

[expired]
key = "expired-key-0123456789"
rights = ["infer", "admin"]
expires = 2020-01-01T00:00:00Z
"#;

async fn start(file: &str, settings: &[(&'static str, &str)]) -> Guarded {
    let keys = [
        ("api_keys", "keys.toml"),
        ("api_key", "every-right-0123456789\n"),
    ];
    Guarded::start(&[("keys.toml", file)], &[&keys, settings].concat()).await
}

/// Every way in, by the keys that it serves. None stands for anyone.
fn ways_in() -> Vec<(Option<&'static [&'static str]>, &'static str)> {
    let valid = &[ROOT, APP, ADMIN, WATCHER, NARROW, IDLE][..];
    let groups = [
        (
            None,
            "v2:ServerLive v2:ServerReady rpc:/grpc.health.v1.Health/Check
             GET:/v2/health/live GET:/v2/health/ready GET:/",
        ),
        (
            Some(valid),
            "v2:ServerMetadata v2:ModelReady v2:ModelStatistics v2:RepositoryIndex
             model:DescribeRuntime admin:ListModels
             rpc:/grpc.reflection.v1.ServerReflection/ServerReflectionInfo
             rpc:/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo
             GET:/v2 GET:/v2/models/stats GET:/v2/models/m/ready GET:/v2/models/m/stats
             GET:/v2/models/m/versions/1/ready GET:/v2/models/m/versions/1/stats
             POST:/v2/repository/index GET:/v1/models",
        ),
        (
            Some(&[ROOT, APP, NARROW]),
            "v2:ModelInfer v2:ModelStreamInfer v2:ModelMetadata v2:ModelConfig
             model:Execute model:RunSession model:DescribeModel
             text:Generate text:RunConversation POST:/v1/completions POST:/v1/chat/completions
             GET:/v2/models/m GET:/v2/models/m/config POST:/v2/models/m/infer
             GET:/v2/models/m/versions/1 GET:/v2/models/m/versions/1/config
             POST:/v2/models/m/versions/1/infer",
        ),
        (
            Some(&[ROOT, ADMIN, WATCHER]),
            "admin:GetStatus GET:/status GET:/metrics",
        ),
        (
            Some(&[ROOT, ADMIN, NARROW]),
            "v2:RepositoryModelUnload v2:RepositoryModelLoad
             admin:UnloadModel admin:LoadModel admin:GetPlans
             POST:/v2/repository/models/m/unload POST:/v2/repository/models/m/load",
        ),
    ];
    let ways = groups.map(|(keys, ways)| ways.split_whitespace().map(move |way| (keys, way)));
    ways.into_iter().flatten().collect()
}

/// Tries a way in, with `model` wherever its request has a place for one.
async fn try_way(server: &Guarded, key: &str, way: &str, model: &str) -> link::Answer {
    let (kind, name) = way.split_once(':').unwrap();
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let named = field(1, model.as_bytes());
    let (path, message) = match kind {
        "GET" | "POST" => {
            let path = format!("{name}/").replace("/m/", &format!("/{model}/"));
            let (path, mut link) = (&path[..path.len() - 1], server.link(Door::Http, key).await);
            return match kind {
                "GET" => link.get(path).await,
                _ if path.ends_with("/infer") => link.post(path, link.message_of(200)).await,
                _ => link.post(path, Vec::new()).await,
            };
        }
        "v2" if name.starts_with("RepositoryModel") => {
            (format!("{V2}/{name}"), field(2, model.as_bytes()))
        }
        "v2" if name.starts_with("Model") => (format!("{V2}/{name}"), named),
        "v2" => (format!("{V2}/{name}"), Vec::new()),
        "model" if name == "RunSession" => (
            format!("/pteron.v1.ModelService/{name}"),
            field(1, &field(1, &named)),
        ),
        "model" => (format!("/pteron.v1.ModelService/{name}"), field(1, &named)),
        "text" if name == "RunConversation" => (
            format!("/pteron.v1.TextService/{name}"),
            field(1, &field(1, &named)),
        ),
        "text" => (format!("/pteron.v1.TextService/{name}"), field(1, &named)),
        "admin" => (format!("/pteron.v1.AdminService/{name}"), field(1, &named)),
        _ => (name.into(), Vec::new()),
    };
    let mut link = server.link(Door::Grpc, key).await;
    link.post(&path, frame(0, &message)).await
}

#[tokio::test]
async fn each_way_in_serves_only_the_keys_with_its_right() {
    let server = start(FILE, &[]).await;
    let bad = [
        "",
        EXPIRED,
        "app-key-0123456788",
        "app-key-012345678",
        "a.b.c",
    ];
    for (served, way) in ways_in() {
        for key in bad.iter().chain(&[ROOT, APP, ADMIN, WATCHER, NARROW, IDLE]) {
            let answer = try_way(&server, key, way, "m").await;
            let is_right = match served {
                Some(_) if bad.contains(key) => answer.outcome == Unauthenticated,
                Some(served) if !served.contains(key) => answer.outcome == Forbidden,
                // Some of these requests are empty, which only their handlers can tell.
                _ if way.starts_with("text:") => answer.text == "m: it is not a language model",
                _ => matches!(answer.outcome, Served | Invalid),
            };
            assert!(is_right, "{way} with {key:?}: {answer:?}");
            assert!(key.is_empty() || !answer.text.contains(key));
        }
    }
}

#[tokio::test]
async fn nothing_reveals_a_model_outside_the_callers_list() {
    let server = start(FILE, &[]).await;
    for (_, way) in ways_in() {
        for model in ["m", "new-model", ""] {
            let answer = try_way(&server, NARROW, way, model).await;
            assert!(
                way == "GET:/" || !answer.text.contains("hidden"),
                "{way}: {answer:?}"
            );
        }
        let there = try_way(&server, NARROW, way, "hidden").await;
        let absent = try_way(&server, NARROW, way, "absent").await;
        assert_eq!(there.outcome, absent.outcome, "{way}");
        if there.outcome != Served {
            assert_eq!(there.text.replace("hidden", "absent"), absent.text);
        }
    }

    for door in DOORS {
        let mut narrow = server.link(door, NARROW).await;
        narrow
            .infer("hidden")
            .await
            .assert(Forbidden, "is not for the model");
        narrow
            .infer("new-model")
            .await
            .assert(NotFound, "the server has: m");
        let mut app = server.link(door, APP).await;
        app.infer("new-model")
            .await
            .assert(NotFound, "the server has: hidden, m");
    }
    for way in [
        "v2:RepositoryIndex",
        "admin:ListModels",
        "GET:/v2/models/stats",
    ] {
        try_way(&server, APP, way, "")
            .await
            .assert(Served, "hidden");
    }
}

#[tokio::test]
async fn a_request_is_refused_before_its_body_is_sent() {
    let server = start(FILE, &[]).await;
    for door in DOORS {
        for (key, outcome) in [("", Unauthenticated), (WATCHER, Forbidden)] {
            let mut link = server.link(door, key).await;
            let answer = link.upload(link.message_of(100_000)).await.answer().await;
            answer.assert(outcome, "credential");
            let challenge = answer.headers.get("www-authenticate");
            assert_eq!(challenge.is_some(), answer.http_status == 401);
        }
    }
    assert_eq!(server.metric("pteron_in_flight_bytes").await, 0);
    assert_eq!(
        server
            .metric(r#"pteron_refusals_total{cause="unauthenticated"}"#)
            .await,
        2
    );
}

#[tokio::test]
async fn what_has_no_rule_is_not_served_and_the_monitor_port_has_only_probes_and_metrics() {
    let server = start(FILE, &[]).await;
    let mut grpc = server.link(Door::Grpc, ROOT).await;
    (grpc.call(&format!("{V2}/LogSettings"), &()).await).assert(Unsupported, "there is no RPC");
    grpc.get("/metrics")
        .await
        .assert(Unsupported, "there is no RPC");
    let mut http = server.link(Door::Http, ROOT).await;
    for path in [
        "//metrics",
        "/%6detrics",
        "/v2/health/live/../../../metrics",
        "/v2/models/m/x",
    ] {
        http.get(path).await.assert(NotFound, "there is no route");
    }

    let (mut grpc, mut http) = (
        server.monitor(Door::Grpc).await,
        server.monitor(Door::Http).await,
    );
    (grpc.call("/grpc.health.v1.Health/Check", &()).await).assert(Served, "");
    assert_eq!(grpc.infer("m").await.outcome, NotFound);
    for path in ["/v2/health/live", "/v2/health/ready", "/metrics"] {
        assert_eq!(http.get(path).await.outcome, Served);
    }
    for path in ["/", "/status", "/v2", "/v2/models/m"] {
        assert_eq!(http.get(path).await.outcome, NotFound);
    }
}

#[tokio::test]
async fn administration_can_be_turned_off_and_is_never_open_to_a_web_page() {
    let server = start(FILE, &[("admin", "off")]).await;
    for way in ["admin:LoadModel", "POST:/v2/repository/models/m/unload"] {
        try_way(&server, ROOT, way, "m")
            .await
            .assert(Forbidden, "--admin on");
    }
    assert_eq!(
        try_way(&server, ROOT, "admin:GetStatus", "").await.outcome,
        Served
    );

    let server = Guarded::start(&[], &[]).await;
    let (mut link, path) = (
        server.link(Door::Http, "").await,
        "/v2/repository/models/m/unload",
    );
    assert_eq!(link.post(path, Vec::new()).await.outcome, Served);
    link.headers.push(("origin", "https://page.example".into()));
    link.post(path, Vec::new())
        .await
        .assert(Forbidden, "a web page");
}

#[tokio::test]
async fn a_name_cannot_leave_the_repository() {
    let server = Guarded::start(&[("outside.pte", SUM)], &[]).await;
    let absolute = server.folder.path().join("outside").display().to_string();
    for name in [
        "../outside",
        "../outside.pte",
        "..",
        ".",
        "m/../../outside",
        &absolute,
        "m\0",
    ] {
        let request = pb::RepositoryModelLoadRequest {
            model_name: name.into(),
            ..Default::default()
        };
        let mut grpc = server.link(Door::Grpc, "").await;
        let load = grpc
            .post(
                &format!("{V2}/RepositoryModelLoad"),
                frame(0, &request.encode_to_vec()),
            )
            .await;
        load.assert(NotFound, "the server has: hidden, m");
        grpc.infer(name)
            .await
            .assert(NotFound, "the server has: hidden, m");

        let escaped: String = name.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let load = try_way(&server, "", "POST:/v2/repository/models/m/load", &escaped).await;
        load.assert(NotFound, "the server has: hidden, m");
    }
}

#[tokio::test]
async fn a_sequence_belongs_to_its_caller_on_either_port_and_with_any_of_its_keys() {
    let server = start(FILE, &[]).await;
    let mut owner = server.link(Door::Grpc, APP).await;
    assert_eq!(owner.step("s").await, Ok(1.0));
    for door in DOORS {
        let mut other = server.link(door, NARROW).await;
        assert_eq!(other.step("").await, Err(NotFound));
        assert_eq!(other.step("e").await, Err(NotFound));
        assert_eq!(other.step("se").await, Ok(1.0));
    }
    assert_eq!(owner.step("").await, Ok(2.0));
    let mut rotated = server.link(Door::Http, "next-app-key-0123456789").await;
    assert_eq!(rotated.step("").await, Ok(3.0));
}

#[tokio::test]
async fn each_caller_has_its_own_rate_over_both_ports_and_its_streams() {
    let file = FILE.replace("[narrow]", "[narrow]\nrate = 'off'");
    let server = start(&file, &[("caller_rate", "4/h"), ("session_timeout", "0")]).await;
    let mut session = server.session(APP).await.unwrap();
    assert_eq!(count(&mut session).await, Ok(1.0));
    assert_eq!(server.outcome(APP).await, Served);

    assert_eq!(count(&mut session).await, Err(ErrorKind::RateLimited));
    for door in DOORS {
        let answer = server.link(door, APP).await.infer("m").await;
        answer.assert(Limited, "--caller-rate");
        assert!(matches!(answer.http_status, 200 | 429));
    }
    for key in [ROOT, NARROW, NARROW, NARROW] {
        assert_eq!(server.outcome(key).await, Served);
    }

    assert_eq!(
        server
            .metric(r#"pteron_refusals_total{cause="rate"}"#)
            .await,
        3
    );
    let metrics = server.monitor(Door::Http).await.get("/metrics").await.text;
    assert!(
        !metrics
            .lines()
            .any(|line| line.contains("RESOURCE_EXHAUSTED") && !line.ends_with(" 0"))
    );

    pass(Duration::from_secs(15 * 60)).await;
    assert_eq!(count(&mut session).await, Ok(2.0));
    assert_eq!(count(&mut session).await, Err(ErrorKind::RateLimited));
}

#[tokio::test]
async fn a_connection_outlives_a_storm_of_refusals() {
    let server = start(FILE, &[]).await;
    let mut link = server.link(Door::Grpc, "").await;
    let mut uploads = Vec::new();
    for _ in 0..3 {
        for _ in 0..500 {
            uploads.push(link.upload(link.message_of(100)).await);
        }
        for upload in uploads.drain(..) {
            assert_eq!(upload.finish().await.outcome, Unauthenticated);
        }
    }
    link.headers
        .push(("authorization", format!("bearer  {APP}")));
    assert_eq!(link.infer("m").await.outcome, Served);
}

#[tokio::test]
async fn each_caller_has_its_own_cap_on_sessions_and_sequences() {
    let file = FILE.replace("[app]", "[app]\nmax_sessions = 2");
    let server = start(&file, &[("caller_sessions", "1")]).await;
    let mut link = server.link(Door::Http, APP).await;
    let session = server.session(APP).await.unwrap();
    assert_eq!(link.step("s").await, Ok(1.0));
    assert_eq!(
        server.session(APP).await.err(),
        Some(ErrorKind::TooManySessions)
    );
    assert_eq!(link.step("s").await, Ok(1.0));

    let _only = server.session(NARROW).await.unwrap();
    for door in DOORS {
        assert_eq!(
            server.link(door, NARROW).await.step("s").await,
            Err(Limited)
        );
    }
    assert_eq!(
        server
            .metric(r#"pteron_refusals_total{cause="sessions"}"#)
            .await,
        3
    );
    session.close().await;
    server.session(APP).await.unwrap();
}

#[tokio::test]
async fn changes_to_the_file_reach_new_requests_and_open_streams() {
    let server = start(FILE, &[]).await;
    let mut session = server.session(APP).await.unwrap();
    let new = "new-key-0123456789";
    let (app, added) = (
        format!("[app]\nkey = '{APP}'\n"),
        format!("[new]\nkey = '{new}'\n"),
    );

    server.rewrite("keys.toml", &format!("{app}{added}")).await;
    eventually(async || server.link(Door::Grpc, new).await.infer("m").await.outcome == Served)
        .await;
    assert_eq!(server.outcome(NARROW).await, Unauthenticated);
    assert_eq!(count(&mut session).await, Ok(1.0));

    server.rewrite("keys.toml", "[app").await;
    eventually(async || {
        server
            .metric(r#"pteron_reload_failed{what="api_keys"}"#)
            .await
            == 1
    })
    .await;
    assert_eq!(
        (server.outcome(new).await, count(&mut session).await),
        (Served, Ok(2.0))
    );

    server
        .rewrite("keys.toml", &format!("{app}models = []"))
        .await;
    eventually(async || count(&mut session).await == Err(ErrorKind::PermissionDenied)).await;

    server.rewrite("keys.toml", "").await;
    eventually(async || count(&mut session).await == Err(ErrorKind::SessionLost)).await;
    let error = session.forward([vector(&[1.0])]).await.unwrap_err();
    assert!(error.message().contains("has been removed"), "{error}");
    assert_eq!(server.outcome("").await, Unauthenticated);
    assert_eq!(server.outcome(ROOT).await, Served);
}

#[tokio::test]
async fn a_stream_outlasts_its_credential_by_an_hour() {
    let server = start(FILE, &[]).await;
    let mut session = server.session(APP).await.unwrap();
    let expired = |minutes: u64| {
        let time = std::time::SystemTime::now() - Duration::from_secs(60 * minutes);
        format!(
            "[app]\nkey = '{APP}'\nexpires = {}",
            humantime::format_rfc3339(time)
        )
    };

    server.rewrite("keys.toml", &expired(58)).await;
    eventually(async || server.link(Door::Grpc, APP).await.infer("m").await.outcome != Served)
        .await;
    assert_eq!(count(&mut session).await, Ok(1.0));

    server.rewrite("keys.toml", &expired(60)).await;
    eventually(async || count(&mut session).await == Err(ErrorKind::SessionLost)).await;
    let error = session.forward([vector(&[1.0])]).await.unwrap_err();
    assert!(error.message().contains("has expired"), "{error}");
}

#[tokio::test]
async fn a_file_from_windows_is_read_like_any_other() {
    let server = start(&format!("\u{feff}{}", FILE.replace('\n', "\r\n")), &[]).await;
    assert_eq!(server.outcome(APP).await, Served);
}

#[tokio::test]
async fn a_fault_in_the_keys_says_where_it_is_and_shows_no_key() {
    for (file, fault) in [
        ("KEY", "line 1"),
        ("[a]\nkey = KEY", "line 2"),
        ("a = 'KEY'", "each key goes in a table"),
        ("KEY = 'a'", "each key goes in a table"),
        ("[[a]]\nkey = 'KEY'", "each key goes in a table"),
        ("[a]\nKEY = 'infer'", "[a]: it has a field other than"),
        (
            "[a]\nkey = 'KEY'\nmodel = ['m']",
            "there is no field \"model\"",
        ),
        ("[a.b]\nkey = 'KEY'", "put a name with a dot in quotes"),
        ("[a]\nrights = ['infer']", "[a] has neither"),
        ("[a]\nkey = '0123456789abcde'", "16 or more"),
        ("[a]\nkey = 'KEY KEY'", "no spaces"),
        ("[a]\nsha256 = 'KEY'", "64 hexadecimal digits"),
        ("[a]\nrights = ['KEY']", "expected infer, monitor or admin"),
        ("[a]\nmodels = 'm, n'", "bad `models`"),
        ("[a]\nrate = 'KEY'", "such as 100/s"),
        ("[a]\nexpires = 2030-01-01T00:00:00+02:00", "in UTC"),
        (
            "[a]\nkey = 'KEY'\n[b]\nkey = 'KEY'",
            "[b] has the key of another",
        ),
    ] {
        let files = [("keys.toml", &*file.replace("KEY", APP))];
        let error = Guarded::refusal(&files, &[("api_keys", "keys.toml")]).await;
        assert!(
            error.contains("keys.toml: ") && error.contains(fault),
            "{error}"
        );
        assert!(!error.contains("0123456789"), "{error}");
    }
    for (setting, fault) in [("api_keys", "--api-keys"), ("api_key", "16 or more")] {
        let error = Guarded::refusal(&[], &[(setting, "hunter2")]).await;
        assert!(
            error.contains(fault) && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn an_inference_stream_begins_nothing_once_its_key_expires_and_ends_once_it_is_removed() {
    let server = start(FILE, &[]).await;
    let url = format!("http://{}", server.config.grpc);
    let channel = tonic::transport::Channel::from_shared(url).unwrap();
    let mut stub = pb::grpc_inference_service_client::GrpcInferenceServiceClient::new(
        channel.connect().await.unwrap(),
    );
    let (requests, mut queue) = tokio::sync::mpsc::unbounded_channel();
    let mut request =
        tonic::Request::new(futures_util::stream::poll_fn(move |cx| queue.poll_recv(cx)));
    (request.metadata_mut()).insert("authorization", format!("Bearer {APP}").parse().unwrap());
    let mut replies = stub.model_stream_infer(request).await.unwrap().into_inner();
    let mut error_of = async |flags| {
        let message = server.link(Door::Grpc, "").await.message("m", flags);
        requests
            .send(pb::ModelInferRequest::decode(&message[..]).unwrap())
            .unwrap();
        replies.message().await.unwrap().unwrap().error_message
    };
    assert_eq!(error_of(Some("s")).await, "");

    let now = humantime::format_rfc3339(std::time::SystemTime::now());
    server
        .rewrite(
            "keys.toml",
            &format!("[app]\nkey = '{APP}'\nexpires = {now}"),
        )
        .await;
    eventually(async || error_of(None).await.contains("has expired")).await;
    assert_eq!(error_of(Some("")).await, "");
    assert!(error_of(Some("s")).await.contains("has expired"));

    server.rewrite("keys.toml", "").await;
    let (_, ended) = seconds_until(replies.message()).await;
    assert_eq!(ended.unwrap_err().code(), tonic::Code::Unauthenticated);
    (server.until_metric("pteron_in_flight_bytes", |bytes| bytes == 0)).await;
}
