//! Draws a token from each row of logits.

use std::cell::LazyCell;

use pteron_tensor::{Scalar, Tensor};

pub(super) fn sample(logits: &Tensor, settings: &Tensor) -> Vec<Scalar> {
    let width = logits.shape()[1];
    let row = |row: usize| {
        let logits: Vec<_> = (0..width)
            .map(|i| logits.get(row * width + i).to_f64())
            .collect();
        let settings = [0, 1, 2, 3].map(|i| settings.get(row * 4 + i).to_f64());
        Scalar::Int(draw(&logits, settings).map_or(-1, |token| token as i64))
    };
    (0..logits.shape()[0]).map(row).collect()
}

fn draw(logits: &[f64], [temperature, top_k, top_p, chance]: [f64; 4]) -> Option<usize> {
    let peak = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    if !peak.is_finite() || logits.iter().any(|x| x.is_nan()) {
        return None;
    }
    if temperature == 0.0 {
        return logits.iter().position(|&x| x == peak);
    }

    let weight = |x: f64| ((x - peak) / temperature).exp();
    let mass = |least: f64| {
        logits
            .iter()
            .filter(|&&x| x >= least)
            .map(|&x| weight(x))
            .sum::<f64>()
    };
    let sorted = LazyCell::new(|| {
        let mut sorted = logits.to_vec();
        sorted.sort_unstable_by(|a, b| b.total_cmp(a));
        sorted
    });

    let mut least = f64::NEG_INFINITY;
    if (1..=logits.len()).contains(&(top_k as usize)) {
        least = sorted[top_k as usize - 1];
    }
    if top_p < 1.0 {
        let mut wanted = top_p * mass(least);
        let enough = sorted.iter().find(|&&x| {
            wanted -= weight(x);
            wanted <= 0.0
        });
        least = enough.map_or(least, |x| x.max(least));
    }

    let mut left = chance * mass(least);
    let mut kept = (0..logits.len()).filter(|&token| logits[token] >= least);
    let last = kept.clone().next_back();
    let drawn = kept.find(|&token| {
        left -= weight(logits[token]);
        left < 0.0
    });
    drawn.or(last)
}
