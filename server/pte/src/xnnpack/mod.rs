//! Inlines an XNNPACK blob.
//!
//! A node reads real values and computes in `F32`. Its result is then rounded or quantized once.
//! The compiler finds the contractions that can run on the integers themselves.

mod encoding;
mod nodes;

use pteron_graph::{Builder, Error, Origin, Result, Value};

use self::nodes::Lowering::{Binary, Moves, Unary, With, WithIndices};
pub(crate) use self::nodes::{find, names};
use crate::format::xnnpack::{Blob, Encoding, Node};

/// Gives a value for each of the blob's outputs, from one for each of its inputs.
pub(crate) fn inline(
    g: &mut Builder,
    blob: &Blob,
    inputs: &[Value],
    instruction: usize,
) -> Result<Vec<Value>> {
    let mut values = Values {
        blob,
        known: vec![None; blob.values.len()],
    };
    for (input, &x) in blob.inputs.iter().zip(inputs) {
        if blob.values[input.value].dtype != g.dtype(x) {
            return Err(Error::unsupported(format!(
                "an XNNPACK blob (instruction {instruction}) reads a tensor of {} as another type",
                g.dtype(x)
            )));
        }
        values.known[input.value] = Some(x);
    }

    for node in &blob.nodes {
        let origin = Origin::new(node.name, instruction);
        g.set_origin(origin.clone());
        values.run(g, node).map_err(|error| error.at(origin))?;
    }
    let outputs = blob.outputs.iter();
    outputs
        .map(|output| values.stored(g, output.value))
        .collect()
}

struct Values<'a> {
    blob: &'a Blob,
    known: Vec<Option<Value>>,
}

impl Values<'_> {
    fn stored(&self, g: &mut Builder, position: usize) -> Result<Value> {
        match (self.known[position], &self.blob.values[position].constant) {
            (Some(x), _) => Ok(x),
            (None, Some(tensor)) => g.constant(tensor.clone()),
            (None, None) => Err(Error::malformed(
                "the file is damaged: an XNNPACK value is read before it is computed",
            )),
        }
    }

    fn run(&mut self, g: &mut Builder, node: &Node) -> Result<()> {
        let lowering = find(node.name).ok_or_else(|| Error::unsupported("not supported"))?;
        let unknown = node.flags & !lowering.flags();
        if unknown != 0 {
            return Err(Error::unsupported(format!(
                "flags {unknown:#x} are not supported"
            )));
        }

        let as_stored = matches!(lowering, Moves(_)) && self.keeps_encoding(node);
        let mut inputs = Vec::new();
        for &position in &node.inputs {
            let x = self.stored(g, position)?;
            inputs.push(match as_stored {
                true => x,
                false => encoding::decode(g, x, &self.blob.values[position])?,
            });
        }
        let mut y = match lowering {
            Unary(op) => g.unary(op, inputs[0])?,
            Binary(op) => g.binary(op, inputs[0], inputs[1])?,
            With(function, _) | Moves(function) => function(g, node, &inputs)?,
            WithIndices(function) => {
                // The file gives indices a floating-point type, which they don't have.
                let [y, indices] = function(g, node, &inputs)?;
                self.known[node.outputs[1]] = Some(indices);
                y
            }
        };

        if let Some((least, greatest)) = node.range {
            if least != f32::NEG_INFINITY {
                y = g.max(y, f64::from(least))?;
            }
            if greatest != f32::INFINITY {
                y = g.min(y, f64::from(greatest))?;
            }
        }
        let output = node.outputs[0];
        if !as_stored {
            y = encoding::encode(g, y, &self.blob.values[output])?;
        }
        self.known[output] = Some(y);
        Ok(())
    }

    /// Whether every element of the node's inputs is stored as those of its result are.
    fn keeps_encoding(&self, node: &Node) -> bool {
        let encoding = |&position: &usize| {
            let value = &self.blob.values[position];
            match value.encoding {
                Encoding::Plain => Some((value.dtype, None)),
                Encoding::Affine(affine) => Some((value.dtype, Some(affine))),
                _ => None,
            }
        };
        let result = encoding(&node.outputs[0]);
        node.range.is_none()
            && result.is_some()
            && node.inputs.iter().all(|x| encoding(x) == result)
    }
}
