"""Export a model, ask the reference runtime for its outputs, write one conformance case.

A case is a folder holding model.pte (plus any *.ptd) or model.onnx, case.json and
tensors.safetensors. Expected outputs always come from the reference runtime, and a case is
written only if they also agree with eager PyTorch. A runner compares floating-point outputs
with |actual - expected| <= atol + rtol * |expected| (NaN equals NaN, infinities must match)
and everything else exactly.

Run on its own, this file writes one small case as a check of the toolchain.
"""

from __future__ import annotations

import argparse
import functools
import gc
import json
import logging
import multiprocessing
import os
import pickle
import random
import re
import shutil
import struct
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import torch._export.utils
from executorch.exir import ExecutorchProgramManager, to_edge
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize.data_serializer import DataPayload
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from flatbuffers.table import Table
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves, tree_map_only

Value = torch.Tensor | int | float | bool | None

ORACLE_TIMEOUT_S = 30
RANDOM_OPERATORS = {"aten::rand.out", "aten::randn.out"}
# (rtol, atol for outputs of magnitude 1), loosest first.
PRECISION = {
    torch.bfloat16: (2e-2, 1e-2),
    torch.float16: (4e-3, 2e-3),
    torch.float32: (1e-4, 1e-5),
    torch.float64: (1e-4, 1e-5),
}


class Rejected(Exception):
    """The candidate would not make a sound case."""


class MissingKernel(Rejected):
    """The program calls an operator that the ExecuTorch runtime does not register."""


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float


@dataclass(frozen=True)
class Call:
    """One invocation, with the outputs that eager PyTorch gives for it."""

    method: str
    inputs: list[Value]
    eager: list[Value]


class Function(torch.nn.Module):
    """A plain function as an exportable module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def copied(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


def eager_call(
    function: Callable[..., Any], inputs: Sequence[Any], method: str = "forward"
) -> Call:
    with torch.no_grad():
        outputs = function(*copied(list(inputs)))
    return Call(method, tree_leaves(copied(list(inputs))), tree_leaves(copied(outputs)))


def seed_all(seed: int, name: str) -> random.Random:
    """Seed every generator from (seed, name), so a case does not depend on those before it."""
    derived = zlib.crc32(f"{seed}/{name}".encode())
    torch.manual_seed(derived)
    random.seed(derived)
    return random.Random(derived)


# --- What a program contains ---


@functools.cache
def xnn_node_names() -> list[str]:
    """Members of the XNNPACK schema's node union, indexed by union tag."""
    schema = resources.files("executorch.backends.xnnpack.serialization") / "schema.fbs"
    members = schema.read_text().split("union XNodeUnion {")[1].split("}")[0]
    return ["NONE", *re.findall(r"^\s*(XNN\w+)", members, re.MULTILINE)]


def xnn_nodes(blob: bytes) -> Iterator[str]:
    (start,) = struct.unpack_from("<I", blob, 10)  # the flatbuffer's offset, in the XH00 header
    graph = Table(blob, start + struct.unpack_from("<I", blob, start)[0])
    nodes = graph.Offset(6)  # XNNGraph.xnodes
    for index in range(graph.VectorLen(nodes) if nodes else 0):
        node = Table(blob, graph.Indirect(graph.Vector(nodes) + 4 * index))
        yield "xnn::" + xnn_node_names()[blob[node.Pos + node.Offset(4)]]


def operators_of(manager: ExecutorchProgramManager) -> list[str]:
    program = manager.executorch_program
    names = set()
    for plan in program.execution_plan:
        names.update(f"{op.name}.{op.overload}".rstrip(".") for op in plan.operators)
    if missing := names - Runtime.get().operator_registry.operator_names:
        raise MissingKernel(", ".join(sorted(missing)))
    if names & RANDOM_OPERATORS:
        raise Rejected("random output")
    for delegate in program.backend_delegate_data:
        names.update(xnn_nodes(delegate.data))
    return sorted(names)


# --- Oracles ---


