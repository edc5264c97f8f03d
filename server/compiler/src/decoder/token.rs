//! Reduces a program to what it does with one token: a graph of fixed shapes, without state.
//!
//! State must be a cache. A call writes the entry at its position and no other, so by induction entry
//! `t` is what the call at `t` wrote. Views and maps of such a history are applied to the one entry
//! before it is cached, and only attention that hides the later entries may read the result.

use pteron_graph::{Attention, Builder, Dim, Error, Graph, Node, Op, Result, Type, Value};
use pteron_tensor::{DType, Tensor};

use super::positions::{Positions, is_position};
use super::{DecoderInput, mask};
use crate::Layout;
use crate::pattern::fill;

/// The graph from a token and its place to its `F32` logits, and the floats that it caches for a token.
pub(super) fn run(graph: &Graph, positions: &Positions<'_>) -> Result<(Graph, usize)> {
    let mut reducer = Reducer::new(graph, positions)?;
    for (value, node) in graph.nodes() {
        // An error counts only if the logits come to depend on its node.
        let form = match reducer.inputs(node) {
            Ok(inputs) => (reducer.add(value, node, inputs)).map_err(|e| e.at(&node.origin)),
            Err(error) => Err(error),
        };
        reducer.forms.push(form);
    }

    let Form::Plain(logits) = reducer.forms[graph.outputs()[0].index()].clone()? else {
        return Err(Error::unsupported("its first output is its state"));
    };
    if let Some(&write) = reducer.unstored.first() {
        return Err(
            Error::unsupported("the cache does not keep this write").at(&graph[write].origin)
        );
    }
    let mut g = reducer.g;
    let logits = g.cast(logits, DType::F32)?;
    let logits = g.reshape_unchecked(logits, &[Dim::product(&g.shape(logits))])?;
    Ok((g.finish(&[logits]), reducer.cached))
}

#[derive(Clone)]
enum Form {
    Plain(Value),
    /// State that this call has yet to write.
    Stale(Whole),
    History(History),
}

/// All of a slot of the state, in some order.
#[derive(Clone)]
struct Whole {
    slot: usize,
    layout: Layout<Dim>,
}

/// A tensor with an entry for each position up to the token's. Any entries after that are garbage.
#[derive(Clone)]
struct History {
    /// This token's, with size 1 along the axis.
    entry: Value,
    axis: usize,
    /// The slot and the scatter that wrote it, as long as this is all of that slot.
    written: Option<(Whole, Value)>,
}

struct Reducer<'a> {
    graph: &'a Graph,
    positions: &'a Positions<'a>,
    g: Builder,
    forms: Vec<Result<Form>>,
    token: Value,
    place: Value,
    position: Value,
    /// The scatters into state whose results have not been seen stored.
    unstored: Vec<Value>,
    cached: usize,
}

impl<'a> Reducer<'a> {
    fn new(graph: &'a Graph, positions: &'a Positions<'a>) -> Result<Self> {
        let mut g = Builder::new();
        let mut input = |input: DecoderInput, shape: &[Dim]| {
            g.push(
                Op::Input(input as usize),
                Vec::new(),
                Type::new(DType::I64, shape),
            )
        };
        let token = input(DecoderInput::Tokens, &[])?;
        let place = input(DecoderInput::Places, &[1.into(), 2.into()])?;
        let position = g.slice(place, 1, 1, 1, 1)?;
        Ok(Self {
            position: g.reshape_unchecked(position, &[])?,
            forms: Vec::new(),
            unstored: Vec::new(),
            cached: 0,
            graph,
            positions,
            g,
            token,
            place,
        })
    }

    /// Attention's mask is proved and not computed, so it is left out if the keys are a history.
    fn inputs(&self, node: &Node) -> Result<Vec<Form>> {
        let form = |x: &Value| self.forms[x.index()].clone();
        match node.op {
            Op::Attention(_) if matches!(form(&node.inputs[1]), Ok(Form::History(_))) => {
                node.inputs[..3].iter().map(form).collect()
            }
            // A number that is spread over a history has no fixed shape, and needs none.
            Op::Map(_) if (node.inputs.iter()).any(|x| matches!(form(x), Ok(Form::History(_)))) => {
                let varying = node
                    .inputs
                    .iter()
                    .filter(|&&x| fill(self.graph, x).is_none());
                varying.map(form).collect()
            }
            _ => node.inputs.iter().map(form).collect(),
        }
    }

