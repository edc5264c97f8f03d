"""Run the real Triton on loopback, with models for its Python backend."""

import json
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritonclient.utils import np_to_triton_dtype

from serving import Array, Server, free_addresses, running

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Model:
    inputs: Mapping[str, Array]
    output: Array
    instances: int = 1
    max_batch: int = 0
    """Zero turns dynamic batching off."""
    settings: dict[str, Any] = field(default_factory=dict)
    """For triton_model.py."""

    def config(self) -> str:
        def port(name: str, array: Array) -> str:
            dims = list(array.shape[bool(self.max_batch) :])
            kind = np_to_triton_dtype(array.dtype)
            return f'{{ name: "{name}" data_type: TYPE_{kind} dims: {dims} }}'

        settings = json.dumps(json.dumps(self.settings))
        return f"""
            backend: "python"
            max_batch_size: {self.max_batch}
            input [{", ".join(port(*item) for item in self.inputs.items())}]
            output [{port("output_0", self.output)}]
            instance_group [{{ kind: KIND_CPU count: {self.instances} }}]
            parameters {{ key: "settings" value {{ string_value: {settings} }} }}
            {"dynamic_batching {}" if self.max_batch else ""}
        """


@contextmanager
def serve(venv: Path, models: Mapping[str, Model]) -> Iterator[Server]:
    version = sysconfig.get_python_version()
    packages = venv / "lib" / f"python{version}" / "site-packages"
    home = packages / "pytriton" / "tritonserver"
    stub = home / "python_backend_stubs" / version / "triton_python_backend_stub"
    # The stub embeds Python, and takes its packages from the first python3 on the path.
    environment = os.environ | {
        "PATH": f"{venv}/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages}/nvidia_pytriton.libs",
    }
    with tempfile.TemporaryDirectory() as repository, tempfile.TemporaryDirectory() as backends:
        Path(backends, "python").mkdir()
        for file in [stub, *(home / "backends" / "python").iterdir()]:
            Path(backends, "python", file.name).symlink_to(file)
        for name, model in models.items():
            folder = Path(repository, name)
            (folder / "1").mkdir(parents=True)
            shutil.copy(HERE / "triton_model.py", folder / "1" / "model.py")
            (folder / "1" / HERE.name).symlink_to(HERE)
            (folder / "config.pbtxt").write_text(model.config())

        address, _ = free_addresses()
        host, port = address.split(":")
        flags = {
            "model-repository": repository,
            "backend-directory": backends,
            "grpc-address": host,
            "grpc-port": port,
            "allow-http": "false",
            "allow-metrics": "false",
        }
        command = [str(home / "bin" / "tritonserver"), "--disable-auto-complete-config"]
        command += [f"--{flag}={value}" for flag, value in flags.items()]
        with running(command, address, environment) as (process, client):
            try:
                yield Server(process.pid, address, "", client)
            finally:
                # Only then does it stop its Python processes and free its shared memory.
                process.terminate()
                process.wait(60)
