//! Decides, for the shapes of one call, whether a batch pays and how large it should be.

use pteron_compiler::Work;

/// A batch must be able to save this share of a call's own cost. Below that, what it saves is lost
/// again to activations that outgrow the cache.
const LEAST_SAVING: f64 = 0.25;

/// A batch grows until its calls' own cost is this many times what they share. Past that it would
/// add latency and memory for a gain of a few percent.
const AMORTIZED: f64 = 16.0;

/// What other work costs on a device, each as the multiply-adds that take as long.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    pub step: f64,
    pub weight_byte: f64,
    pub result_byte: f64,
}

/// See [`Call::is_tiny`](crate::Call::is_tiny). The sum is in multiply-adds, of which a core does
/// some 30,000 a microsecond.
pub(crate) fn is_tiny(work: Work, input_bytes: usize) -> bool {
    let bytes = work.weight_bytes + work.result_bytes + input_bytes as f64;
    work.multiply_adds + 8.0 * bytes + 20_000.0 * work.steps < 300_000.0
}

impl Costs {
    /// The most calls like this one that should share a batch: 1 if batching doesn't pay.
    pub(crate) fn batch_size(self, work: Work) -> usize {
        let shared = work.steps * self.step + work.weight_bytes * self.weight_byte;
        let own = work.multiply_adds + work.result_bytes * self.result_byte;
        match shared > LEAST_SAVING * own {
            true => (AMORTIZED * shared / own) as usize,
            false => 1,
        }
    }
}
