//! What .pte and .ptd files share: an identifier, and segments after the flatbuffer.

use pteron_graph::{Error, Result};

use super::flatbuffer::{Field, Table};

pub(super) const PTE: &[u8] = b"ET12";
pub(super) const PTD: &[u8] = b"FT01";

/// Checks a file's identifier. If it is wrong, says what the file seems to be.
pub(super) fn identify(file: &[u8], identifier: &[u8]) -> Result<()> {
    let expected = match identifier {
        PTE => "an ExecuTorch program (.pte)",
        _ => "an ExecuTorch weights file (.ptd)",
    };
    let found = match (file.get(4..8), file) {
        (Some(found), _) if found == identifier => return Ok(()),
        (_, []) => "it is empty",
        (None, _) => "it is truncated",
        (Some(PTE), _) => "it is a program, whose name should end in .pte",
        (Some(PTD), _) => "it holds weights alone: name it .ptd and put it beside its program",
        (Some([b'E', b'T', b'0'..=b'9', b'0'..=b'9']), _) => {
            "it has another version of the format than ET12; export it with ExecuTorch 0.4 to 1.x"
        }
        (Some([b'B', b'P', b'0'..=b'9', b'0'..=b'9']), _) => {
            "it is a bundled program (.bpte); save the program without its test cases"
        }
        _ if file.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; run `git lfs pull` to get the file itself"
        }
        (_, [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..]) => {
            "it is a zip archive or a PyTorch checkpoint (.pt, .pt2); unpack it, or export the \
             model with `to_executorch()`"
        }
        (_, [0x1f, 0x8b, ..]) => "it is compressed with gzip; unpack it",
        (_, [0x08, 1..=32, 0x12 | 0x1a | 0x22 | 0x28 | 0x3a, ..]) => {
            "it looks like an ONNX model, whose name should end in .onnx"
        }
        _ if file.trim_ascii_start().starts_with(b"<") => {
            "it looks like a web page; download the raw file"
        }
        _ => "its identifier is missing",
    };
    Err(Error::malformed(format!(
        "the file is not {expected}: {found}"
    )))
}

/// `size` bytes of `whole`, from `offset`.
pub(super) fn part(whole: &[u8], offset: u64, size: u64) -> Option<&[u8]> {
    let rest = whole.get(usize::try_from(offset).ok()?..)?;
    rest.get(..usize::try_from(size).ok()?)
}

/// Like [`part`], for a range that the file's own header or tables promise.
pub(super) fn promised(file: &[u8], offset: u64, size: u64) -> Result<&[u8]> {
    part(file, offset, size).ok_or_else(|| {
        Error::malformed(format!(
            "the file is truncated: it has {} bytes, but describes at least {}; copy or download \
             it again",
            file.len(),
            offset.saturating_add(size)
        ))
    })
}

/// The segments that a vector of `{offset, size}` tables places after `base`.
pub(super) fn segments<'a>(
    root: Table<'_>,
    field: Field,
    file: &'a [u8],
    base: u64,
) -> Result<Vec<&'a [u8]>> {
    root.tables(field, |segment| match (segment.get(0)?, segment.get(1)?) {
        (_, 0) => Ok(&[][..]),
        _ if base == 0 => Err(Error::malformed(
            "the file is damaged: it has segments, but no header that places them",
        )),
        (offset, size) => promised(file, base.saturating_add(offset), size),
    })
}
