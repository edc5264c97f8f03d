//! Gives each value a view, and makes a step of each node that computes.

use std::collections::{BTreeSet, HashMap};

use pteron_graph::{Branch, Dim, Formula, Graph, Node, Op, Origin, Result, Symbol, Type, Value};

use super::in_place::scatters_in_place;
use super::{Buffer, Constants, Pause, Plan, Step, Storage, View, Workload, parts};
use crate::{Access, Budget, Layout, Target};

/// A constant that repeats its elements is written out only up to this many.
const MAX_SPREAD: usize = 1 << 20;

/// Each slice of a chain adds to its offset. Past this, a copy starts the sum afresh.
const MAX_OFFSET_COMPLEXITY: usize = 256;

/// A message names no more inputs than this as the cause of a failure.
const MAX_SUSPECTS: usize = 4;

pub(crate) fn schedule(
    graph: &Graph,
    target: &Target,
    constants: &mut Constants,
    budget: Budget<'_>,
) -> Result<Plan> {
    let mut scheduler = Scheduler {
        plan: Plan {
            symbols: graph.symbols().clone(),
            steps: Vec::new(),
            pauses: Vec::new(),
            buffers: Vec::new(),
            outputs: Vec::new(),
            workload: Workload::default(),
        },
        constants,
        views: Vec::new(),
        sources: Vec::new(),
        copies: HashMap::new(),
        parts: parts::written_in_place(graph, target),
        wholes: HashMap::new(),
        graph,
        origin: Origin::default(),
        target,
        budget,
    };
    let (in_place, uses) = (scatters_in_place(graph), graph.use_counts());
    for (value, node) in graph.nodes() {
        scheduler.add(value, node, in_place.contains(&value))?;
        if let Some(&source) = node.inputs.first()
            && uses[source.index()] == 1
            && (target.may_join)(&graph[source].op, &node.op)
        {
            scheduler.join(source, value);
        }
    }
    scheduler.origin = Origin::default();
    scheduler.finish();
    scheduler.plan.workload = Workload::of(&scheduler.plan.steps);
    Ok(scheduler.plan)
}

struct Scheduler<'a> {
    plan: Plan,
    constants: &'a mut Constants,
    /// Where each value is.
    views: Vec<View<Dim>>,
    /// Some of the inputs that each value's elements depend on.
    sources: Vec<BTreeSet<usize>>,
    /// The dense copy of each view that has needed one.
    copies: HashMap<(View<Dim>, Option<Branch>), View<Dim>>,
    parts: HashMap<Value, (Value, Layout<Dim>)>,
    /// The buffer of each concatenation that has been begun.
    wholes: HashMap<Value, View<Dim>>,
    graph: &'a Graph,
    origin: Origin,
    target: &'a Target,
    budget: Budget<'a>,
}

