//! Gives each value a view, and makes a step of each node that computes.

use std::collections::{BTreeSet, HashMap};

use pteron_graph::{Dim, Formula, Graph, Node, Op, Origin, Result, Type, Value};
use pteron_tensor::Tensor;

use super::{Buffer, Plan, Step, Storage, View};
use crate::{Access, Budget, Layout, Target};

/// A message names no more inputs than this as the cause of a failure.
const MAX_SUSPECTS: usize = 4;

pub(crate) fn schedule(
    graph: &Graph,
    target: &Target,
    budget: Budget<'_>,
) -> Result<(Plan, Vec<Tensor>)> {
    let mut scheduler = Scheduler {
        plan: Plan {
            symbols: graph.symbols().clone(),
            steps: Vec::new(),
            buffers: Vec::new(),
            outputs: Vec::new(),
        },
        constants: Vec::new(),
        views: Vec::new(),
        sources: Vec::new(),
        copies: HashMap::new(),
        origin: Origin::default(),
        target,
        budget,
    };
    for (_, node) in graph.nodes() {
        scheduler.add(node)?;
    }
    for output in graph.outputs() {
        scheduler.add_output(*output);
    }
    Ok((scheduler.plan, scheduler.constants))
}

struct Scheduler<'a> {
    plan: Plan,
    constants: Vec<Tensor>,
    /// Where each value is.
    views: Vec<View<Dim>>,
    /// Some of the inputs that each value's elements depend on.
    sources: Vec<BTreeSet<usize>>,
    /// The dense copy of each view that has needed one.
    copies: HashMap<View<Dim>, View<Dim>>,
    origin: Origin,
    target: &'a Target,
    budget: Budget<'a>,
}

impl Scheduler<'_> {
    fn add(&mut self, node: &Node) -> Result<()> {
        self.origin = node.origin.clone();
        let mut sources = self.sources_of(&node.inputs);
        let view = match &node.op {
            Op::Input(input) => {
                sources.insert(*input);
                dense(Storage::Input(*input), &node.ty)
            }
            Op::Const(constant) => self.constant(constant.0.clone(), &node.ty),
            Op::Concat { axis } => self.concat(node, *axis),
            op if op.is_view() => self.view(node)?,
            _ => self.compute(node)?,
        };
        self.views.push(view);
        self.sources.push(sources);
        Ok(())
    }

    fn add_output(&mut self, output: Value) {
        let mut view = self.views[output.index()].clone();
        if !(matches!(view.storage, Storage::Buffer(_)) && view.layout.allows(Access::Dense)) {
            view = self.copy(view);
        }
        self.touch(&view, usize::MAX);
        self.plan.outputs.push(view);
    }

    fn view(&mut self, node: &Node) -> Result<View<Dim>> {
        let source = self.views[node.inputs[0].index()].clone();
        if let Some(layout) = source.layout.through(&node.op, &node.ty.shape) {
            return Ok(View { layout, ..source });
        }
        Ok(dense(self.densify(source)?.storage, &node.ty))
    }

    fn concat(&mut self, node: &Node, axis: usize) -> View<Dim> {
        let whole = self.buffer(&node.ty);
        let mut start = Dim::ZERO;
        for part in &node.inputs {
            let part = self.views[part.index()].clone();
            let mut place = whole.clone();
            place.layout.offset = &start * &whole.layout.strides[axis];
            place.layout.shape[axis] = part.layout.shape[axis].clone();
            start = start + &part.layout.shape[axis];
            self.copy_into(part, place);
        }
        whole
    }

    fn compute(&mut self, node: &Node) -> Result<View<Dim>> {
        let view = |x: &Value| self.views[x.index()].clone();
        let mut inputs: Vec<_> = node.inputs.iter().map(view).collect();
        for position in 0..inputs.len() {
            let access = (self.target.access)(&node.op, &inputs, position);
            if !inputs[position].layout.allows(access) {
                inputs[position] = self.densify(inputs[position].clone())?;
            }
        }

        let checked = match node.op {
            Op::Gather { .. } => &node.inputs[1..],
            Op::Scatter { .. } => &node.inputs[2..],
            _ => &node.inputs[..],
        };
        let suspects = self.sources_of(checked).into_iter().collect();
        let output = self.buffer(&node.ty);
        self.step(node.op.clone(), inputs, output.clone(), suspects);
        Ok(output)
    }

    /// A dense view of the same elements. A constant is rearranged now, unless that makes it larger.
    fn densify(&mut self, view: View<Dim>) -> Result<View<Dim>> {
        if let Some(copy) = self.copies.get(&view) {
            return Ok(copy.clone());
        }
        let copy = match view.as_constant() {
            Some((constant, layout))
                if layout.element_count() <= self.constants[constant].len() =>
            {
                (self.budget)(layout.element_count() * view.dtype.size())?;
                let tensor =
                    self.constants[constant].strided(layout.offset, &layout.shape, &layout.strides);
                self.constant(tensor, &Type::new(view.dtype, view.layout.shape.clone()))
            }
            _ => self.copy(view.clone()),
        };
        self.copies.insert(view, copy.clone());
        Ok(copy)
    }

    fn copy(&mut self, view: View<Dim>) -> View<Dim> {
        let output = self.buffer(&Type::new(view.dtype, view.layout.shape.clone()));
        self.copy_into(view, output.clone());
        output
    }

    fn copy_into(&mut self, view: View<Dim>, output: View<Dim>) {
        let copy = Op::Map(Formula::identity(view.dtype));
        self.step(copy, vec![view], output, Vec::new());
    }

    fn step(&mut self, op: Op, inputs: Vec<View<Dim>>, output: View<Dim>, suspects: Vec<usize>) {
        for view in inputs.iter().chain([&output]) {
            self.touch(view, self.plan.steps.len());
        }
        self.plan.steps.push(Step {
            op,
            inputs,
            output,
            origin: self.origin.clone(),
            suspects,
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
            first_use: self.plan.steps.len(),
            last_use: 0,
        });
        dense(Storage::Buffer(self.plan.buffers.len() - 1), ty)
    }

    fn constant(&mut self, tensor: Tensor, ty: &Type) -> View<Dim> {
        self.constants.push(tensor);
        dense(Storage::Constant(self.constants.len() - 1), ty)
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
