"""Calibration's finished work on disk, so that an interrupted run loses at most one layer.

The folder belongs to one build's fingerprint, which covers every input and onnxmill's version.
"""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import OnnxmillError
from onnxmill.exporting.native.calibration.workbench import Batch
from onnxmill.exporting.native.weights_file import Rounded
from onnxmill.quantize.blocks import Blocks

Value = TypeVar("Value")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def remembered(self, name: str, compute: Callable[[], Value]) -> Value:
        """A value that JSON can hold, computed only once."""
        if not self._path(name).exists():
            self._save(name, {"json": np.frombuffer(json.dumps(compute()).encode(), np.uint8)})
        value: Value = json.loads(self._load(name)["json"].tobytes())
        return value

    def save_matrix(self, name: str, matrix: Rounded) -> None:
        extras = {"bits": np.array(matrix.bits), "balance": matrix.balance}
        self._save(name, matrix.blocks._asdict() | extras)

    def matrix(self, name: str) -> Rounded:
        arrays = self._load(name)
        bits, balance = int(arrays.pop("bits")), arrays.pop("balance")
        return Rounded(Blocks(**arrays), bits, balance)

    def save_streams(self, layers: int, batches: list[Batch]) -> None:
        """Marks that many layers as finished, so their matrices must be saved first."""
        arrays = {
            f"{number}.{field}": array
            for number, batch in enumerate(batches)
            for field, array in batch._asdict().items()
        }
        self._save("streams", arrays | {"counts": np.array([layers, len(batches)])})

    def streams(self) -> tuple[int, list[Batch]]:
        """How many layers are finished, and the batches as they left the last one."""
        if not self._path("streams").exists():
            return 0, []
        arrays = self._load("streams")
        layers, count = arrays["counts"].tolist()
        return layers, [Batch(*(arrays[f"{n}.{f}"] for f in Batch._fields)) for n in range(count)]

    def _save(self, name: str, arrays: Mapping[str, NDArray[Any]]) -> None:
        partial = self._path("partial")
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path(name))

    def _load(self, name: str) -> dict[str, NDArray[Any]]:
        try:
            with self._path(name).open("rb") as file, np.load(file) as stored:
                return dict(stored)
        except (FileNotFoundError, BadZipFile, EOFError, ValueError):
            raise OnnxmillError(
                f"Calibration cannot go on: {self._path(name)} is missing or damaged. "
                "Run again with --force to start afresh."
            ) from None

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.npz"
