#!/usr/bin/env python3
"""Export architectures of many kinds as a user would, and hold a server to eager PyTorch on them.

A model that is already in the folder is not exported again.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import Tensor, nn
from tritonclient.utils import InferenceServerException

from serving import Array, Server, serve

TOLERANCE = 1e-3
"""Of an output's largest magnitude."""
TIMED_CALLS = 5

Inputs = tuple[Tensor, ...]


class Model(nn.Module):
    """A network, a function that runs it and gives tensors, and calls. The first call is traced."""

    def __init__(
        self,
        network: nn.Module,
        run: Callable[..., Inputs],
        calls: list[Inputs],
        dynamic_axes: dict[int, Any] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.run, self.calls, self.dynamic_axes = network, run, calls, dynamic_axes

    def forward(self, x: Tensor) -> Inputs:
        return self.run(self.network, x)


def noise(*shape: int) -> list[Inputs]:
    return [(torch.randn(shape),) for _ in range(2)]


def fitted(model: Model) -> Model:
    """Fits batch-norm statistics to noise, so that random weights don't make activations vanish."""
    model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = None
    model(torch.randn(8, *model.calls[0][0].shape[1:]))
    return model


def ssdlite() -> Model:
    """Up to the boxes' offsets and scores, as detectors are exported."""
    network = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)

    def run(network: nn.Module, image: Tensor) -> Inputs:
        return tuple(network.head(list(network.backbone(image).values())).values())

    return fitted(Model(network, run, noise(1, 3, 320, 320)))


def deeplabv3() -> Model:
    network = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
    return fitted(Model(network, lambda net, x: (net(x)["out"],), noise(1, 3, 256, 256)))


class UNet(nn.Module):
    """One level, around the deeper ones."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = self.block(inputs, width)
        self.deeper = None
        if depth:
            inner = UNet(width, 2 * width, depth - 1)
            widen = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.deeper = nn.Sequential(nn.MaxPool2d(2), inner, widen)
            self.up = self.block(2 * width, width)

    @staticmethod
    def block(inputs: int, width: int) -> nn.Module:
        layers = []
        for channels in (inputs, width):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.deeper(x)], 1)) if self.deeper else x


def unet() -> Model:
    network = nn.Sequential(UNet(3, 16, 4), nn.Conv2d(16, 2, 1))
    return fitted(Model(network, lambda net, x: (net(x),), noise(1, 3, 256, 256)))


def hifigan() -> Model:
    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=128)
    network = transformers.SpeechT5HifiGan(config)
    for layer in network.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return Model(network, lambda net, x: (net(x),), noise(1, 64, config.model_in_dim))


def whisper() -> Model:
    network = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Model(network, lambda net, x: (net(x).last_hidden_state,), noise(1, 80, 3000))


def recurrent(layer: type[nn.Module]) -> Model:
    network = layer(64, 128, num_layers=2, bidirectional=True, batch_first=True)
    return Model(network, lambda net, x: (net(x)[0],), noise(2, 12, 64))


def convnext() -> Model:
    network = timm.create_model("convnextv2_atto")
    for name, parameter in network.named_parameters():
        if ".grn." in name:
            parameter.normal_(std=0.5)
    return Model(network, lambda net, x: (net(x),), noise(1, 3, 224, 224))


def swin() -> Model:
    """Swin-T's stages, with two blocks in each."""
    network = torchvision.models.SwinTransformer([4, 4], 96, [2] * 4, [3, 6, 12, 24], [7, 7])
    return Model(network, lambda net, x: (net(x),), noise(1, 3, 224, 224))


def distilgpt2() -> Model:
    network = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    calls: list[Inputs] = [(torch.randint(50257, (1, length)),) for length in (16, 5, 64)]
    axes = {1: torch.export.Dim("length", max=128)}
    return Model(network, lambda net, x: (net(x, use_cache=False).logits,), calls, axes)


@dataclass(frozen=True)
class Architecture:
    kind: str
    weights: str
    build: Callable[[], Model]


ARCHITECTURES = {
    "unet": Architecture("segmenter", "random", unet),
    "hifigan": Architecture("vocoder", "random", hifigan),
    "deeplabv3": Architecture("segmenter", "random", deeplabv3),
    "whisper": Architecture("speech encoder", "pretrained", whisper),
    "ssdlite": Architecture("detector", "random", ssdlite),
    "convnext": Architecture("classifier", "random", convnext),
    "distilgpt2": Architecture("text decoder", "pretrained", distilgpt2),
    "swin": Architecture("classifier", "random", swin),
    "lstm": Architecture("recurrent", "random", lambda: recurrent(nn.LSTM)),
    "gru": Architecture("recurrent", "random", lambda: recurrent(nn.GRU)),
}


def export(model: Model, folder: Path) -> None:
    """Writes the program, and for each call its input and eager PyTorch's outputs."""
    shapes = model.dynamic_axes and (model.dynamic_axes,)
    exported = torch.export.export(model.eval(), model.calls[0], dynamic_shapes=shapes)
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])

    folder.mkdir(parents=True, exist_ok=True)
    for number, inputs in enumerate(model.calls):
        np.savez(folder / f"call{number}.npz", *(x.numpy() for x in (*inputs, *model(*inputs))))
    (folder / "model.pte").write_bytes(lowered.to_executorch().buffer)


def relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def measure(server: Server, folder: Path) -> tuple[float, float]:
    """The largest error over all calls, and the seconds that the first call takes when warm."""
    calls = [list(np.load(file).values()) for file in sorted(folder.glob("call*.npz"))]
    errors = [
        relative_error(*pair)
        for x, *expected in calls
        for pair in zip(server.infer(folder.name, {"input_0": x}), expected, strict=True)
    ]

    seconds = []
    for _ in range(TIMED_CALLS):
        start = time.perf_counter()
        server.infer(folder.name, {"input_0": calls[0][0]})
        seconds.append(time.perf_counter() - start)
    return float(np.max(errors)), statistics.median(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, metavar="BINARY", help="a build of pteron")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the exports are kept")
    known = ", ".join(ARCHITECTURES)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {known} (default: all)")
    arguments = parser.parse_args()
    names = arguments.names or list(ARCHITECTURES)
    if unknown := [name for name in names if name not in ARCHITECTURES]:
        parser.error(f"no model named {unknown[0]}; choose from {known}")
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is not a file")

    torch.set_grad_enabled(False)
    for name in names:
        if not (arguments.folder / name / "model.pte").exists():
            torch.manual_seed(0)
            export(ARCHITECTURES[name].build(), arguments.folder / name)

    print("| Model | Kind | Weights | Error | Round trip | Equal |\n|---|---|---|--:|--:|---|")
    differs = False
    with serve(arguments.binary, arguments.folder, "--load", "lazy") as server:
        for name in names:
            try:
                error, seconds = measure(server, arguments.folder / name)
            except InferenceServerException as refusal:
                print(refusal, file=sys.stderr)
                error = seconds = float("nan")
            equal = error <= TOLERANCE
            differs |= not equal
            row = f"{name} | {ARCHITECTURES[name].kind} | {ARCHITECTURES[name].weights}"
            print(f"| {row} | {error:.1e} | {seconds * 1e3:.1f} ms | {'yes' if equal else 'NO'} |")
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
