//! Tables of calls, each with the result that PyTorch gives.

mod complex;
mod images;
mod quantized;
mod random;

use pteron_graph::{Admission, Axis, Builder, Dim, ErrorKind, Result, reference};
use pteron_tensor::DType::{self, *};
use pteron_tensor::{Scalar, Tensor};
use serde_json::{Value as Json, json};

use crate::families::FAMILIES;
use crate::{Arg, find, operators};

/// `{"int64": [[1, 2], [3, 4]]}` is a tensor. Any other JSON is the Python value that it looks like.
/// The type `complex` has pairs of `F32`.
fn tensor(json: &Json) -> Tensor {
    fn collect(json: &Json, into: &mut Vec<Scalar>) {
        match json {
            Json::Array(items) => items.iter().for_each(|item| collect(item, into)),
            _ => into.push(json.as_f64().unwrap_or(f64::NAN).into()),
        }
    }

    let (name, nested) = json.as_object().unwrap().iter().next().unwrap();
    let name = name.replace("complex", "float32");
    let dtype = DType::ALL.into_iter().find(|dtype| dtype.name() == name);
    let rows = std::iter::successors(nested.as_array(), |row| row.first()?.as_array());
    let mut elements = Vec::new();
    collect(nested, &mut elements);
    Tensor::from_scalars(dtype.unwrap(), rows.map(Vec::len).collect(), elements)
}

fn arg(g: &mut Builder, json: &Json) -> Arg {
    match json {
        Json::Null => Arg::None,
        Json::Bool(x) => Arg::Bool(*x),
        Json::Number(x) if x.is_f64() => Arg::Double(x.as_f64().unwrap()),
        Json::Number(x) => Arg::Int(x.as_i64().unwrap().into()),
        Json::String(x) => Arg::String(x.clone()),
        Json::Array(items) => Arg::List(items.iter().map(|item| arg(g, item)).collect()),
        Json::Object(x) if x.contains_key("complex") => {
            Arg::Complex(g.constant(tensor(json)).unwrap())
        }
        Json::Object(_) => Arg::Tensor(g.constant(tensor(json)).unwrap()),
    }
}

/// The results of a call, which is the operator's name and then its arguments.
fn run(call: &Json, outs: &[DType]) -> Result<Vec<Tensor>> {
    let (name, args) = call.as_array().unwrap().split_first().unwrap();
    let name = name.as_str().unwrap();
    let operator = find(name).or(find(&format!("aten::{name}"))).unwrap();
    let mut g = Builder::new();
    let args: Vec<_> = args.iter().map(|json| arg(&mut g, json)).collect();
    let results = operator.lower(&mut g, &args, outs)?;

    let outputs = results.iter().map(|result| match result {
        Arg::Tensor(x) | Arg::Complex(x) => *x,
        other => panic!("{other:?} is no tensor"),
    });
    let graph = g.finish(&outputs.collect::<Vec<_>>());
    graph.verify()?;
    reference::evaluate(&graph, &[])
}

/// Each row is a call, and then its leading results.
fn check(table: Json) {
    for row in table.as_array().unwrap() {
        let (call, expected) = row.as_array().unwrap().split_first().unwrap();
        let expected: Vec<_> = expected.iter().map(tensor).collect();
        let outs: Vec<_> = expected.iter().map(Tensor::dtype).collect();
        let actual = run(call, &outs).unwrap_or_else(|error| panic!("{call}: {error}"));
        assert_eq!(actual[..expected.len()], expected, "{call}");
    }
}