def isolated(work: Callable[[], list[list[Value]]]) -> list[list[Value]]:
    """Run `work` in a child process: a kernel that dislikes its arguments may abort."""
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:

        def child() -> None:
            os.dup2(log.fileno(), 2)
            pickle.dump(work(), result)
            result.flush()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(ORACLE_TIMEOUT_S)
        process.kill()
        process.join()
        if process.exitcode != 0:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
            reasons = [
                line
                for line in lines
                if line.startswith(("[", "E ", "F ")) and "cpuinfo" not in line
            ]
            raise Rejected(
                f"runtime exit {process.exitcode}: {' | '.join(reasons[:2] + lines[-1:])}"
            )
        result.seek(0)
        return pickle.load(result)


def merge_weights(files: Sequence[Path], merged: Path) -> Path:
    """Join several .ptd files, because the Python runtime accepts only one."""
    serializer = FlatTensorSerializer()
    buffers: list[bytes] = []
    entries = {}
    for file in files:
        payload = serializer.deserialize(Cord(file.read_bytes()))
        for key, entry in payload.named_data.items():
            entry.buffer_index += len(buffers)
            entries[key] = entry
        buffers.extend(payload.buffers)
    merged.write_bytes(bytes(serializer.serialize(DataPayload(buffers, entries))))
    return merged


def run_executorch(folder: Path, calls: Sequence[Call]) -> list[list[Value]]:
    portable_lib._unsafe_reset_threadpool(1)
    with tempfile.TemporaryDirectory() as scratch:
        weights = sorted(folder.glob("*.ptd"))
        if len(weights) > 1:
            weights = [merge_weights(weights, Path(scratch, "merged.ptd"))]
        program = Runtime.get().load_program(
            folder / "model.pte", data_path=next(iter(weights), None)
        )
        return [
            copied(list(program.load_method(call.method).execute(call.inputs))) for call in calls
        ]


