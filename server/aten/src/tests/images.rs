//! Transposed convolution, convolution's gradients and resizing.

use pteron_tensor::DType::F32;
use pteron_tensor::Tensor;
use serde_json::json;

use super::{check, run};

#[test]
fn transposed_convolution_adds_each_input_under_the_filter() {
    let (x, taps) = ([1.0, 2.0, 4.0], [1.0, 10.0, 100.0, 1e3, 1e4]);
    for case in 0..5 * 4 * 2 * 4 * 2 {
        let (kernel, stride, dilation) = (1 + case % 5, 1 + case / 5 % 4, 1 + case / 20 % 2);
        let (padding, extra) = (case / 40 % 4, case / 160 * (stride - 1));

        let mut whole = vec![0.5f32; 2 * stride + (kernel - 1) * dilation + 1 + extra];
        for (i, t) in (0..x.len()).flat_map(|i| (0..kernel).map(move |t| (i, t))) {
            whole[i * stride + t * dilation] += x[i] * taps[t];
        }
        let kept = whole.get(padding..whole.len().saturating_sub(padding));
        let kept = kept.filter(|kept| !kept.is_empty());
        let expected = kept.map(|y| vec![Tensor::from_vec(vec![1, 1, y.len()], y.to_vec())]);

        let call = json!([
            "convolution.out", {"float32": [[x]]}, {"float32": [[taps[..kernel]]]}, {"float32": [0.5]},
            stride, padding, dilation, true, extra, 1
        ]);
        assert_eq!(run(&call, &[F32]).ok(), expected, "{call}");
    }
}

#[test]
fn transposed_convolution_keeps_groups_apart_and_spreads_no_nan() {
    let (pixel, filter) = (
        json!({"int64": [[[[1]], [[10]]]]}),
        json!({"int64": [[[[1, 2], [3, 4]]], [[[5, 6], [7, 8]]]]}),
    );
    check(json!([
        [["convolution.out", pixel, filter, null, 2, 0, 1, true, 0, 2], {"int64": [[[[1, 2], [3, 4]], [[50, 60], [70, 80]]]]}],
    ]));

    let (x, taps) = (
        json!({"float32": [[[null, 1]]]}),
        json!({"float32": [[[1, 2, 3]]]}),
    );
    let call = json!(["convolution.out", x, taps, null, 2, 0, 1, true, 0, 1]);
    let y = run(&call, &[F32]).unwrap().remove(0);
    assert_eq!(y.elements::<f32>().unwrap()[3..], [2.0, 3.0]);
}

#[test]
fn convolution_has_the_gradients_that_pytorch_gives() {
    let (long, short) = (
        json!({"float32": [[[1, 2, 3, 4, 5]]]}),
        json!({"float32": [[[1, 10]]]}),
    );
    let weight = json!({"float32": [[[2, 3]]]});
    let (all, last_two) = ([true; 3], [false, true, true]);
    check(json!([
        [["convolution_backward.out", short, long, weight, [1], 2, 0, 1, false, 0, 1, all],
            {"float32": [[[2, 3, 20, 30, 0]]]}, {"float32": [[[31, 42]]]}, {"float32": [11]}],
        [["convolution_backward.out", long, short, weight, [1], 2, 0, 1, true, 1, 1, all],
            {"float32": [[[8, 18]]]}, {"float32": [[[31, 42]]]}, {"float32": [15]}],
        [["convolution_backward.out", short, long, weight, [1], 2, 0, 1, false, 0, 1, last_two],
            {"float32": []}, {"float32": [[[31, 42]]]}],
    ]));
}

#[test]
fn resizing_gives_the_same_for_whole_factors_integers_and_many_channels() {
    let row = |dtype: &str, values: &[f64]| json!({dtype: [[[values]]]});
    let deep = |values: &[f64]| json!({"float32": [vec![[values]; 8]]});
    let resize = |x, width| json!(["upsample_bilinear2d.vec_out", x, [1, width], false, null]);
    check(json!([
        [
            resize(row("float32", &[0.0, 4.0]), 4),
            row("float32", &[0.0, 1.0, 3.0, 4.0])
        ],
        [
            resize(row("float16", &[0.0, 3.0]), 6),
            row("float16", &[0.0, 0.0, 1.0, 2.0, 3.0, 3.0])
        ],
        [
            resize(row("uint8", &[0.0, 3.0]), 4),
            row("uint8", &[0.0, 1.0, 2.0, 3.0])
        ],
        [
            resize(row("int32", &[0.0, 3.0]), 4),
            row("int32", &[0.0, 0.0, 2.0, 3.0])
        ],
        [resize(deep(&[0.0, 4.0]), 4), deep(&[0.0, 1.0, 3.0, 4.0])],
        [
            [
                "upsample_nearest2d.vec_out",
                deep(&[1.0, 2.0]),
                [1, 3],
                null
            ],
            deep(&[1.0, 1.0, 2.0])
        ],
    ]));
}
