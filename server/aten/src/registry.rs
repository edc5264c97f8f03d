//! Operators by name.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use pteron_graph::{Builder, Error, Result};
use pteron_tensor::DType;

use crate::args::{Arg, Call, Parameter, Results};
use crate::complex;
use crate::families::FAMILIES;

pub struct Operator {
    /// As a .pte spells it, such as `aten::add.out`.
    pub(crate) name: &'static str,
    pub(crate) lowering: fn(&mut Builder, &mut Call<'_>) -> Result<Vec<Arg>>,
}

static REGISTRY: LazyLock<BTreeMap<&str, &Operator>> = LazyLock::new(|| {
    let operators = FAMILIES.iter().copied().flatten();
    operators.map(|op| (op.name, op)).collect()
});

pub fn find(name: &str) -> Option<&'static Operator> {
    REGISTRY.get(name).copied()
}

/// The names of all operators, sorted.
pub fn operators() -> impl Iterator<Item = &'static str> {
    REGISTRY.keys().copied()
}

impl Operator {
    /// Adds the operator to a graph, and returns its results in the types that PyTorch gives them.
    ///
    /// `args` has every argument of the schema but the `out` tensors, whose types are `outs`. Those
    /// matter only where nothing else tells a result's type or count, as for `full` or `split`.
    pub fn lower(&self, g: &mut Builder, args: &[Arg], outs: &[DType]) -> Result<Vec<Arg>> {
        if args.iter().any(complex::is_complex) {
            return complex::lower(self, g, args, outs);
        }
        let taken = 0;
        (self.lowering)(g, &mut Call { args, outs, taken })
    }
}

/// A function of a builder and of any [`Parameter`]s.
pub(crate) trait Lowering<Parameters> {
    fn apply(self, g: &mut Builder, call: &mut Call<'_>) -> Result<Vec<Arg>>;
}

macro_rules! lowerings {
    () => {};
    ($First:ident $first:ident $(, $P:ident $p:ident)*) => {
        impl<Function, R, $First, $($P),*> Lowering<($First, $($P),*)> for Function
        where
            Function: Fn(&mut Builder, $First, $($P),*) -> Result<R>,
            R: Results,
            $First: Parameter,
            $($P: Parameter,)*
        {
            fn apply(self, g: &mut Builder, call: &mut Call<'_>) -> Result<Vec<Arg>> {
                let $first = $First::take(g, call)?;
                $(let $p = $P::take(g, call)?;)*
                if call.taken != call.args.len() {
                    let (given, taken) = (call.args.len(), call.taken);
                    return Err(Error::invalid(format!("got {given} arguments, but takes {taken}")));
                }
                self(g, $first, $($p),*).map(R::into_args)
            }
        }
        lowerings!($($P $p),*);
    };
}

lowerings!(A a, B b, C c, D d, E e, F f, H h, I i, J j, K k);

/// Declares a family's `OPERATORS`: each name, or several, with the function that lowers it.
macro_rules! family {
    ($($($name:literal)|+ => $lowering:expr,)*) => {
        pub(crate) const OPERATORS: &[$crate::Operator] = &[$($(
            $crate::Operator {
                name: $name,
                lowering: |g, call| $crate::registry::Lowering::apply($lowering, g, call),
            },
        )+)*];
    };
}

pub(crate) use family;
