"""FP8 and MXFP4 tensors, read as the floats that they stand for."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import BadInputError
from onnxmill.source.tensor_files import FP8_TYPES, READABLE_TYPES, Tensor, TensorInFile

# These round activations and the KV cache. Our artifacts choose their own.
_RUNTIME_SCALE = re.compile(
    r".*([._](input|output|activation)_scale|\.(q|k|v|kv|prob)_scale|\.\w+_zero_point)"
)
_FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4 = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])
# A byte -> its two values, the low nibble first
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)
_FP4_BLOCK = 32
_DAMAGED = "The checkpoint is damaged, or of a kind that is not read. Export the original model."


@dataclass(frozen=True)
class Fp8Tensor:
    """A matrix, or a stack of them, with one scale for each tile."""

    values: TensorInFile
    scales: TensorInFile  # with as many axes as `values`
    tile: tuple[int, ...]

    @classmethod
    def of(
        cls, name: str, values: TensorInFile, scales: TensorInFile, tiles: Sequence[tuple[int, int]]
    ) -> Self:
        if scales.element_type not in READABLE_TYPES:
            raise BadInputError(f"The scales of {name} are {scales.element_type}. {_DAMAGED}")
        shape, scales = values.shape, scales.with_axes(len(values.shape))
        # A stated tile comes first: the last one may be cut short, and then division misleads.
        candidates = [(*[1] * (len(shape) - 2), *tile) for tile in tiles]
        if len(scales.shape) == len(shape) and all(scales.shape):
            even = (size // count or 1 for size, count in zip(shape, scales.shape, strict=True))
            candidates.append(tuple(even))
        for tile in candidates:
            counts = (math.ceil(size / side) for size, side in zip(shape, tile, strict=False))
            if len(tile) == len(shape) and tuple(counts) == scales.shape:
                return cls(values, scales, tile)
        raise BadInputError(
            f"{name} has shape {list(shape)}, which scales of shape {list(scales.shape)} do not "
            f"fit. {_DAMAGED}"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, rows: range) -> NDArray[np.float32]:
        values = self.values.read(rows)
        if not rows:
            return values
        first, last = rows[0] // self.tile[0], rows[-1] // self.tile[0]
        scales = _read_scales(self.scales, range(first, last + 1))
        scales = scales[np.asarray(rows) // self.tile[0] - first]
        for axis in range(1, values.ndim):
            if scales.shape[axis] > 1:
                scales = scales.take(np.arange(self.shape[axis]) // self.tile[axis], axis)
        values *= scales
        return values


@dataclass(frozen=True)
class Mxfp4Tensor:
    """Experts as their float original holds them: [experts, inputs, outputs]."""

    blocks: TensorInFile  # [experts, outputs, inputs / 32, 16]
    scales: TensorInFile  # [experts, outputs, inputs / 32]

    @classmethod
    def of(cls, name: str, blocks: TensorInFile, scales: TensorInFile) -> Self:
        fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _FP4_BLOCK // 2)
        if not fits or {blocks.element_type, scales.element_type} != {"U8"}:
            raise BadInputError(f"The blocks and scales of {name} are not MXFP4. {_DAMAGED}")
        return cls(blocks, scales)

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks = self.scales.shape
        return experts, blocks * _FP4_BLOCK, outputs

    def read(self, rows: range) -> NDArray[np.float32]:
        _, inputs, outputs = self.shape
        values = _FP4_PAIRS.take(self.blocks.read_stored(rows), axis=0)
        values *= _read_scales(self.scales, rows)[..., None, None]
        return values.reshape(len(rows), outputs, inputs).swapaxes(1, 2)


def with_scales_applied(
    stored: Mapping[str, TensorInFile], tiles: Sequence[tuple[int, int]]
) -> dict[str, Tensor]:
    """The tensors of the float model. A scale that belongs to nothing stays, to be refused."""
    scaled: dict[str, Tensor] = {}
    used: set[str] = set()
    for name, tensor in stored.items():
        stem = name.removesuffix("_blocks")
        if tensor.element_type in FP8_TYPES:
            if scale := next(
                (n for n in (f"{name}_scale_inv", f"{name}_scale") if n in stored), ""
            ):
                scaled[name] = Fp8Tensor.of(name, tensor, stored[scale], tiles)
                used.add(scale)
        elif stem != name and (scale := f"{stem}_scales") in stored:
            scaled[stem] = Mxfp4Tensor.of(stem, tensor, stored[scale])
            used |= {name, scale}
    if scaled:
        used.update(filter(_RUNTIME_SCALE.fullmatch, stored))
    return {name: tensor for name, tensor in stored.items() if name not in used} | scaled


def _read_scales(scales: TensorInFile, rows: range) -> NDArray[np.float32]:
    values = scales.read(rows)
    if scales.element_type == "U8":  # a bare exponent
        return np.ldexp(np.float32(1), values.astype(np.int32) - 127)
    return values
