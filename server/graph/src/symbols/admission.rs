//! Holds a call to a graph's guards, at first by its shapes and then read by read.

use std::collections::BTreeSet;

use super::reads::MAX_READ;
use super::{Reading, Source, Symbols};
use crate::{Error, Symbol};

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

impl Symbols {
    /// Evaluates the guards for the shapes of the graph's inputs, which are within their bounds.
    ///
    /// A symbol that is read keeps its example until [`Symbols::admit_read`].
    pub fn admit(&self, shapes: &[&[usize]]) -> Admission {
        let value = |(source, &example): (&Source, &i64)| match *source {
            Source::Axis(input, axis) => shapes[input][axis] as i64,
            Source::Calls | Source::Read(_) => example,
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

    /// [`Symbols::admit`], and then the reads, as far as earlier attempts at the call have shown them.
    pub fn admit_again(&self, shapes: &[&[usize]], known: &[Reading]) -> Admission {
        let mut admission = self.admit(shapes);
        if known.is_empty() {
            return admission;
        }

        let guarded = self.guarded_reads().flat_map(|symbol| {
            let path = self.path(self.branch_of(symbol));
            path.map(|branch| branch.condition).chain([symbol])
        });
        let guarded: BTreeSet<_> = guarded.collect();
        for (symbol, read) in self.reads().filter(|(symbol, _)| guarded.contains(symbol)) {
            let Admission::Admitted(values) = &admission else {
                break;
            };
            if self.reaches(read.branch, values) {
                let Some(reading) = known.iter().find(|reading| reading.site == read.site) else {
                    break;
                };
                admission = self.admit_read(values.clone(), symbol, reading.value);
            }
        }
        admission
    }

    /// Notes a read's value in the list that [`Program::import`](crate::Program::import) takes.
    pub fn record(&self, known: &mut Vec<Reading>, symbol: Symbol, value: i64) {
        if let Some(read) = self.read(symbol) {
            known.retain(|reading| reading.site != read.site);
            let site = read.site.clone();
            known.push(Reading { site, value });
        }
    }

    fn check(&self, stage: Option<Symbol>, values: Vec<i64>) -> Admission {
        // Up to the first failure, an import for these values would take the path that this one took.
        let mut guards = self.guards.iter().filter(|guard| guard.stage == stage);
        let failed = guards.find(|guard| {
            self.reaches(guard.branch, &values) && !guard.condition.evaluate(&values)
        });
        match failed.map(|guard| (&guard.condition, &guard.need)) {
            None => Admission::Admitted(values),
            Some((_, None)) => Admission::Missed,
            Some((condition, Some(need))) => {
                Admission::Refused(Error::invalid(condition.complaint(need, &values)))
            }
        }
    }
}
