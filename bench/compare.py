#!/usr/bin/env python3
"""Compare Pteron with ExecuTorch, ONNX Runtime and Triton. bench/README.md has the method."""

import argparse
import importlib
import shutil
import sys
from pathlib import Path

from comparison.plot import plot
from comparison.results import Section, Setup

PARTS = ["latency", "small_calls", "throughput"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, metavar="BINARY", help="a release build of pteron")
    parser.add_argument(
        "repository", type=Path, metavar="REPOSITORY", help="from models/export.py --onnx"
    )
    parser.add_argument(
        "parts", nargs="*", default=PARTS, metavar="PART", help=f"any of {', '.join(PARTS)}"
    )
    parser.add_argument("--triton", type=Path, metavar="VENV", help="see bench/README.md")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="in place of each part's own")
    parser.add_argument("--rounds", type=int, help="turns of each contestant")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    arguments = parser.parse_intermixed_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"no part named {unknown[0]}; choose from {', '.join(PARTS)}")
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is not a file")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if set(arguments.parts) != {"latency"} and not (
        arguments.triton and any(arguments.triton.glob("lib/*/site-packages/pytriton"))
    ):
        parser.error("--triton must name the virtual environment that Triton was installed in")
    if "small_calls" in arguments.parts and not shutil.which("h2load"):
        parser.error("small_calls needs h2load, from Debian's nghttp2-client")

    setup = Setup(
        arguments.binary.resolve(),
        arguments.repository.resolve(),
        (arguments.triton or Path()).resolve(),
        arguments.models,
        arguments.rounds,
    )
    sections: list[Section] = []
    for part in arguments.parts:
        # Only `latency` needs PyTorch.
        for section in importlib.import_module(f"comparison.{part}").run(setup):
            print(section.markdown(), flush=True)
            sections.append(section)
    if arguments.plot:
        plot(sections, arguments.plot)
    return int(not all(met for section in sections for met in section.targets.values()))


if __name__ == "__main__":
    sys.exit(main())