#[test]
fn types_promote_as_in_pytorch() {
    check(json!([
        [["add.out", {"uint8": [200]}, {"int64": 100}, 1], {"uint8": [44]}],
        [["add.out", {"uint8": [200]}, {"int8": [100]}, 2], {"int16": [400]}],
        [["add.Scalar_out", {"int32": [1]}, 0.5, 1], {"float32": [1.5]}],
        [["mul.out", {"float16": [2]}, {"float64": 3}], {"float16": [6]}],
        [["div.out", {"int64": [1]}, {"int64": [2]}], {"float32": [0.5]}],
        [["clamp.out", {"int32": [0, 5]}, 0.5, null], {"float32": [0.5, 5]}],
        [["hardtanh.out", {"int32": [-4, 5]}, -1.5, 2.5], {"int32": [-1, 2]}],
        [["sum.IntList_out", {"uint8": [200, 200]}, null, false, null], {"int64": 400}],
        [["rsqrt.out", {"int64": [4]}], {"float32": [0.5]}],
        [["cat.out", [{"float32": []}, {"int64": [[1]]}], 1], {"float32": [[1]]}],
    ]));
}

#[test]
fn division_rounds_and_signs_as_in_pytorch() {
    let x = json!({"int64": [-7, 7]});
    check(json!([
        [["div.Scalar_mode_out", x, 2, "floor"], {"int64": [-4, 3]}],
        [["div.Scalar_mode_out", x, 2.0, "trunc"], {"float32": [-3, 3]}],
        [["remainder.Scalar_out", x, -2], {"int64": [-1, -1]}],
        [["fmod.Scalar_out", x, -2], {"int64": [-1, 1]}],
    ]));
}

#[test]
fn elements_move_as_in_pytorch() {
    let (row, x) = (
        json!({"int8": [1, 2, 3, 4]}),
        json!({"int8": [[1, 2, 3], [4, 5, 6]]}),
    );
    check(json!([
        [["slice_copy.Tensor_out", row, 0, -9, i64::MAX, 3], {"int8": [1, 4]}],
        [["slice_copy.Tensor_out", row, 0, 3, 1, 1], {"int8": []}],
        [["slice_copy.Tensor_out", row, 0, 1, null, i64::MAX], {"int8": [2]}],
        [["roll.out", x, [-1], []], {"int8": [[2, 3, 4], [5, 6, 1]]}],
        [["diagonal_copy.out", x, -1, 1, 0], {"int8": [2, 6]}],
        [["unfold_copy.out", row, 0, 3, 1], {"int8": [[1, 2, 3], [2, 3, 4]]}],
        [["constant_pad_nd.out", row, [-1, 2], 9], {"int8": [2, 3, 4, 9, 9]}],
        [["reflection_pad1d.out", x, [2, 1]], {"int8": [[3, 2, 1, 2, 3, 2], [6, 5, 4, 5, 6, 5]]}],
        [["split_copy.Tensor_out", row, 3, 0], {"int8": [1, 2, 3]}, {"int8": [4]}],
        [["index.Tensor_out", x, [null, {"int64": [-1, 0]}]], {"int8": [[3, 1], [6, 4]]}],
        [["index_put.out", row, [{"int64": [1, 1]}], {"int8": 5}, true], {"int8": [1, 12, 3, 4]}],
        [["index_put.out", x, [{"bool": [0, 1]}], {"int8": [0]}, false], {"int8": [[1, 2, 3], [0, 0, 0]]}],
        [["gather.out", x, 0, {"int64": [[1, 0]]}, false], {"int8": [[4, 2]]}],
        [["masked_scatter.out", row, {"bool": [0, 1, 0, 1]}, {"int8": [8, 9]}], {"int8": [1, 8, 3, 9]}],
        [["arange.start_out", 7, -3, -4], {"int32": [7, 3, -1]}],
    ]));
}

