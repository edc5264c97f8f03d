//! What the fuzz targets share. But for ONNX, an input is a .pte file followed by its .ptd files.

pub mod engine;
pub mod mutate;
pub mod onnx;

use std::ops::Range;

use bytes::Bytes;
use memchr::memmem::find_iter;
use pteron_graph::{ErrorKind, Result};
use pteron_pte::Program;

/// The .pte file, and then each .ptd file.
pub fn files(input: &[u8]) -> Vec<Range<usize>> {
    let later = find_iter(input, b"FT01FH01").filter_map(|at| at.checked_sub(4));
    let bounds: Vec<_> = [0].into_iter().chain(later).chain([input.len()]).collect();
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// The flatbuffer of the .pte file, without the weights after it.
pub fn structure(input: &[u8]) -> Range<usize> {
    let end = files(input)[0].end;
    match input.get(8..12) {
        Some(b"eh00") => 0..number(input, 16).min(end),
        _ => 0..end,
    }
}

/// The header and the flatbuffer of each XNNPACK blob.
pub fn blobs(input: &[u8]) -> Vec<Range<usize>> {
    let end = |at| at + number(input, at + 6) + number(input, at + 10);
    let blobs = find_iter(input, b"XH00").map(|at| at..end(at).min(input.len()));
    blobs.collect()
}

fn number(input: &[u8], at: usize) -> usize {
    let bytes = input.get(at..).and_then(<[u8]>::first_chunk);
    bytes.map_or(0, |&bytes| u32::from_le_bytes(bytes) as usize)
}

pub fn parse(input: &[u8]) -> Option<Program> {
    let copy = |file| Bytes::copy_from_slice(&input[file]);
    let files: Vec<_> = files(input).into_iter().map(copy).collect();
    unless_refused(Program::parse(files[0].clone(), &files[1..]))
}

/// A refusal is an answer. An internal error is a finding.
#[track_caller]
pub fn unless_refused<T>(result: Result<T>) -> Option<T> {
    if let Err(error) = &result {
        assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
    }
    result.ok()
}
