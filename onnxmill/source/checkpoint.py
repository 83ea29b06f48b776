"""Reads a Hugging Face checkpoint, any rows of any tensor, as float32."""

import json
import pickle
import zipfile
from collections.abc import Callable, KeysView
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.source.quantization import quantization_of, stated_tiles
from onnxmill.source.scaled_tensors import with_scales_applied
from onnxmill.source.tensor_files import (
    FLOAT_TYPES,
    READABLE_TYPES,
    TensorInFile,
    list_safetensors,
    list_torch_archive,
)
from onnxmill.source.tensor_names import by_plain_name
from onnxmill.source.tokenizer_settings import read_json

_COPY_AGAIN = "Copy or download the model again."
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, EOFError)


class Checkpoint:
    """Single or sharded; safetensors if there are any, else `.bin`.

    It shows the float model: names lose their wrappers, and FP8 and MXFP4 are undone.
    """

    def __init__(self, folder: Path) -> None:
        tiles = stated_tiles(quantization_of(read_json(folder / "config.json")))
        self._tensors = with_scales_applied(by_plain_name(_find_tensors(folder)), tiles)

    @property
    def names(self) -> KeysView[str]:
        return self._tensors.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def check_readable(self, name: str) -> None:
        tensor = self._tensors[name]
        if isinstance(tensor, TensorInFile) and tensor.element_type not in FLOAT_TYPES:
            raise UnsupportedModelError(
                f"{name} is stored as {tensor.element_type}, so the checkpoint looks quantized "
                "already. Export the original bf16, fp16 or fp32 model instead."
            )

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        self.check_readable(name)
        tensor = self._tensors[name]
        return tensor.read(range(tensor.shape[0])[rows])


def _find_tensors(folder: Path) -> dict[str, TensorInFile]:
    for file_name, list_tensors in (
        ("model.safetensors", list_safetensors),
        ("pytorch_model.bin", list_torch_archive),
    ):
        index = folder / f"{file_name}.index.json"
        if (folder / file_name).exists():
            return _open(folder / file_name, list_tensors)
        if index.exists():
            shards = (_open(shard, list_tensors) for shard in _shards(index))
            return {name: tensor for shard in shards for name, tensor in shard.items()}
    raise BadInputError(
        "The model has neither model.safetensors nor pytorch_model.bin, nor an index of shards. "
        "Point to a folder that `save_pretrained` wrote."
    )


def _shards(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        shards = [index.with_name(name) for name in names]  # refuses a name with a folder in it
    except _MALFORMED as error:
        raise BadInputError(f"{index.name} is damaged ({error}). {_COPY_AGAIN}") from None
    for shard in shards:
        if not shard.is_file():
            raise BadInputError(f"{index.name} lists {shard.name}, which is missing. {_COPY_AGAIN}")
    return shards


def _open(
    path: Path, list_tensors: Callable[[Path], dict[str, TensorInFile]]
) -> dict[str, TensorInFile]:
    size = path.stat().st_size
    try:
        tensors = list_tensors(path)
        if any(t.element_type in READABLE_TYPES and t.end > size for t in tensors.values()):
            raise ValueError("it is cut short")
    except (*_MALFORMED, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise BadInputError(f"{path.name} is damaged ({error}). {_COPY_AGAIN}") from None
    return tensors
