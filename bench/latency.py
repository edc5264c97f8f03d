#!/usr/bin/env python3
"""Time each model of a repository in ExecuTorch, in this process, and in the server.

Both get the same file, inputs and thread count, and their answers must agree. They take turns,
round by round, so that a change in the machine's load falls on both.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from samples import sample_inputs
from serving import Array, Server, decode, encode, serve

ROUND_S = 0.3
MIN_CALLS_PER_ROUND = 3
SPIN_DOWN_S = 0.05
TOLERANCE = 1e-3
"""The largest difference between the two answers, as a share of the largest output."""


class Timing(NamedTuple):
    """Milliseconds per call."""

    executorch: float
    compute: float
    round_trip: float


def take_over(call: Callable[[], object]) -> None:
    """Lets the other side's threads stop spinning, then brings this side's weights into cache."""
    time.sleep(SPIN_DOWN_S)
    call()


def mean_ms(call: Callable[[], object]) -> float:
    """A mean, because that is all that the server's cumulative statistic can be compared with."""
    calls, start = 0, time.perf_counter()
    while calls < MIN_CALLS_PER_ROUND or time.perf_counter() - start < ROUND_S:
        call()
        calls += 1
    return 1e3 * (time.perf_counter() - start) / calls


def check_agreement(name: str, served: list[Array], reference: list[Array]) -> None:
    for actual, expected in zip(served, reference, strict=True):
        np.testing.assert_allclose(
            actual,
            expected,
            rtol=0,
            atol=TOLERANCE * np.abs(expected).max(),
            equal_nan=False,
            strict=True,
            err_msg=f"{name}: the server disagrees with ExecuTorch",
        )


def measure(server: Server, file: Path, rounds: int) -> Timing:
    name, inputs = file.parent.name, sample_inputs(file)
    program = Runtime.get().load_program(file)
    forward = program.load_method("forward")
    tensors = [torch.from_numpy(array) for array in inputs.values()]
    request = encode(inputs)

    def local() -> list[torch.Tensor]:
        return list(forward.execute(tensors))

    def remote() -> list[Array]:
        return decode(server.client.infer(name, request))

    def one_round() -> Timing:
        take_over(local)
        executorch = mean_ms(local)

        take_over(remote)
        before = server.statistics(name).inference_stats.compute_infer
        round_trip = mean_ms(remote)
        after = server.statistics(name).inference_stats.compute_infer
        compute = (after.ns - before.ns) / (after.count - before.count) / 1e6
        return Timing(executorch, compute, round_trip)

    check_agreement(name, remote(), [tensor.numpy() for tensor in local()])
    timings = [one_round() for _ in range(rounds)]
    return Timing(*(statistics.median(column) for column in zip(*timings, strict=True)))


def print_table(timings: dict[str, Timing]) -> None:
    print("| Model | ExecuTorch | Pteron, compute | Speed-up | Pteron, round trip | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (executorch, compute, round_trip) in timings.items():
        print(
            f"| {name} | {executorch:.1f} ms | {compute:.1f} ms | {executorch / compute:.2f} "
            f"| {round_trip:.1f} ms | {executorch / round_trip:.2f} |"
        )
    by_compute = statistics.geometric_mean(t.executorch / t.compute for t in timings.values())
    by_trip = statistics.geometric_mean(t.executorch / t.round_trip for t in timings.values())
    print(f"| Geometric mean | | | {by_compute:.2f} | | {by_trip:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, metavar="BINARY", help="a release build of pteron")
    parser.add_argument("repository", type=Path, metavar="REPOSITORY", help="from models/export.py")
    parser.add_argument("--threads", type=int, default=2, help="for each side (default: 2)")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each side (default: 7)")
    arguments = parser.parse_args()
    files = sorted(arguments.repository.glob("*/model.pte"))
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is not a file")
    if not files:
        parser.error(f"{arguments.repository} holds no NAME/model.pte")
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")

    portable_lib._unsafe_reset_threadpool(arguments.threads)
    flags = ["--load", "lazy", "--device", "cpu", "--threads", str(arguments.threads)]
    with serve(arguments.binary, arguments.repository, *flags) as server:
        print_table({file.parent.name: measure(server, file, arguments.rounds) for file in files})


if __name__ == "__main__":
    main()
