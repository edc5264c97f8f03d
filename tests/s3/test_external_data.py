"""An ONNX model in S3 whose weights are in a file of their own."""

import json
import tarfile
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from safetensors.numpy import load
from tritonclient.utils import InferenceServerException

from cases import Call
from serving import serve

CORPUS = Path(__file__).parents[1] / "corpus" / "cases.tar.xz"


@pytest.fixture(scope="module")
def files():
    with tarfile.open(CORPUS) as archive:
        return {
            Path(member.name).name: archive.extractfile(member).read()
            for member in archive
            if member.isfile() and member.name.startswith("onnx/external-cnn/")
        }


def answers_rightly(server, model, files):
    case, tensors = json.loads(files["case.json"]), load(files["tensors.safetensors"])
    (given,), (expected,) = (case["calls"][0][side] for side in ("inputs", "outputs"))
    inputs = {"inputs_0": tensors[given]}
    call = Call("forward", inputs, [tensors[expected]], case["rtol"], case["atol"])
    call.check(server.infer(model, inputs))


@contextmanager
def failing_lookups(bucket):
    """The bucket's environment, behind a relay that answers each HEAD with 503."""

    class Relay(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(503)

        def do_GET(self):
            address = bucket.environment["AWS_ENDPOINT"].removeprefix("http://")
            with closing(HTTPConnection(address, timeout=60)) as connection:
                connection.request("GET", self.path, headers=dict(self.headers))
                reply = connection.getresponse()
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name.lower() not in ("transfer-encoding", "connection"):
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.read())

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        Thread(target=relay.serve_forever).start()
        try:
            yield bucket.environment | {"AWS_ENDPOINT": f"http://127.0.0.1:{relay.server_port}"}
        finally:
            relay.shutdown()


def test_data_is_read_from_the_models_own_folder(binary, bucket, files):
    program, data = files["model.onnx"], files["model.onnx.data"]
    # The new name is as long as the old one, so the file stays whole.
    nested = program.replace(b"model.onnx.data", b"plain/1/weights")
    for key, content in {
        "plain/1/model.onnx": program,
        "plain/1/model.onnx.data": data,
        "plain/1/weights": data,
        "nested/model.onnx": nested,
        "nested/plain/1/weights": data,
        "loose.onnx": nested,
        "lacking/model.onnx": program,
    }.items():
        bucket.put(f"external/{key}", content)

    with serve(binary, "s3://models/external", environment=bucket.environment) as server:
        answers_rightly(server, "plain", files)
        answers_rightly(server, "nested", files)
        for model, reason in [("loose", "is not beside it"), ("lacking", "no such object")]:
            with pytest.raises(InferenceServerException, match=f"FAILED_PRECONDITION.*{reason}"):
                answers_rightly(server, model, files)


def test_a_bucket_that_is_down_is_not_a_damaged_model(binary, bucket, files):
    for name in ("model.onnx", "model.onnx.data"):
        bucket.put(f"down/m/{name}", files[name])
    with (
        failing_lookups(bucket) as environment,
        serve(binary, "s3://models/down", "--load=lazy", environment=environment) as server,
        pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*model\.onnx\.data"),
    ):
        answers_rightly(server, "m", files)
