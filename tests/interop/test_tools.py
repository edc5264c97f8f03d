"""perf_analyzer and grpcurl, as their makers ship them."""

import base64
import csv
import json
import subprocess

import numpy as np
import pytest

from serving import CALL_TIMEOUT_S

CALLS = 60


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=CALL_TIMEOUT_S)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def perf_analyzer(request):
    prefix = request.config.getoption("--sysroot")
    glibc = prefix / "x86_64-conda-linux-gnu" / "sysroot" / "lib64"
    loader = [glibc / "ld-linux-x86-64.so.2", "--library-path", f"{glibc}:{prefix / 'lib'}"]
    return [*loader, request.config.getoption("--perf-analyzer")]


@pytest.mark.parametrize(
    ("model", "protocol", "options"),
    [
        ("resnet-xnnpack", "http", ""),
        ("resnet-xnnpack", "http", "--input-tensor-format json --output-tensor-format json"),
        ("resnet-xnnpack", "grpc", ""),
        ("resnet-xnnpack", "grpc", "--streaming"),
        ("add", "http", "--async --shape input_0:4,8 --shape input_1:1,8"),
        # Without --sync, a sequence's last two calls can race on two connections.
        ("cache", "http", "--input-data zero --sequence-length 4 --sync"),
        ("cache", "grpc", "--input-data zero --sequence-length 4 --streaming"),
    ],
)
def test_perf_analyzer_measures_a_model(server, perf_analyzer, tmp_path, model, protocol, options):
    before = server.statistics(model)
    address = server.address if protocol == "grpc" else server.http_address
    report = tmp_path / "report.csv"
    arguments = f"-m {model} -i {protocol} -u {address} --concurrency-range 4 {options}"
    output = run(*perf_analyzer, *arguments.split(), "--request-count", str(CALLS), "-f", report)

    (row,) = csv.DictReader(report.read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    assert float(row["Server Compute Infer"]) > 0
    assert ("Sequence count" in output) == (model == "cache")
    after = server.statistics(model)
    assert after.inference_count - before.inference_count >= CALLS
    assert after.inference_stats.fail.count == before.inference_stats.fail.count


@pytest.fixture
def grpcurl(server, request):
    def grpcurl(*arguments, message=None):
        data = ["-d", json.dumps(message)] if message else []
        program = request.config.getoption("--grpcurl")
        return run(program, "-plaintext", *data, server.address, *arguments)

    return grpcurl


def test_grpcurl_describes_every_service_with_no_proto_file(grpcurl):
    services = grpcurl("list").split()
    assert {"inference.GRPCInferenceService", "pteron.v1.ModelService"} <= set(services)
    for service in services:
        assert "  rpc " in grpcurl("describe", service)


def test_grpcurl_gets_an_answer(grpcurl):
    inputs = [
        {"name": name, "datatype": "FP32", "shape": [1, 2], "contents": {"fp32_contents": values}}
        for name, values in [("input_0", [1, 2]), ("input_1", [0.5, "Infinity"])]
    ]
    message = {"model_name": "add", "inputs": inputs}
    reply = json.loads(grpcurl("inference.GRPCInferenceService/ModelInfer", message=message))
    (data,) = reply["rawOutputContents"]
    assert np.frombuffer(base64.b64decode(data), np.float32).tolist() == [1.5, np.inf]


def test_grpcurl_calls_the_native_api(grpcurl):
    message = {"model": {"name": "methods"}}
    reply = json.loads(grpcurl("pteron.v1.ModelService/DescribeModel", message=message))
    assert {"forward", "decode"} <= {method["name"] for method in reply["methods"]}
