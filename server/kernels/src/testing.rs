//! What the kernels' tests share: inputs, plain references, and a way to force an instruction set.

use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::simd::Target;
use crate::{Activation, Epilogue, Images, Reduction, ThreadGroup, Window};

pub(crate) const ACTIVATIONS: [Activation; 9] = [
    Activation::None,
    Activation::Clamp {
        min: 0.0,
        max: f32::INFINITY,
    },
    Activation::Clamp {
        min: -0.5,
        max: 1.5,
    },
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Silu,
    Activation::HardSwish,
    Activation::Sigmoid,
    Activation::Tanh,
];

static TARGETS: LazyLock<Vec<Target>> = LazyLock::new(|| {
    Target::available()
        .chain(cfg!(target_arch = "x86_64").then_some(Target::Wide(pulp::Scalar512b)))
        .collect()
});
static FORCED: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn forced_target() -> Option<Target> {
    TARGETS.get(FORCED.load(Relaxed)).copied()
}

/// The choice is global, so every test that runs a kernel goes through here, one at a time.
pub(crate) fn on_every_target(mut test: impl FnMut()) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    for index in 0..TARGETS.len() {
        FORCED.store(index, Relaxed);
        println!("on {}", crate::instruction_set());
        test();
    }
}

pub(crate) fn with_every_group(mut test: impl FnMut(&ThreadGroup)) {
    on_every_target(|| (1..=3).for_each(|threads| test(&ThreadGroup::new(threads))));
}

/// A buffer whose contents show if a kernel reads them or leaves them.
pub(crate) fn dirty(len: usize) -> Vec<f32> {
    vec![f32::NAN; len]
}

/// Finite values agree within `tolerance`, relative to the largest or to 1; others exactly.
#[track_caller]
pub(crate) fn assert_close(
    got: &[f32],
    want: impl IntoIterator<Item = f64>,
    tolerance: f64,
    case: impl Debug,
) {
    let want: Vec<_> = want.into_iter().collect();
    assert_eq!(got.len(), want.len(), "{case:?}");
    let scale = want
        .iter()
        .filter(|x| x.is_finite())
        .fold(1.0, |all, x| x.abs().max(all));
    for (index, (&got, want)) in got.iter().zip(want).enumerate() {
        let got = f64::from(got);
        let same = got == want || (got.is_nan() && want.is_nan());
        assert!(
            same || (got - want).abs() <= tolerance * scale,
            "element {index} is {got}, not {want}, in {case:?}"
        );
    }
}

/// A fixed sequence, so that a failure repeats.
pub(crate) struct Random(u64);

impl Random {
    pub(crate) fn new() -> Self {
        Self(1)
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub(crate) fn flip(&mut self) -> bool {
        self.pick(&[false, true])
    }

    /// Between -1 and 1, and never zero.
    pub(crate) fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len)
            .map(|_| (self.below(4000) as f32 - 1999.5) / 2000.0)
            .collect()
    }

    pub(crate) fn maybe_values(&mut self, len: usize) -> Option<Vec<f32>> {
        self.flip().then(|| self.values(len))
    }

    /// Sometimes plants NaN or an infinity.
    pub(crate) fn poison(&mut self, values: &mut [f32]) {
        for special in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            if !values.is_empty() && self.below(4) == 0 {
                values[self.below(values.len())] = special;
            }
        }
    }

    pub(crate) fn window(&mut self) -> Window {
        let mut pair = |choices: &[usize]| [self.pick(choices), self.pick(choices)];
        Window {
            kernel: pair(&[1, 2, 3, 3, 5]),
            stride: pair(&[1, 1, 2, 3]),
            dilation: pair(&[1, 1, 1, 2]),
            padding: pair(&[0, 1, 1, 2, 6]),
        }
    }

    /// The output stops short of the input's end, meets it, or runs past it.
    pub(crate) fn images(&mut self, window: Window) -> Images {
        let input = [
            self.pick(&[0, 1, 4, 7, 7, 13]),
            self.pick(&[0, 1, 5, 7, 16, 16, 31]),
        ];
        let output = [0, 1]
            .map(|axis| (input[axis] / window.stride[axis] + self.below(4)).saturating_sub(1));
        Images {
            batch: self.pick(&[0, 1, 1, 1, 1, 2, 2, 3]),
            input,
            output,
        }
    }

    pub(crate) fn epilogue(&mut self, rows: usize, columns: usize) -> OwnedEpilogue {
        OwnedEpilogue {
            bias: self.maybe_values(columns),
            residual: self.maybe_values(rows * columns),
            activation: if self.flip() {
                Activation::None
            } else {
                self.pick(&ACTIVATIONS)
            },
        }
    }
}

pub(crate) struct OwnedEpilogue {
    bias: Option<Vec<f32>>,
    residual: Option<Vec<f32>>,
    activation: Activation,
}

impl OwnedEpilogue {
    pub(crate) fn borrow(&self) -> Epilogue<'_> {
        Epilogue {
            bias: self.bias.as_deref(),
            residual: self.residual.as_deref(),
            activation: self.activation,
        }
    }

    /// Output `at`, given its sum.
    pub(crate) fn finish(&self, at: usize, sum: f64) -> f64 {
        let term =
            |term: &Option<Vec<f32>>| term.as_ref().map_or(0.0, |t| f64::from(t[at % t.len()]));
        activate(
            self.activation,
            sum + term(&self.bias) + term(&self.residual),
        )
    }
}

pub(crate) fn activate(activation: Activation, x: f64) -> f64 {
    use std::f64::consts::{FRAC_2_PI, SQRT_2};
    match activation {
        Activation::None => x,
        Activation::Clamp { min, max } => x.clamp(min.into(), max.into()),
        Activation::Gelu => x * 0.5 * (1.0 + libm::erf(x / SQRT_2)),
        Activation::GeluTanh => {
            x * 0.5 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::HardSwish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Tanh => x.tanh(),
    }
}

pub(crate) fn fold(kind: Reduction, values: impl Iterator<Item = f32>) -> f64 {
    let values: Vec<_> = values.map(f64::from).collect();
    match kind {
        _ if values.iter().any(|x| x.is_nan()) => f64::NAN,
        Reduction::Sum => values.iter().sum(),
        Reduction::Max => values.into_iter().fold(f64::NEG_INFINITY, f64::max),
        Reduction::Min => values.into_iter().fold(f64::INFINITY, f64::min),
    }
}

pub(crate) fn exact_log_softmax(row: Vec<f64>) -> Vec<f64> {
    let max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let log_sum = row.iter().map(|x| (x - max).exp()).sum::<f64>().ln();
    row.iter().map(|x| x - max - log_sum).collect()
}

/// Each tap of an output pixel that is inside the input, with the input pixel that it reads.
pub(crate) fn taps(window: Window, images: Images, pixel: usize) -> Vec<([usize; 2], usize)> {
    let [height, width] = images.output;
    let (image, position) = (
        pixel / width / height,
        [pixel / width % height, pixel % width],
    );
    let source = |axis: usize, tap: usize| {
        let padded = position[axis] * window.stride[axis] + tap * window.dilation[axis];
        padded
            .checked_sub(window.padding[axis])
            .filter(|&at| at < images.input[axis])
    };

    let mut taps = Vec::new();
    for y in 0..window.kernel[0] {
        for x in 0..window.kernel[1] {
            if let (Some(row), Some(column)) = (source(0, y), source(1, x)) {
                taps.push((
                    [y, x],
                    (image * images.input[0] + row) * images.input[1] + column,
                ));
            }
        }
    }
    taps
}
