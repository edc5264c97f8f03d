//! Computes in `F32` what the target has no half-precision kernel for.

use pteron_graph::{Graph, Op, PoolKind, Result, Type, Value};
use pteron_tensor::DType;

use crate::rewrite::{Rewriter, rewrite};

pub(super) fn run(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |g, x| {
        let node = g[x].clone();
        let heavy = matches!(
            node.op,
            Op::MatMul(_)
                | Op::Conv { .. }
                | Op::Pool {
                    kind: PoolKind::Max | PoolKind::Sum,
                    ..
                }
                | Op::Softmax { .. }
                | Op::Norm(_)
                | Op::Attention(_)
        );
        if !heavy || !matches!(node.ty.dtype, DType::F16 | DType::BF16) {
            return Ok(None);
        }

        let inputs = node.inputs.iter().map(|&input| widened(g, input));
        let inputs = inputs.collect::<Result<_>>()?;
        let wide = g.push(node.op, inputs, Type::new(DType::F32, node.ty.shape))?;
        g.cast(wide, node.ty.dtype).map(Some)
    })
}

fn widened(g: &mut Rewriter, x: Value) -> Result<Value> {
    let (small, shape) = (g.before_broadcast(x), g.shape(x));
    let wide = g.cast(small, DType::F32)?;
    g.broadcast_unchecked(wide, &shape)
}
