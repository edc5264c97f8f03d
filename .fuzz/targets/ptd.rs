//! The .ptd reader, and the lookup of a program's weights in it.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pteron_fuzz::{files, mutate, parse};

fuzz_target!(|input: &[u8]| drop(parse(input)));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    // A file's tables come before its weights.
    let tables = |input: &[u8]| {
        let data_files = files(input).into_iter().skip(1);
        (data_files.map(|file| file.start..file.end.min(file.start + 1024))).collect()
    };
    mutate::within(tables, (data, size, max_size, seed))
});
