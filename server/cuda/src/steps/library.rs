//! Puts products, convolutions and attention into the libraries' terms, where those can express them.

use std::array;

use pteron_compiler::Step;
use pteron_graph::{
    Activation, Attention, BinaryOp, Epilogue, Formula, Result, Term, UnaryOp, Window,
};
use pteron_runtime::Precision;
use pteron_tensor::DType;

use super::Kit;
use super::map::Map;
use crate::libraries::{self, Arithmetic, Convolution, Matrix, Product};
use crate::offload::Job;
use crate::params::Address;
use crate::work::Work;

/// What cuDNN needs of every operand, and cuBLASLt of a bias.
const ALIGNMENT: usize = 16;

/// A product's sizes, and each operand's strides: by batch, row and column.
pub(super) struct Matrices {
    pub(super) sizes: [usize; 4],
    pub(super) left: [usize; 3],
    pub(super) right: [usize; 3],
}

/// How the libraries would compute a step.
pub(super) struct Terms {
    arithmetic: Arithmetic,
    epilogue: Epilogue,
    /// Applies the activation, if the library is not to.
    activation: Option<Map>,
}

impl Terms {
    /// `None` unless all operands have one type that the libraries know. `fuses` says whether the
    /// library has the step's activation.
    fn new(step: &Step, fuses: fn(Activation) -> bool, kit: &mut Kit) -> Option<Self> {
        let dtype = step.output.dtype;
        let arithmetic = match (dtype, kit.precision) {
            _ if step.inputs.iter().any(|input| input.dtype != dtype) => return None,
            (DType::F32, Precision::F32) => Arithmetic::F32,
            (DType::F32, _) => Arithmetic::Tf32,
            (DType::F16, _) => Arithmetic::F16,
            (DType::BF16, _) => Arithmetic::Bf16,
            _ => return None,
        };

        // The libraries' activations may be approximate and may lose a NaN, which strict f32 rules out.
        let mut epilogue = step.op.epilogue().unwrap_or_default();
        let own =
            (epilogue.activation).take_if(|&mut it| arithmetic == Arithmetic::F32 || !fuses(it));
        Some(Self {
            activation: own.map(|activation| Map::in_place(&formula(activation, dtype), step, kit)),
            arithmetic,
            epilogue,
        })
    }

    /// An outer product is left to our kernel, which never rounds its operands.
    pub(super) fn of_product(step: &Step, kit: &mut Kit) -> Option<Self> {
        (step.inputs[0].layout.shape.last()).filter(|depth| !depth.is_one())?;
        Self::new(
            step,
            |activation| product_activation(activation).is_some(),
            kit,
        )
    }

    /// For a convolution or attention.
    pub(super) fn of_cudnn(step: &Step, kit: &mut Kit) -> Option<Self> {
        let fuses =
            |activation| matches!(activation, Activation::Clamp(least, _) if least.to_f64() == 0.0);
        Self::new(step, fuses, kit)
    }

    pub(super) fn offer_product(&self, work: &mut Work<'_>, matrices: Matrices) -> Result<()> {
        let ([batch, m, n, k], operands) = (matrices.sizes, self.operands(work));
        let [x, w, bias, residual, y] = operands;
        let dense = |address: Address| Matrix {
            leading: n,
            batch_stride: m * n,
            alignment: address.alignment(),
        };
        let stored = matrix(x, [m, k], matrices.left).zip(matrix(w, [k, n], matrices.right));
        let Some(((a, a_transposed), (b, b_transposed))) =
            stored.filter(|_| bias.alignment() >= ALIGNMENT)
        else {
            return Ok(());
        };

        let activation = self.epilogue.activation.and_then(product_activation);
        let product = Product {
            arithmetic: self.arithmetic,
            batch,
            m,
            n,
            k,
            a,
            a_transposed,
            b,
            b_transposed,
            out: dense(y),
            alpha: 1f32.into(),
            bias: self.epilogue.bias,
            residual: self.epilogue.residual.then(|| dense(residual)),
            activation: activation.unwrap_or(libraries::Activation::None),
        };
        self.offer(work, Job::Product(product), operands)
    }

    pub(super) fn offer_convolution(
        &self,
        work: &mut Work<'_>,
        window: &Window,
        groups: usize,
    ) -> Result<()> {
        let (image, result, operands) = (
            &work.layout(0).shape,
            &work.result().shape,
            self.operands(work),
        );
        if window.ceil_mode || !are_aligned(&operands) {
            return Ok(());
        }
        let convolution = Convolution {
            arithmetic: self.arithmetic,
            batch: image[0],
            channels: image[3],
            filters: result[3],
            groups,
            input: [image[1], image[2]],
            kernel: window.kernel,
            stride: window.stride,
            dilation: window.dilation,
            padding: array::from_fn(|axis| [window.pad_before[axis], window.pad_after[axis]]),
            bias: self.epilogue.bias,
            residual: self.epilogue.residual,
            clamp: match self.epilogue.activation {
                Some(Activation::Clamp(least, most)) => {
                    Some([least, most].map(|x| (x.to_f64() as f32).into()))
                }
                _ => None,
            },
        };
        self.offer(work, Job::Convolution(convolution), operands)
    }