def run_onnx(folder: Path, calls: Sequence[Call]) -> list[list[Value]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    names = [entry.name for entry in model.get_inputs()]
    feeds = [
        {name: x.numpy() for name, x in zip(names, call.inputs, strict=True)} for call in calls
    ]
    return [[torch.from_numpy(output) for output in model.run(None, feed)] for feed in feeds]


# --- Comparing and writing ---


def float_tolerance(calls: Sequence[Call]) -> Tolerance:
    """Tolerance for the least precise float type in use, scaled to a typical output value.

    The scale is the 90th percentile, so that one huge value does not excuse all the others.
    """
    outputs = [torch.tensor(v) if isinstance(v, float) else v for call in calls for v in call.eager]
    floats = [v for v in outputs if isinstance(v, torch.Tensor) and v.is_floating_point()]
    if not floats:
        return Tolerance(0.0, 0.0)
    inputs = [v for call in calls for v in call.inputs if isinstance(v, torch.Tensor)]
    dtypes = {tensor.dtype for tensor in floats + inputs}
    rtol, atol = next(limits for dtype, limits in PRECISION.items() if dtype in dtypes)
    sizes = torch.cat([tensor.double().abs().flatten() for tensor in floats])
    sizes = sizes[sizes.isfinite() & (sizes > 0) & (sizes < 1e30)]
    scale = sizes.quantile(0.9, interpolation="lower").item() if sizes.numel() else 0.0
    if scale > 1e3:  # outputs spanning many decades (exp, pow, prod): rtol covers the large ones
        scale = min(sizes.median().item(), 1e3)
    return Tolerance(rtol, float(f"{atol * max(scale, 0.1):.2g}"))


def check_agreement(actual: Sequence[Value], eager: Sequence[Value], tolerance: Tolerance) -> None:
    if len(actual) != len(eager):
        raise Rejected(f"disagrees with eager: {len(actual)} outputs, not {len(eager)}")
    for got, want in zip(actual, eager, strict=True):
        inexact = (
            want.is_floating_point() if isinstance(want, torch.Tensor) else isinstance(want, float)
        )
        rtol, atol = (tolerance.rtol, tolerance.atol) if inexact else (0.0, 0.0)
        try:
            torch.testing.assert_close(want, got, rtol=rtol, atol=atol, equal_nan=True)
        except (AssertionError, TypeError) as error:
            raise Rejected(f"disagrees with eager: {error}") from None


def encode(values: Sequence[Value], prefix: str, tensors: dict[str, torch.Tensor]) -> list[Any]:
    encoded: list[Any] = []
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            tensors[f"{prefix}{index}"] = value.clone(memory_format=torch.contiguous_format)
            encoded.append(f"{prefix}{index}")
        elif value is None:
            encoded.append({"none": True})
        else:
            encoded.append({{bool: "bool", int: "int", float: "double"}[type(value)]: value})
    return encoded


def write_expectations(
    folder: Path,
    source: str,
    ops: Sequence[str],
    calls: Sequence[Call],
    outputs: Sequence[Sequence[Value]],
    tolerance: Tolerance | None = None,
    stateful: bool = False,
) -> None:
    tolerance = tolerance or float_tolerance(calls)
    tensors: dict[str, torch.Tensor] = {}
    entries = []
    for index, (call, actual) in enumerate(zip(calls, outputs, strict=True)):
        check_agreement(actual, call.eager, tolerance)
        entries.append(
            {
                "method": call.method,
                "inputs": encode(call.inputs, f"c{index}.in", tensors),
                "outputs": encode(actual, f"c{index}.out", tensors),
            }
        )
    case = {"source": source, "ops": ops, **vars(tolerance), "stateful": stateful, "calls": entries}
    save_file(tensors, folder / "tensors.safetensors")
    (folder / "case.json").write_text(json.dumps(case, indent=1, allow_nan=False) + "\n")


def write_pte_case(
    folder: Path,
    source: str,
    manager: ExecutorchProgramManager,
    calls: Sequence[Call],
    tolerance: Tolerance | None = None,
    stateful: bool = False,
) -> None:
    ops = operators_of(manager)
    (folder / "model.pte").write_bytes(manager.buffer)
    manager.write_tensor_data_to_file(str(folder))
    weights = list(folder.glob("*.ptd"))
    if len(weights) == 1:
        weights[0].rename(folder / "model.ptd")
    outputs = isolated(lambda: run_executorch(folder, calls))
    write_expectations(folder, source, ops, calls, outputs, tolerance, stateful)


class Corpus:
    """An output directory. Rejections are journalled, so that a stopped run can resume."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.journal = root / "rejected.tsv"
        root.mkdir(parents=True, exist_ok=True)
        self.journal.touch()
        self.rejected = dict(line.split("\t", 1) for line in self.journal.read_text().splitlines())

    def add(self, name: str, write: Callable[[Path], None]) -> bool:
        """Have `write` fill the folder of case `name`; say whether that case now exists."""
        folder = self.root / name
        if (folder / "case.json").exists():
            return True
        if name in self.rejected:
            return False
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            write(folder)
        except Exception as error:  # the exporter reports unsupported input with any exception type
            shutil.rmtree(folder)
            self.rejected[name] = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            with self.journal.open("a") as journal:
                print(name, self.rejected[name], sep="\t", file=journal)
            return False
        return True

    def ops(self, pattern: str) -> set[str]:
        """Every operator used by the cases whose names match the glob `pattern`."""
        files = self.root.glob(f"{pattern}/case.json")
        return {op for file in files for op in json.loads(file.read_text())["ops"]}


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("output", type=Path, help="corpus directory; cases already in it are kept")
    parser.add_argument("--seed", type=int, default=1)
    return parser


def prepare_process() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    # Every export would otherwise rescan the dispatcher, which takes half of its time.
    utils = torch._export.utils
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    gc.freeze()


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    prepare_process()
    seed_all(arguments.seed, "smoke")
    model, inputs = torch.nn.Linear(4, 3), (torch.randn(2, 4),)
    manager = to_edge(torch.export.export(model, inputs)).to_executorch()
    calls = [eager_call(model, inputs)]
    corpus = Corpus(arguments.output)
    if not corpus.add(
        "programs/smoke", lambda folder: write_pte_case(folder, "one linear layer", manager, calls)
    ):
        raise SystemExit(corpus.rejected["programs/smoke"])


if __name__ == "__main__":
    main()
