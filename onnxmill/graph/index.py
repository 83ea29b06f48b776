"""The index of `weights.data`: where each tensor lies, and how each matrix is encoded."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeAlias

import onnx_ir as ir


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: ir.DataType
    shape: tuple[int, ...]
    offset: int
    length: int

    def share(self, number: int, of: int) -> Self:
        """One of that many equal parts along the first axis."""
        rows, length = self.shape[0] // of, self.length // of
        return replace(
            self,
            name=f"{self.name}.{number}",
            shape=(rows, *self.shape[1:]),
            offset=self.offset + number * length,
            length=length,
        )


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


def own_tensors(matrix: StoredMatrix) -> dict[str, StoredTensor]:
    """By field. A balance may belong to other matrices too, and is left out."""
    parts = {one.name: getattr(matrix, one.name) for one in fields(matrix) if one.name != "balance"}
    return {name: part for name, part in parts.items() if isinstance(part, StoredTensor)}


def map_tensors(
    matrix: StoredMatrix, change: Callable[[StoredTensor], StoredTensor]
) -> StoredMatrix:
    """The same encoding and balance, with each of its own tensors changed."""
    changed: dict[str, Any] = {name: change(part) for name, part in own_tensors(matrix).items()}
    return replace(matrix, **changed)


@dataclass(frozen=True)
class ExpertMatrices:
    """Matrices of one shape and encoding, which share any balance.

    Every other tensor of `stacked` holds theirs one after another, along its first axis.
    """

    count: int
    stacked: StoredMatrix

    def __getitem__(self, expert: int) -> StoredMatrix:
        return map_tensors(self.stacked, lambda whole: whole.share(expert, self.count))


@dataclass(frozen=True)
class WeightIndex:
    matrices: dict[str, StoredMatrix]
    tensors: dict[str, StoredTensor]  # norms, biases, the rotary tables and any cache scales
    experts: dict[str, ExpertMatrices] = field(default_factory=dict)

    @property
    def has_int8_cache(self) -> bool:
        return any(name.endswith(".cache_gains") for name in self.tensors)


def cache_scale_names(layer: int) -> tuple[str, str]:
    """Those of the gains and the steps of `quantize.cache.CacheScales`."""
    return f"layers.{layer}.cache_gains", f"layers.{layer}.cache_steps"
