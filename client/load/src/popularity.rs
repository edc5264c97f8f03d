use fastrand::Rng;

/// Picks items in proportion to the weights that it was collected from.
#[derive(Clone, Debug)]
pub(crate) struct Weights {
    cumulative: Vec<f64>,
}

impl FromIterator<f64> for Weights {
    fn from_iter<I: IntoIterator<Item = f64>>(weights: I) -> Self {
        let running = weights.into_iter().scan(0.0, |total, weight| {
            *total += weight;
            Some(*total)
        });
        let cumulative = running.collect();
        Self { cumulative }
    }
}

impl Weights {
    pub(crate) fn pick(&self, rng: &mut Rng) -> usize {
        let point = rng.f64() * self.cumulative.last().unwrap_or(&0.0);
        self.cumulative.partition_point(|&total| total < point)
    }
}

/// Picks the item of rank `r` in proportion to `1 / r^exponent`.
#[derive(Clone, Debug)]
pub struct Zipf(Weights);

impl Zipf {
    /// An exponent of 0 makes all `count` items equally likely.
    pub fn new(count: usize, exponent: f64) -> Self {
        Self(
            (1..=count)
                .map(|rank| (rank as f64).powf(-exponent))
                .collect(),
        )
    }

    /// An index, of which 0 is the most popular.
    pub fn pick(&self, rng: &mut Rng) -> usize {
        self.0.pick(rng)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_fall_with_rank() {
        let (zipf, mut rng, mut counts) = (Zipf::new(3, 1.0), Rng::with_seed(1), [0i32; 3]);
        (0..11_000).for_each(|_| counts[zipf.pick(&mut rng)] += 1);
        for (count, expected) in counts.into_iter().zip([6000, 3000, 2000]) {
            assert!((count - expected).abs() < 200, "{counts:?}");
        }
    }
}
