//! Programs that are closures over the builder, and a device to run them on.

use std::sync::Arc;

use pteron_devices::{Account, ByteCount};
use pteron_graph::{
    Axis, Builder, Graph, MethodMeta, Program, Reading, Result, StateMeta, TensorMeta, Value,
    ValueMeta,
};
use pteron_runtime::{
    Call, Device, DeviceOptions, Lane, LoadOptions, Model, Prepared, Registry, State,
};
use pteron_tensor::{DType, EValue, Scalar, Tensor};

type Build = dyn Fn(&mut Builder, &[Value]) -> Result<Vec<Value>> + Send + Sync;

/// A program with one method.
pub(crate) struct Function {
    meta: [MethodMeta; 1],
    build: Box<Build>,
    pub(crate) state: Vec<StateMeta>,
}

impl Function {
    pub(crate) fn new(
        inputs: &[(DType, &[Axis])],
        output_count: usize,
        build: impl Fn(&mut Builder, &[Value]) -> Result<Vec<Value>> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let tensor = |&(dtype, axes): &(DType, &[Axis])| {
            ValueMeta::Tensor(TensorMeta {
                dtype,
                axes: axes.to_vec(),
                dim_order: (0..axes.len()).collect(),
            })
        };
        let meta = MethodMeta {
            name: "forward".into(),
            inputs: inputs.iter().map(tensor).collect(),
            outputs: vec![tensor(&(DType::F32, &[])); output_count],
            ..MethodMeta::default()
        };
        let build = Box::new(build);
        Arc::new(Self {
            meta: [meta],
            state: Vec::new(),
            build,
        })
    }

    /// What the reference evaluator gives.
    pub(crate) fn reference(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        pteron_graph::reference::evaluate(&self.graph_for(inputs).unwrap(), inputs).unwrap()
    }

    pub(crate) fn graph_for(&self, inputs: &[Tensor]) -> Result<Graph> {
        let shapes: Vec<_> = inputs.iter().map(|x| x.shape().to_vec()).collect();
        self.import(0, &shapes, &[])
    }
}

impl Program for Function {
    fn methods(&self) -> &[MethodMeta] {
        &self.meta
    }

    fn import(&self, _: usize, examples: &[Vec<usize>], reads: &[Reading]) -> Result<Graph> {
        let mut g = Builder::new();
        g.set_reads(reads);
        let inputs = (self.meta[0].tensor_inputs().zip(examples))
            .map(|((_, meta), example)| g.input(meta.dtype, &meta.axes, example))
            .collect::<Result<Vec<_>>>()?;
        let outputs = (self.build)(&mut g, &inputs)?;
        Ok(g.finish(&outputs))
    }

    fn state(&self) -> &[StateMeta] {
        &self.state
    }

    fn size_in_bytes(&self) -> usize {
        0
    }
}

/// The suite holds every backend to the same answers. `TEST_DEVICE` is as for `--device`.
fn device_spec() -> String {
    std::env::var("TEST_DEVICE").unwrap_or("cpu".into())
}

pub(crate) fn is_cpu() -> bool {
    device_spec() == "cpu"
}

pub(crate) fn open_device() -> Result<Arc<dyn Device>> {
    let spec = device_spec();
    let registry = Registry::new([pteron_cpu::BACKEND, pteron_cuda::BACKEND]);
    let opened = registry.open(&[spec.parse().unwrap()], &DeviceOptions::with_threads(2));
    Ok(opened?.remove(0).1)
}

pub(crate) struct Loaded {
    device: Arc<dyn Device>,
    pub(crate) model: Arc<dyn Model>,
    pub(crate) lane: Box<dyn Lane>,
    pub(crate) state: Option<Box<dyn State>>,
}

impl Loaded {
    pub(crate) fn new(function: Arc<Function>) -> Self {
        Self::under(&Account::standalone(ByteCount::from(1 << 30)), function).unwrap()
    }