impl Scheduler<'_> {
    fn add(&mut self, value: Value, node: &Node, in_place: bool) -> Result<()> {
        self.origin = node.origin.clone();
        let mut sources = self.sources_of(&node.inputs);
        let view = match &node.op {
            Op::Input(input) => {
                sources.insert(*input);
                dense(Storage::Input(*input), &node.ty)
            }
            Op::Const(constant) => {
                dense(Storage::Constant(self.constants.number(constant)), &node.ty)
            }
            Op::State(slot) => dense(Storage::State(*slot), &node.ty),
            Op::Store(_) => self.views[node.inputs[0].index()].clone(),
            Op::Read(symbol) => self.pause(node, *symbol),
            Op::If(symbol) => self.branch(node, *symbol),
            Op::Scatter { .. } => self.scatter(node, in_place)?,
            Op::Concat { axis } => self.concat(value, *axis),
            op if op.is_view() => self.view(node)?,
            _ => self.compute(value, node)?,
        };
        self.views.push(view);
        self.sources.push(sources);
        Ok(())
    }

    /// Marks two values' steps as a pair, if nothing comes between them.
    fn join(&mut self, first: Value, second: Value) {
        let count = self.plan.steps.len();
        let paused = (self.plan.pauses.last()).is_some_and(|pause| pause.steps + 1 >= count);
        if let [.., before, after] = &mut self.plan.steps[..]
            && [&before.output, &after.output] == [first, second].map(|x| &self.views[x.index()])
            && after.inputs[0] == before.output
            && before.origin.branch == after.origin.branch
            && !paused
        {
            before.joins_next = true;
            for view in before.inputs.clone() {
                self.touch(&view, count - 1);
            }
        }
    }

    /// Reads all that the call gives or stores out of the state, and only then writes the state.
    fn finish(&mut self) {
        let (graph, mut stores) = (self.graph, Vec::new());
        for &output in graph.outputs() {
            let view = self.views[output.index()].clone();
            let Op::Store(slot) = graph[output].op else {
                let view = self.in_buffer(view, usize::MAX);
                self.plan.outputs.push(view);
                continue;
            };
            let place = dense(Storage::State(slot), &graph[output].ty);
            match view.storage {
                Storage::State(own) if own == slot && view.layout.allows(Access::Dense) => {}
                Storage::State(_) => stores.push((self.copy(view), place)),
                _ => stores.push((view, place)),
            }
        }
        for (view, place) in stores {
            self.copy_into(view, place);
        }
    }

    /// The same elements where the host can read them, until a step.
    fn in_buffer(&mut self, mut view: View<Dim>, until: usize) -> View<Dim> {
        if !(matches!(view.storage, Storage::Buffer(_)) && view.layout.allows(Access::Dense)) {
            view = self.copy(view);
        }
        self.touch(&view, until);
        view
    }

    fn pause(&mut self, node: &Node, symbol: Symbol) -> View<Dim> {
        let value = self.views[node.inputs[0].index()].clone();
        let view = self.in_buffer(value, self.plan.steps.len());
        self.plan.pauses.push(Pause {
            symbol,
            suspects: self.sources_of(&node.inputs).into_iter().collect(),
            view: view.clone(),
            branch: self.origin.branch,
            steps: self.plan.steps.len(),
            buffers: self.plan.buffers.len(),
        });
        view
    }

    fn branch(&mut self, node: &Node, condition: Symbol) -> View<Dim> {
        let result = self.buffer(&node.ty);
        for (input, taken) in node.inputs.iter().zip([true, false]) {
            let view = self.views[input.index()].clone();
            let place = dense(
                result.storage,
                &Type::new(view.dtype, view.layout.shape.clone()),
            );
            self.origin.branch = Some(Branch { condition, taken });
            self.copy_into(view, place);
        }
        result
    }

    fn scatter(&mut self, node: &Node, in_place: bool) -> Result<View<Dim>> {
        let mut inputs = self.operands(node)?;
        let mut data = inputs.remove(0);
        if !in_place || matches!(data.storage, Storage::Input(_) | Storage::Constant(_)) {
            data = self.copy(data);
        }

        // A view now stands for other contents than when it was copied.
        self.copies = HashMap::new();
        self.step(node.op.clone(), inputs, data.clone(), &node.inputs[2..]);
        Ok(data)
    }

    fn view(&mut self, node: &Node) -> Result<View<Dim>> {
        let mut source = self.views[node.inputs[0].index()].clone();
        if source.layout.offset.complexity() > MAX_OFFSET_COMPLEXITY {
            source = self.densify(source)?;
        }
        if let Some(layout) = source.layout.through(&node.op, &node.ty.shape) {
            return Ok(View { layout, ..source });
        }
        Ok(dense(self.densify(source)?.storage, &node.ty))
    }

    fn concat(&mut self, value: Value, axis: usize) -> View<Dim> {
        let (graph, whole) = (self.graph, self.whole(value));
        for (part, layout) in parts::places(graph, &graph[value], axis) {
            if !self.parts.contains_key(&part) {
                let place = View { layout, ..whole };
                self.copy_into(self.views[part.index()].clone(), place);
            }
        }
        whole
    }

    fn whole(&mut self, concatenation: Value) -> View<Dim> {
        if !self.wholes.contains_key(&concatenation) {
            let buffer = self.buffer(&self.graph[concatenation].ty);
            self.wholes.insert(concatenation, buffer);
        }
        self.wholes[&concatenation].clone()
    }

    /// A node's inputs, in layouts that its kernel reads.
    fn operands(&mut self, node: &Node) -> Result<Vec<View<Dim>>> {
        let view = |x: &Value| self.views[x.index()].clone();
        let mut inputs: Vec<_> = node.inputs.iter().map(view).collect();
        for position in 0..inputs.len() {
            let access = (self.target.access)(&node.op, &inputs, position);
            if !inputs[position].layout.allows(access) {
                inputs[position] = self.densify(inputs[position].clone())?;
            }
        }
        Ok(inputs)
    }

    fn compute(&mut self, value: Value, node: &Node) -> Result<View<Dim>> {
        let inputs = self.operands(node)?;
        let output = match self.parts.get(&value).cloned() {
            Some((whole, layout)) => View {
                layout,
                ..self.whole(whole)
            },
            None => self.buffer(&node.ty),
        };
        let unchecked = usize::from(matches!(node.op, Op::Gather { .. }));
        self.step(
            node.op.clone(),
            inputs,
            output.clone(),
            &node.inputs[unchecked..],
        );
        Ok(output)
    }

    /// A dense view of the same elements. A constant is rearranged now, unless that makes it vast.
    fn densify(&mut self, view: View<Dim>) -> Result<View<Dim>> {
        let key = (view.clone(), self.origin.branch);
        if let Some(copy) = self.copies.get(&key) {
            return Ok(copy.clone());
        }
        let copy = match view.as_constant() {
            Some((constant, layout))
                if layout.element_count()
                    <= self.constants.tensors[constant].len().max(MAX_SPREAD) =>
            {
                let copy = self.constants.rearrange((constant, layout), self.budget)?;
                dense(
                    Storage::Constant(copy),
                    &Type::new(view.dtype, view.layout.shape),
                )
            }
            _ => self.copy(view),
        };
        self.copies.insert(key, copy.clone());
        Ok(copy)
    }

    fn copy(&mut self, view: View<Dim>) -> View<Dim> {
        let output = self.buffer(&Type::new(view.dtype, view.layout.shape.clone()));
        self.copy_into(view, output.clone());
        output
    }

    fn copy_into(&mut self, view: View<Dim>, output: View<Dim>) {
        let copy = Op::Map(Formula::identity(view.dtype));
        self.step(copy, vec![view], output, &[]);
    }

    /// `checked` are the inputs whose values the step can refuse.
    fn step(&mut self, op: Op, inputs: Vec<View<Dim>>, output: View<Dim>, checked: &[Value]) {
        for view in inputs.iter().chain([&output]) {
            self.touch(view, self.plan.steps.len());
        }
        self.plan.steps.push(Step {
            op,
            inputs,
            output,
            origin: self.origin.clone(),
            suspects: self.sources_of(checked).into_iter().collect(),
            joins_next: false,
        });
    }

    /// Keeps a view's buffer alive through a step.
    fn touch(&mut self, view: &View<Dim>, step: usize) {
        if let Storage::Buffer(buffer) = view.storage {
            let last_use = &mut self.plan.buffers[buffer].last_use;
            *last_use = step.max(*last_use);
        }
    }

    fn buffer(&mut self, ty: &Type) -> View<Dim> {
        self.plan.buffers.push(Buffer {
            dtype: ty.dtype,
            shape: ty.shape.clone(),
            branch: self.origin.branch,
            first_use: self.plan.steps.len(),
            last_use: 0,
        });
        dense(Storage::Buffer(self.plan.buffers.len() - 1), ty)
    }

    fn sources_of(&self, values: &[Value]) -> BTreeSet<usize> {
        let all: BTreeSet<_> = values
            .iter()
            .flat_map(|x| &self.sources[x.index()])
            .collect();
        all.into_iter().copied().take(MAX_SUSPECTS).collect()
    }
}

fn dense(storage: Storage, ty: &Type) -> View<Dim> {
    View {
        storage,
        dtype: ty.dtype,
        layout: Layout::dense(&ty.shape),
    }
}
