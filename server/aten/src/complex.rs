//! Operators on complex tensors, from their lowerings for reals.
//!
//! A complex tensor is a tensor of floats with a last axis for its real and imaginary parts.

use pteron_graph::{BinaryOp, Builder, Condition, Error, Op, Operand, Result, UnaryOp, Value};
use pteron_tensor::DType;

use crate::Arg;
use crate::args::{Call, FromArg};
use crate::precision::{real, widen};
use crate::registry::Operator;

/// A complex tensor, as a lowering's parameter or result.
#[derive(Clone, Copy)]
pub(crate) struct Complex(pub(crate) Value);

impl Complex {
    pub(crate) fn new(g: &mut Builder, [re, im]: [Value; 2]) -> Result<Self> {
        let parts = g.broadcast_all(&[re, im])?;
        let last = g.rank(parts[0]);
        let parts = [g.unsqueeze(parts[0], last)?, g.unsqueeze(parts[1], last)?];
        g.concat(&parts, last).map(Self)
    }

    pub(crate) fn from_real(g: &mut Builder, re: Value) -> Result<Self> {
        let im = g.scalar(g.dtype(re), 0)?;
        Self::new(g, [re, im])
    }

    /// Parts that were just joined are given back, so a chain of operators joins only its last.
    pub(crate) fn parts(self, g: &mut Builder) -> Result<[Value; 2]> {
        let last = g.rank(self.0).saturating_sub(1);
        let need = "a complex number has two parts";
        g.require(Condition::eq(g.dim(self.0, last)?, 2), need)?;

        let node = &g.graph()[self.0];
        let [re, im] = match node.inputs[..] {
            [re, im] if node.op == (Op::Concat { axis: last }) => [re, im],
            _ => [
                g.slice(self.0, last, 0, 1, 1)?,
                g.slice(self.0, last, 1, 1, 1)?,
            ],
        };
        Ok([g.squeeze(re, &[last])?, g.squeeze(im, &[last])?])
    }
}

impl Arg {
    /// Makes a result the tensor that an `out` of `dtype` stores, which may be complex or not.
    ///
    /// A real `out` takes the real part, and one of `Bool` tells whether either part is not zero.
    pub fn convert(&mut self, g: &mut Builder, dtype: DType, complex: bool) -> Result<()> {
        *self = Self::Tensor(match (&*self, complex) {
            (&Self::Complex(pairs), true) => pairs,
            (&Self::Tensor(x), true) => Complex::from_real(g, x)?.0,
            (&Self::Complex(pairs), false) => match Complex(pairs).parts(g)? {
                [re, im] if dtype == DType::Bool => {
                    let (re, im) = (g.cast(re, dtype)?, g.cast(im, dtype)?);
                    g.binary(BinaryOp::Or, re, im)?
                }
                [re, _] => re,
            },
            _ => return Ok(()),
        });
        Ok(())
    }
}

