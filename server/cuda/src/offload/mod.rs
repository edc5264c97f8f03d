//! Hands a step to cuBLASLt or cuDNN where one of them takes it. The step's own kernel is always there
//! too, and runs whenever the library has no plan, has none yet, or has failed.

mod tuner;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use pteron_graph::{Error, Result};

pub(crate) use self::tuner::Tuner;
use crate::driver::Stream;
use crate::libraries::{
    Attention, AttentionPlan, AttentionPointers, Convolution, ConvolutionPlan, ConvolutionPointers,
    Cublas, Cudnn, LibraryError, Product, ProductPlan, ProductPointers,
};
use crate::params::Address;
use crate::work::Dispatch;

/// A plan is given up once this many of its launches in a row have failed.
const MAX_FAILURES: u32 = 3;

impl From<LibraryError> for Error {
    fn from(error: LibraryError) -> Self {
        Self::internal(error.to_string())
    }
}

/// A step at one call's sizes, in a library's terms.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Job {
    Product(Product),
    Convolution(Convolution),
    Attention(Attention),
}

enum Plan {
    Product(ProductPlan),
    Convolution(ConvolutionPlan),
    Attention(AttentionPlan),
}

/// A library's answer to a job, which may be still to come.
#[derive(Default)]
pub(crate) struct Answer {
    plan: OnceLock<Option<Plan>>,
    /// Launches in a row that have failed.
    failures: AtomicU32,
}

impl Answer {
    fn usable(&self) -> Option<&Plan> {
        self.plan
            .get()?
            .as_ref()
            .filter(|_| self.failures.load(Relaxed) < MAX_FAILURES)
    }
}

/// A step's way through a library.
pub(crate) struct Offload {
    pub(crate) answer: Arc<Answer>,
    /// In the order of the job's pointers, which have the result last.
    pub(crate) operands: [Address; 5],
    pub(crate) workspace: Address,
    /// What the library leaves undone.
    pub(crate) afterwards: Vec<Dispatch>,
}

/// The libraries' state for one stream. Each is `None` if it is missing or switched off.
pub(crate) struct Handles {
    cublas: Option<Cublas>,
    cudnn: Option<Cudnn>,
}

impl Offload {
    pub(crate) fn is_decided(&self) -> bool {
        self.answer.plan.get().is_some()
    }

    pub(crate) fn await_decision(&self) {
        self.answer.plan.wait();
    }

    /// The library that would run the step now.
    pub(crate) fn library(&self) -> Option<&'static str> {
        Some(match self.answer.usable()? {
            Plan::Product(_) => "cublas",
            Plan::Convolution(_) | Plan::Attention(_) => "cudnn",
        })
    }

    /// Whether the library took the step.
    ///
    /// # Safety
    /// `address` gives memory that holds the job's operands until the stream has been waited for.
    pub(crate) unsafe fn queue(
        &self,
        stream: &Stream,
        handles: &Handles,
        address: impl Fn(Address) -> u64,
    ) -> Result<bool> {
        let Some(plan) = self.answer.usable() else {
            return Ok(false);
        };
        let is_recording = stream.is_recording();
        let (stream, workspace) = (stream.raw()?, address(self.workspace));
        let [first, second, third, fourth, out] = self.operands.map(address);

        // SAFETY: the caller vouches for the operands, and the workspace is as large as the plan's limit.
        let queued = unsafe {
            match (plan, &handles.cublas, &handles.cudnn) {
                (Plan::Product(plan), Some(cublas), _) => {
                    let pointers = ProductPointers {
                        a: first,
                        b: second,
                        bias: third,
                        residual: fourth,
                        out,
                    };
                    plan.launch(cublas, stream, pointers, workspace)
                }
                (Plan::Convolution(plan), _, Some(cudnn)) => {
                    let pointers = ConvolutionPointers {
                        input: first,
                        weights: second,
                        bias: third,
                        residual: fourth,
                        out,
                    };
                    plan.launch(cudnn, stream, pointers, workspace)
                }
                (Plan::Attention(plan), _, Some(cudnn)) => {
                    let pointers = AttentionPointers {
                        q: first,
                        k: second,
                        v: third,
                        mask: fourth,
                        out,
                    };
                    plan.launch(cudnn, stream, pointers, workspace)
                }
                _ => return Ok(false),
            }
        };
        match &queued {
            Ok(()) => self.answer.failures.store(0, Relaxed),
            // Or the graph would keep the slower kernel for good.
            Err(error) if is_recording => return Err(error.clone().into()),
            Err(error) => {
                self.answer.failures.fetch_add(1, Relaxed);
                tracing::warn!(
                    reason = error.to_string(),
                    "a library failed, so our own kernel takes its step"
                );
            }
        }
        Ok(queued.is_ok())
    }
}
