//! Reductions, running totals and orderings of every type equal the reference.

use pteron_graph::Axis::Fixed;
use pteron_graph::Reduction::{Max, Min, Product, Sum};
use pteron_tensor::{DType, Scalar, Tensor};

use crate::harness::{Function, Loaded, integers};

/// Many ties. Floats have both zeros, and some lines with NaN or an infinity.
fn samples(dtype: DType, shape: &[usize]) -> Tensor {
    let source = integers(DType::I64, shape, 1);
    let values = source
        .scalars()
        .map(|x| match (dtype.is_float(), x.to_i64()) {
            (true, 0) => Scalar::Float(f64::NAN),
            (true, 1) => Scalar::Float(f64::NEG_INFINITY),
            (true, x) => Scalar::Float((x as f64 % 4.0) / 2.0),
            (false, x) => Scalar::Int(x % 4),
        });
    Tensor::from_scalars(dtype, shape.to_vec(), values)
}

#[test]
fn lines_of_every_type_equal_the_reference() {
    for dtype in DType::ALL {
        for shape in [[3, 5, 70], [2, 0, 3]] {
            let empty = shape.contains(&0);
            let outputs = if empty { 12 } else { 36 };
            let function = Function::new(&[(dtype, &shape.map(Fixed))], outputs, move |g, x| {
                let mut results = Vec::new();
                for axis in 0..3 {
                    for &reduction in &[Sum, Product, Min, Max][..if empty { 2 } else { 4 }] {
                        results.push(g.reduce(reduction, x[0], &[axis])?);
                        results.push(g.cumulative(reduction, x[0], axis)?);
                    }
                    for flag in [false, true].into_iter().filter(|_| !empty) {
                        results.push(g.arg_reduce(x[0], axis, flag)?);
                        results.push(g.arg_sort(x[0], axis, flag)?);
                    }
                }
                Ok(results)
            });

            let inputs = [samples(dtype, &shape)];
            let actual = Loaded::new(function.clone()).call(&inputs).unwrap();
            for (index, (actual, expected)) in
                actual.iter().zip(function.reference(&inputs)).enumerate()
            {
                let same = |(a, b): (Scalar, Scalar)| match (a, b) {
                    (Scalar::Float(a), Scalar::Float(b)) => a == b || (a.is_nan() && b.is_nan()),
                    _ => a == b,
                };
                assert!(
                    actual.shape() == expected.shape()
                        && actual.scalars().zip(expected.scalars()).all(same),
                    "output {index} for {dtype} is {actual:?}, not {expected:?}"
                );
            }
        }
    }
}

#[test]
fn a_long_vector_is_sorted_and_summed_across_tasks() {
    let shape = [3, 9000];
    let function = Function::new(&[(DType::I32, &shape.map(Fixed))], 3, |g, x| {
        Ok(vec![
            g.arg_sort(x[0], 1, true)?,
            g.cumulative(Sum, x[0], 1)?,
            g.arg_reduce(x[0], 1, true)?,
        ])
    });
    let inputs = [integers(DType::I32, &shape, 2)];
    assert_eq!(
        Loaded::new(function.clone()).call(&inputs).unwrap(),
        function.reference(&inputs)
    );
}
