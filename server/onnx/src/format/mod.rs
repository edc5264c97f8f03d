//! An ONNX file as plain data that no longer depends on the file.

mod order;
mod proto;
mod tensors;

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use pteron_graph::limits::{Budget, MAX_INSTRUCTIONS, MAX_NAME, MAX_RANK, check_limit};
use pteron_graph::{Error, Result};
use pteron_tensor::{DType, Element, Tensor};

use self::tensors::Weights;
pub(crate) use self::tensors::element_type;

/// The domain of ONNX's own operators, which files may also leave empty.
pub(crate) const STANDARD: &str = "ai.onnx";

/// Attributes of one node.
pub(crate) const MAX_ATTRIBUTES: usize = 64;

/// The characters of a node's name that a message shows.
const SHOWN_NAME: usize = 160;

pub(crate) struct Model {
    pub(crate) graph: Graph,
    /// By [`Node::function_key`].
    pub(crate) functions: HashMap<String, Function>,
    /// What the file holds that could not be read into this form.
    pub(crate) unsupported: BTreeSet<&'static str>,
    pub(crate) size_in_bytes: usize,
}

pub(crate) struct Function {
    pub(crate) body: Graph,
    pub(crate) defaults: Vec<(String, Attribute)>,
}

pub(crate) struct Graph {
    /// Each comes after those that it reads.
    pub(crate) nodes: Vec<Node>,
    pub(crate) initializers: Vec<(String, Tensor)>,
    /// Without those that an initializer stands for.
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    /// The names that it reads from enclosing graphs.
    pub(crate) captures: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Port {
    pub(crate) name: String,
    /// ONNX's number for the type of its elements, if it is a tensor.
    pub(crate) element_type: Option<i64>,
    pub(crate) shape: Option<Vec<Size>>,
}

pub(crate) enum Size {
    Fixed(usize),
    /// With its name, which may be empty.
    Dynamic(String),
}

pub(crate) struct Node {
    pub(crate) domain: String,
    pub(crate) operator: String,
    overload: String,
    /// The opset of its domain, or 0 if the file names none.
    pub(crate) version: i64,
    /// What messages and profiles call it.
    pub(crate) label: Arc<str>,
    /// An empty name leaves an input or an output out.
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<String>,
    pub(crate) attributes: Vec<(String, Attribute)>,
}

pub(crate) enum Attribute {
    Float(f32),
    Int(i64),
    Text(String),
    Tensor(Tensor),
    Graph(Box<Graph>),
    /// A list is a vector, so that each trip of a loop makes the same constant of it and no copy.
    Floats(Tensor),
    Ints(Tensor),
    Texts(Vec<String>),
    /// In a function, the attribute of this name that the caller gave.
    Reference(String),
    /// Of a kind that no operator here takes.
    Other,
}

impl Node {
    pub(crate) fn function_key(&self) -> String {
        function_key(&self.domain, &self.operator, &self.overload)
    }

    pub(crate) fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|(_, value)| match value {
            Attribute::Graph(graph) => Some(&**graph),
            _ => None,
        })
    }
}

fn function_key(domain: &str, name: &str, overload: &str) -> String {
    format!("{domain}::{name}:{overload}")
}

/// A node with no name is known by its first output.
fn label(node: &proto::Node) -> String {
    let shown = |name: &str| String::from_iter(name.chars().take(SHOWN_NAME));
    let operator = shown(&node.op_type).escape_debug().to_string();
    match (&node.name[..], node.output.iter().find(|x| !x.is_empty())) {
        ("", Some(output)) => format!("{operator} (output {:?})", shown(output)),
        ("", None) => operator,
        (name, _) => format!("{operator} {:?}", shown(name)),
    }
}

pub(crate) fn damaged(what: impl Display) -> Error {
    Error::malformed(format!("the file is damaged: {what}"))
}

