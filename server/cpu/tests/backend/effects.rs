//! State, values that are read back, and branches.

use std::cell::Cell;
use std::sync::Arc;

use pteron_graph::{
    Axis, Branch, Builder, Condition, Dim, ErrorKind, Reduction, Result, StateMeta, Value,
    reference,
};
use pteron_runtime::Progress;
use pteron_tensor::{DType, Tensor};

use crate::harness::{Function, Loaded, difference, noise};

const INDEX: (DType, &[Axis]) = (DType::I64, &[]);
const VECTOR: (DType, &[Axis]) = (DType::F32, &[Axis::Fixed(4)]);

fn int(value: i64) -> Tensor {
    Tensor::scalar(DType::I64, value)
}

fn floats(values: &[f32]) -> Tensor {
    Tensor::from_vec(vec![values.len()], values.to_vec())
}

/// A session with two slots, `1 2 3 4` and zeros. `build` gives one output and then both new contents.
fn session(
    inputs: &[(DType, &[Axis])],
    build: impl Fn(&mut Builder, &[Value], [Value; 2]) -> Result<[Value; 3]> + Send + Sync + 'static,
) -> Loaded {
    let slot = |initial| StateMeta {
        dtype: DType::F32,
        shape: vec![4],
        initial,
    };
    let slots = [slot(Some(floats(&[1.0, 2.0, 3.0, 4.0]))), slot(None)];
    let metas = slots.clone();
    let mut function = Function::new(inputs, 1, move |g, x| {
        let state = [g.state(0, &metas[0])?, g.state(1, &metas[1])?];
        let [y, a, b] = build(g, x, state)?;
        Ok(vec![
            y,
            g.store(0, &metas[0], a)?,
            g.store(1, &metas[1], b)?,
        ])
    });
    Arc::get_mut(&mut function).unwrap().state = slots.to_vec();

    let mut loaded = Loaded::new(function);
    loaded.state = Some(loaded.model.open_state().unwrap());
    loaded
}

/// `x` after `x[index] += 10`
fn bump(g: &mut Builder, x: Value, index: Value) -> Result<Value> {
    let ten = g.scalar(DType::F32, 10.0)?;
    g.scatter(x, &[index], ten, Some(Reduction::Sum), false)
}

type Side<'a> = &'a dyn Fn(&mut Builder) -> Result<Value>;

