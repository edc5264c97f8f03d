from pathlib import Path

import pytest

from cases import TEXT_MODELS, link_models


def pytest_addoption(parser):
    parser.addoption("--binary", type=Path, required=True, help="the pteron binary to test")


@pytest.fixture(scope="session")
def binary(request):
    return request.config.getoption("--binary")


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    repository = link_models(tmp_path_factory.mktemp("models"))
    (repository / "text").symlink_to(TEXT_MODELS / "f32")
    return repository
