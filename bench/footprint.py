#!/usr/bin/env python3
"""Measure a server's resident memory and a model's load time, and fail if one misses its target.

Each figure is the median over fresh processes, on the CPU device. Reads Linux's /proc.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from samples import sample_inputs
from serving import Array, Server, serve

MIB = 2**20
IDLE_TARGET_MIB = 25
LOAD_TARGET_S = 1.5
WARM_CALLS = 3
CPU_ONLY = ("--device", "cpu")


def resident_mib(server: Server) -> float:
    pages = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / MIB


def idle_mib(binary: Path, *repository: str) -> float:
    with serve(binary, *repository, *CPU_ONLY) as server:
        return resident_mib(server)


def load(binary: Path, program: Path, inputs: Mapping[str, Array]) -> tuple[float, float]:
    """The seconds that a first call takes beyond a warm one, and the MiB resident afterwards."""
    with tempfile.TemporaryDirectory() as repository:
        Path(repository, "model.pte").symlink_to(program.resolve())
        with serve(binary, repository, "--load", "lazy", *CPU_ONLY) as server:
            seconds = []
            for _ in range(1 + WARM_CALLS):
                start = time.perf_counter()
                server.infer("model", inputs)
                seconds.append(time.perf_counter() - start)
            return seconds[0] - statistics.median(seconds[1:]), resident_mib(server)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, metavar="BINARY", help="a release build of pteron")
    parser.add_argument("program", type=Path, metavar="MODEL.pte", help="from models/export.py")
    parser.add_argument("--runs", type=int, default=5, help="processes per figure (default: 5)")
    arguments = parser.parse_args()
    binary, program, runs = arguments.binary, arguments.program, range(arguments.runs)
    for file in (binary, program):
        if not file.is_file():
            parser.error(f"{file} is not a file")
    if not runs:
        parser.error("--runs must be at least 1")

    inputs = sample_inputs(program)
    demo = [idle_mib(binary) for _ in runs]
    with tempfile.TemporaryDirectory() as repository:
        empty = [idle_mib(binary, repository) for _ in runs]
    seconds, loaded = zip(*(load(binary, program, inputs) for _ in runs), strict=True)

    file_mib = program.stat().st_size / MIB
    figures = [
        ("Idle RSS, demo", demo, IDLE_TARGET_MIB, "MiB"),
        ("Idle RSS, empty repository", empty, IDLE_TARGET_MIB, "MiB"),
        ("Load, compile and warm up", seconds, LOAD_TARGET_S, "s"),
        (f"RSS with the {file_mib:.1f} MiB model", loaded, 1.5 * file_mib + 60, "MiB"),
    ]

    print("| Figure | Median | Target | Met |\n|---|--:|--:|---|")
    missed = False
    for name, values, target, unit in figures:
        median = statistics.median(values)
        met = median < target
        missed |= not met
        print(
            f"| {name} | {median:.2f} {unit} | < {target:.1f} {unit} | {'yes' if met else 'NO'} |"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
