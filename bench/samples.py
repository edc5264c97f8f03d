"""The sample inputs that models/export.py leaves beside a program."""

import tomllib
from pathlib import Path

import numpy as np

from serving import Array


def sample_inputs(program: Path) -> dict[str, Array]:
    """Keyed by position, so that they fit the program with or without its model.toml."""
    try:
        names = tomllib.loads(program.with_name("model.toml").read_text("utf-8-sig"))["inputs"]
        return {f"input_{i}": np.load(program.with_name(f"{n}.npy")) for i, n in enumerate(names)}
    except (FileNotFoundError, KeyError) as error:
        raise SystemExit(
            f"{program} has no sample inputs ({error}); export it with models/export.py"
        ) from None
