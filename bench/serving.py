"""Run `pteron serve` on loopback and call it with the stock Triton client."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tritonclient.grpc import InferenceServerClient, InferInput, InferResult
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

Array = NDArray[Any]

START_TIMEOUT_S = 120
CALL_TIMEOUT_S = 120
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


@dataclass(frozen=True)
class Server:
    pid: int
    address: str
    http_address: str
    client: InferenceServerClient

    def infer(self, model: str, inputs: Mapping[str, Array], **options: Any) -> list[Array]:
        reply = self.client.infer(model, encode(inputs), client_timeout=CALL_TIMEOUT_S, **options)
        return decode(reply)

    def statistics(self, model: str) -> Any:
        (entry,) = self.client.get_inference_statistics(model).model_stats
        return entry


def encode(inputs: Mapping[str, Array]) -> list[InferInput]:
    return [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in inputs.items()
    ]


def decode(reply: InferResult) -> list[Array]:
    return [reply.as_numpy(output.name) for output in reply.get_response().outputs]


def free_addresses() -> tuple[str, str]:
    """Both sockets are held at once, so that the two ports differ."""
    loopback = ("127.0.0.1", 0)
    with socket.create_server(loopback) as first, socket.create_server(loopback) as second:
        return f"127.0.0.1:{first.getsockname()[1]}", f"127.0.0.1:{second.getsockname()[1]}"


def becomes_ready(process: subprocess.Popen[bytes], client: InferenceServerClient) -> bool:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(InferenceServerException):
            if client.is_server_ready(client_timeout=1):
                return True
        time.sleep(0.02)
    return False


@contextmanager
def running(
    command: Sequence[str | Path], address: str, environment: Mapping[str, str] | None
) -> Iterator[tuple[subprocess.Popen[bytes], InferenceServerClient]]:
    """Any server of the protocol, from the moment that it is ready."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            with InferenceServerClient(address, channel_args=CHANNEL_OPTIONS) as client:
                if not becomes_ready(process, client):
                    log.seek(0)
                    raise RuntimeError(f"the server did not become ready:\n{log.read()}")
                yield process, client
        finally:
            process.kill()


@contextmanager
def serve(
    binary: Path, *arguments: str | Path, environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """`BINARY serve ARGUMENTS`, from the moment that it is ready."""
    grpc, http = free_addresses()
    command: list[str | Path] = [binary.resolve(), "serve", *arguments]
    command += ["--grpc", grpc, "--http", http]
    with running(command, grpc, environment) as (process, client):
        yield Server(process.pid, grpc, http, client)
