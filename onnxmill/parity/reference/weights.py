"""A checkpoint's tensors, read by PyTorch's own means and only when they are asked for."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from onnxmill.errors import BadInputError


class WeightFiles:
    """Files are mapped anew for each read, so that what has been read does not stay resident."""

    def __init__(self, folder: Path) -> None:
        self._files = {name: file for file in _weight_files(folder) for name in _names(file)}

    @property
    def names(self) -> set[str]:
        return set(self._files)

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        file = self._files[name]
        if file.suffix == ".safetensors":
            with safe_open(file, framework="pt") as tensors:
                stored = tensors.get_slice(name)[rows]
        else:
            stored = _unpickle(file)[name][rows]
        return stored.to(torch.float32, copy=True)


def checkpoint_size(folder: Path) -> int:
    return sum(file.stat().st_size for file in _weight_files(folder))


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.exists():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return [folder / shard for shard in sorted(shards)]
    raise BadInputError(
        f"{folder} has no model.safetensors, pytorch_model.bin or index of shards. "
        "Save the model with save_pretrained."
    )


def _names(file: Path) -> list[str]:
    if file.suffix == ".safetensors":
        with safe_open(file, framework="pt") as tensors:
            return list(tensors.keys())
    return list(_unpickle(file))


def _unpickle(file: Path) -> Any:
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"PK"  # The format from before torch 1.6 cannot be mapped.
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