    fn add(&mut self, value: Value, node: &Node, inputs: Vec<Form>) -> Result<Form> {
        if node.origin.branch.is_some() || matches!(node.op, Op::If(_)) {
            return Err(Error::unsupported("it depends on a condition"));
        }
        self.g.set_origin(node.origin.clone());
        let plain = inputs.iter().map(|form| match form {
            Form::Plain(x) => Some(*x),
            _ => None,
        });

        let form = match (&node.op, &inputs[..]) {
            (&Op::State(slot), _) => {
                let layout = Layout::dense(&node.ty.shape);
                Some(Form::Stale(Whole { slot, layout }))
            }
            (&Op::Store(slot), [form]) => {
                if let Form::History(History {
                    written: Some((whole, write)),
                    ..
                }) = form
                    && whole.slot == slot
                    && whole.layout.allows(crate::Access::Dense)
                {
                    self.unstored.retain(|other| other != write);
                }
                Some(form.clone())
            }
            (_, [Form::Stale(whole)]) => whole.through(node).map(Form::Stale),
            (Op::Scatter { combine: None, .. }, [Form::Stale(whole), Form::Plain(entry), ..]) => {
                Some(Form::History(self.write(value, node, whole, *entry)?))
            }
            (op, [Form::History(history)]) if op.is_view() => {
                self.view_history(node, history)?.map(Form::History)
            }
            (Op::Map(_), [Form::History(first), ..]) => {
                self.map_histories(node, first.axis)?.map(Form::History)
            }
            (Op::Attention(attention), [Form::Plain(q), Form::History(k), Form::History(v)]) => {
                Some(Form::Plain(self.attend(node, attention, *q, [k, v])?))
            }
            _ => match plain.collect() {
                Some(inputs) => Some(Form::Plain(self.plain(node, inputs)?)),
                None => None,
            },
        };
        form.ok_or_else(|| Error::unsupported("it uses state other than as attention's cache"))
    }

    /// The node's shape, with 1 for the `axis` of a history.
    fn shape(&self, node: &Node, axis: Option<usize>) -> Result<Vec<Dim>> {
        let size = |(index, dim)| match Some(index) == axis {
            true => Some(Dim::ONE),
            false => self.positions.fixed(dim).map(Dim::from),
        };
        let shape: Option<_> = node.ty.shape.iter().enumerate().map(size).collect();
        shape.ok_or_else(|| Error::unsupported("its shape depends on the position"))
    }

    fn plain(&mut self, node: &Node, inputs: Vec<Value>) -> Result<Value> {
        let shape = self.shape(node, None)?;
        match &node.op {
            &Op::Input(input) => {
                let given = if input == 0 {
                    self.token
                } else {
                    self.position
                };
                let given = self.g.cast(given, node.ty.dtype)?;
                self.g.reshape_unchecked(given, &shape)
            }
            Op::Read(_) => Ok(inputs[0]),
            Op::Size(dim) => self.size(dim),
            &Op::Slice {
                axis,
                ref start,
                step,
            } if self.positions.fixed(start).is_none() => {
                let mut index = self.size(start)?;
                if !shape[axis].is_one() {
                    let steps = self.g.iota(&shape[axis])?;
                    let steps = self.g.mul(steps, Dim::from(step))?;
                    index = self.g.add(steps, index)?;
                }
                let index = self.g.reshape_unchecked(index, &shape[axis..=axis])?;
                let table = self.g.move_axis(inputs[0], axis, 0)?;
                let rows = self.g.gather(table, &[index], false)?;
                self.g.move_axis(rows, 0, axis)
            }
            op if op.is_view() => self.view(op, inputs[0], &shape),
            op => self
                .g
                .push(op.clone(), inputs, Type::new(node.ty.dtype, shape)),
        }
    }

    fn size(&mut self, dim: &Dim) -> Result<Value> {
        let sizes = self.positions.size(dim);
        if let Some(size) = self.positions.fixed(dim) {
            self.g.scalar(DType::I64, size)
        } else if is_position(&sizes, 0) {
            Ok(self.position)
        } else {
            let table = self
                .g
                .constant(Tensor::from_vec(vec![sizes.len()], sizes.to_vec()))?;
            self.g.gather(table, &[self.position], false)
        }
    }

    /// With one token, many views move nothing, and become reshapes that merge.
    fn view(&mut self, op: &Op, x: Value, shape: &[Dim]) -> Result<Value> {
        let old = self.g.shape(x);
        match op {
            Op::Permute(order) if !order.iter().filter(|&&a| !old[a].is_one()).is_sorted() => {
                self.g.permute(x, order)
            }
            Op::Broadcast => self.g.broadcast_unchecked(x, shape),
            &Op::Slice {
                axis,
                ref start,
                step,
            } if old != shape => {
                let start = self.positions.size(start)[0];
                self.g.slice(x, axis, start, &shape[axis], step)
            }
            _ => self.g.reshape_unchecked(x, shape),
        }
    }

    fn write(&mut self, value: Value, node: &Node, whole: &Whole, entry: Value) -> Result<History> {
        let mut axes = Vec::new();
        for (axis, &index) in node.inputs[2..].iter().enumerate() {
            let single = self.positions.fixed(&self.graph[index].ty.element_count()) == Some(1);
            match self.positions.number(index).filter(|_| single) {
                Some(zeros) if node.ty.shape[axis].is_one() && zeros.iter().all(|&x| x == 0) => {}
                index => axes.push(index.filter(|index| is_position(index, 0)).map(|_| axis)),
            }
        }
        let [Some(axis)] = axes[..] else {
            return Err(Error::unsupported(
                "it writes state elsewhere than at the token's position",
            ));
        };

        self.unstored.push(value);
        let shape = self.shape(node, Some(axis))?;
        let entry = self.g.reshape_unchecked(entry, &shape)?;
        let written = Some((whole.clone(), value));
        Ok(History {
            entry,
            axis,
            written,
        })
    }

