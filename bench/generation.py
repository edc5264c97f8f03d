#!/usr/bin/env python3
"""Time a text model in ExecuTorch, in this process, and in the server, through its generate call.

Both get the same file and thread count. They take turns, round by round, so that a change in the
machine's load falls on both.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401  (both register kernels)
import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Method, Runtime

from footprint import resident_mib
from serving import Server, serve

SHORT_PROMPT, LONG_PROMPT, ANSWER = 16, 128, 64
SPIN_DOWN_S = 0.05
MOST_RESIDENT_MIB = 250


class Rates(NamedTuple):
    """Tokens a second."""

    decode: float
    prefill: float
    together: float


TITLES = ("Decode", f"Prefill of {LONG_PROMPT} tokens", "Eight conversations, in all")
TARGETS = Rates(decode=1.5, prefill=1.3, together=2.5)


def executorch_rates(forward: Method) -> Rates:
    """It runs one conversation at a time, so eight go at the rate of one."""

    def seconds(tokens: int, position: int) -> float:
        inputs = [torch.randint(3, 256, (1, tokens)), torch.tensor([position])]
        start = time.perf_counter()
        forward.execute(inputs)
        return time.perf_counter() - start

    seconds(SHORT_PROMPT, 0)
    decode = ANSWER / sum(seconds(1, SHORT_PROMPT + step) for step in range(ANSWER))
    seconds(LONG_PROMPT, 0)
    prefill = LONG_PROMPT / statistics.mean(seconds(LONG_PROMPT, 0) for _ in range(3))
    return Rates(decode, prefill, decode)


def put_load(binary: Path, server: Server, clients: int, prompt: int, answer: int) -> Any:
    """The results of `pteron bench`, which is the client."""
    (model,) = server.client.get_model_repository_index().models
    command = [
        *(str(binary.resolve()), "bench", model.name, "--server", f"http://{server.address}"),
        *("--generate", f"--prompt-tokens={prompt}", f"--output-tokens={answer}"),
        *(f"--concurrency={clients}", "--warm-up=100ms", "--duration=700ms", "--json=-"),
    ]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    (run,) = json.loads(output)["runs"]
    if run["failed"]:
        raise RuntimeError(f"calls failed: {run['errors']}")
    return run


def server_rates(binary: Path, server: Server) -> Rates:
    def decode(clients: int) -> float:
        run = put_load(binary, server, clients, SHORT_PROMPT, ANSWER)
        return float(clients * 1e3 / run["between_tokens_ms"]["mean"])

    prefill_ms = put_load(binary, server, 1, LONG_PROMPT, 1)["first_token_ms"]["mean"]
    return Rates(decode(1), LONG_PROMPT * 1e3 / prefill_ms, decode(8))


def resident_with_one(binary: Path, server: Server) -> float:
    """The most MiB that are seen while one conversation after another runs."""
    seen = [resident_mib(server)]
    with ThreadPoolExecutor() as pool:
        load = pool.submit(put_load, binary, server, 1, LONG_PROMPT, ANSWER)
        while not wait([load], timeout=0.02).done:
            seen.append(resident_mib(server))
        load.result()
    return max(seen)


def report(rounds: list[tuple[Rates, Rates]], resident: float) -> bool:
    """Prints the table, and says whether every target was met."""
    print("| Tokens a second | ExecuTorch | Pteron | Speed-up | Target |")
    print("|---|--:|--:|--:|--:|")
    met = resident < MOST_RESIDENT_MIB
    for index, (title, target) in enumerate(zip(TITLES, TARGETS, strict=True)):
        theirs, ours = (statistics.median(both[side][index] for both in rounds) for side in (0, 1))
        ratio = statistics.median(both[1][index] / both[0][index] for both in rounds)
        print(f"| {title} | {theirs:.0f} | {ours:.0f} | {ratio:.2f} | {target} |")
        met &= ratio >= target
    print(f"\nResident with one conversation: {resident:.0f} MiB, of at most {MOST_RESIDENT_MIB}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, metavar="BINARY", help="a release build of pteron")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="from models/export_text.py")
    parser.add_argument("--threads", type=int, default=2, help="for each side (default: 2)")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each side (default: 7)")
    arguments = parser.parse_args()
    binary, file = arguments.binary, arguments.folder / "model.pte"
    for needed in (binary, file):
        if not needed.is_file():
            parser.error(f"{needed} is not a file")
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")

    portable_lib._unsafe_reset_threadpool(arguments.threads)
    program = Runtime.get().load_program(file)
    forward = program.load_method("forward")
    flags = ["--device", "cpu", "--threads", str(arguments.threads)]
    with serve(binary, file, *flags) as server:
        resident = resident_with_one(binary, server)
        rounds = []
        for _ in range(arguments.rounds):
            theirs = executorch_rates(forward)
            time.sleep(SPIN_DOWN_S)
            rounds.append((theirs, server_rates(binary, server)))
    return 0 if report(rounds, resident) else 1


if __name__ == "__main__":
    sys.exit(main())
