#!/usr/bin/env python3
"""Run an unpacked bundle on a GPU host. Every stage runs and reports, whatever the others did."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
PTERON, BACKEND_TESTS, CORPUS_TESTS, LIBRARY_TESTS = (
    str(BUNDLE / "bin" / name) for name in ("pteron", "backend", "cli", "libraries")
)
LINES_SHOWN = 40


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: int
    """Its limit. Together they stay under twelve minutes."""
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)


def stages(benchmark_options: list[str]) -> list[Stage]:
    doctor = [PTERON, "doctor", "--device", "cuda:0"]
    corpus = [CORPUS_TESTS, "corpus::", "--skip", "kv_cache"]
    subset = {"CORPUS_LIST": str(BUNDLE / "subset.txt")}
    # The libraries' own kernels are slow under the sanitizer, and are not ours to check.
    own_kernels = "cuda:0,cudnn=off,cublas=off"

    def sanitize(tool: str, command: list[str]) -> list[str]:
        options = ["--tool", tool, "--error-exitcode", "1", "--target-processes", "all"]
        return ["compute-sanitizer", *options, *command]

    benchmark = [sys.executable, str(BUNDLE / "benchmark.py"), PTERON, str(BUNDLE / "programs")]
    return [
        Stage("doctor", 40, doctor),
        Stage("libraries", 30, [LIBRARY_TESTS, "--ignored", "--skip", "planning::"]),
        Stage("backend", 60, [BACKEND_TESTS]),
        Stage("corpus", 150, corpus),
        Stage(
            "memcheck", 60, sanitize("memcheck", corpus), subset | {"CORPUS_DEVICE": own_kernels}
        ),
        Stage(
            "edges",
            40,
            sanitize("memcheck", [BACKEND_TESTS, "halves::", "widths::"]),
            {"TEST_DEVICE": own_kernels},
        ),
        Stage("racecheck", 40, sanitize("racecheck", [*doctor[:-1], own_kernels])),
        Stage("benchmark", 270, benchmark + benchmark_options),
    ]


def library_path() -> str:
    """With NVIDIA's libraries from PyTorch's wheels, after any that the caller has chosen."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    folders = [str(folder) for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    return os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))


def run(stage: Stage, limit: int | None, variables: dict[str, str], out: Path) -> tuple[str, str]:
    """Its verdict, and the end of its output. Nothing that it started outlives it."""
    log = out / f"{stage.name}.log"
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=out,
                env=os.environ | variables | stage.variables,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        except OSError as error:
            return "NOT RUN", str(error)
        try:
            verdict = "FAILED" if process.wait(limit) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return verdict, "\n".join(log.read_text(errors="replace").splitlines()[-LINES_SHOWN:])


def main() -> int:
    known = [stage.name for stage in stages([])]
    epilog = "Other options go to benchmark.py: --precision, --device and --rehearse."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder for the logs")
    parser.add_argument("--only", nargs="+", choices=known, default=known, help="stages to run")
    arguments, benchmark_options = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    verdicts = {}
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["tar", "-xf", BUNDLE / "cases.tar.xz", "-C", scratch], check=True)
        variables = {
            "LD_LIBRARY_PATH": library_path(),
            "PTERON_CACHE_DIR": f"{scratch}/kernels",
            "CORPUS_BINARY": PTERON,
            "CORPUS_FOLDER": scratch,
            "CORPUS_DEVICE": "cuda:0",
            "TEST_DEVICE": "cuda:0",
            "TEST_TEXT_MODELS": str(BUNDLE / "text_models"),
        }
        for stage in stages(benchmark_options):
            if stage.name in arguments.only:
                print(f"== {stage.name}", flush=True)
                start = time.monotonic()
                limit = None if "--rehearse" in benchmark_options else stage.seconds
                verdict, output = run(stage, limit, variables, arguments.out)
                verdicts[stage.name] = verdict, time.monotonic() - start
                print(output, flush=True)

    print(f"== summary, of {(BUNDLE / 'REVISION').read_text().strip()}")
    for name, (verdict, seconds) in verdicts.items():
        print(f"{name}: {verdict} ({seconds:.0f} s)")
    return int(any(verdict != "ok" for verdict, _ in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
