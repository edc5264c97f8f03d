//! The programs in `tests/fixtures`, with their recorded calls.

use std::path::{Path, PathBuf};

use pteron_client::{DType, EValue, Tensor};
use safetensors::SafeTensors;
use serde_json::Value;

pub(crate) fn in_project(path: &str) -> String {
    format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))
}

pub(crate) fn fixtures() -> String {
    in_project("tests/fixtures")
}

pub(crate) fn program(name: &str) -> String {
    format!("{}/{name}/model.pte", fixtures())
}

/// Each dtype, with its names in safetensors and in v2.
pub(crate) const DTYPES: [(DType, &str, &str); 13] = [
    (DType::Bool, "BOOL", "BOOL"),
    (DType::U8, "U8", "UINT8"),
    (DType::U16, "U16", "UINT16"),
    (DType::U32, "U32", "UINT32"),
    (DType::U64, "U64", "UINT64"),
    (DType::I8, "I8", "INT8"),
    (DType::I16, "I16", "INT16"),
    (DType::I32, "I32", "INT32"),
    (DType::I64, "I64", "INT64"),
    (DType::F16, "F16", "FP16"),
    (DType::BF16, "BF16", "BF16"),
    (DType::F32, "F32", "FP32"),
    (DType::F64, "F64", "FP64"),
];

pub(crate) struct Call {
    pub(crate) method: String,
    pub(crate) inputs: Vec<EValue>,
    pub(crate) outputs: Vec<EValue>,
    tolerance: (f32, f32),
}

pub(crate) fn read_tensor(file: &Path, name: &str) -> Tensor {
    let bytes = std::fs::read(file).unwrap();
    let view = SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensor(name)
        .unwrap();
    let dtype = DTYPES
        .iter()
        .find(|names| names.1 == view.dtype().to_string());
    Tensor::from_bytes(dtype.unwrap().0, view.shape(), view.data().to_vec()).unwrap()
}

pub(crate) fn calls(name: &str) -> Vec<Call> {
    let folder = PathBuf::from(fixtures()).join(name);
    let case: Value =
        serde_json::from_slice(&std::fs::read(folder.join("case.json")).unwrap()).unwrap();

    let value = |entry: &Value| match entry.as_str() {
        Some(name) => read_tensor(&folder.join("tensors.safetensors"), name).into(),
        None => (entry["int"].as_i64().map(EValue::Int))
            .or(entry["double"].as_f64().map(EValue::Double))
            .or(entry["bool"].as_bool().map(EValue::Bool))
            .unwrap_or(EValue::None),
    };
    let values = |list: &Value| list.as_array().unwrap().iter().map(value).collect();
    let number = |key: &str| case[key].as_f64().unwrap() as f32;
    let call = |call: &Value| Call {
        method: call["method"].as_str().unwrap().into(),
        inputs: values(&call["inputs"]),
        outputs: values(&call["outputs"]),
        tolerance: (number("atol"), number("rtol")),
    };
    case["calls"].as_array().unwrap().iter().map(call).collect()
}

/// A value as v2 carries it.
pub(crate) fn as_tensor(value: &EValue) -> Option<Tensor> {
    match *value {
        EValue::Tensor(ref tensor) => Some(tensor.clone()),
        EValue::Bool(x) => Tensor::new([], vec![x]).ok(),
        EValue::Int(x) => Tensor::new([], vec![x]).ok(),
        EValue::Double(x) => Tensor::new([], vec![x]).ok(),
        _ => None,
    }
}

impl Call {
    #[track_caller]
    pub(crate) fn check(&self, actual: &[Tensor]) {
        let expected: Vec<_> = self.outputs.iter().filter_map(as_tensor).collect();
        assert_eq!(actual.len(), expected.len());

        let (absolute, relative) = self.tolerance;
        for (actual, expected) in actual.iter().zip(&expected).filter(|(a, e)| a != e) {
            assert_eq!(
                (actual.dtype(), actual.shape()),
                (DType::F32, expected.shape())
            );
            let floats = |tensor: &Tensor| tensor.to_vec::<f32>().unwrap();
            for (a, e) in floats(actual).into_iter().zip(floats(expected)) {
                assert!(
                    (a - e).abs() <= absolute + relative * e.abs(),
                    "{a} is not {e}"
                );
            }
        }
    }
}

pub(crate) fn filled<T: pteron_client::Element + Clone>(shape: &[usize], value: T) -> EValue {
    Tensor::new(shape, vec![value; shape.iter().product()])
        .unwrap()
        .into()
}
