//! Runs calls with the same plan and shapes as one: stack the inputs, run, and part the outputs.

use std::sync::Arc;

use bytes::Bytes;
use pteron_devices::{HostBuffer, MemoryKind};
use pteron_graph::{Error, Result};
use pteron_tensor::{EValue, Tensor};

use super::{BackendLane, Watch, leased_tensor};
use crate::model::Job;
use crate::{Backend, exhausted, signature};

impl<B: Backend> BackendLane<B> {
    /// Each call's outputs. An error belongs to no call in particular.
    pub(super) fn run_stacked(
        &mut self,
        jobs: &[Job<B>],
        watch: &mut Watch<'_>,
    ) -> Result<Vec<Vec<EValue>>> {
        let first = &jobs[0];
        let alike = |job: &Job<B>| {
            Arc::ptr_eq(&job.variant, &first.variant) && job.symbols == first.symbols
        };
        let (Ok(batched), true) = (&first.variant.batched, jobs.iter().all(alike)) else {
            return Err(Error::unsupported("these calls can't share a batch"));
        };

        let size: usize = first.tensors.iter().map(|x| x.bytes().len()).sum();
        let lease = (self.host).reserve(MemoryKind::Arena, (size * jobs.len()).into());
        let _stacked = lease.map_err(exhausted)?;
        let tensors = (0..first.tensors.len()).map(|input| stack(jobs, input));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let inputs = self.send(&tensors)?;

        let symbols = [&first.symbols[..], &[jobs.len() as i64]].concat();
        let bound = batched.bind(&self.backend, 0, &symbols, &[])?;
        let views: Vec<_> = (0..jobs.len())
            .flat_map(|call| bound.binding.outputs.iter().map(move |view| view.row(call)))
            .collect();
        let leases = self.make_room(&bound, &views, 0)?;
        let mut state = first.model.new_state()?;
        self.launch(first, batched, &bound, &inputs, &mut state, watch)?;

        // Each copy from a device that runs ahead costs a wait, so an output crosses whole.
        let crossing = if B::RUNS_AHEAD {
            &bound.binding.outputs[..]
        } else {
            &[]
        };
        let size: usize = crossing.iter().map(|view| view.bytes().len()).sum();
        let _crossing = (self.host.reserve(MemoryKind::Outputs, size.into())).map_err(exhausted)?;
        let wholes = crossing
            .iter()
            .map(|view| self.receive(&bound.binding, view));
        let wholes = wholes.collect::<Result<Vec<_>>>()?;

        let mut outputs = views.iter().zip(leases);
        let part = |(call, job): (usize, &Job<B>)| {
            let own = (0..bound.binding.outputs.len()).zip(outputs.by_ref());
            let own = own.map(|(output, (view, lease))| match wholes.get(output) {
                Some(whole) => {
                    let size = whole.len() / jobs.len();
                    leased_tensor(
                        view,
                        Bytes::copy_from_slice(&whole[call * size..][..size]),
                        lease,
                    )
                }
                None => self.output(&bound.binding, view, lease),
            });
            signature::outputs(job.meta(), own.collect::<Result<_>>()?)
        };
        jobs.iter().enumerate().map(part).collect()
    }
}

fn stack<B: Backend>(jobs: &[Job<B>], input: usize) -> Result<Tensor> {
    let first = &jobs[0].tensors[input];
    let parts: Vec<_> = (jobs.iter().map(|job| &job.tensors[input].bytes()[..])).collect();
    let shape = [&[jobs.len()], first.shape()].concat();
    Tensor::from_bytes(first.dtype(), shape, HostBuffer::concat(&parts))
        .map_err(|error| Error::internal(format!("a stacked input {error}")))
}
