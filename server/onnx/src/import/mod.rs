//! Runs a model's nodes on graph values.

mod control;
mod half;

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem;
use std::rc::Rc;

use pteron_graph::limits::{MAX_INSTRUCTIONS, MAX_NESTING, check_limit};
use pteron_graph::{Builder, Error, ErrorKind, Origin, Result, Value};

use self::half::Unrounded;
use crate::call::{Call, Item};
use crate::contents::Contents;
use crate::families;
use crate::format::{Attribute, Function, Graph, Model, Node, STANDARD, damaged};

/// The operators that have subgraphs.
pub(crate) const CONTROL: [&str; 3] = ["If", "Loop", "Scan"];

/// This many operands, or entries of a list, or bytes of a name, cost as much as a node.
const UNITS_PER_NODE: usize = 1024;

/// The entries of all the sequences that one import makes. A change to a sequence copies it.
const MAX_ENTRIES: usize = 1 << 23;

/// The model's signature must have found nothing unsupported.
pub(crate) fn run(g: &mut Builder, model: &Model, inputs: Vec<Value>) -> Result<Vec<Value>> {
    let contents = RefCell::default();
    let mut importer = Importer {
        g,
        model,
        contents: &contents,
        frame: Frame::default(),
        unrounded: Unrounded::default(),
        depth: 0,
        work: 0,
        entries: 0,
    };
    let outputs = importer.graph(&model.graph, inputs.into_iter().map(Item::Tensor).collect())?;
    outputs.iter().map(Item::tensor).collect()
}

type Attributes<'a> = Vec<(&'a str, &'a Attribute)>;

/// What the main graph, or one call of a function, can see.
#[derive(Default)]
struct Frame<'a> {
    /// The values of each enclosing graph, from the outermost.
    scopes: Vec<HashMap<&'a str, Item>>,
    attributes: Attributes<'a>,
}

struct Importer<'a> {
    g: &'a mut Builder,
    model: &'a Model,
    contents: &'a RefCell<Contents>,
    frame: Frame<'a>,
    unrounded: Unrounded,
    depth: usize,
    work: usize,
    entries: usize,
}

impl<'a> Importer<'a> {
    fn graph(&mut self, graph: &'a Graph, inputs: Vec<Item>) -> Result<Vec<Item>> {
        check_limit(self.depth, MAX_NESTING, "levels of subgraphs and functions")?;
        if inputs.len() != graph.inputs.len() {
            let (given, taken) = (inputs.len(), graph.inputs.len());
            return Err(damaged(format!(
                "a graph takes {taken} inputs, but is given {given}"
            )));
        }
        self.pay(UNITS_PER_NODE)?;

        self.depth += 1;
        self.frame.scopes.push(HashMap::new());
        let outputs = self.in_new_scope(graph, inputs);
        self.frame.scopes.pop();
        self.depth -= 1;
        outputs
    }

    fn in_new_scope(&mut self, graph: &'a Graph, inputs: Vec<Item>) -> Result<Vec<Item>> {
        for (name, tensor) in &graph.initializers {
            let constant = self.g.constant(tensor.clone())?;
            self.define(name, Item::Tensor(constant))?;
        }
        for (port, item) in graph.inputs.iter().zip(inputs) {
            self.define(&port.name, item)?;
        }
        for node in &graph.nodes {
            self.g.set_origin(Origin {
                operator: node.label.clone(),
                instruction: None,
                branch: None,
            });
            self.node(node).map_err(|error| error.at(&node.label))?;
        }
        graph.outputs.iter().map(|x| self.find(&x.name)).collect()
    }

    fn node(&mut self, node: &'a Node) -> Result<()> {
        let inputs = node.inputs.iter().map(|name| self.find(name));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        let is_widened = self.unrounded.widen(self.g, node, &mut inputs)?;
        let attributes = self.attributes(node)?;

        let mut results = match self.model.functions.get(&node.function_key()) {
            Some(function) => self.function(function, inputs, attributes)?,
            None => self.operator(node, &Call::new(node, inputs, attributes, self.contents))?,
        };

        if is_widened {
            self.unrounded.round(self.g, &mut results)?;
        }

        let named = node.outputs.iter().enumerate();
        for (position, name) in named.filter(|(_, name)| !name.is_empty()) {
            let item = match results.get(position) {
                Some(&Item::Tensor(x)) => {
                    Item::Tensor(self.contents.borrow_mut().simplest(self.g, x)?)
                }
                Some(sequence @ Item::Sequence(_)) => sequence.clone(),
                _ => {
                    return Err(Error::unsupported(format!(
                        "output {position} is not supported"
                    )));
                }
            };
            self.define(name, item)?;
        }
        Ok(())
    }

