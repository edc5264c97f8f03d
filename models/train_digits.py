#!/usr/bin/env python3
"""Train the built-in demo, a small digit classifier, and write it to models/digits.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from
the UCI Machine Learning Repository, licensed CC BY 4.0. scikit-learn ships 1,797 of its images.
"""

import argparse
import json
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

FOLDER = Path(__file__).parent / "digits"
SEED = 0
EPOCHS = 30
BATCH = 32
DARKEST = 16


class Classifier(nn.Module):
    """Raw pixel values, 0 to 16, to the probability of each digit."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(32 * 4 * 4, 10),
        )

    def logits(self, images: Tensor) -> Tensor:
        return self.layers(images / DARKEST)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images).softmax(dim=1)


def train(images: Tensor, digits: Tensor) -> Classifier:
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.logits(images[batch]), digits[batch]).backward()
            optimizer.step()
        schedule.step()

    model.eval()
    return model


def count_correct(file: Path, images: Tensor, digits: Tensor) -> int:
    """Scores the exported file rather than the module, since the file is what gets served."""
    program = Runtime.get().load_program(file)
    forward = program.load_method("forward")
    answers = [int(forward.execute([image])[0].argmax()) for image in images.split(1)]
    return int((torch.tensor(answers) == digits).sum())


def as_json(image: Tensor) -> str:
    """A [1, 1, 8, 8] array with one row a line, so that the digit can be made out."""
    rows = [", ".join(f"{pixel:2}" for pixel in row) for row in image[0, 0].int().tolist()]
    return "[[[\n" + ",\n".join(f"  [{row}]" for row in rows) + "\n]]]\n"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(SEED)
    torch.set_num_threads(1)

    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1)
    digits = torch.tensor(data.target)
    seen, held_out = train_test_split(
        range(len(digits)), test_size=0.2, stratify=data.target, random_state=SEED
    )
    model = train(images[seen], digits[seen])

    sample = images[held_out[:1]]
    exported = torch.export.export(model, (sample,))
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    labels = json.dumps([str(digit) for digit in data.target_names])
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "model.pte").write_bytes(lowered.to_executorch().buffer)
    (FOLDER / "model.toml").write_text(
        f'inputs = ["image"]\noutputs = ["probabilities"]\nlabels = {labels}\n'
    )
    (FOLDER / "sample.json").write_text(as_json(sample))

    correct = count_correct(FOLDER / "model.pte", images[held_out], digits[held_out])
    print(f"held-out accuracy: {correct} of {len(held_out)} ({correct / len(held_out):.1%})")
    print(f"sample.json is a {int(digits[held_out[0]])}")


if __name__ == "__main__":
    main()
