use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::MmapMut;
use pteron_compiler::{Binding, BoundStep, Plan, Storage, Target, View};
use pteron_devices::HostBuffer;
use pteron_graph::{Error, ErrorKind, Result};
use pteron_kernels::{Crew, ThreadGroup, ask_for_huge_pages};
use pteron_runtime::{Backend, Costs, Failure, Footprint, Hardware, Memories, Precision};
use pteron_tensor::Tensor;

use crate::context::{Around, Context, Memory, Operand, Place};
use crate::steps::{self, Pair, Routine, TARGET};
use crate::weights::Weights;
use crate::widths;

pub(crate) struct Cpu {
    threads: usize,
    widths: Vec<usize>,
    crew: Arc<Crew>,
}

pub(crate) struct Kernels {
    steps: Vec<steps::Kernel>,
    /// The constants that some kernel reads as they are.
    constants: Vec<Option<Tensor>>,
}

pub(crate) struct Launch {
    /// Each with the number of threads that it is divided for, the most first.
    routines: Vec<(usize, Routine)>,
    inputs: Vec<Operand>,
    output: Operand,
    /// Where the scratch starts, after all buffers.
    scratch: usize,
}

impl Cpu {
    pub(crate) fn new(threads: usize) -> Self {
        let threads = threads.max(1);
        Self {
            threads,
            widths: widths::widths(threads),
            crew: Crew::new(threads),
        }
    }
}

impl Backend for Cpu {
    type Kernels = Kernels;
    type Launch = Launch;
    type Stream = ThreadGroup;
    /// Mapped and not allocated, so that it is aligned, costs nothing until it is touched, and goes
    /// back to the system when dropped.
    type Memory = Option<MmapMut>;
    type Inputs = Vec<Tensor>;

    const RUNS_AHEAD: bool = false;

    fn hardware(&self) -> Hardware {
        Hardware {
            description: pteron_kernels::instruction_set().into(),
            memory: None,
        }
    }

    fn target(&self, _: Precision) -> Target {
        TARGET
    }

    /// From two AVX2 cores, which do about 75 multiply-adds a nanosecond: a step's barrier takes a
    /// microsecond, weights stream from memory at 20 GB/s, and results are written and read in cache.
    fn costs(&self) -> Costs {
        Costs {
            step: 75_000.0,
            weight_byte: 3.75,
            result_byte: 4.0,
        }
    }

    fn lane_count(&self) -> usize {
        widths::lane_count(self.threads)
    }

    fn shared_threads(&self) -> Option<usize> {
        Some(self.threads)
    }

    fn footprint(&self, plans: &[&Plan], _: &[Tensor]) -> Footprint {
        Weights::of(plans).footprint()
    }

    fn compile(
        &self,
        plans: &[&Plan],
        constants: Vec<Tensor>,
        _: Precision,
    ) -> Result<Vec<Kernels>> {
        let weights = Weights::of(plans);
        let packed = weights.pack(&constants);
        let kept = weights.keep(constants);
        let kernels = plans.iter().zip(packed).map(|(plan, packed)| Kernels {
            steps: (plan.steps().iter().zip(packed))
                .map(|(step, weights)| steps::Kernel::new(step, weights))
                .collect(),
            constants: kept.clone(),
        });
        Ok(kernels.collect())
    }

    fn bind(&self, kernels: &Kernels, binding: &Binding, step: &BoundStep) -> Result<Launch> {
        let operand = |view: &View<usize>| {
            let (place, whole) = match view.storage {
                Storage::Input(input) => (Place::Input(input), &(0..usize::MAX)),
                Storage::Constant(constant) => (Place::Constant(constant), &(0..usize::MAX)),
                Storage::Buffer(buffer) => (Place::Arena, &binding.buffers[buffer]),
                Storage::State(slot) => (Place::State, &binding.slots[slot]),
            };
            let bytes = view.bytes();
            if bytes.end > whole.len() {
                return Err(Error::internal("a view leaves its storage"));
            }
            let bytes = whole.start + bytes.start..whole.start + bytes.end;
            Ok(Operand { place, bytes })
        };
        let is_brief = |work| widths::is_brief(work, step);
        let widths = match binding.work.is_some_and(is_brief) {
            true => &[1],
            false => &self.widths[..],
        };
        let pair = Pair::around(&kernels.steps, binding, step);
        let routine = |&width| match &pair {
            Some(pair) => (width, pair.bind(width)),
            None => (
                width,
                kernels.steps[step.step].bind(step, &binding.symbols, width),
            ),
        };
        let more = pair.as_ref().map_or(&[][..], Pair::more_inputs);
        Ok(Launch {
            inputs: (step.inputs.iter().chain(more).map(operand)).collect::<Result<_>>()?,
            output: operand(&step.output)?,
            routines: widths.iter().map(routine).collect(),
            scratch: binding.arena_size,
        })
    }

