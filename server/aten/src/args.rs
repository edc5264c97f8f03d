//! An operator's arguments, and their conversion to the parameters of its lowering.

use pteron_graph::{Builder, Dim, Error, Operand, Result, Value};
use pteron_tensor::{DType, Scalar};

use crate::complex::Complex;

/// An argument or a result of an operator.
#[derive(Clone, Debug, PartialEq)]
pub enum Arg {
    None,
    Bool(bool),
    Int(Dim),
    Double(f64),
    String(String),
    Tensor(Value),
    /// A complex tensor, as floats with a last axis for the real and the imaginary part.
    Complex(Value),
    List(Vec<Arg>),
}

impl Arg {
    /// The argument as an operand of arithmetic, if it is a tensor or a number.
    pub fn operand(&self) -> Option<Operand> {
        Some(match self {
            &Self::Tensor(x) => x.into(),
            &Self::Bool(x) => x.into(),
            &Self::Double(x) => x.into(),
            Self::Int(x) => x.as_const().map_or_else(|| x.into(), Operand::from),
            _ => return None,
        })
    }

    fn kind(&self) -> &'static str {
        match self {
            Self::None => "None",
            Self::Bool(_) => "a bool",
            Self::Int(_) => "an int",
            Self::Double(_) => "a float",
            Self::String(_) => "a string",
            Self::Tensor(_) => "a tensor",
            Self::Complex(_) => "a complex tensor",
            Self::List(_) => "a list",
        }
    }
}

/// The type with PyTorch's number `code`, or else the name of the feature that it would need.
///
/// For a complex type, it is the type of each part.
pub fn scalar_type(code: i64) -> Result<DType, &'static str> {
    Ok(match code {
        0 => DType::U8,
        1 => DType::I8,
        2 => DType::I16,
        3 => DType::I32,
        4 => DType::I64,
        5 | 8 => DType::F16,
        6 | 9 => DType::F32,
        7 | 10 => DType::F64,
        11 => DType::Bool,
        15 => DType::BF16,
        27 => DType::U16,
        28 => DType::U32,
        29 => DType::U64,
        12..=14 | 16 | 17 => return Err("tensors of PyTorch's qint types"),
        23..=26 => return Err("float8 tensors"),
        _ => return Err("tensors of an unknown element type"),
    })
}

pub fn is_complex_type(code: i64) -> bool {
    (8..=10).contains(&code)
}

/// A call whose arguments are being handed out, in order.
pub(crate) struct Call<'a> {
    pub(crate) args: &'a [Arg],
    pub(crate) outs: &'a [DType],
    pub(crate) taken: usize,
}