#[test]
fn reductions_treat_ties_nan_and_empty_dims_as_in_pytorch() {
    let x = json!({"float32": [3, 1, 1, 3]});
    check(json!([
        [["max.dim_max", x, 0, false], {"float32": 3}, {"int64": 0}],
        [["argmin.out", {"float32": [[1, null], [0, 2]]}, null, true], {"int64": [[1]]}],
        [["cummin.out", x, 0], {"float32": [3, 1, 1, 1]}, {"int64": [0, 1, 2, 2]}],
        [["topk.values", {"int8": [2, 9, 4]}, 2, -1, true, true], {"int8": [9, 4]}, {"int64": [1, 2]}],
        [["amax.out", x, [], false], {"float32": 3}],
        [["any.dims_out", {"int8": [0, 2]}, [], false], {"bool": [0, 1]}],
        [["var_mean.correction_out", x, null, 2, false], {"float32": 2}, {"float32": 2}],
        [["_softmax.out", {"float32": 5}, -1, false], {"float32": 1}],
        [["bucketize.Tensor_out", {"float32": [1, null]}, {"float32": [1, 2]}, false, true], {"int64": [1, 2]}],
    ]));
}

#[test]
fn layers_compute_as_in_pytorch() {
    let (line, taps) = (
        json!({"float32": [[[1, 2]]]}),
        json!({"float32": [[[1, 10, 100]]]}),
    );
    let image = json!({"float32": [[[[2, 4, 6], [8, 10, 12]]]]});
    let volume = json!({"float32": [[[[[1]], [[2]], [[3]]]]]});
    let one = |x: f64| json!({"float32": [x]});
    check(json!([
        [["convolution.out", line, taps, one(0.5), [1], [1], [1], false, [0], 1], {"float32": [[[210.5, 21.5]]]}],
        [["convolution.out", line, taps, null, [2], [1], [1], true, [1], 1], {"float32": [[[10, 102, 20, 200]]]}],
        [["convolution.out", volume, volume, null, [2], [1, 0, 0], [1], false, [0], 1], {"float32": [[[[[8]], [[8]]]]]}],
        [["avg_pool2d.out", image, [2], [], [0], true, true, null], {"float32": [[[[6, 9]]]]}],
        [["avg_pool2d.out", image, [2], [], [0, 1], false, true, null], {"float32": [[[[2.5, 8]]]]}],
        [["avg_pool2d.out", image, [2], [], [0, 1], false, false, null], {"float32": [[[[5, 8]]]]}],
        [["_adaptive_avg_pool2d.out", image, [1, 2]], {"float32": [[[[6, 8]]]]}],
        [["max_pool2d_with_indices.out", image, [2], [1], [0], [1], false], {"float32": [[[[10, 12]]]]}, {"int64": [[[[4, 5]]]]}],
        [["upsample_bilinear2d.vec_out", image, [1, 5], true, null], {"float32": [[[[2, 3, 4, 5, 6]]]]}],
        [["upsample_nearest2d.vec_out", image, null, [0.5, 1.5]], {"float32": [[[[2, 2, 4, 6]]]]}],
        [["grid_sampler_2d.out", image, {"float32": [[[[0, 0], [1.5, -1]]]]}, 0, 0, true], {"float32": [[[[7, 3]]]]}],
        [["_native_batch_norm_legit_no_training.out", line, one(6.0), one(1.0), one(2.0), one(3.0), 0.1, 1.0], {"float32": [[[-2, 1]]]}],
        [["native_layer_norm.out", line, [1, 2], null, null, 0.0], {"float32": [[[-1, 1]]]}, {"float32": [[[1.5]]]}, {"float32": [[[2]]]}],
        [["addmm.out", {"float32": [null]}, {"float32": [[2]]}, {"float32": [[3]]}, 0, 2], {"float32": [[12]]}],
        [["_pdist_forward.out", {"float32": [[0], [1], [3], [7]]}, 1.0], {"float32": [1, 3, 7, 2, 6, 4]}],
    ]));
}

