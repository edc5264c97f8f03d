#!/usr/bin/env python3
"""Write a few tiny programs with the installed ExecuTorch release: `releases.py OUT [SEED]`.

Apps keep shipping files exported years ago. Expected outputs come from eager PyTorch.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from safetensors.torch import save_file
from torch import nn


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        weights = torch.softmax(self.q(x) @ self.k(x).transpose(1, 2) / 4, -1)
        return self.norm(x + nn.functional.gelu(self.out(weights @ self.v(x))))


def cnn(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, width, 3, 2, 1), nn.ReLU6(), nn.Conv2d(width, width, 3, 1, 1, groups=width),
        nn.Hardswish(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 5),
    )  # fmt: skip


def main(out: Path, seed: int) -> None:
    torch.manual_seed(seed)
    width, release = 8 + 4 * (seed % 4), version("executorch").split("+")[0]
    models = {
        "cnn": (cnn(width), [torch.randn(1, 3, 18, 22) for _ in range(2)], None),
        "attention": (
            Attention(width),
            [torch.randint(50, (1, n)) for n in (7, 3, 12)],
            ({1: torch.export.Dim("n", max=16)},),
        ),
    }
    for name, (module, inputs, dynamic) in models.items():
        for form in ("portable", "xnnpack"):
            exported = torch.export.export(module.eval(), (inputs[0],), dynamic_shapes=dynamic)
            edge = to_edge_transform_and_lower(
                exported, partitioner=[XnnpackPartitioner()] if form == "xnnpack" else None
            )
            folder = out / "releases" / f"{release}-{name}-{form}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "model.pte").write_bytes(edge.to_executorch().buffer)
            tensors, calls = {}, []
            for k, x in enumerate(inputs):
                tensors |= {f"c{k}.in0": x, f"c{k}.out0": module(x).detach()}
                calls.append(
                    {"method": "forward", "inputs": [f"c{k}.in0"], "outputs": [f"c{k}.out0"]}
                )
            save_file(tensors, folder / "tensors.safetensors")
            case = {
                "source": f"exported by ExecuTorch {release}",
                "rtol": 1e-4,
                "atol": 2e-5,
                "stateful": False,
                "calls": calls,
            }
            (folder / "case.json").write_text(json.dumps(case, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1)
