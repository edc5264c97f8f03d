//! Lets generations and conversations in.

use std::pin::pin;
use std::sync::Arc;

use pteron_text::Prompt;
use tokio::time::Instant;

use super::{Pool, Target};
use crate::request::{Record, within};
use crate::session::Contents;
use crate::text::{Admitted, Cache, Seat};
use crate::version::Version;
use crate::{Conversation, Generation, Holder, Result, Session, TextOptions};

impl Pool {
    /// Begins an answer from an empty context, and loads the model if need be.
    pub async fn generate(
        &self,
        target: Target<'_>,
        prompt: Prompt,
        options: TextOptions,
    ) -> Result<Generation> {
        let (deadline, terms) = (deadline(&options), &options);
        let admit = |version: Arc<Version>| async move {
            let record = Record::new(version.clone());
            let admit = async {
                terms.check()?;
                let quota = self.loader.room.sessions.count_generation(&terms.holder)?;
                let place = version.join_queue(self.loader.options.max_queue, terms.priority)?;
                let replica = self.acquire(&version, target.device).await?;
                Ok(Admitted {
                    seat: Seat::Own(Cache::open(replica.text()?.1)),
                    replica,
                    place,
                    record,
                    quota: Some(quota),
                    may_move: target.device.is_none(),
                })
            };
            (within(deadline, pin!(admit)).await).map_err(|error| error.in_model(target.model))
        };
        let admitted = self.on_version(target.model, target.version, admit).await?;
        let start = Generation::start(&self.loader, admitted, None, prompt, options, deadline);
        (within(deadline, pin!(start)).await).map_err(|error| error.in_model(target.model))
    }

    pub async fn open_conversation(
        &self,
        target: Target<'_>,
        holder: &Holder,
    ) -> Result<Conversation> {
        let open = |version: Arc<Version>| async move {
            let open = async {
                let mut turn = (self.loader.room.sessions).open(version.clone(), holder, None)?;
                let replica = self.acquire(&version, target.device).await?;
                turn.fill(Contents {
                    state: None,
                    cache: Some(Cache::open(replica.text()?.1)),
                    replica: replica.hold(),
                });
                Ok(Conversation::new(Session {
                    live: turn.session.clone(),
                    device: replica.device.name().into(),
                }))
            };
            let opened: Result<_> = open.await;
            opened.map_err(|error| error.in_model(target.model))
        };
        self.on_version(target.model, target.version, open).await
    }

    /// Begins a conversation's next turn. Its last one must have finished, or have been dropped.
    pub async fn generate_in(
        &self,
        conversation: &Conversation,
        prompt: Prompt,
        options: TextOptions,
    ) -> Result<Generation> {
        let (live, deadline) = (&conversation.live, deadline(&options));
        let record = Record::new(live.version.clone());
        let start = async {
            options.check()?;
            let place =
                (live.version).join_queue(self.loader.options.max_queue, options.priority)?;
            let (replica, turn) = live.clone().turn().await?;
            let admitted = Admitted {
                seat: Seat::Session(turn),
                replica,
                place,
                record,
                quota: None,
                may_move: false,
            };
            let conversation = Some(conversation);
            Generation::start(
                &self.loader,
                admitted,
                conversation,
                prompt,
                options,
                deadline,
            )
            .await
        };
        (within(deadline, pin!(start)).await).map_err(|error| error.in_model(&live.version.name))
    }
}

fn deadline(options: &TextOptions) -> Option<Instant> {
    Instant::now().checked_add(options.timeout?)
}