#[test]
fn bad_calls_are_refused_with_the_reason() {
    let x = json!({"float32": [[1, 2], [3, 4]]});
    for (call, reason) in [
        (
            json!(["repeat_interleave.Tensor_out", {"int64": [3, -1]}, null]),
            "no repeat may be negative",
        ),
        (
            json!(["repeat_interleave.Tensor_out", {"int64": [3, 1]}, 5]),
            "must add up",
        ),
        (
            json!(["index.Tensor_out", x, [{"bool": [1]}]]),
            "a mask must have the shape",
        ),
        (json!(["relu.out"]), "argument 0 is missing"),
        (json!(["relu.out", x, 1]), "got 2 arguments, but takes 1"),
        (json!(["relu.out", 1]), "expected a tensor, but got an int"),
        (json!(["amax.out", x, [2], false]), "dim 2 is out of range"),
        (json!(["amax.out", x, [1, -1], false]), "named twice"),
        (json!(["view_copy.out", x, [3, -1]]), "number of elements"),
        (json!(["select_copy.int_out", x, 0, -3]), "within its axis"),
        (
            json!(["embedding.out", x, {"int64": [-1]}, -1, false, false]),
            "index -1 is out of range",
        ),
    ] {
        let error = run(&call, &[F32]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{call}");
        assert!(error.to_string().contains(reason), "{call}: {error}");
    }
}

#[test]
fn sizes_that_depend_on_data_are_as_in_pytorch() {
    let (row, x) = (
        json!({"int8": [1, 2, 3]}),
        json!({"int8": [[1, 0, 3], [0, 5, 0]]}),
    );
    let (rows, ends) = (json!({"bool": [0, 1]}), json!({"bool": [1, 0, 1]}));
    check(json!([
        [["nonzero.out", x], {"int64": [[0, 0], [0, 2], [1, 1]]}],
        [["nonzero.out", {"float32": [0, null]}], {"int64": [[1]]}],
        [["nonzero.out", {"float32": 2}], {"int64": [[]]}],
        [["masked_select.out", x, ends], {"int8": [1, 3, 0, 0]}],
        [["masked_select.out", row, {"bool": 0}], {"int8": []}],
        [["repeat_interleave.Tensor_out", {"int32": [0, 2, 0, 0, 1, 0]}, null], {"int32": [1, 1, 4]}],
        [["repeat_interleave.Tensor_out", {"int64": [3, 1]}, 4], {"int64": [0, 0, 0, 1]}],
        [["index.Tensor_out", x, [rows]], {"int8": [[0, 5, 0]]}],
        [["index.Tensor_out", x, [null, ends]], {"int8": [[1, 3], [0, 0]]}],
        [["index.Tensor_out", x, [{"int64": [1, 0]}, ends]], {"int8": [0, 3]}],
        [["index.Tensor_out", x, [{"bool": [[0, 0, 1], [0, 1, 0]]}]], {"int8": [3, 5]}],
        [["index_put.out", row, [ends], {"int8": [8, 9]}, false], {"int8": [8, 2, 9]}],
        [["index_put.out", x, [null, ends], {"int8": [[1], [2]]}, true], {"int8": [[2, 0, 4], [2, 5, 2]]}],
    ]));
}

#[test]
fn slicing_up_to_the_bound_serves_every_length() {
    let mut g = Builder::new();
    let x = Arg::Tensor(g.input(I8, &[Axis::UpTo(8)], &[8]).unwrap());
    let int = |value| Arg::Int(Dim::new(value));
    let slice = find("aten::slice_copy.Tensor_out").unwrap();
    let args = [x.clone(), int(0), int(0), int(8), int(1)];
    assert_eq!(slice.lower(&mut g, &args, &[I8]), Ok(vec![x]));
    assert_eq!(
        g.graph().symbols().admit(&[&[3]]),
        Admission::Admitted(vec![3])
    );
}

#[test]
fn slices_of_a_size_that_is_read_need_no_guard_until_they_pile_up() {
    let mut g = Builder::new();
    let slice = find("aten::slice_copy.Tensor_out").unwrap();
    let flags = [Arg::Tensor(
        g.input(Bool, &[Axis::Fixed(30)], &[30]).unwrap(),
    )];
    let found = find("aten::nonzero.out")
        .unwrap()
        .lower(&mut g, &flags, &[I64]);
    let mut x = found.unwrap().remove(0);
    for count in 1..=20 {
        let int = |value| Arg::Int(Dim::new(value));
        let args = [x, int(0), int(1), Arg::None, int(1)];
        x = slice.lower(&mut g, &args, &[I64]).unwrap().remove(0);
        assert!(count > 1 || !g.graph().symbols().can_miss());
    }

    let Arg::Tensor(x) = x else {
        panic!("the slice is no tensor");
    };
    let flags = Tensor::from_scalars(Bool, vec![30], (0..30).map(|i| Scalar::Bool(i < 22)));
    let outputs = reference::evaluate(&g.finish(&[x]), &[flags]);
    assert_eq!(outputs, Ok(vec![tensor(&json!({"int64": [[20], [21]]}))]));
}

#[test]
fn prim_operators_keep_sizes_symbolic() {
    let mut g = Builder::new();
    let x = Arg::Tensor(g.input(I8, &[Axis::UpTo(9)], &[9]).unwrap());
    let mut call = |name, a, b: i64| {
        let args = [a, Arg::Int(b.into())];
        find(name)
            .unwrap()
            .lower(&mut g, &args, &[])
            .unwrap()
            .remove(0)
    };
    let length = call("aten::sym_size.int", x, 0);
    let less = call("executorch_prim::sub.Scalar", length, 4);
    let Arg::Int(half) = call("executorch_prim::floordiv.Scalar", less, 2) else {
        panic!("the quotient is no int");
    };
    assert_eq!([1, 9].map(|length| half.evaluate(&[length])), [-2, 2]);
    assert!(!g.graph().symbols().can_miss());
}

#[test]
fn views_that_add_no_node_count_toward_the_limit() {
    let mut g = Builder::with_node_limit(100);
    let x = g.iota(0).unwrap();
    let error = (0..100_000)
        .find_map(|_| g.slice(x, 0, 0, 0, 1).err())
        .unwrap();
    assert_eq!(
        (error.kind(), g.graph().nodes().len()),
        (ErrorKind::Exhausted, 1)
    );
}

#[test]
fn one_call_cannot_outgrow_the_node_limit() {
    let mut g = Builder::with_node_limit(100);
    let args = [
        json!({"int8": [1, 2, 3]}),
        json!(vec![1; 1000]),
        json!(vec![0; 1000]),
    ];
    let args = args.map(|json| arg(&mut g, &json));
    let error = find("aten::roll.out").unwrap().lower(&mut g, &args, &[I8]);
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Exhausted);
}

