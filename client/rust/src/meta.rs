//! What a server says about its models and itself.

use pteron_proto::v1::{self as pb, value_meta::Kind};

use crate::tensor::sizes;
use crate::{DType, EValue};

/// One version of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelMeta {
    /// Its name in the repository.
    pub name: String,
    /// The version that is described.
    pub version: u64,
    /// Every version in the repository, ascending.
    pub versions: Vec<u64>,
    /// In the program's order.
    pub methods: Vec<MethodMeta>,
    /// `forward`, or else the only method.
    pub default_method: Option<String>,
    /// Whether calls in one [`Session`](crate::Session) see what earlier ones left.
    pub stateful: bool,
    /// Set if it is a language model that can [generate](crate::Module::generate) text.
    pub text: Option<TextMeta>,
}

/// What a language model's program and tokenizer say of it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TextMeta {
    /// The most tokens that a prompt and its answer may have together.
    pub max_context_tokens: u32,
    /// Token ids are below this.
    pub vocabulary_size: u32,
    /// The token that begins a sequence.
    pub bos_token: Option<u32>,
    /// The tokens that end an answer.
    pub stop_tokens: Vec<u32>,
    /// Whether it takes [chat messages](crate::ChatMessage).
    pub has_chat_template: bool,
}

/// A method's signature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MethodMeta {
    /// Such as `forward`.
    pub name: String,
    /// What a call must pass, in order.
    pub inputs: Vec<ValueMeta>,
    /// What a call returns, in order.
    pub outputs: Vec<ValueMeta>,
    /// The ExecuTorch delegates that it was lowered to, such as `XnnpackBackend`.
    pub delegates: Vec<String>,
}

/// One input or output of a method.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ValueMeta {
    /// Its name by position, such as `input_0`.
    pub name: String,
    /// The name that `model.toml` adds.
    pub alias: Option<String>,
    /// The values that it may have.
    pub kind: ValueKind,
    /// For a classifier's output, what each position on the last axis stands for.
    pub labels: Vec<String>,
}

/// The values that an input or output may have.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ValueKind {
    /// A tensor.
    Tensor(TensorMeta),
    /// A value that was baked in at export. An input takes no other.
    Fixed(EValue),
    /// A bool, int or double that is not known beforehand, as `Bool`, `I64` or `F64`.
    Scalar(DType),
}

/// A tensor's type, and the shapes that it may have.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorMeta {
    /// The type of its elements.
    pub dtype: DType,
    /// The logical shape.
    pub axes: Vec<Axis>,
    /// The order that the program was exported with. An input may have any.
    pub dim_order: Vec<usize>,
}

/// The sizes that an axis may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Axis {
    /// The size, or its upper bound if the axis is dynamic.
    pub size: usize,
    /// Whether it may be smaller than `size`.
    pub dynamic: bool,
}

/// What a server can run, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuntimeInfo {
    /// The server's version.
    pub version: String,
    /// The operators that programs may use, such as `aten::add.out`.
    pub operators: Vec<String>,
    /// The ExecuTorch delegates that programs may be lowered to.
    pub delegates: Vec<String>,
    /// Most preferred first.
    pub devices: Vec<DeviceInfo>,
    /// The largest request or reply that the server passes, in bytes.
    pub max_message_size: u64,
}

/// A device of the server.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What [`Module::with_device`](crate::Module::with_device) takes.
    pub name: String,
    /// The Pteron backend that drives it, such as `cpu`.
    pub backend: String,
    /// Free text for people, such as the instruction set.
    pub description: String,
    /// The higher one is preferred.
    pub priority: i32,
    /// Its memory cap, in bytes.
    pub memory_limit: u64,
    /// How much of the cap is in use, in bytes.
    pub memory_used: u64,
    /// Whether it stands in for an accelerator, and computes on the CPU.
    pub simulated: bool,
}

pub(crate) fn all<W, T>(wire: Vec<W>, read: impl Fn(W) -> Option<T>) -> Option<Vec<T>> {
    wire.into_iter().map(read).collect()
}

pub(crate) fn unless_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

impl ModelMeta {
    /// The method with this name.
    pub fn method(&self, name: &str) -> Option<&MethodMeta> {
        self.methods.iter().find(|method| method.name == name)
    }

    pub(crate) fn from_wire(wire: pb::DescribeModelResponse) -> Option<Self> {
        let model = wire.model?;
        Some(Self {
            name: model.name,
            version: model.version?,
            versions: wire.versions,
            methods: all(wire.methods, method)?,
            default_method: unless_empty(wire.default_method),
            stateful: wire.stateful,
            text: wire.text.map(TextMeta::from_wire),
        })
    }
}

impl TextMeta {
    pub(crate) fn from_wire(wire: pb::TextMeta) -> Self {
        Self {
            max_context_tokens: wire.max_context_tokens,
            vocabulary_size: wire.vocabulary_size,
            bos_token: wire.bos_token,
            stop_tokens: wire.stop_tokens,
            has_chat_template: wire.has_chat_template,
        }
    }
}

fn method(wire: pb::MethodMeta) -> Option<MethodMeta> {
    Some(MethodMeta {
        name: wire.name,
        inputs: all(wire.inputs, value)?,
        outputs: all(wire.outputs, value)?,
        delegates: wire.delegates,
    })
}

fn value(wire: pb::ValueMeta) -> Option<ValueMeta> {
    let axis = |axis: pb::Axis| {
        let (size, dynamic) = (axis.size.try_into().ok()?, axis.dynamic);
        Some(Axis { size, dynamic })
    };
    let kind = match wire.kind? {
        Kind::Tensor(tensor) => ValueKind::Tensor(TensorMeta {
            dtype: DType::from_wire(tensor.dtype)?,
            axes: all(tensor.axes, axis)?,
            dim_order: sizes(tensor.dim_order)?,
        }),
        Kind::Fixed(value) => ValueKind::Fixed(EValue::from_wire(value)?),
        Kind::Scalar(dtype) => ValueKind::Scalar(DType::from_wire(dtype)?),
    };
    Some(ValueMeta {
        name: wire.name,
        alias: unless_empty(wire.alias),
        kind,
        labels: wire.labels,
    })
}

impl RuntimeInfo {
    pub(crate) fn from_wire(wire: pb::DescribeRuntimeResponse) -> Option<Self> {
        Some(Self {
            version: wire.version,
            operators: wire.operators,
            delegates: wire.delegates,
            devices: all(wire.devices, DeviceInfo::from_wire)?,
            max_message_size: wire.max_message_bytes,
        })
    }
}

impl DeviceInfo {
    pub(crate) fn from_wire(wire: pb::Device) -> Option<Self> {
        Some(Self {
            name: wire.name,
            backend: wire.backend,
            description: wire.description,
            priority: wire.priority,
            memory_limit: wire.memory_limit_bytes,
            memory_used: wire.memory_used_bytes,
            simulated: wire.simulated,
        })
    }
}
