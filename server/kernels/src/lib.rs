//! SIMD compute kernels for `f32` and for quantized tensors, and the thread group that runs them.
//!
//! This crate is private to Pteron. It knows nothing of the graph and depends on no other part of
//! the server. Each routine is written once, and runs on AVX-512, AVX2, NEON or plain Rust.
//! The quantized kernels run on AVX2 or plain Rust, and their products on VNNI or Arm's dot product.
//!
//! Every kernel keeps to the same contract:
//!
//! - It is safe, and panics if a slice does not match the sizes given. Any size may be zero.
//! - It allocates nothing. Where it needs memory it takes `scratch`, of at least its
//!   `scratch_len` for the group's thread count, and fastest when aligned to 64 bytes.
//! - Neither scratch nor the output needs any particular contents.
//! - Strides count elements.
//! - It is not generic, so that its code is compiled here, optimized, in every profile.

#![allow(unsafe_code)]
// Register tiles are arrays indexed by constants, which is what lets the compiler unroll them.
#![allow(clippy::needless_range_loop)]

mod attention;
mod conv;
mod copy;
pub mod elementwise;
mod epilogue;
mod gemm;
mod math;
mod memory;
mod norm;
mod paged;
mod pool;
pub mod quantized;
mod reduce;
mod sample;
mod simd;
mod slab;
mod softmax;
#[cfg(test)]
mod testing;
mod threads;
mod window;

pub use attention::Attention;
pub use conv::{ConvPair, ConvSpec, PackedConv};
pub use copy::copy_strided;
pub use epilogue::{Activation, Epilogue};
pub use gemm::{BatchedProduct, PackedMatrix};
pub use memory::Strided;
pub use norm::{Norm, NormKind};
pub use paged::{PAGE, PagedAttention};
pub use pool::{Pool, PoolKind};
pub use reduce::{Reduction, reduce};
pub use sample::Draw;
pub use simd::instruction_set;
pub use slab::{Slab, ask_for_huge_pages};
pub use softmax::{log_softmax, softmax};
pub use threads::{Crew, ThreadGroup};
pub use window::{Images, Window};
