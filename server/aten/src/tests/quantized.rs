use serde_json::json;

use super::check;

const UINT8: i64 = 0;
const INT8: i64 = 1;
const INT32: i64 = 3;
const HALF: i64 = 5;

/// The table, with each operator's namespace filled in.
fn check_quantized(mut table: serde_json::Value) {
    for row in table.as_array_mut().unwrap() {
        row[0][0] = format!("quantized_decomposed::{}", row[0][0].as_str().unwrap()).into();
    }
    check(table);
}

#[test]
fn quantizing_rounds_ties_to_even_and_clamps() {
    let x = json!({"float32": [[0.25, 0.75], [-99, 99]]});
    let (scales, zeros) = (json!({"float64": [0.5, 0.25]}), json!({"int64": [1, -1]}));
    let (scale, zero) = (json!({"float64": [0.5]}), json!({"int64": [1]}));
    let (least, greatest) = (i32::MIN, i32::MAX);
    check_quantized(json!([
        [["quantize_per_tensor.out", x, 0.5, 1, 0, 100, UINT8], {"uint8": [[1, 3], [0, 100]]}],
        [["quantize_per_tensor.Tensor_out", x, scale, zero, 0, 100, UINT8], {"uint8": [[1, 3], [0, 100]]}],
        [["quantize_per_tensor.Tensor_out", {"float32": 1e20}, scale, zero, least, greatest, INT32], {"int32": greatest}],
        [["quantize_per_channel.out", x, scales, zeros, -1, -128, 127, INT8], {"int8": [[1, 2], [-128, 127]]}],
        [["quantize_per_token.out", x, scales, zeros, -128, 127, INT8], {"int8": [[1, 3], [-128, 127]]}],
        [["quantize_per_tensor.out", {"float32": []}, 0.5, 1, 0, 100, UINT8], {"uint8": []}],
        [["add.out", {"int8": [3, 100]}, 0.5, 1, -128, 127, {"int8": [2, 100]}, 2.0, 0, -128, 127, 1.0, -1, -128, 127], {"int8": [4, 127]}],
    ]));
}

#[test]
fn dequantizing_subtracts_without_wrapping() {
    let q = json!({"int8": [[-128, 2], [4, 127]]});
    let (scales, zeros) = (json!({"float64": [0.5, 2]}), json!({"int64": [2, -1]}));
    check_quantized(json!([
        [["dequantize_per_tensor.out", q, 0.5, 2, -128, 127, INT8, HALF], {"float16": [[-65, 0], [1, 62.5]]}],
        [["dequantize_per_tensor.Tensor_out", {"int32": 16777217}, {"float64": 1}, {"int64": 16777216}, 0, 0, INT32, null], {"float32": 1}],
        [["dequantize_per_channel.out", q, scales, zeros, 1, -128, 127, INT8, null], {"float32": [[-65, 6], [1, 256]]}],
        [["dequantize_per_channel.out", q, scales, null, 1, -128, 127, INT8, null], {"float32": [[-64, 4], [2, 254]]}],
        [["dequantize_per_token.out", q, scales, zeros, -128, 127, INT8, HALF], {"float16": [[-65, 0], [10, 256]]}],
    ]));
}

#[test]
fn chosen_parameters_span_the_values_and_zero() {
    check_quantized(json!([
        [["choose_qparams.Tensor_out", {"float32": [[-10], [500]]}, 0, 255, 1e-7, UINT8], {"float64": [2]}, {"int64": [5]}],
        [["choose_qparams.Tensor_out", {"float32": 0}, -128, 127, 0.25, INT8], {"float64": [0.25]}, {"int64": [-128]}],
        [["choose_qparams_per_token_asymmetric.out", {"float32": [[9, 255], [-510, -4]]}, INT8], {"float64": [[1], [2]]}, {"int64": [[-128], [127]]}],
    ]));
}

#[test]
fn embeddings_unpack_the_rows_that_they_pick() {
    let table = json!({"uint8": [[0, 0], [0x1b, 0xf0]]});
    let (scales, zeros) = (
        json!({"float32": [[9, 9], [1, 2]]}),
        json!({"float32": [[0, 0], [1, 0]]}),
    );
    let row = json!({"int64": 1});
    check_quantized(json!([
        [["embedding_byte.out", table, scales, zeros, 0, 255, row], {"float32": [26, 480]}],
        [["embedding_4bit.out", table, scales, null, -8, 7, row], {"float32": [-7, 3, 14, -16]}],
        [["embedding_4bit.dtype_out", table, {"float32": [9, 2]}, null, -8, 7, {"int32": [[1]]}, HALF], {"float16": [[[-14, 6, 14, -16]]]}],
        [["embedding_2bit.out", table, scales, zeros, -2, 1, row], {"float32": [0, -1, -2, -3, -4, -4, 2, 2]}],
    ]));
}

#[test]
fn mixed_products_scale_groups_of_weights() {
    let (x, weight) = (
        json!({"float32": [[1, 10, 100]]}),
        json!({"int8": [[1, 2, 3], [-4, 5, 6]]}),
    );
    let (pair, two) = (json!({"float16": [[1, 10]]}), json!({"float16": [2, 1]}));
    check_quantized(json!([
        [["mixed_linear.out", x, weight, {"float32": [1, 2]}, null, null], {"float32": [[321, 1292]]}],
        [["mixed_linear.out", x, weight, {"float32": [[1, 2], [2, 0]]}, null, HALF], {"float16": [[621, 92]]}],
        [["mixed_mm.out", pair, weight, two, null], {"float16": [[-38, 54, 66]]}],
        [["mixed_mm.out", pair, weight, two, {"float16": [1, 5]}], {"float16": [[-90, 2, 14]]}],
    ]));
}
