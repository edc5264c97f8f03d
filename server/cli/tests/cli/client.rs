//! The Rust client against real servers, including ones that restart.

use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::time::Duration;

use pteron_client::{Client, DType, ErrorKind, Reply, ValueKind, blocking};
use tokio::net::TcpSocket;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::fixture::{Call, Case, calls, filled, in_project};
use crate::process::{BINARY, Server, assert_has, pteron};

#[track_caller]
fn check(call: &Call, reply: Reply) {
    call.check_values(&reply.outputs);
}

fn decoder_calls() -> Vec<Call> {
    Case::open(Path::new(&in_project("tests/effects/decoder"))).calls
}

/// A gRPC address that one server after another listens on, and that no other test is given.
struct Address(TcpSocket);

impl Address {
    fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    async fn serve(&self) -> Server {
        let address = self.0.local_addr().unwrap().to_string();
        let mut command = Command::new(BINARY);
        command.args(["serve", &in_project("tests/effects"), "--load", "lazy"]);
        command.args(["--grpc", &address, "--http", "127.0.0.1:0"]);
        let server = spawn_blocking(move || Server::launch(&mut command));
        server.await.unwrap()
    }
}

#[test]
fn a_program_with_state_gets_fresh_state_only_if_the_caller_asks_for_that() {
    let server = Server::start(&[&in_project("tests/effects"), "--load", "lazy"]);
    let client = blocking::Client::connect(&server.url).unwrap();
    let (module, first) = (client.module("decoder"), decoder_calls().remove(0));
    let error = module.forward(first.inputs.clone()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SessionNeeded);
    assert_has(error.message(), "Module::session");

    let fresh = module.with_fresh_state();
    for _ in 0..2 {
        check(&first, fresh.forward(first.inputs.clone()).unwrap());
    }
}

#[tokio::test]
async fn after_a_restart_calls_go_on_but_a_session_is_lost() {
    let (address, calls) = (Address::reserve(), decoder_calls());
    let server = address.serve().await;
    let module = server.client().await.module("decoder").with_fresh_state();
    let hasty = Client::builder(&server.url).max_attempts(1).connect();
    let hasty = hasty.await.unwrap();
    let mut session = module.session().await.unwrap();
    session.forward(calls[0].inputs.clone()).await.unwrap();

    drop(server);
    let error = hasty.runtime().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");

    let _server = address.serve().await;
    assert!(hasty.is_ready().await.unwrap());
    check(
        &calls[0],
        module.forward(calls[0].inputs.clone()).await.unwrap(),
    );
    for call in &calls[1..3] {
        let error = session.forward(call.inputs.clone()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::SessionLost, "{error}");
    }

    let mut session = module.session().await.unwrap();
    for call in &calls {
        check(call, session.forward(call.inputs.clone()).await.unwrap());
    }
}

#[tokio::test]
async fn a_restart_during_a_call_is_outlived_by_it_unless_it_is_in_a_session() {
    let (address, calls) = (Address::reserve(), decoder_calls());
    let server = address.serve().await;
    let patient = Client::builder(&server.url).max_attempts(30).connect();
    let module = patient.await.unwrap().module("decoder").with_fresh_state();
    let mut session = module.session().await.unwrap();

    server.signal("STOP");
    let inputs = || calls[0].inputs.clone();
    let both = async { tokio::join!(module.forward(inputs()), session.forward(inputs())) };
    let mut both = std::pin::pin!(both);
    let in_flight = timeout(Duration::from_millis(200), &mut both).await;
    assert!(in_flight.is_err());
    drop(server);

    let ((plain, in_session), server) = tokio::join!(both, address.serve());
    check(&calls[0], plain.unwrap());
    assert_eq!(in_session.unwrap_err().kind(), ErrorKind::SessionLost);
    assert_eq!(server.metric("pteron_requests_total{"), 1.0);
}