/// How an operator treats complex arguments.
enum Rule {
    /// Its own lowering takes them.
    Native,
    /// It reads only their shapes.
    Shape,
    /// It is linear in the arguments at these positions, taken together.
    Linear(&'static [usize]),
    /// It is linear in each of its two arguments.
    Product,
    Quotient,
    Magnitude,
    /// It compares each part, and joins the answers.
    Comparison(BinaryOp),
}

fn rule(operator: &str) -> Option<Rule> {
    let name = operator.rsplit("::").next()?;
    Some(match name.split('.').next()? {
        "_conj_physical" | "_fft_c2r" | "view_as_real_copy" => Rule::Native,
        "full_like" | "sym_numel" | "sym_size" => Rule::Shape,

        "_clone_dim_order"
        | "_to_copy"
        | "_to_dim_order_copy"
        | "alias_copy"
        | "as_strided_copy"
        | "cat"
        | "clone"
        | "cumsum"
        | "detach_copy"
        | "diagonal_copy"
        | "embedding"
        | "et_view"
        | "expand_copy"
        | "flip"
        | "gather"
        | "index"
        | "index_select"
        | "lift_fresh_copy"
        | "masked_select"
        | "mean"
        | "narrow_copy"
        | "neg"
        | "permute_copy"
        | "pixel_shuffle"
        | "pixel_unshuffle"
        | "reflection_pad1d"
        | "reflection_pad2d"
        | "reflection_pad3d"
        | "repeat"
        | "replication_pad1d"
        | "replication_pad2d"
        | "replication_pad3d"
        | "roll"
        | "select_copy"
        | "slice_copy"
        | "split_copy"
        | "split_with_sizes_copy"
        | "squeeze_copy"
        | "stack"
        | "sum"
        | "t_copy"
        | "transpose_copy"
        | "tril"
        | "unbind_copy"
        | "unfold_copy"
        | "unsqueeze_copy"
        | "view_copy" => Rule::Linear(&[0]),
        "add" | "copy" | "copy_" | "fill" | "rsub" | "select_scatter" | "slice_scatter" | "sub" => {
            Rule::Linear(&[0, 1])
        }
        "constant_pad_nd" | "index_put" | "index_put_" | "masked_fill" | "masked_scatter" => {
            Rule::Linear(&[0, 2])
        }
        "scatter" | "scatter_add" => Rule::Linear(&[0, 3]),
        "where" => Rule::Linear(&[1, 2]),

        "bmm" | "mm" | "mul" => Rule::Product,
        "div" => Rule::Quotient,
        "abs" => Rule::Magnitude,
        "eq" => Rule::Comparison(BinaryOp::And),
        "ne" | "isinf" | "isnan" => Rule::Comparison(BinaryOp::Or),
        _ => return None,
    })
}

pub(crate) fn is_complex(arg: &Arg) -> bool {
    match arg {
        Arg::List(items) => items.iter().any(is_complex),
        _ => matches!(arg, Arg::Complex(_)),
    }
}

/// The real and the imaginary part of any argument that can stand for a complex one.
fn split(g: &mut Builder, arg: &Arg) -> Result<[Arg; 2]> {
    let imaginary = match arg {
        &Arg::Complex(pairs) => return Ok(Complex(pairs).parts(g)?.map(Arg::Tensor)),
        Arg::List(items) => {
            let parts = items.iter().map(|item| split(g, item).map(Into::into));
            let (re, im) = parts.collect::<Result<(Vec<_>, Vec<_>)>>()?;
            return Ok([Arg::List(re), Arg::List(im)]);
        }
        &Arg::Tensor(x) => Arg::Tensor(g.full(g.dtype(x), &g.shape(x), 0)?),
        _ => Arg::Double(0.0),
    };
    Ok([arg.clone(), imaginary])
}

/// Lowers a call that has a complex argument.
pub(crate) fn lower(
    operator: &Operator,
    g: &mut Builder,
    args: &[Arg],
    outs: &[DType],
) -> Result<Vec<Arg>> {
    let on_reals = |g: &mut Builder, args: &[Arg]| {
        let taken = 0;
        (operator.lowering)(g, &mut Call { args, outs, taken })
    };
    let on_parts = |g: &mut Builder, positions: &[usize]| {
        let [mut re, mut im] = [args.to_vec(), args.to_vec()];
        for &position in positions.iter().filter(|&&position| position < args.len()) {
            [re[position], im[position]] = split(g, &args[position])?;
        }
        let (re, im) = (on_reals(g, &re)?, on_reals(g, &im)?);
        let pairs = re.iter().zip(&im);
        let pairs = pairs.map(|(re, im)| Ok([Value::from_arg(g, re)?, Value::from_arg(g, im)?]));
        pairs.collect::<Result<Vec<_>>>()
    };

    let parts = match (rule(operator.name), args) {
        (Some(Rule::Native), _) => return on_reals(g, args),
        (Some(Rule::Shape), [x, rest @ ..]) => {
            let [re, _] = split(g, x)?;
            return on_reals(g, &[&[re], rest].concat());
        }
        (Some(Rule::Linear(positions)), _) => on_parts(g, positions)?,
        (Some(Rule::Product), [_, b]) if !is_complex(b) => on_parts(g, &[0])?,
        (Some(Rule::Product), [a, _]) if !is_complex(a) => on_parts(g, &[1])?,
        (Some(Rule::Product), [a, b]) => {
            let ([a, b], [c, d]) = (split(g, a)?, split(g, b)?);
            let mut times = |x: &Arg, y: &Arg| {
                let results = on_reals(g, &[x.clone(), y.clone()])?;
                Value::from_arg(g, &results[0])
            };
            let (ac, bd, ad, bc) = (
                times(&a, &c)?,
                times(&b, &d)?,
                times(&a, &d)?,
                times(&b, &c)?,
            );
            vec![[g.sub(ac, bd)?, g.add(ad, bc)?]]
        }
        (Some(Rule::Quotient), [_, b] | [_, b, Arg::None]) if !is_complex(b) => on_parts(g, &[0])?,
        (Some(Rule::Quotient), [a, Arg::Complex(b)] | [a, Arg::Complex(b), Arg::None]) => {
            vec![quotient(g, a, Complex(*b))?]
        }
        (Some(Rule::Magnitude), &[Arg::Complex(z)]) => {
            return Ok(vec![Arg::Tensor(magnitude(g, Complex(z))?)]);
        }
        (Some(Rule::Comparison(join)), _) => {
            let answers = on_parts(g, &[0, 1])?.into_iter();
            let joined = answers.map(|[re, im]| g.binary(join, re, im).map(Arg::Tensor));
            return joined.collect();
        }
        _ => {
            return Err(Error::unsupported(
                "it does not take complex tensors; use `torch.view_as_real` first",
            ));
        }
    };
    let joined = parts.into_iter().map(|parts| Complex::new(g, parts));
    joined.map(|z| Ok(Arg::Complex(z?.0))).collect()
}

/// The parts, widened, and the greater and the lesser of their magnitudes.
fn measured(g: &mut Builder, z: Complex) -> Result<[Value; 4]> {
    let [re, im] = z.parts(g)?;
    let (re, im) = (widen(g, re)?, widen(g, im)?);
    let (a, b) = (g.unary(UnaryOp::Abs, re)?, g.unary(UnaryOp::Abs, im)?);
    Ok([re, im, g.max(a, b)?, g.min(a, b)?])
}

/// `greater * sqrt(1 + (lesser / greater)²)`, whose square need not fit in the type
fn magnitude(g: &mut Builder, z: Complex) -> Result<Value> {
    let [_, _, greater, lesser] = measured(g, z)?;
    let ratio = g.div(lesser, greater)?;
    let square = g.mul(ratio, ratio)?;
    let sum = g.add(square, 1.0)?;
    let root = g.unary(UnaryOp::Sqrt, sum)?;
    let length = g.mul(greater, root)?;
    let defined = g.eq(ratio, ratio)?;
    let length = g.select(defined, length, greater)?;
    g.cast(length, real(g.dtype(z.0)))
}

/// `x * conj(z) / |z|²`, with `z` scaled down first so that its square fits in the type
fn quotient(g: &mut Builder, x: &Arg, z: Complex) -> Result<[Value; 2]> {
    let [a, b] = split(g, x)?;
    let (a, b) = (Operand::from_arg(g, &a)?, Operand::from_arg(g, &b)?);
    let [c, d, scale, _] = measured(g, z)?;

    // Dividing by zero divides each part by it.
    let is_zero = g.eq(scale, 0.0)?;
    let (c, d) = (g.div(c, scale)?, g.div(d, scale)?);
    let (c, d) = (g.select(is_zero, 1.0, c)?, g.select(is_zero, 0.0, d)?);

    let (cc, dd) = (g.mul(c, c)?, g.mul(d, d)?);
    let norm = g.add(cc, dd)?;
    let norm = g.mul(norm, scale)?;
    let (ac, bd) = (g.mul(a.clone(), c)?, g.mul(b.clone(), d)?);
    let (bc, ad) = (g.mul(b, c)?, g.mul(a, d)?);
    let (re, im) = (g.add(ac, bd)?, g.sub(bc, ad)?);
    Ok([g.div(re, norm)?, g.div(im, norm)?])
}
