//! An If becomes two branches of the graph, and a Loop or a Scan is unrolled.

use pteron_aten::fragments::{select, stack};
use pteron_graph::{Branch, Condition, Dim, Error, ErrorKind, Result, Symbol, Value};
use pteron_tensor::DType;

use super::Importer;
use crate::call::{Call, Item, axis_of};
use crate::format::{Graph, Port, Size, damaged};

impl<'a> Importer<'a> {
    pub(super) fn branch(&mut self, call: &Call<'a>) -> Result<Vec<Item>> {
        let sides: [&Graph; 2] = [call.required("then_branch")?, call.required("else_branch")?];
        let flag = call.input(0)?;
        let decided = self.contents.borrow_mut().decide(self.g, flag);
        let taken = match decided {
            Some(taken) => taken,
            None => {
                let condition = self.g.branch_on(flag)?;
                match self.both_sides(condition, sides) {
                    // Sides that give different ranks, or of which one does not fit, get a graph each.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                    joined => return joined,
                }
                self.g.pin(&condition.into()) == 1
            }
        };
        self.graph(sides[usize::from(!taken)], Vec::new())
    }

    fn both_sides(&mut self, condition: Symbol, sides: [&'a Graph; 2]) -> Result<Vec<Item>> {
        let mut side = |graph, taken| {
            self.g.enter(Branch { condition, taken });
            let results = self.graph(graph, Vec::new());
            self.g.leave();
            self.contents.borrow_mut().leave_branch();
            results
        };
        let (a, b) = (side(sides[0], true)?, side(sides[1], false)?);
        let join = |pair| match pair {
            (Item::Tensor(a), Item::Tensor(b)) => self.g.branch(condition, a, b).map(Item::Tensor),
            _ => Err(Error::invalid("only tensors can be joined")),
        };
        a.into_iter().zip(b).map(join).collect()
    }

    pub(super) fn repeat(&mut self, call: &Call<'a>) -> Result<Vec<Item>> {
        let body: &Graph = call.required("body")?;
        let most = match call.optional(0)? {
            Some(most) => {
                let most = self.g.reshape(most, &[])?;
                call.limits_of(self.g, most)?.pop()
            }
            None => None,
        };
        let (first, always) = (call.optional(1)?, self.g.scalar(DType::Bool, true)?);
        let mut condition = first.unwrap_or(always);
        let mut carried: Vec<_> = call.positions_from(2).map(|i| call.item(i)).collect();
        let stacked = (body.outputs.get(1 + carried.len()..)).ok_or_else(too_few_outputs)?;
        let mut rows = vec![Vec::new(); stacked.len()];

        for trip in 0i64.. {
            let has_trips = most
                .iter()
                .all(|most| self.g.holds(Condition::lt(trip, most)));
            if !has_trips || !self.goes_on(condition, trip)? {
                break;
            }
            let counter = self.g.scalar(DType::I64, trip)?;
            let inputs = [counter, condition].map(Item::Tensor).into_iter();
            let mut outputs = self.graph(body, inputs.chain(carried).collect())?;

            add_rows(&mut rows, &mut outputs)?;
            condition = outputs.remove(0).tensor()?;
            carried = outputs;
        }

        for (port, rows) in stacked.iter().zip(rows) {
            carried.push(self.stacked(port, rows, 0)?);
        }
        Ok(carried)
    }

    /// A condition that depends on data is guessed to hold up to the next power of two, so that a call
    /// of many trips needs few graphs to find its own.
    fn goes_on(&mut self, condition: Value, trip: i64) -> Result<bool> {
        if let Some(decided) = self.contents.borrow_mut().decide(self.g, condition) {
            return Ok(decided);
        }
        let guess = trip < 4 || trip.count_ones() > 1;
        let read = self.g.read(condition, guess.into())?;
        Ok(self.g.pin(&read) != 0)
    }

    pub(super) fn scan(&mut self, call: &Call<'a>) -> Result<Vec<Item>> {
        if call.version() < 9 {
            return Err(Error::unsupported("Scan needs opset 9 or later"));
        }
        let (body, count): (&Graph, usize) =
            (call.required("body")?, call.required("num_scan_inputs")?);
        let mut inputs = call.variadic()?;
        let states = inputs.len().checked_sub(count).filter(|_| count > 0);
        let scanned = inputs.split_off(states.ok_or_else(|| damaged("a Scan has too few inputs"))?);
        let stacked = (body.outputs.get(inputs.len()..)).ok_or_else(too_few_outputs)?;
        let list = |name| call.or::<&[i64]>(name, &[]);
        let entry = |list: &[i64], position: usize| list.get(position).copied().unwrap_or(0);
        let (input_axes, reversed) = (list("scan_input_axes")?, list("scan_input_directions")?);

        let mut lengths = Vec::new();
        for (position, &x) in scanned.iter().enumerate() {
            lengths.push(
                self.g
                    .dim(x, axis_of(self.g, x, entry(input_axes, position))?)?,
            );
            let same = Condition::eq(&lengths[position], &lengths[0]);
            self.g
                .require(same, "the scanned inputs must have one length")?;
        }

        let mut carried: Vec<_> = inputs.into_iter().map(Item::Tensor).collect();
        let (mut rows, length) = (vec![Vec::new(); stacked.len()], self.g.pin(&lengths[0]));
        for trip in 0..length {
            for (position, &x) in scanned.iter().enumerate() {
                let index = if entry(reversed, position) == 0 {
                    trip
                } else {
                    length - 1 - trip
                };
                let row = select(self.g, x, entry(input_axes, position), index.into())?;
                carried.push(Item::Tensor(row));
            }
            carried = self.graph(body, carried)?;
            add_rows(&mut rows, &mut carried)?;
        }

        let (output_axes, reversed) = (list("scan_output_axes")?, list("scan_output_directions")?);
        for (position, (port, mut rows)) in stacked.iter().zip(rows).enumerate() {
            if entry(reversed, position) != 0 {
                rows.reverse();
            }
            carried.push(self.stacked(port, rows, entry(output_axes, position))?);
        }
        Ok(carried)
    }

    /// With no rows, only the file can say what a row would have been.
    fn stacked(&mut self, port: &Port, rows: Vec<Value>, axis: i64) -> Result<Item> {
        if !rows.is_empty() {
            return stack(self.g, rows, axis).map(Item::Tensor);
        }
        let dtype = port.dtype().map_err(|_| {
            Error::invalid("the loop makes no trip, and the file gives no type for its results")
        })?;
        let size = |size: &Size| match *size {
            Size::Fixed(size) => Dim::from(size),
            Size::Dynamic(_) => Dim::ZERO,
        };
        let row = port.shape.iter().flatten().map(size);
        let shape: Vec<_> = [Dim::ZERO].into_iter().chain(row).collect();
        let empty = self.g.full(dtype, &shape, 0)?;
        let axis = axis_of(self.g, empty, axis)?;
        self.g.move_axis(empty, 0, axis).map(Item::Tensor)
    }
}

/// Moves a trip's last outputs to the ends of their lists.
fn add_rows(rows: &mut [Vec<Value>], outputs: &mut Vec<Item>) -> Result<()> {
    let last = outputs.drain(outputs.len() - rows.len()..);
    for (rows, row) in rows.iter_mut().zip(last) {
        rows.push(row.tensor()?);
    }
    Ok(())
}

fn too_few_outputs() -> Error {
    damaged("a loop's body has too few outputs")
}
