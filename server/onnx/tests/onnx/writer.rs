//! Writes small ONNX files by hand, so that a test can make one that no exporter would.

use std::collections::{BTreeMap, HashMap};

use prost::encoding::encode_varint;
use pteron_graph::Result;
use pteron_onnx::Program;

pub(crate) fn number(tag: u64, value: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(tag << 3, &mut bytes);
    encode_varint(value as u64, &mut bytes);
    bytes
}

pub(crate) fn field(tag: u64, body: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(tag << 3 | 2, &mut bytes);
    encode_varint(body.as_ref().len() as u64, &mut bytes);
    [&bytes, body.as_ref()].concat()
}

/// A graph's node. Names are separated by single spaces.
pub(crate) fn node(operator: &str, inputs: &str, outputs: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    let names = |tag, list: &str| Vec::from_iter(list.split(' ').flat_map(|x| field(tag, x)));
    field(
        1,
        [
            names(1, inputs),
            names(2, outputs),
            field(4, operator),
            attributes.concat(),
        ]
        .concat(),
    )
}

pub(crate) fn int(name: &str, value: i64) -> Vec<u8> {
    field(
        5,
        [field(1, name), number(3, value), number(20, 2)].concat(),
    )
}

pub(crate) fn ints(name: &str, values: &[i64]) -> Vec<u8> {
    let values = values.iter().flat_map(|&value| number(8, value)).collect();
    field(5, [field(1, name), values, number(20, 7)].concat())
}

pub(crate) fn subgraph(name: &str, parts: &[Vec<u8>]) -> Vec<u8> {
    field(
        5,
        [field(1, name), field(6, parts.concat()), number(20, 5)].concat(),
    )
}

/// Floats, with a number or a name for each axis.
pub(crate) fn input(name: &str, axes: &[&str]) -> Vec<u8> {
    let axis = |x: &&str| field(1, x.parse().map_or_else(|_| field(2, x), |x| number(1, x)));
    let shape = field(2, Vec::from_iter(axes.iter().flat_map(axis)));
    field(
        11,
        [
            field(1, name),
            field(2, field(1, [number(1, 1), shape].concat())),
        ]
        .concat(),
    )
}

pub(crate) fn output(name: &str) -> Vec<u8> {
    field(
        12,
        [field(1, name), field(2, field(1, number(1, 1)))].concat(),
    )
}

/// Two floats at the start of another file.
pub(crate) fn external(name: &str, location: &str) -> Vec<u8> {
    let entry = field(13, [field(1, "location"), field(2, location)].concat());
    field(
        5,
        [
            number(1, 2),
            number(2, 1),
            field(8, name),
            entry,
            number(14, 1),
        ]
        .concat(),
    )
}

pub(crate) fn model(graph: &[Vec<u8>]) -> Vec<u8> {
    [field(7, graph.concat()), field(8, number(2, 20))].concat()
}

pub(crate) fn parse(file: Vec<u8>) -> Result<Program> {
    Program::parse(&file.into(), &HashMap::new(), &BTreeMap::new())
}
