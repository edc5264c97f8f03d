#!/usr/bin/env python3
"""Write small ONNX models with ONNX Runtime's answers as cases: `export_onnx.py OUT`."""

import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from safetensors.numpy import save_file

Call = list[np.ndarray]
Case = tuple[str, onnx.ModelProto, list[Call]]
RANDOM = np.random.default_rng(0)
HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "local": 1]>'


def reals(*shape: int) -> np.ndarray:
    values: np.ndarray = RANDOM.standard_normal(shape).astype(np.float32)
    return values


def integers(dtype: type, low: int, high: int, *shape: int) -> np.ndarray:
    values: np.ndarray = np.asarray(RANDOM.integers(low, high, shape), dtype)
    return values


def answers(model: onnx.ModelProto, calls: Sequence[Call]) -> list[Call]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [port.name for port in session.get_inputs()]
    return [session.run(None, dict(zip(names, inputs, strict=True))) for inputs in calls]


def write(
    folder: Path,
    model: onnx.ModelProto,
    calls: Sequence[Call],
    atol: float = 1e-4,
    truth: list[Call] | None = None,
) -> None:
    tensors: dict[str, np.ndarray] = {}
    recorded = []
    for index, (inputs, outputs) in enumerate(
        zip(calls, truth or answers(model, calls), strict=True)
    ):
        call: dict[str, Any] = {"method": "forward"}
        for side, values in (("inputs", inputs), ("outputs", outputs)):
            call[side] = [f"{side}.{index}.{position}" for position in range(len(values))]
            tensors.update(zip(call[side], (np.array(x, order="C") for x in values), strict=True))
        recorded.append(call)

    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    save_file(tensors, folder / "tensors.safetensors")
    case = {
        "source": "the operator's definition" if truth else "ONNX Runtime",
        "rtol": 1e-4,
        "atol": atol,
        "stateful": False,
        "calls": recorded,
    }
    (folder / "case.json").write_text(json.dumps(case))


def single(
    name: str, operator: str, inputs: Sequence[Any], outputs: str = "f", **attributes: Any
) -> Case:
    """One node. An input in a list is an initializer. `outputs` has a letter for each type."""
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if isinstance(x, np.ndarray)}
    stored = [
        onnx.numpy_helper.from_array(x[0], n)
        for n, x in zip(names, inputs, strict=True)
        if isinstance(x, list)
    ]
    results = ["" if letter == "-" else f"y{position}" for position, letter in enumerate(outputs)]
    kinds = onnx.TensorProto
    types = {"f": kinds.FLOAT, "i": kinds.INT32, "u": kinds.UINT8, "b": kinds.INT8, "?": kinds.BOOL}
    domain, _, kind = operator.rpartition("::")
    node = onnx.helper.make_node(
        kind, names, results, domain="com.microsoft" if domain else "", **attributes
    )

    describe, code = onnx.helper.make_tensor_value_info, onnx.helper.np_dtype_to_tensor_dtype
    taken = [describe(key, code(x.dtype), x.shape) for key, x in given.items()]
    made = [
        describe(key, types[letter], None)
        for key, letter in zip(results, outputs, strict=True)
        if key
    ]
    model = onnx.parser.parse_model(HEADER + "g () => () {}")
    model.graph.CopyFrom(onnx.helper.make_graph([node], name, taken, made, stored))
    return name, model, [list(given.values())]


def in_opset(version: int, case: Case) -> Case:
    case[1].opset_import[0].version = version
    return case


def with_calls(case: Case, *more: Call) -> Case:
    """Each axis whose size differs among the calls becomes dynamic."""
    name, model, calls = case
    for port, *given in zip(model.graph.input, *calls, *more, strict=True):
        for axis, dim in enumerate(port.type.tensor_type.shape.dim):
            if len({x.shape[axis] for x in given}) > 1:
                dim.dim_param = f"{port.name}_{axis}"
    return name, model, [*calls, *more]