    fn scratch_size(&self, launch: &Launch) -> usize {
        let sizes = launch.routines.iter().map(|(_, it)| it.scratch_size);
        sizes.max().unwrap_or(0)
    }

    fn kernel_names(&self, launch: &Launch) -> Vec<&'static str> {
        launch.routines[0].1.name.into_iter().collect()
    }

    fn open_stream(&self) -> Result<ThreadGroup> {
        Ok(ThreadGroup::sharing(self.crew.clone()))
    }

    fn rest(&self, threads: &mut ThreadGroup) {
        threads.rest();
    }

    fn allocate(&self, size: usize) -> Result<Option<MmapMut>> {
        let mapped = (size > 0).then(|| MmapMut::map_anon(size)).transpose();
        mapped.map_err(|error| {
            let message = format!("the system would not give {size} bytes: {error}");
            Error::new(ErrorKind::Exhausted, message)
        })
    }

    fn allocate_arena(&self, size: usize) -> Result<Option<MmapMut>> {
        let mut memory = self.allocate(size)?;
        ask_for_huge_pages(memory.as_deref_mut().unwrap_or_default());
        Ok(memory)
    }

    fn write(&self, memory: &mut Option<MmapMut>, offset: usize, bytes: &[u8]) -> Result<()> {
        memory.as_deref_mut().unwrap_or_default()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, memory: &Option<MmapMut>, bytes: Range<usize>) -> Result<Bytes> {
        let memory = memory.as_deref().unwrap_or_default();
        Ok(HostBuffer::concat(&[&memory[bytes]]))
    }

    fn inputs_size(&self, _: &[Tensor]) -> usize {
        0
    }

    fn copy_in(
        &self,
        _: &mut ThreadGroup,
        inputs: &[Tensor],
        _: &mut Option<MmapMut>,
    ) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }

    fn launch(
        &self,
        threads: &mut ThreadGroup,
        kernels: &Kernels,
        launches: &[Launch],
        mut memories: Memories<'_, Self>,
    ) -> Result<(), Failure> {
        launches
            .iter()
            .enumerate()
            .try_for_each(|(position, step)| {
                let launch = Some(position);
                (step.run(threads, kernels, &mut memories))
                    .map_err(|error| Failure { launch, error })
            })
    }

    fn release_freed_memory(&self) {
        crate::release_freed_memory();
    }
}

impl Launch {
    /// The routine for the threads that the lane has now.
    fn fit(&self, threads: &mut ThreadGroup) -> &Routine {
        let share = if self.routines[0].0 > 1 {
            threads.take_share()
        } else {
            threads.rest();
            1
        };
        let wide_enough = self.routines.partition_point(|&(width, _)| width >= share);
        let (width, routine) = &self.routines[wide_enough - 1];
        threads.divide_for(*width);
        routine
    }

    fn run(
        &self,
        threads: &mut ThreadGroup,
        kernels: &Kernels,
        Memories {
            inputs,
            arena,
            state,
            pages,
        }: &mut Memories<'_, Cpu>,
    ) -> Result<()> {
        let [arena, state] = [arena, state].map(|block| block.as_deref_mut().unwrap_or_default());
        let (buffers, scratch) = arena.split_at_mut(self.scratch);
        let Operand { place, bytes } = &self.output;
        let written = |here| if *place == here { bytes.clone() } else { 0..0 };
        let (arena, in_arena) = Around::split(buffers, written(Place::Arena));
        let (state, in_state) = Around::split(state, written(Place::State));

        let routine = self.fit(threads);
        (routine.run)(Context {
            memory: Memory {
                operands: &self.inputs,
                inputs,
                constants: &kernels.constants,
                arena,
                state,
            },
            output: if *place == Place::State {
                in_state
            } else {
                in_arena
            },
            pages: &mut pages
                .iter_mut()
                .map(|page| page.as_deref_mut().unwrap_or_default()),
            scratch: &mut scratch[..routine.scratch_size],
            threads,
        })
    }
}
