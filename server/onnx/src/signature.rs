//! What a model takes, gives and needs.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use pteron_graph::limits::{MAX_DYNAMIC_AXES, MAX_NAME, check_limit};
use pteron_graph::{Axis, Error, MethodMeta, Result, TensorMeta, ValueMeta};
use pteron_tensor::DType;

use crate::families;
use crate::format::{Attribute, Model, Node, Port, STANDARD, Size, damaged, element_type};
use crate::import::CONTROL;

/// The latest opset whose operators were checked against these lowerings.
const LATEST_OPSET: i64 = 29;

/// The model as a method. Its outputs are as the file declares them.
pub(crate) fn describe(model: &Model, bounds: &BTreeMap<String, usize>) -> Result<MethodMeta> {
    let graph = &model.graph;
    let mut unsupported: BTreeSet<_> = model.unsupported.iter().map(|&x| x.into()).collect();
    let mut operators = BTreeMap::<String, usize>::new();
    survey(model, &mut operators, &mut unsupported);

    let untyped = |port: &&Port| port.element_type != Some(0);
    let ports = graph
        .inputs
        .iter()
        .chain(graph.outputs.iter().filter(untyped));
    unsupported.extend(ports.filter_map(|port| port.dtype().err().map(String::from)));
    if (graph.inputs.iter()).any(|port| port.element_type.is_some() && port.shape.is_none()) {
        unsupported.insert("inputs of unknown rank".into());
    }

    check_bounds(&graph.inputs, bounds)?;
    let unbounded = BTreeMap::new();
    Ok(MethodMeta {
        name: "forward".into(),
        input_names: names(&graph.inputs)?,
        output_names: names(&graph.outputs)?,
        inputs: graph.inputs.iter().map(|x| tensor(x, bounds)).collect(),
        outputs: graph
            .outputs
            .iter()
            .map(|x| tensor(x, &unbounded))
            .collect(),
        operators: operators.into_iter().collect(),
        delegates: Vec::new(),
        unsupported: unsupported.into_iter().collect(),
    })
}

/// Visits the nodes of the graph, of its subgraphs, and of each function that they call.
fn survey(model: &Model, uses: &mut BTreeMap<String, usize>, missing: &mut BTreeSet<String>) {
    let (mut graphs, mut called) = (vec![&model.graph], HashSet::new());
    while let Some(graph) = graphs.pop() {
        for node in &graph.nodes {
            graphs.extend(node.subgraphs());
            if let Some((key, function)) = model.functions.get_key_value(&node.function_key()) {
                graphs.extend(called.insert(key).then_some(&function.body));
                continue;
            }

            let name = format!("{}::{}", node.domain, node.operator);
            let name = name.escape_debug().to_string();
            missing.extend(lack(node, &name));
            *uses.entry(name).or_default() += 1;
        }
    }
}

fn lack(node: &Node, name: &str) -> Option<String> {
    let is_standard = node.domain == STANDARD;
    if is_standard && !(1..=LATEST_OPSET).contains(&node.version) {
        let version = node.version;
        return Some(format!(
            "opset {version} (the latest that runs is {LATEST_OPSET})"
        ));
    }
    let is_control = is_standard && CONTROL.contains(&&*node.operator);
    if !is_control && families::find(&node.domain, &node.operator).is_none() {
        return Some(name.into());
    }
    node.attributes.iter().find_map(|(key, value)| match value {
        &Attribute::Int(code) if key == "to" => element_type(code).err().map(String::from),
        _ => None,
    })
}

fn names(ports: &[Port]) -> Result<Vec<String>> {
    let mut seen = HashSet::new();
    let name = |port: &Port| {
        let name = &port.name;
        check_limit(
            name.len(),
            MAX_NAME,
            "bytes in the name of an input or output",
        )?;
        match !name.is_empty() && !name.contains(char::is_control) && seen.insert(name.clone()) {
            true => Ok(name.clone()),
            false => Err(damaged(format!(
                "the name {name:?} is empty, is used twice or has a control character"
            ))),
        }
    };
    ports.iter().map(name).collect()
}

/// Each dynamic axis with what a bound may call it: its own name, and `INPUT.AXIS`.
fn dynamic_axes(port: &Port) -> impl Iterator<Item = (usize, [String; 2])> {
    let sizes = port.shape.iter().flatten().enumerate();
    sizes.filter_map(|(axis, size)| match size {
        Size::Dynamic(name) => Some((axis, [name.clone(), format!("{}.{axis}", port.name)])),
        Size::Fixed(_) => None,
    })
}

fn check_bounds(inputs: &[Port], bounds: &BTreeMap<String, usize>) -> Result<()> {
    let sizes = inputs.iter().flat_map(|port| port.shape.iter().flatten());
    let count = sizes
        .filter(|size| matches!(size, Size::Dynamic(_)))
        .count();
    check_limit(count, MAX_DYNAMIC_AXES, "dynamic axes")?;

    let names = inputs.iter().flat_map(dynamic_axes).flat_map(|(_, x)| x);
    let names: BTreeSet<_> = names.filter(|name| !name.is_empty()).collect();
    match bounds.keys().find(|&name| !names.contains(name)) {
        None => Ok(()),
        Some(name) => Err(Error::malformed(format!(
            "model.toml: bounds: no dynamic axis is called {name:?}; the model has {:?}",
            Vec::from_iter(names)
        ))),
    }
}

fn tensor(port: &Port, bounds: &BTreeMap<String, usize>) -> ValueMeta {
    let axis = |size: &Size| match *size {
        Size::Fixed(size) => Axis::Fixed(size),
        Size::Dynamic(_) => Axis::ANY,
    };
    let mut axes: Vec<_> = port.shape.iter().flatten().map(axis).collect();
    if port.shape.is_none() {
        // With no axes, it would pass for a scalar.
        axes.push(Axis::ANY);
    }
    for (axis, names) in dynamic_axes(port) {
        let given = names.iter().filter_map(|name| bounds.get(name).copied());
        axes[axis] = Axis::UpTo(given.fold(Axis::ANY.bound(), usize::min));
    }
    ValueMeta::Tensor(TensorMeta {
        dtype: port.dtype().unwrap_or(DType::U8),
        dim_order: (0..axes.len()).collect(),
        axes,
    })
}
