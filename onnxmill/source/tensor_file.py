"""A tensor's place in a checkpoint file, and reading rows from there."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}


@dataclass(frozen=True)
class TensorInFile:
    path: Path
    offset: int
    element_type: str  # as safetensors spells it
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def end(self) -> int:
        """The offset just past the last element of a float tensor."""
        itemsize = FLOAT_TYPES[self.element_type].itemsize
        return self.offset + _span(self.shape, self.strides) * itemsize

    def read(self, rows: range) -> NDArray[np.float32]:
        # A plain read, since the pages of a memory map would count against the process.
        dtype = FLOAT_TYPES[self.element_type]
        shape = (len(rows), *self.shape[1:])
        strides = (self.strides[0] * rows.step, *self.strides[1:])
        offset = self.offset + rows.start * self.strides[0] * dtype.itemsize
        with self.path.open("rb") as file:
            file.seek(offset)
            data = file.read(_span(shape, strides) * dtype.itemsize)
        view = np.ndarray(shape, dtype, data, strides=[s * dtype.itemsize for s in strides])
        return view.astype(np.float32, order="C")


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
