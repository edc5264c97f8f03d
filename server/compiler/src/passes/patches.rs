//! Turns a convolution whose windows tile the image, as a vision transformer's first one does, into a
//! pointwise one over whole patches.

use pteron_graph::{Dim, Graph, Op, Result, Window};

use crate::rewrite::rewrite;

pub(super) fn run(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |g, x| {
        let mut node = g[x].clone();
        let Op::Conv {
            window, groups: 1, ..
        } = &mut node.op
        else {
            return Ok(None);
        };
        let tiling = Window {
            stride: window.kernel,
            ..Window::new(window.kernel)
        };
        let ([down, across], pointwise) = (window.kernel.map(Dim::from), Window::new([1, 1]));
        let (image, result) = (g.shape(node.inputs[0]), &node.ty.shape);
        let is_covered = image[1] == &result[1] * &down && image[2] == &result[2] * &across;
        if *window != tiling || *window == pointwise || !is_covered {
            return Ok(None);
        }
        *window = pointwise;

        let [batch, rows, columns, filters] = [0, 1, 2, 3].map(|axis| result[axis].clone());
        let line = &across * &image[3];
        let patch = &down * &line;
        let lines = [batch.clone(), rows.clone(), down, columns.clone(), line];
        let lines = g.reshaped(node.inputs[0], &lines)?;
        let patches = g.permuted(lines, &[0, 1, 3, 2, 4])?;
        node.inputs[0] = g.reshaped(patches, &[batch, rows, columns, patch.clone()])?;
        node.inputs[1] = g.reshaped(node.inputs[1], &[filters, Dim::ONE, Dim::ONE, patch])?;
        g.push(node.op, node.inputs, node.ty).map(Some)
    })
}
