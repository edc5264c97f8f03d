use std::collections::HashSet;

use pteron_graph::{Admission, ErrorKind, Graph, Op, Program, ValueMeta};
use pteron_tensor::{DType, EValue};

use crate::fixture;

fn assert_right(name: &str) {
    let report = fixture(name).run().unwrap();
    assert!(report.calls > 0, "{name} has no calls");
    assert_eq!(report.mismatches, [""; 0], "{name}");
    assert_eq!(report.misses, 0, "{name} needs more than one graph");
}

fn import(program: &impl Program) -> Graph {
    program
        .import(0, &program.methods()[0].bounds(), &[])
        .unwrap()
}

#[test]
fn portable_networks_give_their_recorded_outputs() {
    for network in ["resnet", "mobilenet", "vit", "bert"] {
        assert_right(&format!("{network}-portable"));
    }
}

#[test]
fn delegated_networks_give_their_recorded_outputs() {
    for network in ["resnet", "mobilenet", "vit", "bert"] {
        assert_right(&format!("{network}-xnnpack"));
    }
}

#[test]
fn methods_scalars_and_every_dtype_give_their_recorded_outputs() {
    for name in ["methods", "scalars", "dtypes"] {
        assert_right(name);
    }
}

#[test]
fn dynamic_inputs_may_broadcast_in_another_graph() {
    let case = fixture("add");
    assert_eq!(case.run().unwrap().mismatches, [""; 0]);

    let program = case.parse().unwrap();
    let graph = import(&program);
    let admit = |a: [usize; 2], b: [usize; 2]| graph.symbols().admit(&[&a, &b]);
    assert!(matches!(admit([7, 0], [7, 0]), Admission::Admitted(_)));
    assert_eq!(admit([7, 3], [1, 3]), Admission::Missed);

    let error = program
        .import(0, &[vec![7, 3], vec![2, 3]], &[])
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(
        error.to_string(),
        "aten::add.out (instruction 0): shapes [7, 3] and [2, 3] do not broadcast"
    );
}

#[test]
fn examples_must_fit_the_signature() {
    let program = fixture("add").parse().unwrap();
    for examples in [vec![], vec![vec![4], vec![4]], vec![vec![4097, 1]; 2]] {
        let error = program.import(0, &examples, &[]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_signature_has_bounds_and_baked_in_scalars() {
    let bert = fixture("bert-xnnpack").parse().unwrap();
    let (_, ids) = bert.methods()[0].tensor_inputs().next().unwrap();
    assert_eq!(ids.to_string(), "int64[<=4, <=32]");
    assert_eq!(bert.methods()[0].delegates, pteron_pte::delegates());

    let program = fixture("methods").parse().unwrap();
    let mut methods = program.methods().iter();
    let constant = methods.find(|m| m.name == "get_max_seq_len").unwrap();
    assert_eq!(constant.outputs, [ValueMeta::Fixed(EValue::Int(128))]);
}

#[test]
fn every_missing_operator_is_named() {
    let program = fixture("unsupported").parse().unwrap();
    let method = &program.methods()[0];
    assert_eq!(
        method.unsupported,
        ["example::warp.out", "example::weave.out"]
    );

    let error = program.import(0, &method.bounds(), &[]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(
        error
            .to_string()
            .contains("example::warp.out; example::weave.out")
    );
}

#[test]
fn graphs_share_the_programs_weights_and_nothing_holds_the_file() {
    let weights = |graph: &Graph| -> HashSet<_> {
        let constants = graph.nodes().filter_map(|(_, node)| match &node.op {
            Op::Const(constant) if constant.0.len() > 64 => Some(&constant.0),
            _ => None,
        });
        let floats = constants.filter(|tensor| tensor.dtype() == DType::F32);
        floats.map(|tensor| tensor.bytes().as_ptr()).collect()
    };

    for name in ["resnet-portable", "resnet-xnnpack"] {
        let case = fixture(name);
        let program = case.parse().unwrap();
        assert!(case.pte.is_unique());

        let (first, second) = (import(&program), import(&program));
        assert!(!weights(&first).is_empty());
        assert_eq!(weights(&first), weights(&second));
    }
}

#[test]
fn a_node_names_the_operator_that_it_came_from() {
    for (name, operator) in [
        ("resnet-portable", "aten::convolution.out"),
        ("resnet-xnnpack", "xnn::XNNConv2d"),
    ] {
        let graph = import(&fixture(name).parse().unwrap());
        let mut nodes = graph.nodes().map(|(_, node)| node);
        let conv = nodes.find(|node| matches!(node.op, Op::Conv { .. }));
        assert_eq!(&*conv.unwrap().origin.operator, operator);
        assert!(pteron_pte::operators().binary_search(&operator).is_ok());
    }
}
