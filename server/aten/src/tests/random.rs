//! Each bound is more than seven standard errors wide.

use pteron_tensor::DType::{self, *};
use serde_json::{Value as Json, json};

use super::run;

const COUNT: usize = 10_000;

fn draws(call: Json, dtype: DType) -> Vec<Vec<f64>> {
    let results = run(&call, &[dtype]).unwrap().into_iter();
    results
        .map(|x| x.scalars().map(|x| x.to_f64()).collect())
        .collect()
}

fn moment(values: &[f64], power: i32) -> f64 {
    values.iter().map(|x| x.powi(power)).sum::<f64>() / COUNT as f64
}

#[test]
fn uniform_numbers_stay_below_one_in_the_narrowest_type() {
    let values = &draws(json!(["rand.out", [COUNT]]), BF16)[0];
    assert!(values.iter().all(|x| (0.0..1.0).contains(x)));
    assert!((moment(values, 1) - 0.5).abs() < 0.03);
}

#[test]
fn normal_numbers_have_the_normal_moments() {
    let values = &draws(json!(["randn.out", [COUNT]]), F32)[0];
    for (power, expected, bound) in [(1, 0.0, 0.08), (2, 1.0, 0.11), (4, 3.0, 0.8)] {
        assert!((moment(values, power) - expected).abs() < bound);
    }
}

#[test]
fn dropout_scales_what_its_mask_keeps() {
    let x = json!({"float32": vec![1; COUNT]});
    let results = draws(json!(["native_dropout.out", x, 0.75, true]), F32);
    assert!(
        results[0]
            .iter()
            .zip(&results[1])
            .all(|(&y, kept)| y == 4.0 * kept)
    );
    assert!((moment(&results[1], 1) - 0.25).abs() < 0.04);
}
