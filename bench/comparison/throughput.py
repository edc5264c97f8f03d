"""Real models under 16 clients, beside Triton's Python backend running ONNX Runtime."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from comparison import onnx_model, triton
from comparison.results import Section, Setup, check_agreement, median_ratio, take_turns
from samples import sample_inputs
from serving import Array, Server, serve

MODELS = ["minilm", "resnet50"]
CLIENTS = 16
THREADS = 2
ROUNDS = 3
TIMES = ["--warm-up", "1500ms", "--duration", "4s", "--timeout", "60s"]
TARGET = 1.25


class Round(NamedTuple):
    rate: float
    p99_ms: float


def contestant(
    binary: Path, server: Server, model: str, inputs: Mapping[str, Array], expected: list[Array]
) -> Callable[[], Round]:
    # The load generator decodes no reply, so answers are checked under the same load beforehand.
    with ThreadPoolExecutor(CLIENTS) as clients:
        for answer in clients.map(lambda _: server.infer(model, inputs), range(CLIENTS)):
            check_agreement(model, answer, expected)
    names = [port.name for port in server.client.get_model_metadata(model).inputs]

    def play() -> Round:
        command = [str(binary), "bench", model, "--server", f"http://{server.address}", *TIMES]
        command += ["--concurrency", str(CLIENTS), "--json", "-"]
        with tempfile.TemporaryDirectory() as folder:
            for name, array in zip(names, inputs.values(), strict=True):
                np.save(f"{folder}/{name}.npy", array)
                command += ["--input", f"{name}={folder}/{name}.npy"]
            done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode or (result := json.loads(done.stdout)["runs"][0])["failed"]:
            raise RuntimeError(f"calls to {model} failed:\n{done.stdout}{done.stderr}")
        # Little's law. A count of answers would be off by up to a batch at each end of the round.
        return Round(1e3 * CLIENTS / result["latency_ms"]["mean"], result["latency_ms"]["p99"])

    return play


def triton_setups(
    file: Path, inputs: Mapping[str, Array], survey: onnx_model.Survey
) -> dict[str, triton.Model]:
    setups = {}
    for instances in (1, THREADS):
        for max_batch in (0, CLIENTS // instances):
            threads = THREADS // instances
            sizes = {k: v for k, v in survey.sizes.items() if not (max_batch and k == "batch")}
            settings = {"file": str(file), "threads": threads, "sizes": sizes}
            name = f"{instances}x{threads}{'-batching' if max_batch else ''}"
            setups[name] = triton.Model(inputs, survey.outputs[0], instances, max_batch, settings)
    return setups


def measure(setup: Setup, model: str) -> dict[str, list[Round]]:
    inputs = sample_inputs(setup.program(model))
    survey = onnx_model.Survey(setup.onnx(model), list(inputs.values()))
    setups = triton_setups(setup.onnx(model), inputs, survey)
    flags = ["--load", "lazy", "--device", "cpu", "--threads", str(THREADS)]
    with (
        serve(setup.binary, setup.repository, *flags) as pteron,
        triton.serve(setup.triton, setups) as rival,
    ):
        field = {"Pteron": (pteron, model)} | {f"Triton {name}": (rival, name) for name in setups}
        contestants = {
            name: contestant(setup.binary, *served, inputs, survey.outputs)
            for name, served in field.items()
        }
        return take_turns(contestants, setup.rounds or ROUNDS)


def run(setup: Setup) -> Iterator[Section]:
    section = Section(f"{CLIENTS} clients", ["Model and server", "Calls/s", "p99", "Pteron's gain"])
    for model in setup.models or MODELS:
        played = measure(setup, model)
        rates = {name: [each.rate for each in rounds] for name, rounds in played.items()}
        tails = {name: [each.p99_ms for each in rounds] for name, rounds in played.items()}
        gains = {name: median_ratio(rates["Pteron"], rates[name]) for name in played}
        del gains["Pteron"]
        for name in played:
            figures = [f"{median(rates[name]):.1f}", f"{median(tails[name]):,.0f} ms"]
            gain = f"{gains[name]:.2f}" if name in gains else ""
            section.rows.append([f"{model}, {name}", *figures, gain])

        best = min(gains, key=gains.__getitem__)
        section.gains[model] = gains[best]
        section.targets[f"{model}, {TARGET} times the calls of {best} at no worse p99"] = (
            gains[best] >= TARGET and median_ratio(tails["Pteron"], tails[best]) <= 1
        )
    yield section
