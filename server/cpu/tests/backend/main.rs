//! The compiled path as a whole: passes, planner, executor and kernels.

mod batching;
mod calls;
mod convolutions;
mod effects;
mod extremes;
mod generation;
mod halves;
mod harness;
mod lanes;
mod lines;
mod masks;
mod quantized;
mod random_graphs;
mod transformer;
mod widths;
