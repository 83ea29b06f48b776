"""Reads a Hugging Face checkpoint, any rows of any tensor, as float32."""

import json
from collections.abc import KeysView
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import BadInputError
from onnxmill.source.adapters.merging import with_adapter_merged
from onnxmill.source.quantization import quantization_of, stated_tiles
from onnxmill.source.scaled_tensors import with_scales_applied
from onnxmill.source.tensor_files import (
    COPY_AGAIN,
    MALFORMED,
    TensorInFile,
    check_float,
    list_tensors,
)
from onnxmill.source.tensor_names import by_plain_name
from onnxmill.source.tokenizer_settings import read_json


class Checkpoint:
    """Single or sharded; safetensors if there are any, else `.bin`.

    It shows the float model: names lose their wrappers, FP8 and MXFP4 are undone, and an adapter
    that is staged beside the files is merged.
    """

    def __init__(self, folder: Path) -> None:
        tiles = stated_tiles(quantization_of(read_json(folder / "config.json")))
        base = with_scales_applied(by_plain_name(_find_tensors(folder)), tiles)
        self._tensors = with_adapter_merged(base, folder)

    @property
    def names(self) -> KeysView[str]:
        return self._tensors.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def check_readable(self, name: str) -> None:
        check_float(name, self._tensors[name])

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        self.check_readable(name)
        tensor = self._tensors[name]
        return tensor.read(range(tensor.shape[0])[rows])

    def read_columns(self, name: str, rows: slice, columns: slice) -> NDArray[np.float32]:
        """Gemma 4's largest table is read once for each layer, so only that share is converted."""
        tensor = self._tensors[name]
        if not isinstance(tensor, TensorInFile):
            return self.read(name, rows)[:, columns]
        self.check_readable(name)
        return tensor.read_stored(range(tensor.shape[0])[rows])[:, columns].astype(np.float32)


def _find_tensors(folder: Path) -> dict[str, TensorInFile]:
    for file_name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{file_name}.index.json"
        if (folder / file_name).exists():
            return list_tensors(folder / file_name)
        if index.exists():
            shards = map(list_tensors, _shards(index))
            return {name: tensor for shard in shards for name, tensor in shard.items()}
    raise BadInputError(
        "The model has neither model.safetensors nor pytorch_model.bin, nor an index of shards. "
        "Point to a folder that `save_pretrained` wrote."
    )


def _shards(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        shards = [index.with_name(name) for name in names]  # refuses a name with a folder in it
    except MALFORMED as error:
        raise BadInputError(f"{index.name} is damaged ({error}). {COPY_AGAIN}") from None
    for shard in shards:
        if not shard.is_file():
            raise BadInputError(f"{index.name} lists {shard.name}, which is missing. {COPY_AGAIN}")
    return shards
