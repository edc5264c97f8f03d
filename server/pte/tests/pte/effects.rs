//! State, control flow and sizes that depend on data, from the file to the CPU's answer.

use pteron_graph::{ErrorKind, Program};
use pteron_tensor::{EValue, Tensor};

use crate::session::Session;
use crate::writer::{BOOL, F32, Writer};
use crate::{effect, fixture};

/// The session, after every recorded call has given its recorded outputs.
fn replayed(name: &str) -> Session {
    let case = effect(name);
    let mut session = Session::open(case.parse().unwrap()).unwrap();
    assert_eq!(case.replay(&mut session).unwrap(), [""; 0], "{name}");
    session
}

fn floats(values: &[f32]) -> EValue {
    Tensor::from_vec(vec![values.len()], values.to_vec()).into()
}

fn flag(value: bool) -> EValue {
    Tensor::scalar(pteron_tensor::DType::Bool, value).into()
}

#[test]
fn methods_share_one_state() {
    assert_eq!(effect("shared").parse().unwrap().state().len(), 1);
    replayed("shared");
    assert_eq!(fixture("methods").parse().unwrap().state(), []);
}

#[test]
fn caches_are_updated_in_place_by_one_plan() {
    for (name, caches) in [("cache", 2), ("decoder", 4)] {
        let model = replayed(name).model;
        let plan = model.report(0).plan;
        let writes = |line: &&str| line.trim_start_matches('~').starts_with("state");
        let writes: Vec<_> = plan.lines().filter(writes).collect();
        assert_eq!(writes.len(), caches, "{plan}");
        assert!(
            writes.iter().all(|line| line.contains("= scatter")),
            "{plan}"
        );
        assert_eq!(model.plans_compiled(), 1, "{plan}");
    }
}

#[test]
fn a_position_outside_the_cache_is_refused_and_the_state_stays_whole() {
    let mut session = replayed("decoder");
    let before = session.state.save().unwrap();
    let ones = |heads: usize| Tensor::from_vec(vec![2, 2, heads, 8], vec![1f32; 32 * heads]).into();
    for position in [11, 12, -1, -2, i64::MAX] {
        let position = Tensor::from_vec(vec![1], vec![position]).into();
        let error = session.call(0, &[ones(4), ones(2), position]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(
            error.to_string().starts_with("input_2 has a bad value"),
            "{error}"
        );
    }
    assert!(session.state.is_intact());
    assert_eq!(session.state.save().unwrap(), before);
}

#[test]
fn llama_operators_equal_executorchs() {
    replayed("kernels");
}

#[test]
fn a_branch_that_is_not_taken_cannot_fail() {
    replayed("guarded");
}

#[test]
fn conds_and_loops_nest_with_a_plan_for_each_number_of_rows() {
    assert_eq!(replayed("nested").model.plans_compiled(), 5);
}

#[test]
fn a_delegated_branch_reads_and_feeds_the_state() {
    replayed("gate");
}

#[test]
fn sizes_and_numbers_that_depend_on_data_compile_nothing() {
    for name in ["selections", "items"] {
        assert_eq!(replayed(name).model.plans_compiled(), 1, "{name}");
    }
}

#[test]
fn state_that_one_branch_updates_is_kept_by_the_other() {
    let mut w = Writer::default();
    let (condition, x, no) = (w.input(BOOL, &[]), w.input(F32, &[2]), w.bool(false));
    let (state, view) = (
        w.tensor_at(0, F32, &[2], false),
        w.tensor_at(0, F32, &[1, 2], false),
    );
    let y = w.tensor(F32, &[2]);
    w.call("aten::neg.out", &[state, y, y]);
    w.cond(
        condition,
        |w| w.call("aten::copy_", &[view, x, no, view]),
        |_| {},
    );

    let mut session = Session::open(w.finish(&[y]).unwrap()).unwrap();
    for (taken, x, y) in [
        (true, 1.0, 0.0),
        (false, 2.0, -1.0),
        (true, 3.0, -1.0),
        (false, 4.0, -3.0),
    ] {
        let outputs = session.call(0, &[flag(taken), floats(&[x; 2])]).unwrap();
        let EValue::Tensor(output) = &outputs[0] else {
            panic!("{outputs:?}");
        };
        assert_eq!(output.elements::<f32>().unwrap(), [y; 2]);
    }
}

#[test]
fn sizes_that_do_not_fit_a_branch_fail_only_the_calls_that_take_it() {
    let mut w = Writer::default();
    let (condition, x) = (w.input(BOOL, &[]), w.tensor_at(0, F32, &[4], true));
    w.inputs.push(x);
    let (pair, y, shape) = (w.tensor(F32, &[2]), w.tensor(F32, &[2]), w.ints(&[2]));
    let [zero, one, two] = [0, 1, 2].map(|x| w.int(x));
    let whole = |w: &mut Writer| {
        w.call("aten::view_copy.out", &[x, shape, pair, pair]);
        w.move_to(pair, y);
    };
    w.cond(condition, whole, |w| {
        w.call("aten::narrow_copy.out", &[x, zero, one, two, pair, pair]);
        w.move_to(pair, y);
    });

    let mut session = Session::open(w.finish(&[y]).unwrap()).unwrap();
    let mut call = |taken, x: &[f32]| session.call(0, &[flag(taken), floats(x)]);
    assert_eq!(call(false, &[1.0, 2.0, 3.0]), Ok(vec![floats(&[2.0, 3.0])]));
    assert_eq!(call(true, &[1.0, 2.0]), Ok(vec![floats(&[1.0, 2.0])]));
    for (taken, x, reason) in [
        (true, &[1.0; 3][..], "number of elements"),
        (false, &[1.0; 2], "within its axis"),
    ] {
        let error = call(taken, x).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(reason), "{error}");
    }
}
