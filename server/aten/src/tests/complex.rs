use pteron_graph::ErrorKind;
use pteron_tensor::DType::F32;
use serde_json::json;

use super::{check, run};

#[test]
fn complex_arithmetic_mixes_with_reals_and_numbers() {
    let (a, b) = (json!({"complex": [[3, 4]]}), json!({"complex": [[1, -1]]}));
    let two = json!({"float32": [2]});
    check(json!([
        [["add.out", a, two, 3], {"complex": [[9, 4]]}],
        [["sub.out", two, a, 1], {"complex": [[-1, -4]]}],
        [["mul.out", a, b], {"complex": [[7, 1]]}],
        [["mul.out", two, a], {"complex": [[6, 8]]}],
        [["div.out", a, b], {"complex": [[-0.5, 3.5]]}],
        [["div.out", two, b], {"complex": [[1, 1]]}],
        [["div.Scalar_out", a, 2], {"complex": [[1.5, 2]]}],
        [["_conj_physical.out", a], {"complex": [[3, -4]]}],
        [["abs.out", {"complex": [[3, -4], [0, 0], [0, 1e30]]}], {"float32": [5, 0, 1e30]}],
        [["eq.Scalar_out", {"complex": [[3, 0], [3, 1]]}, 3], {"bool": [1, 0]}],
    ]));
}

#[test]
fn the_axis_of_parts_is_no_axis_of_a_complex_tensor() {
    let x = json!({"complex": [[1, 2], [3, 4]]});
    check(json!([
        [["flip.out", x, [-1]], {"complex": [[3, 4], [1, 2]]}],
        [["sum.IntList_out", x, null, false, null], {"complex": [4, 6]}],
        [["cat.out", [x, {"float32": [5]}], -1], {"complex": [[1, 2], [3, 4], [5, 0]]}],
        [["constant_pad_nd.out", x, [1, -1], 9], {"complex": [[9, 0], [1, 2]]}],
        [["view_as_real_copy.out", x], {"float32": [[1, 2], [3, 4]]}],
    ]));
}

#[test]
fn fourier_transforms_keep_half_the_spectrum_and_scale_as_asked() {
    let signal = json!({"float32": [1, 2, 3, 4]});
    let half = json!({"complex": [[10, 0], [-2, 2], [-2, 0]]});
    check(json!([
        [["_fft_r2c.out", signal, [0], 0, true], half],
        [["_fft_r2c.out", signal, [-1], 1, false], {"complex": [[5, 0], [-1, 1], [-1, 0], [-1, -1]]}],
        [["_fft_c2r.out", half, [0], 2, 4], signal],
        [["_fft_c2r.out", {"complex": [[3, 7], [1, 9]]}, [0], 0, 2], {"float32": [4, 2]}],
    ]));
}

#[test]
fn an_operator_that_has_no_complex_form_says_so() {
    let error = run(&json!(["relu.out", {"complex": [1, 2]}]), &[F32]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("complex"));
}
