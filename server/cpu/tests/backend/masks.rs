//! Formulas of booleans equal the reference.

use pteron_graph::Axis::Fixed;
use pteron_graph::BinaryOp::{Add, And, Eq, Le, Lt, Max, Min, Mul, Ne, Or, Xor};
use pteron_tensor::{DType, Scalar, Tensor};

use crate::harness::{Function, Loaded};

#[test]
fn each_pair_of_booleans_gives_the_references_result() {
    const LEN: usize = 1031;
    let ops = [Add, And, Eq, Le, Lt, Max, Min, Mul, Ne, Or, Xor];
    let mask = (DType::Bool, &[Fixed(LEN)][..]);
    let function = Function::new(&[mask, mask], ops.len(), move |g, x| {
        ops.iter().map(|&op| g.binary(op, x[0], x[1])).collect()
    });

    let inputs = [2, 3].map(|period| {
        let values = (0..LEN).map(|at| Scalar::Bool(at % period == 0));
        Tensor::from_scalars(DType::Bool, vec![LEN], values)
    });
    let actual = Loaded::new(function.clone()).call(&inputs).unwrap();
    assert_eq!(actual, function.reference(&inputs));
}