    /// cuDNN fuses attention only in half precision. It only adds a mask, and leaves undefined what a
    /// query gives whose keys are all hidden.
    pub(super) fn offer_attention(&self, work: &mut Work<'_>, attention: &Attention) -> Result<()> {
        let mask = work.step.inputs.get(3).map(|mask| &mask.layout.strides);
        let mut operands =
            array::from_fn(|input| work.inputs.get(input).copied().unwrap_or_default());
        operands[4] = work.output;
        let is_half = matches!(self.arithmetic, Arithmetic::F16 | Arithmetic::Bf16);
        let is_plain = mask.is_none() || !(attention.mask_replaces || attention.zero_masked_rows);
        if !is_half || !is_plain || !are_aligned(&operands) {
            return Ok(());
        }

        let (keys, result) = (&work.layout(1).shape, work.result());
        let [q, k, v, out] = [work.layout(0), work.layout(1), work.layout(2), result]
            .map(|layout| [0, 2, 1].map(|axis| layout.strides[axis]));
        let job = libraries::Attention {
            arithmetic: self.arithmetic,
            batch: keys[0],
            heads: result.shape[2],
            kv_heads: keys[2],
            queries: result.shape[1],
            keys: keys[1],
            head_size: keys[3],
            value_size: result.shape[3],
            q,
            k,
            v,
            out,
            scale: (attention.scale.to_f64() as f32).into(),
            causal: attention.causal,
            mask: mask.map(|strides| array::from_fn(|axis| strides[axis])),
        };
        self.offer(work, Job::Attention(job), operands)
    }

    fn operands(&self, work: &Work<'_>) -> [Address; 5] {
        let [_, bias, residual] = self
            .epilogue
            .operands(&work.inputs)
            .map(|x| x.copied().unwrap_or_default());
        [work.inputs[0], work.inputs[1], bias, residual, work.output]
    }

    fn offer(&self, work: &mut Work<'_>, job: Job, operands: [Address; 5]) -> Result<()> {
        let activate = |work: &mut Work<'_>| {
            self.activation
                .iter()
                .try_for_each(|map| map.apply_to_output(work))
        };
        work.offer(job, operands, activate)
    }
}

fn are_aligned(operands: &[Address]) -> bool {
    operands
        .iter()
        .all(|operand| operand.alignment() >= ALIGNMENT)
}

/// How a matrix is stored and whether that is transposed, if it has lines that are dense and apart.
fn matrix(
    address: Address,
    [rows, columns]: [usize; 2],
    [batch_stride, row, column]: [usize; 3],
) -> Option<(Matrix, bool)> {
    let leading = |[lines, width]: [usize; 2], [pitch, step]: [usize; 2]| {
        let pitch = if lines == 1 { width } else { pitch };
        ((step == 1 || width == 1) && pitch >= width).then_some(pitch)
    };
    let plain = leading([rows, columns], [row, column]).map(|leading| (leading, false));
    let (leading, transposed) =
        plain.or_else(|| Some((leading([columns, rows], [column, row])?, true)))?;
    let alignment = address.alignment();
    Some((
        Matrix {
            leading,
            batch_stride,
            alignment,
        },
        transposed,
    ))
}

fn product_activation(activation: Activation) -> Option<libraries::Activation> {
    match activation {
        Activation::Unary(UnaryOp::GeluTanh) => Some(libraries::Activation::GeluTanh),
        Activation::Clamp(least, most)
            if (least.to_f64(), most.to_f64()) == (0.0, f64::INFINITY) =>
        {
            Some(libraries::Activation::Relu)
        }
        _ => None,
    }
}

fn formula(activation: Activation, dtype: DType) -> Formula {
    let terms = match activation {
        Activation::Unary(op) => vec![Term::Input(0), Term::Unary(op, 0)],
        Activation::Clamp(least, most) => vec![
            Term::Input(0),
            Term::Const(least),
            Term::Const(most),
            Term::Binary(BinaryOp::Max, 0, 1),
            Term::Binary(BinaryOp::Min, 3, 2),
        ],
    };
    let terms = terms.into_iter().map(|term| (term, dtype)).collect();
    Formula { terms }
}
