"""A model for Triton's Python backend: ONNX Runtime if it is given a file, and else x + 1."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from comparison import onnx_model


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        given = json.loads(arguments["model_config"])["parameters"]["settings"]["string_value"]
        settings = json.loads(given)
        self.session = settings and onnx_model.open_session(
            Path(settings["file"]), settings["threads"], settings["sizes"]
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        if self.session:
            by_name = [{x.name(): x.as_numpy() for x in request.inputs()} for request in requests]
            inputs = [np.concatenate([x[name] for x in by_name]) for name in sorted(by_name[0])]
            (stacked,) = onnx_model.call(self.session, inputs)
            outputs = np.split(stacked, len(requests))
        else:
            outputs = [request.inputs()[0].as_numpy() + 1 for request in requests]
        return [backend.InferenceResponse([backend.Tensor("output_0", y)]) for y in outputs]
