use std::time::Duration;

use pteron_proto::v1 as pb;

use crate::retry::Terms;
use crate::{
    Client, Conversation, EValue, Error, ErrorKind, GenerateOptions, Generation, ModelMeta, Prompt,
    Reply, Session,
};

/// A model on a server, with the settings for calls to it. It is cheap to clone.
#[derive(Clone, Debug)]
#[must_use]
pub struct Module {
    pub(crate) client: Client,
    pub(crate) model: pb::ModelRef,
    pub(crate) placement: pb::Placement,
    pub(crate) options: pb::CallOptions,
    pub(crate) timeout: Option<Duration>,
    pub(crate) wants_fresh_state: bool,
}

/// A call's rank among those that wait for the same model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// It goes before all others.
    High,
    /// The default.
    #[default]
    Normal,
    /// It goes last, and is the first to be refused when the queue fills.
    Low,
}

impl Module {
    /// Calls this version and not the default.
    pub fn with_version(mut self, version: u64) -> Self {
        self.model.version = Some(version);
        self
    }

    /// Runs calls on this device, such as `cpu`, or has them refused.
    pub fn with_device(mut self, device: impl Into<String>) -> Self {
        self.placement.device = device.into();
        self
    }

    /// Ranks calls among those that wait for the same model.
    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.options.set_priority(match priority {
            Priority::High => pb::Priority::High,
            Priority::Normal => pb::Priority::Normal,
            Priority::Low => pb::Priority::Low,
        });
        self
    }

    /// Has each reply carry the time of each step. Such a call shares no batch.
    pub fn with_profile(mut self) -> Self {
        self.options.profile = true;
        self
    }

    /// Gives up on a call after this long, retries included, in place of the
    /// [client's timeout](crate::ClientBuilder::timeout). The server drops the call too.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Allows calls outside a session to a program that has mutable state. Each begins from the
    /// program's initial state, and leaves none behind.
    pub fn with_fresh_state(mut self) -> Self {
        self.wants_fresh_state = true;
        self
    }

    /// The model's methods and their signatures. The server loads the model if need be.
    pub async fn describe(&self) -> Result<ModelMeta, Error> {
        let request = pb::DescribeModelRequest {
            model: Some(self.model.clone()),
        };
        let send = |request| async { self.client.model_stub().describe_model(request).await };
        let reply = self.client.call(request, self.terms(), send);
        ModelMeta::from_wire(reply.await?).ok_or_else(Error::unreadable_reply)
    }

    /// Opens a session, whose calls share the model's mutable state.
    pub async fn session(&self) -> Result<Session, Error> {
        Session::open(self).await
    }

    /// Runs the default method: `forward`, or else the only one.
    ///
    /// A program with mutable state, such as a KV cache, fails as [`ErrorKind::SessionNeeded`].
    /// Call it in a [`session`](Self::session), or [`with_fresh_state`](Self::with_fresh_state).
    ///
    /// ```no_run
    /// # use pteron_client::{Error, Module, Tensor};
    /// # async fn embed(minilm: Module) -> Result<(), Error> {
    /// let tokens = Tensor::new([1, 3], vec![101i64, 7592, 102])?;
    /// let mask = Tensor::new([1, 3], vec![1i64; 3])?;
    /// let reply = minilm.forward([tokens, mask]).await?;
    /// let embedding: Vec<f32> = reply.outputs[0].to_tensor()?.to_vec()?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn forward(
        &self,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        self.execute("", inputs).await
    }

    /// Runs a method on all of its inputs in order, including `None` and baked-in scalars.
    ///
    /// As for [`forward`](Self::forward), a program with mutable state needs a session.
    ///
    /// For a method that takes nothing, pass `Vec::<EValue>::new()`.
    ///
    /// ```no_run
    /// # use pteron_client::{EValue, Error, Module, Tensor};
    /// # async fn scale(module: Module, x: Tensor) -> Result<(), Error> {
    /// module.execute("scale", [x.into(), 2.5.into(), EValue::None]).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn execute(
        &self,
        method: &str,
        inputs: impl IntoIterator<Item = impl Into<EValue>>,
    ) -> Result<Reply, Error> {
        let request = pb::ExecuteRequest {
            model: Some(self.model.clone()),
            method: method.into(),
            inputs: inputs.into_iter().map(|x| x.into().into_wire()).collect(),
            placement: Some(self.placement.clone()),
            options: Some(self.options),
        };
        let send = |request| async { self.client.model_stub().execute(request).await };
        let reply = self.client.call(request, self.terms(), send);
        let reply = reply.await?;

        // Only the reply can tell, since the default version may change between any two calls.
        if reply.stateful && !self.wants_fresh_state {
            let message = format!(
                "{} keeps state between calls, which a call outside a session would lose; use \
                 Module::session, or Module::with_fresh_state if each call is to start afresh",
                self.model.name
            );
            return Err(Error::new(ErrorKind::SessionNeeded, message));
        }
        Reply::from_wire(reply).ok_or_else(Error::unreadable_reply)
    }

    /// Has a language model answer one prompt, from an empty context.
    ///
    /// It returns once the first chunk has come, and until then is retried like any call. The
    /// module's timeout covers the whole answer.
    ///
    /// ```no_run
    /// # use pteron_client::{ChatMessage, Error, GenerateOptions, Module};
    /// # async fn ask(llama: Module) -> Result<(), Error> {
    /// let options = GenerateOptions::new().with_temperature(0.7).with_max_new_tokens(200);
    /// let mut answer = llama.generate(ChatMessage::user("Why is the sky blue?"), &options).await?;
    /// while let Some(chunk) = answer.next().await {
    ///     print!("{}", chunk?.text);
    /// }
    /// println!("\n{} tokens", answer.finish().await?.generated_tokens);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn generate(
        &self,
        prompt: impl Into<Prompt>,
        options: &GenerateOptions,
    ) -> Result<Generation, Error> {
        Generation::begin(self, prompt.into(), options).await
    }

    /// Opens a conversation with a language model, whose context carries over from turn to turn.
    /// The module's timeout covers each turn.
    pub async fn conversation(&self) -> Result<Conversation, Error> {
        Conversation::open(self).await
    }

    pub(crate) fn terms(&self) -> Terms {
        Terms::repeatable(self.timeout)
    }
}