    fn operator(&mut self, node: &Node, call: &Call<'a>) -> Result<Vec<Item>> {
        let results = match (&node.domain[..], &*node.operator) {
            (STANDARD, "If") => self.branch(call),
            (STANDARD, "Loop") => self.repeat(call),
            (STANDARD, "Scan") => self.scan(call),
            (domain, name) => match families::find(domain, name) {
                Some(lowering) => lowering(self.g, call),
                None => Err(Error::unsupported("the operator is not supported")),
            },
        }?;
        for result in &results {
            if let Item::Sequence(made) = result
                && Rc::strong_count(made) == 1
            {
                self.entries += made.len();
                check_limit(self.entries, MAX_ENTRIES, "entries of sequences")?;
            }
        }
        call.check_all_was_read().map(|()| results)
    }

    fn function(
        &mut self,
        function: &'a Function,
        mut inputs: Vec<Item>,
        mut attributes: Attributes<'a>,
    ) -> Result<Vec<Item>> {
        inputs.resize(function.body.inputs.len().max(inputs.len()), Item::Absent);
        attributes.extend(function.defaults.iter().map(|(k, v)| (&k[..], v)));
        let scopes = Vec::new();

        let caller = mem::replace(&mut self.frame, Frame { scopes, attributes });
        let outputs = self.graph(&function.body, inputs);
        self.frame = caller;
        outputs
    }

    /// A node's attributes, with those of its function's caller in place of references.
    fn attributes(&mut self, node: &'a Node) -> Result<Attributes<'a>> {
        let (mut resolved, mut size) = (Vec::new(), UNITS_PER_NODE);
        for (name, own) in &node.attributes {
            let mut given = |wanted: &str| {
                size += wanted.len();
                self.frame.attributes.iter().find(|(key, _)| *key == wanted)
            };
            let value = match own {
                Attribute::Reference(wanted) => match given(wanted) {
                    Some((_, Attribute::Graph(_))) => {
                        let message = "a graph as an attribute of a function is not supported";
                        return Err(Error::unsupported(message));
                    }
                    Some(&(_, value)) => value,
                    None => continue,
                },
                own => own,
            };
            size += name.len()
                + match value {
                    Attribute::Text(text) => text.len(),
                    Attribute::Floats(list) | Attribute::Ints(list) => list.bytes().len(),
                    Attribute::Texts(list) => list.len(),
                    _ => 0,
                };
            resolved.push((&name[..], value));
        }
        self.pay(size + node.outputs.len()).map(|()| resolved)
    }

    fn define(&mut self, name: &'a str, item: Item) -> Result<()> {
        self.pay_for_use(name, &item)?;
        if let Some(scope) = self.frame.scopes.last_mut() {
            scope.insert(name, item);
        }
        Ok(())
    }

    fn find(&mut self, name: &str) -> Result<Item> {
        let found = self.frame.scopes.iter().rev().find_map(|x| x.get(name));
        let item = match found {
            _ if name.is_empty() => Item::Absent,
            Some(item) => item.clone(),
            None => return Err(damaged(format!("nothing gives the value {name:?}"))),
        };
        self.pay_for_use(name, &item).map(|()| item)
    }

    fn pay_for_use(&mut self, name: &str, item: &Item) -> Result<()> {
        let length = match item {
            Item::Sequence(tensors) => tensors.len(),
            _ => 0,
        };
        self.pay(size_of::<Item>() + name.len() + length)
    }

    /// Loops and functions run their nodes many times, and not each of those asks the builder for one.
    fn pay(&mut self, units: usize) -> Result<()> {
        self.work += units;
        if self.work / UNITS_PER_NODE > 2 * MAX_INSTRUCTIONS {
            let limit = 2 * MAX_INSTRUCTIONS;
            let message =
                format!("loops and functions unroll to more than the limit of {limit} nodes");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        Ok(())
    }
}
