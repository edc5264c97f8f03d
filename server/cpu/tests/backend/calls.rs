//! What the executor promises of plans, errors and memory.

use std::sync::Arc;

use pteron_devices::{Account, ByteCount};
use pteron_graph::Axis::{Fixed, UpTo};
use pteron_graph::{BinaryOp, ErrorKind, Origin, UnaryOp, Window, reference};
use pteron_runtime::Prepared;
use pteron_tensor::DType::{self, F32, I64};
use pteron_tensor::{EValue, Scalar, Tensor};

use crate::harness::{Function, Loaded, difference, noise};

fn sum() -> Arc<Function> {
    Function::new(&[(F32, &[UpTo(8), Fixed(2)][..]); 2], 1, |g, x| {
        Ok(vec![g.add(x[0], x[1])?])
    })
}

fn embedding() -> Arc<Function> {
    Function::new(&[(I64, &[UpTo(4096)])], 1, |g, x| {
        g.set_origin(Origin::new("aten::embedding", 3));
        let table = g.constant(noise(&[10, 64], 1))?;
        let rows = g.gather(table, &[x[0]], false)?;
        let weights = g.constant(noise(&[64, 64], 2))?;
        Ok(vec![g.matmul(rows, weights)?])
    })
}

fn ids(ids: &[i64]) -> [Tensor; 1] {
    [Tensor::from_vec(vec![ids.len()], ids.to_vec())]
}

#[test]
fn a_guard_miss_compiles_one_more_plan_and_a_new_size_none() {
    let mut loaded = Loaded::new(sum());
    for (rows, other, plans) in [
        (8, 8, 1),
        (3, 3, 1),
        (3, 1, 2),
        (5, 1, 2),
        (1, 4, 3),
        (2, 2, 3),
    ] {
        let inputs = [noise(&[rows, 2], 1), noise(&[other, 2], 2)];
        let expected = reference::evaluate(&sum().graph_for(&inputs).unwrap(), &inputs).unwrap();
        assert_eq!(loaded.call(&inputs).unwrap(), expected);
        assert_eq!(loaded.model.plans_compiled(), plans);
    }
}

#[test]
fn plans_past_the_cap_replace_old_ones() {
    let function = Function::new(&[(F32, &[UpTo(64)])], 1, |g, x| {
        let length = g.pin(&g.dim(x[0], 0)?);
        let table = g.constant(noise(&[64], length as u64))?;
        let table = g.slice(table, 0, 0, length, 1)?;
        Ok(vec![g.add(x[0], table)?])
    });
    let account = Account::standalone(ByteCount::from(1 << 20));
    let mut loaded = Loaded::under(&account, function).unwrap();
    let mut used_after = |lengths: std::ops::Range<usize>| {
        lengths.for_each(|length| drop(loaded.call(&[noise(&[length], 0)]).unwrap()));
        loaded.lane.shrink();
        account.used()
    };
    assert_eq!(used_after(2..20), used_after(20..60));
}