/// The files that hold a model's external data, as paths below its folder with `/` between their parts.
pub fn external_files(file: &Bytes) -> Result<BTreeSet<String>> {
    let model = decode(file, &Budget::for_input(file.len()))?;
    let (mut graphs, mut tensors): (Vec<_>, Vec<_>) = (model.graph.iter().collect(), Vec::new());
    let in_functions = model.functions.iter().flat_map(|function| {
        let of_nodes = function.node.iter().flat_map(|node| &node.attribute);
        of_nodes.chain(&function.attribute_proto)
    });

    let mut attributes: Vec<_> = in_functions.collect();
    while !(graphs.is_empty() && attributes.is_empty()) {
        for graph in graphs.drain(..) {
            tensors.extend(&graph.initializer);
            attributes.extend(graph.node.iter().flat_map(|node| &node.attribute));
        }
        for attribute in attributes.drain(..) {
            tensors.extend(attribute.t.as_deref());
            graphs.extend(attribute.g.as_deref());
        }
    }
    let locations = tensors.into_iter().map(tensors::location);
    locations.filter_map(Result::transpose).collect()
}

fn decode(file: &Bytes, budget: &Budget) -> Result<proto::Model> {
    let found = match &file[..] {
        [] => "it is empty",
        [_, _, _, _, b'E', b'T', b'0'..=b'9', b'0'..=b'9', ..] => {
            "it looks like an ExecuTorch program, whose name should end in .pte"
        }
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => "it is in ONNX Runtime's own format (.ort)",
        [b'P', b'K', 3, 4, ..] | [0x1f, 0x8b, ..] => "it is an archive or a PyTorch checkpoint",
        _ if file.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; run `git lfs pull`"
        }
        _ if file.trim_ascii_start().starts_with(b"<") => {
            "it looks like a web page; download the raw file"
        }
        _ => return proto::decode(file, budget),
    };
    Err(Error::malformed(format!("the file is not ONNX: {found}")))
}

pub(crate) fn read(file: &Bytes, external: &HashMap<String, Bytes>) -> Result<Model> {
    let budget = Budget::for_input(file.len());
    let model = decode(file, &budget)?;
    let of_model = opsets(model.opset_import);
    let mut reader = Reader {
        weights: Weights::new(external),
        model_opsets: &of_model,
        function_opsets: HashMap::new(),
        unsupported: BTreeSet::new(),
        node_count: 0,
    };

    // The opsets follow the graph, so a file can be cut short between the two.
    let graph = model.graph.filter(|_| !of_model.is_empty());
    let mut graph = reader.graph(graph.ok_or_else(|| damaged("it has no graph, or no opset"))?)?;
    // Outputs are found by name, so one that is listed twice is one output.
    let mut listed = BTreeSet::new();
    graph.outputs.retain(|x| listed.insert(x.name.clone()));
    let functions = model.functions.into_iter().map(|f| reader.function(f));
    let functions: HashMap<_, _> = functions.collect::<Result<_>>()?;

    let outermost = functions.values().map(|f| &f.body).chain([&graph]);
    let unknown = outermost.flat_map(|graph| &graph.captures).next();
    if let Some(name) = unknown.filter(|_| reader.unsupported.is_empty()) {
        return Err(damaged(format!("nothing gives the value {name:?}")));
    }
    Ok(Model {
        graph,
        functions,
        unsupported: reader.unsupported,
        size_in_bytes: reader.weights.size + budget.spent(),
    })
}

fn domain(name: String) -> String {
    if name.is_empty() {
        STANDARD.into()
    } else {
        name
    }
}

fn opsets(imports: Vec<proto::Opset>) -> HashMap<String, i64> {
    let entries = imports.into_iter();
    entries.map(|x| (domain(x.domain), x.version)).collect()
}

struct Reader<'a> {
    weights: Weights<'a>,
    model_opsets: &'a HashMap<String, i64>,
    function_opsets: HashMap<String, i64>,
    unsupported: BTreeSet<&'static str>,
    node_count: usize,
}

