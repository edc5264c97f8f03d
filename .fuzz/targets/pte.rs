//! The .pte reader, and the survey of each method.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pteron_fuzz::{mutate, parse, structure};

fuzz_target!(|input: &[u8]| drop(parse(input)));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::within(|input| vec![structure(input)], (data, size, max_size, seed))
});
