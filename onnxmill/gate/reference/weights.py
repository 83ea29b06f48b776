"""A checkpoint's tensors, read by PyTorch's own means and only when they are asked for."""

import json
import re
from collections.abc import KeysView
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from onnxmill.errors import BadInputError
from onnxmill.gate.reference.adapted import Adapted
from onnxmill.gate.reference.scaled import Scaled
from onnxmill.source.adapters.config import STAGED_CONFIG
from onnxmill.source.files import ADAPTER_WEIGHTS

# Spelled apart from the builder's rules, so that a mistake in those shows as a difference.
_WRAPPER = re.compile(r"\b(module|_orig_mod|_(fsdp_wrapped|checkpoint_wrapped|forward)_module)\.")
_HOLDERS = re.compile(r"^(pretrained_model\.)?(base_model\.model\.)?")
_VALUE_HEAD = re.compile(r"(v_head|value_head|score)\.")


class WeightFiles:
    """The float model, with FP8 and MXFP4 undone and any adapter merged.

    Tensors go by the names that they had before a trainer wrapped the model.
    """

    def __init__(self, folder: Path) -> None:
        self._stored = _Stored(_weight_files(folder))
        self._model: Scaled | Adapted = Scaled(folder, self._stored)
        if (folder / STAGED_CONFIG).exists():
            files = [folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()]
            config = json.loads((folder / STAGED_CONFIG).read_bytes())
            self._model = Adapted(self._model, _Stored(files[:1]), config)

    @property
    def names(self) -> set[str]:
        return set(self._model.names)

    @property
    def wrapped(self) -> bool:
        return self._stored.wrapped

    @property
    def derived(self) -> bool:
        """Whether some tensor is computed from the files, so that transformers cannot load them."""
        return bool(self._model.derived)

    @property
    def value_heads(self) -> set[str]:
        return set(filter(_VALUE_HEAD.match, self._model.names))

    def shape(self, name: str) -> list[int]:
        return self._model.shape(name)

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        return self._model.read(name, rows)

    def read_all(self) -> dict[str, torch.Tensor]:
        """As they are stored, scalars and integers too, unless they are computed."""
        stored, derived = self._stored.read_all(), self._model.derived
        return {name: self.read(name) if name in derived else stored[name] for name in self.names}


class _Stored:
    """Files are mapped anew for each read, so that what has been read does not stay resident."""

    def __init__(self, files: list[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, list[int]] = {}
        for file in files:
            for stored, shape in _shapes(file).items():
                name = _HOLDERS.sub("", _WRAPPER.sub("", stored))
                if self._places.get(name, (file, stored))[1] != stored:
                    raise BadInputError(f"The checkpoint has {name} twice. Save one model alone.")
                self._places[name], self._shapes[name] = (file, stored), shape

    @property
    def names(self) -> KeysView[str]:
        return self._places.keys()

    @property
    def wrapped(self) -> bool:
        return any(name != stored for name, (_, stored) in self._places.items())

    def shape(self, name: str) -> list[int]:
        return self._shapes[name]

    def read(self, name: str, rows: slice | tuple[slice, slice] = slice(None)) -> torch.Tensor:
        file, key = self._places[name]
        if file.suffix != ".safetensors":
            return _unpickle(file)[key][rows]
        with safe_open(file, framework="pt") as tensors:
            return tensors.get_slice(key)[rows] if self._shapes[name] else tensors.get_tensor(key)

    def read_all(self) -> dict[str, torch.Tensor]:
        files = {file for file, _ in self._places.values()}
        stored = {f: load_file(f) if f.suffix == ".safetensors" else _unpickle(f) for f in files}
        return {name: stored[file][key] for name, (file, key) in self._places.items()}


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


def _shapes(file: Path) -> dict[str, list[int]]:
    if file.suffix == ".safetensors":
        with safe_open(file, framework="pt") as tensors:
            names = tensors.keys()
            return {name: tensors.get_slice(name).get_shape() for name in names}
    return {name: list(getattr(value, "shape", ())) for name, value in _unpickle(file).items()}


def _unpickle(file: Path) -> Any:
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"PK"  # The format from before torch 1.6 cannot be mapped.
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
