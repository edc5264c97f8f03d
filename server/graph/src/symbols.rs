//! The symbols of one graph, and the guards under which the graph is right.

use std::collections::HashSet;
use std::fmt;

use crate::condition::Relation;
use crate::dim::Interval;
use crate::{Condition, Dim, Error, Result, Symbol};

/// The largest value that is taken from a tensor as a size. Arithmetic on sizes is exact below it.
const MAX_READ: i64 = 1 << 48;

/// Where a symbol's value comes from.
#[derive(Clone, Copy, Debug)]
enum Source {
    /// An input and an axis of it.
    Axis(usize, usize),
    /// How many calls share a batch.
    Calls,
    /// A tensor's element, once the call has got that far.
    Read {
        /// Its place among the reads.
        ordinal: usize,
        /// Whether the example is only a guess, which a requirement may move.
        guessed: bool,
    },
}

#[derive(Clone, Debug)]
struct Guard {
    condition: Condition,
    /// What an operator needs, if failing the guard is an error. Otherwise it takes another graph.
    need: Option<String>,
    /// The read after which it can be checked, if it waits for one.
    stage: Option<Symbol>,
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
    sources: Vec<Source>,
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
    ///
    /// A symbol that is read keeps its example until [`Symbols::admit_read`].
    pub fn admit(&self, shapes: &[&[usize]]) -> Admission {
        let value = |(source, &example): (&Source, &i64)| match *source {
            Source::Axis(input, axis) => shapes[input][axis] as i64,
            Source::Calls | Source::Read { .. } => example,
        };
        let values = self.sources.iter().zip(&self.examples).map(value);
        self.check(None, values.collect())
    }

    /// Goes on from an admission, once [`Op::Read`](crate::Op::Read) has given a symbol its value.
    pub fn admit_read(&self, mut values: Vec<i64>, symbol: Symbol, value: i64) -> Admission {
        if !(-MAX_READ..=MAX_READ).contains(&value) {
            return Admission::Refused(Error::invalid(format!("{value} is too large for a size")));
        }
        values[symbol.0] = value;
        self.check(Some(symbol), values)
    }

    /// [`Symbols::admit`], and then each read that an earlier attempt at the call has shown.
    pub fn admit_again(&self, shapes: &[&[usize]], reads: &[Option<i64>]) -> Admission {
        let known = (0..self.sources.len()).filter_map(|symbol| {
            let value = (*reads.get(self.ordinal(Symbol(symbol))?)?)?;
            Some((Symbol(symbol), value))
        });
        known.fold(
            self.admit(shapes),
            |admission, (symbol, value)| match admission {
                Admission::Admitted(values) => self.admit_read(values, symbol, value),
                other => other,
            },
        )
    }

    /// Notes a read's value in the list that [`Program::import`](crate::Program::import) takes.
    pub fn record(&self, reads: &mut Vec<Option<i64>>, symbol: Symbol, value: i64) {
        if let Some(ordinal) = self.ordinal(symbol) {
            reads.resize(reads.len().max(ordinal + 1), None);
            reads[ordinal] = Some(value);
        }
    }

    fn check(&self, stage: Option<Symbol>, values: Vec<i64>) -> Admission {
        // Up to the first failure, an import for these values would take the path that this one took.
        let mut guards = self.guards.iter().filter(|guard| guard.stage == stage);
        let failed = guards.find(|guard| !guard.condition.evaluate(&values));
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
        assumed.all(
            |Guard {
                 condition: c,
                 stage,
                 ..
             }| {
                c.relation == Relation::Equal
                    && stage.is_none()
                    && c.left.as_const().or(c.right.as_const()).is_none()
            },
        )
    }

    /// A typical value of `dim`, for choosing between ways that are all correct.
    pub fn hint(&self, dim: &Dim) -> usize {
        dim.evaluate(&self.examples).max(0) as usize
    }

    pub(crate) fn examples(&self) -> &[i64] {
        &self.examples
    }

    /// The reads that some guard waits for or speaks of.
    pub fn guarded_reads(&self) -> impl Iterator<Item = Symbol> {
        let waiting = self.guards.iter().filter(|guard| guard.stage.is_some());
        let sides = waiting.flat_map(|guard| [&guard.condition.left, &guard.condition.right]);
        (sides.flat_map(Dim::symbols)).filter(|&symbol| self.ordinal(symbol).is_some())
    }

    pub(crate) fn declare(
        &mut self,
        (input, axis): (usize, usize),
        bound: usize,
        example: usize,
    ) -> Dim {
        let [bound, example] = [bound, example].map(|size| size.try_into().unwrap_or(i64::MAX));
        self.push(Source::Axis(input, axis), (0, bound), example)
            .into()
    }

    pub(crate) fn declare_calls(&mut self) -> Dim {
        self.push(Source::Calls, (1, MAX_READ), 2).into()
    }

    pub(crate) fn declare_read(
        &mut self,
        range: Interval,
        known: Option<i64>,
        guess: i64,
    ) -> Symbol {
        let (ordinal, guessed) = (self.read_count(), known.is_none());
        let range = (range.0.max(-MAX_READ), range.1.min(MAX_READ));
        let example = known.unwrap_or(guess).min(range.1).max(range.0);
        self.push(Source::Read { ordinal, guessed }, range, example)
    }

    fn push(&mut self, source: Source, range: Interval, example: i64) -> Symbol {
        self.sources.push(source);
        self.ranges.push(range);
        self.examples.push(example);
        self.solutions.push(None);
        Symbol(self.sources.len() - 1)
    }

