from pathlib import Path

import grpc
import pytest

from cases import FIXTURES
from serving import CHANNEL_OPTIONS, serve


def pytest_addoption(parser):
    parser.addoption("--binary", type=Path, required=True, help="the pteron binary to test")


@pytest.fixture(scope="session")
def binary(request):
    return request.config.getoption("--binary")


@pytest.fixture(scope="session")
def server(binary):
    with serve(binary, FIXTURES, "--device", "cpu") as server:
        yield server


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
        yield channel
