"""The stock Triton client gets right answers."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tritonclient.grpc import InferRequestedOutput

from cases import recorded_calls, recorded_models
from serving import encode, serve

DIGITS = Path(__file__).parents[2] / "models" / "digits"


@pytest.mark.parametrize("model", recorded_models())
def test_answers_match_pytorch(server, model):
    for call in recorded_calls(model):
        call.check(server.infer(model, call.inputs, parameters={"method": call.method}))


def test_the_default_method_is_forward(server):
    (call,) = (call for call in recorded_calls("methods") if call.method == "forward")
    call.check(server.infer("methods", call.inputs))


def test_inputs_are_matched_by_name_not_by_order(server):
    call = recorded_calls("bert-portable")[0]
    call.check(server.infer("bert-portable", dict(reversed(call.inputs.items()))))


def test_concurrent_calls_each_get_their_own_answer(server):
    calls = recorded_calls("bert-xnnpack") * 4
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda call: server.infer("bert-xnnpack", call.inputs), calls)
        for call, outputs in zip(calls, replies, strict=True):
            call.check(outputs)


@pytest.mark.parametrize("shape", [(0, 3), (2048, 2048)], ids=["empty", "32 MiB"])
def test_empty_and_large_tensors_pass(server, shape):
    x, y = np.random.default_rng(0).random((2, *shape), np.float32)
    (total,) = server.infer("add", {"input_0": x, "input_1": y})
    np.testing.assert_array_equal(total, x + y, strict=True)


def test_a_reply_names_its_request_model_version_and_device(server):
    inputs = encode(recorded_calls("add")[0].inputs)
    reply = server.client.infer("add", inputs, request_id="café 7").get_response()
    assert (reply.id, reply.model_name, reply.model_version) == ("café 7", "add", "1")
    assert reply.parameters["device"].string_param == "cpu"
    assert [output.name for output in reply.outputs] == ["output_0"]


def test_only_requested_outputs_come_back_in_the_methods_order(server):
    call = recorded_calls("scalars")[0]
    wanted = [InferRequestedOutput("output_2"), InferRequestedOutput("output_1")]
    outputs = server.infer("scalars", call.inputs, outputs=wanted)
    assert [output.item() for output in outputs] == [4, 1.25]


def test_the_demo_reads_its_sample_through_its_aliases(binary, tmp_path):
    (tmp_path / "digits").symlink_to(DIGITS)
    image = np.array(json.loads((DIGITS / "sample.json").read_text()), np.float32)
    with serve(binary, tmp_path, "--device", "cpu") as server:
        wanted = [InferRequestedOutput("probabilities")]
        reply = server.client.infer("digits", encode({"image": image}), outputs=wanted)
    probabilities = reply.as_numpy("probabilities")
    assert probabilities.argmax() == 7
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
