//! Recurrent layers. They are unrolled, so each length of the sequence takes a graph of its own.

use pteron_aten::fragments::{
    dequantize_with, linear, reverse, select, stack, widen, with_trailing,
};
use pteron_graph::{Builder, Condition, Dim, Result, Value};

use super::activation::{activate, parameter_count};
use super::family;
use super::indexing::reverse_prefixes;
use crate::call::Call;

family! {
    "GRU" => layer(Cell::Gru),
    "LSTM" => layer(Cell::Lstm),
    "RNN" => layer(Cell::Plain),
}

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Plain,
    Gru,
    Lstm,
}

impl Cell {
    fn default_functions(self) -> &'static [&'static str] {
        match self {
            Self::Plain => &["Tanh"],
            Self::Gru => &["Sigmoid", "Tanh"],
            Self::Lstm => &["Sigmoid", "Tanh", "Tanh"],
        }
    }
}

/// An activation's name, with its alpha and beta.
type Function<'a> = (&'a str, [Option<f64>; 2]);

/// What one direction does at each step.
struct Direction<'a> {
    cell: Cell,
    width: Dim,
    /// `[gates * width, width]`
    recurrence: Value,
    bias: Option<Value>,
    peepholes: Option<Value>,
    functions: &'a [Function<'a>],
    clip: Option<f64>,
    /// A GRU resets after its product, and an LSTM forgets what it does not take in.
    is_variant: bool,
}

fn layer(g: &mut Builder, call: &Call, cell: Cell) -> Result<Vec<Value>> {
    layer_of(g, call, cell, call.inputs()?)
}

/// An LSTM whose two weights are integers, and transposed. Inputs 8 to 11 are their scales and zero
/// points, for each direction and perhaps each gate.
pub(super) fn quantized_lstm(g: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let mut operands: [Value; 3] = call.inputs()?;
    for (weights, position) in operands[1..].iter_mut().zip([8, 10]) {
        let mut spread = |x: Value| {
            let rows = with_trailing(g, x, usize::from(g.rank(x) == 1))?;
            g.unsqueeze(rows, 1)
        };
        let scales = spread(call.input(position)?)?;
        let zero_points = spread(call.input(position + 1)?)?;
        let real = dequantize_with(g, *weights, scales, Some(zero_points))?;
        *weights = g.transpose(real, 1, 2)?;
    }
    layer_of(g, call, Cell::Lstm, operands)
}

