"""A repository in S3."""

import json
import subprocess
from http.client import HTTPConnection

import pytest
from tritonclient.utils import InferenceServerException

from cases import FIXTURES, TEXT_MODELS, recorded_calls
from loopback import eventually
from serving import serve


def program(fixture):
    return (FIXTURES / fixture / "model.pte").read_bytes()


def answers_as(server, model, fixture):
    call = recorded_calls(fixture)[0]
    call.check(server.infer(model, call.inputs))


def index(server):
    models = server.client.get_model_repository_index().models
    return {f"{model.name}/{model.version}": model.reason or model.state for model in models}


def test_every_layout_is_served_from_under_the_prefix(binary, bucket):
    for key, data in {
        "team a/loose.pte": program("add"),
        # It comes in three parts.
        "team a/folder/Export (1).pte": program("resnet-xnnpack").ljust(20 << 20, b"\0"),
        "team a/folder/model.toml": b"inputs = ['image']",
        "team a/versioned/1/model.pte": program("add"),
        "team a/versioned/2/model.pte": program("bert-xnnpack"),
        "team a/versioned/3/model.pte": b"left out",
        "team a/versioned/model.toml": b"versions = [1, 2]",
        "team a/versioned/old/model.pte": b"ignored",
        "team a/.hidden/model.pte": b"ignored",
        "team a/empty.pte": b"",
        "team ab/other.pte": b"ignored",
    }.items():
        bucket.put(key, data)

    with serve(binary, "s3://models/team a/", environment=bucket.environment) as server:
        answers_as(server, "loose", "add")
        answers_as(server, "folder", "resnet-xnnpack")
        answers_as(server, "versioned", "bert-xnnpack")
        assert server.client.get_model_metadata("folder").inputs[0].name == "image"
        assert list(index(server)) == [
            "empty/1",
            "folder/1",
            "loose/1",
            "versioned/1",
            "versioned/2",
        ]
        with pytest.raises(InferenceServerException, match="FAILED_PRECONDITION"):
            server.infer("empty", {})


def test_a_text_model_is_read_with_its_tokenizer_and_template(binary, bucket):
    for name in ["model.pte", "tokenizer.json", "tokenizer_config.json"]:
        bucket.put(f"text/chat/{name}", (TEXT_MODELS / "f32" / name).read_bytes())
    case = json.loads((TEXT_MODELS / "greedy.json").read_text())[-1]
    request = {"model": "chat", "messages": case["messages"], "temperature": 0}
    with serve(binary, "s3://models/text", environment=bucket.environment) as server:
        connection = HTTPConnection(server.http_address, timeout=60)
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        (choice,) = json.load(connection.getresponse())["choices"]
    assert choice["message"]["content"] == case["text"].rstrip("\ufffd")


def test_changes_are_followed_and_damage_leaves_the_loaded_version_serving(binary, bucket):
    bucket.put("live/m/1/model.pte", program("add"))
    with serve(
        binary, "s3://models/live", "--poll=100ms", environment=bucket.environment
    ) as server:
        bucket.put("live/m/2/model.pte", program("resnet-xnnpack"))
        eventually(lambda: index(server).get("m/2") == "READY")
        answers_as(server, "m", "resnet-xnnpack")

        bucket.put("live/m/2/model.pte", program("bert-xnnpack")[:5000])
        eventually(lambda: index(server)["m/2"] != "READY")
        answers_as(server, "m", "resnet-xnnpack")

        bucket.put("live/m/2/model.pte", program("bert-xnnpack"))
        server.client.load_model("m")
        answers_as(server, "m", "bert-xnnpack")

        bucket.client.remove_object(bucket.name, "live/m/2/model.pte")
        eventually(lambda: list(index(server)) == ["m/1"])
        server.client.unload_model("m")
        assert index(server) == {"m/1": "unloaded"}
        answers_as(server, "m", "add")


@pytest.mark.parametrize(
    ("url", "secret", "message"),
    [
        ("s3://models", "wrong-hunter2", "403 Forbidden"),
        ("s3://missing", None, "404 Not Found"),
        ("s3://key:hunter2@models/x", None, "credentials and endpoints go in variables"),
        ("ftp://models", None, "must begin with s3://, gs:// or az://"),
    ],
)
def test_a_bucket_that_cannot_be_listed_stops_the_start_with_the_reason(
    binary, bucket, url, secret, message
):
    environment = bucket.environment | ({"AWS_SECRET_ACCESS_KEY": secret} if secret else {})
    command = [binary.resolve(), "serve", url, "--grpc=127.0.0.1:0", "--http=127.0.0.1:0"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert message in result.stderr
    assert "hunter2" not in result.stderr
    assert environment["AWS_ACCESS_KEY_ID"] not in result.stderr
