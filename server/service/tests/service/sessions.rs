use std::time::Duration;

use pteron_client::{EValue, ErrorKind, Session};
use pteron_proto::inference::infer_parameter::ParameterChoice::*;
use pteron_proto::v1::{self as pb, model_service_client::ModelServiceClient};
use tonic::Code;

use super::fake::{BLOCK, Probe, TEAR};
use super::v2::{forward, set};
use super::*;

const SUM: &str = "fake scale=1 state=100";

async fn add(session: &mut Session, x: f32) -> Result<f32, ErrorKind> {
    let reply = session
        .forward([vector(&[x])])
        .await
        .map_err(|e| e.kind())?;
    Ok(reply.outputs[0].to_tensor().unwrap().to_vec().unwrap()[0])
}

#[tokio::test]
async fn v2_sequences_keep_their_state_apart() {
    let mut server = Running::of(SUM).await;
    let text = |text: &str| StringParam(text.into());
    for (id, start, end, expected) in [
        (Int64Param(1), true, false, Ok(1.0)),
        (text("1"), true, false, Ok(1.0)),
        (Uint64Param(1), false, false, Ok(2.0)),
        (Int64Param(0), false, false, Ok(1.0)),
        (Int64Param(1), false, true, Ok(3.0)),
        (Int64Param(1), false, false, Err(Code::NotFound)),
        (text("1"), false, false, Ok(2.0)),
        (text(""), true, false, Err(Code::InvalidArgument)),
        (Int64Param(-1), true, false, Err(Code::InvalidArgument)),
        (
            text(&"x".repeat(257)),
            true,
            false,
            Err(Code::InvalidArgument),
        ),
    ] {
        let mut request = forward(1.0);
        set(&mut request, "sequence_id", id);
        set(&mut request, "sequence_start", BoolParam(start));
        set(&mut request, "sequence_end", BoolParam(end));
        let reply = server.v2.model_infer(request).await.map_err(|e| e.code());
        let sum = reply.map(|reply| reply.get_ref().raw_output_contents[0].to_vec());
        assert_eq!(sum, expected.map(|sum: f32| sum.to_le_bytes().to_vec()));
    }
}

#[tokio::test]
async fn a_stream_outlives_a_refused_call_but_not_a_torn_one() {
    let server = Running::of(SUM).await;
    let module = server.client.module("m");
    assert!(module.describe().await.unwrap().stateful);
    let mut session = module.session().await.unwrap();
    assert_eq!((session.version(), session.device()), (1, "cpu"));

    assert_eq!(add(&mut session, 1.0).await, Ok(1.0));
    let refused = session.forward(Vec::<EValue>::new()).await.unwrap_err();
    assert_eq!(
        (refused.kind(), refused.message()),
        (ErrorKind::InvalidInput, "m.forward: input_0 is missing")
    );
    assert_eq!(add(&mut session, 2.0).await, Ok(3.0));

    for x in [TEAR, 1.0, 1.0] {
        assert_eq!(add(&mut session, x).await, Err(ErrorKind::SessionLost));
    }
}

#[tokio::test]
async fn a_session_is_freed_when_it_is_closed_or_its_client_goes_away() {
    let server = Running::start(&[("model.pte", SUM)], &[("max_sessions", "1")]).await;
    let module = server.client.module("m");
    let first = module.session().await.unwrap();
    assert_eq!(
        module.session().await.unwrap_err().kind(),
        ErrorKind::TooManySessions
    );

    first.close().await;
    drop(module.session().await.unwrap());
    server
        .until_metric(r#"pteron_device_memory_used_bytes{device="cpu",kind="state"} 0"#)
        .await;

    let missing = server.client.module("other").session().await;
    assert_eq!(missing.unwrap_err().kind(), ErrorKind::ModelNotFound);
}

#[tokio::test]
async fn a_call_that_expires_in_the_queue_keeps_the_session_and_an_abandoned_one_loses_it() {
    let probe = Probe::new();
    let program = format!("{SUM} probe={}", probe.id);
    let server = Running::start(&[("model.pte", &program)], &[("session_timeout", "1day")]).await;
    let module = server.client.module("m");
    let mut abandoned = module.session().await.unwrap();
    let hurried = module.with_timeout(Duration::from_secs(3600));
    let mut hurried = hurried.session().await.unwrap();

    tokio::select! {
        _ = add(&mut abandoned, BLOCK) => unreachable!(),
        () = probe.until_blocked() => {}
    }
    let expire = async {
        server
            .until_metric(r#"pteron_requests_waiting{model="m",version="1"} 1"#)
            .await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(3600)).await;
        tokio::time::resume();
    };
    let (expired, ()) = tokio::join!(add(&mut hurried, 5.0), expire);
    assert_eq!(expired, Err(ErrorKind::DeadlineExceeded));

    probe.release();
    assert_eq!(add(&mut hurried, 1.0).await, Ok(1.0));
    assert_eq!(add(&mut abandoned, 1.0).await, Err(ErrorKind::SessionLost));
}

#[tokio::test]
async fn a_reply_or_request_that_is_too_large_loses_the_session_and_names_the_setting() {
    let program = format!("{SUM} repeat=2");
    let server = Running::start(&[("model.pte", &program)], &[("max_message_size", "4KiB")]).await;
    for length in [768, 2000] {
        let mut session = server.client.module("m").session().await.unwrap();
        let error = session.forward([vector(&vec![1.0; length])]).await;
        assert!(error.unwrap_err().message().contains("--max-message-size"));
        assert_eq!(add(&mut session, 1.0).await, Err(ErrorKind::SessionLost));
    }
}

#[tokio::test]
async fn a_stream_must_begin_by_opening_its_session() {
    let server = Running::of(SUM).await;
    let request = Some(pb::session_request::Request::Call(Default::default()));
    let requests = tonic::codegen::tokio_stream::once(pb::SessionRequest { request });
    let mut stub = ModelServiceClient::new(server.channel.clone());
    let mut replies = stub.run_session(requests).await.unwrap().into_inner();
    assert_eq!(
        replies.message().await.unwrap_err().code(),
        Code::InvalidArgument
    );
}
