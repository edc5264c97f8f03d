//! Integer expressions over the sizes of a method's inputs.

use std::collections::BTreeMap;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;
use std::{fmt, iter};

/// An integer that is known only in a call: the size of an input, or a value read from a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol(pub(crate) usize);

/// A polynomial over symbols, floored quotients, minima and maxima.
///
/// It is kept in a normal form, so `==` proves equality. `!=` proves nothing: ask
/// [`Builder::holds`](crate::Builder::holds). Arithmetic saturates.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Dim(Polynomial);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Polynomial {
    /// Sorted, never empty, and without zero coefficients.
    terms: Option<Arc<[(Monomial, i64)]>>,
    constant: i64,
}

/// Sorted factors.
type Monomial = Vec<Atom>;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Atom {
    Symbol(Symbol),
    Div(Polynomial, Polynomial),
    Min(Polynomial, Polynomial),
    Max(Polynomial, Polynomial),
}

pub(crate) const MAX_PRODUCT_TERMS: usize = 1024;

/// The least and the greatest value.
pub(crate) type Interval = (i64, i64);

impl Dim {
    pub const ZERO: Self = Self::new(0);
    pub const ONE: Self = Self::new(1);

    pub const fn new(constant: i64) -> Self {
        Self(Polynomial {
            terms: None,
            constant,
        })
    }

    /// The value, if it depends on no symbol.
    pub fn as_const(&self) -> Option<i64> {
        self.0.terms.is_none().then_some(self.0.constant)
    }

    /// Whether this is the constant 1.
    pub fn is_one(&self) -> bool {
        self.as_const() == Some(1)
    }

    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Self>) -> Self {
        dims.into_iter().fold(Self::ONE, |total, dim| total * dim)
    }

    /// Python's `//`. The caller must have required a divisor other than zero.
    pub fn floor_div(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        if let (Some(a), Some(b)) = (self.as_const(), divisor.as_const()) {
            return Self::new(floor_div(a, b));
        }
        if *self == divisor {
            return Self::ONE;
        }

        let mut whole = Self::ZERO;
        if let [(factors, scale)] = divisor.0.all_terms().collect::<Vec<_>>()[..] {
            whole = Self::sum_of(self.0.all_terms().filter_map(|(monomial, coefficient)| {
                let divisible = coefficient.checked_rem(scale) == Some(0);
                let rest = without(monomial, factors).filter(|_| divisible)?;
                Some((rest, coefficient / scale))
            }));
        }

        let rest = self - &whole * &divisor;
        match (rest.as_const(), divisor.as_const()) {
            (Some(0), _) => whole,
            (Some(a), Some(b)) => whole + floor_div(a, b),
            _ => whole + Self::atom(Atom::Div(rest.0, divisor.0)),
        }
    }

    /// Rounds the quotient up. The divisor must be positive.
    pub fn ceil_div(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + &divisor - 1).floor_div(divisor)
    }

    /// Python's `%`. The caller must have required a divisor other than zero.
    pub fn modulo(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        self - self.floor_div(&divisor) * &divisor
    }

    pub fn min(&self, other: impl Into<Self>) -> Self {
        let other = other.into();
        match (self - &other).as_const() {
            Some(..=0) => self.clone(),
            Some(_) => other,
            None => Self::atom(Atom::Min(self.0.clone(), other.0)),
        }
    }

    pub fn max(&self, other: impl Into<Self>) -> Self {
        let other = other.into();
        match (self - &other).as_const() {
            Some(0..) => self.clone(),
            Some(_) => other,
            None => Self::atom(Atom::Max(self.0.clone(), other.0)),
        }
    }

    /// The value, given each symbol's.
    pub fn evaluate(&self, symbols: &[i64]) -> i64 {
        self.0.evaluate(symbols)
    }

    /// The symbols that it depends on, with repeats.
    pub fn symbols(&self) -> Vec<Symbol> {
        let mut symbols = Vec::new();
        self.0.collect_symbols(&mut symbols);
        symbols
    }

    /// How many atoms the expression has. A program can make this grow without bound.
    pub fn complexity(&self) -> usize {
        self.0.complexity()
    }

    /// Whether multiplying these out stays small. Sums multiply to exponentially many terms.
    pub(crate) fn is_small_product(dims: &[Self]) -> bool {
        let counts = dims.iter().map(|dim| dim.0.all_terms().count().max(1));
        counts.fold(1, usize::saturating_mul) <= MAX_PRODUCT_TERMS
    }

    pub(crate) fn interval(&self, ranges: &[Interval]) -> Interval {
        self.0.interval(ranges)
    }

    pub(crate) fn substitute(&self, value: &dyn Fn(Symbol) -> Option<Self>) -> Self {
        self.0.substitute(value)
    }

    /// Each symbol that is a term of its own, with its coefficient, last symbol first.
    pub(crate) fn linear_terms(&self) -> impl Iterator<Item = (Symbol, i64)> {
        let terms = self.0.terms().iter().rev();
        terms.filter_map(|(monomial, coefficient)| match monomial[..] {
            [Atom::Symbol(symbol)] => Some((symbol, *coefficient)),
            _ => None,
        })
    }

    fn atom(atom: Atom) -> Self {
        Self::sum_of([(vec![atom], 1)])
    }

    fn sum_of(terms: impl IntoIterator<Item = (Monomial, i64)>) -> Self {
        let mut sums = BTreeMap::<Monomial, i64>::new();
        for (monomial, coefficient) in terms {
            let sum = sums.entry(monomial).or_default();
            *sum = sum.saturating_add(coefficient);
        }
        let constant = sums.remove(&Vec::new()).unwrap_or(0);
        sums.retain(|_, coefficient| *coefficient != 0);
        let terms = (!sums.is_empty()).then(|| sums.into_iter().collect());
        Self(Polynomial { terms, constant })
    }
}