fn cond(g: &mut Builder, flag: Value, [a, b]: [Side<'_>; 2]) -> Result<Value> {
    let condition = g.branch_on(flag)?;
    let [a, b] = [(a, true), (b, false)].map(|(build, taken)| {
        g.enter(Branch { condition, taken });
        let result = build(g);
        g.leave();
        result
    });
    g.branch(condition, a?, b?)
}

#[test]
fn a_session_keeps_its_state_and_a_lone_call_does_not() {
    let mut loaded = session(&[], |g, _, [a, b]| Ok([b, b, g.add(a, b)?]));
    let outputs = [(); 3].map(|()| loaded.call(&[]).unwrap().remove(0));
    let first = floats(&[1.0, 2.0, 3.0, 4.0]);
    assert_eq!(outputs, [floats(&[0.0; 4]), first.clone(), first]);

    loaded.state = None;
    for _ in 0..2 {
        assert_eq!(loaded.call(&[]), Ok(vec![floats(&[0.0; 4])]));
    }
}

#[test]
fn an_update_is_in_place_unless_the_old_contents_are_read_later() {
    let mut new = session(&[INDEX], |g, x, [a, b]| {
        let a = bump(g, a, x[0])?;
        Ok([g.mul(a, 2.0)?, a, b])
    });
    assert_eq!(
        new.call(&[int(1)]),
        Ok(vec![floats(&[2.0, 24.0, 6.0, 8.0])])
    );
    assert_eq!(
        new.call(&[int(1)]),
        Ok(vec![floats(&[2.0, 44.0, 6.0, 8.0])])
    );
    assert!(
        new.plan().starts_with("state0: float32[4] = scatter"),
        "{}",
        new.plan()
    );

    let mut old = session(&[INDEX], |g, x, [a, b]| {
        let bumped = bump(g, a, x[0])?;
        Ok([g.sub(bumped, a)?, bumped, b])
    });
    assert_eq!(
        old.call(&[int(1)]),
        Ok(vec![floats(&[0.0, 10.0, 0.0, 0.0])])
    );
}

#[test]
fn a_failure_tears_the_state_only_after_the_first_write() {
    let mut loaded = session(&[INDEX, INDEX], |g, x, [a, b]| {
        let a = bump(g, a, x[0])?;
        Ok([a, a, bump(g, b, x[1])?])
    });
    let is_intact = |loaded: &Loaded| loaded.state.as_ref().unwrap().is_intact();

    let error = loaded.call(&[int(4), int(0)]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(
        loaded.call(&[int(0), int(0)]),
        Ok(vec![floats(&[11.0, 2.0, 3.0, 4.0])])
    );

    loaded.call(&[int(0), int(4)]).unwrap_err();
    assert!(!is_intact(&loaded));
    loaded.call(&[int(0), int(0)]).unwrap_err();
}

#[test]
fn a_call_that_has_begun_to_write_is_not_cancelled() {
    let mut loaded = session(&[INDEX], |g, x, [a, b]| {
        let a = bump(g, a, x[0])?;
        Ok([a, a, bump(g, b, x[0])?])
    });
    for (is_late, succeeds) in [(false, false), (true, true)] {
        let (call, waits) = (loaded.prepare(&[int(0)]).unwrap(), Cell::new(is_late));
        let result =
            (loaded.lane).run(call, loaded.state.as_deref_mut(), &|| !waits.replace(false));
        assert_eq!(result.is_ok(), succeeds);
    }
    assert_eq!(
        loaded.call(&[int(0)]),
        Ok(vec![floats(&[21.0, 2.0, 3.0, 4.0])])
    );
}

#[test]
fn a_call_that_starts_again_updates_its_state_once() {
    let mut loaded = session(&[INDEX], |g, x, [a, b]| {
        let a = bump(g, a, x[0])?;
        let count = g.read(x[0], 0)?;
        let count = g.pin(&count);
        Ok([g.mul(a, count as f64)?, a, b])
    });
    assert_eq!(
        loaded.call(&[int(2)]),
        Ok(vec![floats(&[2.0, 4.0, 26.0, 8.0])])
    );
    assert_eq!(
        loaded.call(&[int(2)]),
        Ok(vec![floats(&[2.0, 4.0, 46.0, 8.0])])
    );
    assert_eq!(loaded.model.plans_compiled(), 2);

    // As the pool runs it, the lane leaves the next plan to be compiled elsewhere.
    let (call, model) = (loaded.prepare(&[int(3)]).unwrap(), loaded.model.clone());
    let mut advance =
        |call| (loaded.lane).advance(call, loaded.state.as_deref_mut(), false, &|| false);
    let Ok(Progress::NeedsPlan(replan)) = advance(call) else {
        panic!("the call did not stop for its plan");
    };
    assert_eq!(model.plans_compiled(), 2);
    let Ok(Progress::Done(outputs, _)) = advance(replan().unwrap()) else {
        panic!("the call did not run on its new plan");
    };
    assert_eq!(outputs, [floats(&[3.0, 6.0, 69.0, 42.0]).into()]);
}

#[test]
fn a_read_sizes_a_result_and_is_held_to_its_requirements() {
    let mut loaded = Loaded::new(Function::new(&[VECTOR, INDEX], 1, |g, x| {
        let (doubled, length) = (g.mul(x[0], 2.0)?, g.read(x[1], 100)?);
        Ok(vec![g.slice(doubled, 0, 0, length, 1)?])
    }));
    let x = floats(&[1.0, 2.0, 3.0, 4.0]);
    for length in 0..=4 {
        let expected = floats(&[2.0, 4.0, 6.0, 8.0][..length]);
        assert_eq!(
            loaded.call(&[x.clone(), int(length as i64)]),
            Ok(vec![expected])
        );
    }
    for length in [-1, 5, i64::MIN] {
        let error = loaded.call(&[x.clone(), int(length)]).unwrap_err();
        assert!(
            error.to_string().starts_with("input_1 has a bad value"),
            "{error}"
        );
    }
    assert_eq!(loaded.model.plans_compiled(), 1);
}

#[test]
fn a_method_keeps_eight_more_plans_and_a_call_takes_at_most_32() {
    let pins = |count: i64| {
        Loaded::new(Function::new(&[INDEX], 1, move |g, x| {
            let mut total = 0;
            for factor in 1..=count {
                let product = g.mul(x[0], factor)?;
                let read = g.read(product, 0)?;
                total += g.pin(&read);
            }
            Ok(vec![g.scalar(DType::I64, total)?])
        }))
    };
    let mut one = pins(1);
    for (values, plans) in [(0..=8, 9), (0..=8, 9), (9..=9, 10), (1..=1, 11)] {
        values.for_each(|value| assert_eq!(one.call(&[int(value)]), Ok(vec![int(value)])));
        assert_eq!(one.model.plans_compiled(), plans);
    }

    assert_eq!(pins(32).call(&[int(1)]), Ok(vec![int(528)]));
    let error = pins(33).call(&[int(1)]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(error.to_string().contains("more than 32 plans"), "{error}");
}

#[test]
fn a_branch_that_is_not_taken_needs_no_memory_and_meets_no_requirement() {
    let function = Function::new(&[VECTOR, INDEX, INDEX], 1, |g, x| {
        let length = g.read(x[2], 2)?;
        let sum_of_first = |g: &mut Builder| {
            g.require(Condition::ge(&length, 0), "a count must not be negative")?;
            let positions = g.iota(&length)?;
            let first = g.gather(x[0], &[positions], false)?;
            g.reduce(Reduction::Sum, first, &[0])
        };
        Ok(vec![cond(
            g,
            x[1],
            [&sum_of_first, &|g| g.slice(x[0], 0, 3, 1, 1)],
        )?])
    });
    let mut loaded = Loaded::new(function);
    let mut call =
        |flag, length| loaded.call(&[floats(&[1.0, 2.0, 3.0, 4.0]), int(flag), int(length)]);

    assert_eq!(call(1, 3), Ok(vec![floats(&[6.0])]));
    for (length, kind) in [
        (-1, ErrorKind::InvalidInput),
        (5, ErrorKind::InvalidInput),
        (1 << 40, ErrorKind::Exhausted),
    ] {
        assert_eq!(call(0, length), Ok(vec![floats(&[4.0])]));
        assert_eq!(call(1, length).unwrap_err().kind(), kind);
    }
}

#[test]
fn nested_branches_with_sizes_of_their_own_equal_the_reference() {
    let function = Function::new(&[VECTOR, INDEX, INDEX, INDEX], 1, |g, x| {
        let prefix = |g: &mut Builder| {
            let length = g.read(x[3], 2)?;
            g.slice(x[0], 0, 0, length, 1)
        };
        let inner = |g: &mut Builder| cond(g, x[2], [&prefix, &|g| g.concat(&[x[0], x[0]], 0)]);
        let y = cond(g, x[1], [&inner, &|g| g.slice(x[0], 0, 1, Dim::ONE, 1)])?;
        Ok(vec![g.add(y, g.dim(y, 0)?)?])
    });
    let mut loaded = Loaded::new(function.clone());
    for (outer, inner, length, size) in [(1, 1, 3, 3), (1, 1, 0, 0), (1, 0, 9, 8), (0, 1, 9, 1)] {
        let inputs = [noise(&[4], 1), int(outer), int(inner), int(length)];
        let expected = reference::evaluate(&function.graph_for(&inputs).unwrap(), &inputs).unwrap();
        assert_eq!(expected[0].shape(), [size]);
        assert_eq!(difference(&loaded.call(&inputs).unwrap(), &expected), None);
    }
    assert_eq!(loaded.model.plans_compiled(), 1);
}

#[test]
fn a_product_outside_a_branch_takes_its_residual_only_within() {
    let matrix: (DType, &[Axis]) = (DType::F32, &[Axis::Fixed(4), Axis::Fixed(4)]);
    let function = Function::new(&[matrix, INDEX], 1, |g, x| {
        let weights = g.constant(noise(&[4, 4], 2))?;
        let product = g.matmul(x[0], weights)?;
        let sum = |g: &mut Builder| {
            let residual = g.softmax(x[0], 1)?;
            g.add(product, residual)
        };
        Ok(vec![cond(g, x[1], [&sum, &|_| Ok(x[0])])?])
    });
    let mut loaded = Loaded::new(function.clone());
    for flag in [0, 1] {
        let inputs = [noise(&[4, 4], 1), int(flag)];
        let expected = reference::evaluate(&function.graph_for(&inputs).unwrap(), &inputs).unwrap();
        assert_eq!(difference(&loaded.call(&inputs).unwrap(), &expected), None);
    }
}
