//! The symbols of one graph, and the guards under which the graph is right.

use std::collections::HashSet;
use std::fmt;

use crate::dim::Interval;
use crate::{Dim, Error, Result, Symbol};

/// A comparison of two dimensions.
#[derive(Clone, Debug)]
pub struct Condition {
    left: Dim,
    relation: Relation,
    right: Dim,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Relation {
    Equal,
    Different,
    AtMost,
}

impl Relation {
    /// Whether every difference in the interval stands in this relation to zero.
    fn holds_throughout(self, (least, greatest): Interval) -> bool {
        match self {
            Self::Equal => (least, greatest) == (0, 0),
            Self::Different => least > 0 || greatest < 0,
            Self::AtMost => greatest <= 0,
        }
    }
}

impl Condition {
    pub fn eq(left: impl Into<Dim>, right: impl Into<Dim>) -> Self {
        Self::new(left, Relation::Equal, right)
    }

    pub fn ne(left: impl Into<Dim>, right: impl Into<Dim>) -> Self {
        Self::new(left, Relation::Different, right)
    }

    pub fn le(left: impl Into<Dim>, right: impl Into<Dim>) -> Self {
        Self::new(left, Relation::AtMost, right)
    }

    pub fn lt(left: impl Into<Dim>, right: impl Into<Dim>) -> Self {
        Self::le(left.into() + 1, right)
    }

    pub fn ge(left: impl Into<Dim>, right: impl Into<Dim>) -> Self {
        Self::le(right, left)
    }

    pub fn gt(left: impl Into<Dim>, right: impl Into<Dim>) -> Self {
        Self::lt(right, left)
    }

    fn new(left: impl Into<Dim>, relation: Relation, right: impl Into<Dim>) -> Self {
        let (left, right) = (left.into(), right.into());
        Self {
            left,
            relation,
            right,
        }
    }

    fn negated(self) -> Self {
        match self.relation {
            Relation::Equal => Self::ne(self.left, self.right),
            Relation::Different => Self::eq(self.left, self.right),
            Relation::AtMost => Self::gt(self.left, self.right),
        }
    }

    fn evaluate(&self, values: &[i64]) -> bool {
        let (left, right) = (self.left.evaluate(values), self.right.evaluate(values));
        match self.relation {
            Relation::Equal => left == right,
            Relation::Different => left != right,
            Relation::AtMost => left <= right,
        }
    }

    /// Says that `need` is not met, with the numbers that fail it.
    fn complaint(&self, need: &str, values: &[i64]) -> String {
        let (left, right) = (self.left.evaluate(values), self.right.evaluate(values));
        match self.relation {
            Relation::Equal => format!("{need} ({left} is not {right})"),
            Relation::Different => format!("{need} (it is {left})"),
            Relation::AtMost => format!("{need} ({left} is more than {right})"),
        }
    }
}

#[derive(Clone, Debug)]
struct Guard {
    condition: Condition,
    /// What an operator needs, if failing the guard is an error. Otherwise it takes another graph.
    need: Option<String>,
}

/// Whether a graph serves some input shapes.
#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    /// It does, with these values of its symbols.
    Admitted(Vec<i64>),
    /// It does not, but a graph that is imported for these shapes might.
    Missed,
    /// No graph can.
    Refused(Error),
}

/// Answers questions about dimensions, and remembers what the answers assumed.
///
/// What the symbols' ranges don't settle is answered for their example values and becomes a guard.
#[derive(Clone, Debug, Default)]
pub struct Symbols {
    /// The input and the axis that each symbol is the size of.
    sources: Vec<(usize, usize)>,
    ranges: Vec<Interval>,
    examples: Vec<i64>,
    /// What a guard has shown each symbol to equal, in terms of the symbols that remain.
    solutions: Vec<Option<Dim>>,
    guards: Vec<Guard>,
    /// Each guard as `difference relation 0`.
    known: HashSet<(Dim, Relation)>,
}