def transformer_parts() -> Iterator[Case]:
    x, vector, mask = reals(2, 3, 32), [reals(32)], np.array([[1, 1, 0], [1, 1, 1]], np.int32)
    for name in ("BiasGelu", "FastGelu"):
        yield single(name, f"ms::{name}", [x, vector])
    for name in ("Gelu", "QuickGelu"):
        yield single(name, f"ms::{name}", [x])
    yield single(
        "skip",
        "ms::SkipLayerNormalization",
        [x, reals(2, 3, 32), vector, vector, [reals(32)]],
        "f--f",
    )
    yield single(
        "skip-rms", "ms::SkipSimplifiedLayerNormalization", [x, reals(2, 3, 32), vector], "f--f"
    )
    yield single("rms", "SimplifiedLayerNormalization", [x, vector])
    tables = [[reals(5, 32)] for _ in range(3)]
    yield single(
        "embed",
        "ms::EmbedLayerNormalization",
        [mask * 3, mask, *tables, vector, vector, mask],
        "fi",
    )

    projection = [x, [reals(32, 96) / 6], [reals(96)]]
    yield single("attention", "ms::Attention", [*projection, mask], num_heads=2)
    yield single(
        "attention-lengths", "ms::Attention", [*projection, mask.sum(1, np.int32)], num_heads=2
    )
    past = reals(2, 2, 2, 4, 16)
    yield single(
        "attention-past",
        "ms::Attention",
        [*projection, None, past],
        "ff",
        num_heads=2,
        unidirectional=1,
    )
    qkv = [x, reals(2, 3, 32), reals(2, 3, 32)]
    yield single(
        "heads", "ms::MultiHeadAttention", [*qkv, [reals(96)], mask, reals(1, 2, 3, 3)], num_heads=2
    )
    yield single(
        "heads-past", "ms::MultiHeadAttention", [*qkv, None, None, None, *past], "fff", num_heads=2
    )

    angles = [[reals(9, 8)], [reals(9, 8)]]
    yield single(
        "rotary", "ms::RotaryEmbedding", [x, integers(np.int64, 0, 9, 2, 3), *angles], interleaved=1
    )
    yield single("rotary-offset", "ms::RotaryEmbedding", [x, np.array([2]), *angles])
    for name, tokens, held, window in (
        ("prompt", 3, 0, -1),
        ("step", 1, 4, -1),
        ("window", 1, 4, 2),
    ):
        new = [
            reals(2, tokens, 32),
            reals(2, tokens, 16),
            reals(2, tokens, 16),
            *reals(2, 2, 1, held, 16),
        ]
        lengths: Call = [np.full(2, held + tokens - 1, np.int32), np.array(held + tokens, np.int32)]
        settings: dict[str, Any] = {
            "num_heads": 2,
            "kv_num_heads": 1,
            "do_rotary": 1,
            "local_window_size": window,
        }
        yield single(
            f"grouped-{name}",
            "ms::GroupQueryAttention",
            [*new, *lengths, *angles],
            "fff",
            **settings,
        )