/// The hidden state at each step, and each last state.
fn layer_of(
    g: &mut Builder,
    call: &Call,
    cell: Cell,
    [x, weights, recurrence]: [Value; 3],
) -> Result<Vec<Value>> {
    call.ignore(&["hidden_size"]);
    let batch_axis = usize::from(call.flag("layout")?);
    let (is_variant, peepholes) = match cell {
        Cell::Plain => (false, None),
        Cell::Gru => (call.flag("linear_before_reset")?, None),
        Cell::Lstm => (call.flag("input_forget")?, call.optional(7)?),
    };
    let ways: [(_, &[bool]); 3] = [
        ("forward", &[false]),
        ("reverse", &[true]),
        ("bidirectional", &[false, true]),
    ];
    let ways = call.choice("direction", &ways)?;
    let functions = functions(g, call, cell, ways.len())?;
    let (dtype, x) = (g.dtype(x), widen(g, x)?);
    let x = g.transpose(x, 0, batch_axis)?;
    let [steps, batch, _] = g.dims(x, "the input")?;
    let [_, depth, width] = g.dims(recurrence, "the recurrence")?;
    g.require(Condition::ge(&steps, 1), "the sequence must not be empty")?;
    let (steps, lengths) = (g.pin(&steps), call.optional(4)?);

    let mut results = vec![Vec::new(); if cell == Cell::Lstm { 3 } else { 2 }];
    for (way, functions) in functions.chunks(cell.default_functions().len()).enumerate() {
        let own = |g: &mut Builder, x, axis: usize| {
            let part = select(g, x, axis as i64, way.into())?;
            widen(g, part)
        };
        let biases = call.optional(3)?.map(|x| own(g, x, 0)).transpose()?;
        let mut bias = |start: &Dim| biases.map(|x| g.slice(x, 0, start, &depth, 1)).transpose();
        let (input_bias, bias) = (bias(&Dim::ZERO)?, bias(&depth)?);
        let direction = Direction {
            cell,
            width: width.clone(),
            recurrence: own(g, recurrence, 0)?,
            bias,
            peepholes: peepholes.map(|x| own(g, x, 0)).transpose()?,
            functions,
            clip: call.get("clip")?,
            is_variant,
        };
        let oriented = |g: &mut Builder, x| match (ways[way], lengths) {
            (false, _) => Ok(x),
            (true, None) => reverse(g, x, 0),
            (true, Some(lengths)) => reverse_prefixes(g, x, lengths),
        };

        let mut state = Vec::new();
        for input in (5..).take(results.len() - 1) {
            state.push(match call.optional(input)? {
                Some(initial) => own(g, initial, batch_axis)?,
                None => g.full(g.dtype(x), &[batch.clone(), width.clone()], 0)?,
            });
        }
        let (x, weights) = (oriented(g, x)?, own(g, weights, 0)?);
        let inputs = linear(g, x, weights, input_bias)?;
        let outputs = direction.run(g, inputs, steps, &mut state, lengths)?;
        results[0].push(oriented(g, outputs)?);
        (results[1..].iter_mut().zip(state)).for_each(|(all, last)| all.push(last));
    }

    let joined = |(position, parts)| {
        let y = stack(g, parts, i64::from(position == 0))?;
        let y = match (batch_axis, position) {
            (0, _) => y,
            (_, 0) => g.move_axis(y, 2, 0)?,
            _ => g.transpose(y, 0, 1)?,
        };
        g.cast(y, dtype)
    };
    results.into_iter().enumerate().map(joined).collect()
}

/// The activations of all directions. Each takes as many of the listed parameters as it has.
fn functions<'a>(
    g: &mut Builder,
    call: &Call<'a>,
    cell: Cell,
    ways: usize,
) -> Result<Vec<Function<'a>>> {
    let defaults = cell.default_functions().repeat(ways);
    let names = match call.get::<&[String]>("activations")? {
        Some(names) => names
            .iter()
            .take(defaults.len())
            .map(String::as_str)
            .collect(),
        None => defaults.clone(),
    };
    g.require(
        Condition::eq(names.len(), defaults.len()),
        "an activation is missing",
    )?;
    let list = |name| call.or::<&[f32]>(name, &[]).map(<[f32]>::iter);
    let mut lists = [list("activation_alpha")?, list("activation_beta")?];
    let function = |name| {
        let mut next = |i: usize| {
            (i < parameter_count(name))
                .then(|| lists[i].next())
                .flatten()
        };
        (name, [next(0), next(1)].map(|x| x.copied().map(f64::from)))
    };
    Ok(names.into_iter().map(function).collect())
}

