//! PyTorch's ATen operators, and ExecuTorch's prim operators, as fragments of a graph.
//!
//! [`find`] an [`Operator`] by name, and lower it with its [`Arg`]s into a builder. To add one, write
//! a function whose parameters follow the operator's schema, and list it at the top of its family.
//!
//! Private to Pteron. Depends on `graph` and `tensor`, and on no file format.

#![forbid(unsafe_code)]

mod args;
mod axes;
mod complex;
mod families;
mod precision;
mod registry;
#[cfg(test)]
mod tests;

pub use args::{Arg, is_complex_type, scalar_type};
pub use families::llama::updated_arguments;
pub use families::prim::scalar_result_type;
pub use registry::{Operator, find, operators};

/// Lowerings that the operators of other formats share.
pub mod fragments {
    pub use crate::families::activation::{elu, leaky_relu};
    pub use crate::families::convolution::transposed_conv;
    pub use crate::families::linear::{linear, with_bias};
    pub use crate::families::math::rsqrt;
    pub use crate::families::pooling::mean_of_taps;
    pub use crate::families::quantized::dequantize_along;
    pub use crate::families::resize::resize_linear;
    pub use crate::families::view::view;
    pub use crate::precision::widen;
}
