use std::collections::{BTreeMap, HashMap};
use std::slice;
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use pteron_graph::limits::node_limit;
use pteron_graph::{
    Axis, Builder, Dim, Error, ErrorKind, Graph, MethodMeta, Reading, Result, Value, ValueMeta,
};

use crate::format::{self, Model};
use crate::{import, signature};

/// A parsed ONNX file, with its own copy of each constant. It has one method, `forward`.
pub struct Program {
    model: Model,
    meta: MethodMeta,
    /// The shapes that the first graph is built for, if any were found that the model takes.
    examples: Option<Vec<Vec<usize>>>,
    /// What the search for those gave, until a load takes it.
    first: Mutex<Option<Result<Graph>>>,
    node_limit: usize,
}

/// What an import gives.
enum Built {
    Whole(Graph),
    /// A guess of a read was wrong. The graph only learns the reads of a call, for the next import.
    Probe(Graph),
}

impl Program {
    /// Reads a model, given its [`external_files`](crate::external_files) and bounds for its axes by name.
    ///
    /// A sound model parses even if it can't run: see [`MethodMeta::unsupported`].
    pub fn parse(
        file: &Bytes,
        external: &HashMap<String, Bytes>,
        bounds: &BTreeMap<String, usize>,
    ) -> Result<Self> {
        let model = format::read(file, external)?;
        let mut program = Self {
            meta: signature::describe(&model, bounds)?,
            model,
            examples: None,
            first: Mutex::default(),
            node_limit: node_limit(file.len() + external.values().map(Bytes::len).sum::<usize>()),
        };
        if program.meta.unsupported.is_empty() {
            program.find_examples();
        }
        Ok(program)
    }

    /// A file does not say which sizes its dynamic axes may have, so this tries the usual ones.
    fn find_examples(&mut self) {
        let mut candidates = [(2, 64), (1, 64), (1, 256), (1, 1)]
            .map(|(batch, length)| typical_shapes(&self.meta, batch, length))
            .to_vec();
        candidates.dedup();

        let can_vary = candidates.len() > 1;
        for shapes in candidates {
            let first = match self.build(&shapes, &[]) {
                Ok(Built::Whole(graph)) => {
                    self.learn_outputs(&graph);
                    Ok(graph)
                }
                Ok(Built::Probe(graph)) => Ok(graph),
                Err(error) if error.kind() == ErrorKind::InvalidInput && can_vary => continue,
                // No shape would mend it. The load reports it.
                Err(error) => Err(error),
            };
            self.first = Mutex::new(Some(first));
            self.examples = Some(shapes);
            return;
        }
    }

    /// Files often leave out the shape of an output, or give the one that it had at export.
    fn learn_outputs(&mut self, graph: &Graph) {
        for (meta, &x) in self.meta.outputs.iter_mut().zip(graph.outputs()) {
            let (ValueMeta::Tensor(meta), ty) = (meta, &graph[x].ty) else {
                continue;
            };
            meta.dtype = ty.dtype;
            meta.dim_order = (0..ty.rank()).collect();
            if meta.axes.len() != ty.rank() {
                meta.axes = vec![Axis::ANY; ty.rank()];
            }
            for (axis, dim) in meta.axes.iter_mut().zip(&ty.shape) {
                if *dim != Dim::from(axis.bound()) {
                    *axis = Axis::ANY;
                }
            }
        }
    }

    fn start(&self, examples: &[Vec<usize>]) -> Result<(Builder, Vec<Value>)> {
        let mut g = Builder::with_node_limit(self.node_limit);
        let inputs = self.meta.tensor_inputs().zip(examples);
        let inputs = inputs.map(|((_, input), shape)| g.input(input.dtype, &input.axes, shape));
        let inputs = inputs.collect::<Result<_>>()?;
        Ok((g, inputs))
    }

    fn build(&self, examples: &[Vec<usize>], reads: &[Reading]) -> Result<Built> {
        if !self.meta.unsupported.is_empty() {
            let missing = self.meta.unsupported.join("; ");
            return Err(Error::unsupported(format!("not supported: {missing}")));
        }
        let (mut g, inputs) = self.start(examples)?;
        g.set_reads(reads);
        match import::run(&mut g, &self.model, inputs) {
            Ok(outputs) => Ok(Built::Whole(g.finish(&outputs))),
            Err(error) if error.kind() == ErrorKind::InvalidInput && g.rests_on_a_guess() => {
                self.give_up(g).map(Built::Probe)
            }
            Err(error) => Err(error),
        }
    }

    /// A graph that serves no call. It learns what the call's reads are, for the next graph.
    fn give_up(&self, mut g: Builder) -> Result<Graph> {
        g.give_up()?;
        let outputs = self.meta.outputs.iter().map(|_| g.iota(0));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        Ok(g.finish(&outputs))
    }
}

/// An image gets sides that pooling can halve five times.
fn typical_shapes(meta: &MethodMeta, batch: usize, length: usize) -> Vec<Vec<usize>> {
    let shape = |axes: &[Axis]| {
        let size = |(position, axis): (usize, &Axis)| match *axis {
            Axis::Fixed(size) => size,
            Axis::UpTo(bound) if position == 0 => bound.min(batch),
            Axis::UpTo(bound) if axes.len() == 4 && length == 64 => bound.min(224),
            Axis::UpTo(bound) => bound.min(length),
        };
        axes.iter().enumerate().map(size).collect()
    };
    meta.tensor_inputs().map(|(_, x)| shape(&x.axes)).collect()
}

impl pteron_graph::Program for Program {
    fn methods(&self) -> &[MethodMeta] {
        slice::from_ref(&self.meta)
    }

    fn import(&self, _method: usize, examples: &[Vec<usize>], reads: &[Reading]) -> Result<Graph> {
        let (Built::Whole(graph) | Built::Probe(graph)) = self.build(examples, reads)?;
        Ok(graph)
    }

    fn first_graph(&self, method: usize) -> Result<Graph> {
        let built = (self.first.lock().unwrap_or_else(PoisonError::into_inner)).take();
        let graph = match (built, &self.examples) {
            (Some(built), _) => built,
            (None, Some(examples)) => self.import(method, examples, &[]),
            (None, None) => {
                (self.start(&typical_shapes(&self.meta, 1, 1))).and_then(|(g, _)| self.give_up(g))
            }
        };
        // Where nothing can vary, shapes that don't fit together are the file's fault.
        graph.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => Error::malformed(error.to_string()),
            _ => error,
        })
    }

    fn size_in_bytes(&self) -> usize {
        self.model.size_in_bytes
    }
}
