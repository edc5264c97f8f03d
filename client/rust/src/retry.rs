//! When a call is sent again, and when it is given up.

use std::time::Duration;

use prost::Message;
use pteron_transport::{Fault, RESENDS};
use tokio::time::{Instant, sleep};
use tonic::{Code, Request, Response, Status};

use crate::error::transport_error;
use crate::{Client, Error, ErrorKind};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// tonic panics on a timeout that its header can't express.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Clone, Copy)]
pub(crate) struct Terms {
    timeout: Option<Duration>,
    /// Whether it does no harm if the server acts on the call twice.
    repeatable: bool,
}

impl Terms {
    pub(crate) fn repeatable(timeout: Option<Duration>) -> Self {
        Self {
            timeout: timeout.map(|timeout| timeout.min(LONGEST_TIMEOUT)),
            repeatable: true,
        }
    }

    pub(crate) fn once(timeout: Option<Duration>) -> Self {
        Self {
            repeatable: false,
            ..Self::repeatable(timeout)
        }
    }
}

impl Client {
    pub(crate) async fn call<M, R, F>(
        &self,
        message: M,
        terms: Terms,
        send: impl Fn(Request<M>) -> F,
    ) -> Result<R, Error>
    where
        M: Message + Clone,
        F: Future<Output = Result<Response<R>, Status>>,
    {
        self.check_size(&message)?;
        within(terms.timeout, self.attempts(message, terms, send)).await
    }

    async fn attempts<M: Clone, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        message: M,
        terms: Terms,
        send: impl Fn(Request<M>) -> F,
    ) -> Result<R, Error> {
        let began = Instant::now();
        let left = || Some(terms.timeout?.saturating_sub(began.elapsed()));
        let (mut attempts, mut resends, mut pause) = (1, 0, FIRST_PAUSE);
        let credentials = &self.shared.credentials;
        let (mut token, mut renewed) = (credentials.get(None).await?, false);

        loop {
            let mut request = Request::new(message.clone());
            if let Some(token) = token.as_deref() {
                (request.metadata_mut()).insert("authorization", token.clone());
            }
            if let Some(left) = left() {
                request.set_timeout(left);
            }
            let status = match send(request).await {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(status) => status,
            };

            if let Some(timeout) = terms.timeout
                && has_timed_out(&status, began, timeout)
            {
                return Err(Error::timed_out(timeout));
            }

            let fault = transport_error(&status).map(|error| error.fault);
            if fault == Some(Fault::Refused) && resends < RESENDS {
                resends += 1;
                continue;
            }

            let error = self.error(&status);
            if error.kind() == ErrorKind::Unauthenticated && !renewed {
                let fresh = credentials.get(token.as_ref()).await?;
                if fresh != token {
                    (token, renewed) = (fresh, true);
                    continue;
                }
            }

            let unsent = matches!(fault, Some(Fault::Refused | Fault::Unreachable));
            let safe = error.kind() == ErrorKind::Unavailable && (terms.repeatable || unsent);
            let jittered = pause.mul_f64(0.8 + 0.4 * fastrand::f64());
            let in_time = left().is_none_or(|left| jittered < left);
            if !(safe && in_time && attempts < self.shared.max_attempts) {
                return Err(error);
            }
            sleep(jittered).await;
            (attempts, pause) = (attempts + 1, (2 * pause).min(LONGEST_PAUSE));
        }
    }
}

/// A tonic server calls an expired timeout a cancellation. The header rounds it down.
pub(crate) fn has_timed_out(status: &Status, began: Instant, timeout: Duration) -> bool {
    status.code() == Code::Cancelled && began.elapsed() >= timeout.mul_f64(0.999)
}

pub(crate) async fn within<T>(
    timeout: Option<Duration>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    match timeout {
        Some(timeout) => (tokio::time::timeout(timeout, work).await)
            .unwrap_or_else(|_| Err(Error::timed_out(timeout))),
        None => work.await,
    }
}
