//! Recognizes a language model by its methods, as ExecuTorch's exporters write them.

use pteron_compiler::DecoderSizes;
use pteron_graph::{Axis, Error, MethodMeta, Program, Result, ValueMeta};
use pteron_tensor::{DType, EValue, Scalar, Tensor};

use crate::DecoderLimits;

/// The longest context that is served.
const MAX_CONTEXT: usize = 1 << 20;

/// The most tokens in a turn of a decoder's plan. More would take more memory, and be no faster.
const MAX_CHUNK: usize = 512;

pub(crate) struct Text {
    /// The one that takes tokens and a position.
    pub(crate) method: usize,
    pub(crate) limits: DecoderLimits,
    /// The floats that a page holds for each token, or why conversations run apart.
    pub(crate) cached: Result<usize>,
    /// Of the tokens and of the position.
    dtypes: [DType; 2],
    /// Whether it takes the position of each token, and not only that of the first.
    takes_each_position: bool,
}

impl Text {
    pub(crate) fn of(program: &dyn Program) -> Result<Self> {
        let methods = program.methods();
        let method = methods.iter().position(|method| method.name == "forward");
        let method = method.ok_or_else(|| Error::unsupported("it has no method named forward"))?;

        let forward = &methods[method];
        let misfit = || {
            let inputs: Vec<_> = forward
                .tensor_inputs()
                .map(|(_, x)| x.to_string())
                .collect();
            Error::unsupported(format!(
                "forward must take integer tokens [1, <=N] or [1, 1] and a position [1], keep a cache and give \
                 logits, as an export with use_kv_cache does; it takes {}",
                if inputs.is_empty() {
                    "no tensors".into()
                } else {
                    inputs.join(" and ")
                }
            ))
        };
        let (
            [ValueMeta::Tensor(tokens), ValueMeta::Tensor(position)],
            [ValueMeta::Tensor(logits), ..],
        ) = (&forward.inputs[..], &forward.outputs[..])
        else {
            return Err(misfit());
        };
        let (&[batch, length], &[positions], [_, .., vocabulary] | [vocabulary]) =
            (&tokens.axes[..], &position.axes[..], &logits.axes[..])
        else {
            return Err(misfit());
        };
        let dtypes = [tokens.dtype, position.dtype];
        let takes_one = |axis| matches!(axis, Axis::Fixed(1) | Axis::UpTo(1..));
        if !([batch, length, positions].into_iter().all(takes_one)
            && dtypes
                .iter()
                .all(|dtype| matches!(dtype, DType::I32 | DType::I64))
            && (logits.dtype.is_float() && vocabulary.bound() > 0 && !program.state().is_empty()))
        {
            return Err(misfit());
        }

        let first = |names: &[&str]| {
            let mut found = names.iter().map(|name| constants(methods, name));
            found
                .find(|numbers| !numbers.is_empty())
                .unwrap_or_default()
        };
        let [context @ (1..)] = first(&["get_max_context_len", "get_max_seq_len"])[..] else {
            return Err(Error::unsupported(
                "no get_max_context_len or get_max_seq_len gives its context",
            ));
        };
        let context = (context as usize).min(MAX_CONTEXT);
        Ok(Self {
            limits: DecoderLimits {
                context,
                chunk: length.bound().min(context),
                vocabulary: vocabulary.bound(),
                start_token: first(&["get_bos_id"]).first().copied(),
                stop_tokens: first(&["get_eos_ids", "get_eos_id"]),
            },
            cached: Err(Error::internal("it has not been compiled")),
            takes_each_position: positions.bound() > 1,
            method,
            dtypes,
        })
    }

    /// Takes in what the compiler made of the method.
    pub(crate) fn compiled(mut self, sizes: Result<DecoderSizes>) -> Self {
        if let Ok(DecoderSizes { context, .. }) = sizes {
            (self.limits.context, self.limits.chunk) = (context, context.min(MAX_CHUNK));
        }
        self.cached = sizes.map(|sizes| sizes.cached);
        self
    }

    /// The method's own inputs.
    pub(super) fn inputs(&self, tokens: &[u32], position: usize) -> [EValue; 2] {
        let count = if self.takes_each_position {
            tokens.len()
        } else {
            1
        };
        let positions = (position..position + count).map(|at| Scalar::Int(at as i64));
        let numbers = tokens.iter().map(|&token| Scalar::Int(token.into()));
        [
            Tensor::from_scalars(self.dtypes[0], vec![1, tokens.len()], numbers).into(),
            Tensor::from_scalars(self.dtypes[1], vec![count], positions).into(),
        ]
    }
}

/// The integers that a constant method gives, less any that can be no size or token.
fn constants(methods: &[MethodMeta], name: &str) -> Vec<u32> {
    let method = methods.iter().filter(|method| method.name == name);
    let numbers = method
        .flat_map(|method| &method.outputs)
        .filter_map(|output| match output {
            &ValueMeta::Fixed(EValue::Int(number)) => number.try_into().ok(),
            _ => None,
        });
    numbers.collect()
}
