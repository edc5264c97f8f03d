//! Moves a residual add, an activation and a quantization into the contraction that they follow, where they are
//! applied while the result is still in registers.

use pteron_graph::{
    Activation, BinaryOp, Epilogue, Graph, Node, Op, Quantizer, Result, Term, UnaryOp, Value,
};
use pteron_tensor::{DType, Scalar};

use crate::rewrite::{Rewriter, rewrite};

pub(super) fn run(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |g, x| {
        let fused = residual(g, x)
            .or_else(|| clamp(g, x))
            .or_else(|| activation(g, x))
            .or_else(|| quantize(g, x));
        fused.map(|contraction| contraction.build(g)).transpose()
    })
}

/// A matrix product or convolution, taken apart so that its epilogue can grow.
pub(super) struct Contraction {
    node: Node,
    pub(super) scale: Option<Value>,
    pub(super) bias: Option<Value>,
    residual: Option<Value>,
    activation: Option<Activation>,
    quantizer: Option<Quantizer>,
}

impl Contraction {
    /// `x`, if it is an `F32` contraction that nothing else reads.
    pub(super) fn open(g: &Rewriter, x: Value) -> Option<Self> {
        let node = &g[x];
        let epilogue = node.op.epilogue()?;
        let [scale, bias, residual] = epilogue.operands(&node.inputs).map(Option::<&_>::copied);
        (g.has_one_use(x) && node.ty.dtype == DType::F32).then(|| Self {
            node: node.clone(),
            scale,
            bias,
            residual,
            activation: epilogue.activation,
            quantizer: None,
        })
    }

    /// Whether the epilogue ends with its scale and bias.
    pub(super) fn is_affine(&self) -> bool {
        self.residual.is_none() && self.activation.is_none()
    }

    pub(super) fn build(self, g: &mut Rewriter) -> Result<Value> {
        let mut node = self.node;
        if let Some(epilogue) = node.op.epilogue_mut() {
            node.inputs
                .truncate(node.inputs.len() - epilogue.operand_count());
            *epilogue = Epilogue {
                scale: self.scale.is_some(),
                bias: self.bias.is_some(),
                residual: self.residual.is_some(),
                activation: self.activation,
                quantizer: self.quantizer,
            };
        }
        node.inputs
            .extend([self.scale, self.bias, self.residual].into_iter().flatten());
        g.set_origin(node.origin);
        g.push(node.op, node.inputs, node.ty)
    }
}

fn residual(g: &Rewriter, x: Value) -> Option<Contraction> {
    let fused = g
        .either_way(x, BinaryOp::Add)
        .filter_map(|(source, other)| {
            let mut contraction = Contraction::open(g, source)?;
            let free = contraction.is_affine();
            contraction.residual = Some(other);
            (free && g[other].op != Op::Broadcast).then_some((source, contraction))
        });
    fused
        .max_by_key(|(source, _)| *source)
        .map(|(_, contraction)| contraction)
}

fn clamp(g: &Rewriter, x: Value) -> Option<Contraction> {
    let (op, (source, limit)) = [BinaryOp::Max, BinaryOp::Min]
        .into_iter()
        .find_map(|op| Some((op, g.with_number(x, op)?)))
        .filter(|(_, (_, limit))| !limit.is_nan())?;

    let mut contraction = Contraction::open(g, source)?;
    let bounds = match contraction.activation {
        None => [f64::NEG_INFINITY, f64::INFINITY],
        Some(Activation::Clamp(least, greatest)) => [least.to_f64(), greatest.to_f64()],
        Some(Activation::Unary(_)) => return None,
    };
    let limited = |bound: f64| {
        if op == BinaryOp::Max {
            bound.max(limit)
        } else {
            bound.min(limit)
        }
    };
    let [least, greatest] = bounds.map(limited).map(Scalar::Float);
    contraction.activation = Some(Activation::Clamp(least, greatest));
    Some(contraction)
}

fn activation(g: &Rewriter, x: Value) -> Option<Contraction> {
    use UnaryOp::*;

    let Term::Unary(op @ (Gelu | GeluTanh | Silu | HardSwish | Sigmoid | Tanh), _) =
        g.as_term(x)?
    else {
        return None;
    };
    let mut contraction = Contraction::open(g, g[x].inputs[0])?;
    let earlier = contraction.activation.replace(Activation::Unary(op));
    earlier.is_none().then_some(contraction)
}

fn quantize(g: &Rewriter, x: Value) -> Option<Contraction> {
    let Term::Quantize(quantizer, _) = g.as_term(x)? else {
        return None;
    };
    let mut contraction = Contraction::open(g, g[x].inputs[0])?;
    contraction.quantizer = Some(quantizer);
    contraction.node.ty.dtype = DType::I8;

    let integer = matches!(contraction.node.op, Op::QMatMul { .. } | Op::QConv { .. });
    (integer && g.dtype(x) == DType::I8 && quantizer.fits_int8()).then_some(contraction)
}
