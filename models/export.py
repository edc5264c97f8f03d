#!/usr/bin/env python3
"""Export well-known models to ExecuTorch, as a repository for `pteron serve`."""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import timm.data
import torch
import torchvision
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import Tensor, nn
from torchvision.transforms import functional

SAMPLE_TEXT = (
    "The same file that runs on a phone can be served from a data centre, so an app may answer "
    "on the device when it is offline and ask a server when the battery is low."
)


@dataclass
class Model:
    module: nn.Module
    sample: dict[str, Tensor]
    """Each input's name and a value for it, in the order that the module takes them."""
    output: str
    labels: Sequence[str] = ()
    dynamic_shapes: Any = None
    example: tuple[Tensor, ...] | None = None
    """What to trace with instead of the sample: tracing freezes any axis of size 1."""


def cat_photo(mean: Sequence[float], std: Sequence[float]) -> dict[str, Tensor]:
    """Chelsea the cat, photographed by Stefan van der Walt (CC0)."""
    photo = functional.resize(functional.to_tensor(skimage.data.chelsea()), 256)
    image = functional.normalize(functional.center_crop(photo, 224), mean, std)
    return {"image": image.unsqueeze(0).contiguous()}


def imagenet_labels() -> list[str]:
    return [synonyms.split(",")[0] for synonyms in timm.data.ImageNetInfo().label_descriptions()]


def resnet(checkpoint: str) -> Model:
    module = timm.create_model(checkpoint, pretrained=True)
    sample = cat_photo(module.pretrained_cfg["mean"], module.pretrained_cfg["std"])
    return Model(module, sample, "logits", imagenet_labels())


def mobilenet_v2() -> Model:
    """Random weights, with batch-norm statistics fitted so that activations don't vanish."""
    sample = cat_photo(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    module = torchvision.models.mobilenet_v2()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    module.train()(torch.cat([sample["image"], torch.randn(7, 3, 224, 224)]))
    return Model(module, sample, "logits")


class ImageClassifier(nn.Module):
    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(checkpoint)

    def forward(self, image: Tensor) -> Tensor:
        return self.model(pixel_values=image).logits


def vit() -> Model:
    module = ImageClassifier("google/vit-base-patch16-224")
    return Model(module, cat_photo([0.5] * 3, [0.5] * 3), "logits", imagenet_labels())


class TextEncoder(nn.Module):
    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(checkpoint)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def minilm() -> Model:
    checkpoint = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokens = tokenizer(SAMPLE_TEXT, padding="max_length", max_length=128, return_tensors="pt")
    sample = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    axes = {0: torch.export.Dim("batch", max=32), 1: torch.export.Dim("length", max=256)}
    return Model(
        TextEncoder(checkpoint),
        sample,
        "last_hidden_state",
        dynamic_shapes=(axes, axes),
        example=tuple(tensor.repeat(2, 1) for tensor in sample.values()),
    )


def mlp() -> Model:
    """Random weights: 64 MiB of them for one row of input, so memory sets its speed."""
    layers = [layer for _ in range(4) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return Model(nn.Sequential(*layers[:-1]), {"features": torch.randn(1, 2048)}, "scores")


class AddOne(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + 1


def add_one() -> Model:
    """So little work that a call to it times the server alone."""
    return Model(AddOne(), {"x": torch.randn(1, 16)}, "y")


MODELS: dict[str, Callable[[], Model]] = {
    "resnet18": partial(resnet, "resnet18.a1_in1k"),
    "minilm": minilm,
    "resnet50": partial(resnet, "resnet50.a1_in1k"),
    "mobilenet_v2": mobilenet_v2,
    "vit": vit,
    "mlp": mlp,
    "add_one": add_one,
}
DEFAULT = ["resnet18", "minilm"]


def write(model: Model, folder: Path, *, portable: bool) -> None:
    example = model.example or tuple(model.sample.values())
    exported = torch.export.export(
        model.module.eval(), example, dynamic_shapes=model.dynamic_shapes
    )
    partitioners = None if portable else [XnnpackPartitioner()]
    program = to_edge_transform_and_lower(exported, partitioner=partitioners).to_executorch()

    # A JSON array of strings is also a TOML array.
    settings = {"inputs": list(model.sample), "outputs": [model.output], "labels": model.labels}
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value]

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.toml").write_text("".join(lines))
    for name, tensor in model.sample.items():
        np.save(folder / f"{name}.npy", tensor.numpy())
    (folder / "model.pte").write_bytes(program.buffer)


def write_onnx(model: Model, folder: Path) -> None:
    """With a dynamic batch, since other servers can't batch without one."""
    example = model.example or tuple(torch.cat([x, x]) for x in model.sample.values())
    axes = model.dynamic_shapes or [{0: torch.export.Dim("batch", max=32)}] * len(example)
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model.module.eval(),
        example,
        folder / "model.onnx",
        input_names=list(model.sample),
        output_names=[model.output],
        dynamic_shapes=axes,
        external_data=False,
        verbose=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="the repository to write into")
    parser.add_argument(
        "names",
        nargs="*",
        default=DEFAULT,
        metavar="NAME",
        help=f"any of {', '.join(MODELS)} (default: {' and '.join(DEFAULT)})",
    )
    parser.add_argument("--portable", action="store_true", help="don't delegate to XNNPACK")
    parser.add_argument("--onnx", action="store_true", help="also write NAME-onnx/model.onnx")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"no model named {unknown[0]}; choose from {', '.join(MODELS)}")

    torch.set_grad_enabled(False)
    for name in arguments.names:
        torch.manual_seed(0)
        model = MODELS[name]()
        write(model, arguments.out / name, portable=arguments.portable)
        if arguments.onnx:
            write_onnx(model, arguments.out / f"{name}-onnx")
        print("wrote", arguments.out / name, flush=True)


if __name__ == "__main__":
    main()