#[test]
fn no_name_is_registered_twice() {
    assert_eq!(
        operators().count(),
        FAMILIES.iter().copied().flatten().count()
    );
}

#[test]
fn arithmetic_on_an_item_is_that_of_int64() {
    let compute = |item: i64, steps: &[(&str, i64)]| {
        let mut g = Builder::new();
        let x = Arg::Tensor(g.input(I64, &[], &[]).unwrap());
        let mut lower = |name: &str, args: &[Arg]| {
            find(name)
                .unwrap()
                .lower(&mut g, args, &[])
                .unwrap()
                .remove(0)
        };
        let mut value = lower("aten::_local_scalar_dense", &[x]);
        for &(op, operand) in steps {
            let name = format!("executorch_prim::{op}.Scalar");
            value = lower(&name, &[value, Arg::Int(operand.into())]);
        }
        let Arg::Int(result) = value else {
            panic!("the result is no int");
        };
        let result = g.size(&result).unwrap();
        let outputs = reference::evaluate(&g.finish(&[result]), &[Tensor::scalar(I64, item)]);
        outputs.unwrap()[0].get(0).to_i64()
    };
    assert_eq!(
        compute(3, &[("mul", 6364136223846793005), ("mod", 1000)]),
        399
    );
    assert_eq!(
        compute(1_798_000_000_123_456, &[("floordiv", 1000)]),
        1_798_000_000_123
    );
}
