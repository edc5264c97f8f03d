//! What changes with a call's size and with the company that it has.

use pteron_graph::Axis::{Fixed, UpTo};
use pteron_tensor::DType;

use crate::harness::{Function, Loaded, difference, noise};

fn similarities() -> Loaded {
    let rows = (DType::F32, &[UpTo(512), Fixed(32)][..]);
    Loaded::new(Function::new(&[rows], 1, |g, x| {
        let weights = g.constant(noise(&[32, 32], 1))?;
        let (rows, columns) = (g.matmul(x[0], weights)?, g.transpose(x[0], 0, 1)?);
        let products = g.matmul(rows, columns)?;
        Ok(vec![g.add(products, 1.0)?])
    }))
}

#[test]
fn a_lane_answers_the_same_whether_or_not_it_has_every_thread() {
    let (mut loaded, inputs) = (similarities(), [noise(&[509, 32], 2)]);
    let wide = loaded.call(&inputs).unwrap();
    let mut other = loaded.change_lanes();
    assert_eq!(difference(&loaded.call(&inputs).unwrap(), &wide), None);
    other.rest();
    assert_eq!(loaded.call(&inputs).unwrap(), wide);
}

#[test]
fn a_call_is_tiny_by_its_shapes() {
    let loaded = similarities();
    let is_tiny = |rows| loaded.prepare(&[noise(&[rows, 32], 2)]).unwrap().is_tiny();
    assert_eq!([2, 500].map(is_tiny), [true, false]);
}
