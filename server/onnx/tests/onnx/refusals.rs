//! Files and calls that are wrong, or past a limit.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use pteron_graph::ErrorKind::{self, *};
use pteron_graph::Result;
use pteron_onnx::{Program, external_files};
use pteron_tensor::{EValue, Tensor};

use crate::case::{Loaded, OWN};
use crate::writer::*;

#[track_caller]
fn assert_refused<T>(result: Result<T>, kind: ErrorKind, part: &str) {
    let error = result.err().expect("it was accepted");
    assert!(
        error.kind() == kind && error.to_string().contains(part),
        "{error:?}"
    );
}

fn load(file: Vec<u8>) -> Result<Loaded> {
    Loaded::new(parse(file)?, 16 << 20)
}

/// From `x` to `y`.
fn of_nodes(nodes: &[Vec<u8>]) -> Vec<u8> {
    model(&[nodes.concat(), input("x", &["2"]), output("y")])
}

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::from_vec(shape.to_vec(), vec![0f32; shape.iter().product()])
}

#[test]
fn every_unsupported_operator_is_named_even_in_a_branch() {
    let branch = subgraph("then_branch", &[node("Unique", "x", "u", &[]), output("u")]);
    let file = of_nodes(&[node("Det", "x", "d", &[]), node("If", "d", "y", &[branch])]);
    assert_refused(load(file), Unsupported, "ai.onnx::Det; ai.onnx::Unique");
}

#[test]
fn what_a_lowering_would_pass_over_is_refused() {
    let attribute = of_nodes(&[node("Add", "x x", "y", &[int("broadcast", 1)])]);
    assert_refused(load(attribute), Unsupported, "the attribute \"broadcast\"");
    assert_refused(
        load(of_nodes(&[node("Neg", "x x", "y", &[])])),
        Unsupported,
        "input 1",
    );
    assert_refused(
        load(of_nodes(&[node("Neg", "x", "y z", &[])])),
        Unsupported,
        "output 1",
    );
}

/// The last node's inputs may be `x`, `u` of `uint8` and `i` of `int8`.
#[track_caller]
fn assert_node_refused(last: Vec<u8>, kind: ErrorKind, part: &str) {
    let casts = [("u", 2), ("i", 3)].map(|(name, to)| node("Cast", "x", name, &[int("to", to)]));
    let file = model(&[
        casts.concat(),
        last,
        input("x", &["1", "4", "4"]),
        output("y"),
    ]);
    assert_refused(load(file), kind, part);
}

#[test]
fn an_attribute_of_a_kindred_operator_is_refused() {
    for (operator, inputs, name) in [
        ("Relu", "x", "alpha"),
        ("Elu", "x", "beta"),
        ("RNN", "x x x", "linear_before_reset"),
        ("RNN", "x x x", "input_forget"),
    ] {
        let last = node(operator, inputs, "y", &[int(name, 1)]);
        assert_node_refused(last, Unsupported, name);
    }
}

#[test]
fn a_node_that_contradicts_itself_is_refused() {
    for (operator, inputs) in [("MatMulInteger", "u u i"), ("DequantizeLinear", "u x i")] {
        let last = node(operator, inputs, "y", &[]);
        assert_node_refused(last, Malformed, "can't have a zero point of int8");
    }
    let split = node("Split", "x", "y z", &[int("num_outputs", 4)]);
    assert_node_refused(split, Malformed, "num_outputs");
}

#[test]
fn what_is_lacking_is_not_called_damage() {
    let settings = [
        field(7, "com.microsoft"),
        int("num_heads", 1),
        int("rotary_embedding_dim", 2),
    ];
    let rotary = node("RotaryEmbedding", "x i x x", "y", &settings);
    assert_node_refused(rotary, Unsupported, "half as wide as rotary_embedding_dim");

    let yes = node("Constant", "", "yes", &[int("value_int", 1)]);
    let dropout = [yes, node("Dropout", "x  yes", "y", &[])].concat();
    assert_node_refused(dropout, Unsupported, "training mode");
}

#[test]
fn an_error_of_a_call_names_the_node() {
    for (name, shown) in [("", "ArgMax (output \"y\")"), ("best", "ArgMax \"best\"")] {
        let best = node("ArgMax", "x", "y", &[field(3, name)]);
        let mut loaded = load(model(&[best, input("x", &["n"]), output("y")])).unwrap();
        assert_refused(loaded.call(&[zeros(&[0])]), InvalidInput, shown);
    }
}

#[test]
fn an_output_that_is_listed_twice_is_one_output() {
    let file = of_nodes(&[node("Exp", "x", "y", &[]), output("y")]);
    let answer = load(file).unwrap().call(&[zeros(&[2])]).unwrap();
    assert_eq!(answer, [Tensor::from_vec(vec![2], vec![1f32; 2])]);
}

#[test]
fn the_copies_of_a_sequence_are_limited() {
    let erase = |i| node("SequenceErase", &format!("{i}"), &format!("{}", i + 1), &[]);
    let file = model(&[
        node("SplitToSequence", "x", "0", &[]),
        (0..2000).flat_map(erase).collect(),
        node("SequenceLength", "2000", "y", &[]),
        input("x", &["6000"]),
        output("y"),
    ]);
    assert_refused(load(file), Exhausted, "entries of sequences");
}

