//! Gets plans from the libraries, and keeps them.
//!
//! cuBLASLt answers in microseconds, and is asked on the spot. cuDNN can take a second for each new
//! shape, and clients choose the shapes, so it is asked on a thread of its own while calls go on.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use pteron_graph::{Error, Result};

use super::{Answer, Handles, Job, Plan};
use crate::driver::Context;
use crate::libraries::{Cublas, Cudnn, LibraryError, Version};
use crate::lock;

/// What NVIDIA advises for cuBLASLt on an H100.
const MAX_WORKSPACE: usize = 32 << 20;

/// The answers that are kept though no binding uses them, and the jobs that may wait for cuDNN.
const MAX_ANSWERS: usize = 2048;

/// Clients choose the shapes, so only the first refusals are logged.
const LOGGED_REFUSALS: usize = 16;

/// A job, the workspace that it may have, and where its plan goes.
type Request = (Job, usize, Arc<Answer>);

pub(crate) struct Tuner {
    cublas: Option<Mutex<Cublas>>,
    cudnn: Option<mpsc::SyncSender<Request>>,
    answers: Mutex<HashMap<Job, Arc<Answer>>>,
    context: Arc<Context>,
}

impl Tuner {
    /// A library that is wanted but unusable gets a line in the log.
    pub(crate) fn start(context: &Arc<Context>, is_on: impl Fn(&str) -> bool) -> Result<Self> {
        fn open<T>(
            wanted: bool,
            library: &str,
            version: fn() -> Result<Version, LibraryError>,
            new: fn() -> Result<T, LibraryError>,
        ) -> Option<T> {
            let opened = wanted.then(|| version().and_then(|_| new()))?;
            let warn = |error: &LibraryError| {
                tracing::warn!(
                    reason = error.to_string(),
                    "running without {library}, which is slower; see pteron doctor"
                );
            };
            opened.inspect_err(warn).ok()
        }

        context.make_current()?;
        let cublas = open(is_on("cublas"), "cuBLASLt", Cublas::version, Cublas::new);
        let cudnn = open(is_on("cudnn"), "cuDNN", Cudnn::version, Cudnn::new);
        Ok(Self {
            cublas: cublas.map(Mutex::new),
            cudnn: cudnn
                .map(|cudnn| spawn(context.clone(), cudnn))
                .transpose()?,
            answers: Mutex::default(),
            context: context.clone(),
        })
    }

    pub(crate) fn handles(&self) -> Result<Handles> {
        self.context.make_current()?;
        let cublas = self.cublas.as_ref().map(|_| Cublas::new());
        let cudnn = self.cudnn.as_ref().map(|_| Cudnn::new());
        Ok(Handles {
            cublas: cublas.transpose()?,
            cudnn: cudnn.transpose()?,
        })
    }

    /// The answer, and the workspace to set aside for it. `None` if no library will take the job.
    /// `size` is the bytes of the job's operands, to which a workspace is kept in proportion.
    pub(crate) fn ask(&self, job: Job, size: usize) -> Option<(Arc<Answer>, usize)> {
        let limit = size.saturating_mul(4).clamp(1 << 16, MAX_WORKSPACE);
        let known = lock(&self.answers).get(&job).cloned();
        let answer = known.or_else(|| self.request(job, limit))?;
        let workspace = match answer.plan.get() {
            None => limit,
            Some(None) => return None,
            Some(Some(Plan::Product(plan))) => plan.workspace_size(),
            Some(Some(Plan::Convolution(plan))) => plan.workspace_size(),
            Some(Some(Plan::Attention(plan))) => plan.workspace_size(),
        };
        Some((answer, workspace))
    }

    fn request(&self, job: Job, limit: usize) -> Option<Arc<Answer>> {
        let answer = Arc::new(Answer::default());
        match &job {
            Job::Product(product) => {
                let cublas = lock(self.cublas.as_ref()?);
                self.context.make_current().ok()?;
                let plan = accepted(product.plan(&cublas, limit));
                answer.plan.get_or_init(|| plan.map(Plan::Product));
            }
            _ => (self
                .cudnn
                .as_ref()?
                .try_send((job.clone(), limit, answer.clone())))
            .ok()?,
        }

        let mut answers = lock(&self.answers);
        if answers.len() >= MAX_ANSWERS {
            answers.clear();
        }
        answers.insert(job, answer.clone());
        Some(answer)
    }
}

impl Drop for Tuner {
    /// For the handle, which is dropped next.
    fn drop(&mut self) {
        let _ = self.context.make_current();
    }
}

fn accepted<T>(plan: Result<T, LibraryError>) -> Option<T> {
    static REFUSALS: AtomicUsize = AtomicUsize::new(0);
    let note = |error: &LibraryError| {
        if REFUSALS.fetch_add(1, Relaxed) < LOGGED_REFUSALS {
            tracing::info!(
                reason = error.to_string(),
                "a library declined a step, so our own kernel takes it"
            );
        }
    };
    plan.inspect_err(note).ok()
}

/// The thread ends once the sender is dropped.
fn spawn(context: Arc<Context>, cudnn: Cudnn) -> Result<mpsc::SyncSender<Request>> {
    let (sender, requests) = mpsc::sync_channel::<Request>(MAX_ANSWERS);
    let serve = move || {
        for (job, limit, answer) in requests {
            let plan = |()| match &job {
                Job::Convolution(job) => accepted(job.plan(&cudnn, limit)).map(Plan::Convolution),
                Job::Attention(job) => accepted(job.plan(&cudnn, limit)).map(Plan::Attention),
                Job::Product(_) => None,
            };
            let is_wanted = Arc::strong_count(&answer) > 1;
            let plan = context
                .make_current()
                .ok()
                .filter(|()| is_wanted)
                .and_then(plan);
            answer.plan.get_or_init(|| plan);
        }
        drop(cudnn);
    };
    let spawned = thread::Builder::new()
        .name("cudnn-planner".into())
        .spawn(serve);
    spawned.map_err(|error| Error::internal(format!("cannot start a thread: {error}")))?;
    Ok(sender)
}
