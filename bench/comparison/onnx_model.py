"""One model in ONNX Runtime. Triton's Python backend runs this file too, in its own environment."""

import json
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def start(file: Path, options: Any) -> Any:
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def open_session(file: Path, threads: int, sizes: dict[str, int]) -> Any:
    """`sizes` fixes dynamic axes, so that it loses nothing by their having been dynamic."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return start(file, options)


def call(session: Any, inputs: Sequence[Any]) -> list[Any]:
    names = [port.name for port in session.get_inputs()]
    return list(session.run(None, dict(zip(names, inputs, strict=True))))


class Survey:
    """What one call of the unoptimized model shows."""

    def __init__(self, file: Path, inputs: Sequence[Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            session = start(file, options)
            self.outputs = call(session, inputs)
            events = json.loads(Path(session.end_profiling()).read_text())

        self.flops = sum(flops(event.get("args", {})) for event in events)
        self.sizes = {
            axis: size
            for port, array in zip(session.get_inputs(), inputs, strict=True)
            for axis, size in zip(port.shape, array.shape, strict=True)
            if isinstance(axis, str)
        }


def flops(node: dict[str, Any]) -> int:
    """Two for each multiply-add of a convolution or a matrix product, by its definition."""
    if node.get("op_name") not in ("Conv", "Gemm", "MatMul") or "output_type_shape" not in node:
        return 0
    inputs, (output,) = (
        [shape for typed in node[key] for shape in typed.values()]
        for key in ("input_type_shape", "output_type_shape")
    )
    depth = math.prod(inputs[1][1:]) if node["op_name"] == "Conv" else inputs[0][-1]
    return int(2 * math.prod(output) * depth)