def products() -> Iterator[Case]:
    x, scale, zero = reals(2, 3, 32), [np.array(0.05, np.float32)], [np.array(120, np.uint8)]
    yield single("fused-matmul", "ms::FusedMatMul", [x, reals(2, 5, 32)], alpha=0.5, transB=1)
    yield single(
        "fused-gemm", "ms::FusedGemm", [x[0], [reals(32, 4)], [reals(4)]], activation="Relu"
    )
    yield single(
        "fused-conv", "ms::FusedConv", [reals(1, 2, 5, 5), [reals(3, 2, 3, 3)]], activation="Tanh"
    )
    blocks = [x, [integers(np.uint8, 0, 256, 5, 2, 8)], [reals(10) / 8]]
    sizes: dict[str, Any] = {"K": 32, "N": 5, "bits": 4, "block_size": 16}
    yield single("four-bits", "ms::MatMulNBits", blocks, **sizes)
    yield single(
        "four-bits-offset", "ms::MatMulNBits", [*blocks, [integers(np.uint8, 0, 256, 5)]], **sizes
    )

    a, b = integers(np.uint8, 200, 256, 3, 2500), [integers(np.uint8, 200, 256, 2500, 4)]
    yield single(
        "integer-long",
        "MatMulInteger",
        [a, b, np.array(3, np.uint8), [np.arange(4, dtype=np.uint8)]],
        "i",
    )
    weights, q = [integers(np.int8, -60, 60, 32, 4)], integers(np.uint8, 0, 256, 1, 2, 3, 32)
    yield single(
        "dynamic-matmul",
        "ms::DynamicQuantizeMatMul",
        [x, weights, [reals(4) / 50], None, [reals(4)]],
    )
    yield single("integer-to-float", "ms::MatMulIntegerToFloat", [q, weights, scale, scale, zero])
    fine = [np.array(0.0371, np.float32)]
    yield single(
        "quantized-mul", "ms::QLinearMul", [q, scale, zero, q[0], scale, zero, fine, zero], "u"
    )
    for name in ("QLinearSigmoid", "QLinearLeakyRelu"):
        yield single(name, f"ms::{name}", [q, scale, zero, fine, zero], "u")


def standard() -> Iterator[Case]:
    """What ONNX's own tests leave out, or run only in a later opset than ONNX Runtime's."""
    x, tuples = reals(3, 4, 5), np.array([[[0, -1]], [[2, 1]], [[1, 1]]])
    yield single(
        "gemm", "Gemm", [x[0], reals(6, 4), reals(6)], transA=1, transB=1, alpha=0.5, beta=2.0
    )
    yield single("gather-nd", "GatherND", [x, tuples], batch_dims=1)
    yield single("scatter-nd", "ScatterND", [x, tuples, reals(3, 1, 5)], reduction="add")
    yield single(
        "scatter",
        "ScatterElements",
        [x, integers(np.int64, -4, 4, 2, 2, 5), x[1:, :2]],
        axis=1,
        reduction="max",
    )
    yield single("einsum", "Einsum", [x, reals(3, 5, 2), reals(2, 6)], equation="bij,bjk,kl->lbi")
    yield single("dft", "DFT", [x[..., None], np.array(6), np.array(1)], onesided=1)
    yield single("mean-variance", "MeanVarianceNormalization", [x[None]])
    yield single("global-norm", "GlobalLpPool", [x], p=3)
    q = integers(np.int8, -128, 128, 3, 4)
    yield single("blocks", "DequantizeLinear", [q, [reals(3, 2)], [q[:, :2].copy()]], block_size=2)
    yield single(
        "channels", "QuantizeLinear", [x, [abs(reals(4)) / 9], [np.arange(4, dtype=np.uint8)]], "u"
    )
    for name, gates, outputs in (("LSTM", 4, "fff"), ("GRU", 3, "ff")):
        weights = [[reals(2, gates * 2, 5)], [reals(2, gates * 2, 2)], [reals(2, gates * 4)]]
        inputs = [x, *weights, np.array([3, 1, 2, 0], np.int32), reals(2, 4, 2)]
        yield single(
            f"{name}-lengths", name, inputs, outputs, hidden_size=2, direction="bidirectional"
        )


