//! A rough count of what a plan does, split by whether a batch would share it.

use std::collections::HashMap;

use pteron_graph::{Dim, Op};

use super::{Step, Storage};

/// The work of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Kernel launches, which a batch makes once.
    pub steps: f64,
    /// The constant weights of products and convolutions, which a batch reads once.
    pub weight_bytes: f64,
    pub multiply_adds: f64,
    /// What the steps write.
    pub result_bytes: f64,
}

/// [`Work`] as a function of a plan's symbols. It takes far less to evaluate than a binding does.
#[derive(Clone, Debug, Default)]
pub(super) struct Workload {
    steps: usize,
    weight_bytes: Sum,
    multiply_adds: Sum,
    result_bytes: Sum,
}

impl Workload {
    pub(super) fn of(steps: &[Step]) -> Self {
        let mut total = Self {
            steps: steps.len(),
            ..Self::default()
        };
        for step in steps {
            let (result, size) = (&step.output.layout.shape, step.output.dtype.size());
            total.result_bytes.add(size, result);
            if let Some(depth) = depth(step) {
                total.multiply_adds.add(1, &[result, &depth[..]].concat());
            }
            if step.op.epilogue().is_some()
                && let weights = &step.inputs[1]
                && matches!(weights.storage, Storage::Constant(_))
            {
                (total.weight_bytes).add(weights.dtype.size(), &weights.layout.shape);
            }
        }
        total
    }

    pub(super) fn at(&self, symbols: &[i64]) -> Work {
        Work {
            steps: self.steps as f64,
            weight_bytes: self.weight_bytes.at(symbols),
            multiply_adds: self.multiply_adds.at(symbols),
            result_bytes: self.result_bytes.at(symbols),
        }
    }
}

/// The factors of the multiply-adds for one element of a contraction's result.
fn depth(step: &Step) -> Option<Vec<Dim>> {
    let shape = |position: usize| &step.inputs[position].layout.shape;
    Some(match step.op {
        Op::MatMul(_) | Op::QMatMul { .. } => vec![shape(0).last()?.clone()],
        Op::Conv { .. } | Op::QConv { .. } => shape(1)[1..].to_vec(),
        Op::Attention(_) => vec![shape(1)[1].clone(), Dim::new(2)],
        _ => return None,
    })
}

/// The coefficient of each product of symbolic sizes.
#[derive(Clone, Debug, Default)]
struct Sum(HashMap<Vec<Dim>, f64>);

impl Sum {
    fn add(&mut self, unit: usize, factors: &[Dim]) {
        let fixed = factors.iter().filter_map(Dim::as_const);
        let symbolic = factors.iter().filter(|dim| dim.as_const().is_none());
        *self.0.entry(symbolic.cloned().collect()).or_default() +=
            fixed.fold(unit as f64, |product, size| product * size as f64);
    }

    fn at(&self, symbols: &[i64]) -> f64 {
        let term = |(factors, &coefficient): (&Vec<Dim>, &f64)| {
            let sizes = factors.iter().map(|dim| dim.evaluate(symbols) as f64);
            coefficient * sizes.product::<f64>()
        };
        self.0.iter().map(term).sum()
    }
}
