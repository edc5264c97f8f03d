//! Programs that are nearly decoders. Each must give what its own method gives, shared or not.

use std::sync::Arc;

use pteron_graph::{
    Attention, Axis, Builder, Condition, Dim, Graph, MethodMeta, Program, Reading, Result,
    StateMeta, TensorMeta, Value, ValueMeta,
};
use pteron_runtime::Sampling;
use pteron_tensor::{DType, EValue, Tensor};

use super::{Writer, effort};
use crate::harness::noise;

const CONTEXT: usize = 40;
const WIDTH: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Quirk {
    None,
    /// The mask is a comparison the other way round, and hides with a finite number.
    FiniteMask,
    /// A token sees only the last three.
    Window,
    /// The same by a slice, whose start the importer decides by a guard.
    SlicedWindow,
    /// A token sees one entry that has not been written.
    Peek,
    /// The cache is a ring of four.
    Ring,
    /// The cache is written, but not kept.
    Forgetful,
    /// The whole cache is scaled by something of the newest token.
    Rescaled,
    /// A second state sums the tokens.
    Recurrent,
    /// The last product has weights of half precision.
    HalfWeights,
}

struct Model {
    quirk: Quirk,
    methods: [MethodMeta; 2],
    state: [StateMeta; 2],
}

impl Model {
    fn new(quirk: Quirk) -> Arc<Self> {
        let tensor = |dtype, shape: &[usize]| {
            let (axes, dim_order) = (
                shape.iter().map(|&n| Axis::Fixed(n)).collect(),
                (0..shape.len()).collect(),
            );
            ValueMeta::Tensor(TensorMeta {
                dtype,
                axes,
                dim_order,
            })
        };
        let method = |name: &str, inputs, output| MethodMeta {
            name: name.into(),
            inputs,
            outputs: vec![output],
            ..MethodMeta::default()
        };
        let inputs = vec![tensor(DType::I64, &[1, 1]), tensor(DType::I64, &[1])];
        Arc::new(Self {
            quirk,
            methods: [
                method("forward", inputs, tensor(DType::F32, &[1, WIDTH])),
                method(
                    "get_max_seq_len",
                    vec![],
                    ValueMeta::Fixed(EValue::Int(CONTEXT as i64)),
                ),
            ],
            state: [CONTEXT, 1].map(|rows| StateMeta {
                dtype: DType::F32,
                shape: vec![rows, WIDTH],
                initial: None,
            }),
        })
    }

    fn mask(&self, g: &mut Builder, position: Value) -> Result<Value> {
        let keys = g.iota(CONTEXT)?;
        let mut seen = g.le(keys, position)?;
        match self.quirk {
            Quirk::FiniteMask => {
                let hidden = g.gt(keys, position)?;
                return g.select(hidden, f64::from(f32::MIN), 0.0);
            }
            Quirk::Peek => {
                let next = g.add(position, 1)?;
                seen = g.le(keys, next)?;
            }
            Quirk::Window => {
                let oldest = g.sub(position, 2)?;
                let recent = g.ge(keys, oldest)?;
                seen = g.binary(pteron_graph::BinaryOp::And, seen, recent)?;
            }
            _ => {}
        }
        g.select(seen, 0.0, f64::NEG_INFINITY)
    }

