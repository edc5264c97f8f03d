//! Makes a graph that takes one token each from many conversations, and many from each.
//!
//! The program is first reduced to what it does with a single token, without its state. Batching that
//! graph gives the rows of a step, so no row reads another except through its own conversation's
//! cache. A prompt therefore gives what the program would give if it were fed token by token.

mod mask;
mod positions;
mod token;

use pteron_graph::{Builder, Dim, Error, Graph, Op, Result, Type, Value};
use pteron_tensor::DType;

use self::positions::Positions;
use crate::batch::{Batcher, Operand};

/// The inputs of a decoder's plan, whose symbols are the numbers of rows and of draws. Its one output
/// is `I64` `[draws]`, as [`Op::Sample`] gives it.
#[derive(Clone, Copy)]
pub enum DecoderInput {
    /// `I64` `[rows]`.
    Tokens,
    /// `I64` `[rows, 1, 2]`, as [`Op::CachedAttention`] takes them.
    Places,
    /// `I64` `[draws]`: the rows after which a token is drawn.
    Drawn,
    /// `F64` `[draws, 4]`, as [`Op::Sample`] takes them.
    Settings,
}

#[derive(Clone, Copy, Debug)]
pub struct DecoderSizes {
    /// The positions for which the graph is right.
    pub context: usize,
    /// The `F32` that the cache holds for each token.
    pub cached: usize,
}

/// `graph` takes tokens `[1, T]` and a position, and has not been fused. An error says why its
/// conversations must run apart.
pub(crate) fn run(graph: &Graph, context: usize) -> Result<(Graph, DecoderSizes)> {
    let positions = Positions::of(graph, context)?;
    let (single, cached) = token::run(graph, &positions)?;
    let context = positions.count();
    Ok((rows(&single)?, DecoderSizes { context, cached }))
}

/// After the last cache has been written, only the rows that want a token go on.
fn rows(single: &Graph) -> Result<Graph> {
    let mut builder = Builder::new();
    let (rows, draws) = (builder.call_count(), builder.call_count());
    let mut batcher = Batcher::new(builder, rows);
    let mut input = |input: DecoderInput, dtype, shape: &[Dim]| {
        let op = Op::Input(input as usize);
        batcher.g.push(op, Vec::new(), Type::new(dtype, shape))
    };
    let drawn = input(
        DecoderInput::Drawn,
        DType::I64,
        std::slice::from_ref(&draws),
    )?;
    let settings = input(
        DecoderInput::Settings,
        DType::F64,
        &[draws.clone(), 4.into()],
    )?;

    let mut nodes = single.nodes();
    let (last, _) = (nodes.rfind(|(_, node)| matches!(node.op, Op::CachedAttention { .. })))
        .ok_or_else(|| Error::unsupported("no attention reads a cache"))?;

    let mut renamed: Vec<Operand> = Vec::new();
    let operand =
        |batcher: &mut Batcher, renamed: &[Operand], x: Value, narrowed: bool| match renamed
            [x.index()]
        {
            Operand::Stacked(all) if narrowed && x <= last => {
                batcher.g.gather(all, &[drawn], false).map(Operand::Stacked)
            }
            operand => Ok(operand),
        };
    for (value, node) in single.nodes() {
        batcher.g.set_origin(node.origin.clone());
        let inputs = node.inputs.iter();
        let inputs = inputs.map(|&x| operand(&mut batcher, &renamed, x, value > last));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        renamed.push((batcher.add(node, &inputs)).map_err(|error| error.at(&node.origin))?);
        if value == last {
            batcher.calls = draws.clone();
        }
    }

    let logits = operand(&mut batcher, &renamed, single.outputs()[0], true)?;
    let inputs = vec![batcher.stack(logits)?, settings];
    let tokens = (batcher.g).push(Op::Sample, inputs, Type::new(DType::I64, [draws]))?;
    Ok(batcher.g.finish(&[tokens]))
}