impl Polynomial {
    fn terms(&self) -> &[(Monomial, i64)] {
        self.terms.as_deref().unwrap_or_default()
    }

    /// The terms, then the constant unless it is zero.
    fn all_terms(&self) -> impl Iterator<Item = (&[Atom], i64)> {
        let terms = self.terms().iter().map(|(m, c)| (m.as_slice(), *c));
        terms.chain((self.constant != 0).then_some((&[][..], self.constant)))
    }

    fn evaluate(&self, symbols: &[i64]) -> i64 {
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => symbols[symbol.0],
            Atom::Div(a, b) => floor_div(a.evaluate(symbols), b.evaluate(symbols)),
            Atom::Min(a, b) => a.evaluate(symbols).min(b.evaluate(symbols)),
            Atom::Max(a, b) => a.evaluate(symbols).max(b.evaluate(symbols)),
        };
        self.terms()
            .iter()
            .map(|(factors, c)| factors.iter().map(atom).fold(*c, i64::saturating_mul))
            .fold(self.constant, i64::saturating_add)
    }

    fn collect_symbols(&self, into: &mut Vec<Symbol>) {
        for atom in self.terms().iter().flat_map(|(factors, _)| factors) {
            match atom {
                Atom::Symbol(symbol) => into.push(*symbol),
                Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                    a.collect_symbols(into);
                    b.collect_symbols(into);
                }
            }
        }
    }

    fn complexity(&self) -> usize {
        let atoms = self.terms().iter().flat_map(|(factors, _)| factors);
        let weight = |atom: &Atom| match atom {
            Atom::Symbol(_) => 1,
            Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                1 + a.complexity() + b.complexity()
            }
        };
        atoms.map(weight).sum()
    }

    fn interval(&self, ranges: &[Interval]) -> Interval {
        fn corners(a: Interval, b: Interval, f: fn(i64, i64) -> i64) -> Interval {
            [f(a.0, b.0), f(a.0, b.1), f(a.1, b.0), f(a.1, b.1)]
                .into_iter()
                .fold((i64::MAX, i64::MIN), |(lo, hi), x| (lo.min(x), hi.max(x)))
        }

        let atom = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => ranges[symbol.0],
            Atom::Div(a, b) => match (a.interval(ranges), b.interval(ranges)) {
                (a, b) if b.0 > 0 => corners(a, b, floor_div),
                (a, b) if a.0 >= 0 && b.0 == 0 => (0, a.1),
                _ => (i64::MIN, i64::MAX),
            },
            Atom::Min(a, b) => corners(a.interval(ranges), b.interval(ranges), i64::min),
            Atom::Max(a, b) => corners(a.interval(ranges), b.interval(ranges), i64::max),
        };
        let term = |(factors, c): (&[Atom], i64)| {
            let factors = factors.iter().map(atom);
            factors.fold((c, c), |a, b| corners(a, b, i64::saturating_mul))
        };
        let terms = self.all_terms().map(term);
        terms.fold((0, 0), |a, b| corners(a, b, i64::saturating_add))
    }

    fn substitute(&self, value: &dyn Fn(Symbol) -> Option<Dim>) -> Dim {
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => value(*symbol).unwrap_or_else(|| Dim::from(*symbol)),
            Atom::Div(a, b) => a.substitute(value).floor_div(b.substitute(value)),
            Atom::Min(a, b) => a.substitute(value).min(b.substitute(value)),
            Atom::Max(a, b) => a.substitute(value).max(b.substitute(value)),
        };
        // A term that would swell stays as it is. A symbol keeps its value, so that is as true.
        let term = |(factors, c): &(Monomial, i64)| {
            let substituted: Vec<_> = factors.iter().map(atom).collect();
            match Dim::is_small_product(&substituted) {
                true => Dim::product(&substituted) * *c,
                false => Dim::sum_of([(factors.clone(), *c)]),
            }
        };
        let terms = self.terms().iter().map(term);
        terms.fold(Dim::new(self.constant), Add::add)
    }
}