    fn view_history(&mut self, node: &Node, history: &History) -> Result<Option<History>> {
        let Some(axis) = self.positions.follow(node, history.axis) else {
            return Ok(None);
        };
        let shape = self.shape(node, Some(axis))?;
        let written = history.written.as_ref();
        Ok(Some(History {
            entry: self.view(&node.op, history.entry, &shape)?,
            written: written.and_then(|(whole, write)| Some((whole.through(node)?, *write))),
            axis,
        }))
    }

    fn map_histories(&mut self, node: &Node, axis: usize) -> Result<Option<History>> {
        let (shape, mut entries) = (self.shape(node, Some(axis))?, Vec::new());
        for &x in &node.inputs {
            entries.push(match (&self.forms[x.index()], fill(self.graph, x)) {
                (Ok(Form::History(history)), _) if history.axis == axis => history.entry,
                (_, Some(number)) => {
                    let number = self.g.scalar(self.graph[x].ty.dtype, number)?;
                    self.g.broadcast_to(number, &shape)?
                }
                _ => return Ok(None),
            });
        }
        let entry = (self.g).push(node.op.clone(), entries, Type::new(node.ty.dtype, shape))?;
        let written = None;
        Ok(Some(History {
            entry,
            axis,
            written,
        }))
    }

    fn attend(
        &mut self,
        node: &Node,
        attention: &Attention,
        q: Value,
        histories: [&History; 2],
    ) -> Result<Value> {
        let shape = self.shape(node, None)?;
        let keys = self.positions.size(&self.graph[node.inputs[1]].ty.shape[1]);
        let sees_its_past = match node.inputs.get(3) {
            Some(&mask) => {
                keys.iter().zip(1..).all(|(&keys, needed)| keys >= needed)
                    && mask::is_causal(self.graph, self.positions, mask)
            }
            None => is_position(&keys, 1),
        };
        let is_one_query = shape[0].is_one() && shape[1].is_one() && !attention.causal;
        if !(sees_its_past && is_one_query && histories.iter().all(|history| history.axis == 1)) {
            return Err(Error::unsupported(
                "a token does not see exactly the tokens up to itself",
            ));
        }

        let mut entries = histories.map(|history| history.entry);
        if let [Some((k, copies)), Some((v, same))] = entries.map(|x| self.repeated_heads(x))
            && copies == same
        {
            for (entry, distinct) in entries.iter_mut().zip([k, v]) {
                let mut shape = self.g.shape(*entry);
                shape[2] = shape[2].floor_div(&copies);
                *entry = self.g.reshape_unchecked(distinct, &shape)?;
            }
        }

        let (scale, offset) = (attention.scale, self.cached);
        for entry in entries {
            let count = self.g.graph()[entry].ty.element_count().as_const();
            self.cached += count
                .filter(|&count| count > 0)
                .ok_or_else(|| Error::unsupported("its heads are empty"))?
                as usize;
        }
        let operands = [q, entries[0], entries[1]].map(|x| self.g.cast(x, DType::F32));
        let inputs = operands
            .into_iter()
            .chain([Ok(self.place)])
            .collect::<Result<_>>()?;
        let op = Op::CachedAttention { scale, offset };
        let result = self.g.push(op, inputs, Type::new(DType::F32, shape))?;
        self.g.cast(result, node.ty.dtype)
    }

    /// The distinct heads and how often each is repeated, if the program has spread them out.
    fn repeated_heads(&self, entry: Value) -> Option<(Value, Dim)> {
        let graph = self.g.graph();
        let source = |x: Value, op| (graph[x].op == op).then(|| graph[x].inputs[0]);
        let spread = source(entry, Op::Reshape).unwrap_or(entry);
        let distinct = source(spread, Op::Broadcast)?;

        let (small, large) = (&graph[distinct].ty.shape, &graph[spread].ty.shape);
        let axis = (0..small.len()).find(|&axis| small[axis] != large[axis])?;
        let is_head = small[axis + 1..] == large[axis + 1..]
            && Dim::product(&small[axis + 1..]) == graph[entry].ty.shape[3];
        is_head.then(|| (distinct, large[axis].clone()))
    }
}

impl Whole {
    fn through(&self, view: &Node) -> Option<Self> {
        let rearranges = matches!(view.op, Op::Reshape | Op::Permute(_));
        let layout = self
            .layout
            .through(&view.op, &view.ty.shape)
            .filter(|_| rearranges)?;
        Some(Self { layout, ..*self })
    }
}
