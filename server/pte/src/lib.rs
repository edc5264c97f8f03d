//! ExecuTorch programs as graphs: reads .pte and .ptd files, and imports each method with its
//! XNNPACK blobs inlined.
//!
//! A file is untrusted. `format` reads it within the `limits`, `survey` finds what each method
//! needs, and `import` runs the method's instructions on graph values.
//!
//! Private to Pteron. Depends on `aten`, `graph` and `tensor`.

#![forbid(unsafe_code)]

mod call;
mod format;
mod import;
mod limits;
mod memory;
mod program;
mod survey;
mod xnnpack;

pub use program::Program;

/// Every ATen operator, prim operator and XNNPACK node that can be imported, sorted.
pub fn operators() -> Vec<&'static str> {
    let mut names: Vec<_> = pteron_aten::operators().chain(xnnpack::names()).collect();
    names.sort_unstable();
    names
}

/// The delegates whose blobs can be imported.
pub fn delegates() -> Vec<&'static str> {
    vec![format::xnnpack::BACKEND]
}
