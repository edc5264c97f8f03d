//! The whole way from an ONNX file to an answer. The file also stands for each of its external ones.

#![no_main]

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use libfuzzer_sys::{fuzz_crossover, fuzz_mutator, fuzz_target};
use pteron_fuzz::engine::load_and_call;
use pteron_fuzz::{onnx, unless_refused};
use pteron_onnx::{Program, external_files};

fuzz_target!(|input: &[u8]| {
    if let Some(program) = parse(&Bytes::copy_from_slice(input)) {
        load_and_call(Arc::new(program));
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    onnx::mutate(data, size, max_size, seed)
});

fuzz_crossover!(|first: &[u8], second: &[u8], out: &mut [u8], seed: u32| {
    onnx::join(first, second, out, seed).unwrap_or(0)
});

fn parse(file: &Bytes) -> Option<Program> {
    let names = unless_refused(external_files(file))?.into_iter();
    let external = names.take(4).map(|name| (name, file.clone())).collect();
    unless_refused(Program::parse(file, &external, &BTreeMap::new()))
}
