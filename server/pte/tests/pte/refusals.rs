//! Each limit in docs/limits.md that a file can pass, and what no exporter writes.

use pteron_graph::ErrorKind::{self, Exhausted, Malformed, Unsupported};
use pteron_tensor::Tensor;

use crate::session::Session;
use crate::writer::{BOOL, F32, I64, Writer};

/// `build` is given an input, `f32[2]`, and returns the method's output.
fn load(build: impl FnOnce(&mut Writer, i32) -> i32) -> pteron_graph::Result<Session> {
    let mut w = Writer::default();
    let x = w.input(F32, &[2]);
    let y = build(&mut w, x);
    Session::open(w.finish(&[y])?)
}

#[track_caller]
fn assert_refused(kind: ErrorKind, reason: &str, build: impl FnOnce(&mut Writer, i32) -> i32) {
    let Err(error) = load(build) else {
        panic!("the program was loaded");
    };
    assert!(error.to_string().contains(reason), "{error}");
    assert_eq!(error.kind(), kind, "{error}");
}

fn negate(w: &mut Writer, x: i32) {
    w.call("aten::neg.out", &[x, x, x]);
}

#[test]
fn another_delegate_is_named_with_the_way_out() {
    for backend in ["QnnBackend", "CoreMLBackend", "VulkanBackend"] {
        let reason =
            format!("{backend} (export again with XnnpackPartitioner, or with no partitioner)");
        assert_refused(Unsupported, &reason, |w, x| {
            let y = w.tensor(F32, &[2]);
            w.delegate(backend, &[x, y]);
            y
        });
    }
}

#[test]
fn too_many_methods_values_or_instructions() {
    assert_refused(
        Exhausted,
        "257 methods are more than the limit of 256",
        |w, x| {
            w.copies = 256;
            x
        },
    );
    assert_refused(
        Exhausted,
        "2000001 values are more than the limit of 2000000",
        |w, x| {
            w.values.resize(2_000_001, w.values[0]);
            x
        },
    );
    assert_refused(
        Exhausted,
        "250001 instructions are more than the limit of 250000",
        |w, x| {
            negate(w, x);
            w.instructions.resize(250_001, w.instructions[0]);
            x
        },
    );
}

#[test]
fn too_many_axes() {
    assert!(load(|w, _| w.input(F32, &[1; 16])).is_ok());
    let reason = "17 axes are more than the limit of 16";
    assert_refused(Exhausted, reason, |w, _| w.input(F32, &[1; 17]));

    assert_refused(
        Exhausted,
        "4097 dynamic axes of inputs are more than the limit of 4096",
        |w, x| {
            let dynamic = w.tensor_at(0, F32, &[2], true);
            w.inputs.extend([dynamic; 4097]);
            x
        },
    );
}

#[test]
fn too_long_a_name() {
    assert_refused(Malformed, "more than 1024 bytes", |w, x| {
        w.call(&"a".repeat(1025), &[x]);
        x
    });
}

#[test]
fn a_structure_that_outgrows_its_file() {
    assert_refused(Exhausted, "the limit for a file of its size", |w, x| {
        w.ints(&[0; 1000]);
        w.values.extend([*w.values.last().unwrap(); 10_000]);
        x
    });
}

#[test]
fn too_deep_a_nesting() {
    fn nest(w: &mut Writer, x: i32, condition: i32, depth: usize) {
        match depth {
            0 => negate(w, x),
            _ if depth.is_multiple_of(2) => w.repeat(1, 1, |w| {
                negate(w, x);
                nest(w, x, condition, depth - 1);
            }),
            _ => w.cond(condition, |w| nest(w, x, condition, depth - 1), |_| {}),
        }
    }
    let nested = |depth| {
        move |w: &mut Writer, x| {
            let condition = w.input(BOOL, &[]);
            nest(w, x, condition, depth);
            x
        }
    };
    load(nested(16)).unwrap();
    let reason = "17 levels of cond, map and scan are more than the limit of 16";
    assert_refused(Exhausted, reason, nested(17));
}

#[test]
fn too_long_a_loop() {
    assert_refused(
        Exhausted,
        "unroll to more than the limit of 250000 instructions",
        |w, x| {
            w.repeat(i64::MAX, 1, |_| {});
            x
        },
    );
    assert_refused(Exhausted, "nodes", |w, x| {
        w.repeat(10_000, 1, |w| (0..20).for_each(|_| negate(w, x)));
        x
    });
}

#[test]
fn too_many_reads() {
    let conds = |count| {
        move |w: &mut Writer, x| {
            let condition = w.input(BOOL, &[]);
            w.repeat(count, 1, |w| w.cond(condition, |w| negate(w, x), |_| {}));
            x
        }
    };
    load(conds(256)).unwrap();
    assert_refused(Exhausted, "at most 256 sizes or conditions", conds(257));
}

#[test]
fn too_intricate_a_size() {
    assert_refused(Unsupported, "more than 128 terms", |w, x| {
        let (input, size) = (w.input(I64, &[]), w.int(0));
        let three = w.int(3);
        w.call("aten::_local_scalar_dense", &[input, size]);
        w.repeat(200, 1, |w| {
            w.call("executorch_prim::floordiv.int", &[size, three, size])
        });
        x
    });
}

#[test]
fn a_shape_of_too_many_sums() {
    assert_refused(Unsupported, "more than 1024 terms", |w, _| {
        let (x, y) = (
            w.tensor_at(0, F32, &[2; 16], true),
            w.tensor_at(1 << 20, F32, &[4; 16], true),
        );
        let (widths, zero) = (w.ints(&[1; 32]), w.int(0));
        w.inputs.push(x);
        w.call("aten::constant_pad_nd.out", &[x, widths, zero, y, y]);
        y
    });
}

#[test]
fn a_vast_constant_is_not_folded_and_its_call_meets_the_cap() {
    let mut session = load(|w, _| {
        let (end, y) = (w.int(1 << 30), w.tensor_at(1 << 20, F32, &[1 << 30], false));
        w.call("aten::arange.out", &[end, y, y]);
        y
    })
    .unwrap();
    let x = Tensor::from_vec(vec![2], vec![0f32; 2]);
    assert_eq!(session.call(0, &[x.into()]).unwrap_err().kind(), Exhausted);
}

#[test]
fn a_vast_state_meets_the_cap() {
    assert_refused(Exhausted, "GiB", |w, x| {
        let state = w.tensor_at(1 << 20, F32, &[1 << 30], false);
        negate(w, state);
        x
    });
}

#[test]
fn any_other_jump() {
    let reason = "a jump that is not part of a cond, a map or a scan";
    for target in 0..=3 {
        assert_refused(Unsupported, reason, |w, x| {
            let condition = w.input(BOOL, &[]);
            negate(w, x);
            w.jump_unless(condition, target);
            negate(w, x);
            x
        });
    }
    for step in [0, 2] {
        assert_refused(Malformed, "in steps of 1", |w, x| {
            w.repeat(4, step, |w| negate(w, x));
            x
        });
    }
}

#[test]
fn part_of_a_tensor_is_not_taken_for_state() {
    assert_refused(
        Unsupported,
        "shares with one of another type or size",
        |w, x| {
            let (whole, half) = (
                w.tensor_at(0, F32, &[2], false),
                w.tensor_at(4, F32, &[1], false),
            );
            w.call("aten::neg.out", &[x, whole, whole]);
            half
        },
    );
}