#[tokio::test]
async fn a_session_goes_on_while_its_server_drains() {
    let server = Server::start(&[&in_project("tests/effects"), "--load", "lazy"]);
    let hasty = Client::builder(&server.url).max_attempts(1).connect();
    let client = hasty.await.unwrap();
    let mut session = client.module("decoder").session().await.unwrap();

    server.signal("TERM");
    while client.runtime().await.is_ok() {}
    for call in decoder_calls() {
        check(&call, session.forward(call.inputs.clone()).await.unwrap());
    }
}

#[test]
fn status_ready_says_in_its_exit_status_whether_the_server_wants_traffic() {
    let server = Server::start(&["--drain-delay", "1h"]);
    let probe = || pteron(&["status", "--ready", "--server", &server.url]);
    assert_eq!(probe().unwrap(), "ready\n");

    server.signal("TERM");
    let refusal = std::iter::repeat_with(probe)
        .take(100)
        .find_map(Result::err);
    assert_eq!(refusal.unwrap(), "error: the server is not ready\n");
}

#[test]
fn interleaved_sessions_equal_separate_ones() {
    let server = Server::start(&[&in_project("tests/effects"), "--load", "lazy"]);
    let client = blocking::Client::connect(&server.url).unwrap();
    let (module, calls) = (client.module("decoder"), decoder_calls());
    let mut sessions = [(); 3].map(|()| module.session().unwrap());
    drop((client, module));

    // Each runs two calls behind the one before it.
    for step in 0..calls.len() + 4 {
        for (rank, session) in sessions.iter_mut().enumerate() {
            if let Some(call) = step.checked_sub(2 * rank).and_then(|at| calls.get(at)) {
                check(call, session.forward(call.inputs.clone()).unwrap());
            }
        }
    }
    sessions.into_iter().for_each(blocking::Session::close);
}

#[test]
fn with_64_threads_and_a_shutdown_midway_each_call_is_right_or_fails_cleanly() {
    let server = Server::of_fixtures();
    let client = blocking::Client::builder(&server.url).max_attempts(2);
    let add = client.connect_blocking().unwrap().module("add");
    let midway = Barrier::new(65);

    std::thread::scope(|scope| {
        for rows in 1..=64 {
            let (add, midway, shape, x) = (add.clone(), &midway, [rows, 3], rows as f32);
            scope.spawn(move || {
                let call = || add.forward([filled(&shape, x), filled(&shape, 0.5f32)]);
                let mut result = call();
                midway.wait();
                assert!(result.is_ok(), "{result:?}");
                while let Ok(reply) = result {
                    assert_eq!(reply.outputs, [filled(&shape, x + 0.5)]);
                    result = call();
                }
                assert_eq!(result.unwrap_err().kind(), ErrorKind::Unavailable);
            });
        }
        midway.wait();
        let unloaded = add.unload();
        server.signal("TERM");
        unloaded.unwrap();
    });
}

#[test]
fn the_blocking_client_passes_every_dtype_and_32_mib_and_names_a_broken_bound() {
    let server = Server::of_fixtures();
    let client = blocking::Client::connect(&server.url).unwrap();
    for name in ["dtypes", "scalars"] {
        let call = calls(name).remove(0);
        check(
            &call,
            client.module(name).forward(call.inputs.clone()).unwrap(),
        );
    }

    let (add, shape) = (client.module("add"), [2048, 4096]);
    let (halves, sum) = (vec![filled(&shape, 1.5f32); 2], [filled(&shape, 3f32)]);
    assert_eq!(add.forward(halves.clone()).unwrap().outputs, sum);
    assert_eq!(add.session().unwrap().forward(halves).unwrap().outputs, sum);

    let bert = client.module("bert-portable");
    let ValueKind::Tensor(meta) = &bert.describe().unwrap().methods[0].inputs[0].kind else {
        panic!("not a tensor");
    };
    let axes: Vec<_> = meta.axes.iter().map(|x| (x.size, x.dynamic)).collect();
    assert_eq!(
        (meta.dtype, axes),
        (DType::I64, vec![(4, true), (32, true)])
    );

    let error = bert.forward(vec![filled(&[1, 33], 1i64); 2]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    for part in ["input_0", "[1, 33]", "bound of 32"] {
        assert_has(error.message(), part);
    }
}