/// `monomial / factors`, if that is a monomial.
fn without(monomial: &[Atom], factors: &[Atom]) -> Option<Monomial> {
    let mut rest = monomial.to_vec();
    for factor in factors {
        rest.remove(rest.iter().position(|atom| atom == factor)?);
    }
    Some(rest)
}

/// Zero if there is no quotient. Guards keep such a value from being used.
fn floor_div(a: i64, b: i64) -> i64 {
    a.checked_div(b).map_or(0, |quotient| {
        quotient - i64::from(a % b != 0 && (a < 0) != (b < 0))
    })
}

fn add(a: &Dim, b: &Dim) -> Dim {
    if a.0.terms.is_none() || b.0.terms.is_none() {
        return Dim(Polynomial {
            terms: a.0.terms.clone().or_else(|| b.0.terms.clone()),
            constant: a.0.constant.saturating_add(b.0.constant),
        });
    }
    let terms = a.0.all_terms().chain(b.0.all_terms());
    Dim::sum_of(terms.map(|(monomial, c)| (monomial.to_vec(), c)))
}

fn sub(a: &Dim, b: &Dim) -> Dim {
    add(a, &mul(b, &Dim::new(-1)))
}

fn mul(a: &Dim, b: &Dim) -> Dim {
    match (a.as_const(), b.as_const()) {
        (Some(a), Some(b)) => Dim::new(a.saturating_mul(b)),
        (Some(1), _) => b.clone(),
        (_, Some(1)) => a.clone(),
        _ => Dim::sum_of(a.0.all_terms().flat_map(|(left, c)| {
            b.0.all_terms().map(move |(right, d)| {
                let mut factors = [left, right].concat();
                factors.sort();
                (factors, c.saturating_mul(d))
            })
        })),
    }
}

macro_rules! operators {
    ($($Trait:ident $method:ident),*) => {$(
        impl<T: Into<Dim>> $Trait<T> for &Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                $method(self, &other.into())
            }
        }

        impl<T: Into<Dim>> $Trait<T> for Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                $method(&self, &other.into())
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul);

impl Neg for Dim {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1
    }
}