    pub(crate) fn read_count(&self) -> usize {
        let is_read = |source: &&Source| matches!(source, Source::Read { .. });
        self.sources.iter().filter(is_read).count()
    }

    fn ordinal(&self, symbol: Symbol) -> Option<usize> {
        match self.sources[symbol.0] {
            Source::Read { ordinal, .. } => Some(ordinal),
            Source::Axis(..) | Source::Calls => None,
        }
    }

    /// The latest read that `dim` depends on.
    pub(crate) fn last_read(&self, dim: &Dim) -> Option<Symbol> {
        let symbols = dim.symbols().into_iter();
        symbols
            .filter(|&symbol| self.ordinal(symbol).is_some())
            .max()
    }

    pub(crate) fn greatest(&self, dim: &Dim) -> i64 {
        self.resolve(dim).interval(&self.ranges).1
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
        if !condition.evaluate(&self.examples) && !self.guess_again(&condition) {
            return Err(Error::invalid(condition.complaint(need, &self.examples)));
        }
        self.guard(condition, Some(format_args!("{place}: {need}")));
        Ok(())
    }

    /// Moves a guessed example so that it meets `condition` and all guards so far, if it can.
    fn guess_again(&mut self, condition: &Condition) -> bool {
        let difference = self.resolve(&(&condition.left - &condition.right));
        let guessed =
            |symbol: Symbol| matches!(self.sources[symbol.0], Source::Read { guessed: true, .. });

        let moves = difference
            .linear_terms()
            .filter(|&(symbol, _)| guessed(symbol));
        let candidates = moves.flat_map(|(symbol, coefficient)| {
            let step = difference.floor_div(coefficient).evaluate(&self.examples);
            let root = self.examples[symbol.0].saturating_sub(step);
            [0, 1, -1].map(|nudge| (symbol, root.saturating_add(nudge)))
        });
        let mut moved = candidates.filter_map(|(symbol, value)| {
            let mut examples = self.examples.clone();
            examples[symbol.0] = value;
            for (solved, solution) in self.solutions.iter().enumerate() {
                examples[solved] = solution
                    .as_ref()
                    .map_or(examples[solved], |dim| dim.evaluate(&examples));
            }
            let mut guards = self
                .guards
                .iter()
                .map(|guard| &guard.condition)
                .chain([condition]);
            let (least, greatest) = self.ranges[symbol.0];
            ((least..=greatest).contains(&value) && guards.all(|c| c.evaluate(&examples)))
                .then_some(examples)
        });
        let found = moved.next();
        drop(moved);
        found.map(|examples| self.examples = examples).is_some()
    }

    pub(crate) fn pin(&mut self, dim: &Dim) -> i64 {
        let value = dim.evaluate(&self.examples);
        self.guard(Condition::eq(dim, value), None);
        value
    }

    /// Records a condition that the example meets, unless it is already certain.
    fn guard(&mut self, mut condition: Condition, need: Option<fmt::Arguments<'_>>) {
        (condition.left, condition.right) = (
            self.resolve(&condition.left),
            self.resolve(&condition.right),
        );
        let difference = &condition.left - &condition.right;
        let range = difference.interval(&self.ranges);
        let certain = condition.relation.holds_throughout(range);
        if certain || !self.known.insert((difference.clone(), condition.relation)) {
            return;
        }

        match condition.relation {
            Relation::Equal => self.solve(&difference),
            Relation::AtMost => self.narrow(&difference),
            Relation::Different if range.0 == 0 => self.narrow(&(Dim::ONE - &difference)),
            Relation::Different => {}
        }
        let need = need.map(|need| need.to_string());
        let stage = self.last_read(&difference);
        self.guards.push(Guard {
            condition,
            need,
            stage,
        });
    }

    /// Eliminates a symbol, if `zero == 0` gives one away. Nothing may come to depend on a later read.
    fn solve(&mut self, zero: &Dim) {
        let latest = self.last_read(zero);
        let mut terms =
            (zero.linear_terms()).filter(|term| latest.is_none_or(|read| read == term.0));
        let solution = terms.find_map(|(symbol, coefficient)| {
            let rest = zero - Dim::from(symbol) * coefficient;
            let value = (-rest.clone()).floor_div(coefficient);
            let exact = &value * coefficient + &rest == Dim::ZERO;
            let without = rest.substitute(&|s| (s == symbol).then_some(Dim::ZERO));
            (exact && without == rest).then_some((symbol, value))
        });
        drop(terms);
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
        for (index, source) in self.sources.iter().enumerate() {
            if let Source::Axis(input, axis) = source {
                writeln!(f, "s{index} = axis {axis} of tensor input {input}")?;
            }
        }
        for Guard {
            condition, need, ..
        } in &self.guards
        {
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
    fn a_requirement_moves_a_guess_and_waits_for_the_read() {
        let (mut symbols, length, _) = two_lengths();
        let read = symbols.declare_read((i64::MIN, i64::MAX), None, 100);
        symbols
            .require(Condition::lt(read, length), &"slice", "too long")
            .unwrap();

        let Admission::Admitted(values) = symbols.admit(&[&[3], &[3]]) else {
            panic!("nothing is known of the read yet");
        };
        let after = |value| symbols.admit_read(values.clone(), read, value);
        assert_eq!(after(2), Admission::Admitted(vec![3, 3, 2]));
        assert!(matches!(after(3), Admission::Refused(_)));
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
