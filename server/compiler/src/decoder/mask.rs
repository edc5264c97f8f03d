//! Proves that a mask shows a token its own key and the earlier ones, and no others.

use pteron_graph::{BinaryOp, Graph, Node, Op, Term, Value, reference};
use pteron_tensor::{Scalar, Tensor};

use super::positions::{Positions, is_position};
use crate::pattern::fill;

/// A score with this added has a weight of exactly zero.
const HIDING: f64 = -1e9;

/// How many nodes the proof may visit.
const MAX_VISITS: usize = 256;

/// The elements of a tensor that varies along one axis alone, which counts the keys.
#[derive(Clone, Copy)]
enum Profile {
    /// Each key's own position.
    Ramp,
    /// The first up to the token's position, and the second after it.
    Step([Scalar; 2]),
}

pub(super) fn is_causal(graph: &Graph, positions: &Positions<'_>, mask: Value) -> bool {
    let visits = MAX_VISITS;
    match (Proof {
        graph,
        positions,
        visits,
    })
    .profile(mask)
    {
        Some((3, Profile::Step([seen, hidden]))) => {
            seen.to_f64() == 0.0 && hidden.to_f64() <= HIDING
        }
        _ => false,
    }
}

struct Proof<'a> {
    graph: &'a Graph,
    positions: &'a Positions<'a>,
    visits: usize,
}

impl Proof<'_> {
    /// With the axis that counts the keys.
    fn profile(&mut self, x: Value) -> Option<(usize, Profile)> {
        self.visits = self.visits.checked_sub(1)?;
        let (node, positions) = (&self.graph[x], self.positions);
        match &node.op {
            Op::Iota => Some((0, Profile::Ramp)),
            Op::Const(constant) => {
                let axis = constant
                    .0
                    .shape()
                    .iter()
                    .position(|&size| size == constant.0.len())?;
                let mut elements = constant.0.scalars().zip(0..);
                (node.ty.dtype.is_integer() && elements.all(|(x, key)| x.to_i64() == key))
                    .then_some((axis, Profile::Ramp))
            }
            Op::Gather { .. } if node.inputs.len() == 2 => {
                let rows = positions.number(node.inputs[1])?;
                Some((
                    node.ty.rank().checked_sub(1)?,
                    self.table(node.inputs[0], &rows)?,
                ))
            }
            Op::Slice { axis: 0, start, .. } if positions.fixed(start).is_none() => {
                let step = self.table(node.inputs[0], &positions.size(start))?;
                (positions.fixed(&node.ty.shape[0])? == 1).then_some((1, step))
            }
            Op::Map(formula) => match (formula.as_single()?, &node.inputs[..]) {
                (Term::Binary(op, 0, 1), &[a, b]) => {
                    self.of_ramp(op, a, b).or_else(|| self.of_steps(node))
                }
                _ => self.of_steps(node),
            },
            op if op.is_view() => {
                let (axis, profile) = self.profile(node.inputs[0])?;
                Some((positions.follow(node, axis)?, profile))
            }
            _ => None,
        }
    }

    /// A ramp that is compared with a number, or has zero added.
    fn of_ramp(&mut self, op: BinaryOp, a: Value, b: Value) -> Option<(usize, Profile)> {
        let (ramp, number, ramp_first) = match self.positions.number(b) {
            Some(number) => (a, number, true),
            None => (b, self.positions.number(a)?, false),
        };
        let (axis, Profile::Ramp) = self.profile(ramp)? else {
            return None;
        };
        let offset = match (op, ramp_first) {
            (BinaryOp::Le, true) | (BinaryOp::Lt, false) => 0,
            (BinaryOp::Lt, true) | (BinaryOp::Le, false) => 1,
            (BinaryOp::Add, _) if number.iter().all(|&x| x == 0) => {
                return Some((axis, Profile::Ramp));
            }
            _ => return None,
        };
        let step = Profile::Step([ramp_first, !ramp_first].map(Scalar::Bool));
        is_position(&number, offset).then_some((axis, step))
    }

    /// A map of steps and constants.
    fn of_steps(&mut self, node: &Node) -> Option<(usize, Profile)> {
        let (mut keys, mut inputs) = (None, Vec::new());
        for &x in &node.inputs {
            let sides = match fill(self.graph, x) {
                Some(number) => [number; 2],
                None => match self.profile(x)? {
                    (axis, Profile::Step(sides)) if *keys.get_or_insert(axis) == axis => sides,
                    _ => return None,
                },
            };
            inputs.push(Tensor::from_scalars(self.graph[x].ty.dtype, vec![2], sides));
        }
        let sides = reference::apply(&node.op, &inputs, node.ty.dtype, &[2], &[]).ok()?;
        Some((keys?, Profile::Step([sides.get(0), sides.get(1)])))
    }

    /// The step that a constant matrix has in the row that each position picks.
    fn table(&self, table: Value, rows: &[i64]) -> Option<Profile> {
        let Op::Const(constant) = &self.graph[table].op else {
            return None;
        };
        let (table, size) = (&constant.0, constant.0.dtype().size());
        let &[height, width @ (2..)] = table.shape() else {
            return None;
        };
        if !is_position(rows, 0) || rows.len() > height.min(width) {
            return None;
        }

        let (seen, hidden) = table.bytes()[..2 * size].split_at(size);
        let (seen, hidden) = (seen.repeat(width), hidden.repeat(width));
        let lines = table.bytes().chunks(width * size).take(rows.len());
        let mut sides = lines
            .zip(1..)
            .map(|(line, count)| line.split_at(count * size));
        (sides.all(|(before, after)| seen.starts_with(before) && hidden.starts_with(after)))
            .then(|| Profile::Step([table.get(0), table.get(1)]))
    }
}
