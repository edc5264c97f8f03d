"""What each part is given, how its contestants take turns, and what it gives back."""

import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from serving import Array

T = TypeVar("T")

TOLERANCE = 1e-3
"""The largest difference between two answers, as a share of the largest output."""


@dataclass(frozen=True)
class Setup:
    binary: Path
    repository: Path
    triton: Path
    models: list[str] | None
    rounds: int | None

    def program(self, model: str) -> Path:
        return exported(self.repository / model / "model.pte")

    def onnx(self, model: str) -> Path:
        return exported(self.repository / f"{model}-onnx" / "model.onnx")


def exported(file: Path) -> Path:
    if not file.is_file():
        raise SystemExit(f"there is no {file}; write it with models/export.py --onnx")
    return file


@dataclass
class Section:
    title: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    gains: dict[str, float] = field(default_factory=dict)
    """For the plot: how many times better Pteron did than its best rival."""
    targets: dict[str, bool] = field(default_factory=dict)

    def markdown(self) -> str:
        header, *rows = (f"| {' | '.join(row)} |" for row in [self.columns, *self.rows])
        rule = "|---|" + "--:|" * (len(self.columns) - 1)
        targets = [f"- {'Met' if met else 'MISSED'}: {text}" for text, met in self.targets.items()]
        return "\n".join([f"### {self.title}", "", header, rule, *rows, "", *targets, ""])


def take_turns(contestants: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Round by round, so that a change in the machine's load falls on all."""
    played: dict[str, list[T]] = {name: [] for name in contestants}
    order = deque(contestants)
    for _ in range(rounds):
        for name in order:
            played[name].append(contestants[name]())
        order.rotate()
    return played


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def check_agreement(who: str, answer: Sequence[Array], reference: Sequence[Array]) -> None:
    for actual, expected in zip(answer, reference, strict=True):
        np.testing.assert_allclose(
            actual,
            expected,
            rtol=0,
            atol=TOLERANCE * np.abs(expected).max(),
            equal_nan=False,
            strict=True,
            err_msg=f"{who} gave another answer",
        )