#[test]
fn wrong_inputs_are_told_what_to_fix() {
    let mut loaded = Loaded::new(sum());
    let good = noise(&[3, 2], 1);
    let after_good = |bad: Tensor| vec![good.clone(), bad];
    let messages = [
        vec![good.clone()],
        after_good(Tensor::from_vec(vec![1, 2], vec![1i64, 2])),
        after_good(noise(&[6], 1)),
        after_good(noise(&[9, 2], 1)),
        after_good(noise(&[3, 3], 1)),
        after_good(noise(&[2, 2], 1)),
    ]
    .map(|inputs| {
        let error = loaded.call(&inputs).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        loaded.call(&[good.clone(), good.clone()]).unwrap();
        error.to_string()
    });
    insta::assert_snapshot!(messages.join("\n"), @"
    the method takes 2 inputs, but was given 1
    input_1 is int64, but the method takes float32[<=8, 2]
    input_1 has rank 1, but the method takes rank 2: float32[<=8, 2]
    input_1 has shape [9, 2], but axis 0 was exported with a bound of 8
    input_1 has shape [3, 3], but axis 1 was exported with a size of 2
    can't run with input_0 of shape [3, 2] and input_1 of shape [2, 2]: shapes [3, 2] and [2, 2] do not broadcast
    ");
}

#[test]
fn an_index_out_of_range_names_its_input_and_the_range() {
    let mut loaded = Loaded::new(embedding());
    for id in [10, -1, i64::MIN] {
        let error = loaded.call(&ids(&[1, id])).unwrap_err();
        let expected = format!(
            "input_0 has a bad value: aten::embedding (instruction 3): \
             index {id} is out of range: it must be from 0 to 9"
        );
        assert_eq!(
            (error.kind(), error.to_string()),
            (ErrorKind::InvalidInput, expected)
        );
    }
    assert_eq!(loaded.call(&ids(&[9, 0])).unwrap()[0].shape(), [2, 64]);
}

#[test]
fn a_cancelled_call_stops_and_the_lane_goes_on() {
    let mut loaded = Loaded::new(embedding());
    let Ok(Prepared::Ready(call)) = loaded.model.prepare(0, &ids(&[1]).map(EValue::from)) else {
        panic!("the first plan serves every length");
    };
    let error = loaded.lane.run(call, None, &|| true).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    loaded.call(&ids(&[1])).unwrap();
}

#[test]
fn under_any_cap_a_call_is_served_or_refused_and_nothing_stays_leased() {
    let served = (0..40usize).map(|step| {
        let account = Account::standalone(ByteCount::from(step * 2048));
        let result = Loaded::under(&account, embedding()).and_then(|mut l| l.call(&ids(&[3; 40])));
        let served = result
            .map(drop)
            .map_err(|e| assert_eq!(e.kind(), ErrorKind::Exhausted));
        assert_eq!(account.used(), ByteCount::default());
        served.is_ok()
    });
    let served: Vec<_> = served.collect();
    assert!(served.is_sorted() && !served[0] && served[39], "{served:?}");
}

#[test]
fn a_call_that_does_not_fit_leaves_room_for_the_next() {
    let account = Account::standalone(ByteCount::from(3 << 20));
    let mut loaded = Loaded::under(&account, embedding()).unwrap();
    let error = loaded.call(&ids(&[0; 4096])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);

    let held = loaded.call(&ids(&[0; 3000])).unwrap();
    assert!(loaded.call(&ids(&[0; 2000])).is_ok());
    assert_eq!(held[0].shape(), [3000, 64]);
}

#[test]
fn an_output_is_leased_until_it_is_dropped() {
    let account = Account::standalone(ByteCount::from(1 << 30));
    let outputs = Loaded::under(&account, embedding())
        .unwrap()
        .call(&ids(&[0; 5]));
    assert_eq!(account.used(), ByteCount::from(5 * 64 * 4));
    drop(outputs);
    assert_eq!(account.used(), ByteCount::default());
}

#[test]
fn warming_up_takes_the_smallest_image_that_the_filter_fits() {
    let function = Function::new(
        &[(F32, &[UpTo(8), UpTo(99), UpTo(99), UpTo(3)])],
        1,
        |g, x| {
            let filter = g.constant(noise(&[4, 7, 7, 3], 1))?;
            Ok(vec![g.conv(x[0], filter, Window::new([7, 7]), 1)?])
        },
    );
    let inputs = Loaded::new(function).model.warm_up_inputs(0).unwrap();
    assert_eq!(
        inputs,
        [Tensor::from_vec(vec![1, 8, 8, 3], vec![0f32; 192]).into()]
    );
}

#[test]
fn maps_of_every_type_equal_the_reference() {
    const LENGTH: usize = 9000;
    for dtype in DType::ALL {
        let function = Function::new(&[(dtype, &[Fixed(LENGTH)][..]); 2], 3, move |g, x| {
            let (a, b) = (x[0], x[1]);
            let (product, below) = (g.mul(a, b)?, g.lt(a, b)?);
            let (size, above) = (g.unary(UnaryOp::Abs, b)?, g.unary(UnaryOp::Not, below)?);
            let divisor = g.max(size, true)?;
            let rest = g.binary(BinaryOp::Mod, a, divisor)?;
            let total = g.add(product, a)?;
            Ok(vec![
                g.select(above, total, b)?,
                g.cast(rest, DType::F64)?,
                g.cast(a, DType::Bool)?,
            ])
        });
        let inputs = [1, 2].map(|seed| {
            let noise = noise(&[LENGTH], seed);
            let values = noise
                .scalars()
                .map(|x| Scalar::Int((x.to_f64() * 20.0) as i64));
            Tensor::from_scalars(dtype, vec![LENGTH], values)
        });
        let expected = reference::evaluate(&function.graph_for(&inputs).unwrap(), &inputs).unwrap();
        assert_eq!(
            Loaded::new(function).call(&inputs).unwrap(),
            expected,
            "{dtype}"
        );
    }
}

#[test]
fn a_filter_may_be_an_input_in_any_float_type() {
    for dtype in [F32, DType::F64] {
        let inputs = [
            (dtype, &[2, 5, 5, 3].map(Fixed)[..]),
            (dtype, &[4, 3, 3, 3].map(Fixed)[..]),
        ];
        let function = Function::new(&inputs, 1, |g, x| {
            Ok(vec![g.conv(x[0], x[1], Window::new([3, 3]), 1)?])
        });
        let inputs = [[2, 5, 5, 3], [4, 3, 3, 3]]
            .map(|shape| Tensor::from_scalars(dtype, shape.to_vec(), noise(&shape, 1).scalars()));
        let expected = reference::evaluate(&function.graph_for(&inputs).unwrap(), &inputs).unwrap();
        assert_eq!(
            difference(&Loaded::new(function).call(&inputs).unwrap(), &expected),
            None
        );
    }
}
