use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use pteron_compiler::{Binding, BoundStep, Plan, Storage, Target, View};
use pteron_graph::{Error, Result};
use pteron_runtime::{
    Backend, Costs, DeviceMemory, DeviceOptions, Failure, Footprint, Hardware, Memories, Precision,
};
use pteron_tensor::{DType, Tensor};

use crate::compile::{Compiler, Nvrtc};
use crate::driver::{self, Block, Context, Function, Stream};
use crate::lane::Lane;
use crate::launch::{Launch, Route};
use crate::offload::{Offload, Tuner};
use crate::params::{Address, Base};
use crate::steps::{self, Binder, Kit};
use crate::weights::{ALIGNMENT, Weights};
use crate::work::Work;

const DRIVER_PAGE: usize = 2 << 20;

pub(crate) struct Cuda {
    context: Arc<Context>,
    compiler: Compiler,
    tuner: Tuner,
    graphs: bool,
}

pub(crate) struct Kernels {
    binders: Vec<Binder>,
    functions: Arc<[Arc<Function>]>,
    weights: Arc<Weights>,
}

impl Cuda {
    pub(crate) fn open(options: DeviceOptions) -> Result<Self> {
        let is_on = |switch: &str| options.switches.get(switch) != Some(&false);
        let context = Context::open(options.index)?;
        let compiler = Compiler::new(&context, options.threads, options.cache.clone())?;
        let (nvrtc, driver) = (Nvrtc::find()?, driver::find()?);
        // A driver that is older than NVRTC shows here, and not when each model loads.
        (compiler.functions(&steps::trial())).map_err(|error| {
            let versions = format!(
                "NVRTC {}, driver for CUDA {}",
                nvrtc.version, driver.version
            );
            error.at(format_args!("a trial kernel would not load ({versions})"))
        })?;

        Ok(Self {
            tuner: Tuner::start(&context, is_on)?,
            graphs: is_on("graphs"),
            context,
            compiler,
        })
    }
}

impl Backend for Cuda {
    type Kernels = Kernels;
    type Launch = Launch;
    type Stream = Lane;
    type Memory = Block;
    /// Their addresses.
    type Inputs = Vec<u64>;

    const RUNS_AHEAD: bool = true;
    /// Each allocation stalls the device.
    const BLOCK_PAGES: usize = 4;

    fn hardware(&self) -> Hardware {
        let Context {
            name,
            architecture,
            total_memory,
            ..
        } = &*self.context;
        Hardware {
            description: format!("{name}, sm_{architecture}"),
            memory: Some(DeviceMemory {
                total: (*total_memory).into(),
                free: self.context.free_memory().unwrap_or(0).into(),
            }),
        }
    }

    fn target(&self, precision: Precision) -> Target {
        Target {
            half_precision: true,
            packs_weights: false,
            merges_projections: true,
            unfolds_patches: true,
            writes_rows: |_, _| false,
            may_join: |_, _| false,
            narrow_to: match precision {
                Precision::F32 | Precision::Tf32 => None,
                Precision::F16 => Some(DType::F16),
                Precision::Bf16 => Some(DType::BF16),
            },
            access: steps::access,
        }
    }

    /// From an H100's data sheet, and not measured: some 100,000 multiply-adds a nanosecond, between
    /// its f32 and f16 rates, 3 TB/s of memory, and 5 microseconds for a kernel too small to fill it.
    fn costs(&self) -> Costs {
        Costs {
            step: 5e8,
            weight_byte: 33.0,
            result_byte: 66.0,
        }
    }

    /// One lane's copies overlap the other's kernels.
    fn lane_count(&self) -> usize {
        2
    }

    fn footprint(&self, plans: &[&Plan], constants: &[Tensor]) -> Footprint {
        Footprint {
            own: Weights::size(plans, constants),
            borrowed: Vec::new(),
        }
    }

    fn compile(
        &self,
        plans: &[&Plan],
        constants: Vec<Tensor>,
        precision: Precision,
    ) -> Result<Vec<Kernels>> {
        let weights = Arc::new(Weights::upload(&self.context, plans, &constants)?);
        drop(constants);

        let mut kit = Kit::new(precision, self.compiler.architecture());
        let binders = plans.iter().map(|plan| {
            kit.is_decoder = plan.is_decoder();
            let steps = plan.steps().iter();
            steps.map(|step| steps::choose(step, &mut kit)).collect()
        });
        let binders = binders.collect::<Result<Vec<_>>>()?;
        let functions: Arc<[_]> = self.compiler.functions(&kit.sources)?.into();

        let kernels = binders.into_iter().map(|binders| Kernels {
            binders,
            functions: functions.clone(),
            weights: weights.clone(),
        });
        Ok(kernels.collect())
    }