    pub(crate) fn under(account: &Account, function: Arc<Function>) -> Result<Self> {
        let device = open_device()?;
        Ok(Self {
            model: device.load(function, account.clone(), &LoadOptions::default())?,
            lane: device.open_lane(account.clone())?,
            state: None,
            device,
        })
    }

    pub(crate) fn prepare(&self, inputs: &[Tensor]) -> Result<Call> {
        let inputs: Vec<_> = inputs.iter().cloned().map(EValue::from).collect();
        match self.model.prepare(0, &inputs)? {
            Prepared::Ready(call) => Ok(call),
            Prepared::NeedsPlan => self.model.specialize(0, &inputs),
        }
    }

    pub(crate) fn call(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let call = self.prepare(inputs)?;
        (self.lane.run(call, self.state.as_deref_mut(), &|| false)).map(tensors)
    }

    /// Each call's result, and whether they ran as one: their inputs then travel stacked, once.
    pub(crate) fn batch(&mut self, calls: &[Vec<Tensor>]) -> (Vec<Result<Vec<Tensor>>>, bool) {
        let sent = || self.device.transfers().to_device.count;
        let (before, prepared) = (sent(), calls.iter().map(|call| self.prepare(call).unwrap()));
        let prepared = prepared.collect();
        let results = self.lane.run_batch(prepared, &|| false).into_iter();
        let together = sent() - before == calls[0].len() as u64;
        (
            results.map(|result| result.map(tensors)).collect(),
            together,
        )
    }

    /// Turns to a new lane, and gives the old one, which is still at work until it rests.
    pub(crate) fn change_lanes(&mut self) -> Box<dyn Lane> {
        let account = Account::standalone(ByteCount::from(1 << 30));
        std::mem::replace(&mut self.lane, self.device.open_lane(account).unwrap())
    }

    pub(crate) fn plan(&self) -> String {
        self.model.report(0).plan
    }
}

fn tensors(outputs: Vec<EValue>) -> Vec<Tensor> {
    let tensor = |output| match output {
        EValue::Tensor(tensor) => tensor,
        other => panic!("{other} is no tensor"),
    };
    outputs.into_iter().map(tensor).collect()
}

/// Floats between -1 and 1 that depend on `seed` alone.
pub(crate) fn noise(shape: &[usize], seed: u64) -> Tensor {
    noise_of(DType::F32, shape, seed)
}

pub(crate) fn noise_of(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let next = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        Scalar::Float((state >> 40) as f64 / f64::from(1 << 23) - 1.0)
    };
    let elements = std::iter::repeat_with(next).take(shape.iter().product());
    Tensor::from_scalars(dtype, shape.to_vec(), elements)
}

/// Integers from -128 to 127, wrapped to `dtype`, that depend on `seed` alone.
pub(crate) fn integers(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let noise = noise(shape, seed);
    let values = (noise.scalars()).map(|x| Scalar::Int((x.to_f64() * 128.0).floor() as i64));
    Tensor::from_scalars(dtype, shape.to_vec(), values)
}

/// The first difference that rounding does not explain.
pub(crate) fn difference(actual: &[Tensor], expected: &[Tensor]) -> Option<String> {
    difference_within(2e-4, actual, expected)
}

/// The first difference beyond a share of the largest value, or of 1.
pub(crate) fn difference_within(
    share: f64,
    actual: &[Tensor],
    expected: &[Tensor],
) -> Option<String> {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).find_map(|(actual, expected)| {
        let finite = expected
            .scalars()
            .map(|x| x.to_f64().abs())
            .filter(|x| x.is_finite());
        let tolerance = share * finite.fold(1.0, f64::max);
        let close = |(a, b): (Scalar, Scalar)| {
            let (a, b) = (a.to_f64(), b.to_f64());
            a == b || (a - b).abs() <= tolerance || (a.is_nan() && b.is_nan())
        };
        let same = (actual.dtype(), actual.shape()) == (expected.dtype(), expected.shape())
            && actual.scalars().zip(expected.scalars()).all(close);
        (!same).then(|| format!("{actual:?} is not {expected:?}"))
    })
}