#[test]
fn nodes_may_come_in_any_order_but_not_in_a_cycle() {
    let unsorted = of_nodes(&[node("Neg", "e", "y", &[]), node("Exp", "x", "e", &[])]);
    let answer = load(unsorted).unwrap().call(&[zeros(&[2])]).unwrap();
    assert_eq!(answer, [Tensor::from_vec(vec![2], vec![-1f32; 2])]);

    let cycle = of_nodes(&[node("Neg", "e", "y", &[]), node("Exp", "y", "e", &[])]);
    assert_refused(load(cycle), Malformed, "cycle");
}

#[test]
fn external_data_must_lie_in_the_folder_and_be_whole() {
    let at = |location| of_nodes(&[node("Add", "x w", "y", &[]), external("w", location)]);
    for outside in ["../w", "a/../../w", "/w", "..\\w", "C:w", ".a/w", ""] {
        assert_refused(
            external_files(&at(outside).into()),
            Malformed,
            "within the model's folder",
        );
    }
    let file = at("./a\\w").into();
    assert_eq!(Vec::from_iter(external_files(&file).unwrap()), ["a/w"]);

    let with = |size| HashMap::from([("a/w".into(), vec![0; size].into())]);
    assert!(Program::parse(&file, &with(8), &BTreeMap::new()).is_ok());
    assert_refused(
        Program::parse(&file, &with(7), &BTreeMap::new()),
        Malformed,
        "cut short",
    );
}

#[test]
fn a_small_file_cannot_ask_for_much() {
    let empty_nodes = model(&[field(1, []).repeat(200_000)]);
    assert_refused(parse(empty_nodes), Exhausted, "unfolds to more than");

    let nest = |inner, _| node("If", "x", "y", &[subgraph("then_branch", &[inner])]);
    assert_refused(
        parse(of_nodes(&[(0..40).fold(Vec::new(), nest)])),
        Exhausted,
        "levels of subgraphs",
    );

    let ports = [input("i", &[]), input("c", &[]), output("c")];
    let endless = of_nodes(&[
        node("Loop", " ", "", &[subgraph("body", &ports)]),
        node("Neg", "x", "y", &[]),
    ]);
    assert_refused(load(endless), Exhausted, "limit");

    let body = field(
        7,
        [field(1, "x"), field(2, "y"), field(4, "Again")].concat(),
    );
    let function = field(
        25,
        [field(1, "Again"), field(4, "x"), field(5, "y"), body].concat(),
    );
    let recursive = [of_nodes(&[node("Again", "x", "y", &[])]), function].concat();
    assert_refused(
        load(recursive),
        Exhausted,
        "levels of subgraphs and functions",
    );
}

#[test]
fn an_unbounded_axis_is_limited_by_memory_or_by_its_bound() {
    let nodes = [
        node("Transpose", "x", "t", &[]),
        node("MatMul", "x t", "y", &[]),
    ];
    let file = model(&[nodes.concat(), input("x", &["rows", "1"]), output("y")]);
    let mut free = load(file.clone()).unwrap();
    assert_refused(free.call(&[zeros(&[100_000, 1])]), Exhausted, "");
    assert_eq!(
        free.call(&[zeros(&[300, 1])]).unwrap()[0].shape(),
        [300, 300]
    );

    let file = file.into();
    let bounded = |name: &str| Program::parse(&file, &HashMap::new(), &[(name.into(), 4)].into());
    for name in ["rows", "x.0"] {
        let mut loaded = Loaded::new(bounded(name).unwrap(), 1 << 20).unwrap();
        assert!(loaded.call(&[zeros(&[4, 1])]).is_ok());
        let message = "x has shape [5, 1], but axis 0 has a bound of 4";
        assert_refused(loaded.call(&[zeros(&[5, 1])]), InvalidInput, message);
    }
    assert_refused(
        bounded("row"),
        Malformed,
        "the model has [\"rows\", \"x.0\"]",
    );
}

#[test]
fn a_shape_that_an_input_gives_wrongly_is_the_callers_fault() {
    let mut loaded = Loaded::open(&OWN.join("shape-input")).unwrap();
    let mut call = |shape: [i64; 2]| {
        loaded.call(&[zeros(&[2, 3, 4]), Tensor::from_vec(vec![2], shape.into())])
    };
    assert_refused(call([5, 5]), InvalidInput, "24 is not 25");
    assert_refused(call([-2, 12]), InvalidInput, "negative");
    assert_eq!(call([12, 2]).unwrap()[0].shape(), [12, 2]);
}

#[test]
fn a_damaged_file_is_refused_or_runs_and_is_never_a_fault_of_ours() {
    let rounds = std::env::var("ONNX_DAMAGE_ROUNDS").map_or(20, |x| x.parse().unwrap());
    for case in fs::read_dir(&*OWN)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let whole = fs::read(case.join("model.onnx")).unwrap();
        assert_refused(
            parse(whole[..whole.len() / 2].into()),
            Malformed,
            "cut short",
        );

        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..rounds {
            let (mut file, place) = (whole.clone(), random.usize(..whole.len()));
            file[place] = if random.bool() {
                random.u8(..6)
            } else {
                file[place] ^ 1 << random.u8(..8)
            };
            let called = load(file).and_then(|mut loaded| {
                let inputs = loaded
                    .model
                    .warm_up_inputs(0)
                    .unwrap_or_default()
                    .into_iter();
                let tensor = |x| {
                    if let EValue::Tensor(x) = x {
                        Some(x)
                    } else {
                        None
                    }
                };
                loaded.call(&Vec::from_iter(inputs.filter_map(tensor)))
            });
            assert!(
                !called.as_ref().is_err_and(|x| x.kind() == Internal),
                "{case:?} {place}: {called:?}"
            );
        }
    }
}
