#!/usr/bin/env python3
"""Measure load time at two program sizes, and fail if it grows much faster than the program."""

import argparse
import math
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

SIZES = (5_000, 50_000)
# Ten times the instructions take ten times as long, or a hundred if some pass is quadratic.
MAX_RATIO = 20
SHAPE = (4, 6)


class Method:
    """Instructions written one by one, since PyTorch takes far too long to export 50,000."""

    def __init__(self, *, dynamic: bool) -> None:
        self.dynamic = dynamic
        self.values: list[Any] = []
        self.instructions: list[Any] = []
        self.operators: dict[str, int] = {}
        self.top = 0
        self.input = self.tensor(SHAPE)

    def value(self, value: Any) -> int:
        self.values.append(schema.EValue(value))
        return len(self.values) - 1

    def number(self, number: int) -> int:
        return self.value(schema.Int(number))

    def numbers(self, *items: int) -> int:
        return self.value(schema.IntList([self.number(item) for item in items]))

    def tensor(self, shape: tuple[int, ...]) -> int:
        offset, self.top = self.top, self.top + 4 * math.prod(shape)
        tensor = schema.Tensor(
            scalar_type=schema.ScalarType.FLOAT,
            storage_offset=0,
            sizes=list(shape),
            dim_order=list(range(len(shape))),
            requires_grad=False,
            layout=0,
            data_buffer_idx=0,
            allocation_info=schema.AllocationDetails(1, offset, 0),
            shape_dynamism=schema.TensorShapeDynamism(int(self.dynamic)),
        )
        return self.value(tensor)

    def call(self, operator: str, *args: int, shape: tuple[int, ...] = SHAPE) -> int:
        position = self.operators.setdefault(operator, len(self.operators))
        out = self.tensor(shape)
        self.instructions.append(schema.Instruction(schema.KernelCall(position, [*args, out, out])))
        return out

    def serialize(self, output: int) -> bytes:
        plan = schema.ExecutionPlan(
            name="forward",
            container_meta_type=schema.ContainerMetadata("", ""),
            values=self.values,
            inputs=[self.input],
            outputs=[output],
            chains=[schema.Chain([], [], self.instructions, None)],
            operators=[schema.Operator(*f"aten::{name}".split(".")) for name in self.operators],
            delegates=[],
            non_const_buffer_sizes=[0, self.top],
        )
        program = schema.Program(0, [plan], [], [], [], schema.SubsegmentOffsets(0, []))
        return bytes(serialize_pte_binary(PTEFile(program)))


def chain(method: Method, length: int) -> int:
    """Residual blocks, each of which reads the one before."""
    x, one, no = method.input, method.number(1), method.value(schema.Bool(False))
    for _ in range(length // 4):
        y = method.call("_softmax.out", method.call("mul.out", x, x), one, no)
        x = method.call("tanh.out", method.call("add.out", x, y, one))
    return x


def fan(method: Method, length: int) -> int:
    """Every instruction reads the input, and one concatenation reads them all."""
    parts = [
        method.call("mul.Scalar_out", method.input, method.number(i)) for i in range(length - 1)
    ]
    joined = (len(parts) * SHAPE[0], SHAPE[1])
    return method.call(
        "cat.out", method.value(schema.TensorList(parts)), method.number(0), shape=joined
    )


def views(method: Method, length: int) -> int:
    """Permutes and reshapes in turn, which never collapse into one."""
    x, swap, shape = method.input, method.numbers(1, 0), method.numbers(*SHAPE)
    for _ in range(length // 2):
        x = method.call("permute_copy.out", x, swap, shape=SHAPE[::-1])
        x = method.call("view_copy.out", x, shape)
    return x


PROGRAMS: dict[str, tuple[Callable[[Method, int], int], bool]] = {
    "Chain": (chain, False),
    "Chain, dynamic shapes": (chain, True),
    "Fan-out": (fan, False),
    "Fan-out, dynamic shapes": (fan, True),
    "Views": (views, False),
}


def write(folder: Path, name: str, length: int) -> Path:
    file = folder / f"{name}, {length}.pte"
    if not file.exists():
        build, dynamic = PROGRAMS[name]
        method = Method(dynamic=dynamic)
        file.write_bytes(method.serialize(build(method, length)))
    return file


def load_seconds(binary: Path, file: Path) -> float:
    """The processor time of `inspect`, which reads, compiles and binds the program."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([binary.resolve(), "inspect", file], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, metavar="BINARY", help="a release build of pteron")
    parser.add_argument("--runs", type=int, default=5, help="processes per figure (default: 5)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="reuse the programs in here")
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is not a file")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")

    missed = False
    print(f"| Program | {SIZES[0]:,} instructions | {SIZES[1]:,} | Ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in PROGRAMS:
            files = [write(folder, name, length) for length in SIZES]
            small, large = (
                statistics.median(
                    load_seconds(arguments.binary, file) for _ in range(arguments.runs)
                )
                for file in files
            )
            missed |= large > MAX_RATIO * small
            print(f"| {name} | {small:.3f} s | {large:.3f} s | {large / small:.1f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