/// A parameter of a lowering.
pub(crate) trait Parameter: Sized {
    fn take(g: &mut Builder, call: &mut Call<'_>) -> Result<Self>;
}

/// The type of the first `out` tensor. It takes no argument.
pub(crate) struct Out(pub(crate) DType);

/// How many `out` tensors there are. It takes no argument.
pub(crate) struct OutCount(pub(crate) usize);

/// An argument that does not affect the result, such as a memory format.
pub(crate) struct Ignored;

impl Parameter for Out {
    fn take(_: &mut Builder, call: &mut Call<'_>) -> Result<Self> {
        let dtype = call.outs.first().copied().map(Self);
        dtype.ok_or_else(|| Error::invalid("the result's type must be given"))
    }
}

impl Parameter for OutCount {
    fn take(_: &mut Builder, call: &mut Call<'_>) -> Result<Self> {
        Ok(Self(call.outs.len()))
    }
}

/// Neighbouring parameters that belong together.
impl<A: Parameter, B: Parameter> Parameter for (A, B) {
    fn take(g: &mut Builder, call: &mut Call<'_>) -> Result<Self> {
        Ok((A::take(g, call)?, B::take(g, call)?))
    }
}

impl<const N: usize> Parameter for [Ignored; N] {
    fn take(g: &mut Builder, call: &mut Call<'_>) -> Result<Self> {
        (0..N).try_for_each(|_| Ignored::take(g, call).map(drop))?;
        Ok([const { Ignored }; N])
    }
}

impl<T: FromArg> Parameter for T {
    fn take(g: &mut Builder, call: &mut Call<'_>) -> Result<Self> {
        let position = call.taken;
        call.taken += 1;
        let Some(arg) = call.args.get(position) else {
            return Err(Error::invalid(format!("argument {position} is missing")));
        };
        T::from_arg(g, arg).map_err(|error| error.at(format_args!("argument {position}")))
    }
}

/// A parameter that takes one argument.
///
/// An int that depends on shapes stays symbolic as a [`Dim`] or an [`Operand`]. Any other type pins
/// it, and so costs a graph for each value.
pub(crate) trait FromArg: Sized {
    fn from_arg(g: &mut Builder, arg: &Arg) -> Result<Self>;
}

fn expected(what: &str, arg: &Arg) -> Error {
    Error::invalid(format!("expected {what}, but got {}", arg.kind()))
}

macro_rules! from_arg {
    ($($ty:ty, $what:literal: |$g:pat_param| $($pattern:pat => $value:expr),+;)*) => {$(
        impl FromArg for $ty {
            fn from_arg($g: &mut Builder, arg: &Arg) -> Result<Self> {
                match arg {
                    $($pattern => Ok($value),)+
                    _ => Err(expected($what, arg)),
                }
            }
        }
    )*};
}

from_arg! {
    Value, "a tensor": |_| Arg::Tensor(x) => *x;
    Complex, "a complex tensor": |_| Arg::Complex(x) => Complex(*x);
    Dim, "an int": |_| Arg::Int(x) => x.clone();
    i64, "an int": |g| Arg::Int(x) => g.pin(x);
    bool, "a bool": |_| Arg::Bool(x) => *x;
    String, "a string": |_| Arg::String(x) => x.clone();
    Scalar, "a number": |g|
        Arg::Bool(x) => (*x).into(), Arg::Int(x) => g.pin(x).into(), Arg::Double(x) => (*x).into();
}

impl FromArg for f64 {
    fn from_arg(g: &mut Builder, arg: &Arg) -> Result<Self> {
        Scalar::from_arg(g, arg).map(Scalar::to_f64)
    }
}

impl FromArg for usize {
    fn from_arg(g: &mut Builder, arg: &Arg) -> Result<Self> {
        let int = i64::from_arg(g, arg)?;
        (int.try_into()).map_err(|_| Error::invalid(format!("{int} must not be negative")))
    }
}

impl FromArg for i32 {
    fn from_arg(g: &mut Builder, arg: &Arg) -> Result<Self> {
        let int = i64::from_arg(g, arg)?;
        (int.try_into()).map_err(|_| Error::invalid(format!("{int} does not fit in 32 bits")))
    }
}

impl FromArg for DType {
    fn from_arg(g: &mut Builder, arg: &Arg) -> Result<Self> {
        scalar_type(i64::from_arg(g, arg)?)
            .map_err(|feature| Error::unsupported(format!("{feature} are not supported")))
    }
}

impl FromArg for Operand {
    fn from_arg(_: &mut Builder, arg: &Arg) -> Result<Self> {
        (arg.operand()).ok_or_else(|| expected("a tensor or a number", arg))
    }
}

impl FromArg for Arg {
    fn from_arg(_: &mut Builder, arg: &Arg) -> Result<Self> {
        Ok(arg.clone())
    }
}

impl FromArg for Ignored {
    fn from_arg(_: &mut Builder, _: &Arg) -> Result<Self> {
        Ok(Self)
    }
}

impl<T: FromArg> FromArg for Option<T> {
    fn from_arg(g: &mut Builder, arg: &Arg) -> Result<Self> {
        match arg {
            Arg::None => Ok(None),
            _ => T::from_arg(g, arg).map(Some),
        }
    }
}

impl<T: FromArg> FromArg for Vec<T> {
    fn from_arg(g: &mut Builder, arg: &Arg) -> Result<Self> {
        match arg {
            Arg::List(items) => items.iter().map(|item| T::from_arg(g, item)).collect(),
            // A schema's `int[1]` or `int[2]` also takes a bare int.
            Arg::Int(_) => Ok(vec![T::from_arg(g, arg)?]),
            _ => Err(expected("a list", arg)),
        }
    }
}

/// What a lowering returns.
pub(crate) trait Results {
    fn into_args(self) -> Vec<Arg>;
}

impl Results for Arg {
    fn into_args(self) -> Vec<Arg> {
        vec![self]
    }
}

impl Results for Value {
    fn into_args(self) -> Vec<Arg> {
        vec![Arg::Tensor(self)]
    }
}

impl Results for Complex {
    fn into_args(self) -> Vec<Arg> {
        vec![Arg::Complex(self.0)]
    }
}

impl Results for Vec<Value> {
    fn into_args(self) -> Vec<Arg> {
        self.into_iter().map(Arg::Tensor).collect()
    }
}

impl<const N: usize> Results for [Value; N] {
    fn into_args(self) -> Vec<Arg> {
        self.to_vec().into_args()
    }
}