impl Reader<'_> {
    fn function(&mut self, function: proto::Function) -> Result<(String, Function)> {
        self.function_opsets = opsets(function.opset_import);
        let ports = |names: Vec<String>| {
            let port = |name| proto::ValueInfo { name, ty: None };
            names.into_iter().map(port).collect()
        };
        let body = self.graph(proto::Graph {
            node: function.node,
            input: ports(function.input),
            output: ports(function.output),
            ..Default::default()
        })?;
        let defaults = self.attributes(function.attribute_proto)?;
        let key = function_key(&domain(function.domain), &function.name, &function.overload);
        Ok((key, Function { body, defaults }))
    }

    fn graph(&mut self, mut graph: proto::Graph) -> Result<Graph> {
        if graph.sparse_initializer.is_some() {
            self.unsupported.insert("sparse initializers");
        }
        let stored: BTreeSet<_> = graph.initializer.iter().map(|x| &x.name).collect();
        graph.input.retain(|input| !stored.contains(&input.name));

        let mut initializers = Vec::new();
        for stored in graph.initializer {
            initializers.extend(self.tensor(&stored)?.map(|tensor| (stored.name, tensor)));
        }
        let nodes = graph.node.into_iter().map(|node| self.node(node));
        let mut graph = Graph {
            nodes: nodes.collect::<Result<_>>()?,
            initializers,
            inputs: graph.input.into_iter().map(port).collect::<Result<_>>()?,
            outputs: graph.output.into_iter().map(port).collect::<Result<_>>()?,
            captures: Vec::new(),
        };
        order::arrange(&mut graph)?;
        Ok(graph)
    }

    fn tensor(&mut self, stored: &proto::Tensor) -> Result<Option<Tensor>> {
        let dtype = element_type(stored.data_type.into());
        self.unsupported.extend(dtype.err());
        let read = |dtype| self.weights.read(stored, dtype);
        dtype.ok().map(read).transpose()
    }

    fn node(&mut self, node: proto::Node) -> Result<Node> {
        self.node_count += 1;
        check_limit(self.node_count, MAX_INSTRUCTIONS, "nodes")?;
        let length = node.domain.len() + node.op_type.len() + node.overload.len();
        check_limit(length, MAX_NAME, "bytes in the name of an operator")?;

        let label = label(&node).into();
        let domain = domain(node.domain);
        let version = (self.function_opsets.get(&domain)).or(self.model_opsets.get(&domain));
        Ok(Node {
            version: version.copied().unwrap_or(0),
            domain,
            operator: node.op_type,
            overload: node.overload,
            label,
            inputs: node.input,
            outputs: node.output,
            attributes: self.attributes(node.attribute)?,
        })
    }

    fn attributes(&mut self, stored: Vec<proto::Attribute>) -> Result<Vec<(String, Attribute)>> {
        check_limit(stored.len(), MAX_ATTRIBUTES, "attributes of a node")?;
        let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
        let attribute = |stored: proto::Attribute| {
            let length = stored.name.len() + stored.ref_attr_name.len();
            check_limit(length, MAX_NAME, "bytes in the name of an attribute")?;
            let value = match (stored.kind, stored.t, stored.g) {
                _ if !stored.ref_attr_name.is_empty() => Attribute::Reference(stored.ref_attr_name),
                (1, ..) => Attribute::Float(stored.f),
                (2, ..) => Attribute::Int(stored.i),
                (3, ..) => Attribute::Text(text(&stored.s)),
                (4, Some(t), _) => self.tensor(&t)?.map_or(Attribute::Other, Attribute::Tensor),
                (5, _, Some(graph)) => Attribute::Graph(self.graph(*graph)?.into()),
                (6, ..) => Attribute::Floats(vector(stored.floats)),
                (7, ..) => Attribute::Ints(vector(stored.ints)),
                (8, ..) => Attribute::Texts(stored.strings.iter().map(text).collect()),
                _ => Attribute::Other,
            };
            Ok((stored.name, value))
        };
        stored.into_iter().map(attribute).collect()
    }
}

fn vector<T: Element>(list: Vec<T>) -> Tensor {
    Tensor::from_vec(vec![list.len()], list)
}

fn port(info: proto::ValueInfo) -> Result<Port> {
    let name = info.name;
    let Some(tensor) = info.ty.and_then(|ty| ty.tensor_type) else {
        return Ok(Port {
            name,
            ..Port::default()
        });
    };
    let rank = tensor.shape.as_ref().map_or(0, |shape| shape.dim.len());
    check_limit(rank, MAX_RANK, "axes of a tensor")?;

    // Some tools write -1 for a dynamic axis.
    let size = |dim: proto::Dimension| match dim.dim_value.map(usize::try_from) {
        Some(Ok(size)) => Size::Fixed(size),
        _ => Size::Dynamic(dim.dim_param),
    };
    Ok(Port {
        name,
        element_type: Some(tensor.elem_type.into()),
        shape: (tensor.shape).map(|shape| shape.dim.into_iter().map(size).collect()),
    })
}

impl Port {
    /// The type of its elements, or else the name of the feature that it would need.
    pub(crate) fn dtype(&self) -> Result<DType, &'static str> {
        let code = self.element_type;
        element_type(code.ok_or("inputs and outputs that are sequences, maps or optionals")?)
    }
}
