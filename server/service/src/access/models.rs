//! The pool as one caller sees it: with its own models, rate and sessions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pteron_pool::{
    Conversation, Description, Error, Generation, ModelStatus, Pool, Prompt, Quoted, Reason,
    Request, Result, Sequence, Session, Step, Target, Terms, TextOptions,
};

use super::{Caller, Grant, Need};

/// A stream can't show a fresh token, and its state is lost when it ends. So what it has begun may
/// outlast its credential by this much.
const GRACE: Duration = Duration::from_secs(3600);

impl Caller {
    pub(crate) fn check_credential(&self) -> Result<()> {
        self.0.grant.current(GRACE).map(drop)
    }

    pub(crate) fn sees(&self, model: &str) -> bool {
        (self.0.grant.current(GRACE)).is_ok_and(|grant| grant.sees(model))
    }

    pub(crate) fn is_ready(&self, model: &str, version: Option<u64>) -> bool {
        self.sees(model) && self.pool().is_ready(model, version)
    }

    pub(crate) fn model_names(&self) -> Vec<String> {
        let mut names = self.pool().model_names();
        names.retain(|name| self.sees(name));
        names
    }

    pub(crate) fn models(&self) -> Vec<ModelStatus> {
        let mut models = self.pool().models();
        models.retain(|model| self.sees(&model.name));
        models
    }

    pub(crate) fn versions(&self, model: &str) -> Result<Vec<u64>> {
        self.reach(model, Need::Credential)?;
        self.redact(model, self.pool().versions(model))
    }

    pub(crate) fn model_status(&self, model: &str, version: u64) -> Result<ModelStatus> {
        self.reach(model, Need::Credential)?;
        self.redact(model, self.pool().model_status(model, version))
    }

    pub(crate) async fn describe(
        &self,
        model: &str,
        version: Option<u64>,
    ) -> Result<(u64, Arc<Description>)> {
        self.reach(model, Need::Describe)?;
        self.redact(model, self.pool().describe(model, version).await)
    }

    pub(crate) async fn plans(
        &self,
        model: &str,
        version: Option<u64>,
    ) -> Result<Vec<(String, String)>> {
        self.reach(model, Need::Admin)?;
        self.redact(model, self.pool().plans(model, version).await)
    }

    pub(crate) async fn load(&self, target: Target<'_>) -> Result<ModelStatus> {
        let model = target.model;
        self.reach(model, Need::Admin)?;
        let status = self.redact(model, self.pool().load(target).await)?;
        tracing::info!(model, caller = self.name(), "loaded on request");
        Ok(status)
    }

    pub(crate) async fn unload(&self, model: &str, version: Option<u64>) -> Result<()> {
        self.reach(model, Need::Admin)?;
        self.redact(model, self.pool().unload(model, version).await)?;
        tracing::info!(model, caller = self.name(), "unloaded on request");
        Ok(())
    }

    pub(crate) async fn begin(&self, target: Target<'_>, terms: Terms<'_>) -> Result<Request> {
        self.pay_for(target.model, true)?;
        self.redact(target.model, self.pool().begin(target, terms).await)
    }

    pub(crate) async fn open_session(&self, target: Target<'_>) -> Result<Session> {
        let holder = self.pay_for(target.model, true)?.holder();
        let session = self.pool().open_session(target, &holder).await;
        self.redact(target.model, session)
    }

    pub(crate) async fn begin_in_session(
        &self,
        session: &Session,
        terms: Terms<'_>,
    ) -> Result<Request> {
        self.pay_for(session.model(), false)?;
        self.pool().begin_in_session(session, terms).await
    }

    pub(crate) async fn generate(
        &self,
        target: Target<'_>,
        prompt: Prompt,
        options: TextOptions,
    ) -> Result<Generation> {
        let holder = self.pay_for(target.model, true)?.holder();
        let generation = self
            .pool()
            .generate(target, prompt, TextOptions { holder, ..options });
        self.redact(target.model, generation.await)
    }

    pub(crate) async fn open_conversation(&self, target: Target<'_>) -> Result<Conversation> {
        let holder = self.pay_for(target.model, true)?.holder();
        let conversation = self.pool().open_conversation(target, &holder).await;
        self.redact(target.model, conversation)
    }

    pub(crate) async fn generate_in(
        &self,
        conversation: &Conversation,
        prompt: Prompt,
        options: TextOptions,
    ) -> Result<Generation> {
        self.pay_for(conversation.model(), false)?;
        self.pool().generate_in(conversation, prompt, options).await
    }

    /// Comes before anything else that could refuse the request. See [`Pool::enter_sequence`].
    pub(crate) fn enter_sequence(&self, model: &str, sequence: Sequence) -> Result<Step> {
        let (holder, is_start) = (self.reach(model, Need::Infer)?.holder(), sequence.start);
        let anchor = self.connection().anchor(is_start);
        // The next call would come on another connection, and so perhaps to another replica.
        let would_be_cut = anchor.is_none() && is_start && !sequence.end && !self.is_stream();

        let step = self
            .pool()
            .enter_sequence(model, sequence, holder, anchor)?;
        if would_be_cut {
            self.0.is_turned_away.store(true, Relaxed);
            let message = "this connection is closing; start the sequence again on a new one";
            return Err(Error::new(Reason::Draining, message));
        }
        Ok(step)
    }

    pub(crate) async fn begin_in_sequence(
        &self,
        target: Target<'_>,
        step: &Step,
        terms: Terms<'_>,
    ) -> Result<Request> {
        self.pay_for(target.model, step.is_start())?;
        let request = self.pool().begin_in_sequence(target, step, terms).await;
        self.redact(target.model, request)
    }

    fn pool(&self) -> &Pool {
        &self.connection().port.shared.pool
    }

    /// The refusal is the same whether or not there is such a model. The right is checked again,
    /// since a key may have changed under a stream.
    fn reach(&self, model: &str, need: Need) -> Result<&Grant> {
        let grant = self.0.grant.current(GRACE)?;
        grant.check(need)?;
        if !grant.sees(model) {
            let message = format!("the credential is not for the model {}", Quoted(model));
            return Err(Error::new(Reason::PermissionDenied, message));
        }
        Ok(grant)
    }

    /// `is_new` unless the call goes on from the state of earlier ones.
    fn pay_for(&self, model: &str, is_new: bool) -> Result<&Grant> {
        let grant = self.reach(model, Need::Infer)?;
        if !self.0.is_paid.swap(false, Relaxed) {
            if is_new {
                grant.current(Duration::ZERO)?;
            }
            (grant.account.count_request()).inspect_err(|error| self.count_refusal(error))?;
        }
        Ok(grant)
    }

    /// The pool answers an unknown name with the names that it has.
    fn redact<T>(&self, model: &str, result: Result<T>) -> Result<T> {
        result.map_err(|error| match (error.reason, &error.model) {
            (Reason::ModelNotFound, None) => Error::no_model(model, self.model_names().iter()),
            (Reason::SessionQuota, _) => {
                self.count_refusal(&error);
                error
            }
            _ => error,
        })
    }

    fn count_refusal(&self, error: &Error) {
        (self.connection().port.shared.traffic).count_refusal(error.reason);
    }
}
