//! Generations of a set length, through Pteron's native API.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use http::{HeaderMap, Uri};
use pteron_proto::v1::{self as pb, generate_response::Response, prompt::Prompt};
use pteron_transport::Endpoint;
use tokio::time::Instant;

use crate::grpc::Channels;
use crate::popularity::Weights;
use crate::wire::within;
use crate::{Answer, Failure};

/// What every call asks for.
#[derive(Clone, Debug, Default)]
pub struct Task {
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: Option<f32>,
    /// Empty for the server's choice.
    pub device: String,
}

pub struct Workload {
    channels: Channels,
    generate: Uri,
    task: Task,
    /// Each with the size of its vocabulary.
    models: Vec<(pb::ModelRef, u32)>,
    weights: Weights,
    timeout: Duration,
}

/// One model's part of a workload.
pub struct Share {
    pub name: String,
    pub version: Option<u64>,
    /// Against the other shares'.
    pub weight: f64,
}

impl Workload {
    /// Has the server load each model, and checks that the task fits it. A later call fails if its
    /// whole answer takes longer than `timeout`.
    pub async fn connect(
        endpoint: Endpoint,
        connections: usize,
        headers: HeaderMap,
        shares: &[Share],
        task: Task,
        timeout: Duration,
    ) -> Result<Arc<Self>, Failure> {
        let channels = Channels::connect(endpoint, connections, headers).await?;
        let mut workload = Self {
            generate: channels.uri("/pteron.v1.TextService/Generate"),
            channels,
            task,
            models: Vec::new(),
            weights: shares.iter().map(|share| share.weight).collect(),
            timeout,
        };
        for share in shares {
            let (name, version) = (share.name.clone(), share.version);
            let model = pb::ModelRef { name, version };
            let vocabulary = workload.try_out(&model).await?;
            workload.models.push((model, vocabulary));
        }
        Ok(Arc::new(workload))
    }

    /// Gives the size of the model's vocabulary.
    async fn try_out(&self, model: &pb::ModelRef) -> Result<u32, Failure> {
        // If it is no language model, this is the call that says why.
        self.generate(model, vec![0], 1, 0).await?;

        let request = pb::DescribeModelRequest {
            model: Some(model.clone()),
        };
        let path = "/pteron.v1.ModelService/DescribeModel";
        let reply = self.channels.ask(path, &request, "a description");
        let reply: pb::DescribeModelResponse = reply.await?;
        let text = reply.text.unwrap_or_default();

        let (prompt, output) = (self.task.prompt_tokens, self.task.output_tokens);
        if u64::from(prompt) + u64::from(output) > text.max_context_tokens.into() {
            let message = format!(
                "{} holds {} tokens, fewer than --prompt-tokens {prompt} and --output-tokens \
                 {output} together",
                model.name, text.max_context_tokens
            );
            return Err(Failure::new("UNSENT", message));
        }
        Ok(text.vocabulary_size.max(1))
    }

    /// Picks a model by its weight, and gives its index and a call. Each has a prompt of its own,
    /// so that nothing can be answered from a cache.
    pub fn call(
        self: &Arc<Self>,
        rng: &mut Rng,
    ) -> (usize, impl Future<Output = Result<Answer, Failure>> + use<>) {
        let (share, this, mut rng) = (self.weights.pick(rng), self.clone(), rng.fork());
        (share, async move {
            let ((model, vocabulary), task) = (&this.models[share], &this.task);
            let ids = (0..task.prompt_tokens).map(|_| rng.u32(..*vocabulary));
            let call = this.generate(model, ids.collect(), task.output_tokens, rng.u64(..));
            within(this.timeout, call).await
        })
    }

    async fn generate(
        &self,
        model: &pb::ModelRef,
        ids: Vec<u32>,
        wanted: u32,
        seed: u64,
    ) -> Result<Answer, Failure> {
        let request = pb::GenerateRequest {
            model: Some(model.clone()),
            prompt: Some(pb::Prompt {
                prompt: Some(Prompt::Tokens(pb::TokenIds { ids })),
                ..pb::Prompt::default()
            }),
            options: Some(pb::GenerateOptions {
                max_new_tokens: Some(wanted),
                temperature: Some(self.task.temperature),
                top_k: self.task.top_k,
                top_p: self.task.top_p,
                seed: Some(seed),
                ignore_stop_tokens: true,
                ..pb::GenerateOptions::default()
            }),
            placement: Some(pb::Placement {
                device: self.task.device.clone(),
            }),
        };

        let mut tokens = Vec::new();
        let note = |reply: pb::GenerateResponse| {
            if let Some(Response::Chunk(chunk)) = reply.response {
                tokens.resize(tokens.len() + chunk.tokens.len(), Instant::now());
            }
        };
        (self.channels.stream(&self.generate, &request, "text", note)).await?;

        if tokens.len() != wanted as usize {
            let message = format!("the answer has {} tokens, not {wanted}", tokens.len());
            return Err(Failure::new("PROTOCOL", message));
        }
        Ok(Answer { tokens })
    }
}
