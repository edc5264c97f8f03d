"""The recorded calls in tests/fixtures, whose README gives the format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from serving import Array

FIXTURES = Path(__file__).parents[1] / "fixtures"
DIGITS = Path(__file__).parents[2] / "models" / "digits"
TEXT_MODELS = Path(__file__).parents[1] / "text_models"
# A program with state, whose calls were recorded as one sequence.
CACHE = Path(__file__).parents[1] / "effects" / "cache"
SCALAR_TYPES = {"int": np.int64, "double": np.float64, "bool": np.bool_}


@dataclass(frozen=True)
class Call:
    method: str
    inputs: dict[str, Array]
    outputs: list[Array]
    rtol: float
    atol: float

    def check(self, outputs: list[Array]) -> None:
        for actual, expected in zip(outputs, self.outputs, strict=True):
            np.testing.assert_equal((actual.dtype, actual.shape), (expected.dtype, expected.shape))
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            else:
                np.testing.assert_allclose(
                    actual.astype(float), expected.astype(float), self.rtol, self.atol
                )


def link_models(repository: Path) -> Path:
    """Fills a repository with the fixtures, the demo and the program with state."""
    for folder in [*(file.parent for file in FIXTURES.glob("*/model.pte")), DIGITS, CACHE]:
        (repository / folder.name).symlink_to(folder)
    return repository


def sample_digit() -> Array:
    """A seven."""
    return np.array(json.loads((DIGITS / "sample.json").read_text()), np.float32)


def recorded_models() -> list[str]:
    return sorted(file.parent.name for file in FIXTURES.glob("*/case.json"))


def recorded_calls(model: str) -> list[Call]:
    folder = CACHE if model == CACHE.name else FIXTURES / model
    case = json.loads((folder / "case.json").read_text())
    tensors = load_file(folder / "tensors.safetensors")

    def on_the_wire(prefix: str, entries: list[Any]) -> dict[str, Array]:
        """Scalars travel as rank-0 tensors. None is left out, but keeps its position."""
        values = {}
        for position, entry in enumerate(entries):
            if isinstance(entry, str):
                values[f"{prefix}_{position}"] = tensors[entry]
            elif "none" not in entry:
                ((kind, scalar),) = entry.items()
                values[f"{prefix}_{position}"] = np.array(scalar, SCALAR_TYPES[kind])
        return values

    return [
        Call(
            call["method"],
            on_the_wire("input", call["inputs"]),
            list(on_the_wire("output", call["outputs"]).values()),
            case["rtol"],
            case["atol"],
        )
        for call in case["calls"]
    ]
