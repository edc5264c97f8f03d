use bytes::Bytes;
use pteron_graph::{ErrorKind, Program as _, Result};
use pteron_pte::Program;
use pteron_tensor::EValue;

use crate::case::Case;
use crate::session::Session;
use crate::{effect, fixture};

fn import(file: Vec<u8>) -> Result<()> {
    let program = Program::parse(file.into(), &[])?;
    let mut methods = program.methods().iter().enumerate();
    methods.try_for_each(|(index, method)| program.import(index, &method.bounds(), &[])?.verify())
}

/// Makes the case's first call twice, so that the second meets the state that the first left.
fn run(file: Vec<u8>, inputs: &[EValue]) -> Result<()> {
    let mut session = Session::open(Program::parse(file.into(), &[])?)?;
    for method in (0..session.model.methods().len()).flat_map(|method| [method; 2]) {
        session.call(method, inputs)?;
    }
    Ok(())
}

/// Some mutants of a file must be refused and some not, and none may meet a bug.
fn assert_survives_mutation(case: &Case, rounds: u64, load: impl Fn(Vec<u8>) -> Result<()>) {
    let mut refused = 0;
    for round in 0..rounds {
        let (mut file, mut random) = (case.pte.to_vec(), fastrand::Rng::with_seed(round));
        for _ in 0..random.usize(1..5) {
            // Most of a file is weights, which come last, so favour its start.
            let end = random.usize(1..=file.len());
            let at = random.usize(..end);
            match random.u8(..4) {
                0 => file[at] ^= 1 << random.u8(..8),
                1 => file[at] = random.u8(..),
                2 => file[at & !3] = file[at & !3].wrapping_add_signed(random.i8(-2..=2)),
                _ => file[at & !3] = random.u8(..8),
            }
        }
        if let Err(error) = load(file) {
            let folder = case.folder.display();
            assert_ne!(
                error.kind(),
                ErrorKind::Internal,
                "{folder}, {round}: {error}"
            );
            refused += 1;
        }
    }
    assert!((1..rounds).contains(&refused), "{refused} refused");
}

fn reason(file: &[u8], data: &[Bytes]) -> String {
    let Err(error) = Program::parse(Bytes::copy_from_slice(file), data) else {
        panic!("the file was accepted");
    };
    assert_eq!(error.kind(), ErrorKind::Malformed, "{error}");
    error.to_string()
}

/// The file with the last `from` in it replaced by `to`.
fn replaced(file: &[u8], from: &[u8], to: &[u8]) -> Vec<u8> {
    let start = file.windows(from.len()).rposition(|at| at == from).unwrap();
    [&file[..start], to, &file[start + to.len()..]].concat()
}

#[test]
fn mutated_files_are_refused_or_give_sound_graphs() {
    for (name, rounds) in [
        ("add", 1000),
        ("dtypes", 500),
        ("methods", 1000),
        ("scalars", 1000),
        ("bert-portable", 60),
        ("bert-xnnpack", 60),
        ("mobilenet-portable", 60),
        ("resnet-xnnpack", 100),
    ] {
        assert_survives_mutation(&fixture(name), rounds, import);
    }
}

#[test]
fn mutated_programs_with_effects_are_refused_or_run() {
    for name in [
        "shared",
        "cache",
        "decoder",
        "kernels",
        "guarded",
        "nested",
        "selections",
        "items",
        "gate",
    ] {
        let case = effect(name);
        let inputs = case.inputs();
        assert_survives_mutation(&case, 150, |file| run(file, &inputs));
    }
}

#[test]
fn a_truncated_file_says_so() {
    for name in ["add", "methods", "resnet-portable", "bert-xnnpack"] {
        let file = fixture(name).pte;
        // A flatbuffer may end with padding, which nothing reads.
        for len in (1..file.len() - 8).step_by(file.len() / 200) {
            let reason = reason(&file[..len], &[]);
            assert!(reason.contains("truncated"), "{name} at {len}: {reason}");
        }
    }
}

#[test]
fn another_kind_of_file_is_named() {
    for (file, hint) in [
        (&b""[..], "empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\n",
            "git lfs pull",
        ),
        (b"PK\x03\x04\0\0\x08\x08\0\0", "PyTorch checkpoint"),
        (b"\x08\x0a\x12\x07pytorch", ".onnx"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x40\0\0\0FT01FH01", ".ptd"),
        (b"\x40\0\0\0ET13\0\0\0\0", "another version"),
    ] {
        let reason = reason(file, &[]);
        assert!(reason.contains(hint), "{reason}");
    }
}

#[test]
fn a_bad_weights_file_is_named() {
    let pointer = Bytes::from_static(b"version https://git-lfs.github.com/spec/v1\n");
    let reason = reason(&fixture("add").pte, &[pointer]);
    assert!(reason.starts_with(".ptd file 1 of 1") && reason.contains("Git LFS"));
}

#[test]
fn a_missing_weight_is_named() {
    // The delegate asks for each weight by its SHA-256, in hexadecimal.
    let file = fixture("resnet-xnnpack").pte;
    let is_key = |text: &&[u8]| text.iter().all(u8::is_ascii_hexdigit);
    let key = file.windows(64).find(is_key).unwrap();

    let reason = reason(&replaced(&file, key, b"lost"), &[]);
    assert!(
        reason.contains("weight \"lost") && reason.contains(".ptd"),
        "{reason}"
    );
}
