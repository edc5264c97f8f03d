//! Computes the queries, keys and values of an attention with one product, where they project the
//! same input. The attention then reads its columns where they lie.

use std::collections::HashMap;

use pteron_graph::{Dim, Epilogue, Error, Graph, Op, Result, Value};
use pteron_tensor::Tensor;

use super::fold;
use crate::Budget;
use crate::pattern::{base, view_chain};
use crate::rewrite::{Rewriter, rewrite};

pub(super) fn run(graph: &Graph, budget: Budget<'_>) -> Result<Graph> {
    let mut stacker = Stacker {
        stacks: HashMap::new(),
        budget,
    };
    rewrite(graph, |g, x| {
        let mut node = g[x].clone();
        if !matches!(node.op, Op::Attention(_)) {
            return Ok(None);
        }
        // Across two sequences, only the keys and values have the same input.
        let Some(operands) = [0..3, 1..3]
            .into_iter()
            .find(|it| are_siblings(g, x, &node.inputs[it.clone()]))
        else {
            return Ok(None);
        };

        let operands = &mut node.inputs[operands];
        let products: Vec<_> = operands.iter().map(|&x| base(g.graph(), x)).collect();
        for (operand, columns) in operands.iter_mut().zip(stacker.merge(g, &products)?) {
            *operand = g.same_views(*operand, columns)?;
        }
        g.set_origin(node.origin);
        g.push(node.op, node.inputs, node.ty).map(Some)
    })
}

/// Whether they are products of one input with constant matrices, which only `attention` reads.
fn are_siblings(g: &Rewriter, attention: Value, operands: &[Value]) -> bool {
    let first = &g[base(g.graph(), operands[0])];
    let is_plain = |epilogue: Epilogue| {
        let (bias, plain) = (epilogue.bias, Epilogue::default());
        epilogue == Epilogue { bias, ..plain }
    };
    matches!(first.op, Op::MatMul(epilogue) if is_plain(epilogue))
        && operands.iter().all(|&operand| {
            let product = &g[base(g.graph(), operand)];
            (&product.op, product.inputs.first()) == (&first.op, first.inputs.first())
                && product.origin.branch == g[attention].origin.branch
                && g.rank(product.inputs[1]) == 2
                && g.dtype(product.inputs[1]) == g.dtype(first.inputs[1])
                && product.inputs[1..].iter().all(|&x| g.is_constant(x))
                && view_chain(g.graph(), operand).all(|x| g.has_one_use(x))
        })
}

struct Stacker<'a> {
    /// Layers may share their weights.
    stacks: HashMap<Vec<Value>, Value>,
    budget: Budget<'a>,
}

impl Stacker<'_> {
    /// Each product, as columns of one.
    fn merge(&mut self, g: &mut Rewriter, products: &[Value]) -> Result<Vec<Value>> {
        let mut node = g[products[0]].clone();
        g.set_origin(node.origin.clone());

        let weights: Vec<_> = products.iter().map(|&x| g[x].inputs[1]).collect();
        let rows = weights.into_iter().map(|x| g.transpose(x, 0, 1));
        let rows = rows.collect::<Result<_>>()?;
        let rows = self.stack(g, rows)?;
        node.inputs[1] = g.transpose(rows, 0, 1)?;
        if let Some(bias) = node.inputs.get_mut(2) {
            *bias = self.stack(g, products.iter().map(|&x| g[x].inputs[2]).collect())?;
        }
        let axis = node.ty.shape.len() - 1;
        node.ty.shape[axis] = g.shape(rows).swap_remove(0);
        let whole = g.push(node.op, node.inputs, node.ty)?;

        let mut end = Dim::ZERO;
        let columns = |&product: &Value| {
            let (ty, start) = (g[product].ty.clone(), end.clone());
            end = &start + &ty.shape[axis];
            g.push(
                Op::Slice {
                    axis,
                    start,
                    step: 1,
                },
                vec![whole],
                ty,
            )
        };
        products.iter().map(columns).collect()
    }

    /// Joins constants along their first axis.
    fn stack(&mut self, g: &mut Rewriter, parts: Vec<Value>) -> Result<Value> {
        if let Some(&stack) = self.stacks.get(&parts) {
            return Ok(stack);
        }
        let dtype = g.dtype(parts[0]);
        let count: usize = parts.iter().map(|&x| fold::count(g, x)).sum();
        (self.budget)(count * dtype.size())?;

        let mut shape = g[parts[0]].ty.fixed_shape().unwrap_or_default();
        let mut bytes = Vec::with_capacity(count * dtype.size());
        shape[0] = 0;
        for &part in &parts {
            let part = fold::evaluate(g, part)?;
            shape[0] += part.shape()[0];
            bytes.extend_from_slice(part.bytes());
        }
        let stack = Tensor::from_bytes(dtype, shape, bytes.into());
        let stack = g.constant(stack.map_err(|error| Error::internal(error.to_string()))?)?;
        self.stacks.insert(parts, stack);
        Ok(stack)
    }
}