def resizing() -> Iterator[Case]:
    """With these sizes, some outputs lie exactly between two inputs."""
    sizes = ((20, 26), (28, 38), (20, 6), (22, 47), (28, 2), (7, 13), (9, 1))
    first, *more = [[np.arange(a, dtype=np.float32)[None], np.array([1, b])] for a, b in sizes]
    for mapping in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"):
        for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor"):
            case = single(
                f"nearest-{mapping}-{rounding}",
                "Resize",
                [first[0], None, None, first[1]],
                coordinate_transformation_mode=mapping,
                nearest_mode=rounding,
            )
            yield with_calls(case, *more)

    image, scales = reals(1, 1, 4, 4), [np.array([1, 1, 1.2, 1.2], np.float32)]
    case = single("resize-to-same-size", "Resize", [image, None, scales], mode="linear")
    yield with_calls(case, [reals(1, 1, 4, 12)], [reals(1, 1, 10, 3)])
    scales = [np.array([1, 1, 1.5, 0.6], np.float32)]
    yield in_opset(10, single("resize-10", "Resize", [reals(1, 1, 4, 5), scales]))


def extremes() -> Iterator[Case]:
    """Empty axes, infinities, and the integers that stand for no limit."""
    x, most, back = reals(7), np.iinfo(np.int64).max, [np.array([-1])]
    yield single("slice-back", "Slice", [x, back, [np.array([most])], back, back])
    limits = ((-1, most, -1), (-2, most, 1), (4, -most - 1, -1), (most, 2, -2), (5, 2**31 - 1, -1))
    first, *more = [[x, *(np.array([limit]) for limit in call)] for call in limits]
    yield with_calls(single("slice-limits", "Slice", [*first[:3], back, first[3]]), *more)

    for name in ("ReduceMax", "ReduceMin", "ReduceLogSumExp"):
        yield with_calls(single(f"{name}-empty", name, [reals(2, 3), back]), [reals(2, 0)])
    yield with_calls(single("Hardmax-empty", "Hardmax", [reals(2, 3)]), [reals(2, 0)])
    case = single("dynamic-empty", "DynamicQuantizeLinear", [reals(2, 3)], "ufu")
    yield with_calls(case, [reals(0, 3)])
    infinite, zero = np.array([np.inf, -np.inf, 1], np.float32), [np.array(0, np.float32)]
    yield single("clip-below", "Clip", [infinite, zero])
    yield single("clip-above", "Clip", [infinite, None, zero])


def masks() -> Iterator[Case]:
    case = single(
        "heads-causal-cross",
        "ms::MultiHeadAttention",
        [reals(1, 2, 8), *reals(2, 1, 5, 8)],
        num_heads=2,
        unidirectional=1,
    )
    yield with_calls(case, *([reals(1, q, 8), *reals(2, 1, k, 8)] for q, k in ((5, 2), (1, 4))))
    ready = [reals(1, 3, 8), *reals(2, 1, 2, 5, 4)]
    yield single(
        "heads-causal-ready", "ms::MultiHeadAttention", ready, num_heads=2, unidirectional=1
    )

    projection = [reals(2, 4, 8), [reals(8, 24) / 3], [reals(24)]]
    for name, mask in (("starts", [4, 3, 1, 0]), ("offsets", [3, 4, 0, 4, 8, 0, 4, 8])):
        inputs = [*projection, np.array(mask, np.int32)]
        yield single(f"attention-{name}", "ms::Attention", inputs, num_heads=2)

    past = reals(2, 2, 1, 9, 16)
    past[:, 0, :, 4:], past[:, 1, :, 2:] = np.nan, np.nan
    new = [reals(2, 1, 32), *reals(2, 2, 1, 16)]
    inputs = [*new, *past, np.array([4, 2], np.int32), np.array(5, np.int32)]
    yield single(
        "grouped-unused", "ms::GroupQueryAttention", inputs, "fff", num_heads=2, kv_num_heads=1
    )


