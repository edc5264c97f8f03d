#!/usr/bin/env python3
"""Write the cases beside this script. Needs the packages in models/requirements.txt.

They are in the format of tests/fixtures. Expected values come from eager PyTorch, with the calls of
a case made in order on one module, and for `llama::` operators from ExecuTorch's own kernels.
"""

import argparse
import copy
import json
import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

sys.path.append(str(Path(__file__).parent.parent / "fixtures"))

from effect_modules import CASES, Case
from fixture import Call, write_case


def export(case: Case) -> bytes:
    programs = {}
    for name, inputs in case.calls:
        if name not in programs:
            module = copy.deepcopy(case.module)
            module.forward = getattr(module, name)
            programs[name] = torch.export.export(module, inputs, dynamic_shapes=case.dynamic_shapes)
    config = ExecutorchBackendConfig(
        passes=[InitializedMutableBufferPass(["initialised"])],
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=case.shared),
        emit_mutable_buffer_names=case.shared,
    )
    edge = to_edge(programs, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    if case.delegated:
        edge = edge.to_backend(XnnpackPartitioner())
    return bytes(edge.to_executorch(config).buffer)


def generate(name: str) -> None:
    torch.manual_seed(0)
    case = CASES[name]()
    folder = Path(__file__).parent / name
    folder.mkdir(exist_ok=True)
    (folder / "model.pte").write_bytes(export(case))

    calls = []
    for method, inputs in case.calls:
        result = copy.deepcopy(getattr(case.module, method)(*inputs))
        calls.append(Call(method, inputs, result if isinstance(result, tuple) else [result]))
    write_case(folder, type(case.module).__doc__ or name, calls)

    spec = json.loads((folder / "case.json").read_text())
    spec["stateful"] = bool(list(case.module.buffers()))
    (folder / "case.json").write_text(json.dumps(spec) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every case")
    names = parser.parse_args().names or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no case named {unknown[0]}; choose from {', '.join(CASES)}")

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name in names:
        generate(name)
        print("wrote", name, flush=True)


if __name__ == "__main__":
    main()
