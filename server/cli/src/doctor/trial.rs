//! A small graph with made-up inputs, which a device and the reference evaluator both run.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use pteron_devices::Account;
use pteron_graph::{
    Axis, Builder, Graph, MethodMeta, Program, Reading, Result, TensorMeta, Value, ValueMeta,
    reference,
};
use pteron_runtime::{Device, Lane, LoadOptions, Precision};
use pteron_tensor::{DType, EValue, Scalar, Tensor};

/// With the run before each, enough for a device to record a graph of the call, and to replay it.
const RUNS: usize = 2;

/// A graph's builder, and the inputs that have been asked for.
pub(super) struct Sketch {
    builder: Builder,
    inputs: Vec<Tensor>,
    rng: fastrand::Rng,
}

impl Sketch {
    /// An input of floats from -1 to 1.
    pub(super) fn reals(&mut self, shape: &[usize]) -> Result<Value> {
        let tensor = self.noise(shape);
        self.add_input(tensor)
    }

    /// An input of integers from 0 up to `end`.
    pub(super) fn indices(&mut self, shape: &[usize], end: i64) -> Result<Value> {
        let tensor = self.draw(DType::I64, shape, |rng| rng.i64(0..end).into());
        self.add_input(tensor)
    }

    pub(super) fn weights(&mut self, shape: &[usize]) -> Result<Value> {
        let tensor = self.noise(shape);
        self.constant(tensor)
    }

    /// A constant of any bits.
    pub(super) fn bytes(&mut self, dtype: DType, shape: &[usize]) -> Result<Value> {
        let tensor = self.draw(dtype, shape, |rng| rng.i64(..).into());
        self.constant(tensor)
    }

    /// Powers of two, so that quantized sums are exact in any order.
    pub(super) fn scales(&mut self, shape: &[usize]) -> Result<Value> {
        let tensor = self.draw(DType::F32, shape, |rng| 0.5f64.powi(rng.i32(8..11)).into());
        self.constant(tensor)
    }

    fn noise(&mut self, shape: &[usize]) -> Tensor {
        self.draw(DType::F32, shape, |rng| (2.0 * rng.f64() - 1.0).into())
    }

    fn draw(
        &mut self,
        dtype: DType,
        shape: &[usize],
        one: impl Fn(&mut fastrand::Rng) -> Scalar,
    ) -> Tensor {
        let elements = (0..shape.iter().product()).map(|_: usize| one(&mut self.rng));
        Tensor::from_scalars(dtype, shape.to_vec(), elements)
    }

    fn add_input(&mut self, tensor: Tensor) -> Result<Value> {
        let axes: Vec<_> = tensor.shape().iter().copied().map(Axis::Fixed).collect();
        let value = self.builder.input(tensor.dtype(), &axes, tensor.shape())?;
        self.inputs.push(tensor);
        Ok(value)
    }
}

impl Deref for Sketch {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Sketch {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}

pub(super) struct Trial {
    graph: Graph,
    meta: [MethodMeta; 1],
    inputs: Vec<EValue>,
    expected: Vec<Tensor>,
}

pub(super) struct Outcome {
    /// The largest difference from the reference, as a share of its output's largest magnitude.
    pub(super) error: f64,
    pub(super) kernels: Vec<&'static str>,
}

impl Trial {
    pub(super) fn new(build: fn(&mut Sketch) -> Result<Vec<Value>>) -> Result<Arc<Self>> {
        let mut sketch = Sketch {
            builder: Builder::new(),
            inputs: Vec::new(),
            rng: fastrand::Rng::with_seed(1),
        };
        let outputs = build(&mut sketch)?;
        let graph = sketch.builder.finish(&outputs);
        let expected = reference::evaluate(&graph, &sketch.inputs)?;

        let describe = |tensor: &Tensor| {
            ValueMeta::Tensor(TensorMeta {
                dtype: tensor.dtype(),
                axes: tensor.shape().iter().copied().map(Axis::Fixed).collect(),
                dim_order: (0..tensor.shape().len()).collect(),
            })
        };
        let meta = MethodMeta {
            name: "forward".into(),
            inputs: sketch.inputs.iter().map(describe).collect(),
            outputs: expected.iter().map(describe).collect(),
            ..MethodMeta::default()
        };
        Ok(Arc::new(Self {
            graph,
            meta: [meta],
            inputs: sketch.inputs.into_iter().map(EValue::from).collect(),
            expected,
        }))
    }

    pub(super) fn run(
        self: &Arc<Self>,
        device: &dyn Device,
        lane: &mut dyn Lane,
        account: &Account,
        precision: Precision,
    ) -> Result<Outcome> {
        let options = LoadOptions {
            max_batch: 1,
            precision,
            text: false,
        };
        let model = device.load(self.clone(), account.clone(), &options)?;
        let call = || model.specialize(0, &self.inputs);

        let mut error = 0f64;
        for _ in 0..RUNS {
            // Zeros first, so that a run that did nothing would not find the answer waiting.
            let zeros = model.warm_up_inputs(0).unwrap_or_default();
            lane.run(model.specialize(0, &zeros)?, None, &|| false)?;
            error = error.max(self.error_of(&lane.run(call()?, None, &|| false)?));
        }
        // Last, so that it names the kernels that took over from any library that failed.
        let (outputs, steps) = lane.profile(call()?, None, &|| false)?;
        let mut kernels: Vec<_> = steps.into_iter().flat_map(|step| step.kernels).collect();
        kernels.sort_unstable();
        kernels.dedup();
        let error = error.max(self.error_of(&outputs));
        Ok(Outcome { error, kernels })
    }

    /// Integers must be exact, and a NaN is as wrong as can be.
    fn error_of(&self, outputs: &[EValue]) -> f64 {
        let error = |(actual, expected): (&EValue, &Tensor)| match actual {
            EValue::Tensor(actual) if actual.bytes() == expected.bytes() => 0.0,
            EValue::Tensor(actual)
                if expected.dtype().is_float() && actual.shape() == expected.shape() =>
            {
                let pairs = actual.scalars().zip(expected.scalars());
                let differences = pairs.map(|(a, b)| a.to_f64() - b.to_f64());
                largest(differences) / largest(expected.scalars().map(Scalar::to_f64))
            }
            _ => f64::INFINITY,
        };
        largest(outputs.iter().zip(&self.expected).map(error))
    }
}

fn largest(numbers: impl Iterator<Item = f64>) -> f64 {
    let size = |x: f64| if x.is_nan() { f64::INFINITY } else { x.abs() };
    numbers.map(size).fold(0.0, f64::max)
}

impl Program for Trial {
    fn methods(&self) -> &[MethodMeta] {
        &self.meta
    }

    fn import(&self, _: usize, _: &[Vec<usize>], _: &[Reading]) -> Result<Graph> {
        Ok(self.graph.clone())
    }

    fn size_in_bytes(&self) -> usize {
        0
    }
}
