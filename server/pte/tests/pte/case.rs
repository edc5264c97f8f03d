//! A folder with a program and its recorded calls, in the format of `tests/fixtures`.

use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use pteron_graph::{Admission, Graph, Program as _, Result, ValueMeta, reference};
use pteron_pte::Program;
use pteron_tensor::{DType, EValue, Scalar, Tensor};
use safetensors::SafeTensors;
use serde_json::Value as Json;

use crate::session::Session;

pub(crate) struct Case {
    pub(crate) pte: Bytes,
    pub(crate) data: Vec<Bytes>,
    pub(crate) folder: PathBuf,
}

#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(crate) calls: usize,
    /// The calls whose shapes missed the guards of the graph that was imported at the bounds.
    pub(crate) misses: usize,
    pub(crate) mismatches: Vec<String>,
}

impl Case {
    pub(crate) fn open(folder: &Path) -> Self {
        let read = |path: PathBuf| Bytes::from(fs::read(path).unwrap());
        let files = fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let data = files.filter(|path| path.extension().is_some_and(|end| end == "ptd"));
        Self {
            pte: read(folder.join("model.pte")),
            data: data.map(read).collect(),
            folder: folder.to_owned(),
        }
    }

    pub(crate) fn parse(&self) -> Result<Program> {
        Program::parse(self.pte.clone(), &self.data)
    }

    /// Imports each method at its bounds, and evaluates every recorded call.
    pub(crate) fn run(&self) -> Result<Report> {
        let program = self.parse()?;
        let import = |method, shapes: &[Vec<usize>]| {
            let graph = program.import(method, shapes, &[])?;
            graph.verify().map(|()| graph)
        };
        let methods = program.methods();
        let at_bounds = (0..methods.len()).map(|method| import(method, &methods[method].bounds()));
        let at_bounds = at_bounds.collect::<Result<Vec<Graph>>>()?;

        let (spec, mut report) = (self.spec(), Report::default());
        for call in spec["calls"].as_array().unwrap() {
            let method = methods
                .iter()
                .position(|m| call["method"] == *m.name)
                .unwrap();
            let mut inputs = Vec::new();
            for (given, meta) in self
                .values(&call["inputs"])
                .into_iter()
                .zip(&methods[method].inputs)
            {
                match given {
                    EValue::Tensor(tensor) => inputs.push(tensor),
                    scalar => assert_eq!(*meta, ValueMeta::Fixed(scalar)),
                }
            }

            let shapes: Vec<_> = inputs.iter().map(Tensor::shape).collect();
            let outputs = if at_bounds[method].symbols().admit(&shapes) == Admission::Missed {
                report.misses += 1;
                let shapes: Vec<_> = shapes.iter().map(|shape| shape.to_vec()).collect();
                reference::evaluate(&import(method, &shapes)?, &inputs)?
            } else {
                reference::evaluate(&at_bounds[method], &inputs)?
            };

            let actual = as_values(&methods[method].outputs, outputs);
            report
                .mismatches
                .extend(self.mismatches(&spec, call, &actual));
            report.calls += 1;
        }
        Ok(report)
    }

    /// Makes every recorded call in one session, and describes each output that is wrong.
    pub(crate) fn replay(&self, session: &mut Session) -> Result<Vec<String>> {
        let (spec, mut mismatches) = (self.spec(), Vec::new());
        for call in spec["calls"].as_array().unwrap() {
            let mut methods = session.model.methods().iter();
            let method = methods.position(|m| call["method"] == *m.name).unwrap();
            let actual = session.call(method, &self.values(&call["inputs"]))?;
            mismatches.extend(self.mismatches(&spec, call, &actual));
        }
        Ok(mismatches)
    }

    /// The inputs of the first recorded call.
    pub(crate) fn inputs(&self) -> Vec<EValue> {
        self.values(&self.spec()["calls"][0]["inputs"])
    }

    fn spec(&self) -> Json {
        serde_json::from_slice(&fs::read(self.folder.join("case.json")).unwrap()).unwrap()
    }

    fn mismatches(&self, spec: &Json, call: &Json, actual: &[EValue]) -> Vec<String> {
        let expected = self.values(&call["outputs"]);
        assert_eq!(actual.len(), expected.len());
        let wrong = (actual.iter().zip(&expected)).filter(|(a, b)| !agree(spec, a, b));
        (wrong.map(|(a, b)| format!("{}: {a:?}, not {b:?}", call["outputs"]))).collect()
    }

    fn values(&self, list: &Json) -> Vec<EValue> {
        let file = fs::read(self.folder.join("tensors.safetensors")).unwrap();
        let tensors = SafeTensors::deserialize(&file).unwrap();
        let value = |entry: &Json| match entry.as_str() {
            Some(name) => {
                let stored = tensors.tensor(name).unwrap();
                let named = |dtype: &DType| {
                    format!("{dtype:?}").to_uppercase() == stored.dtype().to_string()
                };
                let dtype = DType::ALL.into_iter().find(named).unwrap();
                let data = Bytes::copy_from_slice(stored.data());
                Tensor::from_bytes(dtype, stored.shape().to_vec(), data)
                    .unwrap()
                    .into()
            }
            None => (entry["int"].as_i64().map(EValue::Int))
                .or(entry["double"].as_f64().map(EValue::Double))
                .or(entry["bool"].as_bool().map(EValue::Bool))
                .unwrap_or(EValue::None),
        };
        list.as_array().unwrap().iter().map(value).collect()
    }
}

fn agree(spec: &Json, actual: &EValue, expected: &EValue) -> bool {
    let (EValue::Tensor(actual), EValue::Tensor(expected)) = (actual, expected) else {
        return actual == expected;
    };
    let [atol, rtol] = ["atol", "rtol"].map(|key| spec[key].as_f64().unwrap());
    let close = |pair| match pair {
        (Scalar::Float(a), Scalar::Float(b)) if b.is_nan() => a.is_nan(),
        (Scalar::Float(a), Scalar::Float(b)) if b.is_finite() => {
            (a - b).abs() <= atol + rtol * b.abs()
        }
        (a, b) => a == b,
    };
    (actual.dtype(), actual.shape()) == (expected.dtype(), expected.shape())
        && actual.scalars().zip(expected.scalars()).all(close)
}

/// All of a method's outputs, from those that its graph computes.
fn as_values(metas: &[ValueMeta], computed: Vec<Tensor>) -> Vec<EValue> {
    let mut computed = computed.into_iter();
    let value = |meta: &ValueMeta| match meta {
        ValueMeta::Fixed(value) => value.clone(),
        ValueMeta::Tensor(_) => computed.next().unwrap().into(),
        ValueMeta::Scalar(_) => match computed.next().unwrap().get(0) {
            Scalar::Bool(x) => EValue::Bool(x),
            Scalar::Int(x) => EValue::Int(x),
            Scalar::Float(x) => EValue::Double(x),
        },
    };
    metas.iter().map(value).collect()
}