impl Symbols {
    /// Evaluates the guards for the shapes of the graph's inputs, which are within their bounds.
    pub fn admit(&self, shapes: &[&[usize]]) -> Admission {
        let size = |&(input, axis): &(usize, usize)| shapes[input][axis] as i64;
        let values: Vec<_> = self.sources.iter().map(size).collect();

        // Up to the first failure, an import for these shapes would take the path that this one took.
        let failed = self.guards.iter().find(|g| !g.condition.evaluate(&values));
        match failed.map(|guard| (&guard.condition, &guard.need)) {
            None => Admission::Admitted(values),
            Some((_, None)) => Admission::Missed,
            Some((condition, Some(need))) => {
                Admission::Refused(Error::invalid(condition.complaint(need, &values)))
            }
        }
    }

    /// Whether [`Admission::Missed`] is possible.
    pub fn can_miss(&self) -> bool {
        self.guards.iter().any(|guard| guard.need.is_none())
    }

    /// Whether all that is assumed is that some sizes of the inputs are equal. A size that is a
    /// constant in this graph is then the same in every other graph of the method.
    pub fn assumes_only_equal_sizes(&self) -> bool {
        let mut assumed = self.guards.iter().filter(|guard| guard.need.is_none());
        assumed.all(|Guard { condition: c, .. }| {
            c.relation == Relation::Equal && c.left.as_const().or(c.right.as_const()).is_none()
        })
    }

    /// A typical value of `dim`, for choosing between ways that are all correct.
    pub fn hint(&self, dim: &Dim) -> usize {
        dim.evaluate(&self.examples).max(0) as usize
    }

    pub(crate) fn examples(&self) -> &[i64] {
        &self.examples
    }

    pub(crate) fn declare(&mut self, source: (usize, usize), bound: usize, example: usize) -> Dim {
        self.sources.push(source);
        self.ranges.push((0, bound.try_into().unwrap_or(i64::MAX)));
        self.examples.push(example.try_into().unwrap_or(i64::MAX));
        self.solutions.push(None);
        Symbol(self.sources.len() - 1).into()
    }

    /// Rewrites `dim` without the symbols that guards have solved.
    pub(crate) fn resolve(&self, dim: &Dim) -> Dim {
        if dim.as_const().is_some() || self.solutions.iter().all(Option::is_none) {
            return dim.clone();
        }
        dim.substitute(&|symbol| self.solutions[symbol.0].clone())
    }

    pub(crate) fn proves(&self, condition: &Condition) -> bool {
        let difference = self.resolve(&(&condition.left - &condition.right));
        (condition.relation).holds_throughout(difference.interval(&self.ranges))
    }

    pub(crate) fn holds(&mut self, condition: Condition) -> bool {
        let answer = condition.evaluate(&self.examples);
        self.guard(
            if answer {
                condition
            } else {
                condition.negated()
            },
            None,
        );
        answer
    }

    /// `place` goes before `need` in errors of later calls. This call's error is without it.
    pub(crate) fn require(
        &mut self,
        condition: Condition,
        place: &dyn fmt::Display,
        need: &str,
    ) -> Result<()> {
        if !condition.evaluate(&self.examples) {
            return Err(Error::invalid(condition.complaint(need, &self.examples)));
        }
        self.guard(condition, Some(format_args!("{place}: {need}")));
        Ok(())
    }

    pub(crate) fn pin(&mut self, dim: &Dim) -> i64 {
        let value = dim.evaluate(&self.examples);
        self.guard(Condition::eq(dim, value), None);
        value
    }

    /// Records a condition that the example meets, unless it is already certain.
    fn guard(&mut self, condition: Condition, need: Option<fmt::Arguments<'_>>) {
        let difference = self.resolve(&(&condition.left - &condition.right));
        let range = difference.interval(&self.ranges);
        let certain = condition.relation.holds_throughout(range);
        if certain || !self.known.insert((difference.clone(), condition.relation)) {
            return;
        }

        match condition.relation {
            Relation::Equal => self.solve(&difference),
            Relation::AtMost => self.narrow(&difference),
            Relation::Different if range.0 == 0 => self.narrow(&(Dim::ONE - difference)),
            Relation::Different => {}
        }
        let need = need.map(|need| need.to_string());
        self.guards.push(Guard { condition, need });
    }