    fn forward(&self, g: &mut Builder) -> Result<Vec<Value>> {
        let token = g.input(DType::I64, &[Axis::Fixed(1); 2], &[1, 1])?;
        let position = g.input(DType::I64, &[Axis::Fixed(1)], &[1])?;
        let (table, token) = (
            g.constant(noise(&[WIDTH, WIDTH], 1))?,
            g.reshape(token, &[1.into()])?,
        );
        let (mut x, mut stores) = (g.gather(table, &[token], false)?, Vec::new());
        if self.quirk == Quirk::Recurrent {
            let sum = g.state(1, &self.state[1])?;
            x = g.add(x, sum)?;
            stores.push(g.store(1, &self.state[1], x)?);
        }

        let slot = match self.quirk {
            Quirk::Ring => g.binary(pteron_graph::BinaryOp::Mod, position, 4)?,
            _ => position,
        };
        let cache = g.state(0, &self.state[0])?;
        let mut cache = g.scatter(cache, &[slot], x, None, false)?;
        if self.quirk != Quirk::Forgetful {
            stores.push(g.store(0, &self.state[0], cache)?);
        }
        if self.quirk == Quirk::Rescaled {
            cache = g.mul(cache, x)?;
        }

        let q = g.reshape(x, &[1, 1, 1, WIDTH].map(Into::into))?;
        let cache = g.reshape(cache, &[1, CONTEXT, 1, WIDTH].map(Into::into))?;
        let attention = Attention {
            scale: 0.01.into(),
            causal: false,
            zero_masked_rows: false,
            mask_replaces: false,
        };
        let y = if self.quirk == Quirk::SlicedWindow {
            let end = g.read(position, 0)? + 1;
            let start = if g.holds(Condition::le(&end, 3)) {
                Dim::ZERO
            } else {
                &end - 3
            };
            let seen = g.slice(cache, 1, &start, &end - &start, 1)?;
            g.attention(attention, [q, seen, seen], None)?
        } else {
            let mask = self.mask(g, position)?;
            g.attention(attention, [q, cache, cache], Some(mask))?
        };
        let y = g.reshape(y, &[1, WIDTH].map(Into::into))?;

        let head = noise(&[WIDTH, WIDTH], 2);
        let dtype = if self.quirk == Quirk::HalfWeights {
            DType::BF16
        } else {
            DType::F32
        };
        let head = g.constant(Tensor::from_scalars(dtype, vec![WIDTH; 2], head.scalars()))?;
        let y = g.cast(y, dtype)?;
        let logits = g.matmul(y, head)?;
        Ok([vec![g.cast(logits, DType::F32)?], stores].concat())
    }
}

impl Program for Model {
    fn methods(&self) -> &[MethodMeta] {
        &self.methods
    }

    fn import(&self, method: usize, _: &[Vec<usize>], reads: &[Reading]) -> Result<Graph> {
        let mut g = Builder::new();
        g.set_reads(reads);
        let outputs = if method == 0 {
            self.forward(&mut g)?
        } else {
            Vec::new()
        };
        Ok(g.finish(&outputs))
    }

    fn state(&self) -> &[StateMeta] {
        &self.state
    }

    fn size_in_bytes(&self) -> usize {
        0
    }
}

#[test]
fn steps_are_shared_only_where_that_is_proved_and_the_text_is_the_same_either_way() {
    let tokens: Vec<u32> = (0..effort(CONTEXT, 7) as u32).map(|i| i * i % 23).collect();
    for (quirk, reason) in [
        (Quirk::None, None),
        (Quirk::FiniteMask, None),
        (Quirk::HalfWeights, None),
        (Quirk::SlicedWindow, Some("position 3 takes another plan")),
        (
            Quirk::Window,
            Some("does not see exactly the tokens up to itself"),
        ),
        (
            Quirk::Peek,
            Some("does not see exactly the tokens up to itself"),
        ),
        (
            Quirk::Ring,
            Some("writes state elsewhere than at the token's position"),
        ),
        (Quirk::Forgetful, Some("the cache does not keep this write")),
        (
            Quirk::Rescaled,
            Some("uses state other than as attention's cache"),
        ),
        (
            Quirk::Recurrent,
            Some("uses state other than as attention's cache"),
        ),
    ] {
        let mut writer = Writer::new(Model::new(quirk));
        match (writer.decoder().runs_apart(), reason) {
            (None, None) => {}
            (Some(error), Some(reason)) if error.to_string().ends_with(reason) => {}
            (found, _) => panic!("{quirk:?}: {found:?}"),
        }

        let (expected, mut conversation) = (writer.by_forward(&tokens), writer.decoder().open());
        assert_eq!(writer.decoder().limits().context, CONTEXT, "{quirk:?}");
        for (kept, end) in [(0, tokens.len()), (3, 6)] {
            conversation.truncate(kept);
            assert_eq!(conversation.length(), reason.map_or(kept, |_| 0));
            for position in conversation.length()..end {
                let next = writer.turn(
                    &mut *conversation,
                    &tokens[position..=position],
                    Sampling::GREEDY,
                );
                assert_eq!(next, Ok(expected[position]), "{quirk:?} at {position}");
            }
        }
    }
}

#[test]
fn a_program_that_is_no_language_model_says_why() {
    let function =
        crate::harness::Function::new(&[(DType::F32, &[Axis::Fixed(2)])], 1, |_, x| Ok(x.to_vec()));
    let reason = Writer::new(function)
        .model
        .decoder()
        .err()
        .unwrap()
        .to_string();
    assert!(
        reason.ends_with("use_kv_cache does; it takes float32[2]"),
        "{reason}"
    );
}
