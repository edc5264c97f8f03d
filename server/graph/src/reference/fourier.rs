use pteron_tensor::{Scalar, Tensor};
use rustfft::FftPlanner;
use rustfft::num_complex::Complex64;

pub(super) fn transform(x: &Tensor, inverse: bool) -> Vec<Scalar> {
    let pair = |i: usize| Complex64::new(x.get(2 * i).to_f64(), x.get(2 * i + 1).to_f64());
    let mut points: Vec<_> = (0..x.len() / 2).map(pair).collect();

    let (length, mut planner) = (x.shape()[x.shape().len() - 2], FftPlanner::new());
    match inverse {
        true => planner.plan_fft_inverse(length).process(&mut points),
        false => planner.plan_fft_forward(length).process(&mut points),
    }
    (points
        .into_iter()
        .flat_map(|z| [z.re, z.im])
        .map(Scalar::Float))
    .collect()
}
