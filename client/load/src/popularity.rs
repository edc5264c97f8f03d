use fastrand::Rng;

/// Picks the item of rank `r` in proportion to `1 / r^exponent`.
#[derive(Clone, Debug)]
pub struct Zipf {
    cumulative: Vec<f64>,
}

impl Zipf {
    /// An exponent of 0 makes all `count` items equally likely.
    pub fn new(count: usize, exponent: f64) -> Self {
        let running = (1..=count).scan(0.0, |total, rank| {
            *total += (rank as f64).powf(-exponent);
            Some(*total)
        });
        let cumulative = running.collect();
        Self { cumulative }
    }

    /// An index, of which 0 is the most popular.
    pub fn pick(&self, rng: &mut Rng) -> usize {
        let point = rng.f64() * self.cumulative.last().unwrap_or(&0.0);
        self.cumulative.partition_point(|&total| total < point)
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
