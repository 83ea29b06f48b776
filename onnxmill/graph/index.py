"""The index of `weights.data`: where each tensor lies, and how each matrix is encoded."""

from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: ir.DataType
    shape: tuple[int, ...]
    offset: int
    length: int


@dataclass(frozen=True)
class FloatMatrix:
    values: StoredTensor  # [outputs, inputs]


@dataclass(frozen=True)
class Int8Matrix:
    """Rotated."""

    codes: StoredTensor  # [inputs, outputs]
    scales: StoredTensor  # [outputs]


@dataclass(frozen=True)
class BlockMatrix:
    """As `quantize.blocks.Blocks`, with codes and zero points packed into bytes."""

    bits: int
    block_size: int
    codes: StoredTensor  # [outputs, blocks, block_size * bits / 8]
    zeros: StoredTensor  # [outputs, ceil(blocks * bits / 8)]
    scales: StoredTensor  # [outputs, blocks]
    units: StoredTensor  # [outputs, 1]
    # [inputs]: multiplies the input before its rotation. The weights were divided by it.
    balance: StoredTensor | None = None

    @property
    def width(self) -> int:
        return self.scales.shape[1] * self.block_size


StoredMatrix: TypeAlias = FloatMatrix | Int8Matrix | BlockMatrix


@dataclass(frozen=True)
class WeightIndex:
    matrices: dict[str, StoredMatrix]
    tensors: dict[str, StoredTensor]  # norms, biases, the rotary tables and any cache scales

    @property
    def has_int8_cache(self) -> bool:
        return cache_scale_names(0)[0] in self.tensors


def cache_scale_names(layer: int) -> tuple[str, str]:
    """Those of the gains and the steps of `quantize.cache.CacheScales`."""
    return f"layers.{layer}.cache_gains", f"layers.{layer}.cache_steps"
