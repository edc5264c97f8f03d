"""One call at a time, against ExecuTorch and ONNX Runtime in this process."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, median

import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from comparison import onnx_model
from comparison.results import Section, Setup, check_agreement, median_ratio, take_turns
from samples import sample_inputs
from serving import Array, Server, decode, encode, serve

MODELS = ["resnet18", "resnet50", "mobilenet_v2", "minilm", "vit"]
ROUNDS = 5
ROUND_S = 0.25
MIN_CALLS_PER_ROUND = 2
SPIN_DOWN_S = 0.05
TARGETS = {1: (1.0, 0.0), 2: (1.25, 1.0)}
"""By the number of threads, the least geometric mean of the speed-ups, and the least of each."""
PEERS = ["ExecuTorch", "ONNX Runtime"]


def core_peak() -> float:
    """In GFLOP/s."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.cpp"), f"{folder}/peak"
        flags = ["-O3", "-march=native", "-ffp-contract=fast"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        return float(subprocess.check_output([program]))


def take_over(call: Callable[[], object]) -> None:
    """Lets the last contestant's threads stop spinning, then brings the weights into cache."""
    time.sleep(SPIN_DOWN_S)
    call()


def mean_ms(call: Callable[[], object]) -> float:
    """A mean, because that is all that the server's cumulative statistic can be compared with."""
    calls, start = 0, time.perf_counter()
    while calls < MIN_CALLS_PER_ROUND or time.perf_counter() - start < ROUND_S:
        call()
        calls += 1
    return 1e3 * (time.perf_counter() - start) / calls


def measure(
    setup: Setup, server: Server, model: str, threads: int, survey: onnx_model.Survey
) -> dict[str, list[float]]:
    """Each round's milliseconds per call."""
    inputs = sample_inputs(setup.program(model))
    arrays, request = list(inputs.values()), encode(inputs)
    tensors = [torch.from_numpy(array) for array in arrays]
    program = Runtime.get().load_program(setup.program(model))
    forward = program.load_method("forward")
    session = onnx_model.open_session(setup.onnx(model), threads, survey.sizes)
    calls: dict[str, Callable[[], list[Array]]] = {
        "ExecuTorch": lambda: [tensor.numpy() for tensor in forward.execute(tensors)],
        "ONNX Runtime": lambda: onnx_model.call(session, arrays),
        "Pteron": lambda: decode(server.client.infer(model, request)),
    }
    for name, call in calls.items():
        check_agreement(f"{model} in {name}", call(), survey.outputs)

    def peer(name: str) -> Callable[[], float]:
        def play() -> float:
            take_over(calls[name])
            return mean_ms(calls[name])

        return play

    round_trips = []

    def pteron() -> float:
        take_over(calls["Pteron"])
        before = server.statistics(model).inference_stats.compute_infer
        round_trips.append(mean_ms(calls["Pteron"]))
        after = server.statistics(model).inference_stats.compute_infer
        return float(after.ns - before.ns) / int(after.count - before.count) / 1e6

    contestants = {name: peer(name) for name in PEERS} | {"Pteron": pteron}
    return take_turns(contestants, setup.rounds or ROUNDS) | {"Round trip": round_trips}


def compare(setup: Setup, threads: int, surveys: dict[str, onnx_model.Survey]) -> Section:
    peak = threads * core_peak()
    timed = [*PEERS, "Pteron", "Round trip"]
    section = Section(
        f"One call on {threads} thread{'s' * (threads > 1)}",
        ["Model", *timed, "Speed-up", "GFLOP/s", f"Of the peak, {peak:.0f}"],
    )
    portable_lib._unsafe_reset_threadpool(threads)
    flags = ["--load", "lazy", "--device", "cpu", "--threads", str(threads)]
    with serve(setup.binary, setup.repository, *flags) as server:
        for model, survey in surveys.items():
            times = measure(setup, server, model, threads, survey)
            gain = min(median_ratio(times[peer], times["Pteron"]) for peer in PEERS)
            rate = survey.flops / median(times["Pteron"]) / 1e6
            cells = [f"{median(times[name]):.1f} ms" for name in timed]
            section.rows.append([model, *cells, f"{gain:.2f}", f"{rate:.0f}", f"{rate / peak:.0%}"])
            section.gains[model] = gain

    mean, (least_mean, least) = geometric_mean(section.gains.values()), TARGETS[threads]
    section.rows.append(["Geometric mean", *[""] * len(timed), f"{mean:.2f}", "", ""])
    section.targets[f"a geometric mean of {least_mean} or more"] = mean >= least_mean
    if least:
        section.targets[f"no speed-up under {least}"] = min(section.gains.values()) >= least
    return section


def run(setup: Setup) -> Iterator[Section]:
    surveys = {
        model: onnx_model.Survey(setup.onnx(model), [*sample_inputs(setup.program(model)).values()])
        for model in setup.models or MODELS
    }
    for threads in sorted(TARGETS, reverse=True):
        yield compare(setup, threads, surveys)
