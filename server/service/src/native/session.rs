//! A session as one bidirectional stream.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use pteron_pool::{Error, Reason, Result, Session};
use pteron_proto::v1 as pb;
use pteron_proto::v1::session_request::Request as Asked;
use pteron_proto::v1::session_response::Response as Answer;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::{execute, model_ref, read_timeout, target, terms};
use crate::Shared;
use crate::access::Caller;
use crate::status::{to_call_error, to_status};
use crate::telemetry::{Api, Parent};

/// How long a stream may take to say what it is for. Until then it counts against no cap.
const OPENING_TIME: Duration = Duration::from_secs(30);

pub(super) type Replies = BoxStream<'static, Result<pb::SessionResponse, Status>>;

/// The work happens as the replies are polled, so a client that goes away cancels its call and
/// frees its state, and one that stops reading stalls only itself.
pub(super) fn serve(
    shared: Arc<Shared>,
    caller: Caller,
    parent: Parent,
    requests: Streaming<pb::SessionRequest>,
) -> Replies {
    let conversation = Conversation {
        shared,
        caller,
        parent,
        requests,
        session: None,
    };
    let step = |mut conversation: Conversation| async {
        let response = conversation.next().await?;
        Ok(response.map(|response| {
            let response = Some(response);
            (pb::SessionResponse { response }, conversation)
        }))
    };
    stream::try_unfold(conversation, step).boxed()
}

struct Conversation {
    shared: Arc<Shared>,
    caller: Caller,
    parent: Parent,
    requests: Streaming<pb::SessionRequest>,
    session: Option<Session>,
}

impl Conversation {
    /// The reply to the next request, or None when the client has no more.
    async fn next(&mut self) -> Result<Option<Answer>, Status> {
        let session = self.session.as_ref();
        let Some(request) = receive(&mut self.requests, session, out_of_order).await? else {
            return Ok(None);
        };
        let answer = match (request.request, &self.session) {
            (Some(Asked::Open(open)), None) => self.open(open).await,
            (Some(Asked::Call(call)), Some(session)) => {
                run(&self.shared, &self.caller, &self.parent, session, call).await
            }
            _ => Err(out_of_order()),
        };
        answer.map(Some).map_err(to_status)
    }

    async fn open(&mut self, open: pb::OpenSession) -> Result<Answer> {
        let model = open.model.unwrap_or_default();
        let placement = open.placement.unwrap_or_default();
        let session = self.caller.open_session(target(&model, &placement)).await?;
        let session = self.session.insert(session);
        Ok(Answer::Opened(pb::SessionOpened {
            model: model_ref(model.name, session.version()),
            device: session.device().into(),
        }))
    }
}

/// A stream's next request, unless its session ends first, or it is too slow to open one.
pub(super) async fn receive<T>(
    requests: &mut Streaming<T>,
    session: Option<&Session>,
    unopened: fn() -> Error,
) -> Result<Option<T>, Status> {
    let next = requests.message();
    match session {
        None => (timeout(OPENING_TIME, next).await).map_err(|_| to_status(unopened()))?,
        Some(session) => tokio::select! {
            biased;
            error = session.until_ended() => Err(to_status(error)),
            received = next => received,
        },
    }
}

/// Whether a call's failure is its stream's too.
pub(super) fn ends_stream(error: &Error) -> bool {
    matches!(error.reason, Reason::SessionLost | Reason::Unauthenticated)
}

/// Fails only if the session is lost, or its credential is no longer good.
async fn run(
    shared: &Shared,
    caller: &Caller,
    parent: &Parent,
    session: &Session,
    call: pb::SessionCall,
) -> Result<Answer> {
    let terms = terms(&call.method, call.options, read_timeout(call.timeout_nanos));
    let mut observation = (shared.telemetry).observe(Api::Native, session.model(), parent);
    let run = async {
        let request = caller.begin_in_session(session, terms).await?;
        execute(shared, caller, &mut observation, request, call.inputs).await
    };
    let result = run.await;
    match observation.end(result) {
        Ok(response) => Ok(Answer::Result(response)),
        Err(error) if ends_stream(&error) => Err(error),
        Err(error) => Ok(Answer::Error(to_call_error(error))),
    }
}

fn out_of_order() -> Error {
    Error::invalid("a session's stream must begin with one `open`, and then hold only `call`s")
}
