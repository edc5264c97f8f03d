//! What exporters spell out runs as the operators that it stands for.

use pteron_graph::{Op, Program};
use pteron_tensor::Tensor;

use crate::case::{Loaded, OWN};
use crate::writer::*;

fn plan(case: &str) -> String {
    let loaded = Loaded::open(&OWN.join(case)).unwrap();
    loaded.model.report(0).plan.to_lowercase()
}

#[test]
fn attention_norms_and_gelu_are_recognized_and_no_size_is_read_back() {
    let plan = plan("torchscript-mixer-11");
    for (part, is_there) in [
        ("attention", true),
        ("norm", true),
        ("gelu", true),
        ("softmax", false),
        ("read", false),
    ] {
        assert_eq!(plan.contains(part), is_there, "{part}: {plan}");
    }
}

#[test]
fn both_quantized_forms_run_on_integers() {
    for case in ["QDQ-QInt8", "QDQ-QUInt8", "QOperator-QUInt8"] {
        let plan = plan(&format!("static-{case}"));
        let counts = ["qconv", "qmatmul"].map(|name| plan.matches(name).count());
        assert!(counts[0] >= 2 && counts[1] >= 1, "{plan}");
    }
}

#[test]
fn the_trips_of_a_loop_share_a_constant_that_is_given_as_a_list() {
    let body = [
        node("Constant", "", "list", &[ints("value_ints", &[7; 100])]),
        node("Add", "row list", "sum", &[]),
        input("row", &[]),
        output("sum"),
    ];
    let scan = node(
        "Scan",
        "x",
        "y",
        &[subgraph("body", &body), int("num_scan_inputs", 1)],
    );
    let program = parse(model(&[scan, input("x", &["5"]), output("y")])).unwrap();

    // The first load takes the graph that parsing built, and the second builds its own.
    for _ in 0..2 {
        let graph = program.first_graph(0).unwrap();
        let lists = graph
            .nodes()
            .filter(|(_, x)| matches!(&x.op, Op::Const(x) if x.0.len() == 100));
        assert_eq!(lists.count(), 1);
    }
}

#[test]
fn one_plan_serves_every_size_of_image() {
    let mut loaded = Loaded::open(&OWN.join("torchscript-network")).unwrap();
    for shape in [[1, 3, 9, 14], [5, 3, 2, 2]] {
        let image = Tensor::from_vec(shape.into(), vec![0f32; shape.iter().product()]);
        assert_eq!(loaded.call(&[image]).unwrap()[0].shape(), [shape[0], 5]);
    }
    assert_eq!(loaded.model.plans_compiled(), 1);
}