def quantized_parts() -> Iterator[Case]:
    """What ONNX Runtime's quantizers can write, beside the operators of `exports`."""

    def steps(scale: float, zero_point: int) -> list[list[np.ndarray]]:
        return [[np.array(scale, np.float32)], [np.array(zero_point, np.uint8)]]

    a, b = integers(np.uint8, 0, 256, 2, 1, 2, 4, 4)
    first, second, out = steps(0.05, 120), steps(0.0213, 90), steps(0.0371, 128)
    yield single("QLinearConcat", "ms::QLinearConcat", [*out, a, *first, b, *second], "u", axis=1)
    yield single("QLinearWhere", "ms::QLinearWhere", [a > 99, a, *first, b, *second, *out], "u")
    yield single(
        "QLinearAveragePool",
        "ms::QLinearAveragePool",
        [a, *first, *out],
        "u",
        kernel_shape=[2, 3],
        pads=[1] * 4,
    )
    for opset in (11, 13):
        inputs = [a, *second, *steps(1 / 256, 0)]
        yield single(
            f"QLinearSoftmax-{opset}", "ms::QLinearSoftmax", inputs, "u", opset=opset, axis=2
        )

    ids = np.array([[1, 1, 0], [1, 1, 1]], np.int32)
    x, weights = integers(np.uint8, 0, 256, 2, 3, 8), [integers(np.int8, -60, 60, 8, 24)]
    inputs = [x, weights, [reals(24)], second[0], [abs(reals(24)) / 99], ids, second[1]]
    yield single("QAttention", "ms::QAttention", inputs, num_heads=2)
    stored = [[integers(np.uint8, 0, 256, *shape)] for shape in [(5, 8)] * 3 + [(8,)] * 2]
    scales, zero_points = zip(*(steps(0.01 + i / 300, 120 + i) for i in range(5)), strict=True)
    inputs = [ids * 3, ids, *stored, ids, *scales, *zero_points]
    yield single("QEmbedLayerNormalization", "ms::QEmbedLayerNormalization", inputs, "fi")


def vectors() -> Iterator[Case]:
    vector, matrix = integers(np.uint8, 0, 256, 4), integers(np.uint8, 0, 256, 4, 4)
    zero = [np.array(7, np.uint8)]
    yield single("integer-row", "MatMulInteger", [vector, [matrix], zero, zero], "i")
    yield single("integer-column", "MatMulInteger", [matrix, [vector], zero, zero], "i")
    case = single("einsum-stretched", "Einsum", [reals(2, 1), reals(3, 4)], equation="ij,jk->ik")
    yield with_calls(case, [reals(2, 3), reals(1, 4)], [reals(2, 3), reals(3, 4)])
    yield single(
        "rms-statistic", "SimplifiedLayerNormalization", [reals(2, 3, 8), [reals(8)]], "ff"
    )


def dropouts() -> Iterator[Case]:
    for opset, outputs in ((9, "ff"), (11, "f?"), (12, "f?")):
        yield in_opset(opset, single(f"dropout-{opset}", "Dropout", [np.ones(3, "f")], outputs))


