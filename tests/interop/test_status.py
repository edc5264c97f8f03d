"""Health, metadata and statistics."""

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.utils import InferenceServerException

from cases import recorded_calls


def described(tensors):
    return [(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in tensors]


def test_a_model_that_cannot_load_is_the_only_thing_not_ready(server):
    assert server.client.is_server_live()
    assert server.client.is_server_ready()
    assert server.client.is_model_ready("add")
    assert not server.client.is_model_ready("unsupported")


@pytest.mark.parametrize("service", ["", "inference.GRPCInferenceService"])
def test_grpc_health_reports_serving(channel, service):
    reply = HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=10)
    assert reply.status == HealthCheckResponse.SERVING


def test_server_metadata_names_the_server_and_its_statistics_extension(server):
    metadata = server.client.get_server_metadata()
    assert metadata.name == "pteron"
    assert metadata.version
    assert "statistics" in metadata.extensions


def test_model_metadata_gives_names_types_and_shapes(server):
    metadata = server.client.get_model_metadata("resnet-xnnpack")
    assert (metadata.name, list(metadata.versions)) == ("resnet-xnnpack", ["1"])
    assert described(metadata.inputs) == [("input_0", "FP32", [1, 3, 32, 32])]
    assert described(metadata.outputs) == [("output_0", "FP32", [1, 10])]


def test_dynamic_axes_are_minus_one(server):
    metadata = server.client.get_model_metadata("bert-portable")
    assert described(metadata.inputs) == [
        ("input_0", "INT64", [-1, -1]),
        ("input_1", "INT64", [-1, -1]),
    ]


def test_scalars_have_rank_zero_and_none_is_left_out(server):
    metadata = server.client.get_model_metadata("scalars")
    assert described(metadata.inputs) == [
        ("input_0", "FP32", [2, 3]),
        ("input_1", "INT64", []),
        ("input_2", "FP64", []),
        ("input_3", "BOOL", []),
    ]


def test_statistics_count_and_time_each_success(server):
    before = server.statistics("resnet-portable")
    for _ in range(3):
        server.infer("resnet-portable", recorded_calls("resnet-portable")[0].inputs)
    after = server.statistics("resnet-portable")

    assert (after.name, after.version) == ("resnet-portable", "1")
    assert after.inference_count - before.inference_count == 3
    assert after.execution_count - before.execution_count == 3
    old, new = before.inference_stats, after.inference_stats
    assert new.success.count - old.success.count == 3
    assert new.queue.count - old.queue.count == 3
    assert new.compute_infer.count - old.compute_infer.count == 3
    assert 0 < new.compute_infer.ns - old.compute_infer.ns <= new.success.ns - old.success.ns


def test_statistics_count_a_refused_call_as_a_failure(server):
    before = server.statistics("add").inference_stats
    with pytest.raises(InferenceServerException):
        server.infer("add", {})
    after = server.statistics("add").inference_stats
    assert (after.fail.count, after.success.count) == (before.fail.count + 1, before.success.count)
