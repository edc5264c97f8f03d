//! The XNNPACK reader, and the inlining of a blob's nodes.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pteron_fuzz::{blobs, mutate, parse, unless_refused};
use pteron_graph::Program;

fuzz_target!(|input: &[u8]| {
    let Some(program) = parse(input) else {
        return;
    };
    for (index, method) in program.methods().iter().enumerate() {
        let graph = program.import(index, &method.bounds(), &[]);
        unless_refused(graph.and_then(|graph| graph.verify()));
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::within(blobs, (data, size, max_size, seed))
});