impl iter::Sum for Dim {
    fn sum<I: Iterator<Item = Self>>(dims: I) -> Self {
        dims.fold(Self::ZERO, Add::add)
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        Self::new(value.into())
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self::new(value)
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        Self::new(value.try_into().unwrap_or(i64::MAX))
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Self::atom(Atom::Symbol(symbol))
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl fmt::Display for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.terms.is_none() {
            return write!(f, "{}", self.constant);
        }
        for (position, (factors, coefficient)) in self.all_terms().enumerate() {
            let mut parts: Vec<_> = factors.iter().map(Atom::to_string).collect();
            if coefficient.unsigned_abs() != 1 || parts.is_empty() {
                parts.insert(0, coefficient.unsigned_abs().to_string());
            }
            let sign = match (coefficient < 0, position) {
                (true, _) => "-",
                (false, 0) => "",
                (false, _) => "+",
            };
            write!(f, "{sign}{}", parts.join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => write!(f, "s{}", symbol.0),
            Self::Div(a, b) => write!(f, "div({a}, {b})"),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const RANGES: [Interval; 2] = [(0, 9), (1, 6)];

    /// An expression, beside its value at each point of `RANGES` by plain integer arithmetic.
    fn expression() -> impl Strategy<Value = (Dim, Vec<i64>)> {
        let at = |f: &dyn Fn([i64; 2]) -> i64| points().map(f).collect::<Vec<_>>();
        let leaf = prop_oneof![
            (-4..9i64).prop_map(move |c| (Dim::new(c), at(&|_| c))),
            (0..2usize).prop_map(move |s| (Dim::from(Symbol(s)), at(&|point| point[s]))),
        ];
        leaf.prop_recursive(3, 12, 2, |inner| {
            (0..7, inner.clone(), inner).prop_map(|(op, (a, xs), (b, ys))| {
                let floored = |x, y| (x as f64 / y as f64).floor() as i64;
                let (dim, f): (Dim, &dyn Fn(i64, i64) -> i64) = match op {
                    0 => (a - b, &|x, y| x - y),
                    1 => (a * b, &|x, y| x * y),
                    2 => (a.min(b), &i64::min),
                    3 => (a.max(b), &i64::max),
                    4 if !ys.contains(&0) => (a.floor_div(b), &floored),
                    5 if !ys.contains(&0) => (a.modulo(b), &|x, y| x - floored(x, y) * y),
                    _ => (a + b, &|x, y| x + y),
                };
                (dim, iter::zip(xs, ys).map(|(x, y)| f(x, y)).collect())
            })
        })
    }

    fn points() -> impl Iterator<Item = [i64; 2]> {
        let [(a, b), (c, d)] = RANGES;
        (a..=b).flat_map(move |x| (c..=d).map(move |y| [x, y]))
    }

    proptest! {
        #[test]
        fn the_normal_form_keeps_values_and_intervals_hold_them((dim, values) in expression()) {
            let (least, greatest) = dim.interval(&RANGES);
            for (point, value) in points().zip(values) {
                prop_assert_eq!(dim.evaluate(&point), value);
                prop_assert!((least..=greatest).contains(&value));
            }
        }
    }

    #[test]
    fn a_substitution_does_not_multiply_out_many_sums() {
        let symbols: Vec<_> = (0..40).map(|index| Dim::from(Symbol(index))).collect();
        let product = Dim::product(&symbols);
        let sum = |symbol: Symbol| Some(Dim::from(Symbol(symbol.0 + 40)) + 1);
        assert_eq!(product.substitute(&sum), product);
    }

    #[test]
    fn exact_quotients_cancel() {
        let (batch, length) = (Dim::from(Symbol(0)), Dim::from(Symbol(1)));
        let elements = &batch * &length * 384;
        assert_eq!(elements.floor_div(&batch * 32), &length * 12);
        assert_eq!((&length * 2 + 1).floor_div(2), length);
        assert_eq!((&length - 1).floor_div(2).to_string(), "div(s1-1, 2)");
    }
}
