use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::MmapMut;
use pteron_compiler::{Binding, Plan, Storage, Target, View};
use pteron_graph::{Error, ErrorKind, Result};
use pteron_kernels::ThreadGroup;
use pteron_runtime::{Backend, Footprint};
use pteron_tensor::Tensor;

use crate::context::{Context, Memory, Operand, Place};
use crate::steps::{self, Packed, Packing, Routine, TARGET};

pub(crate) struct Cpu {
    threads: usize,
}

pub(crate) struct Kernels {
    steps: Vec<steps::Kernel>,
    /// The constants that some kernel reads as they are.
    constants: Vec<Option<Tensor>>,
}

pub(crate) struct Launch {
    routine: Routine,
    inputs: Vec<Operand>,
    /// The bytes of the arena from the output's first element to its last.
    output: Range<usize>,
    /// Where the scratch starts, after all buffers.
    scratch: usize,
}

pub(crate) struct Stream {
    threads: ThreadGroup,
    /// Mapped and not allocated, so that it is aligned, and goes back to the system when dropped.
    arena: Option<MmapMut>,
}

impl Cpu {
    pub(crate) fn new(threads: usize) -> Self {
        let threads = threads.max(1);
        Self { threads }
    }
}

impl Backend for Cpu {
    type Kernels = Kernels;
    type Launch = Launch;
    type Stream = Stream;
    type Inputs = Vec<Tensor>;

    fn target(&self) -> Target {
        TARGET
    }

    fn lane_count(&self) -> usize {
        1
    }

    fn footprint(&self, plan: &Plan, _: &[Tensor]) -> Footprint {
        let packings = plan
            .steps()
            .iter()
            .filter_map(|step| Packing::of(plan, step));
        let sizes: HashMap<_, _> = packings.map(|p| (p.key(), p.footprint())).collect();
        Footprint {
            own: sizes.into_values().fold(0, usize::saturating_add),
            borrowed: read_in_place(plan).into_iter().collect(),
        }
    }

    fn compile(&self, plan: &Plan, constants: Vec<Tensor>) -> Result<Kernels> {
        // One thread, so that a load leaves the other cores to the calls that are running.
        let threads = ThreadGroup::new(1);
        let mut packed = HashMap::<_, Arc<Packed>>::new();
        let steps = plan.steps().iter().map(|step| {
            let weights = Packing::of(plan, step).map(|packing| {
                let pack = || Arc::new(packing.pack(&constants, &threads));
                packed.entry(packing.key()).or_insert_with(pack).clone()
            });
            steps::Kernel::new(step.op.clone(), weights)
        });
        let steps = steps.collect();

        let kept = read_in_place(plan);
        let constants = (constants.into_iter().enumerate())
            .map(|(index, constant)| kept.contains(&index).then_some(constant))
            .collect();
        Ok(Kernels { steps, constants })
    }

    fn bind(&self, kernels: &Kernels, binding: &Binding, step: usize) -> Result<Launch> {
        let views = &binding.steps[step];
        let operand = |view: &View<usize>| {
            let (layout, size) = (&view.layout, view.dtype.size());
            let bytes = layout.offset.min(layout.end()) * size..layout.end() * size;
            let place = match view.storage {
                Storage::Input(input) => Place::Input(input),
                Storage::Constant(constant) => Place::Constant(constant),
                Storage::Buffer(buffer) if bytes.end <= binding.buffers[buffer].len() => {
                    Place::Arena(binding.buffers[buffer].start)
                }
                Storage::Buffer(_) => return Err(Error::internal("a view leaves its buffer")),
            };
            Ok(Operand { place, bytes })
        };

        let Operand {
            place: Place::Arena(start),
            bytes,
        } = operand(&views.output)?
        else {
            return Err(Error::internal("a step writes outside the arena"));
        };
        Ok(Launch {
            routine: kernels.steps[step].bind(views, &binding.symbols, self.threads),
            inputs: views.inputs.iter().map(operand).collect::<Result<_>>()?,
            output: start + bytes.start..start + bytes.end,
            scratch: binding.arena_size,
        })
    }

    fn scratch_size(&self, launch: &Launch) -> usize {
        launch.routine.scratch_size
    }

    fn open_stream(&self) -> Result<Stream> {
        Ok(Stream {
            threads: ThreadGroup::new(self.threads),
            arena: None,
        })
    }

    fn resize_arena(&self, stream: &mut Stream, size: usize) -> Result<()> {
        stream.arena = None;
        let mapped = (size > 0).then(|| MmapMut::map_anon(size)).transpose();
        stream.arena = mapped.map_err(|error| {
            let message = format!("the system has no {size} bytes for this call: {error}");
            Error::new(ErrorKind::Exhausted, message)
        })?;
        Ok(())
    }

    fn copy_in(&self, _: &mut Stream, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }

    fn launch(
        &self,
        stream: &mut Stream,
        kernels: &Kernels,
        launch: &Launch,
        inputs: &Vec<Tensor>,
    ) -> Result<()> {
        let arena = stream.arena.as_deref_mut().unwrap_or_default();
        let (buffers, scratch) = arena.split_at_mut(launch.scratch);
        let (before, rest) = buffers.split_at_mut(launch.output.start);
        let (output, after) = rest.split_at_mut(launch.output.len());

        let memory = Memory {
            operands: &launch.inputs,
            inputs,
            constants: &kernels.constants,
            before,
            after: (launch.output.end, after),
        };
        (launch.routine.run)(Context {
            memory,
            output,
            scratch: &mut scratch[..launch.routine.scratch_size],
            threads: &stream.threads,
        })
    }

    fn copy_out(&self, stream: &mut Stream, bytes: Range<usize>) -> Result<Bytes> {
        let arena = stream.arena.as_deref().unwrap_or_default();
        Ok(Bytes::copy_from_slice(&arena[bytes]))
    }

    fn release_freed_memory(&self) {
        crate::release_freed_memory();
    }
}

/// The constants that some step reads other than through its packed weights.
fn read_in_place(plan: &Plan) -> BTreeSet<usize> {
    let views = plan.steps().iter().flat_map(|step| {
        let packed = Packing::of(plan, step).map_or(0..0, |packing| packing.positions());
        let inputs = step.inputs.iter().enumerate();
        inputs.filter(move |(position, _)| !packed.contains(position))
    });
    let constants = views.filter_map(|(_, view)| match view.storage {
        Storage::Constant(constant) => Some(constant),
        _ => None,
    });
    constants.collect()
}