    /// Eliminates a symbol, if `zero == 0` gives one away.
    fn solve(&mut self, zero: &Dim) {
        let solution = zero.linear_terms().find_map(|(symbol, coefficient)| {
            let rest = zero - Dim::from(symbol) * coefficient;
            let value = (-rest.clone()).floor_div(coefficient);
            let exact = &value * coefficient + &rest == Dim::ZERO;
            let without = rest.substitute(&|s| (s == symbol).then_some(Dim::ZERO));
            (exact && without == rest).then_some((symbol, value))
        });
        let Some((symbol, value)) = solution else {
            return;
        };

        for earlier in self.solutions.iter_mut().flatten() {
            *earlier = earlier.substitute(&|s| (s == symbol).then(|| value.clone()));
        }
        let (least, greatest) = self.ranges[symbol.0];
        self.narrow(&(&value - greatest));
        self.narrow(&(Dim::new(least) - &value));
        self.solutions[symbol.0] = Some(value);
    }

    /// Tightens a range, if `difference <= 0` speaks of one symbol alone.
    fn narrow(&mut self, difference: &Dim) {
        let Some((symbol, coefficient)) = difference.linear_terms().next() else {
            return;
        };
        let rest = (difference - Dim::from(symbol) * coefficient).as_const();
        let range = &mut self.ranges[symbol.0];
        match (coefficient, rest) {
            (1, Some(rest)) => range.1 = range.1.min(rest.saturating_neg()),
            (-1, Some(rest)) => range.0 = range.0.max(rest),
            _ => {}
        }
    }
}

/// One line for each symbol and guard.
impl fmt::Display for Symbols {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (input, axis)) in self.sources.iter().enumerate() {
            writeln!(f, "s{index} = axis {axis} of tensor input {input}")?;
        }
        for Guard { condition, need } in &self.guards {
            let verb = if need.is_some() { "require" } else { "assume" };
            let relation = match condition.relation {
                Relation::Equal => "==",
                Relation::Different => "!=",
                Relation::AtMost => "<=",
            };
            writeln!(
                f,
                "{verb} {} {relation} {}",
                condition.left, condition.right
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_lengths() -> (Symbols, Dim, Dim) {
        let mut symbols = Symbols::default();
        let a = symbols.declare((0, 0), 8, 8);
        let b = symbols.declare((1, 0), 8, 8);
        (symbols, a, b)
    }

    #[test]
    fn what_the_ranges_settle_needs_no_guard() {
        let (mut symbols, a, b) = two_lengths();
        assert!(symbols.holds(Condition::le(&a * &b, 64)));
        assert!(!symbols.holds(Condition::lt(a, 0)));
        assert!(!symbols.can_miss());
    }

    #[test]
    fn an_assumed_equality_merges_symbols_and_misses_other_shapes() {
        let (mut symbols, a, b) = two_lengths();
        assert!(symbols.holds(Condition::eq(&a, &b)));
        assert_eq!(symbols.resolve(&b), a);
        assert_eq!(
            symbols.admit(&[&[3], &[3]]),
            Admission::Admitted(vec![3, 3])
        );
        assert_eq!(symbols.admit(&[&[3], &[1]]), Admission::Missed);
    }

    #[test]
    fn a_negative_answer_is_guarded_too() {
        let (mut symbols, a, _) = two_lengths();
        assert!(!symbols.holds(Condition::le(a, 4)));
        assert_eq!(symbols.admit(&[&[4], &[8]]), Admission::Missed);
        assert!(matches!(
            symbols.admit(&[&[5], &[8]]),
            Admission::Admitted(_)
        ));
    }

    #[test]
    fn a_failed_requirement_is_refused_with_the_numbers() {
        let (mut symbols, a, b) = two_lengths();
        let condition = Condition::eq(a, b);
        let need = "the inner sizes must agree";
        symbols.require(condition, &"aten::mm", need).unwrap();

        let error = Error::invalid("aten::mm: the inner sizes must agree (3 is not 5)");
        assert_eq!(symbols.admit(&[&[3], &[5]]), Admission::Refused(error));
        assert!(!symbols.can_miss());
    }

    #[test]
    fn a_requirement_after_a_missed_assumption_refuses_nothing() {
        let (mut symbols, a, b) = two_lengths();
        symbols.pin(&a);
        symbols.require(Condition::eq(b, 8), &"", "").unwrap();
        assert_eq!(symbols.admit(&[&[2], &[2]]), Admission::Missed);
    }
}