impl Direction<'_> {
    /// Past its length, a row keeps its state and gives zeros. One of no length ends with zeros.
    fn run(
        &self,
        g: &mut Builder,
        inputs: Value,
        steps: i64,
        state: &mut Vec<Value>,
        lengths: Option<Value>,
    ) -> Result<Value> {
        let lengths = lengths.map(|x| with_trailing(g, x, 1)).transpose()?;
        let mut outputs = Vec::new();
        for step in 0..steps {
            let input = select(g, inputs, 0, step.into())?;
            let mut next = self.step(g, input, state)?;
            let mut output = next[0];
            if let Some(lengths) = lengths {
                let is_within = g.lt(step, lengths)?;
                output = g.select(is_within, output, 0)?;
                for (new, &old) in next.iter_mut().zip(&*state) {
                    let old = if step == 0 {
                        g.scalar(g.dtype(old), 0)?
                    } else {
                        old
                    };
                    *new = g.select(is_within, *new, old)?;
                }
            }
            outputs.push(output);
            *state = next;
        }
        stack(g, outputs, 0)
    }

    /// `count` gates of an axis, from the `first` on.
    fn gates(
        &self,
        g: &mut Builder,
        x: Value,
        axis: usize,
        [first, count]: [usize; 2],
    ) -> Result<Value> {
        g.slice(x, axis, &self.width * first, &self.width * count, 1)
    }

    /// `hidden @ recurrenceᵀ + bias`, for some of the gates
    fn recur(&self, g: &mut Builder, hidden: Value, gates: [usize; 2]) -> Result<Value> {
        let weights = self.gates(g, self.recurrence, 0, gates)?;
        let bias = self.bias.map(|x| self.gates(g, x, 0, gates)).transpose()?;
        linear(g, hidden, weights, bias)
    }

    fn activate(&self, g: &mut Builder, function: usize, mut x: Value) -> Result<Value> {
        if let Some(clip) = self.clip.filter(|_| function < 2) {
            x = g.clamp(x, -clip, clip)?;
        }
        let (name, parameters) = self.functions[function];
        activate(g, x, name, parameters)
    }

    fn step(&self, g: &mut Builder, input: Value, state: &[Value]) -> Result<Vec<Value>> {
        let count = match self.cell {
            Cell::Plain => 1,
            Cell::Gru => 2,
            Cell::Lstm => 4,
        };
        let (own, recurred) = (
            self.gates(g, input, 1, [0, count])?,
            self.recur(g, state[0], [0, count])?,
        );
        let sums = g.add(recurred, own)?;
        match self.cell {
            Cell::Plain => Ok(vec![self.activate(g, 0, sums)?]),
            Cell::Gru => Ok(vec![self.gru(g, input, sums, state[0])?]),
            Cell::Lstm => self.lstm(g, sums, state[1]),
        }
    }

    /// The gates are update, reset and candidate.
    fn gru(&self, g: &mut Builder, input: Value, sums: Value, hidden: Value) -> Result<Value> {
        let both = self.activate(g, 0, sums)?;
        let (update, reset) = (
            self.gates(g, both, 1, [0, 1])?,
            self.gates(g, both, 1, [1, 1])?,
        );
        let recurred = if self.is_variant {
            let recurred = self.recur(g, hidden, [2, 1])?;
            g.mul(reset, recurred)?
        } else {
            let kept = g.mul(reset, hidden)?;
            self.recur(g, kept, [2, 1])?
        };
        let own = self.gates(g, input, 1, [2, 1])?;
        let candidate = g.add(recurred, own)?;
        let (candidate, rest) = (self.activate(g, 1, candidate)?, g.sub(1.0, update)?);
        let (new, old) = (g.mul(rest, candidate)?, g.mul(update, hidden)?);
        g.add(new, old)
    }

    /// The gates are input, output, forget and candidate.
    fn lstm(&self, g: &mut Builder, sums: Value, memory: Value) -> Result<Vec<Value>> {
        let gate = |g: &mut Builder, position, memory| {
            let mut sum = self.gates(g, sums, 1, [position, 1])?;
            if let Some(peepholes) = self.peepholes.filter(|_| position < 3) {
                let peephole = self.gates(g, peepholes, 0, [position, 1])?;
                let seen = g.mul(peephole, memory)?;
                sum = g.add(sum, seen)?;
            }
            self.activate(g, usize::from(position == 3), sum)
        };
        let (input, candidate) = (gate(g, 0, memory)?, gate(g, 3, memory)?);
        let forget = if self.is_variant {
            g.sub(1.0, input)?
        } else {
            gate(g, 2, memory)?
        };
        let (kept, added) = (g.mul(forget, memory)?, g.mul(input, candidate)?);
        let memory = g.add(kept, added)?;
        let (output, shown) = (gate(g, 1, memory)?, self.activate(g, 2, memory)?);
        Ok(vec![g.mul(output, shown)?, memory])
    }
}
