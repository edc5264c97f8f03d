//! What a contraction does to its sums before it stores them.

use crate::elementwise::apply_in_place;
use crate::memory::assert_dense;

/// An elementwise function, with PyTorch's meaning. All of them propagate NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    #[default]
    None,
    /// `min(max(x, min), max)`. A bound may be infinite, but not NaN.
    Clamp {
        min: f32,
        max: f32,
    },
    /// GELU by the error function.
    Gelu,
    GeluTanh,
    Silu,
    HardSwish,
    Sigmoid,
    Tanh,
}

impl Activation {
    /// The bounds, if this is a clamp, which kernels apply in registers.
    #[inline]
    pub(crate) fn bounds(self) -> Option<[f32; 2]> {
        match self {
            Self::Clamp { min, max } => Some([min, max]),
            _ => None,
        }
    }

    /// Whether this takes a second pass, over outputs that are still in cache.
    #[inline]
    pub(crate) fn is_deferred(self) -> bool {
        !matches!(self, Self::None | Self::Clamp { .. })
    }
}

/// `out[m, n] = activation(sum[m, n] + bias[n] + residual[m, n])`
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    /// Dense, like the output.
    pub residual: Option<&'a [f32]>,
    pub activation: Activation,
}

impl Epilogue<'_> {
    /// Finishes `sums`, the part of one output row that starts at `offset`, in `column`.
    pub(crate) fn apply(&self, offset: usize, column: usize, sums: &mut [f32]) {
        for (term, start) in [(self.bias, column), (self.residual, offset)] {
            if let Some(term) = term {
                for (sum, term) in sums.iter_mut().zip(&term[start..]) {
                    *sum += term;
                }
            }
        }
        apply_in_place(self.activation, sums);
    }

    #[track_caller]
    pub(crate) fn assert_fits(&self, rows: usize, columns: usize) {
        if let Some(bias) = self.bias {
            assert_dense("the bias", bias, &[columns]);
        }
        if let Some(residual) = self.residual {
            assert_dense("the residual", residual, &[rows, columns]);
        }
    }
}
