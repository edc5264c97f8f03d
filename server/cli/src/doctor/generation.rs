//! A one-layer language model, whose tokens a device and the reference evaluator both choose.

use std::sync::Arc;

use pteron_devices::Account;
use pteron_graph::{
    Attention, Axis, Builder, Error, Graph, MethodMeta, Program, Reading, Result, StateMeta,
    TensorMeta, ValueMeta, reference,
};
use pteron_runtime::{Device, Lane, LoadOptions, Sampling, Turn};
use pteron_tensor::{DType, EValue, Scalar, Tensor};

use super::trial::Outcome;

const VOCABULARY: usize = 50;
const CONTEXT: usize = 136;
const DEPTH: usize = 12;

/// Three conversations begin with this much of one text, and then go on a token at a time.
const PROMPTS: [usize; 3] = [1, 31, 130];
const STEPS: usize = 4;

pub(super) struct Model {
    methods: [MethodMeta; 2],
    cache: [StateMeta; 1],
    graph: Graph,
    text: Vec<u32>,
    /// The likeliest token after each of the text's.
    expected: Vec<u32>,
}

impl Model {
    pub(super) fn new() -> Result<Arc<Self>> {
        let tensor = |dtype, shape: &[usize]| {
            ValueMeta::Tensor(TensorMeta {
                dtype,
                axes: shape.iter().copied().map(Axis::Fixed).collect(),
                dim_order: (0..shape.len()).collect(),
            })
        };
        let method = |name: &str, inputs, output| MethodMeta {
            name: name.into(),
            inputs,
            outputs: vec![output],
            ..MethodMeta::default()
        };
        let inputs = vec![tensor(DType::I64, &[1, 1]), tensor(DType::I64, &[1])];
        let cache = StateMeta {
            dtype: DType::F32,
            shape: vec![CONTEXT, 2, 2, DEPTH],
            initial: None,
        };

        let mut rng = fastrand::Rng::with_seed(1);
        let graph = forward(&cache, &mut rng)?;
        let text: Vec<_> = (0..CONTEXT).map(|_| rng.u32(..VOCABULARY as u32)).collect();
        Ok(Arc::new(Self {
            methods: [
                method("forward", inputs, tensor(DType::F32, &[1, VOCABULARY])),
                method(
                    "get_max_seq_len",
                    vec![],
                    ValueMeta::Fixed(EValue::Int(CONTEXT as i64)),
                ),
            ],
            expected: likeliest(&graph, &cache, &text)?,
            cache: [cache],
            graph,
            text,
        }))
    }

    /// The error is the share of the tokens that differ.
    pub(super) fn run(
        self: &Arc<Self>,
        device: &dyn Device,
        lane: &mut dyn Lane,
        account: &Account,
    ) -> Result<Outcome> {
        let options = LoadOptions {
            text: true,
            ..LoadOptions::default()
        };
        let model = device.load(self.clone(), account.clone(), &options)?;
        let decoder = model.decoder()?;

        let (mut conversations, mut wrong) = (PROMPTS.map(|_| decoder.open()), 0);
        for step in 0..STEPS {
            let turns = conversations
                .iter_mut()
                .zip(PROMPTS)
                .map(|(conversation, prompt)| Turn {
                    tokens: &self.text[conversation.length()..prompt + step],
                    conversation: &mut **conversation,
                    sampling: Some(Sampling::GREEDY),
                });
            let drawn = lane.step(&mut turns.collect::<Vec<_>>(), &|| false)?;
            let expected = PROMPTS.map(|prompt| Some(self.expected[prompt + step - 1]));
            wrong += drawn
                .into_iter()
                .zip(expected)
                .filter(|(a, b)| a != b)
                .count();
        }
        let error = wrong as f64 / (STEPS * PROMPTS.len()) as f64;
        Ok(Outcome {
            error,
            kernels: decoder.kernels(),
        })
    }
}

/// Four heads attend to two sets of keys and values, all of which come straight from the token.
fn forward(meta: &StateMeta, rng: &mut fastrand::Rng) -> Result<Graph> {
    let mut g = Builder::new();
    let token = g.input(DType::I64, &[Axis::Fixed(1); 2], &[1, 1])?;
    let position = g.input(DType::I64, &[Axis::Fixed(1)], &[1])?;
    let mut weights = |shape: &[usize]| {
        let elements =
            (0..shape.iter().product()).map(|_: usize| Scalar::Float(2.0 * rng.f64() - 1.0));
        g.constant(Tensor::from_scalars(DType::F32, shape.to_vec(), elements))
    };
    let queries = weights(&[VOCABULARY, 4, DEPTH])?;
    let (entries, head) = (
        weights(&[VOCABULARY, 2, 2, DEPTH])?,
        weights(&[4 * DEPTH, VOCABULARY])?,
    );

    let (q, entry) = (
        g.gather(queries, &[token], false)?,
        g.gather(entries, &[token], false)?,
    );
    let (cache, place) = (g.state(0, meta)?, g.unsqueeze(position, 0)?);
    let cache = g.scatter(cache, &[place], entry, None, false)?;
    let [k, v] = [0, 1].map(|half| {
        let part = g.slice(cache, 1, half, 1, 1)?;
        g.transpose(part, 0, 1)
    });

    let keys = g.iota(CONTEXT)?;
    let seen = g.le(keys, position)?;
    let mask = g.select(seen, 0.0, f64::NEG_INFINITY)?;
    let attention = Attention {
        scale: 2.0.into(),
        causal: false,
        zero_masked_rows: false,
        mask_replaces: false,
    };
    let y = g.attention(attention, [q, k?, v?], Some(mask))?;
    let y = g.reshape(y, &[1, 4 * DEPTH].map(Into::into))?;
    let outputs = [g.matmul(y, head)?, g.store(0, meta, cache)?];
    Ok(g.finish(&outputs))
}

fn likeliest(graph: &Graph, cache: &StateMeta, text: &[u32]) -> Result<Vec<u32>> {
    let zeros = vec![0f32; cache.shape.iter().product()];
    let mut state = [Tensor::from_vec(cache.shape.clone(), zeros)];
    let next = |(position, &token): (i64, &u32)| {
        let inputs = [
            Tensor::from_vec(vec![1, 1], vec![i64::from(token)]),
            Tensor::from_vec(vec![1], vec![position]),
        ];
        let outputs = reference::run(graph, &inputs, &mut state);
        let outputs = outputs.map_err(|stop| Error::internal(format!("{stop:?}")))?;
        let logits = outputs[0].scalars().map(Scalar::to_f64).zip(0..);
        Ok(logits
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(0, |(_, token)| token))
    };
    (0..).zip(text).map(next).collect()
}

impl Program for Model {
    fn methods(&self) -> &[MethodMeta] {
        &self.methods
    }

    fn import(&self, method: usize, _: &[Vec<usize>], _: &[Reading]) -> Result<Graph> {
        Ok(if method == 0 {
            self.graph.clone()
        } else {
            Graph::default()
        })
    }

    fn state(&self) -> &[StateMeta] {
        &self.cache
    }

    fn size_in_bytes(&self) -> usize {
        0
    }
}