def full_range_convolution(kind: type, taps: int) -> tuple[Case, Call]:
    """ONNX Runtime's sums of uint8 by int8 can saturate, so these are worked out in int64."""
    least = int(np.iinfo(kind).min)
    x, weights = (
        integers(kind, least, least + 256, 1, 16, 6, 7),
        integers(np.int8, -128, 128, 16, 16, taps, taps),
    )
    bias, scales = (
        integers(np.int32, -9999, 9999, 16),
        RANDOM.uniform(0.005, 0.01, 16).astype(np.float32),
    )
    x_scale, y_scale = np.array(0.02, np.float32), np.array(0.25, np.float32)
    x_zero: np.ndarray = np.array(least + 100, kind)
    y_zero: np.ndarray = np.array(least + 120, kind)
    stored = [x_scale, x_zero, weights, scales, np.zeros(16, np.int8), y_scale, y_zero, bias]

    padded = np.pad(x.astype(np.int64) - x_zero, [(0, 0)] * 2 + [(taps // 2, taps // 2)] * 2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (2, 3))
    sums = np.einsum("nchwij,ocij->nohw", windows, weights.astype(np.int64)) + bias[:, None, None]
    steps = np.rint(sums * (scales.astype(np.float64) * x_scale / y_scale)[:, None, None])
    y: np.ndarray = np.clip(steps + y_zero, least, least + 255).astype(kind)

    name, inputs = f"full-range-{kind.__name__}-{taps}", [x, *([tensor] for tensor in stored)]
    return single(name, "QLinearConv", inputs, "b" if least else "u", pads=[taps // 2] * 4), [y]


def worked_out() -> Iterator[tuple[Case, Call]]:
    """Cases that ONNX Runtime refuses or answers inexactly, with their outputs."""
    for kind in (np.uint8, np.int8):
        for taps in (1, 3):
            yield full_range_convolution(kind, taps)

    white, scales = np.full((1, 2, 5, 5), 255, np.uint8), [np.array([1, 1, 3, 3], np.float32)]
    case = single("resize-flat", "Resize", [white, None, scales], "u", mode="linear")
    yield case, [np.full((1, 2, 15, 15), 255, np.uint8)]

    # Output 5 lies exactly on input 1.
    case = single(
        "nearest-symmetric",
        "Resize",
        [np.arange(3, dtype=np.float32), None, None, [np.array([11])]],
        coordinate_transformation_mode="half_pixel_symmetric",
        nearest_mode="floor",
    )
    yield case, [np.array([0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2], np.float32)]

    def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> Call:
        weights = np.exp(q @ k.swapaxes(2, 3) / 2)
        return [weights / weights.sum(3, keepdims=True) @ v]

    # A mask that is the same for all of a query's keys changes nothing.
    q, (k, v) = reals(1, 2, 3, 4), reals(2, 1, 2, 5, 4)
    yield in_opset(23, single("mask-23", "Attention", [q, k, v, reals(3, 1)])), attend(q, k, v)
    held = [np.concatenate([x, x * np.nan], 2) for x in (k, v)]
    case = single("attention-unused", "Attention", [q, *held, None, None, None, np.array([5])])
    yield in_opset(24, case), attend(q, k, v)

    x, skip = reals(2, 2, 3, 8)
    case = single(
        "skip-statistics", "ms::SkipLayerNormalization", [x, skip, [np.ones(8, np.float32)]], "fff"
    )
    mean, deviation = (x + skip).mean(2, keepdims=True), (x + skip).std(2, keepdims=True)
    yield case, [(x + skip - mean) / deviation, mean, 1 / deviation]

    # ONNX Runtime also quantizes the activations. The truth is its LSTM on the real weights.
    x, bias = reals(4, 2, 3), [reals(2, 16)]
    w, r = (integers(np.int8, -60, 60, 2, depth, 8) for depth in (3, 2))
    w_scale, r_scale = abs(reals(2)) / 99, abs(reals(2, 8)) / 99
    real = [[(w * w_scale[:, None, None]).swapaxes(1, 2)], [(r * r_scale[:, None]).swapaxes(1, 2)]]
    settings: dict[str, Any] = {"hidden_size": 2, "direction": "bidirectional"}
    _, plain, calls = single("plain", "LSTM", [x, *real, bias], "fff", **settings)
    parameters = [
        [p] for scale in (w_scale, r_scale) for p in (scale, np.zeros_like(scale, np.int8))
    ]
    inputs = [x, [w], [r], bias, None, None, None, None, *parameters]
    case = single("quantized-lstm", "ms::DynamicQuantizeLSTM", inputs, "fff", **settings)
    truth = answers(plain, calls)[0]
    np.testing.assert_allclose(answers(case[1], calls)[0][0], truth[0], atol=0.03)
    yield case, truth


def programs() -> Iterator[Case]:
    calls = {
        "branch": [[np.ones((2, 3), np.float32) * sign] for sign in (1, -1)],
        "branch-ranks": [[reals(2, 3), np.array(flag)] for flag in (True, False)],
        "while": [[np.array(start, np.float32)] for start in (60, 1e-3, 1e-20, 500)],
        "functions": [[reals(2, 3)]],
        "sequences": [[reals(rows, 2)] for rows in (2, 5)],
        "shape-input": [[reals(2, 3, 4), np.array(shape)] for shape in ([4, 6], [0, -1], [24, 1])],
        "odd-sizes": [[reals(2, past), reals(2, 1), reals(2, past + 1)] for past in (3, 0, 7)],
        "default-input": [[reals(2)]],
        "trips": [[np.array(most)] for most in (3, 0, np.iinfo(np.int64).max)],
    }
    for name, inputs in calls.items():
        text = (Path(__file__).parent / "programs" / f"{name}.onnxtxt").read_text()
        yield name, onnx.parser.parse_model(HEADER + text), inputs


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.inner = torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.Conv2d(8, 8, 3, 1, 1)
        self.head = torch.nn.Linear(8, 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x).relu()
        return self.head(torch.nn.functional.adaptive_avg_pool2d(self.inner(x) + x, 1).flatten(1))


class Mixer(Network):
    def __init__(self) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.nn.functional.interpolate(self.stem(x), scale_factor=1.5, mode="bilinear")
        tokens = self.norm(x.flatten(2).transpose(1, 2))
        heads = tokens.view(x.size(0), -1, 2, 4).transpose(1, 2)
        mixed = (heads @ heads.transpose(2, 3) / heads.size(-1) ** 0.5).softmax(-1) @ heads
        return self.head(
            torch.nn.functional.gelu(mixed.transpose(1, 2).reshape(tokens.shape))[:, ::2]
        )


class Samples(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self.left = [{"x": reals(2, 3, 12, 12)} for _ in range(4)]

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self.left.pop() if self.left else None


def exports(out: Path, scratch: Path) -> None:
    """By PyTorch's TorchScript exporter, and then by ONNX Runtime's quantizers."""
    torch.manual_seed(0)
    plain, quantized = scratch / "plain.onnx", scratch / "quantized.onnx"
    calls = [[reals(*shape)] for shape in ((2, 3, 12, 12), (1, 3, 9, 14))]
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    for name, module, opset in (
        ("mixer-11", Mixer(), 11),
        ("mixer-17", Mixer(), 17),
        ("network", Network(), 13),
    ):
        example = (torch.zeros(2, 3, 12, 12),)
        torch.onnx.export(
            module,
            example,
            plain,
            input_names=["x"],
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
        )
        write(out / f"torchscript-{name}", onnx.load(plain), calls)

    # A result may land one step of its quantizer away. With weights of all 8 bits, ONNX Runtime's
    # own sums can saturate on AVX2.
    forms, types = quantization.QuantFormat, quantization.QuantType
    for form, activations in (
        (forms.QDQ, types.QInt8),
        (forms.QDQ, types.QUInt8),
        (forms.QOperator, types.QUInt8),
    ):
        quantization.quantize_static(
            plain,
            quantized,
            Samples(),
            form,
            per_channel=True,
            reduce_range=True,
            activation_type=activations,
        )
        model = onnx.load(quantized)
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        step = onnx.numpy_helper.to_array(stored[model.graph.node[-1].input[1]]).item()
        write(out / f"static-{form}-{activations}", model, calls, atol=1.01 * step)
    quantization.quantize_dynamic(plain, quantized, weight_type=types.QUInt8)
    write(out / "dynamic", onnx.load(quantized), calls, atol=5e-3)


def main(out: Path) -> None:
    for family in (transformer_parts, products, standard, programs):
        for name, model, calls in family():
            write(out / name, model, calls)
    with tempfile.TemporaryDirectory() as scratch:
        exports(out, Path(scratch))
    for family in (resizing, extremes, masks, quantized_parts, vectors, dropouts):
        for name, model, calls in family():
            write(out / name, model, calls)
    for (name, model, calls), outputs in worked_out():
        write(out / name, model, calls, truth=[outputs])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