    fn bind(&self, kernels: &Kernels, binding: &Binding, step: &BoundStep) -> Result<Launch> {
        let weights = &kernels.weights;
        let address = |view: &View<usize>| {
            let in_weights = Address {
                base: None,
                offset: weights.block.address(),
            };
            let (start, whole) = match view.storage {
                Storage::Input(input) => (Address::new(Base::Input(input), 0), &(0..usize::MAX)),
                Storage::Constant(constant) => (in_weights, &weights.places[&constant]),
                Storage::Buffer(buffer) => (Address::new(Base::Arena, 0), &binding.buffers[buffer]),
                Storage::State(slot) => (Address::new(Base::State, 0), &binding.slots[slot]),
            };
            match view.bytes() {
                bytes if bytes.end <= whole.len() => Ok(start.after(whole.start + bytes.start)),
                _ => Err(Error::internal("a view leaves its storage")),
            }
        };

        let mut work = Work {
            step,
            symbols: &binding.symbols,
            inputs: step.inputs.iter().map(address).collect::<Result<_>>()?,
            output: address(&step.output)?,
            functions: &kernels.functions,
            arena_size: binding.arena_size,
            dispatches: Vec::new(),
            tuner: &self.tuner,
            offload: None,
        };
        (kernels.binders[step.step])(&mut work)?;

        let route = Route {
            plain: work.dispatches,
            offload: work.offload,
        };
        Ok(Launch::new(
            step.step,
            work.arena_size - binding.arena_size,
            route,
        ))
    }

    fn scratch_size(&self, launch: &Launch) -> usize {
        launch.scratch_size
    }

    fn kernel_names(&self, launch: &Launch) -> Vec<&'static str> {
        launch.kernel_names()
    }

    fn await_tuning(&self, launch: &Launch) {
        launch
            .route
            .offload
            .iter()
            .for_each(Offload::await_decision);
    }

    fn open_stream(&self) -> Result<Lane> {
        Lane::open(&self.context, self.tuner.handles()?, self.graphs)
    }

    fn allocate(&self, size: usize) -> Result<Block> {
        let block = Block::new(&self.context, size)?;
        if size > 0 {
            let stream = Stream::new(&self.context)?;
            stream.zero(&block).and_then(|()| stream.wait())?;
        }
        Ok(block)
    }

    fn write(&self, block: &mut Block, offset: usize, bytes: &[u8]) -> Result<()> {
        Stream::new(&self.context)?.write(block, [(offset, bytes)])
    }

    fn read(&self, block: &Block, bytes: Range<usize>) -> Result<Bytes> {
        let mut copy = vec![0; bytes.len()];
        if !copy.is_empty() {
            Stream::new(&self.context)?.receive(block, bytes.start, &mut copy)?;
        }
        Ok(copy.into())
    }

    fn inputs_size(&self, inputs: &[Tensor]) -> usize {
        inputs.iter().map(padded_size).sum()
    }

    /// The driver gives whole pages of its own to all but small blocks.
    fn block_size(&self, page: usize) -> usize {
        match page * Self::BLOCK_PAGES {
            size if size > DRIVER_PAGE / 2 => size.next_multiple_of(DRIVER_PAGE),
            size => size,
        }
    }

    fn allocate_block(&self, page: usize) -> Result<Block> {
        Block::new(&self.context, self.block_size(page))
    }

    fn page_table(&self, blocks: &mut dyn Iterator<Item = &Block>, page: usize) -> Option<Tensor> {
        let pages = |block: &Block| (block.address()..).step_by(page).take(Self::BLOCK_PAGES);
        let addresses: Vec<_> = blocks.flat_map(pages).collect();
        Some(Tensor::from_vec(vec![addresses.len()], addresses))
    }

    fn copy_in(&self, lane: &mut Lane, inputs: &[Tensor], block: &mut Block) -> Result<Vec<u64>> {
        let mut end = 0;
        let send = |input: &Tensor| {
            let start = end;
            end += padded_size(input);
            lane.send(input.bytes(), block, start)?;
            Ok(block.address() + start as u64)
        };
        inputs.iter().map(send).collect()
    }

    fn copy_out(&self, lane: &mut Lane, block: &Block, bytes: Range<usize>) -> Result<Bytes> {
        lane.receive(block, bytes).map(Bytes::from)
    }

    fn launch(
        &self,
        lane: &mut Lane,
        _: &Kernels,
        launches: &[Launch],
        memories: Memories<'_, Self>,
    ) -> Result<(), Failure> {
        let bases = lane.bases(memories.inputs, memories.arena, memories.state);
        // SAFETY: the executor sized the memories for this binding. They and the kernels, which hold
        // the weights, are borrowed until the run has ended.
        unsafe { lane.run(launches, bases) }
    }
}

fn padded_size(input: &Tensor) -> usize {
    input.bytes().len().next_multiple_of(ALIGNMENT)
}
