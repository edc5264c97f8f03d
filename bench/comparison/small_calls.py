"""The cost of a request itself: a model that adds one, under h2load, beside Triton."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tritonclient.grpc import service_pb2

from comparison import triton
from comparison.results import Section, Setup, check_agreement, median_ratio, take_turns
from samples import sample_inputs
from serving import Array, Server, decode, encode, serve

MODEL = "add_one"
ROUNDS = 5
ROUND_S = 1.5
WARM_UP_CALLS = 2000
MANY = 32
GRPC_PREFIX = 5


class Round(NamedTuple):
    rate: float
    median_us: float


def contestant(server: Server, model: str, x: Array, in_flight: int) -> Callable[[], Round]:
    reply = server.client.infer(model, encode({"input_0": x}))
    check_agreement(model, decode(reply), [x + 1])
    reply_size = GRPC_PREFIX + reply.get_response().ByteSize()
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[x.tobytes()])
    request.inputs.add(name="input_0", datatype="FP32", shape=x.shape)

    def h2load(calls: int) -> Round:
        with tempfile.TemporaryDirectory() as folder:
            body, log = Path(folder, "body"), Path(folder, "log")
            body.write_bytes(request.ByteSize().to_bytes(GRPC_PREFIX) + request.SerializeToString())
            command = [
                "h2load",
                f"http://{server.address}/inference.GRPCInferenceService/ModelInfer",
                *("-H", "content-type: application/grpc", "-H", "te: trailers"),
                *(f"--data={body}", f"--log-file={log}", f"-n{calls}", f"-m{in_flight}"),
            ]
            report = subprocess.check_output(command, text=True)
            times = [int(line.split()[2]) for line in log.read_text().splitlines()]
        # h2load counts a gRPC error as a success, but an error has no message.
        if f"({calls * reply_size}) data" not in report:
            raise RuntimeError(f"not every call of {model} got {reply_size} bytes:\n{report}")
        return Round(float(re.findall(r"([\d.]+) req/s", report)[0]), median(times))

    calls = max(WARM_UP_CALLS, int(h2load(WARM_UP_CALLS).rate * ROUND_S))
    return lambda: h2load(calls)


def run(setup: Setup) -> Iterator[Section]:
    inputs = sample_inputs(setup.program(MODEL))
    (x,) = inputs.values()
    models = {"plain": triton.Model(inputs, x), "batching": triton.Model(inputs, x, max_batch=MANY)}
    with (
        serve(setup.binary, setup.repository, "--load", "lazy", "--device", "cpu") as pteron,
        triton.serve(setup.triton, models) as rival,
    ):
        field = {
            "Pteron": (pteron, MODEL),
            "Triton": (rival, "plain"),
            "Triton, dynamic batching": (rival, "batching"),
        }
        many, one = (
            take_turns(
                {name: contestant(*served, x, in_flight) for name, served in field.items()},
                setup.rounds or ROUNDS,
            )
            for in_flight in (MANY, 1)
        )

    rates = {name: [each.rate for each in rounds] for name, rounds in many.items()}
    times = {name: [each.median_us for each in rounds] for name, rounds in one.items()}
    more = {name: median_ratio(rates["Pteron"], rates[name]) for name in field}
    sooner = {name: median_ratio(times[name], times["Pteron"]) for name in field}
    section = Section(
        "A trivial model",
        ["Server", f"Calls/s, {MANY} in flight", "Pteron's gain", "Median, 1 in flight", "Gain"],
    )
    for name in field:
        gains = ["", ""] if name == "Pteron" else [f"{more[name]:.1f}", f"{sooner[name]:.1f}"]
        rate, time = f"{median(rates[name]):,.0f}", f"{median(times[name]):.0f} µs"
        section.rows.append([name, rate, gains[0], time, gains[1]])

    gain, lead = (min(by[name] for name in field if name != "Pteron") for by in (more, sooner))
    section.gains = {f"{MANY} in flight, calls/s": gain, "1 in flight, median": lead}
    section.targets = {
        "8 times Triton's calls": more["Triton"] >= 8,
        "a median under half of Triton's": sooner["Triton"] > 2,
    }
    yield section
