//! Lets requests in, or refuses them before any work is done for them.

use std::pin::pin;
use std::sync::Arc;

use pteron_devices::HybridBuffer;

use super::{Pool, Target};
use crate::replica::Handle;
use crate::request::{Admitted, Record, within};
use crate::room::Retries;
use crate::session::{Contents, Live, Turn};
use crate::session_table::{Key, sequence_key};
use crate::version::Version;
use crate::{Anchor, Error, Holder, Reason, Request, Result, Sequence, Session, Step, Terms, lock};

impl Pool {
    /// Admits a request to its model's queue, and loads the model if need be.
    pub async fn begin(&self, target: Target<'_>, terms: Terms<'_>) -> Result<Request> {
        let begin = |version: Arc<Version>| async move {
            let seat = async { Ok((self.acquire(&version, target.device).await?, None)) };
            self.admit(&version, terms, seat).await
        };
        let mut request = self.on_version(target.model, target.version, begin).await?;
        request.may_move = target.device.is_none();
        Ok(request)
    }

    pub async fn open_session(&self, target: Target<'_>, holder: &Holder) -> Result<Session> {
        let open = |version: Arc<Version>| async move {
            let opened = self
                .start_session(&version, target.device, holder, None)
                .await;
            opened.map_err(|error| error.in_model(target.model))
        };
        let (replica, turn) = self.on_version(target.model, target.version, open).await?;
        Ok(Session {
            live: turn.session.clone(),
            device: replica.device.name().into(),
        })
    }

    /// Admits a request once the session's earlier ones are over.
    pub async fn begin_in_session(&self, session: &Session, terms: Terms<'_>) -> Result<Request> {
        self.resume(&session.live, terms).await
    }

    /// A start ends any sequence with its id here, before the rest of the request is looked at. If
    /// it is then refused, the calls that follow it must not go on from the old state.
    pub fn enter_sequence(
        &self,
        model: &str,
        sequence: Sequence,
        holder: Holder,
        anchor: Option<Anchor>,
    ) -> Result<Step> {
        let key = sequence_key(&holder, model, &sequence.id)?;
        if sequence.start {
            self.loader.room.sessions.forget(&key);
        }
        Ok(Step {
            sequence,
            key,
            holder,
            anchor,
        })
    }

    pub async fn begin_in_sequence(
        &self,
        target: Target<'_>,
        step: &Step,
        terms: Terms<'_>,
    ) -> Result<Request> {
        let sequence = &step.sequence;
        let mut request = if sequence.start {
            let begin = |version: Arc<Version>| async move {
                let start = async {
                    let (replica, mut turn) = self
                        .start_session(&version, target.device, &step.holder, Some(&step.key))
                        .await?;
                    lock(&turn.session.anchor).clone_from(&step.anchor);
                    turn.ends_with = Some("its first call failed");
                    Ok((replica, Some(turn)))
                };
                self.admit(&version, terms, start).await
            };
            self.on_version(target.model, target.version, begin).await?
        } else {
            let live = match self.loader.room.sessions.find(step) {
                Ok(live) => live,
                Err(error) => {
                    return Err(error.in_model(&self.catalog.version(target.model, None)?.name));
                }
            };
            lock(&live.anchor).clone_from(&step.anchor);
            self.resume(&live, terms).await?
        };

        let (version, device) = (request.version(), request.device());
        if target.version.is_some_and(|asked| asked != version)
            || target.device.is_some_and(|asked| asked != device)
        {
            let id = &sequence.id;
            let message =
                format!("sequence {id} began on version {version} and {device}, and stays there");
            return Err(request.locate(Error::invalid(message)));
        }
        request.is_last = sequence.end;
        Ok(request)
    }

    /// A new session, and its first turn.
    async fn start_session(
        &self,
        version: &Arc<Version>,
        device: Option<&str>,
        holder: &Holder,
        key: Option<&Key>,
    ) -> Result<(Handle, Turn)> {
        let room = &self.loader.room;
        let mut turn = room.sessions.open(version.clone(), holder, key)?;
        let (replica, state) = loop {
            let (replica, mut retries) = (self.acquire(version, device).await?, Retries::default());
            if !replica.model.is_stateful() {
                break (replica, None);
            }
            let opened = loop {
                match replica.off_thread(|model| Ok(model.open_state()?)).await {
                    Err(error) if error.shortage().is_some() => {
                        retries.after(error, &replica, room).await?
                    }
                    opened => break opened,
                }
            };
            // A device that has just failed is passed over the next time round.
            if !opened
                .as_ref()
                .is_err_and(|error| error.reason == Reason::DeviceLost)
            {
                break (replica, Some(HybridBuffer::on_device(opened?)));
            }
        };
        turn.fill(Contents {
            state,
            cache: None,
            replica: replica.hold(),
        });
        Ok((replica, turn))
    }

    async fn resume(&self, live: &Arc<Live>, terms: Terms<'_>) -> Result<Request> {
        let seat = async {
            let (replica, turn) = live.clone().turn().await?;
            Ok((replica, Some(turn)))
        };
        self.admit(&live.version, terms, seat).await
    }

    async fn admit(
        &self,
        version: &Arc<Version>,
        terms: Terms<'_>,
        seat: impl Future<Output = Result<(Handle, Option<Turn>)>>,
    ) -> Result<Request> {
        let record = Record::new(version.clone());
        let deadline = terms
            .timeout
            .and_then(|timeout| record.arrived.checked_add(timeout));

        let admit = async {
            let place = version.join_queue(self.loader.options.max_queue, terms.priority)?;
            let (replica, turn) = seat.await?;
            let method = replica.description.find(terms.method)?;
            let admitted = Admitted {
                replica,
                turn,
                method,
                place,
                deadline,
            };
            Ok(Request::new(self.loader.clone(), record, terms, admitted))
        };
        within(deadline, pin!(admit)).await.map_err(|mut error| {
            error.version = Some(version.number);
            error.in_model(&version.name)
        })
    }
}
